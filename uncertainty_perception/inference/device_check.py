"""The checks that a backend passes at its start, and before the first frame of each size."""

import cv2
import numpy as np

from uncertainty_perception.backends.base import NamedArrays
from uncertainty_perception.core.errors import PerceptionError

# A sampled map that stays below its tolerance holds only rounding error.
EPISTEMIC_TOLERANCES = {"label_epistemic": 1e-5, "log_depth_epistemic_variance": 1e-10}
# Several times what float16 on the GPU and int8 on the CPU cause.
MAX_RELATIVE_DIFFERENCES = {"feature_statistics": 0.1, "label_confidence": 0.2, "depth": 0.2}


def create_check_image(size: tuple[int, int]) -> np.ndarray:
    """Return a fixed (height, width, 3) uint8 image of shaded tiles."""
    rng = np.random.default_rng(0)
    tiles = rng.integers(0, 160, (6, 8, 3)).repeat(40, 0).repeat(40, 1)
    return cv2.resize((tiles + np.arange(240)[:, None, None] // 3).astype(np.uint8), size)


def check_samples_differ(maps: NamedArrays) -> None:
    """Reject a graph whose dropout has been optimized away."""
    for name, tolerance in EPISTEMIC_TOLERANCES.items():
        if name in maps and maps[name].max() <= tolerance:
            raise PerceptionError(
                "its samples do not differ, so it would report no epistemic uncertainty"
            )


def check_outputs_match(maps: NamedArrays, cpu_maps: NamedArrays) -> None:
    """Reject a device that computes something else than the CPU, from the same inputs."""
    for name, max_difference in MAX_RELATIVE_DIFFERENCES.items():
        if name in maps:
            difference = np.abs(maps[name] - cpu_maps[name]).mean() / np.abs(cpu_maps[name]).mean()
            if difference > max_difference:
                raise PerceptionError(
                    f"its output '{name}' differs from the CPU's by {difference:.0%}, "
                    f"expected at most {max_difference:.0%}"
                )
