"""Dense training depth from sparse measurements, by range fusion with the initial model.

On a scan line alone a network would learn each row's depth, and nothing about the other pixels.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from uncertainty_perception.backends.pytorch import create_torch_backend
from uncertainty_perception.calibration.task_calibration import CALIBRATION_SAMPLE_COUNT
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.evaluation.evaluator import predict_example
from uncertainty_perception.inference.prediction import MEASURED_DEPTH
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.directory import read_manifest
from uncertainty_perception.networks.weights import compute_model_digest

MAX_SPARSE_FRACTION = 0.05  # of the pixels


class DepthCompleter:
    """`key` identifies the model, which is loaded for the first sparse example."""

    def __init__(self, model_directory: Path) -> None:
        self._model_directory, self.key = model_directory, compute_model_digest(model_directory)

    def complete_example(self, example: Example) -> Example:
        """Return `example`, with the fused depth between its measurements if those are sparse."""
        depth = example.depth
        if depth is None or not 0 < np.count_nonzero(depth) < MAX_SPARSE_FRACTION * depth.size:
            return example
        context = example.context._replace(measured_depth=depth)
        fused = predict_example(self._predictor, replace(example, context=context)).depth
        if not fused or MEASURED_DEPTH not in fused.anchors:
            return example
        return replace(
            example, depth=np.where(depth > 0, depth, cv2.resize(fused.mean, depth.shape[::-1]))
        )

    @cached_property
    def _predictor(self) -> Predictor:
        backend = create_torch_backend(self._model_directory, thread_count=0, gpu_only=False)
        return Predictor(read_manifest(self._model_directory), backend, CALIBRATION_SAMPLE_COUNT)
