"""Range fusion on a real robot's recording, whose camera is far lower than any in training."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from uncertainty_perception import Estimator
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.data.simulated_sensors import add_measurements
from uncertainty_perception.evaluation.evaluator import evaluate_examples

CAMERA_HEIGHT, CAMERA_PITCH = 0.495, 0.35


@pytest.fixture(scope="module")
def examples(real_data_directory):
    split = DatasetSplit(real_data_directory / "corridor", "val")
    return [split[index] for index in range(0, len(split), 5)]


def add_extrinsics(example):
    extrinsics = CameraExtrinsics.from_angles(CAMERA_HEIGHT, CAMERA_PITCH)
    return replace(example, context=example.context._replace(extrinsics=extrinsics))


def test_intervals_cover_the_unverified_scale_without_anchors(examples):
    metrics = evaluate_examples(Estimator(device="cpu"), examples)
    assert metrics["coverage90"] >= 0.75 and metrics["not_sure"] <= 0.1


def test_ground_plane_and_scan_give_metric_depth(examples):
    anchored = list(map(add_extrinsics, examples))
    metrics = evaluate_examples(Estimator(device="cpu"), anchored)
    assert metrics["delta1"] >= 0.87 and metrics["off_floor_delta1"] >= 0.72
    assert metrics["coverage90"] >= 0.87 and metrics["off_floor_coverage90"] >= 0.85
    assert metrics["interval_ratio"] <= 1.5
    scanned = [
        add_measurements(example, "scan", 0, index) for index, example in enumerate(anchored)
    ]
    metrics = evaluate_examples(Estimator(device="cpu"), scanned)
    assert metrics["off_floor_delta1"] >= 0.88


def test_extrinsics_given_to_navigation_node_anchor_perception_node(ros_harness, examples):
    from sensor_msgs.msg import CameraInfo, Image, LaserScan
    from std_msgs.msg import Header

    from support.ros_harness import CameraPublisher
    from uncertainty_perception.ros.common.conversions import build_camera_info_message

    example = examples[0]
    ros_harness.start_node(
        "navigation_node", camera_height=CAMERA_HEIGHT, camera_pitch=CAMERA_PITCH
    )
    ros_harness.start_node("perception_node")
    ros_harness.start_node("monitor_node")
    info = build_camera_info_message(example.camera_model, Header())
    CameraPublisher(ros_harness, info, topic="camera_info", message_type=CameraInfo)
    CameraPublisher(ros_harness, example.rgb)
    depths = ros_harness.collect_messages("depth/image", Image)
    scans = ros_harness.collect_messages("scan", LaserScan)
    ros_harness.wait_until(lambda: depths and scans and np.isfinite(scans[-1].ranges).any())

    depth = np.frombuffer(depths[-1].data, np.float32).reshape(depths[-1].height, -1)
    is_valid = example.valid_depth_mask
    ratios = cv2.resize(depth, is_valid.shape[::-1])[is_valid] / example.depth[is_valid]
    assert np.mean(np.abs(np.log(ratios)) < np.log(1.25)) >= 0.87
    assert np.nanmin(scans[-1].ranges) > 0.8  # the nearest obstacle, a red crate, is at 1 m
