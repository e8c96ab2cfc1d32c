"""Accuracy, calibration and shift detection of the bundled models on held-out real data."""

from itertools import groupby

import cv2
import numpy as np
import pytest

from uncertainty_perception import Estimator
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.data.dataset import DatasetSplit, Example
from uncertainty_perception.evaluation.evaluator import evaluate_examples
from uncertainty_perception.io.sources import open_source
from uncertainty_perception.monitoring.causes import Cause
from uncertainty_perception.monitoring.config import MonitorConfig
from uncertainty_perception.monitoring.monitor import Monitor
from uncertainty_perception.monitoring.scores import FrameScores


def test_accuracy_and_calibration_on_nyuv2(real_data_directory):
    metrics = evaluate_examples(Estimator(), DatasetSplit(real_data_directory / "nyuv2", "test"))
    assert metrics["miou"] >= 0.26
    assert metrics["delta1"] >= 0.74
    assert metrics["ece"] <= 0.03
    assert 0.86 <= metrics["coverage90"] <= 0.94
    assert metrics["not_sure"] <= 0.03


def test_accuracy_and_calibration_on_camvid(real_data_directory):
    test_split = DatasetSplit(real_data_directory / "camvid", "test").select_subset(
        "test", slice(0, None, 2)
    )
    metrics = evaluate_examples(Estimator("road"), test_split)
    assert metrics["miou"] >= 0.6 and metrics["ece"] <= 0.015 and metrics["not_sure"] <= 0.05


def test_depth_and_coverage_on_kitti(real_data_directory):
    test_split = DatasetSplit(real_data_directory / "kitti", "test")
    metrics = evaluate_examples(Estimator("road"), test_split)
    assert metrics["delta1"] >= 0.62 and 0.88 <= metrics["coverage90"] <= 0.95


@pytest.mark.parametrize("crop", [np.s_[58:406, 78:546], np.s_[56:408]], ids=["narrow", "wide"])
def test_depth_is_invariant_to_cropping(estimator, real_data_directory, crop):
    split, ratios = DatasetSplit(real_data_directory / "nyuv2", "val"), []
    for example in (split[index] for index in range(0, len(split), 3)):
        full_depth, cropped_depth = (
            cv2.resize(estimator(rgb, *example.focal_lengths).depth.mean, rgb.shape[1::-1])
            for rgb in (example.rgb, example.rgb[crop])
        )
        ratios.append(np.median(cropped_depth / full_depth[crop]))
    assert np.median(ratios) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    "crop", [np.s_[99:365, 134:490], np.s_[155:309, 208:416]], ids=["1.75", "3"]
)
def test_intervals_keep_coverage_at_long_focal_length(estimator, real_data_directory, crop):
    examples = (
        Example(
            example.rgb[crop],
            example.camera,
            example.depth[crop],
            example.valid_depth_mask[crop],
            None,
        )
        for example in DatasetSplit(real_data_directory / "nyuv2", "val")
    )
    assert evaluate_examples(estimator, examples)["coverage90"] >= 0.88


def test_real_bag_decodes_all_frames(real_data_directory):
    source = open_source(str(real_data_directory / "recordings" / "mono_bag"))
    images = [frame.read() for frame in source.frames()]
    assert len(images) == source.frame_count == 10
    assert {image.rgb.shape for image in images} == {(480, 752, 3)}


def test_clean_images_do_not_raise_not_sure(ros_harness, real_data_directory):
    from sensor_msgs.msg import Image
    from std_msgs.msg import Bool

    from support.ros_harness import CameraPublisher
    from uncertainty_perception.io.image_files import read_image

    paths = DatasetSplit(real_data_directory / "nyuv2", "test").image_paths[::11]
    ros_harness.start_node("perception_node")
    ros_harness.start_node("monitor_node", timeout=10)
    flags = ros_harness.collect_messages("not_sure", Bool)
    masks = ros_harness.collect_messages("segmentation/mask", Image)
    camera = CameraPublisher(ros_harness, read_image(paths[0]))
    ros_harness.wait_until(lambda: flags and not flags[-1].data and masks)
    flags.clear()
    camera.timer.cancel()
    for path in paths:
        camera.image = read_image(path)  # 640×480, with the dataset's white border
        camera.publish()
        ros_harness.wait_until(lambda: masks[-1].header.stamp == camera.stamps[-1])
    assert flags and not any(flag.data for flag in flags)


def test_out_of_distribution_datasets_are_flagged(estimator, real_data_directory):
    def measure_flagged_fraction(model, directory, step):
        frames = list(open_source(str(real_data_directory / directory)).frames())[::step]
        return np.mean([model(frame.read().rgb).not_sure for frame in frames])

    road = Estimator("road")
    assert measure_flagged_fraction(estimator, "camvid/test/images", 4) >= 0.98
    assert measure_flagged_fraction(road, "nyuv2/test/images", 12) >= 0.98
    assert measure_flagged_fraction(road, "fog", 1) >= 0.9


def test_sudden_blur_in_clean_video_raises_exactly_one_alert(estimator, real_data_directory):
    monitor, causes = Monitor(MonitorConfig()), []
    source = open_source(str(real_data_directory / "recordings/kitchen.mp4"))
    for index, frame in enumerate(source.frames()):
        rgb = frame.read().rgb
        rgb = CAMERA_FAULTS["blurred"](rgb) if 120 <= index < 180 else rgb
        monitor.observe(
            FrameScores.from_prediction(estimator(rgb), rgb, estimator.manifest.baseline),
            index / 30,
        )
        causes.append(monitor.cause)
    assert [cause for cause, _ in groupby(causes[60:])] == [None, Cause.BLURRED, None]
    assert causes[122] and not causes[240]


def test_held_out_corruptions_are_detected_and_calibrated(real_data_directory):
    pytest.importorskip("imagecorruptions", reason="needs imagecorruptions")
    from uncertainty_perception.evaluation.ood_metrics import OodScores
    from uncertainty_perception.evaluation.robustness import evaluate_robustness

    estimator, test_split = Estimator(), DatasetSplit(real_data_directory / "nyuv2", "test")
    clean_scores = [
        OodScores.from_prediction(estimator(test_split[index].rgb))
        for index in range(0, len(test_split), 12)
    ]
    metrics = evaluate_robustness(estimator, test_split, 6, [4], 0, clean_scores)["summary"][
        "harmful_held_out"
    ]
    assert metrics["not_sure"] >= 0.9 and metrics["auroc_shift"] >= 0.98
    assert metrics["epistemic_ratio"] >= 3 and metrics["auroc_epistemic_ratio"] >= 0.95
    assert metrics["ece"] <= 0.1 and metrics["coverage90"] >= 0.85
