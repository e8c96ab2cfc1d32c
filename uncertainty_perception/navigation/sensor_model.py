"""The inverse sensor model: from classified pixels to evidence on the ground plane."""

from functools import lru_cache

import cv2
import numpy as np

from uncertainty_perception.core.camera import project_to_pixel_indices
from uncertainty_perception.core.ground_projection import GroundProjection
from uncertainty_perception.navigation.bearing_bins import get_bearing_bins
from uncertainty_perception.navigation.config import MIN_CELL_SIZE_M, NavigationConfig
from uncertainty_perception.navigation.observation import (
    BEARING_COUNT,
    BEARING_STEP,
    Hits,
    Visibility,
    get_bearings,
)
from uncertainty_perception.navigation.pixel_classification import ClassifiedPixels

# An obstacle pixel is spread along its ray, over these fractions of its interval's half width.
NEAR_SPREAD, FAR_SPREAD, MAX_SPREAD_M = 0.25, 0.17, 0.25
# A pixel above seen floor moves to where that floor ends, if this fraction of its half width and
# this tolerance reach there. Otherwise it overhangs the floor.
CONTACT_REACH, CONTACT_TOLERANCE_M, MAX_CONTACT_SHIFT_M = 0.85, 0.1, 2.0
CONTACT_MARGIN_M, CONTACT_THICKNESS_M = 0.12, 0.05
OVERHANG_WEIGHT = 0.28
MAX_OVERHANG_HALF_WIDTH_M = 0.4  # a less certain overhang yields to floor that is seen later
FULL_WEIGHT_HALF_WIDTH_M, MIN_WEIGHT = 0.22, 0.28
# The summed pixel weight at which a cell counts as hit, and counts fully, where one pixel spans
# the reference angle. Both scale with the pixels that a solid angle holds.
MIN_CELL_WEIGHT, FULL_CELL_WEIGHT = 2.7, 10.8
REFERENCE_FOCAL_LENGTH, REFERENCE_RANGE_M = 130.0, 4.0
# Deeper than this many cells behind a surface, no hit lies within this many bearings of floor.
SURFACE_CELL_COUNT, SHADOW_EDGE_BEARING_COUNT = 3, 20
# A hit is provisional if both its range and its pixels' mean half width exceed these.
PROVISIONAL_RANGE_M, PROVISIONAL_HALF_WIDTH_M = 2.0, 0.4
MIN_HEADROOM_M = 0.1


def get_max_obstacle_height(projection: GroundProjection, config: NavigationConfig) -> float:
    """The robot is at least as tall as its camera."""
    return max(config.robot_height, projection.extrinsics.height + MIN_HEADROOM_M)


def compute_evidence(
    pixels: ClassifiedPixels, projection: GroundProjection, config: NavigationConfig
) -> tuple[Hits, Visibility]:
    """Return where this frame sees obstacles, and where it sees that there are none."""
    bins = get_bearing_bins(projection)
    near_ranges = pixels.lower * projection.planar_range
    # Above the horizon, the near end of the interval is the lowest.
    is_low = projection.compute_heights(pixels.lower) <= get_max_obstacle_height(projection, config)
    is_low = (is_low | (projection.descent > 0)) & ~pixels.is_missing
    clear_range = np.minimum(
        bins.compute_minimum(near_ranges, is_low & ~pixels.is_floor),
        -bins.compute_minimum(-near_ranges, is_low),
    ).clip(min=0)

    rows = bins.visible_bearings
    ground_pixels = _get_ground_pixels(projection, config.cell_size, config.max_range)
    is_floor = np.zeros((BEARING_COUNT, ground_pixels.shape[1]), bool)
    is_floor[rows] = np.append(pixels.is_on_plane, False).take(ground_pixels)
    reach = clear_range.copy()
    floor_ends = is_floor.shape[1] - is_floor[rows, ::-1].argmax(1)
    reach[rows] = np.maximum(reach[rows], floor_ends * is_floor[rows].any(1) * config.cell_size)

    hits = _compute_hits(pixels, is_low, is_floor[rows], projection, config)
    reach = reach.clip(max=config.max_range)
    # A ray clears from the camera on, so it may not cross ground that the image does not show.
    if (is_hidden := pixels.is_missing & (projection.descent > 0)).any():
        reach[bins.indices[is_hidden]] = 0
    return hits, Visibility(is_floor, reach, clear_range, bins.max_descent, bins.min_descent)


def _compute_hits(
    pixels: ClassifiedPixels,
    is_low: np.ndarray,
    is_floor_seen: np.ndarray,
    projection: GroundProjection,
    config: NavigationConfig,
) -> Hits:
    """`is_floor_seen` is polar: the visible bearings by cells of range."""
    bins, step = get_bearing_bins(projection), np.float32(config.cell_size)
    ranges = pixels.depth * projection.planar_range
    indices = np.flatnonzero(is_low & (pixels.obstacle_weight > 0) & (ranges < config.max_range))
    rows, ranges = bins.indices.take(indices) - bins.visible_bearings.start, ranges.take(indices)
    half_widths = ranges * np.log(pixels.depth.take(indices) / pixels.lower.take(indices))
    half_widths = half_widths.clip(min=1e-6)
    starts = (ranges - np.minimum(NEAR_SPREAD * half_widths, MAX_SPREAD_M)).clip(min=0)
    ends = ranges + np.minimum(FAR_SPREAD * half_widths, MAX_SPREAD_M)

    range_count = is_floor_seen.shape[1]
    columns = np.where(is_floor_seen, np.int16(range_count), np.arange(range_count, dtype=np.int16))
    next_hidden_columns = np.minimum.accumulate(columns[:, ::-1], axis=1)[:, ::-1]
    contacts = step * next_hidden_columns[rows, (starts / step).astype(np.intp)]
    is_grounded = ranges + CONTACT_REACH * half_widths + CONTACT_TOLERANCE_M >= contacts
    starts += is_grounded * (contacts - CONTACT_MARGIN_M - starts).clip(0, MAX_CONTACT_SHIFT_M)
    ends = np.maximum(ends, starts + np.float32(CONTACT_THICKNESS_M) * is_grounded)
    precision = (FULL_WEIGHT_HALF_WIDTH_M / half_widths).clip(MIN_WEIGHT, 1)
    weights = pixels.obstacle_weight.take(indices) * precision
    weights *= np.where(is_grounded | (precision == 1), np.float32(1), np.float32(OVERHANG_WEIGHT))
    # A grid with a long range needs marks from the few pixels of a distant obstacle.
    weights *= (ranges / REFERENCE_RANGE_M).clip(1, config.cell_size / MIN_CELL_SIZE_M)
    is_grounded |= half_widths > MAX_OVERHANG_HALF_WIDTH_M
    heights = projection.compute_heights(pixels.depth).take(indices)

    first_cells, end_cells = (
        rows * range_count + columns.clip(max=range_count - 1)
        for columns in ((starts / step).astype(np.intp), (ends / step).astype(np.intp) + 1)
    )

    def sum_over_cells(values: np.ndarray) -> np.ndarray:
        """Each pixel adds its value at its first cell, and subtracts it after its last."""
        added = np.bincount(first_cells, values, is_floor_seen.size)
        return np.cumsum(added - np.bincount(end_cells, values, is_floor_seen.size))

    camera = projection.camera
    # A bearing holds at least one column of pixels.
    pixel_density = max(camera.fx, 1 / BEARING_STEP) * camera.fy / REFERENCE_FOCAL_LENGTH**2
    totals = sum_over_cells(weights)
    is_hit = (totals >= MIN_CELL_WEIGHT * pixel_density).reshape(is_floor_seen.shape)
    cells = np.flatnonzero(is_hit & ~_find_shadow_edges(is_hit, is_floor_seen))
    totals = totals[cells]
    mean_heights = sum_over_cells(weights * heights)[cells] / totals
    mean_half_widths = sum_over_cells(weights * half_widths)[cells] / totals
    has_contact = sum_over_cells(weights * is_grounded)[cells] > totals / 100
    rows, columns = np.divmod(cells, range_count)
    angles = get_bearings(rows + bins.visible_bearings.start) + projection.heading
    ranges, extrinsics = (columns + 0.5) * step, projection.extrinsics
    return Hits(
        extrinsics.x + ranges * np.cos(angles),
        extrinsics.y + ranges * np.sin(angles),
        np.minimum(totals / (FULL_CELL_WEIGHT * pixel_density), 1),
        np.where(has_contact, 0, mean_heights),
        mean_heights,
        (ranges > PROVISIONAL_RANGE_M) & (mean_half_widths > PROVISIONAL_HALF_WIDTH_M),
    )


def _find_shadow_edges(is_hit: np.ndarray, is_floor_seen: np.ndarray) -> np.ndarray:
    """Return the polar cells that an obstacle hides, and that have seen floor beside them.

    A network blurs an obstacle's outline into the floor behind it. Those pixels would mark a
    line along the ray, which closes passages that the camera has not seen yet.
    """
    columns = np.arange(is_hit.shape[1], dtype=np.int16)
    last_floor_columns = np.maximum.accumulate(columns * is_floor_seen, axis=1)
    fronts = np.maximum(last_floor_columns, is_hit.argmax(1).astype(np.int16)[:, None])
    window = np.ones((2 * SHADOW_EDGE_BEARING_COUNT + 1, 1), np.uint8)
    is_beside_floor = cv2.dilate(is_floor_seen.view(np.uint8), window).view(bool)
    return is_beside_floor & (columns - fronts > SURFACE_CELL_COUNT)


@lru_cache(maxsize=2)
def _get_ground_pixels(projection: GroundProjection, step: float, max_range: float) -> np.ndarray:
    """Return the flat index of the pixel that sees each polar cell of the ground plane, or -1."""
    bearings = np.arange(BEARING_COUNT)[get_bearing_bins(projection).visible_bearings]
    angles = get_bearings(bearings)[:, None] + projection.heading
    ranges = np.arange(0.5, max_range / step + 2, dtype=np.float32) * step
    x, y, z = ranges * np.cos(angles), ranges * np.sin(angles), -projection.extrinsics.height
    axes = np.reshape(projection.extrinsics.rotation, (3, 3)).T.tolist()
    return project_to_pixel_indices(projection.camera, *(a * x + b * y + c * z for a, b, c in axes))
