"""A rolling log-odds grid. The caller passes the poses and the time."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.core.ground_projection import GroundProjection
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.observation import (
    Hits,
    Visibility,
    get_bearing_indices,
    get_bearings,
)

HIT_LOG_ODDS, MISS_LOG_ODDS = 1.4, 2.1
MIN_LOG_ODDS, MAX_LOG_ODDS = -2.0, 2.5
OCCUPIED_LOG_ODDS = math.log(64.5 / 35.5)  # the least that `to_percent` rounds to 65
FULL_WEIGHT_RANGE_RATIO = 6.0  # floor within this many camera heights counts fully
MIN_MISS_WEIGHT = 0.25
# A second hit within this distance of a recent one overrides earlier evidence of free space.
CONFIRMATION_RADIUS_M = 0.35
FOOTPRINT_RADIUS_M = 0.1  # whatever the robot's shape, it stands on this much free floor
HEIGHT_MARGIN_M = 0.03
RECENTER_CELL_COUNT = 10


class _View(NamedTuple):
    """The camera in the grid: `x` and `y` in cells, `heading` in radians, `height` in meters."""

    x: float
    y: float
    heading: float
    height: float
    cell_size: float
    visibility: Visibility

    def to_polar(self, columns: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ranges in meters and the bearing indices of these cells' centers."""
        x, y = columns + (0.5 - self.x), rows + (0.5 - self.y)
        ranges = np.sqrt(x**2 + y**2) * self.cell_size + 1e-6
        return ranges, get_bearing_indices(np.arctan2(y, x) - self.heading)

    def get_visible_heights(self, ranges: np.ndarray, bearings: np.ndarray) -> tuple:
        """Return the heights between which a ray passes clearly inside the image."""
        lowest = self.height - self.visibility.max_descent.take(bearings) * ranges
        highest = self.height - self.visibility.min_descent.take(bearings) * ranges
        return lowest + HEIGHT_MARGIN_M, highest


class OccupancyGrid:
    """Square (rows along y, columns along x) float32 layers around the robot.

    Attributes:
        origin: The column and row of cell (0, 0), counted from the frame's origin.
        log_odds: Exactly 0 where nothing was observed.
        hit_age: Seconds since each cell's last hit.
        bottom, top: The heights in meters between which its obstacle was last seen.
        provisional: 1 where only provisional hits have raised the cell, and otherwise 0.
    """

    def __init__(self, config: NavigationConfig) -> None:
        self.cell_size = config.cell_size
        self.size = 2 * (math.ceil(config.max_range / self.cell_size) + RECENTER_CELL_COUNT)
        self.origin = (-self.size // 2,) * 2
        self._empty = np.array([0, np.inf, 0, 0, 0], np.float32)[:, None, None]
        self._layers = np.tile(self._empty, (1, self.size, self.size))
        self.log_odds, self.hit_age, self.bottom, self.top, self.provisional = self._layers
        self._timestamp: float | None = None

    @property
    def is_occupied(self) -> np.ndarray:
        return self.log_odds >= OCCUPIED_LOG_ODDS

    def to_percent(self) -> np.ndarray:
        """Return int8 probabilities of occupancy from 0 to 100, and -1 for unknown."""
        log_odds = np.where(self.log_odds >= MAX_LOG_ODDS, np.float32(10), self.log_odds)
        percent = (100 / (1 + np.exp(-log_odds)) + 0.5).astype(np.int8)
        percent[self.log_odds == 0] = -1
        return percent

    def to_cell_coordinates(self, pose: Pose2D) -> Pose2D:
        """Return `pose` in units of cells, from the corner of cell (0, 0).

        Odometry can be too far from its origin for float32, and these coordinates are not.
        """
        x, y = (
            value / self.cell_size - origin
            for value, origin in zip(pose[:2], self.origin, strict=True)
        )
        return Pose2D(x, y, pose.yaw)

    def update(
        self,
        hits: Hits,
        visibility: Visibility,
        projection: GroundProjection,
        pose: Pose2D,
        timestamp: float,
        config: NavigationConfig,
    ) -> None:
        """Add one trusted frame's evidence. The grid must be centered on `pose`."""
        elapsed = 0.0 if self._timestamp is None else abs(timestamp - self._timestamp)
        self._timestamp = timestamp
        self.hit_age += max(elapsed, 1e-3)
        pose, extrinsics = self.to_cell_coordinates(pose), projection.extrinsics
        x, y = pose.transform_points(extrinsics.x / self.cell_size, extrinsics.y / self.cell_size)
        view = _View(
            x, y, pose.yaw + projection.heading, extrinsics.height, self.cell_size, visibility
        )
        recent_seconds = max(config.hold_time, 1.5 * min(elapsed, 1))
        self._add_hits(hits, pose, view, recent_seconds)
        # A misplaced mark may lie where no later frame sees the floor, and would stay for ever.
        is_expired = (self.provisional > 0) & (self.hit_age > recent_seconds) & (self.log_odds > 0)
        self.log_odds[is_expired] = 0
        self._add_misses(view, config.hold_time)
        radius = round(FOOTPRINT_RADIUS_M / self.cell_size)
        cv2.circle(self.log_odds, (int(pose.x), int(pose.y)), radius, MIN_LOG_ODDS, cv2.FILLED)

    def recenter(self, pose: Pose2D) -> None:
        """Roll the grid so that the robot is near its center."""
        x, y, _ = self.to_cell_coordinates(pose)
        columns, rows = (math.floor(value) - self.size // 2 for value in (x, y))
        if max(abs(columns), abs(rows)) < RECENTER_CELL_COUNT:
            return
        self.origin = self.origin[0] + columns, self.origin[1] + rows

        def get_overlap(shift: int) -> slice:
            return slice(max(shift, 0), max(self.size + min(shift, 0), 0))

        kept = self._layers[:, get_overlap(rows), get_overlap(columns)].copy()
        self._layers[:] = self._empty
        self._layers[:, get_overlap(-rows), get_overlap(-columns)] = kept

    def _add_hits(self, hits: Hits, pose: Pose2D, view: _View, confirmation_seconds: float) -> None:
        x, y = map(
            np.floor, pose.transform_points(hits.x / self.cell_size, hits.y / self.cell_size)
        )
        # A cell at the edge of the view, whose center is outside it, could never be cleared again.
        ranges, bearings = view.to_polar(x, y)
        lowest, highest = view.get_visible_heights(ranges, bearings)
        is_kept = (hits.bottom < highest) & (np.maximum(hits.top, HEIGHT_MARGIN_M) > lowest)
        is_kept &= (np.minimum(x, y) >= 0) & (np.maximum(x, y) < self.size)
        # Where several hits share a cell, the last one assigned is the strongest.
        kept = np.flatnonzero(is_kept)
        kept = kept[np.argsort(hits.weight[kept])]
        cells = y[kept].astype(np.intp), x[kept].astype(np.intp)
        # A walking person enters new cells in each frame, and so could never outweigh the free
        # space that those have gathered.
        window = np.ones((2 * round(CONFIRMATION_RADIUS_M / self.cell_size) + 1,) * 2, np.uint8)
        is_confirmed = cv2.dilate((self.hit_age <= confirmation_seconds).view(np.uint8), window)
        prior = self.log_odds[cells]
        is_established = (prior > 0) & (self.provisional[cells] == 0)
        self.provisional[cells] = hits.is_provisional[kept] & ~is_established
        prior = np.where(is_confirmed[cells], prior.clip(min=0), prior)
        posterior = np.minimum(prior + HIT_LOG_ODDS * hits.weight[kept], MAX_LOG_ODDS)
        self.log_odds[cells] = np.where(posterior == 0, 1e-6, posterior)
        self.hit_age[cells] = 0
        self.bottom[cells], self.top[cells] = hits.bottom[kept], hits.top[kept]

    def _add_misses(self, view: _View, hold_time: float) -> None:
        """Lower cells whose floor is seen, and marks that the camera now sees through."""
        visibility = view.visibility
        angles = get_bearings(np.arange(len(visibility.reach))) + view.heading
        columns, rows = (
            slice(max(int(ends.min(initial=start)), 0), max(int(ends.max(initial=start)) + 1, 0))
            for start, direction in ((view.x, np.cos(angles)), (view.y, np.sin(angles)))
            for ends in [start + direction * visibility.reach / self.cell_size]
        )
        log_odds, hit_age, bottom, top = self._layers[:4, rows, columns]
        indices = np.arange(self.size, dtype=np.float32)
        ranges, bearings = view.to_polar(indices[None, columns], indices[rows, None])
        cells = np.nonzero((ranges < visibility.reach.take(bearings)) & (hit_age > hold_time))
        ranges, bearings, prior = ranges[cells], bearings[cells], log_odds[cells]

        # A mark below or above the field of view is in a blind zone, and stays.
        lowest, highest = view.get_visible_heights(ranges, bearings)
        is_marked = prior > 0
        is_seen_through = is_marked & (np.maximum(top[cells], HEIGHT_MARGIN_M) > lowest)
        is_seen_through &= ranges < visibility.clear_range.take(bearings)
        is_floor_seen = visibility.is_floor[bearings, (ranges / self.cell_size).astype(np.intp)]
        is_miss = (is_floor_seen | is_seen_through) & ((bottom[cells] < highest) | ~is_marked)
        # The floor's relative range error grows with range over height.
        weights = (FULL_WEIGHT_RANGE_RATIO * view.height / ranges).clip(MIN_MISS_WEIGHT, 1)
        posterior = np.maximum(prior - MISS_LOG_ODDS * weights, MIN_LOG_ODDS)
        log_odds[cells] = np.where(is_miss, np.where(posterior == 0, -1e-6, posterior), prior)
