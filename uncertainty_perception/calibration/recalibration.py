"""Copying a model with a calibration that is fitted on another dataset."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from uncertainty_perception.calibration.degradation_penalty import fit_degradation_penalties
from uncertainty_perception.calibration.task_calibration import (
    CALIBRATION_SAMPLE_COUNT,
    fit_calibration,
)
from uncertainty_perception.core.filesystem import create_directory_atomically
from uncertainty_perception.core.selection import select_even_indices
from uncertainty_perception.data.dataset import DatasetSplit, Example, open_split
from uncertainty_perception.evaluation.evaluator import Evaluator, predict_example, remove_context
from uncertainty_perception.export.copy_model import copy_model
from uncertainty_perception.inference.estimator import Estimator
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.io.config import CameraPoseOverrides
from uncertainty_perception.model_format.directory import (
    find_model,
    read_manifest,
    resolve_exported_model,
    write_manifest,
)

EPISTEMIC_GAIN_IMAGE_COUNT = 30


class MetricsComparison(NamedTuple):
    """Metrics on `val`, with the original calibration and with the new one."""

    before: dict[str, float]
    after: dict[str, float]


def recalibrate_model(
    model: str,
    dataset: Path,
    output_directory: Path,
    label_method: str,
    depth_method: str,
    device: str,
    overrides: CameraPoseOverrides,
) -> tuple[MetricsComparison, MetricsComparison | None]:
    """Write the copy, and return its metrics without anchors and with the ground plane.

    The second comparison is None without extrinsics or depth.
    """
    model_directory = resolve_exported_model(find_model(model))
    with create_directory_atomically(output_directory) as directory:
        val = open_split(dataset, "val").override_extrinsics(overrides)
        val = val.filter_tasks(read_manifest(model_directory).spec)
        val.validate_and_count_classes()
        copy_model(model_directory, directory)
        original = Estimator(directory, CALIBRATION_SAMPLE_COUNT, device)
        manifest, backend = original.manifest, original.backend
        calibration = fit_calibration(
            manifest, backend, val, label_method, depth_method, corrects_scale=True
        )
        manifest = manifest.replace(calibration=calibration)
        # A temperature changes the mutual information, and so the baseline's median of it.
        gain = _compute_epistemic_gain(
            original, Predictor(manifest, backend, CALIBRATION_SAMPLE_COUNT), val
        )
        median_epistemic = gain * manifest.baseline.median_epistemic
        baseline = manifest.baseline.replace(median_epistemic=median_epistemic)
        manifest = manifest.replace(baseline=baseline)
        manifest = manifest.replace(calibration=fit_degradation_penalties(manifest, backend, val))

        recalibrated = Predictor(manifest, backend, CALIBRATION_SAMPLE_COUNT)
        before, _ = _evaluate(original, map(remove_context, val), len(val))
        after, confidence = _evaluate(recalibrated, map(remove_context, val), len(val))
        anchored = None
        if val.extrinsics and "delta1" in after:
            anchored = MetricsComparison(
                *(_evaluate(predictor, val, len(val))[0] for predictor in (original, recalibrated))
            )
        manifest = manifest.replace(baseline=baseline.replace(median_confidence=confidence))
        write_manifest(directory, manifest.with_metrics("val", after))
    return MetricsComparison(before, after), anchored


def _compute_epistemic_gain(original: Predictor, refitted: Predictor, val: DatasetSplit) -> float:
    """Return the ratio of the two predictors' mean epistemic uncertainty."""
    indices = select_even_indices(len(val), EPISTEMIC_GAIN_IMAGE_COUNT)
    images = (val[index].rgb for index in indices)
    before, after = np.sum(
        [[original(rgb).epistemic_ratio, refitted(rgb).epistemic_ratio] for rgb in images], 0
    )
    return float(after / before) if before and after else 1.0


def _evaluate(
    predictor: Predictor, examples: Iterable[Example], count: int
) -> tuple[dict[str, float], float]:
    """Return the metrics, and the frames' median confidence before shift adjustment."""
    evaluator, confidences = Evaluator(predictor.manifest), []
    predictor.reset()
    for example in tqdm(examples, desc="evaluating", total=count, unit="image"):
        prediction = predict_example(predictor, example)
        evaluator.update(prediction, example)
        confidences.append(prediction.unadjusted.confidence)
    return evaluator.compute(), float(np.median(confidences))
