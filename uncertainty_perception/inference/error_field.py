"""The network's error in log depth as a Gaussian process, conditioned on anchors."""

import math
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from uncertainty_perception.inference.anchors import Anchors, compute_median

NODE_COUNT = 1200  # the posterior mean is computed on a grid of about this many nodes
# Pixels have similar errors where these features are similar: x and y in image widths, log depth,
# the floor flag, and R, G and B from 0 to 255.
LENGTH_SCALES = np.array([0.31, 0.6, 0.5, 2.0, 570, 570, 570], np.float32)
# Standard deviations of errors that the whole frame shares: a scale, and slopes in x, y, log depth.
SCALE_STD, SLOPE_STDS = 0.2, np.array([0.25, 0.17, 0.125], np.float32)
NUGGET = 0.03  # the part of the amplitude that no neighbor predicts
OUTLIER_THRESHOLD = 3.0  # in standard deviations of an anchor's leave-one-out residual


class Posterior(NamedTuple):
    """The error's distribution given the anchors.

    Attributes:
        mean: (H, W) correction of log depth.
        std_ratio: (H, W) posterior standard deviation over the amplitude.
        held_out_errors: (N,) each anchor's residual under a fit without that anchor.
        held_out_std_ratios: (N,) `std_ratio` at each anchor under that fit.
        is_outlier: (N,) bool, anchors that were down-weighted.
    """

    mean: np.ndarray
    std_ratio: np.ndarray
    held_out_errors: np.ndarray
    held_out_std_ratios: np.ndarray
    is_outlier: np.ndarray


def condition_error_field(
    log_depth: np.ndarray,
    amplitude: np.ndarray,
    floor_mask: np.ndarray,
    rgb: np.ndarray,
    anchors: Anchors,
) -> Posterior:
    """Condition the error of `log_depth` on `anchors`.

    Args:
        log_depth: (H, W) the network's log depth.
        amplitude: (H, W) prior standard deviation of its local error.
        floor_mask: (H, W) bool.
        rgb: (H, W, 3) uint8.
        anchors: At least one.
    """
    height, width = log_depth.shape
    stride = max(round(math.sqrt(log_depth.size / NODE_COUNT)), 1)
    node_width, node_height = max(width // stride, 1), max(height // stride, 1)
    maps = log_depth, floor_mask.view(np.uint8), rgb, amplitude
    rows, columns = np.divmod(anchors.indices, width)
    at_anchors = _stack_features(
        _get_coordinates(width, height, height / width)[anchors.indices],
        [values[rows, columns] for values in maps],
    )
    at_nodes = _stack_features(
        _get_coordinates(node_width, node_height, height / width),
        [cv2.resize(values, (node_width, node_height)) for values in maps],
    )
    at_anchors[:, 2] -= (mean_log_depth := at_nodes[:, 2].mean())
    at_nodes[:, 2] -= mean_log_depth
    anchor_amplitudes, node_amplitudes = at_anchors[:, -1].copy(), at_nodes[:, -1].copy()
    anchor_basis, node_basis = _get_shared_basis(at_anchors), _get_shared_basis(at_nodes)

    errors = (anchors.log_depth - log_depth.take(anchors.indices)).astype(np.float32)
    offset = compute_median(errors)
    errors -= offset
    covariance = _compute_correlation(at_anchors, at_anchors)
    np.fill_diagonal(covariance, 1)
    covariance *= np.outer(anchor_amplitudes, anchor_amplitudes)
    covariance += anchor_basis @ anchor_basis.T.copy()
    noise = (anchors.variance + (NUGGET * anchor_amplitudes) ** 2).astype(np.float32)
    covariance.flat[:: len(noise) + 1] += noise
    precision = cv2.invert(covariance, flags=cv2.DECOMP_CHOLESKY)[1]
    added_noise = _downweight_outliers(precision, errors)
    diagonal, weights = precision.diagonal().clip(min=1e-9), precision @ errors

    correlation = _compute_correlation(at_nodes, at_anchors)
    mean = node_amplitudes * (correlation @ (anchor_amplitudes * weights))
    mean += node_basis @ (weights @ anchor_basis) + offset
    # The variance is smoother than the mean and costs more, so it takes every second node.
    sparse_nodes = np.arange(len(at_nodes)).reshape(node_height, node_width)[::2, ::2]
    indices = sparse_nodes.ravel()
    relative_basis = node_basis[indices] / node_amplitudes[indices, None]
    cross_covariance = correlation[indices] * anchor_amplitudes + relative_basis @ anchor_basis.T
    explained = np.einsum("na,na->n", cross_covariance @ precision, cross_covariance)
    variance_ratio = (1 + np.square(relative_basis).sum(1) - explained).clip(min=0) + NUGGET**2
    held_out_variance = (1 / diagonal - noise - added_noise).clip(min=0)
    return Posterior(
        cv2.resize(mean.reshape(node_height, node_width), (width, height)),
        cv2.resize(np.sqrt(variance_ratio).reshape(sparse_nodes.shape), (width, height)),
        weights / diagonal,
        np.sqrt(held_out_variance / anchor_amplitudes**2 + NUGGET**2),
        added_noise > 0,
    )


def _downweight_outliers(precision: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Add noise to anchors that the others contradict, in place, and return its variances.

    Leave-one-out residuals follow from the precision matrix, and so does its low-rank update.
    """
    added_noise = np.zeros_like(errors)
    for _ in range(3):
        diagonal = precision.diagonal().clip(min=1e-9)
        scores = np.abs(precision @ errors) / np.sqrt(diagonal) * (added_noise == 0)
        # An outlier also raises its neighbors' residuals, so the worst ones go first.
        outliers = np.flatnonzero(scores > max(OUTLIER_THRESHOLD, scores.max() / 3))
        if not len(outliers):
            break
        variances = (scores[outliers] ** 2 - OUTLIER_THRESHOLD**2 + 1) / diagonal[outliers]
        rows = precision[outliers]
        precision -= rows.T @ (np.linalg.inv(rows[:, outliers] + np.diag(1 / variances)) @ rows)
        added_noise[outliers] = variances
    return added_noise


@lru_cache(maxsize=4)
def _get_coordinates(width: int, height: int, aspect_ratio: float) -> np.ndarray:
    """Return (height × width, 2) pixel centers, in image widths from the image's center."""
    x, y = ((np.arange(count) + 0.5) / count - 0.5 for count in (width, height))
    return np.dstack(np.meshgrid(x, y * aspect_ratio)).reshape(-1, 2).astype(np.float32)


def _stack_features(coordinates: np.ndarray, maps: list[np.ndarray]) -> np.ndarray:
    """Return (N, 8) float32: the features of `LENGTH_SCALES`, then the amplitude."""
    columns = [values.reshape(len(coordinates), -1) for values in maps]
    return np.concatenate([coordinates, *columns], axis=1, dtype=np.float32)


def _get_shared_basis(features: np.ndarray) -> np.ndarray:
    """Return (N, 4), whose product with its transpose is the shared errors' covariance."""
    basis = np.full((len(features), 4), SCALE_STD, np.float32)
    basis[:, :3] = features[:, :3] * SLOPE_STDS
    return basis


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + distance) between each row of `first` and each row of `second`."""
    # With the squared norms as two more columns, one matrix product gives the squared distances.
    left, right = np.ones((len(first), 9), np.float32), np.ones((len(second), 9), np.float32)
    left[:, :7], right[:, :7] = first[:, :7] / LENGTH_SCALES, second[:, :7] / LENGTH_SCALES
    left[:, 7] = np.einsum("nd,nd->n", left[:, :7], left[:, :7])
    right[:, 8] = np.einsum("nd,nd->n", right[:, :7], right[:, :7])
    right[:, :7] *= -2
    values = left @ right.T
    np.sqrt(np.abs(values, out=values), out=values)
    values += 1
    return np.divide(1, values, out=values)
