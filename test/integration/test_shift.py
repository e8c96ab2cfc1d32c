"""Uncertainty under shift: the degradation head, its penalties, and the `baseline` command."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from skimage import data
from sklearn.metrics import roc_auc_score

from uncertainty_perception import Estimator
from uncertainty_perception.calibration import degradation_penalty
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS, add_sensor_noise
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.data.domain_randomization import randomize_domain
from uncertainty_perception.data.random_corruptions import apply_random_corruption
from uncertainty_perception.evaluation.evaluator import evaluate_examples
from uncertainty_perception.evaluation.ood_metrics import OodScores, compute_aurocs
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.inference.shift_adjustment import ShiftAdjuster
from uncertainty_perception.io.image_files import write_image
from uncertainty_perception.model_format.baseline import UNFITTED_BASELINE
from uncertainty_perception.model_format.directory import read_manifest

VERSION_2_MODEL = Path(__file__).parents[1] / "models" / "version2"


@pytest.mark.parametrize("seed", range(4))
def test_epistemic_maps_rise_only_in_occluded_region(sample_image, seed):
    """Both images get the same dropout masks, whose noise would otherwise exceed the bound."""
    rng = np.random.default_rng(0)
    patch = cv2.ellipse(np.zeros((480, 640), np.uint8), (130, 390), (110, 70), 30, 0, 360, 1, -1)
    mud = cv2.resize(rng.normal(1, 0.15, (30, 40)), (640, 480))[..., None] * (84, 58, 34)
    muddy_image = np.where(patch[..., None], mud, sample_image).astype(np.uint8)
    clean, muddy = (Estimator(device="cpu", seed=seed)(it) for it in (sample_image, muddy_image))
    is_occluded = cv2.resize(patch, clean.size) > 0
    unoccluded = np.s_[:, clean.size[0] * 3 // 5 :]
    for get_value in (
        lambda prediction: prediction.segmentation.epistemic,
        lambda prediction: (prediction.depth.epistemic_std / prediction.depth.mean) ** 2,
    ):
        assert get_value(muddy)[is_occluded].mean() > 3 * get_value(clean)[is_occluded].mean()
        assert get_value(muddy)[unoccluded].mean() < 1.3 * get_value(clean)[unoccluded].mean()


def test_uncertainty_increases_with_blur(estimator, sample_image):
    frames = [estimator(cv2.GaussianBlur(sample_image, (0, 0), blur)) for blur in (0.3, 2.5, 5, 12)]
    for get_value in (
        lambda prediction: prediction.epistemic_ratio,
        lambda prediction: -prediction.confidence,
        lambda prediction: np.median(prediction.depth.upper / prediction.depth.lower),
    ):
        assert np.all(np.diff([get_value(prediction) for prediction in frames]) > 0)
    assert [prediction.not_sure for prediction in frames[::3]] == [False, True]


def test_penalty_fit_recovers_known_weights():
    rng, count = np.random.default_rng(0), 200_000
    cell_degradation, frame_degradation = rng.uniform(0, 0.9, (2, count))
    clean, confidence = np.zeros((4, 10)), rng.uniform(0.3, 1, count)
    is_correct = rng.random(count) < np.minimum(
        confidence, (1 - cell_degradation) ** 0.8 * (1 - frame_degradation) ** 0.3
    )
    fitted = degradation_penalty._fit_penalty(
        clean,
        np.array([cell_degradation, frame_degradation, confidence, is_correct]),
        degradation_penalty._compute_label_loss,
    )
    assert (fitted.cell_weight, fitted.frame_weight) == pytest.approx((0.8, 0.3), abs=0.03)

    error = np.abs(rng.normal(0, 1 - 3 * np.log(1 - cell_degradation)))
    pixels = np.array([cell_degradation, frame_degradation, np.full(count, 1.88), error])
    fitted = degradation_penalty._fit_penalty(
        clean, pixels, degradation_penalty._compute_interval_loss
    )
    assert (fitted.cell_weight, fitted.frame_weight) == pytest.approx((3, 0), abs=0.1)


@pytest.mark.parametrize("size", [(320, 240), (33, 90), (9, 7)])
def test_corruption_and_domain_randomization_preserve_size_and_input(sample_image, size):
    source, rng = cv2.resize(sample_image, size), np.random.default_rng(0)
    source.setflags(write=False)
    images = [apply_random_corruption(source, rng) for _ in range(150)] + [
        randomize_domain(source, size, rng)
    ]
    assert {(image.shape, image.dtype) for image in images} == {(source.shape, source.dtype)}
    mean_differences = [np.abs(image - source.astype(int)).mean() for image in images]
    assert np.quantile(mean_differences, 0.1) < 5 and np.quantile(mean_differences, 0.9) > 50


def test_auroc_equals_scikit_learn_with_ties():
    scores = np.random.default_rng(0).integers(0, 6, (50, 4)) + (np.arange(50) >= 30)[:, None]
    actual = compute_aurocs(
        [OodScores(*row) for row in scores[:30]], [OodScores(*row) for row in scores[30:]]
    )
    expected = [roc_auc_score(np.arange(50) >= 30, column) for column in scores.T]
    assert list(actual.values()) == pytest.approx(expected)


def render_site_frame(index):
    """Return one frame of a slow pan over an out-of-distribution scene."""
    scene = cv2.resize(data.chelsea(), (800, 540))
    return add_sensor_noise(scene[:480, 4 * index :][:, :640].copy(), np.random.default_rng(index))


@pytest.fixture
def recording(tmp_path):
    (tmp_path / "site").mkdir()
    for index in range(0, 40, 2):
        write_image(tmp_path / "site" / f"{index}.png", render_site_frame(index))
    return tmp_path / "site"


@pytest.mark.parametrize(
    ("model", "faults"), [("indoor", CAMERA_FAULTS), (VERSION_2_MODEL, ["dark"])]
)
def test_baseline_accepts_site_without_changing_confidence(
    run_cli, recording, tmp_path, sample_image, model, faults
):
    write_image(recording / "cap.png", CAMERA_FAULTS["dark"](render_site_frame(0)))
    (recording / "broken.png").write_text("?")
    result = run_cli("baseline", recording, "--model", model, "--out", tmp_path / "adapted")
    assert result.returncode == 0, result.stderr
    assert "Excluded 1: too dark" in result.stdout and "broken.png" in result.stderr

    original, adapted = (
        Estimator(model, device="cpu"),
        Estimator(tmp_path / "adapted", device="cpu"),
    )
    before, after = original(render_site_frame(21)), adapted(render_site_frame(21))
    assert before.not_sure and after.shift < 0.95
    np.testing.assert_array_equal(after.segmentation.confidence, before.segmentation.confidence)
    np.testing.assert_array_equal(after.depth.upper, before.depth.upper)
    assert adapted(sample_image).shift <= original(sample_image).shift
    for name in faults:
        assert adapted(CAMERA_FAULTS[name](render_site_frame(21))).not_sure, name


def test_baseline_keeps_earlier_sites(run_cli, recording, tmp_path):
    write_image(tmp_path / "tissue.png", data.immunohistochemistry())
    run_cli("baseline", recording, "--out", tmp_path / "one_site", "--frames", 5, check=True)
    run_cli(
        "baseline",
        tmp_path / "tissue.png",
        "--model",
        tmp_path / "one_site",
        "--out",
        tmp_path / "two_sites",
    )
    assert len(read_manifest(tmp_path / "two_sites").baseline.sites) == 2
    estimator = Estimator(tmp_path / "two_sites")
    assert (
        not estimator(render_site_frame(21)).not_sure
        and not estimator(data.immunohistochemistry()).not_sure
    )


def test_baseline_rejects_mostly_faulty_recording(run_cli, recording, tmp_path):
    for path in sorted(recording.iterdir())[:12]:
        write_image(path, CAMERA_FAULTS["covered"](render_site_frame(0)))
    result = run_cli("baseline", recording, "--out", tmp_path / "adapted")
    assert result.returncode == 1 and "12 of 20 frames" in result.stderr
    assert "covered" in result.stderr and list(tmp_path.iterdir()) == [recording]
    shutil.rmtree(recording)
    assert "does not exist" in run_cli("baseline", recording, "--out", tmp_path / "adapted").stderr


def test_calibrate_removes_novelty_penalty_for_labeled_site(run_cli, dataset, tmp_path):
    result = run_cli("calibrate", dataset, "--model", "indoor", "--out", tmp_path / "model")
    assert result.returncode == 0, result.stderr
    calibrated, test_split = Estimator(tmp_path / "model"), DatasetSplit(dataset, "test")
    metrics = evaluate_examples(calibrated, test_split)
    assert metrics["not_sure"] == 1 and 0.8 < metrics["coverage90"] < 0.97


def test_epistemic_map_drops_isolated_degradation(estimator, sample_image):
    prediction = estimator(sample_image)
    calibration = estimator.manifest.calibration.replace(degradation_filter_size=5)
    degradation = np.zeros((2, 15, 20), np.float32)
    degradation[:, 3:5, 3:5] = degradation[:, :, 14:] = 0.8
    adjusted = ShiftAdjuster(estimator.manifest.replace(calibration=calibration))(
        prediction.unadjusted, prediction.feature_statistics, degradation
    )
    added = adjusted.segmentation.epistemic - prediction.unadjusted.segmentation.epistemic
    assert added[:, :100].max() == 0
    assert added[:, 120:] == pytest.approx(0.8 * np.log(40), rel=1e-4)


@pytest.mark.parametrize("fault", ["dark", "covered"])
def test_blank_image_is_flagged_whatever_the_baseline(estimator, sample_image, fault):
    manifest = estimator.manifest.replace(baseline=UNFITTED_BASELINE)
    predictor = Predictor(manifest, estimator.backend, 2)
    assert not predictor(sample_image).not_sure
    assert predictor(CAMERA_FAULTS[fault](sample_image)).not_sure


def test_sampled_term_counts_only_up_to_the_baselines_maximum(estimator, sample_image):
    prediction, manifest = estimator(sample_image), estimator.manifest

    def compute_ratio(sampled_epistemic, maximum):
        baseline = manifest.baseline.replace(max_sampled_epistemic=maximum)
        return ShiftAdjuster(manifest.replace(baseline=baseline))(
            prediction.unadjusted._replace(epistemic=sampled_epistemic),
            prediction.feature_statistics,
            prediction.degradation,
        ).epistemic_ratio

    assert compute_ratio(0.05, 0.1) < compute_ratio(0.1, 0.1) == compute_ratio(0.5, 0.1)
    assert compute_ratio(0.5, None) > compute_ratio(0.1, None) == compute_ratio(0.1, 0.1)
