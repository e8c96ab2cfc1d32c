"""Which color and depth images belong together, and whether a depth image is usable."""

import math

import numpy as np

from uncertainty_perception.core.errors import PerceptionError

MAX_STAMP_OFFSET_SECONDS = 0.025
MIN_MEASURED_FRACTION = 0.02


def is_due(stamp: float, previous_stamp: float, interval: float) -> bool:
    return stamp - previous_stamp >= 0.95 * interval  # stamps jitter


def pair_stamps(
    color_stamps: list[float], depth_stamps: list[float], interval: float
) -> list[tuple[int, int]]:
    """Return the indices of pairs that are `interval` seconds apart, in the order of time."""
    depth_order = np.argsort(depth_stamps).tolist()
    sorted_stamps = np.sort(depth_stamps)
    midpoints = (sorted_stamps[1:] + sorted_stamps[:-1]) / 2
    pairs: dict[int, int] = {}
    previous_stamp = -math.inf
    for index in np.argsort(color_stamps).tolist() if depth_stamps else ():
        stamp = color_stamps[index]
        nearest = depth_order[np.searchsorted(midpoints, stamp)]
        is_synchronized = abs(depth_stamps[nearest] - stamp) <= MAX_STAMP_OFFSET_SECONDS
        if is_synchronized and is_due(stamp, previous_stamp, interval) and nearest not in pairs:
            pairs[nearest], previous_stamp = index, stamp
    return [(color_index, depth_index) for depth_index, color_index in pairs.items()]


def check_depth_image(depth: np.ndarray, origin: object) -> None:
    if (fraction := np.count_nonzero(depth) / depth.size) < MIN_MEASURED_FRACTION:
        raise PerceptionError(
            f"{origin} measures {fraction:.1%} of its pixels, "
            f"expected at least {MIN_MEASURED_FRACTION:.0%}"
        )
