"""Adds a site's reference distribution to a copy of a model, without labels."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from uncertainty_perception.core.constants import SHIFT_THRESHOLD
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import create_directory_atomically
from uncertainty_perception.export.copy_model import copy_model
from uncertainty_perception.inference.estimator import Estimator
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.inference.shift_score import FeatureDistance, ShiftScore
from uncertainty_perception.io.config import SourceConfig
from uncertainty_perception.io.sources import sample_frames
from uncertainty_perception.model_format.baseline import Baseline, Site
from uncertainty_perception.model_format.directory import (
    find_model,
    resolve_exported_model,
    write_manifest,
)
from uncertainty_perception.monitoring.scores import FrameScores

SAMPLE_COUNT = 5  # the smallest count for which the thresholds must hold, and the noisiest
MAX_CENTROID_COUNT, FRAMES_PER_CENTROID = 24, 8
THRESHOLD_QUANTILE, THRESHOLD_MARGIN = 0.98, 1.15
OUTLIER_FACTOR = 2.0  # on the larger of the epistemic ratio's threshold and its median


class SiteBaselineSummary(NamedTuple):
    """Frame counts. `excluded_counts` is keyed by the reason for exclusion."""

    frame_count: int
    not_sure_before: int
    not_sure_after: int
    excluded_counts: dict[str, int]


def add_site_baseline(
    model: str,
    source: str,
    config: SourceConfig,
    max_frame_count: int,
    output_directory: Path,
    device: str,
) -> SiteBaselineSummary:
    """Write a copy of `model` for which the frames of `source` are in-distribution.

    Raises:
        PerceptionError: At least half of the frames show a camera fault.
    """
    with create_directory_atomically(output_directory) as model_directory:
        copy_model(resolve_exported_model(find_model(model)), model_directory)
        estimator = Estimator(model_directory, SAMPLE_COUNT, device)
        frames = sample_frames(source, config.topic, max_frame_count, config)
        baseline, summary = add_site(estimator, (frame.rgb for frame in frames), source)
        write_manifest(model_directory, estimator.manifest.replace(baseline=baseline))
    return summary


def add_site(
    predictor: Predictor,
    images: Iterable[np.ndarray],
    origin: object,
    keeps_epistemic_threshold: bool = False,
) -> tuple[Baseline, SiteBaselineSummary]:
    """Return the predictor's baseline with a site for the (H, W, 3) uint8 `images` of `origin`.

    With `keeps_epistemic_threshold`, the site tolerates no more degradation than the model does.
    """
    baseline, statistics, scores = predictor.manifest.baseline, [], []
    for rgb in images:
        prediction = predictor(rgb)
        statistics.append(prediction.feature_statistics)
        scores.append(FrameScores.from_prediction(prediction, rgb, baseline))
    reasons = _get_exclusion_reasons(scores, baseline)
    excluded_counts = Counter(filter(None, reasons))
    if 2 * excluded_counts.total() >= len(scores):
        raise PerceptionError(
            f"{excluded_counts.total()} of {len(scores)} frames of {origin} show a fault "
            f"({excluded_counts.most_common(1)[0][0]}), expected fewer than half"
        )
    ratios = np.array([frame.epistemic_ratio for frame in scores])
    is_clean = [not reason for reason in reasons]
    site = fit_site(np.array(statistics)[is_clean], ratios[is_clean], baseline)
    if keeps_epistemic_threshold:
        site = site.replace(epistemic_ratio_threshold=baseline.epistemic_ratio_threshold)
    baseline = baseline.replace(sites=[*baseline.sites, site])
    shift_score = ShiftScore(baseline)
    shifts = [min(shift_score(*frame)) for frame in zip(statistics, ratios.tolist(), strict=True)]
    return baseline, SiteBaselineSummary(
        frame_count=len(scores),
        not_sure_before=sum(frame.shift > SHIFT_THRESHOLD for frame in scores),
        not_sure_after=sum(shift > SHIFT_THRESHOLD for shift in shifts),
        excluded_counts=dict(excluded_counts),
    )


def _get_exclusion_reasons(scores: list[FrameScores], baseline: Baseline) -> list[str | None]:
    """Return why each frame is excluded, or None. Fitting a transient fault would mask it later."""
    median_ratio = np.median([frame.epistemic_ratio for frame in scores])
    max_ratio = OUTLIER_FACTOR * max(median_ratio, baseline.epistemic_ratio_threshold)

    def get_reason(frame: FrameScores) -> str | None:
        if frame.visibility_fault and frame.shift > SHIFT_THRESHOLD:
            return frame.visibility_fault.message
        return "far more degraded than the rest" if frame.epistemic_ratio > max_ratio else None

    return [get_reason(frame) for frame in scores]


def fit_site(statistics: np.ndarray, ratios: np.ndarray, baseline: Baseline) -> Site:
    """Fit centroids and thresholds to (N, F) feature statistics and (N,) epistemic ratios."""
    centroid_count = min(max(len(statistics) // FRAMES_PER_CENTROID, 1), MAX_CENTROID_COUNT)
    std = np.array(baseline.features.std)
    centroids = statistics.mean(0, keepdims=True, dtype=np.float64)
    if centroid_count > 1:
        cv2.setRNGSeed(0)
        points, criteria = (
            (statistics / std).astype(np.float32),
            (cv2.TERM_CRITERIA_MAX_ITER, 30, 0),
        )
        centroids = (
            std * cv2.kmeans(points, centroid_count, None, criteria, 1, cv2.KMEANS_PP_CENTERS)[2]
        )
    distance = FeatureDistance(baseline.features, centroids.tolist())
    distance_threshold = THRESHOLD_MARGIN * np.quantile(
        [distance(row) for row in statistics], THRESHOLD_QUANTILE
    )
    return Site(
        distance_threshold=max(baseline.distance_threshold, distance_threshold),
        epistemic_ratio_threshold=max(
            baseline.epistemic_ratio_threshold,
            THRESHOLD_MARGIN * np.quantile(ratios, THRESHOLD_QUANTILE),
        ),
        centroids=centroids.round(5).tolist(),
    )
