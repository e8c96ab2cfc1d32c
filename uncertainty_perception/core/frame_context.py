"""What the robot knows about a frame apart from its pixels."""

import math
from typing import NamedTuple

import numpy as np

from uncertainty_perception.core.extrinsics import CameraExtrinsics, get_upright_turns


class Pose2D(NamedTuple):
    """The base's footprint frame in the odometry frame, in meters and radians."""

    x: float = 0.0
    y: float = 0.0
    yaw: float = 0.0

    def transform_points(self, x: np.ndarray | float, y: np.ndarray | float) -> tuple:
        """Map coordinates of the footprint frame to the odometry frame."""
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        return self.x + cos * x - sin * y, self.y + sin * x + cos * y


class FrameContext(NamedTuple):
    """Every field is optional.

    Attributes:
        extrinsics: The camera's pose over the ground plane.
        measured_depth: (H, W) float32 meters along the optical axis, aligned with the image and
            of any size. 0 and NaN are no measurement.
        points: (N, 3) float32 measured points in the optical frame, in meters.
        pose: The base's odometry at the image's stamp.
        timestamp: The image's stamp in seconds.
        roll: The camera's roll in radians, for a frame without `extrinsics`.
    """

    extrinsics: CameraExtrinsics | None = None
    measured_depth: np.ndarray | None = None
    points: np.ndarray | None = None
    pose: Pose2D | None = None
    timestamp: float | None = None
    roll: float = 0.0

    @property
    def upright_turns(self) -> int:
        """The `k` for which `np.rot90` makes the image upright."""
        return get_upright_turns(self.extrinsics.roll if self.extrinsics else self.roll)
