"""replay_node's TF and range topics, alone and with the nodes that read them."""

import numpy as np
import pytest

pytest.importorskip("rclpy", reason="needs ROS 2: there are rclpy wheels for x86-64 only")
pytest.importorskip("tf2_msgs", reason="needs tf2_msgs: `make test` builds it")

from diagnostic_msgs.msg import DiagnosticArray
from nav_msgs.msg import OccupancyGrid
from sensor_msgs.msg import Image, PointCloud2
from tf2_msgs.msg import TFMessage

from support import synthetic_bag as robot
from support.ros_harness import get_status_values
from support.synthetic_dataset import write_garage_dataset
from uncertainty_perception.core.extrinsics import CameraExtrinsics, GroundConfig
from uncertainty_perception.core.robot_frames import RobotFrames
from uncertainty_perception.core.transform_buffer import TransformBuffer
from uncertainty_perception.io.camera_info import get_stamp_seconds
from uncertainty_perception.io.depth_messages import decode_depth_message
from uncertainty_perception.io.range_messages import decode_point_cloud
from uncertainty_perception.ros.common.runtime import LATCHED_QOS

PRIVATE_TF = ("-r", "/tf:=tf", "-r", "/tf_static:=tf_static")


def test_bag_context_is_published_with_the_image_stamp(ros_harness, tmp_path):
    path = robot.write_robot_bag(tmp_path / "bag", np.zeros((6, 8, 3), np.uint8))
    sensors = {"depth_topic": "/camera/depth", "scan_topic": "/scan"}
    ros_harness.start_node(
        "replay_node", *PRIVATE_TF, source=str(path), rate=10, camera_roll=0.1, **sensors
    )
    static_transforms = ros_harness.collect_messages("tf_static", TFMessage, LATCHED_QOS)
    topics = {"tf": TFMessage, "aligned_depth": Image, "range_points": PointCloud2, "image": Image}
    received = [ros_harness.collect_messages(*entry) for entry in topics.items()]
    ros_harness.wait_until(lambda: static_transforms and all(received))
    # An image that is published after every subscription has matched.
    ros_harness.spin_for(0.2)
    received[-1].clear()
    image = ros_harness.wait_until(lambda: received[-1])[0]

    def wait_for_stamp(messages, get_header=lambda message: message.header):
        return ros_harness.wait_until(
            lambda: [entry for entry in messages if get_header(entry).stamp == image.header.stamp]
        )[0]

    transforms = TransformBuffer()
    transforms.add_message(static_transforms[0], is_static=True)
    odometry = wait_for_stamp(received[0], lambda message: message.transforms[0].header)
    transforms.add_message(odometry, is_static=False)
    frames, timestamp = RobotFrames(transforms, GroundConfig()), get_stamp_seconds(image)
    expected = CameraExtrinsics.from_angles(robot.CAMERA_HEIGHT, roll=0.1, x=robot.CAMERA_X)
    extrinsics = frames.lookup_extrinsics(image.header.frame_id, timestamp)
    assert extrinsics.matrix == pytest.approx(expected.matrix, abs=1e-4)
    wall_depth = robot.WALL_X - robot.CAMERA_X - frames.lookup_pose(timestamp).x
    depth, cloud = map(wait_for_stamp, received[1:3])
    assert depth.header == cloud.header == image.header
    assert decode_depth_message(depth) == pytest.approx(1000 * wall_depth, abs=1)
    assert decode_point_cloud(cloud)[:, 2] == pytest.approx(np.full(41, wall_depth), abs=1e-3)


def test_split_alone_gives_anchored_depth_and_an_occupancy_grid(ros_harness, tmp_path):
    split = write_garage_dataset(tmp_path / "garage") / "val"
    ros_harness.start_node("replay_node", *PRIVATE_TF, source=str(split), measurements="scan")
    for name in ("perception_node", "monitor_node", "navigation_node"):
        ros_harness.start_node(name, *PRIVATE_TF)
    scores = ros_harness.collect_messages("scores", DiagnosticArray)
    grids = ros_harness.collect_messages("occupancy", OccupancyGrid)
    ros_harness.wait_until(
        lambda: (
            scores
            and get_status_values(scores[-1].status[0]).get("anchors")
            == "ground_plane,measured_depth"
        )
    )
    ros_harness.wait_until(lambda: grids and max(grids[-1].data) > 50)
    assert grids[-1].header.frame_id == "odom"
