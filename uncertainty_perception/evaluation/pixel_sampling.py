"""Sampling a prediction's maps at the pixels of the ground truth."""

import math

import cv2
import numpy as np


def sample_at_mask(
    values: np.ndarray, mask: np.ndarray, interpolation: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """Resize a map to the size of an (H, W) bool `mask`, and return its (N,) values there."""
    return cv2.resize(values, mask.shape[::-1], interpolation=interpolation)[mask]


def get_mixed_cells(
    grid_shape: tuple[int, ...], upsampling_weights: np.ndarray | None, mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices and weights, each (M, N), of the M cells that make up each pixel.

    Args:
        grid_shape: The rows and columns of cells.
        upsampling_weights: (rows, columns, pixels per cell, 9), or None for bilinear upsampling.
        mask: (H, W) bool with N true pixels, of any size.
    """
    if upsampling_weights is None:
        return _get_bilinear_neighbors(grid_shape, mask)
    factor = math.isqrt(upsampling_weights.shape[2])
    (rows, row_offsets), (columns, column_offsets) = (
        np.divmod((2 * pixels + 1) * factor * cell_count // (2 * size), factor)
        for cell_count, size, pixels in zip(grid_shape, mask.shape, np.nonzero(mask), strict=True)
    )
    steps = np.arange(-1, 2)[:, None]
    neighbor_rows = (rows + steps).clip(0, grid_shape[0] - 1)
    indices = neighbor_rows[:, None] * grid_shape[1] + (columns + steps).clip(0, grid_shape[1] - 1)
    weights = upsampling_weights[rows, columns, row_offsets * factor + column_offsets]
    return indices.reshape(9, -1), weights.T


def _get_bilinear_neighbors(
    grid_shape: tuple[int, ...], mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    axes = []
    for cell_count, size, pixels in zip(grid_shape, mask.shape, np.nonzero(mask), strict=True):
        coordinates = np.clip((np.arange(size) + 0.5) * cell_count / size - 0.5, 0, cell_count - 1)
        first = coordinates.astype(np.intp)
        fraction = (coordinates - first).astype(np.float32)
        neighbors = np.stack([first, np.minimum(first + 1, cell_count - 1)])
        axes.append((neighbors[:, pixels], np.stack([1 - fraction, fraction])[:, pixels]))
    (rows, row_weights), (columns, column_weights) = axes
    indices = rows[:, None] * grid_shape[1] + columns
    return indices.reshape(4, -1), (row_weights[:, None] * column_weights).reshape(4, -1)


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax over the last axis."""
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)
