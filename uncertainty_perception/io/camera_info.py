"""Conversion of CameraInfo messages and header stamps."""

from dataclasses import replace
from typing import Any

import numpy as np

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.resize import has_same_aspect_ratio

MAX_CENTER_OFFSET = 0.2  # of a whole sensor's principal point, as a fraction of its size


def parse_camera_info(info: Any, topic: str, rgb: np.ndarray) -> CameraModel | None:
    """Return the intrinsics of `rgb`, an (H, W, ...) image from `topic`, at its own size.

    Returns None if `info`, a CameraInfo message, is None or uncalibrated.

    Raises:
        PerceptionError: The values are implausible, or those of another aspect ratio.
    """
    height, width = rgb.shape[:2]
    if (sensor := convert_camera_info(info, (width, height), "_rect" in topic)) is None:
        return None
    sensor.validate(MAX_CENTER_OFFSET)
    roi = info.roi
    camera = replace(
        sensor,
        width=roi.width or sensor.width,
        height=roi.height or sensor.height,
        cx=sensor.cx - roi.x_offset,
        cy=sensor.cy - roi.y_offset,
    )
    unbinned_size = width * (info.binning_x or 1), height * (info.binning_y or 1)
    if not has_same_aspect_ratio(camera.size, unbinned_size, tolerance=0.03):
        raise PerceptionError(
            f"it describes {camera.width}×{camera.height} (fx {camera.fx:g}, fy {camera.fy:g}), "
            f"expected the aspect ratio of the {width}×{height} image"
        )
    return camera.resize(width, height)


def convert_camera_info(
    info: Any, default_size: tuple[int, int], is_rectified: bool = False
) -> CameraModel | None:
    """Return the whole sensor's intrinsics without validation, or None if there are none."""
    if info is None or info.k[0] == 0:
        return None
    # P describes a rectified image, which only its topic name distinguishes from a raw one.
    is_rectified = is_rectified and info.p[0] > 0
    matrix, indices = (info.p, (0, 5, 2, 6)) if is_rectified else (info.k, (0, 4, 2, 5))
    fx, fy, cx, cy = (float(matrix[index]) for index in indices)
    camera = CameraModel(
        info.width or default_size[0], info.height or default_size[1], fx, fy, cx, cy
    )
    if is_rectified:
        return camera
    distortion = tuple(map(float, info.d)) or camera.distortion
    model = info.distortion_model.strip().lower().replace(" ", "_") or camera.distortion_model
    return replace(camera, distortion_model=model, distortion=distortion)


def get_camera_info_topic(image_topic: str) -> str:
    """Return the CameraInfo topic that image_transport pairs with `image_topic`."""
    base_topic = image_topic.removesuffix("/compressed").removesuffix("/compressedDepth")
    return base_topic.rpartition("/")[0] + "/camera_info"


def get_stamp_seconds(message: Any) -> float:
    """Return the stamp of a message's header, in seconds."""
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9
