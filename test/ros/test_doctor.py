import subprocess
import sys

import pytest

pytest.importorskip("rclpy", reason="needs ROS 2: there are rclpy wheels for x86-64 only")

from support.ros_harness import CameraPublisher
from uncertainty_perception.core.camera import CameraModel


def test_doctor_reads_the_running_nodes(ros_harness, sample_image):
    ros_harness.start_node("perception_node", camera_height=0.5, camera_pich=0.3)
    statuses = ros_harness.collect_diagnostics("perception_node")
    CameraPublisher(ros_harness, sample_image[::4, ::4].copy())
    ros_harness.publish_camera_info(CameraModel(640, 480, 500.0, 500.0, 640.0, 360.0))
    ros_harness.wait_until(lambda: statuses)
    command = [sys.executable, "-m", "uncertainty_perception", "doctor"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        ros_harness.wait_until(lambda: process.poll() is not None)
        output = process.stdout.read()
    assert process.returncode == 1
    for expected_text in (
        f"{ros_harness.namespace}/image: 160×120",
        f"{ros_harness.namespace}/camera_info: cx is 640",
        "is 0.50 m above the floor",
        "camera_pich (nearest: camera_pitch)",
        "monitor_node is not running",
    ):
        assert expected_text in output
