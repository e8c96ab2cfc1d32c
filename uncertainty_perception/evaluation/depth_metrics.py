"""Metrics of metric depth, without scale alignment to the ground truth."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from uncertainty_perception.evaluation.pixel_sampling import sample_at_mask
from uncertainty_perception.evaluation.uncertainty_metrics import (
    ReliabilityHistogram,
    SparsificationCurves,
)
from uncertainty_perception.inference.prediction import (
    DEPTH_TOLERANCE,
    GROUND_PLANE,
    MAX_INTERVAL_FACTOR,
    MEASURED_DEPTH,
    Depth,
)
from uncertainty_perception.model_format.calibration import COVERAGE_LEVELS, DepthCalibration
from uncertainty_perception.model_format.spec import Likelihood

STAGE_PREFIXES = {"calibrated": "", "uncalibrated": "uncalibrated_"}
# The histogram of log(upper / lower), whose median is then exact to 0.05 %.
LOG_RATIO_BIN_WIDTH = 0.001
LOG_RATIO_BIN_COUNT = math.ceil(2 * math.log(MAX_INTERVAL_FACTOR) / LOG_RATIO_BIN_WIDTH) + 1


class DepthMetrics:
    """Means over images. Reliability, sparsification and interval ratio are pooled over pixels."""

    def __init__(self, likelihood: Likelihood) -> None:
        self._likelihood = likelihood
        self._uncalibrated = DepthCalibration.create_uncalibrated(likelihood)
        self._image_count = 0
        self._sums: dict[str, float] = defaultdict(float)
        self._image_counts = Counter[str]()  # by metric, since some images lack the off-floor ones
        self._anchor_counts = Counter[str]()
        self._reliability = {stage: ReliabilityHistogram() for stage in STAGE_PREFIXES}
        self._coverage_sums = {stage: np.zeros(len(COVERAGE_LEVELS)) for stage in STAGE_PREFIXES}
        self._log_ratio_counts = np.zeros(LOG_RATIO_BIN_COUNT, np.int64)
        self._sparsification = SparsificationCurves()

    def update(
        self,
        predicted: Depth,
        target: np.ndarray,
        valid_mask: np.ndarray,
        off_floor_mask: np.ndarray | None = None,
    ) -> float | None:
        """Add one image, and return its mean relative error, or None without a valid pixel.

        Args:
            predicted: Maps of any size, which are resized to the target's.
            target: (H, W) ground-truth depth in meters.
            valid_mask: (H, W) bool, true at the pixels to evaluate.
            off_floor_mask: (H, W) bool, true at the pixels of the `off_floor_` metrics.
        """
        if not valid_mask.any():
            return None
        target, mean = target[valid_mask], sample_at_mask(predicted.mean, valid_mask)
        relative_error, log_error = np.abs(mean - target) / target, np.abs(np.log(mean / target))
        is_within = {power: log_error < power * np.log(DEPTH_TOLERANCE) for power in (1, 2, 3)}
        metrics = {
            "rel": relative_error.mean(dtype=np.float64),
            "rmse": np.sqrt(np.square(mean - target).mean(dtype=np.float64)),
            "log10": log_error.mean(dtype=np.float64) / np.log(10),
            **{f"delta{power}": mask.mean() for power, mask in is_within.items()},
        }
        uncalibrated = replace(predicted, calibration=self._uncalibrated, std_scale=1.0)
        for stage, depth in zip(STAGE_PREFIXES, (predicted, uncalibrated), strict=True):
            prefix = STAGE_PREFIXES[stage]
            lower, upper, log_std, confidence = (
                sample_at_mask(values, valid_mask)
                for values in (depth.lower, depth.upper, depth.log_std, depth.confidence)
            )
            is_covered = (lower <= target) & (target <= upper)
            metrics[f"{prefix}coverage90"] = is_covered.mean()
            metrics[f"{prefix}depth_nll"] = compute_log_depth_nll(
                log_error, log_std, self._likelihood
            )
            squared_errors = np.square(confidence - is_within[1])
            metrics[f"{prefix}depth_brier"] = squared_errors.mean(dtype=np.float64)
            self._reliability[stage].update(confidence, is_within[1])
            half_widths = [depth.calibration.get_half_width(level) for level in COVERAGE_LEVELS]
            covered_counts = np.searchsorted(np.sort(log_error / log_std), half_widths, "right")
            self._coverage_sums[stage] += covered_counts / len(log_error)
            if depth is predicted:
                bins = (np.log(upper / lower) / LOG_RATIO_BIN_WIDTH).astype(np.intp)
                self._log_ratio_counts += np.bincount(bins, minlength=LOG_RATIO_BIN_COUNT)
                if off_floor_mask is not None and (selected := off_floor_mask[valid_mask]).any():
                    metrics["off_floor_delta1"] = is_within[1][selected].mean()
                    metrics["off_floor_coverage90"] = is_covered[selected].mean()
        self._sparsification.update(
            relative_error,
            total=sample_at_mask(predicted.log_std, valid_mask),
            aleatoric=np.sqrt(sample_at_mask(predicted.log_aleatoric_variance, valid_mask)),
            epistemic=np.sqrt(sample_at_mask(predicted.log_epistemic_variance, valid_mask)),
        )
        self._image_count += 1
        self._anchor_counts.update(predicted.anchors)
        for name, value in metrics.items():
            self._sums[name] += value
            self._image_counts[name] += 1
        return float(metrics["rel"])

    def compute(self) -> dict[str, float]:
        """Return the scalar metrics, or an empty dictionary before the first image."""
        if not self._image_count:
            return {}
        metrics = {name: float(self._sums[name] / self._image_counts[name]) for name in self._sums}
        for stage, prefix in STAGE_PREFIXES.items():
            metrics[f"{prefix}depth_ece"] = self._reliability[stage].ece
            metrics[f"{prefix}depth_mce"] = self._reliability[stage].mce
        cumulative_counts = self._log_ratio_counts.cumsum()
        median_bin = np.searchsorted(cumulative_counts, cumulative_counts[-1] / 2)
        return metrics | {
            "depth_ause": self._sparsification.compute_ause("total"),
            "interval_ratio": math.exp((median_bin + 0.5) * LOG_RATIO_BIN_WIDTH),
        }

    def compute_anchor_fractions(self) -> dict[str, float]:
        """Return the fraction of the images on which range fusion used each anchor."""
        anchors = GROUND_PLANE, MEASURED_DEPTH
        return {name: self._anchor_counts[name] / self._image_count for name in anchors}

    def compute_curves(self) -> dict[str, Any]:
        """Return the coverage at each level, reliability diagrams and sparsification curves."""
        coverage = {
            stage: (sums / self._image_count).tolist()
            for stage, sums in self._coverage_sums.items()
        }
        return {
            "coverage": {"level": COVERAGE_LEVELS, **coverage},
            "reliability": {
                stage: histogram.compute_diagram() for stage, histogram in self._reliability.items()
            },
            "sparsification": self._sparsification.compute_curves(),
        }


def compute_log_depth_nll(error: np.ndarray, std: np.ndarray, likelihood: Likelihood) -> float:
    """Return the mean negative log-likelihood of (N,) absolute errors in log depth, in nats."""
    if likelihood == "laplace":
        losses = math.sqrt(2) * error / std + np.log(math.sqrt(2) * std)
    else:
        losses = np.square(error / std) / 2 + np.log(math.sqrt(2 * math.pi) * std)
    return float(losses.mean(dtype=np.float64))
