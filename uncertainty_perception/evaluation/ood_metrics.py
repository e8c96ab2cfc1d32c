"""Out-of-distribution scores of a frame, and their AUROC."""

from typing import NamedTuple

from scipy.stats import rankdata

from uncertainty_perception.inference.prediction import Prediction


class OodScores(NamedTuple):
    """This package's two scores, then two standard baselines. Higher is more anomalous.

    For a model without segmentation, `softmax` uses the depth confidence.
    """

    shift: float
    epistemic_ratio: float
    softmax: float
    mc_dropout: float

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> "OodScores":
        unadjusted = prediction.unadjusted
        return cls(
            prediction.shift,
            prediction.epistemic_ratio,
            1 - unadjusted.confidence,
            unadjusted.epistemic,
        )


def compute_aurocs(clean: list[OodScores], shifted: list[OodScores]) -> dict[str, float]:
    """Return each score's probability of being higher on a shifted frame than on a clean one."""
    ranks = rankdata([*shifted, *clean], axis=0)[: len(shifted)]
    aurocs = (ranks.mean(0) - (len(shifted) + 1) / 2) / len(clean)
    return {
        f"auroc_{name}": float(auroc) for name, auroc in zip(OodScores._fields, aurocs, strict=True)
    }
