"""Resizing of images, continuous maps and labels."""

import math

import cv2
import numpy as np


def has_same_aspect_ratio(
    size: tuple[int, ...], other_size: tuple[int, ...], tolerance: float = 0.01
) -> bool:
    """Compare two sizes, both (width, height) or both (height, width)."""
    return math.isclose(size[0] * other_size[1], size[1] * other_size[0], rel_tol=tolerance)


def resize_antialiased(rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize an (H, W, C) image to `size` (width, height): area down, bilinear up."""
    # Averaging over 2×2 pixels has a fast path that other ratios lack.
    while rgb.shape[1] >= 2 * size[0] and rgb.shape[0] >= 2 * size[1]:
        rgb = cv2.resize(rgb, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    interpolation = cv2.INTER_AREA if rgb.shape[1] >= size[0] else cv2.INTER_LINEAR
    return cv2.resize(rgb, size, interpolation=interpolation)


def resize_nearest(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize an (H, W) map to `size` (width, height) without interpolating. Keeps the dtype."""
    resized = cv2.resize(values.astype(np.float32), size, interpolation=cv2.INTER_NEAREST_EXACT)
    return resized.astype(values.dtype)


def resize_labels(labels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize (H, W) uint8 labels to the class with the largest bilinear weight at each pixel."""
    resized, best_weights = np.zeros((2, size[1], size[0]), np.uint8)
    for label in np.flatnonzero(np.bincount(labels.ravel())).tolist():
        weights = cv2.resize((labels == label) * np.uint8(255), size)
        np.copyto(resized, label, where=weights > best_weights)
        np.maximum(best_weights, weights, out=best_weights)
    return resized
