"""Checks of the camera's extrinsics against a frame, before the frame may mark or clear."""

import math

import numpy as np

from uncertainty_perception.core.errors import ExtrinsicsError, PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.core.ground_projection import get_ground_projection
from uncertainty_perception.navigation.bearing_bins import get_bearing_bins
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.observation import PerceptionFrame


def check_extrinsics(
    frame: PerceptionFrame,
    extrinsics: CameraExtrinsics,
    classes: list[str],
    config: NavigationConfig,
) -> None:
    """Check a frame that has intrinsics.

    Raises:
        ExtrinsicsError: No frame can give obstacles with these extrinsics.
        PerceptionError: This frame's labels contradict them.
    """
    assert frame.camera
    projection = get_ground_projection(frame.camera, extrinsics)
    pose = (
        f"camera_height {extrinsics.height:.3g} m, "
        f"camera_pitch {math.asin(np.clip(-extrinsics.rotation[8], -1, 1)):.3g} rad and "
        f"camera_roll {extrinsics.roll:.3g} rad"
    )
    has_depth = frame.depth is not None or frame.sensor_depth_mm is not None
    if extrinsics.height > max(config.max_range, config.robot_height) or (
        not has_depth and get_bearing_bins(projection).ground_range.min() >= config.max_range
    ):
        raise ExtrinsicsError(
            f"with {pose}, the camera sees no floor within max_range {config.max_range:g} m"
        )
    if frame.labels is not None and frame.confidence is not None:
        is_floor = config.get_floor_lookup_table(classes).take(frame.labels)
        if projection.is_floor_above_horizon(
            is_floor & (frame.confidence >= config.min_confidence)
        ):
            raise PerceptionError(f"the image shows floor above the horizon of {pose}")
