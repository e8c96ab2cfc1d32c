import time

import pytest

rclpy = pytest.importorskip("rclpy", reason="needs ROS 2: there are rclpy wheels for x86-64 only")
from rclpy.qos import QoSProfile, ReliabilityPolicy
from std_msgs.msg import Bool

from uncertainty_perception.ros.common.executor import EventPollingExecutor


def test_incompatible_qos_is_still_logged(capfd):
    rclpy.init(context=(context := rclpy.Context()))
    node = rclpy.create_node("incompatible", context=context)
    executor, log = EventPollingExecutor(context=context), ""
    executor.add_node(node)
    best_effort = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
    node.create_publisher(Bool, "incompatible_flag", best_effort)
    node.create_subscription(Bool, "incompatible_flag", print, 1)
    deadline = time.monotonic() + 10
    while "incompatible QoS" not in log and time.monotonic() < deadline:
        executor.spin_once(timeout_sec=0.01)
        log += "".join(capfd.readouterr())
    node.destroy_node()
    rclpy.shutdown(context=context)
    assert "incompatible QoS" in log
