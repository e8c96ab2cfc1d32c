import numpy as np
import pytest

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.evaluation.boundary_metrics import BoundaryMetrics

CLASSES = ["floor", "chair", "table"]


def compute_metrics(labels, target):
    metrics = BoundaryMetrics(CLASSES)
    metrics.update(labels, target)
    return metrics.compute()


def create_labels(*runs):
    labels = np.zeros((300, 400), np.uint8)
    for start, stop, label in runs:
        labels[:, start:stop] = label
    return labels


@pytest.mark.parametrize(("offset", "expected"), [(0, 1), (5, 1 / 3), (10, 0)])
def test_boundary_iou_counts_only_a_band_of_two_percent_of_the_diagonal(offset, expected):
    metrics = compute_metrics(create_labels((200 + offset, 400, 1)), create_labels((200, 400, 1)))
    assert metrics == {"boundary_iou": pytest.approx(expected)}


def test_thin_obstacles_are_under_30_pixels_wide_with_floor_on_both_sides():
    target = create_labels(
        (0, 5, 1), (50, 79, 1), (100, 130, 1), (200, 211, 1), (300, 310, IGNORE_INDEX)
    )
    labels = create_labels((50, 79, 2))  # the wrong class is still an obstacle
    assert compute_metrics(labels, target)["thin_obstacle_recall"] == pytest.approx(29 / 40)
