"""A model's metrics over a stream of examples."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.core.ground_projection import get_ground_projection
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.evaluation.depth_metrics import DepthMetrics
from uncertainty_perception.evaluation.segmentation_metrics import SegmentationMetrics
from uncertainty_perception.inference.prediction import Prediction
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.manifest import Manifest

MIN_OFF_FLOOR_HEIGHT_M = 0.1


class FrameErrors(NamedTuple):
    """One image's fraction of incorrect labels, and its mean relative depth error."""

    labels: float | None
    depth: float | None


class Evaluator:
    """Accumulates the metrics of the tasks that both the model and the examples have."""

    def __init__(self, manifest: Manifest) -> None:
        self.labels = SegmentationMetrics(manifest.spec.classes, manifest.calibration)
        self.depth = DepthMetrics(manifest.spec.method.likelihood)
        self._image_count = self._not_sure_count = 0

    def update(self, prediction: Prediction, example: Example) -> FrameErrors:
        """Add one image, and return its errors."""
        self._image_count += 1
        self._not_sure_count += prediction.not_sure
        label_future = depth_error = None
        with ThreadPoolExecutor(1) as executor:  # each task takes longer than the network did
            if prediction.segmentation and example.labels is not None:
                label_future = executor.submit(
                    self.labels.update, prediction.segmentation, example.labels
                )
            valid_mask = example.valid_depth_mask
            if prediction.depth and example.depth is not None and valid_mask is not None:
                depth_error = self.depth.update(
                    prediction.depth, example.depth, valid_mask, compute_off_floor_mask(example)
                )
        return FrameErrors(label_future.result() if label_future else None, depth_error)

    def compute(self) -> dict[str, float]:
        """Return the scalar metrics, by their keys in metrics.json."""
        not_sure = {"not_sure": self._not_sure_count / self._image_count}
        return self.labels.compute() | self.depth.compute() | not_sure

    def compute_curves(self) -> dict[str, Any]:
        """Return the curves and tables of each task that was evaluated."""
        curves: dict[str, Any] = {}
        if self.labels.compute():
            curves["segmentation"] = self.labels.compute_curves()
        if self.depth.compute():
            curves["depth"] = self.depth.compute_curves()
            curves["anchors"] = self.depth.compute_anchor_fractions()
        return curves


def compute_off_floor_mask(example: Example) -> np.ndarray | None:
    """Return (H, W) bool, true at valid depths above `MIN_OFF_FLOOR_HEIGHT_M`.

    Returns None for an example without extrinsics or depth.
    """
    camera, extrinsics, depth = example.camera_model, example.context.extrinsics, example.depth
    if not (camera and extrinsics) or depth is None or example.valid_depth_mask is None:
        return None
    projection = get_ground_projection(camera.resize(*depth.shape[::-1]), extrinsics)
    return example.valid_depth_mask & (projection.compute_heights(depth) > MIN_OFF_FLOOR_HEIGHT_M)


def predict_example(predictor: Predictor, example: Example) -> Prediction:
    """Predict with the example's intrinsics and context.

    Only an example with a pose continues a sequence. Any other resets the predictor first.
    """
    if example.context.pose is None:
        predictor.reset()
    camera = example.camera_model
    if camera is None and example.camera:
        height, width = example.rgb.shape[:2]
        camera = CameraModel.from_focal_lengths(width, height, *example.focal_lengths)
    return predictor.predict(example.rgb, camera, example.context)


def remove_context(example: Example) -> Example:
    """Return the example as an independent image without anchors."""
    return replace(example, context=FrameContext())


def evaluate_examples(predictor: Predictor, examples: Iterable[Example]) -> dict[str, float]:
    """Return the scalar metrics of `predictor`, which uses each example's context."""
    evaluator = Evaluator(predictor.manifest)
    predictor.reset()
    for example in examples:
        evaluator.update(predict_example(predictor, example), example)
    return evaluator.compute()
