"""Which pixels are floor and which are obstacles, and at what depth."""

from typing import NamedTuple

import cv2
import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.ground_projection import GroundProjection
from uncertainty_perception.navigation.bearing_bins import get_bearing_bins
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.observation import PerceptionFrame
from uncertainty_perception.navigation.thin_obstacles import find_thin_obstacles

# Heights above the plane are a constant in meters plus a slope times the range.
# Labeled floor may rise this far, as on a ramp.
MAX_STEP_M, MAX_SLOPE = 0.04, 0.1
MAX_DROP_M = 0.08
# A lower surface is floor even without that label, unless it has a confident other one.
FLAT_HEIGHT_M, FLAT_SLOPE = 0.026, 0.007
# An obstacle pixel has full weight from this height, or if its whole interval is off the floor,
# or as its label's confidence goes from the first value to the second.
FULL_WEIGHT_HEIGHT_M, FULL_WEIGHT_SLOPE = 0.35, 0.02
CERTAIN_HEIGHT_M, CERTAIN_SLOPE = 0.028, 0.01
MIN_OBSTACLE_CONFIDENCE, FULL_OBSTACLE_CONFIDENCE = 0.72, 1.0
FLOOR_LABEL_WEIGHT = 0.33
# A pixel has half weight if it is this fraction farther than one within this many image widths.
EDGE_RANGE_RATIO, EDGE_RADIUS = 0.3, 0.03
MAX_UNLABELED_INTERVAL_RATIO = 1.5  # depth / lower, where only depth can identify the floor
PRECISE_INTERVAL_RATIO = 1.15  # depth / lower, below which flatness shows a cell to be free
# depth / lower. Where most off-floor pixels exceed the first, the floor's outline is the better
# measure of distance for those that exceed the second.
IMPRECISE_FRAME_RATIO, IMPRECISE_PIXEL_RATIO = 1.7, 1.4
DEPTH_SENSOR_MARGIN, GROUND_CONTACT_MARGIN = 1.02, 1.1
THIN_OBSTACLE_DEPTH_RATIO = 0.93  # the lowest part of a leg is not found
NOT_MEASURED = 65535


class ClassifiedPixels(NamedTuple):
    """(H, W) maps. `depth` and `lower` are NaN where the distance is unknown.

    `is_on_plane` is the floor without ramps. `obstacle_weight` runs from 0, as on floor, to 1.
    """

    depth: np.ndarray
    lower: np.ndarray
    is_floor: np.ndarray
    is_on_plane: np.ndarray
    obstacle_weight: np.ndarray
    is_missing: np.ndarray  # neither floor nor obstacle


def classify_pixels(
    frame: PerceptionFrame,
    projection: GroundProjection | None,
    floor_table: np.ndarray,
    config: NavigationConfig,
) -> ClassifiedPixels:
    """Decide from the labels, and from the heights above the ground plane where it is known.

    Args:
        floor_table: (256,) bool, true for the labels of floor classes.

    Raises:
        PerceptionError: Nothing gives a distance.
    """
    assert frame.camera is not None
    depth, lower = frame.depth, frame.lower
    if depth is None or lower is None:
        if frame.sensor_depth_mm is None and projection is None:
            raise PerceptionError(
                "a model without depth needs a mounting or aligned_depth: set camera_height, "
                "publish the camera's pose on TF, or add a depth camera"
            )
        depth = _resample_sensor_depth(frame.sensor_depth_mm, frame.camera.size)
        lower = depth / DEPTH_SENSOR_MARGIN
    is_missing = frame.is_missing
    if frame.sensor_depth_mm is not None:
        is_missing &= np.isnan(depth)
    is_floor_class, confidence = np.zeros(depth.shape, bool), np.zeros_like(depth)
    if frame.labels is not None and frame.confidence is not None and floor_table.any():
        is_floor_class, confidence = floor_table.take(frame.labels), frame.confidence
        if projection:
            depth, lower = _place_imprecise_pixels(
                depth, lower, is_floor_class | is_missing, projection
            )
    is_floor = is_floor_class & (confidence >= config.min_confidence)
    if projection is None:
        depth = np.where(is_missing, np.float32(np.nan), depth)
        weight = (~is_floor).astype(np.float32)
        return ClassifiedPixels(depth, lower, is_floor, is_floor, weight, is_missing)

    is_unknown = np.isnan(depth)
    if is_unknown.any():
        is_open = (is_floor | is_missing) & (projection.descent > 0)
        contact_depth = _compute_contact_depth(is_open, projection)
        depth = np.where(is_unknown, contact_depth, depth)
        lower = np.where(is_unknown, depth / GROUND_CONTACT_MARGIN, lower)
    # A hole or a step down is an obstacle at its near edge.
    max_drop = MAX_DROP_M + MAX_SLOPE * projection.ground_depth * projection.planar_range
    is_drop = projection.compute_heights(lower) < -max_drop
    if is_drop.any():
        depth = np.where(is_drop, _compute_contact_depth(~is_drop, projection), depth)
        lower = np.where(is_drop, depth / DEPTH_SENSOR_MARGIN, lower)
        is_floor_class &= ~is_drop
    if (
        frame.sensor_depth_mm is None
        and (is_thin := find_thin_obstacles(confidence * is_floor_class, projection)).any()
    ):
        contact_depth = THIN_OBSTACLE_DEPTH_RATIO * _compute_contact_depth(~is_thin, projection)
        is_thin &= contact_depth < depth
        depth = np.where(is_thin, contact_depth, depth)
        lower = np.where(is_thin, depth / GROUND_CONTACT_MARGIN, lower)
        is_floor_class, is_floor, confidence = (
            values * ~is_thin for values in (is_floor_class, is_floor, confidence)
        )
    heights, ranges = projection.compute_heights(depth), depth * projection.planar_range
    # Below the horizon, the far end of the interval is the lowest.
    far_heights = projection.compute_heights(depth * depth / lower)
    label_weight = (confidence - MIN_OBSTACLE_CONFIDENCE) * ~is_floor_class
    label_weight /= FULL_OBSTACLE_CONFIDENCE - MIN_OBSTACLE_CONFIDENCE
    is_flat = (heights < FLAT_HEIGHT_M + FLAT_SLOPE * ranges) & (label_weight <= 0) & ~is_unknown
    if not floor_table.any():
        is_flat &= depth < MAX_UNLABELED_INTERVAL_RATIO * lower
    is_raised = far_heights > CERTAIN_HEIGHT_M + CERTAIN_SLOPE * ranges
    is_ramp = (far_heights <= MAX_STEP_M + MAX_SLOPE * ranges) & ~_is_steep(
        heights, ranges, projection
    )
    is_floor = ((is_floor & (is_ramp | ~is_raised)) | is_flat) & ~(is_missing | is_drop)

    weight = np.maximum(heights / (FULL_WEIGHT_HEIGHT_M + FULL_WEIGHT_SLOPE * ranges), label_weight)
    weight += is_raised | is_drop
    weight = weight.clip(0, 1) * (1 - np.float32(1 - FLOOR_LABEL_WEIGHT) * is_floor_class)
    # A network blurs a depth edge into pixels that float behind the nearer surface.
    radius = max(round(EDGE_RADIUS * depth.shape[1]), 1)
    nearest = cv2.erode(ranges, np.ones((2 * radius + 1,) * 2, np.uint8))
    weight /= 1 + np.square(np.square((ranges / nearest - 1) / EDGE_RANGE_RATIO))
    is_precise = depth < PRECISE_INTERVAL_RATIO * lower
    is_on_plane = is_floor & ~is_raised & (is_floor_class | is_precise)
    weight *= ~(is_floor | is_missing)
    return ClassifiedPixels(depth, lower, is_floor, is_on_plane, weight, is_missing)


def _place_imprecise_pixels(
    depth: np.ndarray, lower: np.ndarray, is_open: np.ndarray, projection: GroundProjection
) -> tuple[np.ndarray, np.ndarray]:
    """Return `depth` and `lower`, with obstacles no farther than where the open pixels end.

    The frame decides first: where depth is mostly precise, a wrong label is the likelier error.
    """
    imprecise_count = np.count_nonzero(~is_open & (depth > IMPRECISE_FRAME_RATIO * lower))
    if 2 * imprecise_count <= np.count_nonzero(~is_open):
        return depth, lower
    contact_depth = _compute_contact_depth(is_open & (projection.descent > 0), projection)
    is_placed = ~is_open & (depth > IMPRECISE_PIXEL_RATIO * lower) & (contact_depth > lower)
    depth = np.where(is_placed, np.minimum(contact_depth, depth), depth)
    return depth, np.where(is_placed, depth / GROUND_CONTACT_MARGIN, lower)


def _is_steep(heights: np.ndarray, ranges: np.ndarray, projection: GroundProjection) -> np.ndarray:
    """Return where a surface rises by more than 45°, along the image of the vertical."""
    up_x, up_y = projection.extrinsics.rotation[6:8]
    kernel = np.array([[0, -up_y, 0], [-up_x, 0, up_x], [0, up_y, 0]], np.float32)
    return cv2.filter2D(heights, -1, kernel) > np.abs(cv2.filter2D(ranges, -1, kernel))


def _resample_sensor_depth(depth_mm: np.ndarray | None, size: tuple[int, int]) -> np.ndarray:
    """Return meters, NaN for none. Each block gives its minimum, so that thin obstacles remain."""
    if depth_mm is None:
        return np.full(size[::-1], np.nan, np.float32)
    block = np.ceil(np.divide(depth_mm.shape, size[::-1])).astype(int) + 1
    nearest = cv2.erode(depth_mm - np.uint16(1), np.ones(block, np.uint8))  # 0 wraps around
    nearest = cv2.resize(nearest, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return np.where(nearest == NOT_MEASURED, np.nan, (nearest + 1.0) / 1000).astype(np.float32)


def _compute_contact_depth(is_floor: np.ndarray, projection: GroundProjection) -> np.ndarray:
    """Place every pixel that is not floor where the floor first ends on its bearing."""
    bins = get_bearing_bins(projection)
    contact_ranges = bins.compute_minimum(bins.ground_range, ~is_floor)
    contact_depth = contact_ranges[bins.indices] / projection.planar_range
    return np.where(is_floor, projection.ground_depth, contact_depth)
