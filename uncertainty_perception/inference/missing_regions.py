"""Finds the parts of an image that hold fill instead of the scene, as after a partial transfer."""

import math

import cv2
import numpy as np

# The stride is a power of two, so that a damaged JPEG's repeating block samples as one color.
SAMPLES_PER_SIDE = 40
FILL_TOLERANCE, MAX_BLACK, MIN_SATURATED = 3, 3, 240  # gray levels
MIN_BAND_LINE_COUNT = 2
MIN_EDGE_FRACTION = 0.6
MIN_BLOCK_SIDE, MIN_BLOCK_DENSITY = 5, 0.95  # in samples, and of the bounding box
NEIGHBORS = np.ones((3, 3), np.uint8)


def compute_contrast(rgb: np.ndarray) -> float:
    """Return the standard deviation of gray in an (H, W, 3) uint8 image, in full scales."""
    gray = cv2.cvtColor(cv2.resize(rgb, (2 * SAMPLES_PER_SIDE,) * 2), cv2.COLOR_RGB2GRAY)
    return cv2.meanStdDev(gray)[1].item() / 255


def find_missing_regions(rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray | None:
    """Return a bool map of `size` (width, height), or None if the (H, W, 3) image is complete.

    Fill is a band of one color across the whole image, a black rectangle, or a repeated last row.
    """
    stride = 2 ** max(int(math.log2(max(rgb.shape[:2]) / SAMPLES_PER_SIDE)), 0)
    samples = rgb[stride // 2 :: stride, stride // 2 :: stride]
    if min(samples.shape[:2]) < 2 * MIN_BLOCK_SIDE:
        return None
    planes = np.ascontiguousarray(samples.transpose(2, 0, 1), np.int16)
    is_missing = _find_black_blocks(planes)
    is_missing[_find_band_rows(planes)] = 1
    is_missing[:, _find_band_rows(planes.transpose(0, 2, 1))] = 1
    is_missing[len(is_missing) - _count_smeared_rows(planes) :] = 1
    if not is_missing.any():
        return None
    # Fill starts somewhere between two samples.
    return cv2.resize(cv2.dilate(is_missing, NEIGHBORS) * np.uint8(255), size) > 0


def _find_black_blocks(planes: np.ndarray) -> np.ndarray:
    """Return (H, W) uint8, 1 in the black rectangles of (3, H, W) samples, unlike shadows."""
    is_black = (planes.max(0) <= MAX_BLACK).view(np.uint8)
    blocks = np.zeros_like(is_black)
    if np.count_nonzero(is_black) >= MIN_BLOCK_SIDE**2:
        boxes = cv2.connectedComponentsWithStats(is_black, connectivity=4)[2][1:]
        for x, y, width, height, area in boxes.tolist():
            if min(width, height) >= MIN_BLOCK_SIDE and area >= MIN_BLOCK_DENSITY * width * height:
                blocks[y : y + height, x : x + width] = 1
    return blocks


def _count_smeared_rows(planes: np.ndarray) -> int:
    """Count the rows at the bottom of (3, H, W) samples that equal a textured last row."""
    is_equal = (planes == planes[:, -1:]).all((0, 2))
    count = int(is_equal[::-1].argmin())
    is_textured = np.diff(planes[:, -1]).any(0).mean() >= MIN_EDGE_FRACTION
    return count if count > MIN_BAND_LINE_COUNT and is_textured else 0


def _find_band_rows(planes: np.ndarray) -> list[int]:
    """Return the rows of (3, H, W) samples that lie in a uniform band with a straight edge."""
    is_uniform = np.ptp(planes, axis=2).max(0) <= FILL_TOLERANCE
    rows: list[int] = []
    if not is_uniform.any():
        return rows
    is_uniform[1:-1] |= is_uniform[:-2] & is_uniform[2:]  # where one fill meets another
    boundaries = np.flatnonzero(np.diff(is_uniform, prepend=False, append=False))
    for start, end in boundaries.reshape(-1, 2).tolist():
        color = planes[:, start : start + 1, :1]
        # The adjacent row may be partly filled, so the next one counts too.
        outside = [
            row for row in (start - 2, start - 1, end, end + 1) if 0 <= row < len(is_uniform)
        ]
        differs = np.abs(planes[:, outside] - color).max(0) > FILL_TOLERANCE
        has_edge = differs.mean(1).max(initial=0) >= MIN_EDGE_FRACTION
        is_sky = start == 0 and color.max() >= MIN_SATURATED
        if end - start >= MIN_BAND_LINE_COUNT and has_edge and not is_sky:
            rows += range(start, end)
    return rows
