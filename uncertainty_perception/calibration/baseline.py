"""Fit the shift baseline: the feature distribution of clean frames, and the alarm thresholds."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.inference.shift_score import FeatureDistance
from uncertainty_perception.model_format.baseline import Baseline, FeatureDistribution

BASELINE_SAMPLE_COUNT = 5  # the minimum for which the thresholds must hold, and so the noisiest
MAX_COMPONENT_COUNT = 64
EPISTEMIC_QUANTILE = 0.98
UNLABELED_EPISTEMIC_QUANTILE = 0.95  # lower, since some uncurated images are really degraded
# The distance does not measure degradation, so it flags only what lies well outside.
DISTANCE_QUANTILE, DISTANCE_MARGIN = 0.99, 1.2
# No alarm for a corruption that changes less than these fractions of all labels and of wrong ones.
TOLERATED_DEGRADATION, TOLERATED_ERROR_FRACTION = 0.1, 0.5


def fit_baseline(
    predictor: Predictor,
    statistics: np.ndarray,
    images: Iterable[tuple[np.ndarray, bool]],
    unlabeled_images: Iterable[np.ndarray] = (),
    tolerated_degradation: float = TOLERATED_DEGRADATION,
    epistemic_margin: float = 1.0,
) -> Baseline:
    """Fit the distribution to `statistics`, and the thresholds to held-out (H, W, 3) uint8 images.

    Args:
        predictor: It must have no baseline yet, so that its epistemic ratio is the frame's mean.
        statistics: (N, C) feature statistics of clean training frames.
        images: Validation images, each with whether it is unaugmented. Those give the medians.
        unlabeled_images: Clean images of other scenes and cameras, which the thresholds accept.
        tolerated_degradation: The fraction of the labels that may change without an alarm.
        epistemic_margin: A factor on the epistemic threshold, for few `images`.
    """
    features = fit_feature_distribution(statistics)
    compute_distance = FeatureDistance(features)

    def compute_scores(image: np.ndarray) -> tuple[float, float, float, float]:
        predictor.reset()  # the images are not a sequence
        # Without intrinsics, depth's confidence would be that of an unknown lens.
        camera = predictor.get_default_camera(image.shape[1], image.shape[0])
        prediction = predictor.predict(image, camera and replace(camera, is_calibrated=True))
        distance = compute_distance(prediction.feature_statistics)
        sampled_epistemic = prediction.unadjusted.epistemic
        return prediction.epistemic_ratio, distance, sampled_epistemic, prediction.confidence

    rows = np.array([(*compute_scores(image), is_unaugmented) for image, is_unaugmented in images])
    unlabeled_rows = np.array([compute_scores(image) for image in unlabeled_images])
    is_unaugmented = rows[:, -1] > 0
    max_sampled_epistemic = None
    if len(unlabeled_rows):
        # The samples disagree more on any new camera, which would raise the threshold for all.
        max_sampled_epistemic = float(np.median(rows[is_unaugmented, 2]))
        for scores in (rows, unlabeled_rows):
            scores[:, 0] -= np.maximum(scores[:, 2] - max_sampled_epistemic, 0)
    medians = np.median(rows[is_unaugmented, :-1], 0).tolist()
    median_epistemic, median_distance, median_sampled_epistemic, median_confidence = medians
    epistemic_thresholds = [np.quantile(rows[:, 0], EPISTEMIC_QUANTILE)]
    distance_quantiles = [np.quantile(rows[:, 1], DISTANCE_QUANTILE)]
    if len(unlabeled_rows):
        epistemic, distances, *_ = unlabeled_rows.T
        epistemic_thresholds.append(np.quantile(epistemic, UNLABELED_EPISTEMIC_QUANTILE))
        distance_quantiles.append(np.quantile(distances, DISTANCE_QUANTILE))
    if predictor.classes:
        tolerated = min(tolerated_degradation, TOLERATED_ERROR_FRACTION * (1 - median_confidence))
        max_entropy = math.log(len(predictor.classes))
        epistemic_thresholds.append(median_sampled_epistemic + tolerated * max_entropy)
    epistemic_threshold = epistemic_margin * float(max(epistemic_thresholds))
    distance_threshold = DISTANCE_MARGIN * float(max(distance_quantiles))
    # A median frame gets the same score from both, so that neither masks a rise of the other.
    score = min(median_epistemic / epistemic_threshold, 0.5)
    return Baseline(
        features=features,
        distance_offset=max(median_distance - score * distance_threshold, 0) / (1 - score),
        distance_threshold=distance_threshold,
        median_epistemic=median_epistemic,
        max_sampled_epistemic=max_sampled_epistemic,
        epistemic_ratio_threshold=epistemic_threshold / median_epistemic,
        median_confidence=median_confidence,
    )


def fit_feature_distribution(statistics: np.ndarray) -> FeatureDistribution:
    """Fit probabilistic PCA to (N, C) `statistics`. A full covariance would need a far larger N."""
    mean, std = statistics.mean(0), statistics.std(0) + 1e-3
    _, singular_values, components = np.linalg.svd((statistics - mean) / std, full_matrices=False)
    variances = singular_values**2 / len(statistics)
    count = min(MAX_COMPONENT_COUNT, len(statistics) // 4, 2 * len(mean) // 3)
    residual_variance = max(variances[count:].sum() / (len(mean) - count), 1e-6)
    shrinkage = np.sqrt(1 - residual_variance / np.maximum(variances[:count], residual_variance))
    return FeatureDistribution(
        mean=mean.round(5).tolist(),
        std=(std * math.sqrt(residual_variance)).round(7).tolist(),
        components=(components[:count] * shrinkage[:, None]).round(6).tolist(),
    )
