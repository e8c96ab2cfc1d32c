"""One frame's result. Maps that take further work are computed when first read."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np

from uncertainty_perception.core.constants import MAX_INTERVAL_FACTOR, SHIFT_THRESHOLD
from uncertainty_perception.core.resize import resize_labels
from uncertainty_perception.model_format.calibration import DepthCalibration

INTERVAL_LEVEL = 0.9
DEPTH_TOLERANCE = 1.25
GROUND_PLANE, MEASURED_DEPTH = "ground_plane", "measured_depth"
NO_ANCHOR = "no_anchor"
MAP_FIELDS = {
    "depth": ("mean", "aleatoric_std", "epistemic_std", "lower", "upper", "confidence"),
    "segmentation": ("labels", "confidence", "aleatoric", "epistemic"),
}


@dataclass(frozen=True)
class Segmentation:
    """(H, W) maps: labels, the probability that each is correct, and two entropies in nats.

    `logits`, (samples, rows, columns, classes), and a learned upsampler's `upsampling_weights`,
    (rows, columns, pixels per cell, 9), are kept only for calibration and evaluation.
    """

    labels: np.ndarray
    confidence: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray
    logits: np.ndarray | None = None
    upsampling_weights: np.ndarray | None = None


@dataclass(frozen=True)
class Depth:
    """(H, W) maps in meters along the optical axis. Variances are those of log depth.

    Attributes:
        std_scale: Widens the interval under shift. The two `_std` maps exclude it.
        fusion_std_ratio: The standard deviation after range fusion over the one before.
        anchors: The sources that range fusion used: `GROUND_PLANE` and `MEASURED_DEPTH`.
        is_relative: Whether the network's depth has a guessed scale.
    """

    mean: np.ndarray
    raw_aleatoric_variance: np.ndarray
    log_epistemic_variance: np.ndarray
    calibration: DepthCalibration
    std_scale: float | np.ndarray = 1.0
    fusion_std_ratio: float | np.ndarray = 1.0
    anchors: tuple[str, ...] = ()
    is_relative: bool = False

    @property
    def is_metric(self) -> bool:
        return not self.is_relative or bool(self.anchors)

    @cached_property
    def log_aleatoric_variance(self) -> np.ndarray:
        return self.calibration.calibrate_aleatoric_variance(self.raw_aleatoric_variance)

    @cached_property
    def log_std(self) -> np.ndarray:
        variance = self.log_aleatoric_variance + self.log_epistemic_variance
        return self.std_scale * self.fusion_std_ratio * np.sqrt(variance)

    @cached_property
    def aleatoric_std(self) -> np.ndarray:
        return self.mean * self.fusion_std_ratio * np.sqrt(self.log_aleatoric_variance)

    @cached_property
    def epistemic_std(self) -> np.ndarray:
        return self.mean * self.fusion_std_ratio * np.sqrt(self.log_epistemic_variance)

    @cached_property
    def lower(self) -> np.ndarray:
        return self.mean / self._interval_factor

    @cached_property
    def upper(self) -> np.ndarray:
        return self.mean * self._interval_factor

    @cached_property
    def confidence(self) -> np.ndarray:
        """The probability that the true depth is within a factor of 1.25 of the mean."""
        return self.calibration.get_coverage(math.log(DEPTH_TOLERANCE) / self.log_std)

    def widen(self, log_half_width: float | np.ndarray) -> "Depth":
        """Add an independent error, given by the half width of its 90 % interval in log depth."""
        added_std = log_half_width / self.calibration.get_half_width(INTERVAL_LEVEL)
        return replace(self, std_scale=self.std_scale * np.hypot(1, added_std / self.log_std))

    @cached_property
    def _interval_factor(self) -> np.ndarray:
        half_width = self.calibration.get_half_width(INTERVAL_LEVEL) * self.log_std
        return np.exp(np.minimum(half_width, math.log(MAX_INTERVAL_FACTOR)))


def compute_mean_confidence(depth: Depth | None, segmentation: Segmentation | None) -> float:
    task = segmentation or depth
    assert task is not None
    return float(task.confidence.mean())


class UnadjustedPrediction(NamedTuple):
    """The result of plain MC-dropout, before shift adjustment and range fusion."""

    depth: Depth | None
    segmentation: Segmentation | None
    epistemic: float

    @property
    def confidence(self) -> float:
        return compute_mean_confidence(self.depth, self.segmentation)


class FusionReport(NamedTuple):
    """The state of range fusion's self-check after one frame.

    Attributes:
        coverage: The recent fraction of held-out measurements inside their intervals, if any.
        interval_scale: The factor on the intervals' log width that this coverage has set.
        floor_ratio: The network's depth of the floor over the ground plane's, if both are known.
        disagreement: The anchor that has lastingly contradicted the image, if any, or `NO_ANCHOR`
            for relative depth that is not metric.
    """

    coverage: float | None = None
    interval_scale: float = 1.0
    floor_ratio: float | None = None
    disagreement: str | None = None


@dataclass(frozen=True)
class Prediction:
    """One frame's maps and scores.

    Attributes:
        degradation: (2, rows, columns) the degradation head's maps, of labels and of depth.
        novelty: The part of the shift from the training images that degradation does not explain.
        is_degraded: Whether `epistemic_ratio` exceeds the model's own threshold, at any site.
        shift_limit: The `shift` above which the frame is out of distribution.
        missing_fraction: The fraction of the image that holds fill instead of the scene.
        native_confidence: For resized maps, the `confidence` before resizing.
    """

    depth: Depth | None
    segmentation: Segmentation | None
    epistemic_ratio: float
    shift: float
    feature_statistics: np.ndarray
    degradation: np.ndarray
    novelty: float
    unadjusted: UnadjustedPrediction
    is_degraded: bool = False
    fusion: FusionReport = FusionReport()  # noqa: RUF009 (immutable)
    shift_limit: float = SHIFT_THRESHOLD
    missing_fraction: float = 0.0
    native_confidence: float | None = None

    def resize(self, size: tuple[int, int]) -> "Prediction":
        """Return a copy whose `depth` and `segmentation` have `size`: width and height."""

        def resize_maps(task: Any) -> Any:
            maps = {
                name: (resize_labels if name == "labels" else cv2.resize)(values, size)
                for name in task.__dataclass_fields__
                if getattr(values := getattr(task, name), "ndim", 0) == 2
            }
            return replace(task, **maps)

        return replace(
            self,
            depth=self.depth and resize_maps(self.depth),
            segmentation=self.segmentation and resize_maps(self.segmentation),
            native_confidence=self.confidence,
        )

    @cached_property
    def confidence(self) -> float:
        """The mean confidence of the labels, or of the depth for a model without labels."""
        if self.native_confidence is not None:
            return self.native_confidence
        return compute_mean_confidence(self.depth, self.segmentation)

    @property
    def is_shifted(self) -> bool:
        return not self.shift <= self.shift_limit

    @property
    def not_sure(self) -> bool:
        return self.is_shifted or self.fusion.disagreement is not None

    @property
    def size(self) -> tuple[int, int]:
        """The maps' width and height."""
        height, width = (self.segmentation.labels if self.segmentation else self._depth_mean).shape
        return width, height

    @property
    def _depth_mean(self) -> np.ndarray:
        assert self.depth is not None
        return self.depth.mean
