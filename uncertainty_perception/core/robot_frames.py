"""A camera's extrinsics, its robot's odometry and its sensors' points, from TF and parameters."""

import math
from contextlib import suppress

import numpy as np

from uncertainty_perception.core.errors import ExtrinsicsError, PerceptionError
from uncertainty_perception.core.extrinsics import (
    MIN_CAMERA_HEIGHT_M,
    CameraExtrinsics,
    GroundConfig,
)
from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.core.transform_buffer import TransformBuffer

MAX_ELEVATION, MIN_BODY_ELEVATION = 30, -65  # of the optical axis, in degrees


class RobotFrames:
    """Timestamps are in seconds. Each method raises `PerceptionError` where TF has no answer."""

    def __init__(self, transforms: TransformBuffer, config: GroundConfig) -> None:
        self._transforms, self._config = transforms, config

    def lookup_extrinsics(self, camera_frame: str, timestamp: float) -> CameraExtrinsics:
        """Return the configured extrinsics, or else those in TF.

        Raises:
            ExtrinsicsError: They are impossible.
        """
        config = self._config
        if extrinsics := config.to_extrinsics():
            return extrinsics
        if not self._transforms.can_transform(config.base_frame, camera_frame):
            raise PerceptionError(
                f"TF has no path from {config.base_frame!r} to {camera_frame!r}, "
                "and camera_height is not set"
            )
        # Rounded, so that a joint at rest gives equal extrinsics, whose geometry is cached.
        matrix = self._transforms.lookup_transform(config.base_frame, camera_frame, timestamp)
        matrix = matrix.round(5)
        # Without the optical rotation, a level camera's z is vertical and its x points forward.
        elevation = math.degrees(math.asin(min(max(matrix[2, 2], -1), 1)))
        is_body_frame = "optical" not in camera_frame or abs(matrix[0, 0]) > 0.9
        if elevation > MAX_ELEVATION or (elevation < MIN_BODY_ELEVATION and is_body_frame):
            raise ExtrinsicsError(
                f"TF has {camera_frame!r} looking {abs(elevation):.0f}° "
                f"{'up' if elevation > 0 else 'down'}: images need an optical frame, with z along "
                "the view and y down (roll -1.5708, yaw -1.5708 from the camera's body frame)"
            )
        x, y, z = matrix[:3, 3].tolist()
        if (height := z + config.base_height) < MIN_CAMERA_HEIGHT_M:
            raise PerceptionError(
                f"TF puts {camera_frame!r} {height:.2f} m above the floor, expected at least "
                f"{MIN_CAMERA_HEIGHT_M} m: check it and base_height"
            )
        return CameraExtrinsics(x, y, height, tuple(matrix[:3, :3].ravel().tolist()))

    def lookup_pose(self, timestamp: float) -> Pose2D:
        config = self._config
        matrix = self._transforms.lookup_transform(config.odom_frame, config.base_frame, timestamp)
        return Pose2D(
            float(matrix[0, 3]), float(matrix[1, 3]), math.atan2(matrix[1, 0], matrix[0, 0])
        )

    def transform_to_camera(
        self,
        points: np.ndarray,
        sensor_frame: str,
        sensor_timestamp: float,
        camera_frame: str,
        timestamp: float,
    ) -> np.ndarray:
        """Move (N, 3) points to the optical frame at `timestamp`, through odometry if any."""
        transforms, config = self._transforms, self._config
        if transforms.can_transform(camera_frame, sensor_frame):
            matrix = transforms.lookup_transform(camera_frame, sensor_frame, timestamp)
        elif extrinsics := config.to_extrinsics():
            matrix = transforms.lookup_transform(config.base_frame, sensor_frame, timestamp)
            matrix[2, 3] += config.base_height
            matrix = np.linalg.solve(extrinsics.matrix, matrix)
        else:
            raise PerceptionError(f"TF has no path from {camera_frame!r} to {sensor_frame!r}")
        with suppress(PerceptionError):
            matrix = matrix @ np.linalg.solve(
                transforms.lookup_transform(config.odom_frame, sensor_frame, timestamp),
                transforms.lookup_transform(config.odom_frame, sensor_frame, sensor_timestamp),
            )
        # Not a matrix product: BLAS would start threads that then spin against the network's.
        x, y, z = points.T
        rows = matrix[:3].astype(np.float32)
        return np.array([a * x + b * y + c * z + offset for a, b, c, offset in rows]).T
