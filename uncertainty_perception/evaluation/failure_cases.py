"""The frames with the largest errors, and their rows of panels in the report."""

import heapq
from typing import NamedTuple

import cv2
import numpy as np

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.resize import resize_antialiased
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.inference.prediction import Prediction
from uncertainty_perception.visualization import dashboard, panels

MAX_CASE_COUNT = 4
DEPTH_ERROR_SCALE = panels.ColorScale("Error", 2, "m", cv2.COLORMAP_INFERNO)
HALF_WIDTH_SCALE = DEPTH_ERROR_SCALE._replace(title="Half the 90 % interval")
CORRECT_COLOR, INCORRECT_COLOR, UNLABELED_COLOR = (60, 90, 130), (240, 140, 20), (0, 0, 0)


class FailureCase(NamedTuple):
    error: float
    name: str
    example: Example
    prediction: Prediction


class FailureCases:
    """Keeps the `MAX_CASE_COUNT` cases with the largest errors."""

    def __init__(self) -> None:
        self._heap: list[FailureCase] = []

    def add(self, case: FailureCase) -> None:
        push = heapq.heappushpop if len(self._heap) == MAX_CASE_COUNT else heapq.heappush
        push(self._heap, case)

    def get_sorted(self) -> list[FailureCase]:
        """Return the cases, with the largest error first."""
        return sorted(self._heap, reverse=True)


def render_segmentation_row(case: FailureCase, classes: list[str]) -> np.ndarray:
    """Render the image, ground truth, labels, errors and confidence as (H, W, 3) uint8."""
    predicted, target, rgb = case.prediction.segmentation, case.example.labels, _resize_image(case)
    assert predicted and target is not None
    target = _resize_like(target, predicted.labels)
    palette = np.array([CORRECT_COLOR, INCORRECT_COLOR, UNLABELED_COLOR], np.uint8)
    error_image = palette[np.where(target == IGNORE_INDEX, 2, target != predicted.labels)]
    target = np.where(target == IGNORE_INDEX, len(classes), target).astype(np.uint8)
    return np.hstack(
        [
            panels.render_panel("Camera", rgb),
            panels.render_label_panel(target, rgb, [*classes, "unlabeled"], "Ground truth"),
            panels.render_label_panel(predicted.labels, rgb, classes),
            panels.render_panel("Orange: error. Black: unlabeled", _resize_like(error_image, rgb)),
            panels.render_map_panel(predicted.confidence, dashboard.LABEL_CONFIDENCE_SCALE),
        ]
    )


def render_depth_row(case: FailureCase) -> np.ndarray:
    """Render the image, ground truth, depth, error and interval as (H, W, 3) uint8."""
    predicted, target = case.prediction.depth, case.example.depth
    assert predicted and target is not None
    target = _resize_like(target, predicted.mean)
    error = np.abs(predicted.mean - target) * (target > 0)
    depth_scale = dashboard.fit_depth_scale(predicted.mean)
    return np.hstack(
        [
            panels.render_panel("Camera", _resize_image(case)),
            panels.render_map_panel(
                target, depth_scale._replace(title="Ground truth (darkest: none)")
            ),
            panels.render_map_panel(predicted.mean, depth_scale),
            panels.render_map_panel(error, DEPTH_ERROR_SCALE),
            panels.render_map_panel((predicted.upper - predicted.lower) / 2, HALF_WIDTH_SCALE),
        ]
    )


def _resize_image(case: FailureCase) -> np.ndarray:
    return resize_antialiased(case.example.rgb, panels.compute_content_size(case.prediction.size))


def _resize_like(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return cv2.resize(values, reference.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
