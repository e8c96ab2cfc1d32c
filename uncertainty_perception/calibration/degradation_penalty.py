"""Fit the confidence penalty for degradation, on corrupted copies of labeled images."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy.optimize import minimize
from tqdm import tqdm

from uncertainty_perception.backends.base import Backend
from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.data.random_corruptions import (
    apply_random_corruption,
    apply_random_occlusion,
)
from uncertainty_perception.evaluation.evaluator import predict_example, remove_context
from uncertainty_perception.evaluation.pixel_sampling import sample_at_mask
from uncertainty_perception.inference.prediction import INTERVAL_LEVEL, Prediction
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.calibration import Calibration, DegradationPenalty
from uncertainty_perception.model_format.manifest import Manifest

SAMPLE_COUNT, PIXELS_PER_FRAME = 10, 500
CORRUPTED_FRAME_COUNT, MAX_COPY_COUNT, OCCLUSION_FRACTION = 300, 6, 0.25
CELL_QUANTILE, FRAME_QUANTILE = 0.98, 0.95
# Above the intervals' own level, since the head underestimates unseen corruption types.
TARGET_COVERAGE = 0.94

# (4, N): each sampled pixel's degradation, its frame's mean, the prediction and the outcome.
PixelSamples = np.ndarray


def fit_degradation_penalties(
    manifest: Manifest,
    backend: Backend,
    examples: Sequence[Example],
    frame_count: int = CORRUPTED_FRAME_COUNT,
) -> Calibration:
    """Return the manifest's calibration, with new penalties for the tasks with ground truth."""
    calibration, rng = manifest.calibration, np.random.default_rng(0)
    if not manifest.spec.has_degradation_head:
        return calibration
    unpenalized = calibration.replace(
        segmentation_penalty=DegradationPenalty(),
        depth_penalty=DegradationPenalty(),
        novelty_threshold=math.inf,
    )
    predictor = Predictor(manifest.replace(calibration=unpenalized), backend, SAMPLE_COUNT)
    indices = rng.permutation(len(examples))[:frame_count]
    copy_count = min(frame_count // len(indices), MAX_COPY_COUNT)
    pixels: dict[str, tuple[list[PixelSamples], list[PixelSamples]]] = {}
    novelties = []
    for index in tqdm(indices, desc="calibrating under corruption", unit="image"):
        example = remove_context(examples[index])
        for copy_index in range(1 + copy_count):
            corrupt = (
                apply_random_occlusion
                if rng.random() < OCCLUSION_FRACTION
                else apply_random_corruption
            )
            rgb = corrupt(example.rgb, rng) if copy_index else example.rgb
            prediction = predict_example(predictor, replace(example, rgb=rgb))
            for task, samples in _sample_pixels(prediction, example, rng):
                pixels.setdefault(task, ([], []))[copy_index > 0].append(samples)
            if not copy_index:
                novelties.append(prediction.novelty)
    losses = {"segmentation_penalty": _compute_label_loss, "depth_penalty": _compute_interval_loss}
    return calibration.replace(
        novelty_threshold=max(float(np.quantile(novelties, FRAME_QUANTILE)), 1),
        **{
            task: _fit_penalty(np.hstack(clean), np.hstack(corrupted), losses[task])
            for task, (clean, corrupted) in pixels.items()
        },
    )


def _sample_pixels(
    prediction: Prediction, example: Example, rng: np.random.Generator
) -> Iterator[tuple[str, PixelSamples]]:
    def sample_columns(
        degradation: np.ndarray, mask: np.ndarray, *columns: np.ndarray
    ) -> PixelSamples:
        rows = np.broadcast_arrays(sample_at_mask(degradation, mask), degradation.mean(), *columns)
        indices = rng.integers(len(rows[0]), size=PIXELS_PER_FRAME)
        return np.array([row[indices] for row in rows], np.float64)

    segmentation, labels = prediction.segmentation, example.labels
    if segmentation and labels is not None and (is_labeled := labels != IGNORE_INDEX).any():
        is_correct = (
            sample_at_mask(segmentation.labels, is_labeled, cv2.INTER_NEAREST_EXACT)
            == labels[is_labeled]
        )
        confidence = sample_at_mask(segmentation.confidence, is_labeled)
        yield (
            "segmentation_penalty",
            sample_columns(prediction.degradation[0], is_labeled, confidence, is_correct),
        )
    depth, is_valid = prediction.depth, example.valid_depth_mask
    if depth and example.depth is not None and is_valid is not None and is_valid.any():
        error = np.abs(np.log(sample_at_mask(depth.mean, is_valid) / example.depth[is_valid]))
        width = depth.calibration.get_half_width(INTERVAL_LEVEL) * sample_at_mask(
            depth.log_std, is_valid
        )
        yield "depth_penalty", sample_columns(prediction.degradation[1], is_valid, width, error)


def _compute_label_loss(
    penalty: np.ndarray, confidence: np.ndarray, is_correct: np.ndarray
) -> float:
    capped = np.minimum(confidence, np.exp(-penalty)).clip(1e-4, 1 - 1e-4)
    return float(-np.log(np.where(is_correct, capped, 1 - capped)).mean())


def _compute_interval_loss(penalty: np.ndarray, width: np.ndarray, error: np.ndarray) -> float:
    """Return the pinball loss, whose minimum is at a coverage of `TARGET_COVERAGE`."""
    excess_error = error - width * (1 + penalty)
    return float((excess_error * (TARGET_COVERAGE - (excess_error < 0))).mean())


def _fit_penalty(
    clean: PixelSamples, corrupted: PixelSamples, loss: Callable[..., float]
) -> DegradationPenalty:
    """Take the thresholds from `clean`, so that clean frames get no penalty; fit the weights."""
    thresholds = DegradationPenalty(
        cell_threshold=np.quantile(clean[0], CELL_QUANTILE),
        frame_threshold=np.quantile(clean[1], FRAME_QUANTILE),
    )
    log_excess = np.array(thresholds.compute_log_excess(corrupted[0], corrupted[1]))
    weights = minimize(
        lambda weights: loss(np.einsum("k,kp->p", weights, log_excess), *corrupted[2:]),
        [1, 0.5],
        method="Nelder-Mead",
        bounds=[(0, 20)] * 2,
        options={"xatol": 0.01},
    ).x
    return thresholds.replace(cell_weight=weights[0], frame_weight=weights[1])
