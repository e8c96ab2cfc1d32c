"""Streaming metrics against scikit-learn and SciPy, which take all pixels at once."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from uncertainty_perception.evaluation.depth_metrics import DepthMetrics
from uncertainty_perception.evaluation.segmentation_metrics import SegmentationMetrics
from uncertainty_perception.evaluation.uncertainty_metrics import (
    RETAINED_FRACTIONS,
    ReliabilityHistogram,
    SparsificationCurves,
)
from uncertainty_perception.inference.prediction import Depth, Segmentation
from uncertainty_perception.model_format.calibration import (
    COVERAGE_LEVELS,
    Calibration,
    DepthCalibration,
)

CLASSES = list("abcd")


def compute_calibration_errors(is_correct, confidence):
    accuracy, mean = calibration_curve(is_correct, confidence, n_bins=15, strategy="uniform")
    counts = np.histogram(confidence, 15, (0, 1))[0]
    gaps = np.abs(accuracy - mean)
    return np.average(gaps, weights=counts[counts > 0]), gaps.max()


def test_segmentation_metrics_match_scikit_learn():
    rng, temperature = np.random.default_rng(0), 1.7
    target = rng.choice([0, 1, 2, 3, 255], (5, 30, 40), p=[0.5, 0.2, 0.15, 0.05, 0.1])
    logits = rng.normal(0, 2, (5, 1, 30, 40, 4)) + rng.normal(0, 1, (5, 3, 30, 40, 4))
    logits = (logits + 3 * (target[:, None, ..., None] == np.arange(4))).astype(np.float32)
    metrics = SegmentationMetrics(CLASSES, Calibration(temperature=temperature))
    for image_logits, image_target in zip(logits / temperature, target, strict=True):
        mean = special.softmax(image_logits, -1).mean(0)
        top = mean.max(-1)
        predicted = Segmentation(mean.argmax(-1).astype(np.uint8), top, top, top, image_logits)
        metrics.update(predicted, image_target.astype(np.uint8))

    results, target_labels = metrics.compute(), target[target != 255]
    for prefix, scale in (("uncalibrated_", 1), ("", temperature)):
        probabilities = special.softmax(logits.astype(float) / scale, -1).mean(1)[target != 255]
        labels = probabilities.argmax(1)
        ece, mce = compute_calibration_errors(labels == target_labels, probabilities.max(1))
        brier = sum(
            reference.brier_score_loss(target_labels == k, probabilities[:, k]) for k in range(4)
        )
        expected = {"ece": ece, "mce": mce, "brier": brier}
        expected["nll"] = reference.log_loss(target_labels, probabilities)
        assert {name: results[prefix + name] for name in expected} == pytest.approx(expected, 1e-4)
    ious = reference.jaccard_score(target_labels, labels, average=None)
    assert [row["iou"] for row in metrics.compute_curves()["classes"]] == pytest.approx(ious)
    assert results["miou"] == pytest.approx(ious.mean())
    assert results["pixel_accuracy"] == pytest.approx(
        reference.accuracy_score(target_labels, labels)
    )


def test_miou_excludes_absent_classes():
    labels, ones = np.array([[0, 1, 1, 1, 2]], np.uint8), np.ones((1, 5), np.float32)
    metrics = SegmentationMetrics(CLASSES, Calibration())
    metrics.update(Segmentation(labels, ones, ones, ones), np.array([[0, 0, 1, 1, 255]], np.uint8))
    assert metrics.compute()["miou"] == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert metrics.compute_curves()["classes"][2]["iou"] is None


@pytest.mark.parametrize(
    ("likelihood", "noise"), [("laplace", stats.laplace(0, 0.5**0.5)), ("gaussian", stats.norm())]
)
def test_depth_metrics_are_means_over_images(likelihood, noise):
    rng, metrics, expected = np.random.default_rng(0), DepthMetrics(likelihood), []
    calibration = DepthCalibration.create_uncalibrated(likelihood).replace(variance_scale=4)
    for valid_fraction in (0.9, 0.3, 0.6):
        mean, std = rng.uniform([[[1]], [[0.05]]], [[[6]], [[0.3]]], (2, 200, 200))
        errors = std * noise.rvs(mean.shape, rng)
        target, valid_mask = mean * np.exp(errors), rng.random(mean.shape) < valid_fraction
        metrics.update(Depth(mean, std**2 / 4, 0 * mean, calibration), target, valid_mask)
        mean, target, errors, std = (values[valid_mask] for values in (mean, target, errors, std))
        ratio, z_scores = np.maximum(mean / target, target / mean), np.abs(errors / std)
        expected.append(
            {
                "rel": reference.mean_absolute_percentage_error(target, mean),
                "rmse": reference.mean_squared_error(target, mean) ** 0.5,
                "log10": reference.mean_absolute_error(np.log10(target), np.log10(mean)),
                **{f"delta{power}": np.mean(ratio < 1.25**power) for power in (1, 2, 3)},
                "depth_nll": np.mean(np.log(std) - noise.logpdf(z_scores)),
                "coverage90": np.mean(z_scores <= noise.ppf(0.95)),
                "uncalibrated_coverage90": np.mean(2 * z_scores <= noise.ppf(0.95)),
            }
        )
    results = metrics.compute()
    for name in expected[0]:
        assert results[name] == pytest.approx(np.mean([row[name] for row in expected]), 1e-4)
    assert metrics.compute_curves()["coverage"]["calibrated"] == pytest.approx(
        COVERAGE_LEVELS, abs=0.01
    )
    assert results["depth_ece"] < 0.01 < 0.1 < results["uncalibrated_depth_ece"]


def test_sparsification_histogram_matches_sorting():
    rng, curves = np.random.default_rng(0), SparsificationCurves()
    uncertainty = rng.uniform(0.01, 1, 60000)
    error = uncertainty * rng.exponential(1, uncertainty.shape)
    for batch in np.split(np.arange(len(uncertainty)), 3):
        curves.update(error[batch], total=uncertainty[batch])

    def compute_curve(key):
        ranked = error[key.argsort()]
        return np.array(
            [ranked[: round(fraction * len(key))].mean() for fraction in RETAINED_FRACTIONS]
        )

    assert curves.compute_curves()["total"] == pytest.approx(compute_curve(uncertainty), rel=0.01)
    ause = np.mean(compute_curve(uncertainty) - compute_curve(error)) / error.mean()
    assert curves.compute_ause("total") == pytest.approx(ause, rel=0.01)


def test_ece_stays_exact_beyond_float32_counts():
    reliability = ReliabilityHistogram()
    for _ in range(20):
        reliability.update(np.full(10**6, 0.75, np.float32), np.arange(10**6) % 10 < 7)
    assert reliability.ece == pytest.approx(0.05)


def test_interval_ratio_and_off_floor_metrics_match_direct_computation():
    rng, metrics = np.random.default_rng(0), DepthMetrics("gaussian")
    calibration = DepthCalibration.create_uncalibrated("gaussian")
    ratios, expected = [], []
    for off_floor_fraction, anchors in ((0.2, ("ground_plane",)), (0.7, ()), (0, ())):
        mean, std = np.full((100, 100), 2.0), rng.uniform(0.05, 0.3, (100, 100))
        depth = Depth(mean, std**2, 0 * mean, calibration, anchors=anchors)
        off_floor = rng.random(mean.shape) < off_floor_fraction
        target = mean * np.exp(rng.normal(0, np.where(off_floor, 0.3, 0.01)))
        metrics.update(depth, target, target > 0, off_floor)
        ratios.append(depth.upper / depth.lower)
        if off_floor.any():
            is_within = np.maximum(mean / target, target / mean) < 1.25
            is_covered = (depth.lower <= target) & (target <= depth.upper)
            expected.append((is_within[off_floor].mean(), is_covered[off_floor].mean()))
    results = metrics.compute()
    assert results["interval_ratio"] == pytest.approx(np.median(ratios), rel=0.001)
    actual = results["off_floor_delta1"], results["off_floor_coverage90"]
    assert actual == pytest.approx(np.mean(expected, 0))
    assert metrics.compute_anchor_fractions() == {"ground_plane": 1 / 3, "measured_depth": 0}
