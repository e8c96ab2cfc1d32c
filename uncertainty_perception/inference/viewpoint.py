"""The viewpoint that the predicted floor implies, and how far it is from the calibrated ones."""

import math

import numpy as np

from uncertainty_perception.core.camera import CameraModel, compute_pixel_rays
from uncertainty_perception.inference.anchors import subsample_evenly
from uncertainty_perception.model_format.calibration import ViewpointRange

MIN_FLOOR_FRACTION, MIN_FLOOR_CONFIDENCE = 0.02, 0.5
FIT_PIXEL_COUNT = 300
MIN_VIEWPOINT_COUNT, MIN_RADIUS = 10, 0.1
# The standard deviation of log scale from a viewpoint at twice the range's radius, or beyond.
MAX_SCALE_STD = 0.5


def estimate_viewpoint(
    depth: np.ndarray, floor_confidence: np.ndarray, camera: CameraModel
) -> np.ndarray | None:
    """Fit a plane to the predicted floor.

    Args:
        depth, floor_confidence: (H, W) maps.
        camera: Intrinsics at the maps' size.

    Returns:
        (3,) the camera's log height in meters, its pitch in radians, and the fraction of the
        image that is floor. None if the image shows too little floor.
    """
    indices = np.flatnonzero(floor_confidence >= MIN_FLOOR_CONFIDENCE)
    floor_fraction = len(indices) / depth.size
    if floor_fraction < MIN_FLOOR_FRACTION:
        return None
    indices = subsample_evenly(indices, FIT_PIXEL_COUNT)
    points = np.ones((len(indices), 3))
    points[:, :2] = compute_pixel_rays(camera).reshape(-1, 2).take(indices, axis=0)
    points *= depth.take(indices)[:, None]
    normal = np.linalg.solve(points.T @ points + 1e-9 * np.eye(3), points.sum(0))
    length = math.hypot(*normal)
    return np.array([-math.log(length), math.asin(normal[2] / length), floor_fraction])


def fit_viewpoint_range(viewpoints: list[np.ndarray]) -> ViewpointRange | None:
    """Return the median and the 95th percentile of the deviation from it, or None from too few."""
    if len(viewpoints) < MIN_VIEWPOINT_COUNT:
        return None
    center = np.median(viewpoints, axis=0)
    radius = np.maximum(np.quantile(np.abs(viewpoints - center), 0.95, axis=0), MIN_RADIUS)
    return ViewpointRange(center=center.round(4).tolist(), radius=radius.round(4).tolist())


def compute_scale_std(viewpoint: np.ndarray, calibrated: ViewpointRange) -> float:
    """Return the standard deviation of log scale to add: 0 inside the calibrated range."""
    distance = np.max(np.abs(viewpoint - calibrated.center) / calibrated.radius)
    return MAX_SCALE_STD * min(max(float(distance) - 1, 0), 1)
