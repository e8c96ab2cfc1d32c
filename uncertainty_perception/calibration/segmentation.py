"""Temperature scaling, vector scaling, histogram binning and isotonic regression.

These are the methods of Guo et al. 2017, applied to a mixture of MC dropout samples.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.evaluation.pixel_sampling import get_mixed_cells, softmax
from uncertainty_perception.evaluation.uncertainty_metrics import (
    RELIABILITY_BIN_COUNT,
    ReliabilityHistogram,
)

TEMPERATURE_BOUNDS = (0.2, 20.0)
VECTOR_PENALTY = 1e-4  # L2 weight; keeps a class absent from `val` near the temperature
MAX_VECTOR_ITERATIONS = 30
BIN_COUNTS = {"histogram": RELIABILITY_BIN_COUNT, "isotonic": 200}


class PixelSamples(NamedTuple):
    """N labeled pixels. Each is a mixture of C components: all samples of its nearest cells."""

    logits: np.ndarray  # (N, C, K)
    weights: np.ndarray  # (N, C) mixture weights
    targets: np.ndarray  # (N,) ground truth classes


def sample_labeled_pixels(
    logits: np.ndarray,
    targets: np.ndarray,
    max_logit_count: int,
    rng: np.random.Generator,
    upsampling_weights: np.ndarray | None = None,
) -> PixelSamples:
    """Sample labeled pixels of one image, up to about `max_logit_count` logits in total.

    Args:
        logits: (samples, rows, columns, K).
        targets: (H, W) ground truth classes. Pixels of `IGNORE_INDEX` are excluded.
        upsampling_weights: As for `get_mixed_cells`.
    """
    sample_count, rows, columns, class_count = logits.shape
    selection_mask = np.zeros(targets.shape, bool)
    labeled_indices = np.flatnonzero(targets != IGNORE_INDEX)
    component_count = sample_count * (4 if upsampling_weights is None else 9)
    pixel_count = min(
        math.ceil(max_logit_count / (component_count * class_count)), len(labeled_indices)
    )
    selection_mask.flat[rng.choice(labeled_indices, pixel_count, replace=False)] = True
    cells, weights = get_mixed_cells((rows, columns), upsampling_weights, selection_mask)
    selected_logits = logits.reshape(sample_count, -1, class_count)[:, cells].reshape(
        component_count, pixel_count, class_count
    )
    return PixelSamples(
        selected_logits.swapaxes(0, 1),
        np.tile(weights, (sample_count, 1)).T / sample_count,
        targets[selection_mask],
    )


def fit_temperature(image_samples: list[PixelSamples]) -> float:
    """Return the temperature that minimizes the negative log-likelihood of the ground truth."""
    result = minimize_scalar(
        lambda log_temperature: _compute_nll(
            image_samples, np.full(1, math.exp(-log_temperature), "f4"), np.zeros(1, "f4")
        )[0],
        method="bounded",
        bounds=np.log(TEMPERATURE_BOUNDS),
        options={"xatol": 5e-3},
    )
    return math.exp(result.x)


def fit_vector_scaling(
    image_samples: list[PixelSamples], temperature: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return (K,) scales, relative to `temperature`, and (K,) biases. They can change labels."""
    class_count = image_samples[0].logits.shape[-1]

    def compute_loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        scales, biases = np.exp(offsets[:class_count]) / temperature, offsets[class_count:]
        value, gradient = _compute_nll(
            image_samples, scales.astype("f4"), biases.astype("f4"), with_gradient=True
        )
        gradient[0] *= scales
        return (
            value + VECTOR_PENALTY * offsets @ offsets,
            gradient.ravel() + 2 * VECTOR_PENALTY * offsets,
        )

    options = {"maxiter": MAX_VECTOR_ITERATIONS}
    solution = minimize(
        compute_loss, np.zeros(2 * class_count), jac=True, method="L-BFGS-B", options=options
    ).x
    return np.exp(solution[:class_count]), solution[class_count:]


def _compute_nll(
    image_samples: list[PixelSamples],
    scales: np.ndarray,
    biases: np.ndarray,
    with_gradient: bool = False,
) -> tuple[float, np.ndarray]:
    """Return the mean NLL, and its (2, K) gradient by scales and biases, or zeros without it."""
    total, gradient = 0.0, np.zeros((2, image_samples[0].logits.shape[-1]))
    for logits, weights, targets in image_samples:
        probabilities = softmax(logits * scales + biases)
        target_index = np.arange(len(targets)), slice(None), targets
        likelihoods = probabilities[target_index] * weights + 1e-20
        total -= np.log(likelihoods.sum(1)).sum(dtype=np.float64)
        if with_gradient:
            probabilities[target_index] -= 1
            probabilities *= (likelihoods / likelihoods.sum(1, keepdims=True))[..., None]
            gradient += np.einsum("pck,pck->k", probabilities, logits), probabilities.sum((0, 1))
    pixel_count = sum(len(pixels.targets) for pixels in image_samples)
    return float(total / pixel_count), gradient / pixel_count


def fit_bin_accuracies(histogram: ReliabilityHistogram, monotone: bool) -> list[float]:
    """Return each bin's accuracy. Empty bins are interpolated, toward 0 below the first."""
    is_filled = histogram.counts > 0
    # Laplace smoothing, so that no bin has an accuracy of exactly 0 or 1.
    accuracies = (histogram.correct_counts[is_filled] + 1) / (histogram.counts[is_filled] + 2)
    if monotone:
        accuracies = fit_isotonic_regression(accuracies, histogram.counts[is_filled])
    bins = np.arange(len(is_filled))
    return np.interp(bins, np.r_[-1, bins[is_filled]], np.r_[0, accuracies]).round(6).tolist()


def fit_isotonic_regression(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted non-decreasing fit of (N,) `values`, by the max-min formula.

    Ubuntu's SciPy predates `scipy.optimize.isotonic_regression`.
    """
    sums, totals = (np.r_[0, terms.cumsum()] for terms in (values * weights, weights))
    means = (sums[1:] - sums[:-1, None]) / (totals[1:] - totals[:-1, None]).clip(min=1e-9)
    return np.array([means[: index + 1, index:].min(1).max() for index in range(len(values))])
