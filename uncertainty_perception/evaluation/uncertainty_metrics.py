"""Accumulators of calibration and sparsification, in constant memory and in float64."""

import numpy as np

RELIABILITY_BIN_COUNT = 15
UNCERTAINTY_BIN_COUNT = 2048
RETAINED_FRACTIONS = np.linspace(1, 0.02, 50)


class ReliabilityHistogram:
    """Accuracy against confidence, in bins of equal width."""

    def __init__(self, bin_count: int = RELIABILITY_BIN_COUNT) -> None:
        self.counts, self.correct_counts, self._confidence_sums = np.zeros((3, bin_count))

    def update(self, confidence: np.ndarray, is_correct: np.ndarray) -> None:
        """Add (N,) confidences from 0 to 1, and (N,) bool outcomes."""
        bin_count = len(self.counts)
        confidence = confidence.astype(np.float64)
        bins = np.minimum(confidence * bin_count, bin_count - 1).astype(np.intp)
        outcome_counts = np.bincount(2 * bins + is_correct, minlength=2 * bin_count)
        self.counts += outcome_counts[::2] + outcome_counts[1::2]
        self.correct_counts += outcome_counts[1::2]
        self._confidence_sums += np.bincount(bins, confidence, bin_count)

    @property
    def ece(self) -> float:
        """The expected calibration error."""
        return float(np.abs(self._confidence_sums - self.correct_counts).sum() / self.counts.sum())

    @property
    def mce(self) -> float:
        """The maximum calibration error."""
        return float(
            (np.abs(self._confidence_sums - self.correct_counts) / self.counts.clip(1)).max()
        )

    def compute_diagram(self) -> dict[str, list[float]]:
        """Return each non-empty bin's mean confidence, accuracy and fraction of the pixels."""
        is_filled = self.counts > 0
        counts = self.counts[is_filled]
        return {
            "confidence": (self._confidence_sums[is_filled] / counts).tolist(),
            "accuracy": (self.correct_counts[is_filled] / counts).tolist(),
            "share": (counts / counts.sum()).tolist(),
        }


class SparsificationCurve:
    """The mean error of the pixels that remain as the most uncertain ones are removed.

    Pixels are ranked in logarithmic bins of uncertainty, 1 % wide, from 1e-7 to 100.
    """

    def __init__(self) -> None:
        self._counts, self._error_sums = np.zeros((2, UNCERTAINTY_BIN_COUNT))

    def update(self, uncertainty: np.ndarray, error: np.ndarray) -> None:
        """Add (N,) uncertainties and errors."""
        positions = (np.log10(uncertainty.clip(1e-7, 99)) + 7) * (UNCERTAINTY_BIN_COUNT / 9)
        bins = positions.astype(np.intp)
        self._counts += np.bincount(bins, minlength=UNCERTAINTY_BIN_COUNT)
        self._error_sums += np.bincount(bins, error, UNCERTAINTY_BIN_COUNT)

    def compute_curve(self) -> np.ndarray:
        """Return the mean error at each of `RETAINED_FRACTIONS`."""
        counts, errors = (np.r_[0, sums.cumsum()] for sums in (self._counts, self._error_sums))
        retained_counts = RETAINED_FRACTIONS * counts[-1]
        return np.interp(retained_counts, counts, errors) / retained_counts


class SparsificationCurves:
    """One curve for each uncertainty measure, and the oracle that ranks by the true error."""

    def __init__(self) -> None:
        self._curves: dict[str, SparsificationCurve] = {}

    def update(self, error: np.ndarray, **uncertainties: np.ndarray) -> None:
        """Add (N,) errors, and (N,) values of each named uncertainty."""
        for name, uncertainty in {**uncertainties, "oracle": error}.items():
            self._curves.setdefault(name, SparsificationCurve()).update(uncertainty, error)

    def compute_ause(self, name: str) -> float:
        """Return the area between a curve and the oracle's, relative to the mean error."""
        curve, oracle = self._curves[name].compute_curve(), self._curves["oracle"].compute_curve()
        return float((curve - oracle).mean() / curve[0]) if curve[0] else 0.0

    def compute_curves(self) -> dict[str, list[float]]:
        """Return each curve by name, and the retained fractions as `kept`."""
        curves = {name: curve.compute_curve().tolist() for name, curve in self._curves.items()}
        return {"kept": RETAINED_FRACTIONS.tolist(), **curves}
