"""Accuracy, calibration and out-of-distribution detection under perturbations, without anchors."""

from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from uncertainty_perception.core.constants import SHIFT_THRESHOLD
from uncertainty_perception.data.benchmark_corruptions import (
    Perturbation,
    generate_perturbations,
    prepare_example,
)
from uncertainty_perception.data.dataset import DatasetSplit, Example
from uncertainty_perception.evaluation.evaluator import Evaluator, predict_example, remove_context
from uncertainty_perception.evaluation.ood_metrics import OodScores, compute_aurocs
from uncertainty_perception.inference.predictor import Predictor

# Fractions of the clean accuracy that a corruption costs.
MIN_HARMFUL_LOSS, MAX_SLIGHT_LOSS = 0.25, 0.05
CALIBRATION_METRICS = ("ece", "depth_ece", "coverage90")
CORRUPTION_GROUPS = ("held_out", "fitted")

Row = dict[str, Any]


class PerturbationEvaluator:
    """Evaluates one perturbation, with shift adjustment and as unadjusted MC-dropout."""

    def __init__(self, perturbation: Perturbation, predictor: Predictor) -> None:
        self.perturbation, self._predictor = perturbation, predictor
        self.ood_scores: list[OodScores] = []
        self._adjusted = Evaluator(predictor.manifest)
        self._unadjusted = Evaluator(predictor.manifest)

    def update(self, clean_example: Example) -> None:
        """Perturb one example and add its prediction."""
        example = self.perturbation.apply(clean_example)
        prediction = predict_example(self._predictor, example)
        self.ood_scores.append(OodScores.from_prediction(prediction))
        self._adjusted.update(prediction, example)
        depth, segmentation, _ = prediction.unadjusted
        unadjusted = replace(prediction, depth=depth, segmentation=segmentation)
        self._unadjusted.update(unadjusted, example)

    def compute(self, clean_scores: list[OodScores]) -> Row:
        """Return this perturbation's row of `shift.changes`."""
        adjusted, unadjusted = self._adjusted.compute(), self._unadjusted.compute()
        names = [name for name in CALIBRATION_METRICS if name in adjusted]
        return {
            "name": self.perturbation.name,
            "severity": self.perturbation.severity,
            "group": self.perturbation.group,
            **{name: adjusted[name] for name in ("miou", "delta1", *names) if name in adjusted},
            **{f"plain_{name}": unadjusted[name] for name in names},
            **_compute_detection_metrics(clean_scores, self.ood_scores),
        }


def evaluate_robustness(
    predictor: Predictor,
    split: DatasetSplit,
    max_image_count: int,
    severities: list[int],
    seed: int,
    clean_scores: list[OodScores],
) -> dict[str, Any]:
    """Perturb evenly spaced images, and return the `shift` section of metrics.json.

    `clean_scores` are those of the entire split.
    """
    evaluators = [
        PerturbationEvaluator(perturbation, predictor)
        for perturbation in generate_perturbations(severities, seed)
    ]
    indices = np.linspace(0, len(split) - 1, min(max_image_count, len(split))).round().astype(int)
    with tqdm(desc="corrupting", total=len(indices) * len(evaluators), unit="frame") as progress:
        for index in indices:
            # Perturbations flip and resize the image, and update only the focal lengths.
            example = replace(remove_context(split[index]), camera_model=None)
            example = prepare_example(example, predictor(example.rgb).size)
            for evaluator in evaluators:
                evaluator.update(example)
                progress.update()
    rows = [evaluator.compute(clean_scores) for evaluator in evaluators]
    accuracy_key = "miou" if "miou" in rows[0] else "delta1"
    clean_accuracy = rows[0].get(accuracy_key)
    for row in rows:
        row["lost"] = 1 - row[accuracy_key] / clean_accuracy if clean_accuracy else 0.0
        row["harmful"] = row["group"] in CORRUPTION_GROUPS and row["lost"] >= MIN_HARMFUL_LOSS
    predicates = {
        "harmless": lambda row: row["group"] == "harmless",
        "slight": lambda row: row["group"] in CORRUPTION_GROUPS and row["lost"] < MAX_SLIGHT_LOSS,
        "harmful_held_out": lambda row: row["harmful"] and row["group"] == "held_out",
        "harmful_fitted": lambda row: row["harmful"] and row["group"] == "fitted",
    }
    summary = {}
    for name, is_member in predicates.items():
        if members := [index for index, row in enumerate(rows) if is_member(row)]:
            ood_scores = [scores for index in members for scores in evaluators[index].ood_scores]
            summary[name] = _summarize_calibration([rows[index] for index in members])
            summary[name] |= _compute_detection_metrics(clean_scores, ood_scores)
    return {"pictures": len(indices), "accuracy": accuracy_key, "summary": summary, "changes": rows}


def _compute_detection_metrics(clean: list[OodScores], shifted: list[OodScores]) -> Row:
    return {
        "not_sure": float(np.mean([scores.shift > SHIFT_THRESHOLD for scores in shifted])),
        "epistemic_ratio": float(np.median([scores.epistemic_ratio for scores in shifted])),
        **compute_aurocs(clean, shifted),
    }


def _summarize_calibration(rows: list[Row]) -> Row:
    """Return each calibration metric's mean and worst value over `rows`."""
    summary: Row = {"changes": len(rows)}
    for name in (*CALIBRATION_METRICS, *(f"plain_{name}" for name in CALIBRATION_METRICS)):
        if values := [row[name] for row in rows if name in row]:
            summary[name] = float(np.mean(values))
            summary[f"worst_{name}"] = min(values) if "coverage" in name else max(values)
    return summary
