"""Finds thin upright obstacles, such as a chair's legs, in the confidence of the floor.

A network labels the lower end of a leg as floor, and reads the rest as far as the floor behind
it. Its confidence in the floor still has a narrow minimum along the whole leg.
"""

import cv2
import numpy as np

from uncertainty_perception.core.ground_projection import GroundProjection

MAX_WIDTH_RADIANS, MIN_LENGTH_RADIANS = 0.12, 0.11
MIN_CONFIDENCE_DROP, MIN_ADJACENT_CONFIDENCE = 0.12, 0.6
# A reflection or a plank's grain lowers the confidence too, but rarely below this.
MAX_OBSTACLE_CONFIDENCE, MIN_OBSTACLE_FRACTION = 0.5, 0.35


def find_thin_obstacles(floor_confidence: np.ndarray, projection: GroundProjection) -> np.ndarray:
    """Return an (H, W) bool mask. `floor_confidence` is 0 where the label is not a floor class."""
    across, along = (
        np.ones((1, 2 * round(angle * projection.camera.fx / 2) + 1), np.uint8)
        for angle in (MAX_WIDTH_RADIANS, MIN_LENGTH_RADIANS)
    )
    up_x, up_y = projection.extrinsics.rotation[6:8]
    across, along = (across.T, along) if abs(up_x) > abs(up_y) else (across, along.T)
    adjacent = cv2.morphologyEx(floor_confidence, cv2.MORPH_CLOSE, across)
    is_minimum = adjacent - floor_confidence > MIN_CONFIDENCE_DROP
    is_minimum &= (adjacent > MIN_ADJACENT_CONFIDENCE) & (projection.descent > 0)
    is_minimum = cv2.morphologyEx(is_minimum.view(np.uint8), cv2.MORPH_OPEN, along).view(bool)
    if is_minimum.any():
        components = cv2.connectedComponents(is_minimum.view(np.uint8))[1][is_minimum]
        is_obstacle = floor_confidence[is_minimum] < MAX_OBSTACLE_CONFIDENCE
        obstacle_counts, areas = np.bincount(components, is_obstacle), np.bincount(components)
        is_minimum[is_minimum] = (obstacle_counts > MIN_OBSTACLE_FRACTION * areas)[components]
    return is_minimum
