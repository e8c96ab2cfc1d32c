"""Viewpoint, hue and tone changes that are not corruptions.

Without them the degradation head reports every scene outside `train` as corrupted.
"""

import math

import cv2
import numpy as np
from numpy.random import Generator

from uncertainty_perception.core.resize import resize_antialiased

CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)
# Enlarging an image further would teach the degradation head that blur is normal.
MAX_ZOOM, MAX_UPSAMPLING = 2.0, 1.15


def randomize_domain(rgb: np.ndarray, size: tuple[int, int], rng: Generator) -> np.ndarray:
    """Return an (H, W, 3) uint8 image at `size` (width, height), as if of another scene."""
    max_zoom = min(MAX_UPSAMPLING * max(rgb.shape[1] / size[0], 1), MAX_ZOOM)
    image = resize_antialiased(_randomize_viewpoint(rgb, max_zoom, rng), size)
    if rng.random() < 0.6:
        image = _rotate_hue(image, rng)
    return _jitter_tone_and_sharpness(image, rng)


def _create_rotation(angle: float) -> np.ndarray:
    return np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])


def _randomize_viewpoint(rgb: np.ndarray, max_zoom: float, rng: Generator) -> np.ndarray:
    size, zoom = rgb.shape[1::-1], max_zoom ** rng.random()
    half_size = np.array(size, np.float32) / 2
    source_corners = (CORNERS * rng.normal(1, 0.12, (4, 2)) * half_size / zoom) @ _create_rotation(
        rng.normal(0, 0.25)
    )
    source_corners += half_size * (1 + rng.uniform(-1, 1, 2) * (1 - 1 / zoom))
    homography = cv2.getPerspectiveTransform(
        source_corners.astype(np.float32), (CORNERS + 1) * half_size
    )
    return cv2.warpPerspective(rgb, homography, size, None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)


def _rotate_hue(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """Rotate every hue by one angle, and keep the mean color neutral."""
    ycrcb = cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb).astype(np.float32)
    chroma = ycrcb[..., 1:] - ycrcb[..., 1:].mean((0, 1))
    chroma_transform = _create_rotation(rng.uniform(0, math.tau)) * math.exp(rng.uniform(-0.5, 0.7))
    ycrcb[..., 1:] = cv2.transform(chroma, chroma_transform) + rng.normal(128, 4, 2)
    return cv2.cvtColor(ycrcb.clip(0, 255).astype(np.uint8), cv2.COLOR_YCrCb2RGB)


def _jitter_tone_and_sharpness(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """Vary what a camera's own processing determines: sharpness, tone curve and slight noise."""
    image = rgb.astype(np.float32)
    detail = image - cv2.GaussianBlur(image, (0, 0), rng.uniform(0.6, 2))
    image = (image + rng.uniform(-0.6, 1) * detail).clip(0, 255) / 255
    black, white = rng.uniform(-15, 30), rng.uniform(170, 280)
    image = black + (white - black) * image ** math.exp(rng.uniform(-0.4, 0.4))
    image += rng.uniform(0, 3) * rng.standard_normal(image.shape, np.float32)
    return image.clip(0, 255).astype(np.uint8)
