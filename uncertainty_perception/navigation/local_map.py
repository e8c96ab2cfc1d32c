"""Fusion of one camera's frames over time."""

import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.core.ground_projection import get_ground_projection
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.map_view import MapView
from uncertainty_perception.navigation.observation import (
    PerceptionFrame,
)
from uncertainty_perception.navigation.occupancy_grid import OccupancyGrid
from uncertainty_perception.navigation.pixel_classification import classify_pixels
from uncertainty_perception.navigation.sensor_model import compute_evidence

UNCERTAIN_CLASS = "uncertain"


class LocalMap:
    """`grid` is in the odometry frame, and None until a pose is known."""

    def __init__(self, config: NavigationConfig, classes: list[str]) -> None:
        self.classes = classes
        self.config = config
        self.grid: OccupancyGrid | None = None
        self._base_grid: OccupancyGrid | None = None

    @property
    def mask_classes(self) -> list[str]:
        classes = self.classes
        return classes if UNCERTAIN_CLASS in classes else [*classes, UNCERTAIN_CLASS]

    def set_config(self, config: NavigationConfig) -> None:
        if (config.max_range, config.odom_frame) != (self.config.max_range, self.config.odom_frame):
            self.grid = self._base_grid = None
        self.config = config

    def create_mask(self, frame: PerceptionFrame, is_trusted: bool) -> np.ndarray:
        """Return the labels, with `UNCERTAIN_CLASS` wherever they are not to be relied on."""
        assert frame.labels is not None and frame.confidence is not None
        is_kept = (frame.confidence >= self.config.min_confidence) & is_trusted
        return np.where(is_kept, frame.labels, np.uint8(self.mask_classes.index(UNCERTAIN_CLASS)))

    def update(
        self,
        frame: PerceptionFrame,
        extrinsics: CameraExtrinsics | None,
        pose: Pose2D | None,
        timestamp: float,
        is_trusted: bool,
    ) -> MapView:
        """Add a frame. An untrusted one neither marks nor clears.

        Args:
            pose: The base in the odometry frame at `timestamp`. Without it, the outputs follow
                from this frame alone, and only the last `hold_time` limits what is cleared.

        Raises:
            PerceptionError: Nothing gives a distance.
        """
        config = self.config
        if frame.camera is None:
            raise PerceptionError("the camera has no calibrated CameraInfo")
        projection = get_ground_projection(frame.camera, extrinsics) if extrinsics else None
        floor_table = config.get_floor_lookup_table(self.classes)
        pixels = classify_pixels(frame, projection, floor_table, config)
        if projection is None:
            return MapView(frame, pixels, config, is_trusted)
        has_odometry = pose is not None
        if pose:
            grid = self.grid = self.grid or OccupancyGrid(config)
            grid.recenter(pose)
        elif is_trusted:
            pose, grid = Pose2D(), self._base_grid or OccupancyGrid(config)
            grid.log_odds[:] = 0
            self._base_grid = grid
        else:
            return MapView(frame, pixels, config, is_trusted, projection)
        visibility = None
        if is_trusted:
            hits, visibility = compute_evidence(pixels, projection, config)
            grid.update(hits, visibility, projection, pose, timestamp, config)
        return MapView(
            frame, pixels, config, is_trusted, projection, grid, pose, visibility, has_odometry
        )
