"""Variance scaling and conformal intervals for depth."""

import math

import numpy as np
from scipy.optimize import minimize

from uncertainty_perception.evaluation.depth_metrics import compute_log_depth_nll
from uncertainty_perception.evaluation.pixel_sampling import sample_at_mask
from uncertainty_perception.inference.prediction import INTERVAL_LEVEL, Depth
from uncertainty_perception.model_format.calibration import COVERAGE_LEVELS, DepthCalibration
from uncertainty_perception.model_format.spec import Likelihood

MIN_GROUND_STD_SCALE, MAX_GROUND_STD_SCALE = 0.1, 10.0


def sample_depth_errors(
    depth: Depth, target: np.ndarray, valid_mask: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (3, `count`): random pixels' errors in log depth, and both raw variances.

    `target` is (H, W) ground truth in meters, and `valid_mask` is (H, W) bool.
    """
    error = np.log(sample_at_mask(depth.mean, valid_mask) / target[valid_mask])
    variances = (depth.raw_aleatoric_variance, depth.log_epistemic_variance)
    rows = [error, *(sample_at_mask(variance, valid_mask) for variance in variances)]
    return rng.choice(np.array(rows, np.float64), count, axis=1)


def fit_depth_calibration(
    errors: np.ndarray, likelihood: Likelihood, method: str, corrects_scale: bool = False
) -> DepthCalibration:
    """Fit the calibration to (3, N) samples from `sample_depth_errors`.

    `scaling` fits the variance's scale and offset by maximum likelihood. `conformal` also
    tabulates the quantiles of the normalized errors. With `corrects_scale`, both first remove
    the median error.
    """
    error, aleatoric, epistemic = errors
    uncalibrated = DepthCalibration.create_uncalibrated(likelihood)
    if method == "none":
        return uncalibrated
    log_scale = -float(np.median(error)) if corrects_scale else 0.0
    error, uncalibrated = np.abs(error + log_scale), uncalibrated.replace(scale=math.exp(log_scale))

    def build_calibration(log_parameters: np.ndarray) -> DepthCalibration:
        scale, offset = map(math.exp, log_parameters)
        return uncalibrated.replace(method=method, variance_scale=scale, variance_floor=offset)

    def compute_std(log_parameters: np.ndarray) -> np.ndarray:
        calibration = build_calibration(log_parameters)
        return np.sqrt(calibration.calibrate_aleatoric_variance(aleatoric) + epistemic)

    optimum = minimize(
        lambda parameters: compute_log_depth_nll(error, compute_std(parameters), likelihood),
        [0, -5],
        bounds=[(-5, 5), (-14, 2)],
    ).x
    if method == "scaling":
        return build_calibration(optimum)
    quantiles = np.quantile(error / compute_std(optimum), COVERAGE_LEVELS)
    return build_calibration(optimum).replace(quantiles=quantiles.round(4).tolist())


def sample_covering_scales(
    depths: tuple[Depth, Depth],
    target: np.ndarray,
    mask: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (`count`,): the smallest `ground_std_scale` that covers each of some random pixels.

    An interval's half-width is affine in that scale, and constant on a pixel that range fusion
    has put on the ground plane.

    Args:
        depths: One image's anchored depth, with a `ground_std_scale` of 1 and of 2.
        target: (H, W) ground truth in meters.
        mask: (H, W) bool, true at the pixels to sample.
    """
    error = np.abs(np.log(sample_at_mask(depths[0].mean, mask) / target[mask]))
    quantile = depths[0].calibration.get_half_width(INTERVAL_LEVEL)
    at_one, at_two = (quantile * sample_at_mask(depth.log_std, mask) for depth in depths)
    return rng.choice(1 + (error - at_one) / (at_two - at_one).clip(min=1e-6), count)


def fit_ground_std_scale(covering_scales: np.ndarray) -> float:
    """Return the scale that covers `INTERVAL_LEVEL` of the pixels, within its bounds."""
    scale = np.quantile(covering_scales, INTERVAL_LEVEL)
    return round(float(np.clip(scale, MIN_GROUND_STD_SCALE, MAX_GROUND_STD_SCALE)), 4)
