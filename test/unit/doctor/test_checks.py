"""Each fault of a robot's ROS graph gives one finding, with its fix."""

import sys

import numpy as np
import pytest
from click.testing import CliRunner

from support.synthetic_bag import OPTICAL_QUATERNION, build_camera_info, build_image
from uncertainty_perception.cli.doctor import doctor
from uncertainty_perception.core.extrinsics import GroundConfig
from uncertainty_perception.core.transform_buffer import StampedTransform
from uncertainty_perception.doctor.camera import check_cameras
from uncertainty_perception.doctor.findings import ERROR, WARNING
from uncertainty_perception.doctor.nav2 import check_nav2
from uncertainty_perception.doctor.nodes import check_nodes
from uncertainty_perception.doctor.snapshot import (
    CameraTopics,
    Endpoint,
    GraphSnapshot,
    NodeStatus,
    Reception,
)

PERCEPTION, MONITOR, NAVIGATION = (
    f"/u/{it}_node" for it in ("perception", "monitor", "navigation")
)
IDENTITY = (0, 0, 0, 1)


def connect(graph, writer, topic, reader, type_name="Twist"):
    for endpoints, node in ((graph.publishers, writer), (graph.subscriptions, reader)):
        if node:
            endpoints.append(Endpoint(node, topic, type_name))
            graph.nodes = sorted({*graph.nodes, node})


def disconnect(graph, node, topic):
    for endpoints in (graph.publishers, graph.subscriptions):
        endpoints[:] = [entry for entry in endpoints if entry[:2] != (node, topic)]


def set_camera(graph, fx=60.0, age=0.03, quaternion=OPTICAL_QUATERNION):
    image = build_image(10.1, "rgb8", np.zeros((48, 64, 3), np.uint8))
    graph.receptions["/camera/image"] = Reception(image, [10.0, 10.1], [age, age])
    graph.receptions["/camera/camera_info"] = Reception(build_camera_info(64, 48, fx), [], [])
    graph.transforms.set_transform("camera", StampedTransform("base_link", (0, 0, 0.5), quaternion))


def add_twist_mux(graph, type_name="Twist", lock="/u/not_sure"):
    disconnect(graph, "/collision_monitor", "/cmd_vel")
    connect(graph, "/collision_monitor", "/cmd_vel_nav_checked", None)
    connect(graph, None, "/cmd_vel_nav_checked", "/twist_mux", type_name)
    connect(graph, "/twist_mux", "/cmd_vel", None)
    connect(graph, None, lock, "/twist_mux", "Bool")


@pytest.fixture
def graph():
    graph = GraphSnapshot(
        cameras=[CameraTopics("/camera/image", "/camera/camera_info", PERCEPTION)]
    )
    set_camera(graph)
    graph.transforms.set_transform("base_link", StampedTransform("odom", (0, 0, 0), IDENTITY, 10.0))
    connect(graph, "/driver", "/camera/image", PERCEPTION, "Image")
    connect(graph, MONITOR, "/u/not_sure", NAVIGATION, "Bool")
    connect(graph, NAVIGATION, "/speed_limit", "/controller_server", "SpeedLimit")
    for topic in ("/u/obstacles", "/u/free_space"):
        connect(graph, NAVIGATION, topic, "/local_costmap/local_costmap", "PointCloud2")
    connect(graph, "/controller_server", "/cmd_vel_nav", "/velocity_smoother")
    connect(graph, "/velocity_smoother", "/cmd_vel_smoothed", "/collision_monitor")
    connect(graph, "/collision_monitor", "/cmd_vel", "/base")
    connect(graph, None, "/cmd_vel", "/rosbag2_recorder")
    return graph


def list_problems(graph):
    findings = [*check_cameras(graph, GroundConfig()), *check_nodes(graph), *check_nav2(graph)]
    return [finding for finding in findings if finding.severity in (WARNING, ERROR)]


def test_working_robot_has_no_problem_with_or_without_twist_mux(graph):
    assert not list_problems(graph)
    add_twist_mux(graph)
    assert not list_problems(graph)
    assert next(check_nav2(graph)).message.endswith("/twist_mux → /cmd_vel → /base")


FAULTS = {
    "is advertised, and no image arrives": lambda it: it.receptions.pop("/camera/image"),
    "pass one of these as image:= /camera/image": lambda it: it.cameras.append(
        CameraTopics("/x", "/y")
    ),
    "no CameraInfo arrives": lambda it: it.receptions.pop("/camera/camera_info"),
    "fx 3.6 implies": lambda it: set_camera(it, fx=3.6),
    "stamped -37.000 s before now": lambda it: set_camera(it, age=-37),
    "'camera' looking 90° up": lambda it: set_camera(it, quaternion=IDENTITY),
    "from 'map' to 'base_link'": lambda it: it.parameters.update(
        {NAVIGATION: {"odom_frame": "map"}}
    ),
    "use_sim_time is true in /u/mon": lambda it: it.parameters.update(
        {MONITOR: {"use_sim_time": True}}
    ),
    "/clock stands still": lambda it: it.clock_times.extend([5.0, 5.0]),
    "modle (nearest: model)": lambda it: it.statuses.update(
        {PERCEPTION: NodeStatus(0, "running", "modle (nearest: model)")}
    ),
    "start the base's driver": lambda it: disconnect(it, "/base", "/cmd_vel"),
    "set collision_monitor's cmd_vel_out_topic": lambda it: connect(
        it, "/collision_monitor", "/cmd_vel_nav_checked", None
    ),
    "/twist_mux expects TwistStamped": lambda it: add_twist_mux(it, "TwistStamped"),
    "has no lock on /u/not_sure": lambda it: add_twist_mux(it, lock="/pause"),
    "/docking_server publishes on /cmd_vel, past": lambda it: (
        add_twist_mux(it),
        connect(it, "/docking_server", "/cmd_vel", None),
    ),
    "publish on speed_limit_in": lambda it: connect(
        it, "/route_server", "/speed_limit", None, "SpeedLimit"
    ),
    "no navigation_node publishes": lambda it: disconnect(it, NAVIGATION, "/speed_limit"),
    "no costmap subscribes": lambda it: disconnect(
        it, "/local_costmap/local_costmap", "/u/obstacles"
    ),
}


@pytest.mark.parametrize("expected_text", FAULTS)
def test_fault_is_named_with_a_fix(graph, expected_text):
    FAULTS[expected_text](graph)
    ((_, message, hint),) = list_problems(graph)
    assert hint and expected_text in message + hint


@pytest.mark.parametrize(
    ("module", "arguments", "exit_code", "expected_text"),
    [
        ("rclpy", [], 0, "rclpy is not installed"),
        ("rclpy", ["--model", "outdoor"], 1, "'outdoor'"),
        ("onnxruntime", [], 1, "Fix: pip install onnxruntime"),
    ],
)
def test_command_runs_without_a_module(monkeypatch, module, arguments, exit_code, expected_text):
    monkeypatch.setitem(sys.modules, module, None)
    result = CliRunner().invoke(doctor, arguments, catch_exceptions=False)
    assert result.exit_code == exit_code and expected_text in result.output
