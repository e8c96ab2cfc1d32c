import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnxruntime
import pytest
from skimage.data import stereo_motorcycle

from uncertainty_perception import Estimator, PerceptionError
from uncertainty_perception.cli.result_writer import MAP_FIELDS
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.model_format.directory import (
    BUNDLED_MODELS_DIRECTORY,
    GRAPH_FILENAME,
    MANIFEST_FILENAME,
)

FX = 994.978


def get_maps(prediction):
    return {
        (task, field): getattr(getattr(prediction, task), field)
        for task, fields in MAP_FIELDS.items()
        for field in fields
    }


ONE_PIXEL = pytest.param(
    (1, 1),
    marks=pytest.mark.xfail(
        cv2.__version__.startswith("4.5."), reason="this OpenCV cannot resize one pixel"
    ),
)


@pytest.mark.parametrize(
    "size", [(640, 480), (1920, 1080), (480, 854), (160, 120), ONE_PIXEL, (2, 1), (900, 3)]
)
def test_all_maps_are_finite_and_equal_in_size(estimator, sample_image, size):
    prediction = estimator(cv2.resize(sample_image, size))
    depth, labels = prediction.depth, prediction.segmentation
    for values in get_maps(prediction).values():
        assert values.shape == prediction.size[::-1]
        assert np.isfinite(values).all() and (values >= 0).all()
    assert (depth.lower < depth.mean).all() and (depth.mean < depth.upper).all()
    assert labels.labels.dtype == np.uint8 and labels.labels.max() < len(estimator.classes)
    assert labels.confidence.max() <= 1 and depth.confidence.max() <= 1
    assert prediction.confidence == pytest.approx(labels.confidence.mean())


def test_seed_is_reproducible_and_masks_are_resampled_per_frame(sample_image):
    estimator, same_seed_estimator = (
        Estimator(seed=3, device="cpu"),
        Estimator(seed=3, device="cpu"),
    )
    first, second = estimator(sample_image), estimator(sample_image)
    for name, values in get_maps(same_seed_estimator(sample_image)).items():
        assert np.array_equal(values, get_maps(first)[name])  # not overwritten by the second call
    assert not np.array_equal(first.depth.mean, second.depth.mean)


def test_single_sample_has_zero_variance_and_detects_degradation(sample_image):
    estimator = Estimator(samples=1)
    prediction = estimator(sample_image)
    assert prediction.unadjusted.depth.epistemic_std.max() == 0
    assert prediction.unadjusted.segmentation.epistemic.max() < 1e-4
    assert not prediction.not_sure and estimator(sample_image // 20).epistemic_ratio > 3
    assert (prediction.depth.lower < prediction.depth.upper).all()


@pytest.mark.parametrize("samples", [5, 50])
def test_clean_image_is_not_flagged_at_other_sample_counts(sample_image, samples):
    estimator = Estimator(samples=samples)
    assert not any(estimator(sample_image).not_sure for _ in range(10))


@pytest.mark.parametrize("fault", [*CAMERA_FAULTS.values(), np.zeros_like, lambda rgb: rgb | 255])
def test_camera_fault_raises_shift_and_lowers_confidence(estimator, sample_image, fault):
    clean, faulty = estimator(sample_image), estimator(fault(sample_image))
    assert clean.shift < 1 < faulty.shift
    assert faulty.confidence < clean.confidence
    assert np.median(faulty.depth.upper / faulty.depth.lower) > np.median(
        clean.depth.upper / clean.depth.lower
    )


def test_depth_correlates_with_ground_truth_on_unseen_scene(estimator):
    rgb, _, disparity = stereo_motorcycle()
    depth = estimator(rgb, fx=FX).depth
    ground_truth = FX * 0.193001 / (cv2.resize(disparity, depth.mean.shape[::-1]) + 31.086)
    is_valid = ground_truth > 0
    assert np.corrcoef(np.log(depth.mean[is_valid]), np.log(ground_truth[is_valid]))[0, 1] > 0.75
    # One image's scale can be far off (see the model card). test_real_data.py checks accuracy.
    assert 0.5 < np.median(depth.mean[is_valid] / ground_truth[is_valid]) < 2


def test_out_of_range_focal_length_widens_interval(sample_image):
    def measure_interval_width(fx):
        depth = Estimator(device="cpu")(sample_image, fx).depth
        return np.median(np.log(depth.upper / depth.lower))

    assert measure_interval_width(400) == pytest.approx(measure_interval_width(750), rel=1e-3)
    assert min(
        measure_interval_width(250), measure_interval_width(1200)
    ) > 1.4 * measure_interval_width(519)


def test_depth_scales_with_focal_length_and_not_resolution(sample_image):
    def predict_median_depth(rgb, *focal_lengths):
        return np.median(Estimator(device="cpu")(rgb, *focal_lengths).depth.mean)

    reference_depth = predict_median_depth(sample_image, FX)
    assert predict_median_depth(sample_image, 2 * FX) == pytest.approx(2 * reference_depth)
    assert predict_median_depth(sample_image.repeat(2, 0).repeat(2, 1), 2 * FX) == pytest.approx(
        reference_depth
    )
    assert predict_median_depth(sample_image) == pytest.approx(
        predict_median_depth(sample_image, 518.858, 519.47)
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["a.png"], "NumPy array, not str"),
        ([np.zeros((4, 4), np.uint8)], "H×W×3"),
        ([np.zeros((4, 4, 3))], "float64"),
        ([np.zeros((0, 4, 3), np.uint8)], "H×W×3"),
        ([np.zeros((4, 4, 3), np.uint8), 0], "fx must be"),
        ([np.zeros((4, 4, 3), np.uint8), np.nan], "fx must be"),
    ],
)
def test_call_rejects_invalid_arguments(estimator, arguments, expected_message):
    with pytest.raises(PerceptionError, match=expected_message):
        estimator(*arguments)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"model": "outdoor"}, "one of: indoor"),
        ({"samples": 0}, "samples"),
        ({"seed": -1}, "seed"),
        ({"device": "tpu"}, "tpu"),
    ],
)
def test_constructor_rejects_invalid_arguments(options, expected_message):
    with pytest.raises(PerceptionError, match=expected_message):
        Estimator(**options)


@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_unavailable_device_raises_without_fallback(device):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs a CPU build of ONNX Runtime")
    assert Estimator(device="auto").device in ("cpu", "torch-cuda")
    with pytest.raises(PerceptionError, match=f"'{device}' is not available"):
        Estimator(device=device)


def test_corrupt_graph_or_newer_format_raises(tmp_path):
    model_directory = shutil.copytree(BUNDLED_MODELS_DIRECTORY / "indoor", tmp_path / "copy")
    assert len(Estimator(model_directory).classes) == 40
    (model_directory / GRAPH_FILENAME).write_bytes(
        (model_directory / GRAPH_FILENAME).read_bytes()[:-10]
    )
    with pytest.raises(PerceptionError, match=r"graph\.onnx is corrupt"):
        Estimator(model_directory, device="cpu")
    (model_directory / MANIFEST_FILENAME).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(PerceptionError, match="format_version 99"):
        Estimator(model_directory)


def test_bundled_models_fit_size_limit_and_have_model_cards():
    assert sum(path.stat().st_size for path in BUNDLED_MODELS_DIRECTORY.glob("*/*")) < 60e6
    cards = sorted(path.parent.name for path in BUNDLED_MODELS_DIRECTORY.glob("*/README.md"))
    assert cards == ["indoor", "indoor_large", "road", "road_large"]


def test_estimator_imports_neither_torch_nor_rclpy():
    code = (
        "import sys, uncertainty_perception as up; up.Estimator(device='cpu');"
        "print({'torch', 'rclpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
