"""How well labels follow outlines: boundary IoU, and the recall of thin obstacles."""

import math

import cv2
import numpy as np

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.extrinsics import GroundConfig

BOUNDARY_WIDTH_FRACTION = 0.02  # of the image's diagonal, as in Cheng et al. 2021
THIN_OBSTACLE_WIDTH = 30  # in pixels of the ground truth; a thin obstacle is narrower


class BoundaryMetrics:
    """Accumulates both metrics over all labeled pixels."""

    def __init__(self, classes: list[str]) -> None:
        self._is_floor = GroundConfig().get_floor_lookup_table(classes)
        self._intersections, self._areas = np.zeros((2, len(classes)), np.int64)
        self._thin_count = self._recalled_count = 0

    def update(self, labels: np.ndarray, target: np.ndarray) -> None:
        """Add one image's predicted and true labels, both (H, W) uint8."""
        is_labeled, class_count = target != IGNORE_INDEX, len(self._areas)
        in_predicted, in_target = (_find_boundary(maps) & is_labeled for maps in (labels, target))
        matches = target[in_predicted & in_target & (labels == target)]
        self._intersections += np.bincount(matches, minlength=class_count)
        self._areas += np.bincount(labels[in_predicted], minlength=class_count)
        self._areas += np.bincount(target[in_target], minlength=class_count)
        is_thin = _find_narrow_gaps(self._is_floor[target]) & is_labeled
        self._thin_count += int(is_thin.sum())
        self._recalled_count += int((~self._is_floor[labels[is_thin]]).sum())

    def compute(self) -> dict[str, float]:
        """Return each metric for which the images had pixels."""
        metrics = {}
        if (is_present := self._areas > 0).any():
            unions = self._areas - self._intersections
            metrics["boundary_iou"] = float(
                np.mean(self._intersections[is_present] / unions[is_present])
            )
        if self._thin_count:
            metrics["thin_obstacle_recall"] = self._recalled_count / self._thin_count
        return metrics


def _find_boundary(labels: np.ndarray) -> np.ndarray:
    """Return (H, W) bool, true near another label."""
    radius = max(round(BOUNDARY_WIDTH_FRACTION * math.hypot(*labels.shape)), 1)
    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    return cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, kernel) > 0


def _find_narrow_gaps(is_floor: np.ndarray) -> np.ndarray:
    """Return (H, W) bool, true in each row's runs under `THIN_OBSTACLE_WIDTH` between floor."""
    columns = np.arange(is_floor.shape[1], dtype=np.float32)
    left = np.maximum.accumulate(np.where(is_floor, columns, -np.inf), 1)
    right = np.minimum.accumulate(np.where(is_floor, columns, np.inf)[:, ::-1], 1)[:, ::-1]
    return ~is_floor & (right - left <= THIN_OBSTACLE_WIDTH)
