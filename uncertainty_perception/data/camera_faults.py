"""Simulated camera faults, and the schedule on which the demo applies them."""

from collections.abc import Callable

import cv2
import numpy as np

CLEAN = "clean"
STOPPED = "stopped"
PHASE_SECONDS = 2.5


def add_sensor_noise(rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an (H, W, 3) uint8 image with uniform noise of ±1.5 gray levels added."""
    noise = np.frombuffer(rng.bytes(rgb.size), np.uint8).reshape(rgb.shape) & 3
    return cv2.addWeighted(rgb, 1, noise, 1, -1.5)


def _darken(rgb: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(rgb, alpha=0.05)


def _blur(rgb: np.ndarray) -> np.ndarray:
    kernel_size = max(rgb.shape[:2]) // 20 | 1
    return cv2.blur(cv2.blur(rgb, (kernel_size, kernel_size)), (kernel_size, kernel_size))


def _cover(rgb: np.ndarray) -> np.ndarray:
    """Simulate tape on the lens, which transmits a little light and no detail."""
    transmitted = cv2.resize(rgb, (3, 2), interpolation=cv2.INTER_AREA) * 0.15 + (110, 80, 55)
    return cv2.resize(transmitted.astype(np.uint8), (rgb.shape[1], rgb.shape[0]))


CAMERA_FAULTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "dark": _darken,
    "blurred": _blur,
    "covered": _cover,
}
PHASES = [phase for fault in (*CAMERA_FAULTS, STOPPED) for phase in (CLEAN, fault)]
CYCLE_SECONDS = (len(PHASES) + 0.8) * PHASE_SECONDS  # with the recovery from the last fault


def get_phase(elapsed_seconds: float) -> str:
    """Return the entry of `PHASES` that is active after `elapsed_seconds`. The cycle repeats."""
    return PHASES[int(elapsed_seconds / PHASE_SECONDS) % len(PHASES)]
