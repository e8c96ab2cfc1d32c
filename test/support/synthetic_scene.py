"""A floor with boxes on it and a wall behind, rendered with exact depth and labels."""

import numpy as np

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.navigation.observation import PerceptionFrame

CLASSES = ["wall", "floor", "box"]
CAMERA_MODEL = CameraModel.from_focal_lengths(160, 120, 130.0, 130.0)
CAMERA_HEIGHT, CAMERA_PITCH, WALL_DISTANCE = 0.4, 0.15, 4.0
EXTRINSICS = CameraExtrinsics.from_angles(CAMERA_HEIGHT, CAMERA_PITCH)
# Each is a face across the x axis: x, min y, max y, top, and optionally its bottom.
BOX = (2.0, -0.3, 0.3, 0.5)
POLE = (1.5, 0.21, 0.235, 1.0)


def transform_to_base_frame(points, pitch=CAMERA_PITCH):
    """Convert points of the optical frame to x ahead, y left and z above the floor."""
    right, down, forward = np.moveaxis(points, -1, 0)
    cos, sin = np.cos(pitch), np.sin(pitch)
    return cos * forward - sin * down, -right, CAMERA_HEIGHT - sin * forward - cos * down


def render_scene(
    *boxes, interval_factor=1.2, wall=WALL_DISTANCE, x=0.0, pitch=CAMERA_PITCH, ramp_slope=0.0
):
    """Render from position `x`, with a lower bound of depth / `interval_factor`.

    The floor rises by `ramp_slope` from 1 m ahead of the camera.
    """
    rows, columns = np.indices((CAMERA_MODEL.height, CAMERA_MODEL.width))
    right = (columns - CAMERA_MODEL.cx) / CAMERA_MODEL.fx
    down = (rows - CAMERA_MODEL.cy) / CAMERA_MODEL.fy
    ahead, left, up = transform_to_base_frame(np.dstack([right, down, np.ones_like(right)]), pitch)
    drop = CAMERA_HEIGHT - up
    ramp_drop = drop + ramp_slope * ahead
    floor = np.minimum(
        np.where(drop > 0, CAMERA_HEIGHT / drop, np.inf),
        np.where(ramp_drop > 0, (CAMERA_HEIGHT + ramp_slope) / ramp_drop, np.inf),
    )
    depth = np.minimum(floor, (wall - x) / ahead)
    labels = (depth == floor).astype(np.uint8)
    for box_x, min_y, max_y, top, *bottom in boxes:
        face = (box_x - x) / ahead
        height = CAMERA_HEIGHT - face * drop
        is_hit = (face > 0) & (face < depth) & (min_y < face * left) & (face * left < max_y)
        is_hit &= (height < top) & (height > sum(bottom))
        depth, labels = np.where(is_hit, face, depth), np.where(is_hit, np.uint8(2), labels)
    depth = depth.astype(np.float32)
    lower = depth / np.float32(interval_factor)
    return PerceptionFrame(CAMERA_MODEL, depth, lower, labels, np.full_like(depth, 0.9))


class Costmap:
    """Works as Nav2's obstacle layer does: flat rays clear, and then points mark."""

    CELL_SIZE = 0.05

    def __init__(self):
        self.marked = set()

    def update(self, obstacles, free_space):
        ends = np.column_stack(transform_to_base_frame(free_space)[:2])
        self.marked -= self._get_cells(np.linspace(0, 1, 200)[:, None, None] * ends)
        self.marked |= self._get_cells(np.column_stack(transform_to_base_frame(obstacles)[:2]))

    def is_marked(self, box):
        x, min_y, max_y, *_ = box
        return bool(
            self.marked
            & self._get_cells(
                np.array([[x + offset, (min_y + max_y) / 2] for offset in (-0.01, 0.01)])
            )
        )

    def _get_cells(self, points):
        cells = np.floor(points.reshape(-1, 2) / self.CELL_SIZE) @ (1000, 1)
        return set(np.unique(cells).tolist())
