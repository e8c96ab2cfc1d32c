"""Segmentation metrics, pooled over all labeled pixels."""

from typing import Any

import cv2
import numpy as np
from scipy.sparse import csr_matrix

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.resize import resize_nearest
from uncertainty_perception.evaluation.boundary_metrics import BoundaryMetrics
from uncertainty_perception.evaluation.pixel_sampling import (
    get_mixed_cells,
    sample_at_mask,
    softmax,
)
from uncertainty_perception.evaluation.uncertainty_metrics import (
    ReliabilityHistogram,
    SparsificationCurves,
)
from uncertainty_perception.inference.prediction import Segmentation
from uncertainty_perception.model_format.calibration import Calibration

MIN_PROBABILITY = 1e-12


class ProperScores:
    """The negative log-likelihood and the Brier score of full class distributions."""

    def __init__(self) -> None:
        self._pixel_count, self._nll_sum, self._brier_sum = 0, 0.0, 0.0

    def update(self, probabilities: np.ndarray, counts: np.ndarray) -> None:
        """Add (cells, classes) probabilities, and the ground truth's pixel counts of that shape."""
        cells, classes = np.nonzero(counts)
        target_probabilities = probabilities[cells, classes].astype(np.float64)
        weights = counts[cells, classes]
        squares = np.square(probabilities).sum(1)[cells]
        self._pixel_count += int(weights.sum())
        self._nll_sum -= float((weights * np.log(target_probabilities.clip(MIN_PROBABILITY))).sum())
        self._brier_sum += float((weights * (squares - 2 * target_probabilities + 1)).sum())

    def compute(self) -> dict[str, float]:
        """Return both means, or an empty dictionary before the first pixel."""
        sums = {"nll": self._nll_sum, "brier": self._brier_sum}
        return {
            name: total / self._pixel_count for name, total in sums.items() if self._pixel_count
        }


class SegmentationMetrics:
    """Accumulates IoU and calibration. NLL, Brier and uncalibrated metrics need the logits."""

    def __init__(self, classes: list[str], calibration: Calibration) -> None:
        self._classes, self._calibration = classes, calibration
        self._confusion = np.zeros((len(classes), len(classes)), np.int64)
        self.reliability, self._raw_reliability = ReliabilityHistogram(), ReliabilityHistogram()
        self._scores, self._raw_scores = ProperScores(), ProperScores()
        self._sparsification, self._boundaries = SparsificationCurves(), BoundaryMetrics(classes)

    def update(self, predicted: Segmentation, target: np.ndarray) -> float | None:
        """Add one image, and return its error rate, or None without a labeled pixel.

        `target` is (H, W) uint8. The predicted maps are resized to it.
        """
        is_labeled, class_count = target != IGNORE_INDEX, len(self._classes)
        if not is_labeled.any():
            return None
        target_labels = target[is_labeled]
        label_map = resize_nearest(predicted.labels, (target.shape[1], target.shape[0]))
        self._boundaries.update(label_map, target)
        labels = label_map[is_labeled]
        pairs = target_labels.astype(np.intp) * class_count + labels
        self._confusion += np.bincount(pairs, minlength=class_count**2).reshape(-1, class_count)
        confidence = sample_at_mask(predicted.confidence, is_labeled)
        is_correct = labels == target_labels
        self.reliability.update(confidence, is_correct)
        self._sparsification.update(
            (~is_correct).astype(np.float32),
            total=1 - confidence,
            aleatoric=sample_at_mask(predicted.aleatoric, is_labeled),
            epistemic=sample_at_mask(predicted.epistemic, is_labeled),
        )
        if predicted.logits is not None:
            self._add_distributions(predicted, predicted.logits, is_labeled, target_labels)
        return float(1 - is_correct.mean())

    def _add_distributions(
        self,
        predicted: Segmentation,
        logits: np.ndarray,
        is_labeled: np.ndarray,
        target_labels: np.ndarray,
    ) -> None:
        shape, class_count = predicted.labels.shape, len(self._classes)
        cell_indices = np.arange(predicted.labels.size, dtype=np.int32).reshape(shape)
        cells = sample_at_mask(cell_indices, is_labeled, cv2.INTER_NEAREST_EXACT).astype(np.intp)
        pairs = np.bincount(
            cells * class_count + target_labels, minlength=cell_indices.size * class_count
        )
        counts = pairs.reshape(-1, class_count)
        indices, weights = get_mixed_cells(
            logits.shape[1:3], predicted.upsampling_weights, np.ones(shape, bool)
        )
        row_starts = np.arange(0, indices.size + 1, len(indices))
        upsampling = csr_matrix((weights.T.ravel(), indices.T.ravel(), row_starts))

        def compute_probabilities(logits: np.ndarray) -> np.ndarray:
            return upsampling @ softmax(logits).mean(0).reshape(-1, class_count)

        raw = compute_probabilities(self._calibration.invert_logit_scaling(logits))
        self._raw_scores.update(raw, counts)
        is_correct = raw.argmax(1)[cells] == target_labels
        self._raw_reliability.update(
            sample_at_mask(raw.max(1).reshape(shape), is_labeled), is_correct
        )
        self._scores.update(_apply_confidence(compute_probabilities(logits), predicted), counts)

    def compute(self) -> dict[str, float]:
        """Return the scalar metrics, or an empty dictionary before the first labeled pixel."""
        if not self._confusion.any():
            return {}
        metrics = {
            "miou": float(np.mean([iou for iou in self._compute_ious() if iou is not None])),
            "pixel_accuracy": float(self._confusion.trace() / self._confusion.sum()),
            **self._boundaries.compute(),
            "ece": self.reliability.ece,
            "mce": self.reliability.mce,
            **self._scores.compute(),
            "ause": self._sparsification.compute_ause("total"),
        }
        if raw := self._raw_scores.compute():
            raw |= {"ece": self._raw_reliability.ece, "mce": self._raw_reliability.mce}
        return metrics | {f"uncalibrated_{name}": value for name, value in raw.items()}

    def compute_curves(self) -> dict[str, Any]:
        """Return each class's IoU, reliability diagrams and sparsification curves."""
        fractions = self._confusion.sum(1) / self._confusion.sum()
        diagrams = {"calibrated": self.reliability.compute_diagram()}
        if self._raw_reliability.counts.any():
            diagrams["uncalibrated"] = self._raw_reliability.compute_diagram()
        return {
            "classes": [
                {"name": name, "iou": iou, "share": float(fraction)}
                for name, iou, fraction in zip(
                    self._classes, self._compute_ious(), fractions, strict=True
                )
            ],
            "reliability": diagrams,
            "sparsification": self._sparsification.compute_curves(),
        }

    def _compute_ious(self) -> list[float | None]:
        """Return each class's IoU, or None if it is neither in the ground truth nor predicted."""
        intersections = self._confusion.diagonal()
        unions = self._confusion.sum(0) + self._confusion.sum(1) - intersections
        pairs = zip(intersections, unions, strict=True)
        return [float(intersection / union) if union else None for intersection, union in pairs]


def _apply_confidence(probabilities: np.ndarray, predicted: Segmentation) -> np.ndarray:
    """Set the predicted class to its reported confidence, and renormalize the other classes."""
    predicted_indices = np.arange(len(probabilities)), predicted.labels.ravel()
    confidence = predicted.confidence.ravel()
    others = probabilities + MIN_PROBABILITY
    others[predicted_indices] = 0
    adjusted = others * ((1 - confidence) / others.sum(1))[:, None]
    adjusted[predicted_indices] = confidence
    return adjusted
