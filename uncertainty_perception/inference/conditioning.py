"""One frame's depth, conditioned on its anchors."""

import math
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import cv2
import numpy as np

from uncertainty_perception.inference.anchors import (
    Anchors,
    compute_squared_gradient,
    subsample_evenly,
)
from uncertainty_perception.inference.error_field import condition_error_field
from uncertainty_perception.inference.ground_plane import GroundPlane
from uncertainty_perception.inference.prediction import (
    GROUND_PLANE,
    INTERVAL_LEVEL,
    MEASURED_DEPTH,
    Depth,
)

Z_SCORE = NormalDist().inv_cdf((1 + INTERVAL_LEVEL) / 2)
# Dense measurements need fewer anchors, since each also corrects its own neighborhood.
MAX_SPARSE_ANCHOR_COUNT, DENSE_ANCHOR_COUNT, MIN_DENSE_COUNT = 200, 80, 1000
SENSOR_LOG_STD = 0.02
# The error's amplitude is the network's standard deviation plus a constant, plus a fraction of the
# unverified scale's. It is larger by a factor where only the plane anchors it.
MIN_AMPLITUDE = 0.04
UNVERIFIED_FRACTION, UNVERIFIED_FRACTION_WITH_PLANE = 0.6, 0.1
GROUND_AMPLITUDE_FACTOR = 1.7
# The fused standard deviation: the amplitude times the process's ratio to the power 1.5, and terms
# for the depth edges and image edges that its grid does not resolve.
STD_FACTOR = 0.85
DEPTH_EDGE_WEIGHT, IMAGE_EDGE_WEIGHT, MIN_LOG_STD = 1.8, 2.0, 0.008
# A floor pixel takes the plane's depth if it is this near in log depth, with half the weight where
# the plane's own standard deviation is the second value.
SNAP_TOLERANCE, SNAP_HALF_WEIGHT_STD = 0.1, 0.17
NEIGHBOR_LOG_TOLERANCE = 0.08
GROSS_LOG_ERROR = math.log(1.5)
MIN_SPREAD_TILE_COUNT = 12  # of 4×4


class ConditionedDepth(NamedTuple):
    """The fused depth, and what later frames can learn from it.

    Attributes:
        log_scale: The mean correction of log depth.
        is_covered: (N,) bool, whether each held-out measurement lies inside its interval.
        is_spread: Whether those measurements span the image, and not just a line in it.
    """

    depth: Depth
    log_scale: float
    is_covered: np.ndarray | None = None
    is_spread: bool = False


def condition_depth(
    depth: Depth,
    rgb: np.ndarray,
    plane: GroundPlane | None,
    measured_depth: np.ndarray | None,
    unverified_std: float,
    interval_scale: float,
) -> ConditionedDepth:
    """Condition `depth` on a plane with floor pixels, on measurements, or on both.

    Args:
        rgb: (H, W, 3) uint8 image of any size.
        measured_depth: Meters at the maps' size, 0 for no measurement.
        unverified_std: The standard deviation of log scale that calibration does not account for.
        interval_scale: The factor on the fused standard deviation that held-out coverage has set.
    """
    log_depth, rgb = np.log(depth.mean), _downsample_image(rgb, depth.mean.shape)
    groups = _select_anchors(plane, measured_depth)
    # In units of a normal distribution's, whatever the shape of the calibrated one.
    prior_std = depth.log_std * (depth.calibration.get_half_width(INTERVAL_LEVEL) / Z_SCORE)
    fraction = UNVERIFIED_FRACTION_WITH_PLANE if GROUND_PLANE in groups else UNVERIFIED_FRACTION
    amplitude = prior_std + (MIN_AMPLITUDE + fraction * unverified_std)
    if measured_depth is None:
        amplitude *= GROUND_AMPLITUDE_FACTOR
    floor_mask = plane.floor_mask if plane else np.zeros(log_depth.shape, bool)
    anchors = Anchors.concatenate(list(groups.values()))
    posterior = condition_error_field(log_depth, amplitude, floor_mask, rgb, anchors)

    edge_variance = _compute_edge_variance(log_depth, prior_std, rgb)
    mean = log_depth + posterior.mean
    variance = _compute_variance(posterior.std_ratio, amplitude, edge_variance)
    std_scale = interval_scale
    if plane and measured_depth is None:
        variance += plane.compute_shared_variance(mean)
        std_scale = depth.calibration.ground_std_scale * max(interval_scale, 1)
    std = std_scale * np.sqrt(variance)
    if plane:
        mean, std = _apply_plane(mean, std, plane)

    is_covered, is_spread = None, False
    if measured_depth is not None:
        sensor_std = SENSOR_LOG_STD * max(interval_scale, 1)
        mean, std = _apply_measurements(mean, std, measured_depth, sensor_std)
        indices = groups[MEASURED_DEPTH].indices
        measured = slice(-len(indices), None)
        variance = _compute_variance(
            posterior.held_out_std_ratios[measured],
            amplitude.take(indices),
            edge_variance.take(indices),
        )
        half_widths = Z_SCORE * np.sqrt(interval_scale**2 * variance + SENSOR_LOG_STD**2)
        errors = np.abs(posterior.held_out_errors[measured])
        # A gross outlier is the sensor's error, which the interval need not cover.
        is_gross = errors > np.maximum(GROSS_LOG_ERROR, 3 * half_widths)
        is_covered = (errors <= half_widths)[~(is_gross & posterior.is_outlier[measured])]
        is_spread = _count_occupied_tiles(indices, mean.shape) >= MIN_SPREAD_TILE_COUNT
    fused = replace(depth, mean=np.exp(mean), fusion_std_ratio=std / prior_std, anchors=(*groups,))
    return ConditionedDepth(fused, float(posterior.mean.mean()), is_covered, is_spread)


def _select_anchors(
    plane: GroundPlane | None, measured_depth: np.ndarray | None
) -> dict[str, Anchors]:
    """Return the anchors of each source that has any, with the measured ones last."""
    groups, max_count = {}, MAX_SPARSE_ANCHOR_COUNT
    indices = np.flatnonzero(False if measured_depth is None else measured_depth > 0)
    is_dense = len(indices) >= MIN_DENSE_COUNT
    if plane and plane.floor_mask.any():
        groups[GROUND_PLANE] = plane.create_anchors(with_contacts=not is_dense)
        max_count -= len(groups[GROUND_PLANE].indices)
    if measured_depth is not None:
        indices = subsample_evenly(indices, DENSE_ANCHOR_COUNT if is_dense else max_count)
        variance = np.full(len(indices), SENSOR_LOG_STD**2)
        groups[MEASURED_DEPTH] = Anchors(indices, np.log(measured_depth.take(indices)), variance)
    return groups


def _downsample_image(rgb: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Take four samples for each pixel, at a cost that does not grow with the image."""
    height, width = shape
    rgb = cv2.resize(rgb, (2 * width, 2 * height), interpolation=cv2.INTER_NEAREST)
    return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)


def _count_occupied_tiles(indices: np.ndarray, shape: tuple[int, ...]) -> int:
    rows, columns = np.divmod(indices, shape[1])
    tiles = rows * 4 // shape[0] * 4 + columns * 4 // shape[1]
    return int(np.count_nonzero(np.bincount(tiles)))


def _compute_variance(
    std_ratio: np.ndarray, amplitude: np.ndarray, edge_variance: np.ndarray
) -> np.ndarray:
    return np.square(STD_FACTOR * amplitude * std_ratio) * std_ratio + edge_variance


def _compute_edge_variance(log_depth: np.ndarray, std: np.ndarray, rgb: np.ndarray) -> np.ndarray:
    """Return the variance of log depth that edges add. Gradients are per 1/160 of the width."""
    scale = log_depth.shape[1] / 160 / 8
    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    depth_edges = compute_squared_gradient(log_depth, scale * DEPTH_EDGE_WEIGHT)
    image_edges = compute_squared_gradient(gray, scale * IMAGE_EDGE_WEIGHT / 255)
    return depth_edges + cv2.blur(image_edges, (3, 3)).clip(min=0) * std**2 + MIN_LOG_STD**2


def _apply_plane(
    mean: np.ndarray, std: np.ndarray, plane: GroundPlane
) -> tuple[np.ndarray, np.ndarray]:
    """Put floor pixels on the plane, unless other anchors have moved them away from it."""
    offsets = plane.log_depth - mean
    is_on_plane = plane.floor_mask & (np.abs(offsets) < SNAP_TOLERANCE + plane.log_std)
    weights = is_on_plane / (1 + np.square(np.square(plane.log_std / SNAP_HALF_WEIGHT_STD)))
    mean = np.minimum(mean + weights * offsets, plane.log_depth + plane.log_std)
    return mean, std + weights * (plane.log_std - std)


def _apply_measurements(
    mean: np.ndarray, std: np.ndarray, measured_depth: np.ndarray, sensor_std: float
) -> tuple[np.ndarray, np.ndarray]:
    """Give measured pixels their own values, and spread their residuals into small holes.

    A measurement counts if it agrees with the fit or with an adjacent measurement. So a thin
    obstacle that the network missed is kept, and an isolated outlier is not.
    """
    is_measured = measured_depth > 0
    log_measured = np.log(np.maximum(measured_depth, np.float32(1e-6)))
    residuals = log_measured - mean
    has_neighbor = np.zeros(mean.shape, bool)
    for before, after in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
        is_similar = np.abs(log_measured[before] - log_measured[after]) < NEIGHBOR_LOG_TOLERANCE
        has_neighbor[before] |= is_similar
        has_neighbor[after] |= is_similar
    is_accepted = is_measured & (has_neighbor | (np.abs(residuals) < 3 * (std + sensor_std)))
    weights = is_accepted.astype(np.float32)
    residuals *= weights
    spread = cv2.blur(residuals, (5, 5)) / (cv2.blur(weights, (5, 5)) + np.float32(0.05))
    mean = mean + np.where(is_accepted, residuals, spread)
    return mean, np.where(is_accepted, np.float32(sensor_std), std)
