"""An image's pixels, grouped by their bearing from the camera."""

from functools import lru_cache

import numpy as np

from uncertainty_perception.core.ground_projection import GroundProjection
from uncertainty_perception.navigation.observation import BEARING_COUNT, get_bearing_indices


class BearingBins:
    """Reduces (H, W) maps to (`BEARING_COUNT`,) arrays.

    Attributes:
        indices: (H, W) each pixel's bin.
        visible_bearings: The span of bins that hold pixels.
        ground_range: (H, W) planar range in meters at which each ray meets the ground plane.
        max_descent, min_descent: Each bin's lowest and highest ray, in meters for each meter.
    """

    def __init__(self, projection: GroundProjection) -> None:
        self.indices = get_bearing_indices(projection.bearing)
        self.ground_range = projection.ground_depth * projection.planar_range
        self._order = np.argsort(self.indices.ravel().astype(np.int16), kind="stable")
        sorted_indices = self.indices.take(self._order)
        self._starts = np.flatnonzero(np.diff(sorted_indices, prepend=-1))
        self._occupied_bins = sorted_indices[self._starts]
        self.visible_bearings = slice(int(sorted_indices[0]), int(sorted_indices[-1]) + 1)
        descent, everywhere = projection.descent / projection.planar_range, np.True_
        self.max_descent = -self.compute_minimum(-descent, everywhere)
        self.min_descent = self.compute_minimum(descent, everywhere)

    def compute_minimum(self, values: np.ndarray, mask: np.ndarray | np.bool_) -> np.ndarray:
        """Return each bin's minimum of `values` inside `mask`, or infinity."""
        selected = np.where(mask, values, np.float32(np.inf)).take(self._order)
        minimum = np.full(BEARING_COUNT, np.inf, np.float32)
        minimum[self._occupied_bins] = np.minimum.reduceat(selected, self._starts)
        return minimum


get_bearing_bins = lru_cache(maxsize=2)(BearingBins)
