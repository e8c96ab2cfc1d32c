"""The running nodes against malformed images, blocked subscribers and network failures."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy", reason="needs ROS 2: there are rclpy wheels for x86-64 only")

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image, PointCloud2

from support.ros_harness import CameraPublisher, get_status_values
from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.filesystem import compute_sha256
from uncertainty_perception.model_format.directory import (
    GRAPH_FILENAME,
    find_model,
    read_manifest,
    write_manifest,
)
from uncertainty_perception.ros.common.dds import SHARED_MEMORY_PROFILE_PATH
from uncertainty_perception.ros.common.diagnostics import ERROR

MALFORMED_IMAGES = {
    "is 0×0": {"encoding": "rgb8"},
    "needs a step": {"encoding": "rgb8", "width": 4, "height": 4, "data": bytes(48)},
    "needs 48 bytes": {"encoding": "rgb8", "width": 4, "height": 4, "step": 12},
    "is not known": {"encoding": "cmyk"},
    "looks like depth": {"encoding": "32FC1"},
}


def test_malformed_image_is_logged_once_and_produces_no_output(ros_harness, sample_image):
    process = ros_harness.start_node("perception_node")
    statuses = ros_harness.collect_diagnostics("perception_node")
    depths = ros_harness.collect_messages("depth/image", Image)
    scores = ros_harness.collect_messages("scores", DiagnosticArray)
    camera = CameraPublisher(ros_harness, None)
    for expected_message, fields in MALFORMED_IMAGES.items():
        camera.image = Image(**fields)
        scores.clear()
        ros_harness.wait_until(
            lambda text=expected_message: (
                sum(text in message.status[0].message for message in scores) > 2
            )
        )
        assert ros_harness.read_log("perception_node").count(expected_message) == 1
    assert not depths
    camera.image = sample_image
    ros_harness.wait_until(lambda: depths and statuses and statuses[-1].level != ERROR)

    statuses.clear()
    camera.image = Image(encoding="once")
    camera.publish()
    camera.image = None
    ros_harness.wait_until(lambda: "once" in scores[-1].status[0].message)
    camera.image = sample_image
    ros_harness.wait_until(lambda: any("'once'" in status.message for status in statuses))
    assert process.poll() is None and int(get_status_values(statuses[-1])["bad_frames"]) > 15


def test_image_size_can_change_between_frames(ros_harness, estimator, sample_image):
    ros_harness.start_node("perception_node")
    ros_harness.start_node("navigation_node", camera_height=1.0)
    clouds = ros_harness.collect_messages("points", PointCloud2, qos_profile_sensor_data)
    masks = ros_harness.collect_messages("navigation/mask", Image)
    views = ros_harness.collect_messages("view/dashboard", Image)
    camera = CameraPublisher(ros_harness, None)
    for size in ((160, 120), (3840, 2160), (480, 640), (3, 2000), (2, 2)):
        ros_harness.publish_camera_info(CameraModel.from_focal_lengths(*size, *[max(size)] * 2))
        camera.image = cv2.resize(sample_image, size)
        map_size = estimator(camera.image).size
        views.clear()
        ros_harness.wait_until(
            lambda size=map_size: (
                views
                and all(it and (it[-1].width, it[-1].height) == size for it in (clouds, masks))
            )
        )
        assert len(clouds[-1].data) == clouds[-1].point_step * map_size[0] * map_size[1]


def test_best_effort_4k_camera_works_with_suggested_dds_profile(ros_harness, monkeypatch):
    ros_harness.start_node("perception_node")
    statuses = ros_harness.collect_diagnostics("perception_node")
    depths = ros_harness.collect_messages("depth/image", Image)
    idle_camera = CameraPublisher(ros_harness, None, qos_profile_sensor_data)
    ros_harness.wait_until(
        lambda: statuses and str(SHARED_MEMORY_PROFILE_PATH) in statuses[-1].message
    )
    ros_harness.node.destroy_publisher(idle_camera.publisher)
    monkeypatch.setenv("FASTRTPS_DEFAULT_PROFILES_FILE", str(SHARED_MEMORY_PROFILE_PATH))
    ros_harness.start_script("stub_nodes.py", "camera", 3840, 2160)
    assert ros_harness.wait_until(lambda: depths[5:])[0].width == 184


def test_blocked_subscriber_does_not_stall_node(ros_harness, sample_image):
    ros_harness.start_node("perception_node")
    scores = ros_harness.collect_messages("scores", DiagnosticArray)
    subscriber = ros_harness.start_script("stub_nodes.py", "subscriber")
    camera = CameraPublisher(ros_harness, sample_image)
    ros_harness.wait_until(
        lambda: (
            scores and ros_harness.node.count_subscribers(f"{ros_harness.namespace}/view/dashboard")
        )
    )
    ros_harness.spin_for(1)
    subscriber.send_signal(signal.SIGSTOP)
    scores.clear()
    camera.stamps.clear()
    ros_harness.wait_until(lambda: len(camera.stamps) >= 50)
    assert len(scores) > 30


def test_non_finite_network_output_is_reported_as_fault(ros_harness, sample_image, tmp_path):
    onnx = pytest.importorskip("onnx")
    model_directory = Path(shutil.copytree(find_model("indoor"), tmp_path / "model"))
    model = onnx.load(model_directory / GRAPH_FILENAME)
    (depth_node,) = (node for node in model.graph.node if "depth" in node.output)
    depth_node.output[0] = "finite_depth"
    steps = {  # depth is divided by zero on a black image
        "as_float": ("Cast", ["picture"], {"to": onnx.TensorProto.FLOAT}),
        "brightest": ("ReduceMax", ["as_float"], {"keepdims": 0}),
        "sign": ("Sign", ["brightest"], {}),
        "depth": ("Div", ["finite_depth", "sign"], {}),
    }
    for output, (op_type, inputs, attributes) in steps.items():
        model.graph.node.append(onnx.helper.make_node(op_type, inputs, [output], **attributes))
    onnx.save(model, model_directory / GRAPH_FILENAME)
    checksum = compute_sha256((model_directory / GRAPH_FILENAME).read_bytes())
    write_manifest(model_directory, read_manifest(model_directory).replace(graph_sha256=checksum))

    ros_harness.start_node("perception_node", model=str(model_directory))
    scores = ros_harness.collect_messages("scores", DiagnosticArray)
    depths = ros_harness.collect_messages("depth/image", Image)
    camera = CameraPublisher(ros_harness, np.zeros_like(sample_image))
    camera.frozen = True
    assert (
        "'depth' is not finite" in ros_harness.wait_until(lambda: scores[3:])[0].status[0].message
    )
    assert not depths
    camera.image = sample_image
    ros_harness.wait_until(lambda: depths)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("/**:\n\tros__parameters:", "params.yaml"),
        ("/**:\n  ros__parameters:\n    crawl: 0", "crawl: "),
    ],
)
def test_invalid_parameter_file_exits_with_one_line_error(
    ros_harness, tmp_path, text, expected_message
):
    (tmp_path / "params.yaml").write_text(text)
    process = ros_harness.start_node("navigation_node", "--params-file", tmp_path / "params.yaml")
    assert process.wait(30) == 1
    log = ros_harness.read_log("navigation_node")
    assert expected_message in log.splitlines()[-1] and "Traceback" not in log


def test_monitor_on_second_host_detects_link_failure(tmp_path):
    """Each host has its own network namespace and /dev/shm, linked only to the other."""
    unshare_command = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--kill-child"]
    link_command = ["ip", "link", "add", "type", "veth"]
    if not all(map(shutil.which, ("unshare", "ip"))) or subprocess.call(
        [*unshare_command, *link_command]
    ):
        pytest.skip("needs network namespaces, unshare and ip")
    localhost_variables = ("ROS_AUTOMATIC_DISCOVERY_RANGE", "ROS_LOCALHOST_ONLY")
    environment = {
        name: value for name, value in os.environ.items() if name not in localhost_variables
    }
    log, deadline = tmp_path / "hosts.log", time.monotonic() + 60

    def wait_for_log(expected_message):
        while expected_message not in log.read_text():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)

    script = ["bash", Path(__file__).with_name("two_hosts.sh"), sys.executable]
    with log.open("w") as log_file:
        hosts = subprocess.Popen(
            [*unshare_command, "--mount-proc", *script],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env=environment,
        )
    try:
        wait_for_log("[monitor_node]: sure")
        hosts.stdin.close()
        wait_for_log("the camera or perception_node has stopped")
    finally:
        hosts.kill()
        hosts.wait()
