"""Computes the shift score, and lowers confidence and widens intervals under shift."""

import math
from dataclasses import replace

import cv2
import numpy as np

from uncertainty_perception.inference.prediction import (
    Prediction,
    UnadjustedPrediction,
)
from uncertainty_perception.inference.shift_score import ShiftScore
from uncertainty_perception.model_format.manifest import Manifest

ZERO_DEGRADATION = np.zeros((2, 4, 4), np.float32)
MAX_DEPTH_DEGRADATION = 0.9  # a depth error of a factor of 10


class ShiftAdjuster:
    """Applies a manifest's baseline and degradation penalties to predictions."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._shift_score = ShiftScore(manifest.baseline)

    def __call__(
        self,
        unadjusted: UnadjustedPrediction,
        statistics: np.ndarray,
        head_output: np.ndarray | None,
    ) -> Prediction:
        """Return the adjusted prediction. docs/method.md gives the formulas.

        Args:
            unadjusted: The MC dropout result.
            statistics: (F,) feature statistics.
            head_output: (2, rows, columns) degradation of labels and of depth, in [0, 1]. None for
                a model without a degradation head.
        """
        manifest = self._manifest
        degradation = ZERO_DEGRADATION if head_output is None else head_output
        baseline, calibration = manifest.baseline, manifest.calibration
        depth, segmentation = unadjusted.depth, unadjusted.segmentation
        # A label that corruption has changed could be any class; depth errs by the change.
        added_entropy = degradation[0] * math.log(len(manifest.spec.classes) or 1)
        added_variance = np.square(np.log1p(-degradation[1].clip(max=MAX_DEPTH_DEGRADATION)))
        added_epistemic = float((added_entropy if segmentation else added_variance).mean())
        sampled_epistemic = min(unadjusted.epistemic, baseline.max_sampled_epistemic or math.inf)
        epistemic_ratio = (sampled_epistemic + added_epistemic) / baseline.median_epistemic
        shifts = self._shift_score(statistics, epistemic_ratio)

        added_entropy, added_variance = (
            cv2.medianBlur(np.ascontiguousarray(cells), calibration.degradation_filter_size)
            for cells in (added_entropy, added_variance)
        )
        # The penalties are calibrated on corruptions. The rest of the shift has no ground truth,
        # even at an added site, so it is applied as a precaution.
        explained_shift = (
            1.0
            if head_output is None
            else max(epistemic_ratio / baseline.epistemic_ratio_threshold, 1.0)
        )
        novelty = shifts[0] / explained_shift
        novelty_factor = max(novelty / calibration.novelty_threshold, 1.0)
        if segmentation:
            penalty = calibration.segmentation_penalty.compute_penalty(degradation[0])
            max_confidence = _upsample_like(np.exp(-penalty), segmentation.labels)
            segmentation = replace(
                segmentation,
                confidence=np.minimum(segmentation.confidence, max_confidence) / novelty_factor,
                epistemic=segmentation.epistemic
                + _upsample_like(added_entropy, segmentation.labels),
            )
        if depth:
            penalty = calibration.depth_penalty.compute_penalty(degradation[1])
            std_scale = (1 + penalty) * novelty_factor * depth.std_scale
            variance_map = _upsample_like(added_variance, depth.mean)
            depth = replace(
                depth,
                log_epistemic_variance=depth.log_epistemic_variance + variance_map,
                std_scale=_upsample_like(std_scale, depth.mean),
            )
        return Prediction(
            depth,
            segmentation,
            epistemic_ratio,
            min(shifts),
            statistics,
            degradation,
            novelty,
            unadjusted,
            is_degraded=epistemic_ratio > baseline.epistemic_ratio_threshold,
        )


def _upsample_like(cells: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return cv2.resize(cells, reference.shape[::-1])
