"""Back-projection of a prediction to points in the camera's optical frame."""

import numpy as np

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.inference.prediction import Depth, Segmentation

POINT_DTYPE = np.dtype(
    [(name, "<f4") for name in ("x", "y", "z", "std", "confidence")] + [("label", "<u4")]
)


def build_point_cloud(
    depth: Depth, segmentation: Segmentation | None, rays: np.ndarray
) -> np.ndarray:
    """Return an organized (H, W) cloud of `POINT_DTYPE`, with x, y, z and std in meters.

    Args:
        segmentation: If None, `label` is `IGNORE_INDEX` and `confidence` is that of the depth.
        rays: (H, W, 2) from `compute_pixel_rays`.
    """
    points = np.empty(depth.mean.shape, POINT_DTYPE)
    points["x"] = rays[..., 0] * depth.mean
    points["y"] = rays[..., 1] * depth.mean
    points["z"] = depth.mean
    points["std"] = depth.mean * depth.log_std
    points["confidence"] = (segmentation or depth).confidence
    points["label"] = segmentation.labels if segmentation else IGNORE_INDEX
    return points
