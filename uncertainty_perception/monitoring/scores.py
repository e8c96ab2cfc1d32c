"""One frame's scores, and the likely cause of a shift."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from uncertainty_perception.core.constants import MIN_CONTRAST, SHIFT_THRESHOLD
from uncertainty_perception.inference.prediction import (
    GROUND_PLANE,
    MEASURED_DEPTH,
    NO_ANCHOR,
    Prediction,
)
from uncertainty_perception.model_format.baseline import Baseline
from uncertainty_perception.monitoring.causes import Cause

# These only select the cause for a frame that the shift score has already flagged.
MIN_BRIGHTNESS, MAX_BRIGHTNESS, MIN_SHARPNESS = 0.1, 0.85, 0.075
DISAGREEMENT_CAUSES = {
    GROUND_PLANE: Cause.FLOOR_DISAGREES,
    MEASURED_DEPTH: Cause.SENSOR_DISAGREES,
    NO_ANCHOR: Cause.NO_ANCHOR,
}


class FrameScores(NamedTuple):
    """The numbers on which the monitor decides.

    Attributes:
        brightness, contrast: Mean and standard deviation of gray, as fractions of full scale.
        sharpness: Mean absolute Laplacian over contrast.
        disagreement: The anchor that lastingly contradicts the image, if any.
        shift_limit: The `shift` above which a frame is out of distribution.
    """

    confidence: float
    shift: float
    epistemic_ratio: float
    epistemic_ratio_limit: float
    brightness: float
    contrast: float
    sharpness: float
    disagreement: str | None = None
    shift_limit: float = SHIFT_THRESHOLD

    @classmethod
    def from_prediction(
        cls, prediction: Prediction, rgb: np.ndarray, baseline: Baseline
    ) -> "FrameScores":
        gray = cv2.cvtColor(cv2.resize(rgb, (320, 240)), cv2.COLOR_RGB2GRAY)
        brightness, contrast = (value.item() for value in cv2.meanStdDev(gray))
        detail = float(np.abs(cv2.Laplacian(gray, cv2.CV_16S)).mean())
        return cls(
            prediction.confidence,
            prediction.shift,
            prediction.epistemic_ratio,
            baseline.epistemic_ratio_threshold,
            brightness / 255,
            contrast / 255,
            detail / max(contrast, 1),
            prediction.fusion.disagreement,
            prediction.shift_limit,
        )

    @property
    def numbers(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in NUMBER_NAMES}

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.numbers.values()))

    @property
    def visibility_fault(self) -> Cause | None:
        """Why the image shows almost nothing, if so."""
        if self.brightness < MIN_BRIGHTNESS:
            return Cause.TOO_DARK
        if self.brightness > MAX_BRIGHTNESS:
            return Cause.OVEREXPOSED
        if self.contrast < MIN_CONTRAST:
            return Cause.LENS_COVERED
        return None

    @property
    def disagreement_cause(self) -> Cause | None:
        return DISAGREEMENT_CAUSES.get(self.disagreement or "")

    def diagnose(self) -> Cause | None:
        """Return why this frame alone is not to be trusted, if so."""
        return self.diagnose_shift() or self.disagreement_cause

    def diagnose_shift(self, threshold: float | None = None) -> Cause | None:
        """Return the likely cause of a shift above `threshold`, by default `shift_limit`."""
        if self.shift <= (threshold or self.shift_limit):
            return None
        if self.visibility_fault:
            return self.visibility_fault
        if self.sharpness < MIN_SHARPNESS:
            return Cause.BLURRED
        if self.epistemic_ratio > self.epistemic_ratio_limit:
            return Cause.DEGRADED
        return Cause.UNFAMILIAR_SCENE


NUMBER_NAMES = tuple(
    name for name in FrameScores._fields if name not in FrameScores._field_defaults
)
