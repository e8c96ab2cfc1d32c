"""Scores `scan` and `occupancy` against a depth camera, with none of the product's mapping code."""

import math
from collections import Counter

import cv2
import numpy as np

from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.core.ground_projection import GroundProjection
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.navigation.observation import BEARING_COUNT
from uncertainty_perception.navigation.occupancy_grid import OccupancyGrid

CELL_SIZE_M = 0.05
WINDOW_RADIUS = 80  # cells around the robot that are compared, and that the reference remembers
MIN_OBSTACLE_HEIGHT_M, MAX_OBSTACLE_HEIGHT_M, MAX_FLOOR_HEIGHT_M = 0.1, 1.5, 0.05
SECTOR_DEGREES, SECTOR_COUNT, MIN_SECTOR_POINT_FRACTION = 3, 18, 1e-4
HALF_FIELD_OF_VIEW = math.radians(28)
FOUND_RADIUS_M, OPEN_FLOOR_CLEARANCE_M = 0.2, 0.25
PATH_LENGTH_M, ROBOT_RADIUS_M = 1.5, 0.22
OFFSETS = np.arange(-WINDOW_RADIUS, WINDOW_RADIUS)


class Rates:
    """Pools each rate's numerator and denominator over frames."""

    def __init__(self) -> None:
        self._hits, self._totals = Counter[str](), Counter[str]()

    def update(self, name: str, outcomes: np.ndarray | bool) -> None:
        self._hits[name] += int(np.sum(outcomes))
        self._totals[name] += np.size(outcomes)

    def compute(self) -> dict[str, float]:
        return {name: self._hits[name] / max(total, 1) for name, total in self._totals.items()}


def get_true_points(example: Example, is_floor: np.ndarray | None = None) -> list[np.ndarray]:
    """Return (2, N) x and y in the footprint frame, of the obstacles and of the floor."""
    extrinsics, depth = example.context.extrinsics, example.depth
    projection = GroundProjection(example.camera_model, extrinsics)
    points = [extrinsics.x + depth * projection.ray_x, extrinsics.y + depth * projection.ray_y]
    heights, is_valid = projection.compute_heights(depth), example.valid_depth_mask
    if is_floor is None:
        is_floor = np.abs(heights) < MAX_FLOOR_HEIGHT_M
    is_obstacle = (heights > MIN_OBSTACLE_HEIGHT_M) & (heights < MAX_OBSTACLE_HEIGHT_M) & ~is_floor
    return [np.array(points)[:, is_valid & mask] for mask in (is_obstacle, is_floor)]


def get_window_center(pose: Pose2D) -> tuple[int, int]:
    return math.floor(pose.x / CELL_SIZE_M), math.floor(pose.y / CELL_SIZE_M)


def get_window_coordinates(pose: Pose2D) -> list[np.ndarray]:
    """Return the x and y in the odometry frame of each cell's center in the window."""
    return np.meshgrid(
        *((OFFSETS + index + 0.5) * CELL_SIZE_M for index in get_window_center(pose))
    )


def crop_to_window(grid: OccupancyGrid, pose: Pose2D) -> np.ndarray:
    """Return the product's grid in percent, in the window."""
    column, row = np.subtract(get_window_center(pose), grid.origin)
    return grid.to_percent()[np.ix_(OFFSETS + row, OFFSETS + column)]


class ReferenceGrid:
    """The depth camera's log-odds in the window. It forgets the rest, since odometry drifts."""

    def __init__(self) -> None:
        self.log_odds = np.zeros((len(OFFSETS),) * 2, np.float32)
        self._center = 0, 0

    def update(self, obstacles: np.ndarray, floor: np.ndarray, pose: Pose2D) -> None:
        center = get_window_center(pose)
        shift = np.column_stack([np.eye(2), np.subtract(self._center, center)])
        self.log_odds = cv2.warpAffine(self.log_odds, shift, self.log_odds.shape)
        self._center = center
        edges = [(np.append(OFFSETS, WINDOW_RADIUS) + index) * CELL_SIZE_M for index in center]
        obstacle_counts, floor_counts = (
            np.histogram2d(*pose.transform_points(*points), edges)[0].T
            for points in (obstacles, floor)
        )
        change = np.where(obstacle_counts >= 10, 0.85, -0.4 * (floor_counts > 0))
        self.log_odds = (self.log_odds + change).clip(-2, 3).astype(np.float32)


def score_scan(rates: Rates, scan: np.ndarray, obstacles: np.ndarray, floor: np.ndarray) -> None:
    """Compare each sector's nearest range with the depth camera's in the same frame."""
    beam_count = BEARING_COUNT * SECTOR_DEGREES // 360
    point_rank = round(MIN_SECTOR_POINT_FRACTION * 640 * 480)  # fewer points are noise
    obstacle_sectors, floor_sectors = (
        np.floor(np.degrees(np.arctan2(y, x)) / SECTOR_DEGREES) for x, y in (obstacles, floor)
    )
    for sector in range(-SECTOR_COUNT // 2, SECTOR_COUNT // 2):
        ranges = np.sort(np.hypot(*obstacles[:, obstacle_sectors == sector]))
        true_range = ranges[point_rank] if len(ranges) > point_rank else np.inf
        floor_range = np.hypot(*floor[:, floor_sectors == sector]).max(initial=0)
        start = BEARING_COUNT // 2 + sector * beam_count
        reported = np.fmin.reduce(scan[start : start + beam_count], initial=np.inf)
        if true_range < 2:
            rates.update("scan: obstacle within 2 m missed", reported > true_range + 0.3)
        elif true_range > 2.5 and (true_range < np.inf or floor_range > 2.5):
            rates.update("scan: false mark within 1.5 m", reported < 1.5)


def score_cells(
    rates: Rates, percent: np.ndarray, reference: np.ndarray, region: np.ndarray
) -> None:
    """All three arguments are arrays of the window."""
    is_marked, is_obstacle = percent >= 65, reference > 0.5
    is_open = (reference < 0) & ~_dilate(is_obstacle, OPEN_FLOOR_CLEARANCE_M)
    rates.update("obstacle cells found", _dilate(is_marked, FOUND_RADIUS_M)[is_obstacle & region])
    rates.update("open floor marked", is_marked[is_open & region])


def get_region_ahead(pose: Pose2D, camera_x: float, near: float, far: float) -> np.ndarray:
    """Return the window's cells that are in view, from `near` to `far` meters ahead of the base."""
    x, y = get_window_coordinates(pose)
    ahead, left = Pose2D(yaw=-pose.yaw).transform_points(x - pose.x, y - pose.y)
    is_in_view = np.abs(np.arctan2(left, ahead - camera_x)) < HALF_FIELD_OF_VIEW
    return is_in_view & (ahead > near) & (ahead < far)


def is_path_open(percent: np.ndarray, poses: list[Pose2D]) -> bool:
    """`poses` start at the present one, and run to the end of the recording."""
    positions = np.array(poses)[:, :2]
    lengths = np.append(0, np.cumsum(np.hypot(*np.diff(positions, axis=0).T)))
    samples = np.arange(0, min(PATH_LENGTH_M, lengths[-1]) + 1e-6, CELL_SIZE_M)
    distances = np.hypot(
        *(
            centers[percent >= 65][:, None] - np.interp(samples, lengths, path)
            for centers, path in zip(get_window_coordinates(poses[0]), positions.T, strict=True)
        )
    )
    return bool(distances.min(initial=np.inf) > ROBOT_RADIUS_M)


def _dilate(mask: np.ndarray, radius_m: float) -> np.ndarray:
    diameter = 2 * round(radius_m / CELL_SIZE_M) + 1
    disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
    return cv2.dilate(mask.astype(np.uint8), disk) > 0
