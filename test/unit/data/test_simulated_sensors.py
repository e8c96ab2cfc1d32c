"""Simulated range sensors, on a floor with a wall, a box and a table top."""

import numpy as np
import pytest

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.core.ground_projection import GroundProjection
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.data.simulated_sensors import SENSOR_TYPES, add_measurements

CAMERA = CameraModel.from_focal_lengths(320, 240, 200.0, 200.0)
WALL_X, BOX_X, TABLE_X = 3.0, 1.5, 1.0


def render_example(roll=0.0):
    """The box is on the left, and the table's edge on the right, above the scan's plane."""
    extrinsics = CameraExtrinsics.from_angles(0.5, pitch=0.2, roll=roll)
    projection = GroundProjection(CAMERA, extrinsics)
    depth = np.minimum(projection.ground_depth, WALL_X / projection.ray_x)
    for x, side, bottom, top in ((BOX_X, 1, 0, 0.4), (TABLE_X, -1, 0.25, 0.33)):
        face_depth = x / projection.ray_x
        heights = projection.compute_heights(face_depth)
        is_face = (side * projection.ray_y > 0) & (heights > bottom) & (heights < top)
        depth = np.where(is_face, face_depth, depth)
    depth[:, :10] = 0
    rgb = np.zeros((*depth.shape, 3), np.uint8)
    return Example(rgb, None, depth, depth > 0, None, CAMERA, FrameContext(extrinsics)), projection


@pytest.mark.parametrize("sensor_type", SENSOR_TYPES)
def test_noise_is_two_percent_and_depends_on_seed_and_index(sensor_type):
    example, _ = render_example()
    first, repeated, *others = (
        add_measurements(example, sensor_type, seed, index).context.measured_depth
        for seed, index in ((0, 0), (0, 0), (1, 0), (0, 1))
    )
    assert np.array_equal(first, repeated)
    assert not any(np.array_equal(first, other) for other in others)
    ratios = first[first > 0] / example.depth[first > 0]
    assert len(ratios) == {"grid": 64, "points": 200}.get(sensor_type, len(ratios))
    assert (ratios.mean(), ratios.std()) == pytest.approx((1, 0.02), abs=0.005)


@pytest.mark.parametrize("roll", [0, np.pi / 2])
def test_scan_returns_the_nearest_surface_in_its_plane(roll):
    example, projection = render_example(roll)
    is_measured = add_measurements(example, "scan", 0, 0).context.measured_depth > 0
    assert 150 < is_measured.sum() <= CAMERA.width
    assert projection.compute_heights(example.depth)[is_measured] == pytest.approx(0.2, abs=0.01)
    x, y = ((example.depth * ray)[is_measured] for ray in (projection.ray_x, projection.ray_y))
    assert (y > 0.02).sum() > 50 and (y < -0.02).sum() > 50
    assert x[y > 0.02] == pytest.approx(BOX_X) and x[y < -0.02] == pytest.approx(WALL_X)
