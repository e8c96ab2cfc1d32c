"""The evidence of recent frames, in each form that a planner takes."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from uncertainty_perception.core.camera import compute_pixel_rays
from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.core.ground_projection import GroundProjection
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.observation import (
    BEARING_COUNT,
    PerceptionFrame,
    Visibility,
    get_bearing_indices,
    get_bearings,
)
from uncertainty_perception.navigation.occupancy_grid import OccupancyGrid
from uncertainty_perception.navigation.pixel_classification import ClassifiedPixels
from uncertainty_perception.navigation.sensor_model import get_max_obstacle_height

SCAN_MARGIN = 0.05  # a range also clears the way to it, and so errs on the near side
RAY_STEP_CELLS = 0.6
SCAN_CLEARING_TOLERANCE_M = 0.3  # how far a beam may pass a recent hit
MIN_RANGE_M = 0.01
# A collision monitor counts points, so even one cell gives several.
POINT_HEIGHT_FRACTIONS = np.linspace(0, 1, 4, dtype=np.float32)[:, None]
MIN_POINT_HEIGHT_M = 0.05
ORIGIN = Pose2D()
NO_POINTS = np.empty((0, 3), np.float32)


@dataclass(frozen=True)
class MapView:
    """The outputs for one frame, valid until the next. Points are in the optical frame.

    Attributes:
        grid: None without extrinsics, and for an untrusted frame without odometry.
        visibility: None unless this frame was added to `grid`. Nothing is cleared then.
    """

    frame: PerceptionFrame
    pixels: ClassifiedPixels
    config: NavigationConfig
    is_trusted: bool
    projection: GroundProjection | None = None
    grid: OccupancyGrid | None = None
    pose: Pose2D = ORIGIN
    visibility: Visibility | None = None
    has_odometry: bool = False

    @property
    def obstacles(self) -> np.ndarray:
        """(N, 3) points in each occupied cell; without extrinsics, at each obstacle pixel."""
        if self.projection is None and self.is_trusted:
            is_obstacle = ~self.pixels.is_floor & np.isfinite(self.pixels.depth)
            return self._back_project(self.pixels.depth)[is_obstacle]
        if self.grid is None:
            return NO_POINTS
        grid, (base_x, base_y, yaw) = self.grid, self.grid.to_cell_coordinates(self.pose)
        cells = np.flatnonzero(grid.is_occupied)
        rows, columns = np.divmod(cells, grid.size)
        x, y = Pose2D(yaw=-yaw).transform_points(
            (columns.astype(np.float32) + (0.5 - base_x)) * grid.cell_size,
            (rows.astype(np.float32) + (0.5 - base_y)) * grid.cell_size,
        )
        bottom, top = grid.bottom.take(cells), grid.top.take(cells)
        heights = bottom + POINT_HEIGHT_FRACTIONS * (top - bottom)
        max_height = max(self.config.robot_height - MIN_POINT_HEIGHT_M, MIN_POINT_HEIGHT_M)
        return self._to_optical_frame(x, y, heights.clip(MIN_POINT_HEIGHT_M, max_height))

    @property
    def free_space(self) -> np.ndarray:
        """(N, 3) the end of a clearing ray on each bearing, on the floor."""
        if not (self.grid and self.projection and self.visibility):
            return NO_POINTS
        extrinsics, indices = self.projection.extrinsics, np.flatnonzero(self.visibility.reach > 0)
        angles = get_bearings(indices) + self.projection.heading
        if self.has_odometry:
            # A costmap clears and then marks, so `obstacles` restores every remembered mark.
            # Stopping at those too would leave the cells behind them lethal after they fade.
            is_blocked = (self.grid.is_occupied & (self.grid.hit_age == 0)).view(np.uint8)
        else:
            # A costmap clears whole cells along a ray, so rays keep one cell from a recent hit.
            is_blocked = cv2.dilate(self._is_blocked.view(np.uint8), np.ones((3, 3), np.uint8))
        (free_ranges,) = self._cast_rays([is_blocked], extrinsics.x, extrinsics.y, angles)
        ranges = np.minimum(free_ranges - self.grid.cell_size, self.visibility.reach[indices])
        ranges, angles = ranges[ranges > 0], angles[ranges > 0]
        x, y = extrinsics.x + ranges * np.cos(angles), extrinsics.y + ranges * np.sin(angles)
        return self._to_optical_frame(x, y, np.zeros_like(x))

    @property
    def scan(self) -> np.ndarray:
        """(`BEARING_COUNT`,) ranges from the base: +Inf for free to `max_range`, NaN for unknown.

        Any range clears the way to it, so a beam has one only where this frame looks.
        """
        scan = np.full(BEARING_COUNT, np.nan, np.float32)
        if not (self.grid and self.projection and self.visibility):
            return scan
        extrinsics, heading = self.projection.extrinsics, self.projection.heading
        max_range = self.config.max_range
        angles = get_bearings(np.arange(BEARING_COUNT))

        def get_camera_bearings(angles: np.ndarray, ranges: np.ndarray | float) -> np.ndarray:
            x, y = ranges * np.cos(angles) - extrinsics.x, ranges * np.sin(angles) - extrinsics.y
            return get_bearing_indices(np.arctan2(y, x) - heading)

        is_in_view = np.isfinite(self.visibility.max_descent)
        far_bearings = get_camera_bearings(angles, max_range)
        beams = np.flatnonzero(
            is_in_view[far_bearings] | is_in_view[get_camera_bearings(angles, max_range / 8)]
        )
        masks = [self.grid.is_occupied.view(np.uint8), self._is_blocked.view(np.uint8)]
        marked_ranges, ranges = self._cast_rays(masks, 0, 0, angles[beams])
        is_known = np.isfinite(ranges) | (self.visibility.reach[far_bearings[beams]] >= max_range)
        # A hit that is not yet a mark gives no range, but the beam must not clear through it.
        is_known &= marked_ranges <= ranges + SCAN_CLEARING_TOLERANCE_M
        end_bearings = get_camera_bearings(angles[beams], np.minimum(ranges, max_range))
        is_known &= ~is_in_view[end_bearings] | (self.visibility.reach[end_bearings] > 0)
        scan[beams[is_known]] = (ranges[is_known] * (1 - SCAN_MARGIN)).clip(min=MIN_RANGE_M)
        return scan

    @property
    def aligned_points(self) -> np.ndarray:
        """(H, W, 3) a point for each pixel, NaN above the robot."""
        depth = self.pixels.depth
        if projection := self.projection:
            depth = np.where(
                self.pixels.is_floor & (projection.descent > 0), projection.ground_depth, depth
            )
            max_height = get_max_obstacle_height(projection, self.config)
            depth = np.where(projection.compute_heights(depth) <= max_height, depth, np.nan)
        return self._back_project(depth)

    @cached_property
    def _is_blocked(self) -> np.ndarray:
        """A thin obstacle flickers, and must not be cleared in the frames that miss it."""
        assert self.grid
        return self.grid.is_occupied | (self.grid.hit_age <= self.config.hold_time)

    def _cast_rays(
        self, masks: list[np.ndarray], x: float, y: float, angles: np.ndarray
    ) -> list[np.ndarray]:
        """Return each ray's range to the first nonzero cell of each mask, or infinity.

        The rays start at `x`, `y` of the footprint frame.
        """
        assert self.grid
        if not len(angles):
            return [angles] * len(masks)
        cell_size, pose = self.grid.cell_size, self.grid.to_cell_coordinates(self.pose)
        column, row = pose.transform_points(x / cell_size, y / cell_size)
        steps = np.arange(0, self.config.max_range / cell_size, RAY_STEP_CELLS, dtype=np.float32)
        columns = np.outer(np.cos(angles + pose.yaw), steps) + np.float32(column - 0.5)
        rows = np.outer(np.sin(angles + pose.yaw), steps) + np.float32(row - 0.5)
        samples = (cv2.remap(mask, columns, rows, cv2.INTER_NEAREST).view(bool) for mask in masks)
        return [
            np.where(it.any(1), steps[it.argmax(1)] * cell_size, np.float32(math.inf))
            for it in samples
        ]

    def _to_optical_frame(self, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
        assert self.projection
        extrinsics = self.projection.extrinsics
        offsets = [x - extrinsics.x, y - extrinsics.y, z - extrinsics.height]
        axes = np.reshape(extrinsics.rotation, (3, 3)).T.tolist()
        points = np.empty((*z.shape, 3), np.float32)
        for index, (along_x, along_y, along_z) in enumerate(axes):
            points[..., index] = along_x * offsets[0] + along_y * offsets[1] + along_z * offsets[2]
        return points.reshape(-1, 3)

    def _back_project(self, depth: np.ndarray) -> np.ndarray:
        assert self.frame.camera
        depth = depth[..., None].astype(np.float32)
        return np.concatenate([compute_pixel_rays(self.frame.camera) * depth, depth], axis=2)
