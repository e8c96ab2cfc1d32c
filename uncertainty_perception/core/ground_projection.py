"""Each pixel's ray over the ground plane. Depths are along the optical axis."""

import math
from functools import cached_property, lru_cache

import numpy as np

from uncertainty_perception.core.camera import CameraModel, compute_pixel_rays
from uncertainty_perception.core.extrinsics import CameraExtrinsics

# A robot pitches and a floor is not flat: standard deviations of the plane's tilt, in radians,
# and of its relative distance.
TILT_STD, RELATIVE_HEIGHT_STD = 0.024, 0.015
MIN_DESCENT = 1e-4  # a ray above the horizon gets a large, finite ground depth
HORIZON_MARGIN = math.radians(5)
MIN_FLOOR_FRACTION = 0.01  # of the image


class GroundProjection:
    """Per-pixel geometry, as (H, W) float32 arrays.

    For each meter of depth, a pixel's ray advances by `ray_x` and `ray_y` in the footprint frame,
    which is `planar_range` in all, and drops by `descent`. It meets the ground plane at
    `ground_depth`, whose relative standard deviation is `ground_log_std`.
    """

    def __init__(self, camera: CameraModel, extrinsics: CameraExtrinsics) -> None:
        self.camera, self.extrinsics = camera, extrinsics
        rotation = np.array(extrinsics.rotation, np.float32).reshape(3, 3)
        rays = compute_pixel_rays(camera)
        self.ray_x, self.ray_y, ray_z = (
            row[0] * rays[..., 0] + row[1] * rays[..., 1] + row[2] for row in rotation
        )
        self.descent = -ray_z
        self.planar_range = np.sqrt(self.ray_x**2 + self.ray_y**2).clip(min=1e-6)
        positive_descent = self.descent.clip(min=MIN_DESCENT)
        self.ground_depth = np.float32(extrinsics.height) / positive_descent
        self.ground_log_depth = np.log(self.ground_depth)
        tilt_term = TILT_STD * self.planar_range / positive_descent
        self.ground_log_std = np.sqrt(tilt_term**2 + RELATIVE_HEIGHT_STD**2)
        # The heading of the optical axis, from which `bearing` counts.
        self.heading = math.atan2(rotation[1, 2], rotation[0, 2])

    @cached_property
    def bearing(self) -> np.ndarray:
        """Radians to the left of `heading`, from -π to π."""
        cos, sin = math.cos(self.heading), math.sin(self.heading)
        return np.arctan2(cos * self.ray_y - sin * self.ray_x, cos * self.ray_x + sin * self.ray_y)

    def is_floor_above_horizon(self, is_floor: np.ndarray) -> bool:
        """Return whether a tenth of an (H, W) bool map's floor lies where no floor can."""
        is_above = is_floor & (self.descent < -HORIZON_MARGIN * self.planar_range)
        min_count = max(MIN_FLOOR_FRACTION * is_floor.size, np.count_nonzero(is_floor) / 10)
        return bool(np.count_nonzero(is_above) > min_count)

    def compute_heights(self, depth: np.ndarray) -> np.ndarray:
        """Return each pixel's height above the ground plane at that depth, in meters."""
        return np.float32(self.extrinsics.height) - depth * self.descent


get_ground_projection = lru_cache(maxsize=2)(GroundProjection)
