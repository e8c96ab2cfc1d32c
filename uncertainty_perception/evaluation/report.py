"""Writing metrics.json and report.html."""

import base64
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np
from tqdm import tqdm

from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.data.simulated_sensors import add_measurements
from uncertainty_perception.evaluation import charts
from uncertainty_perception.evaluation.evaluator import Evaluator, predict_example
from uncertainty_perception.evaluation.failure_cases import (
    FailureCase,
    FailureCases,
    render_depth_row,
    render_segmentation_row,
)
from uncertainty_perception.evaluation.ood_metrics import OodScores
from uncertainty_perception.inference.predictor import Predictor

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY), autoescape=True)
JPEG_QUALITY = 88


def write_report(
    predictor: Predictor,
    model_name: str,
    split: DatasetSplit,
    output_directory: Path,
    evaluate_shift: Callable[[list[OodScores]], dict[str, Any]] | None = None,
    sensor_type: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Evaluate `predictor` on `split`, write both files, and return the content of metrics.json.

    Args:
        evaluate_shift: Takes the clean frames' scores, and returns the `shift` section.
        sensor_type: The range sensor to simulate from ground truth, with noise from `seed`.
    """
    predictor.keep_logits = True
    predictor.reset()
    evaluator = Evaluator(predictor.manifest)
    label_failures, depth_failures = FailureCases(), FailureCases()
    ood_scores = []
    for index, example in enumerate(tqdm(split, "evaluating", unit="image")):
        if sensor_type:
            example = add_measurements(example, sensor_type, seed, index)
        prediction = predict_example(predictor, example)
        ood_scores.append(OodScores.from_prediction(prediction))
        errors = evaluator.update(prediction, example)
        for failures, error in zip((label_failures, depth_failures), errors, strict=True):
            if error is not None:
                failures.add(FailureCase(error, split.files[index].image.name, example, prediction))
    metadata = {
        "model": model_name,
        "dataset": split.directory.resolve().parent.name,
        "split": split.name,
        "pictures": len(split),
        "samples": predictor.samples,
        "measurements": sensor_type,
    }
    metrics, sections = evaluator.compute(), evaluator.compute_curves()
    predictor.keep_logits = False
    if evaluate_shift:
        sections["shift"] = evaluate_shift(ood_scores)
    results: dict[str, Any] = metadata | metrics | sections
    (output_directory / "metrics.json").write_text(json.dumps(results, indent=1) + "\n")
    page = TEMPLATES.get_template("report.html").render(
        metadata,
        metrics=metrics,
        **sections,
        manifest=predictor.manifest,
        charts=charts,
        encode_svg=lambda chart: _encode_data_url(chart, "svg+xml"),
        label_failures=label_failures.get_sorted(),
        depth_failures=depth_failures.get_sorted(),
        render_label_row=lambda case: _encode_jpeg(
            render_segmentation_row(case, predictor.classes)
        ),
        render_depth_row=lambda case: _encode_jpeg(render_depth_row(case)),
    )
    (output_directory / "report.html").write_text(page, "utf-8", "replace")
    return results


def _encode_jpeg(rgb: np.ndarray) -> str:
    _, content = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return _encode_data_url(content.tobytes(), "jpeg")


def _encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
