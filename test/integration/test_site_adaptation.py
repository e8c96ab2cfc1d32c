"""Adapting a model's depth to a camera, without labels."""

import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from support.synthetic_dataset import update_dataset_config, write_garage_dataset
from uncertainty_perception import Estimator
from uncertainty_perception.calibration.recalibration import recalibrate_model
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.data.dataset import Example, open_split
from uncertainty_perception.data.simulated_sensors import add_measurements
from uncertainty_perception.io.config import CameraPoseOverrides
from uncertainty_perception.model_format.directory import find_model

pytest.importorskip("torch", reason="needs the extra [train]")

from uncertainty_perception.backends.pytorch import create_torch_backend
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.training.depth_completion import DepthCompleter
from uncertainty_perception.training.manifest_fitting import extend_baseline
from uncertainty_perception.training.pipeline import train_model

MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "version6"


def test_calibrate_corrects_a_constant_scale(dataset, tmp_path):
    rgb, means = open_split(dataset, "test")[0].rgb, []
    for name, depth_scale in (("right", 0.001), ("halved", 0.0005)):
        update_dataset_config(dataset, depth_scale=depth_scale)
        arguments = "temperature", "conformal", "cpu", CameraPoseOverrides()
        (before, after), _ = recalibrate_model(
            MODEL_DIRECTORY, dataset, tmp_path / name, *arguments
        )
        means.append(Estimator(tmp_path / name)(rgb, fx=60.0).depth.mean)
    assert means[1] == pytest.approx(means[0] / 2, rel=1e-3)
    assert after["delta1"] > before["delta1"] + 0.3 and 0.85 < after["coverage90"] < 0.95


def test_depth_head_learns_the_depth_of_each_row_and_keeps_the_labels(dataset, tmp_path):
    """The depth runs from 4 m at the top to 1 m at the bottom, and the images do not show that."""
    depth_mm = np.repeat(np.geomspace(4000, 1000, 120)[:, None], 160, 1).astype(np.uint16)
    for path in dataset.glob("*/depth/*.png"):
        cv2.imwrite(str(path), depth_mm)
    for directory in dataset.glob("*/labels"):
        shutil.rmtree(directory)
    manifest = train_model(
        [dataset],
        tmp_path / "model",
        MODEL_DIRECTORY,
        weights_only=True,
        training_config={"epochs": 250},
    )
    assert manifest.metrics["val"]["delta1"] > 0.9
    rgb = open_split(dataset, "test")[0].rgb
    adapted = Predictor(manifest, create_torch_backend(tmp_path / "model", 0, False), 10)(rgb)
    initial = Estimator(MODEL_DIRECTORY, device="torch")(rgb)
    assert np.array_equal(adapted.segmentation.labels, initial.segmentation.labels)


def test_scan_is_completed_to_dense_depth_and_dense_depth_is_kept(tmp_path):
    example = open_split(write_garage_dataset(tmp_path / "garage"), "val")[0]
    completer = DepthCompleter(find_model("indoor"))
    assert completer.complete_example(example) is example
    scan = add_measurements(example, "scan", 0, 0).context.measured_depth
    completed = completer.complete_example(replace(example, depth=scan)).depth
    ratios = completed[example.valid_depth_mask] / example.depth[example.valid_depth_mask]
    assert np.array_equal(completed[scan > 0], scan[scan > 0]) and completed.all()
    assert np.mean(np.abs(np.log(ratios)) < np.log(1.25)) > 0.7


@pytest.mark.parametrize(("fault", "site_count"), [("blurred", 1), ("dark", 0)])
def test_recording_of_faults_does_not_make_them_normal(estimator, sample_image, fault, site_count):
    rgb = CAMERA_FAULTS[fault](sample_image)
    examples = [Example(rgb, None, None, None, None)] * 4
    manifest = extend_baseline(estimator.manifest, estimator.backend, examples)
    assert len(manifest.baseline.sites) == site_count
    assert Predictor(manifest, estimator.backend, 10)(rgb).not_sure
