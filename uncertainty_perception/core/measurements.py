"""Range measurements as a depth map: (H, W) float32 meters, with 0 for no measurement."""

import cv2
import numpy as np

from uncertainty_perception.core.camera import CameraModel, project_to_pixel_indices
from uncertainty_perception.core.constants import TOO_CLOSE_DEPTH_M
from uncertainty_perception.core.frame_context import FrameContext

MIN_DEPTH_M, MAX_DEPTH_M = 0.05, 1000.0
# A nearer point within this many image widths hides one that is farther by this factor.
OCCLUSION_RADIUS, OCCLUSION_DEPTH_RATIO = 0.0125, 1.3


def build_measurement_map(context: FrameContext, camera: CameraModel) -> np.ndarray | None:
    """Return the nearest measurement at each of the camera's pixels, or None without a sensor."""
    depth = None
    if context.measured_depth is not None:
        depth = _resample_depth(context.measured_depth, camera.size)
    if context.points is None:
        return depth
    projected = _project_points(context.points, camera)
    if depth is None:
        return projected
    return np.where((depth == 0) | ((projected > 0) & (projected < depth)), projected, depth)


def _resample_depth(depth: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a depth image of any density, without mixing depths or losing sparse points."""
    width, height = size
    depth = np.where(depth == -np.inf, np.float32(TOO_CLOSE_DEPTH_M), depth)
    is_measured = depth > 0
    if np.count_nonzero(is_measured) > min(depth.size // 2, width * height):
        depth = cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
        return np.where((depth > MIN_DEPTH_M) & (depth < MAX_DEPTH_M), depth, np.float32(0))
    rows, columns = np.divmod(np.flatnonzero(is_measured), depth.shape[1])
    new_rows = (2 * rows + 1) * height // (2 * depth.shape[0])
    new_columns = (2 * columns + 1) * width // (2 * depth.shape[1])
    return _rasterize_points(new_rows * width + new_columns, depth[rows, columns], size)


def _project_points(points: np.ndarray, camera: CameraModel) -> np.ndarray:
    """Project (N, 3) points of the optical frame.

    A sensor that is mounted apart from the camera also measures points behind what the camera
    sees. Those that project beside a much nearer point are dropped.
    """
    indices = project_to_pixel_indices(camera, *points.T)
    depth = _rasterize_points(indices, points[:, 2], camera.size)
    window = np.ones((2 * round(OCCLUSION_RADIUS * camera.width) + 1,) * 2, np.uint8)
    nearest = cv2.erode(np.where(depth > 0, depth, np.float32(MAX_DEPTH_M)), window)
    return depth * (depth <= OCCLUSION_DEPTH_RATIO * nearest)


def _rasterize_points(indices: np.ndarray, depth: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Keep the nearest depth at each flat pixel index. An index of -1 is outside the image."""
    is_valid = (indices >= 0) & (depth > MIN_DEPTH_M) & (depth < MAX_DEPTH_M)
    nearest = np.full(size[0] * size[1], np.inf, np.float32)
    np.minimum.at(nearest, indices[is_valid], depth[is_valid].astype(np.float32))
    nearest[nearest == np.inf] = 0
    return nearest.reshape(size[::-1])
