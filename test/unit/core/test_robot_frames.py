import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from uncertainty_perception import PerceptionError
from uncertainty_perception.core.camera import (
    CameraModel,
    compute_pixel_rays,
    project_to_pixel_indices,
)
from uncertainty_perception.core.errors import ExtrinsicsError
from uncertainty_perception.core.extrinsics import GroundConfig
from uncertainty_perception.core.robot_frames import RobotFrames
from uncertainty_perception.core.transform_buffer import StampedTransform, TransformBuffer

IDENTITY, OPTICAL = (0, 0, 0, 1), (-0.5, 0.5, -0.5, 0.5)


def create_frames(transforms, **parameters):
    buffer = TransformBuffer()
    for frame, *fields in transforms:
        buffer.set_transform(frame, StampedTransform(*fields))
    return RobotFrames(buffer, GroundConfig(**parameters))


def create_odometry(timestamp, x, yaw=0.0):
    return "base_link", "odom", (x, 0, 0), Rotation.from_euler("z", yaw).as_quat(), timestamp


def test_tf_and_parameters_give_the_same_extrinsics():
    transforms = [
        ("base_link", "footprint", (0, 0, 0.1), IDENTITY),
        (
            "mast",
            "/footprint",
            (0.2, -0.1, 0.5),
            Rotation.from_euler("xyz", (0.1, 0.3, -2)).as_quat(),
        ),
        ("camera", "mast", (0, 0, 0), OPTICAL),
    ]
    angles = {"camera_roll": 0.1, "camera_pitch": 0.3, "camera_yaw": -2.0}
    config = GroundConfig(camera_height=0.5, camera_x=0.2, camera_y=-0.1, **angles)
    actual = create_frames(transforms, base_height=0.1).lookup_extrinsics("camera", 0)
    assert np.allclose(actual.matrix, config.to_extrinsics().matrix, atol=1e-4)


def test_moving_joint_is_interpolated_to_the_stamp_and_goes_stale():
    frames = create_frames([("camera", "base_link", (0, 0, t), OPTICAL, t) for t in (1, 3, 2)])
    assert frames.lookup_extrinsics("camera", 2.1).height == pytest.approx(2.1)
    with pytest.raises(PerceptionError, match=r"no pose of 'camera' at the image's stamp.*1\.00 s"):
        frames.lookup_extrinsics("camera", 4)


def test_pose_is_interpolated_across_the_yaw_discontinuity_and_briefly_extrapolated():
    frames = create_frames([create_odometry(1, 0, 3.1), create_odometry(1.1, 0.1, -3.1)])
    x, _, yaw = frames.lookup_pose(1.05)
    assert (x, abs(yaw)) == pytest.approx((0.05, math.pi))
    assert [frames.lookup_pose(t).x for t in (1.15, 1.5)] == pytest.approx([0.15, 0.2])


def test_looping_bag_restarts_the_history():
    frames = create_frames([create_odometry(t, x) for t, x in ((1, 1), (9, 9), (1, 5))])
    assert frames.lookup_pose(1).x == 5
    with pytest.raises(PerceptionError, match="no pose"):
        frames.lookup_pose(9)


@pytest.mark.parametrize("has_camera_in_tf", [True, False])
def test_sensor_points_are_moved_to_the_camera_at_the_image_stamp(has_camera_in_tf):
    transforms = [create_odometry(1, 0), create_odometry(1.1, 0.1)]
    transforms.append(("laser", "base_link", (0.1, 0, 0.1), IDENTITY))
    parameters = {"base_height": 0.1}
    if has_camera_in_tf:
        transforms.append(("camera", "base_link", (0, 0, 0.4), OPTICAL))
    else:
        parameters["camera_height"] = 0.5
    frames = create_frames(transforms, **parameters)
    points = frames.transform_to_camera(np.float32([[2, 1, 0]]), "laser", 1, "camera", 1.1)
    assert np.allclose(points, [[-1, 0.3, 2]], atol=1e-5)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (("elsewhere", (0, 0, 1), OPTICAL), "no path from 'base_link' to 'camera'"),
        (("camera", (0, 0, 1), OPTICAL), "no path"),
        (("base_link", (0, 0, -0.1), OPTICAL), "base_height"),
        (("base_link", (0, 0, 1), IDENTITY), "optical frame"),
        (("base_link", (0, 0, math.nan), OPTICAL), "invalid"),
        (("base_link", (0, 0, 1), (0, 0, 0, 0)), "invalid"),
    ],
)
def test_unusable_tf_raises(transform, message):
    with pytest.raises(PerceptionError, match=message):
        create_frames([("camera", *transform)]).lookup_extrinsics("camera", 0)


@pytest.mark.parametrize(
    "distortion",
    [("plumb_bob", (0.0,) * 5), ("plumb_bob", (-0.2, 0.05, 0, 0, 0)), ("equidistant", (0.1,) * 4)],
)
def test_projection_inverts_pixel_rays(distortion):
    camera = CameraModel(80, 60, 70.0, 72.0, 41.0, 28.0, *distortion)
    x, y = compute_pixel_rays(camera).reshape(-1, 2).T * 3
    indices = project_to_pixel_indices(camera, x, y, np.full_like(x, 3))
    assert (indices == np.arange(80 * 60)).mean() > 0.99
    outside = np.float32([[0, 0, -1], [9, 0, 1], [0, 0, 0], [math.nan, 0, 1]])
    assert (project_to_pixel_indices(camera, *outside.T) == -1).all()


@pytest.mark.parametrize("angles", [(0, 0, 0), (0, 0.6, 0), (0, 0.3, 2), (math.pi, 0.2, 0)])
def test_optical_frame_without_the_optical_rotation_is_impossible(angles):
    quaternion = Rotation.from_euler("xyz", angles).as_quat()
    frames = create_frames([("color_optical", "base_link", (0, 0, 1), quaternion)])
    with pytest.raises(ExtrinsicsError, match="'color_optical' looking"):
        frames.lookup_extrinsics("color_optical", 0)


def test_camera_may_look_straight_down():
    quaternion = Rotation.from_euler("xyz", (math.pi, 0, -math.pi / 2)).as_quat()
    frames = create_frames([("color_optical", "base_link", (0, 0, 1), quaternion)])
    assert frames.lookup_extrinsics("color_optical", 0).roll == 0


@pytest.mark.parametrize("name", ["camera_pitch", "camera_roll", "camera_yaw"])
def test_degrees_are_rejected_by_name(name):
    with pytest.raises(PerceptionError, match=name):
        GroundConfig().replace(camera_height=1.3, **{name: 5}).to_extrinsics()
