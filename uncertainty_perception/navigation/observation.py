"""One frame's maps, and the evidence that they give about the plane around the camera."""

import math
from typing import NamedTuple

import numpy as np

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.constants import MAX_INTERVAL_FACTOR

BEARING_COUNT = 720  # in a full turn; index 0 points backward
BEARING_STEP = math.tau / BEARING_COUNT


class PerceptionFrame(NamedTuple):
    """(H, W) maps. A model lacks `depth` and `lower`, or `labels` and `confidence`, or neither.

    `sensor_depth_mm` is a depth camera's aligned uint16 image of any size.
    """

    camera: CameraModel | None
    depth: np.ndarray | None = None
    lower: np.ndarray | None = None
    labels: np.ndarray | None = None
    confidence: np.ndarray | None = None
    sensor_depth_mm: np.ndarray | None = None

    @property
    def is_missing(self) -> np.ndarray:
        """(H, W) bool, true where the maps say nothing, as in a part of the image that is fill."""
        if self.depth is not None and self.lower is not None:
            return self.depth > np.float32(0.99 * MAX_INTERVAL_FACTOR) * self.lower
        assert self.confidence is not None
        return self.confidence == 0


class Hits(NamedTuple):
    """(N,) arrays of occupied positions in the footprint frame, in meters.

    `weight` runs from 0 to 1. `bottom` and `top` bound the heights at which the obstacle was seen.
    `is_provisional` is true where the position is too uncertain to be remembered.
    """

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    bottom: np.ndarray
    top: np.ndarray
    is_provisional: np.ndarray


class Visibility(NamedTuple):
    """(`BEARING_COUNT`,) arrays by bearing from the camera's heading. Ranges are in meters.

    Attributes:
        is_floor: (`BEARING_COUNT`, R) bool, where floor is seen. A column is one cell of range.
        reach: The range up to which this frame gives evidence of free space.
        clear_range: No obstacle is nearer, even at the near end of its interval. 0 out of view.
        max_descent, min_descent: How far the lowest and the highest ray drop for each meter.
    """

    is_floor: np.ndarray
    reach: np.ndarray
    clear_range: np.ndarray
    max_descent: np.ndarray
    min_descent: np.ndarray


def get_bearing_indices(bearings: np.ndarray) -> np.ndarray:
    """Convert radians to indices into an array of `BEARING_COUNT` entries."""
    return np.rint(bearings / BEARING_STEP + BEARING_COUNT // 2).astype(np.intp) % BEARING_COUNT


def get_bearings(indices: np.ndarray) -> np.ndarray:
    return ((indices - BEARING_COUNT // 2) * BEARING_STEP).astype(np.float32)
