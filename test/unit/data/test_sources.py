"""The context of frames from dataset splits and from bags."""

import shutil

import numpy as np
import pytest

from support import synthetic_bag as robot
from support.synthetic_dataset import write_garage_dataset
from uncertainty_perception import PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.data.sources import open_source_with_context
from uncertainty_perception.io.config import SourceConfig

RGB = np.zeros((6, 8, 3), np.uint8)
EXTRINSICS = CameraExtrinsics.from_angles(robot.CAMERA_HEIGHT, x=robot.CAMERA_X)


def read_contexts(path, **options):
    frames = list(open_source_with_context(str(path), SourceConfig(**options)).frames())
    return [frame.read_context() for frame in frames]


def test_split_has_poses_and_their_rate_without_ground_truth(tmp_path):
    split = write_garage_dataset(tmp_path) / "val"
    assert read_contexts(split)[2][1:5] == (None, None, (0.2, 2, 0.1), 10.5)
    shutil.rmtree(split / "depth")
    source = open_source_with_context(str(split), SourceConfig())
    assert (source.rate, source.frame_count, source.is_sequence) == (4, 3, True)
    assert next(source.frames()).read().camera_model.cx == pytest.approx(311.193)
    with pytest.raises(PerceptionError, match="has no depth directory"):
        read_contexts(split, measurements="depth")
    with pytest.raises(PerceptionError, match="expected one of its splits: val"):
        read_contexts(tmp_path)
    (split / "poses.csv").unlink()
    assert not open_source_with_context(str(split), SourceConfig()).is_sequence


@pytest.mark.parametrize("sensor", [{"scan_topic": "scan"}, {"points_topic": "/cloud"}])
def test_bag_context_is_aligned_with_each_image_stamp(tmp_path, sensor):
    path = robot.write_robot_bag(tmp_path / "bag", RGB, frame_count=10)
    contexts = read_contexts(path, depth_topic="/camera/depth", **sensor)
    assert len(contexts) == 10
    for extrinsics, measured_depth, points, pose, timestamp, _ in contexts:
        assert extrinsics.matrix == pytest.approx(EXTRINSICS.matrix)
        assert pose == pytest.approx((robot.get_base_x(timestamp), 0, 0), abs=1e-6)
        wall_depth = robot.get_wall_depth(timestamp)
        assert measured_depth == pytest.approx(wall_depth, abs=1e-3)
        assert points[:, 2] == pytest.approx(np.full(41, wall_depth), abs=1e-3)
        assert points[:, 1] == pytest.approx(robot.CAMERA_HEIGHT - robot.LASER_HEIGHT, abs=1e-5)


def test_overrides_apply_to_extrinsics_from_tf(tmp_path):
    path, options = robot.write_robot_bag(tmp_path / "bag", RGB), {"topic": "/camera/image"}
    assert read_contexts(path, **options)[0][1:3] == (None, None)
    expected = CameraExtrinsics.from_angles(robot.CAMERA_HEIGHT, 0.1, x=robot.CAMERA_X)
    pitched = read_contexts(path, camera_pitch=0.1, **options)[0]
    assert pitched.extrinsics.matrix == pytest.approx(expected.matrix)
    without_ground = read_contexts(path, camera_height=0, scan_topic="/scan", **options)[0]
    assert without_ground.extrinsics is None and len(without_ground.points) == 41


def test_overrides_locate_a_camera_that_tf_lacks(tmp_path):
    def keep(record_time, topic):
        return topic != "/tf_static" or record_time == robot.START_SECONDS

    path = robot.write_robot_bag(tmp_path / "bag", RGB, keep=keep)
    pose = {"camera_height": robot.CAMERA_HEIGHT, "camera_x": robot.CAMERA_X}
    context = read_contexts(path, topic="/camera/image", scan_topic="/scan", **pose)[1]
    assert context.points[:, 2] == pytest.approx(robot.get_wall_depth(context.timestamp), abs=1e-3)


def test_stopped_sensor_is_excluded_with_one_warning(tmp_path, caplog):
    def keep(record_time, topic):
        return topic != "/scan" or record_time == robot.START_SECONDS

    path = robot.write_robot_bag(tmp_path / "bag", RGB, frame_count=4, keep=keep)
    contexts = read_contexts(path, topic="/camera/image", scan_topic="/scan")
    assert [context.points is None for context in contexts] == [False, True, True, True]
    assert len(caplog.messages) == 1 and "/scan: no message within 0.2 s" in caplog.text
    with pytest.raises(PerceptionError, match="set --scan-topic to one of /scan"):
        read_contexts(path, topic="/camera/image", scan_topic="/cloud")
