"""Resizing to the network's input, and the resulting focal length correction of depth."""

import math

import numpy as np

from uncertainty_perception.core.camera import PinholeIntrinsics
from uncertainty_perception.core.resize import resize_antialiased
from uncertainty_perception.model_format.spec import Preprocessing

MAX_ASPECT_RATIO = 4.0
# Focal length ratios for which zoom augmentation keeps the depth intervals calibrated.
MIN_FOCAL_LENGTH_RATIO, MAX_FOCAL_LENGTH_RATIO = 0.7, 1.5


def compute_input_size(width: int, height: int, preprocessing: Preprocessing) -> tuple[int, int]:
    """Return the input (width, height): the image's aspect ratio at a constant pixel count."""
    if preprocessing.fixed_size:
        return preprocessing.fixed_size
    aspect_ratio = min(max(width / height, 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO)
    divisor = preprocessing.size_divisor
    input_width = math.sqrt(preprocessing.pixel_count * aspect_ratio)
    return round(input_width / divisor) * divisor, round(
        input_width / aspect_ratio / divisor
    ) * divisor


def resize_to_input(rgb: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Resize an (H, W, 3) uint8 image to the network's input size."""
    return resize_antialiased(rgb, compute_input_size(rgb.shape[1], rgb.shape[0], preprocessing))


def compute_input_focal_length(camera: PinholeIntrinsics, preprocessing: Preprocessing) -> float:
    """Return the geometric mean of fx and fy, in pixels of the network's input."""
    width, height = compute_input_size(camera.width, camera.height, preprocessing)
    return math.sqrt(camera.fx * width / camera.width * camera.fy * height / camera.height)


def compute_depth_scale(
    camera: PinholeIntrinsics, training_camera: PinholeIntrinsics, preprocessing: Preprocessing
) -> float:
    """Return the factor that converts the network's depth to metric depth for `camera`.

    The network infers distance from apparent size, as if every image came from
    `training_camera`. Doubling the focal length therefore halves its estimate.
    """
    focal_length = compute_input_focal_length(camera, preprocessing)
    return focal_length / compute_input_focal_length(training_camera, preprocessing)


def compute_focal_length_std_scale(focal_length_ratio: float) -> float:
    """Return the factor, at least 1, on depth's standard deviation for an unusual focal length.

    Args:
        focal_length_ratio: The camera's depth scale divided by the calibration camera's.
    """
    return max(
        1.0,
        MIN_FOCAL_LENGTH_RATIO / focal_length_ratio,
        focal_length_ratio / MAX_FOCAL_LENGTH_RATIO,
    )


def get_default_intrinsics(
    width: int, height: int, training_camera: PinholeIntrinsics
) -> PinholeIntrinsics:
    """Return intrinsics with the training camera's field of view along the longer side."""
    scale = max(width, height) / max(training_camera.width, training_camera.height)
    return PinholeIntrinsics(
        width=width, height=height, fx=training_camera.fx * scale, fy=training_camera.fy * scale
    )
