"""Each calibration method recovers a known distortion."""

import cv2
import numpy as np
import pytest
from scipy import special
from sklearn.isotonic import IsotonicRegression

from support.synthetic_dataset import write_garage_dataset
from uncertainty_perception.calibration import depth, segmentation
from uncertainty_perception.calibration.task_calibration import fit_calibration
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.evaluation.evaluator import evaluate_examples, remove_context
from uncertainty_perception.evaluation.uncertainty_metrics import ReliabilityHistogram
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.calibration import Calibration
from uncertainty_perception.model_format.manifest import Manifest


def sample_distorted_logits(scales, biases):
    """Return labels sampled from the resized mean softmax of scaled and shifted logits."""
    rng, samples = np.random.default_rng(0), []
    for _ in range(20):
        logits = rng.normal(0, 4, (15, 20, 3)) + rng.normal(0, 1, (2, 15, 20, 3))
        probabilities = cv2.resize(special.softmax(logits * scales + biases, -1).mean(0), (80, 60))
        target = (rng.random((60, 80, 1)) > probabilities.cumsum(-1)[..., :2]).sum(-1)
        target[:5] = 255
        samples.append(
            segmentation.sample_labeled_pixels(logits.astype(np.float32), target, 10**5, rng)
        )
    return samples


def test_temperature_scaling_recovers_the_temperature():
    assert segmentation.fit_temperature(sample_distorted_logits(1 / 2.5, 0)) == pytest.approx(
        2.5, rel=0.04
    )


def test_vector_scaling_recovers_scales_and_biases():
    scales, biases = segmentation.fit_vector_scaling(
        sample_distorted_logits([0.3, 0.5, 0.7], [0.5, 0, -0.5]), temperature=2
    )
    assert scales / 2 == pytest.approx([0.3, 0.5, 0.7], abs=0.04)
    assert biases == pytest.approx([0.5, 0, -0.5], abs=0.06)


@pytest.mark.parametrize("method", segmentation.BIN_COUNTS)
def test_binning_recovers_the_true_accuracy(method):
    rng, histogram = np.random.default_rng(0), ReliabilityHistogram(segmentation.BIN_COUNTS[method])
    confidence = rng.uniform(0.2, 1, 400_000).astype(np.float32)
    is_correct = rng.random(len(confidence)) < confidence**2
    histogram.update(confidence, is_correct)
    calibration = Calibration(
        bin_accuracies=segmentation.fit_bin_accuracies(histogram, method == "isotonic")
    )
    calibrated = calibration.calibrate_confidence(confidence)
    assert np.abs(calibrated - confidence**2).mean() < 0.025
    assert calibration.calibrate_confidence(np.array([0.05, 1.0])) == pytest.approx(
        [0, 0.96], abs=0.04
    )
    if method == "isotonic":
        reference = IsotonicRegression().fit_transform(np.floor(200 * confidence), is_correct)
        assert np.abs(calibrated - reference).max() < 2e-3


def test_scaling_recovers_the_variance_and_conformal_covers_heavy_tails():
    rng = np.random.default_rng(0)
    aleatoric, epistemic = rng.uniform(0, [[0.02], [0.002]], (2, 200_000))
    std = np.sqrt(3 * aleatoric + 0.01 + epistemic)

    def fit(noise, method):
        errors = np.array([np.abs(std * noise), aleatoric, epistemic])
        calibration = depth.fit_depth_calibration(errors, "gaussian", method)
        calibrated_std = np.sqrt(calibration.calibrate_aleatoric_variance(aleatoric) + epistemic)
        return calibration, np.mean(errors[0] <= calibration.get_half_width(0.9) * calibrated_std)

    calibration, coverage = fit(rng.normal(size=len(std)), "scaling")
    assert (calibration.variance_scale, calibration.variance_floor) == pytest.approx(
        (3, 0.01), 0.05
    )
    assert coverage == pytest.approx(0.9, abs=0.005)
    heavy_tailed = rng.standard_t(3, len(std))
    assert fit(heavy_tailed, "scaling")[1] > 0.92
    assert fit(heavy_tailed, "conformal")[1] == pytest.approx(0.9, abs=0.002)


def test_ground_std_scale_gives_nominal_coverage_off_the_floor(estimator, tmp_path):
    examples = list(DatasetSplit(write_garage_dataset(tmp_path, image_count=1), "val"))
    manifest, backend = estimator.manifest, estimator.backend
    anchored, unanchored = (
        fit_calibration(manifest, backend, subset, "temperature", "conformal")
        for subset in (examples, list(map(remove_context, examples)))
    )
    original_scale = manifest.calibration.depth.ground_std_scale
    assert anchored.depth.ground_std_scale != original_scale
    assert anchored.depth.replace(ground_std_scale=original_scale) == unanchored.depth
    fitted = Manifest.create_uncalibrated(manifest.spec).replace(calibration=anchored)
    metrics = evaluate_examples(Predictor(fitted, backend, samples=10), examples)
    assert metrics["off_floor_coverage90"] == pytest.approx(0.9, abs=0.01)
