"""The stored parameters that map raw uncertainty to calibrated probabilities and intervals."""

import math
from statistics import NormalDist
from typing import Literal, Optional

import numpy as np
from pydantic import Field

from uncertainty_perception.core.config import Config
from uncertainty_perception.model_format.signature import LOGIT_BIASES, LOGIT_SCALES
from uncertainty_perception.model_format.spec import Likelihood

COVERAGE_LEVELS = [*(step / 50 for step in range(50)), 0.99, 0.995, 0.999]
MIN_VARIANCE = 1e-8  # avoids division by zero for a model that predicts no variance


class ViewpointRange(Config, frozen=True):
    """The viewpoints that the predicted floor implied on the calibration images.

    Each entry has three values: the camera's log height in meters, its pitch in radians, and the
    fraction of the image that is floor. 95 % of the images lay within `radius` of `center` in each.
    """

    center: tuple[float, float, float]
    radius: tuple[float, float, float]


class DepthCalibration(Config, frozen=True):
    """The distribution of held-out log depth errors, in predicted standard deviations.

    Attributes:
        scale: The factor that corrects the network's depth.
        variance_scale, variance_floor: Slope and offset for the aleatoric variance.
        focal_length_ratio: `compute_depth_scale` of the calibration images' camera.
        quantiles: `quantiles[i]` is the absolute normalized error at `coverage_levels[i]`.
    """

    method: str = "conformal"
    scale: float = Field(default=1.0, gt=0)
    variance_scale: float = Field(default=1.0, gt=0)
    variance_floor: float = Field(default=0.0, ge=0)
    focal_length_ratio: float = Field(default=1.0, gt=0)
    coverage_levels: list[float] = [0.0, 1.0]
    quantiles: list[float] = [0.0, 1.0]
    viewpoints: Optional[ViewpointRange] = None  # noqa: UP045 (pydantic 1.8 cannot read `X | Y`)
    ground_std_scale: float = Field(default=1.0, gt=0)  # for depth that only the ground anchors

    @classmethod
    def create_uncalibrated(cls, likelihood: Likelihood) -> "DepthCalibration":
        """Return the calibration under which errors follow the training likelihood exactly."""
        if likelihood == "laplace":
            quantiles = [-math.log1p(-level) / math.sqrt(2) for level in COVERAGE_LEVELS]
        else:
            quantiles = [NormalDist().inv_cdf((1 + level) / 2) for level in COVERAGE_LEVELS]
        return cls(
            method="none",
            variance_floor=MIN_VARIANCE,
            coverage_levels=COVERAGE_LEVELS,
            quantiles=quantiles,
        )

    def calibrate_aleatoric_variance(self, raw_variance: np.ndarray) -> np.ndarray:
        return self.variance_scale * raw_variance + self.variance_floor

    def get_half_width(self, level: float) -> float:
        """Return the half width, in standard deviations, of the interval with coverage `level`."""
        return float(np.interp(level, self.coverage_levels, self.quantiles))

    def get_coverage(self, half_width: np.ndarray) -> np.ndarray:
        """Return the float32 coverage of intervals with `half_width` standard deviations."""
        return np.interp(half_width, self.quantiles, self.coverage_levels).astype(np.float32)


class DegradationPenalty(Config, frozen=True):
    """Maps the degradation head's output to a penalty, which is 0 below both thresholds."""

    cell_threshold: float = Field(default=0.0, ge=0, le=1)
    frame_threshold: float = Field(default=0.0, ge=0, le=1)
    cell_weight: float = Field(default=0.0, ge=0)
    frame_weight: float = Field(default=0.0, ge=0)

    def compute_log_excess(
        self, cell_degradation: np.ndarray, frame_degradation: np.ndarray
    ) -> list[np.ndarray]:
        """Return `max(ln((1 - threshold) / (1 - degradation)), 0)` for both arguments."""
        pairs = (cell_degradation, self.cell_threshold), (frame_degradation, self.frame_threshold)
        # 1.001 keeps the logarithm finite at a degradation of 1.
        return [
            np.log((1.001 - threshold) / (1.001 - value)).clip(min=0) for value, threshold in pairs
        ]

    def compute_penalty(self, degradation: np.ndarray) -> np.ndarray:
        """Return the penalty for a (rows, columns) degradation map in [0, 1], in that shape."""
        cell_excess, frame_excess = self.compute_log_excess(
            degradation, degradation.mean(keepdims=True)
        )
        return self.cell_weight * cell_excess + self.frame_weight * frame_excess


class Calibration(Config, frozen=True):
    """A model's calibration. The graph applies the logit scaling; the rest is applied after it.

    Attributes:
        bin_accuracies: The accuracy in equal-width bins of the top probability. If present, it
            replaces that probability.
        novelty_threshold: The novelty up to which labeled images have validated the calibration.
        degradation_filter_size: The side, in cells, of the median filter that removes the
            degradation head's speckle from the epistemic maps.
    """

    method: str = "temperature"
    temperature: float = Field(default=1.0, gt=0)
    class_scales: list[float] = []
    class_biases: list[float] = []
    bin_accuracies: list[float] = []
    depth: DepthCalibration = DepthCalibration()
    segmentation_penalty: DegradationPenalty = DegradationPenalty()
    depth_penalty: DegradationPenalty = DegradationPenalty()
    novelty_threshold: float = Field(default=1.0, ge=1)
    degradation_filter_size: Literal[1, 3, 5] = 1

    def get_logit_scaling(self, class_count: int) -> dict[str, np.ndarray]:
        """Return the graph's scale and bias inputs, each (class_count,) float32."""
        return {
            LOGIT_SCALES: np.array(self.class_scales or [1] * class_count, np.float32)
            / self.temperature,
            LOGIT_BIASES: np.array(self.class_biases or [0] * class_count, np.float32),
        }

    def invert_logit_scaling(self, logits: np.ndarray) -> np.ndarray:
        """Return (..., K) logits as they were before the graph applied scales and biases."""
        inputs = self.get_logit_scaling(logits.shape[-1])
        return (logits - inputs[LOGIT_BIASES]) / inputs[LOGIT_SCALES]

    def calibrate_confidence(self, probability: np.ndarray) -> np.ndarray:
        """Map top-class probabilities of any shape through `bin_accuracies`, if there are any."""
        if not self.bin_accuracies:
            return probability
        bin_indices = (probability * len(self.bin_accuracies)).astype(np.intp)
        return np.array(self.bin_accuracies, np.float32).take(bin_indices, mode="clip")
