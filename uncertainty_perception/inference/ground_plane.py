"""What the ground plane says about depth: on the floor, and for what stands on it."""

import math
from functools import lru_cache

import cv2
import numpy as np

from uncertainty_perception.core.ground_projection import (
    MIN_DESCENT,
    MIN_FLOOR_FRACTION,
    TILT_STD,
    GroundProjection,
)
from uncertainty_perception.inference.anchors import (
    Anchors,
    compute_median,
    compute_squared_gradient,
    subsample_evenly,
)

MIN_FLOOR_CONFIDENCE = 0.35
MAX_GROUND_LOG_STD = 0.6  # nearer to the horizon, the plane says nothing
FIT_PIXEL_COUNT, FLOOR_ANCHOR_COUNT, CONTACT_ANCHOR_COUNT = 300, 32, 48
# In log depth: how much nearer a floor pixel may be than the plane, and than the other floor.
PLANE_TOLERANCE, CONSENSUS_TOLERANCE = 0.2, 0.24
FLOOR_ANCHOR_STD, MAX_SHARED_STD = 0.03, 0.22
# The standard deviation of a contact anchor: a constant, a term for each meter of height, and a
# term for the change in log range that the network predicts from the contact point.
CONTACT_STD, CONTACT_STD_PER_M, CONTACT_STD_PER_LOG_RANGE = 0.22, 0.43, 1.6
MAX_CONTACT_STD = 0.55
BEARING_BIN_COUNT = 40
# Measurements refit the plane if this many of them, and this fraction, lie on floor pixels.
MIN_REFIT_COUNT, MIN_REFIT_FRACTION = 6, 0.1
REFIT_PRIOR_STD, REFIT_NOISE_STD = 0.05, 0.015
MAX_MEASURED_LOG_ERROR = 0.3


class GroundPlane:
    """The ground plane of one frame.

    Attributes:
        log_depth, log_std: (H, W) the plane's log depth at each pixel, and its uncertainty.
        floor_mask: (H, W) bool, the pixels that are accepted as floor.
        floor_ratio: The network's depth of the floor over the plane's. None without floor.
        is_contradicted: Whether the labels or the measurements rule this plane out.
    """

    def __init__(
        self,
        projection: GroundProjection,
        network_log_depth: np.ndarray,
        floor_confidence: np.ndarray,
        measured_depth: np.ndarray | None,
        min_floor_ratio: float,
    ) -> None:
        """`min_floor_ratio` is the lowest `floor_ratio` that the camera's height explains."""
        self._projection, self._network_log_depth = projection, network_log_depth
        self.log_depth = projection.ground_log_depth
        self.log_std = projection.ground_log_std
        self.floor_mask = np.zeros(network_log_depth.shape, bool)
        self.floor_ratio: float | None = None

        is_labeled = floor_confidence >= MIN_FLOOR_CONFIDENCE
        min_count = MIN_FLOOR_FRACTION * is_labeled.size
        self.is_contradicted = projection.is_floor_above_horizon(is_labeled)
        is_labeled &= self.log_std < MAX_GROUND_LOG_STD
        if np.count_nonzero(is_labeled) < min_count:
            return
        indices = subsample_evenly(np.flatnonzero(is_labeled), FIT_PIXEL_COUNT)
        log_ratios = network_log_depth.take(indices) - self.log_depth.take(indices)
        self.floor_ratio = math.exp(compute_median(log_ratios))
        if measured_depth is not None:
            self._refit_to_measurements(measured_depth, is_labeled)
        self._select_floor(is_labeled, min_count, min_floor_ratio)

    def create_anchors(self, with_contacts: bool) -> Anchors:
        """Return anchors on the floor, and optionally on surfaces that rise from its boundary."""
        pixels = _get_bearing_columns(self._projection)
        is_floor = self.floor_mask.take(pixels) & (pixels >= 0)
        indices = subsample_evenly(pixels[is_floor], FLOOR_ANCHOR_COUNT)
        variance = self.log_std.take(indices) ** 2 + FLOOR_ANCHOR_STD**2
        floor_anchors = Anchors(indices, self.log_depth.take(indices), variance)
        if not with_contacts:
            return floor_anchors
        return Anchors.concatenate([floor_anchors, self._create_contact_anchors(pixels, is_floor)])

    def compute_shared_variance(self, log_depth: np.ndarray) -> np.ndarray:
        """Return the variance that the plane's tilt passes on to whatever stands at that depth.

        All ground anchors share this error, so their number does not reduce it.
        """
        tilt_per_meter = np.float32(TILT_STD / self._projection.extrinsics.height)
        std = tilt_per_meter * np.exp(log_depth) * self._projection.planar_range
        return np.square(np.minimum(std, MAX_SHARED_STD))

    def _refit_to_measurements(self, measured_depth: np.ndarray, is_labeled: np.ndarray) -> None:
        """Follow a ramp or a pitching robot. A plane is linear in inverse depth."""
        projection, is_measured = self._projection, measured_depth > 0
        indices = np.flatnonzero(is_measured & is_labeled)
        measured_count = np.count_nonzero(is_measured)
        if len(indices) < max(MIN_REFIT_COUNT, MIN_REFIT_FRACTION * measured_count):
            return
        indices = subsample_evenly(indices, FIT_PIXEL_COUNT)
        axes = projection.descent, projection.ray_x, projection.ray_y
        design = np.column_stack([axis.take(indices) for axis in axes])
        height = np.float32(projection.extrinsics.height)
        residuals = height / measured_depth.take(indices) - design[:, 0]
        change, prior = np.zeros(3), np.eye(3) * (REFIT_NOISE_STD / REFIT_PRIOR_STD) ** 2
        for scale in REFIT_NOISE_STD * np.array([4, 2, 1]):
            weights = 1 / (1 + ((residuals - design @ change) / scale) ** 2) ** 2
            weighted = design.T * weights
            change = np.linalg.solve(weighted @ design + prior, weighted @ residuals)
        descent = projection.descent + sum(map(np.multiply, change.astype(np.float32), axes))
        self.log_depth = np.log(height / descent.clip(min=MIN_DESCENT))

        # A ramp tilts the plane. It does not move the floor that is nearest to the robot.
        is_near = design[:, 0] >= compute_median(design[:, 0])
        log_errors = np.log1p(residuals[is_near] / design[is_near, 0])
        is_majority = len(indices) == FIT_PIXEL_COUNT or 2 * len(indices) > measured_count
        if is_majority and abs(compute_median(log_errors)) > MAX_MEASURED_LOG_ERROR:
            self.is_contradicted = True

    def _select_floor(self, is_labeled: np.ndarray, min_count: float, min_ratio: float) -> None:
        """Reject raised surfaces that are labeled as floor, such as a table.

        The network's error on the floor is fitted as a line in the plane's log depth, since the
        network compresses distances. Only pixels that are too near count as outliers.
        """
        log_ratios = self._network_log_depth - self.log_depth
        is_labeled = is_labeled & (
            log_ratios > math.log(min_ratio) - PLANE_TOLERANCE - 2 * self.log_std
        )
        indices = subsample_evenly(np.flatnonzero(is_labeled), FIT_PIXEL_COUNT)
        if np.count_nonzero(is_labeled) < min_count:
            return
        x, y = self.log_depth.take(indices), log_ratios.take(indices)
        slope, intercept = 0.0, float(np.sort(y)[2 * len(y) // 3])
        for _ in range(3):
            weights = 1 / (1 + (np.minimum(y - slope * x - intercept, 0) / 0.15) ** 2) ** 2
            weights /= weights.sum()
            x_mean, y_mean = float(weights @ x), float(weights @ y)
            covariance = float(weights @ ((x - x_mean) * (y - y_mean)))
            slope = min(max(covariance / (float(weights @ (x - x_mean) ** 2) + 0.002), -1), 0.2)
            intercept = y_mean - slope * x_mean
        residuals = log_ratios - slope * self.log_depth - intercept
        self.floor_mask = is_labeled & (residuals > -CONSENSUS_TOLERANCE)

    def _create_contact_anchors(self, pixels: np.ndarray, is_floor: np.ndarray) -> Anchors:
        """Assume that a surface is vertical, and so keeps the range at which it meets the floor."""
        projection = self._projection
        row_indices = np.arange(len(pixels))[:, None]
        last_floor_rows = np.maximum.accumulate(np.where(is_floor, row_indices, -1), axis=0)
        rows, columns = np.nonzero(~is_floor & (last_floor_rows >= 0) & (pixels >= 0))
        indices, contact_rows = pixels[rows, columns], last_floor_rows[rows, columns]
        contacts = pixels[contact_rows, columns]
        first_raised = np.maximum(pixels[contact_rows + 1, columns], 0)

        range_ratios = np.log(
            projection.planar_range.take(contacts) / projection.planar_range.take(indices)
        )
        log_depth = range_ratios + self.log_depth.take(contacts)
        heights = projection.extrinsics.height - np.exp(log_depth) * projection.descent.take(
            indices
        )
        network = self._network_log_depth
        predicted_change = network.take(indices) - network.take(first_raised) - range_ratios
        variance = (
            self.log_std.take(contacts) ** 2
            + CONTACT_STD**2
            + (CONTACT_STD_PER_M * heights) ** 2
            + (CONTACT_STD_PER_LOG_RANGE * predicted_change) ** 2
        )
        kept = subsample_evenly(np.flatnonzero(variance < MAX_CONTACT_STD**2), CONTACT_ANCHOR_COUNT)
        return Anchors(indices[kept], log_depth[kept], variance[kept])


def estimate_floor_confidence(projection: GroundProjection, log_depth: np.ndarray) -> np.ndarray:
    """For a model without a floor class: 1 where the depth's gradient is the plane's, else 0."""
    plane_log_depth = projection.ground_log_depth
    mismatch = compute_squared_gradient(cv2.blur(log_depth - plane_log_depth, (5, 5)))
    is_parallel = mismatch < 0.4 * compute_squared_gradient(cv2.blur(plane_log_depth, (5, 5)))
    return is_parallel.astype(np.float32)


@lru_cache(maxsize=2)
def _get_bearing_columns(projection: GroundProjection) -> np.ndarray:
    """Return flat pixel indices by elevation, rising, and by bearing; -1 outside the image.

    A column is a vertical plane through the camera, for any pitch and roll.
    """
    elevation = np.arctan2(-projection.descent, projection.planar_range)
    shape = min(elevation.shape) * 4 // 5, BEARING_BIN_COUNT
    rows, columns = (
        ((angles - angles.min()) * ((count - 0.01) / np.ptp(angles))).astype(np.intp).ravel()
        for angles, count in zip((elevation, projection.bearing), shape, strict=True)
    )
    pixels = np.full(shape, -1)
    pixels[rows, columns] = np.arange(elevation.size)
    return pixels
