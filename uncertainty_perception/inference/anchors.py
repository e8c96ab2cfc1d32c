"""Pixels whose depth is known apart from the network, and array helpers for finding them."""

import math
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Anchors(NamedTuple):
    """(N,) arrays: flat pixel indices, log depths, and the variances of those log depths."""

    indices: np.ndarray
    log_depth: np.ndarray
    variance: np.ndarray

    @classmethod
    def concatenate(cls, groups: list["Anchors"]) -> "Anchors":
        return cls(*map(np.concatenate, zip(*groups, strict=True)))


def subsample_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    """Take one entry from each of `max_count` equal strata.

    The offset differs between strata, since a fixed stride would alias with the image's rows.
    """
    if len(values) <= max_count:
        return values
    return values[(_get_sample_positions(max_count) * len(values)).astype(np.intp)]


def compute_median(values: np.ndarray) -> float:
    """Return the upper median. For a few hundred values, `np.median` takes ten times as long."""
    return float(np.sort(values)[len(values) // 2])


def compute_squared_gradient(values: np.ndarray, scale: float = 1.0) -> np.ndarray:
    """Return the squared magnitude of an (H, W) map's Sobel gradient times `scale`."""
    along_x, along_y = (cv2.Sobel(values, cv2.CV_32F, x, 1 - x, scale=scale) for x in (1, 0))
    return along_x**2 + along_y**2


@cache
def _get_sample_positions(count: int) -> np.ndarray:
    strata = np.arange(count)
    return (strata + strata * GOLDEN_RATIO % 1) / count
