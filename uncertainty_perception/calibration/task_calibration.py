"""Fitting a model's segmentation and depth calibration on held-out examples."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from tqdm import tqdm

from uncertainty_perception.backends.base import Backend
from uncertainty_perception.calibration import depth, segmentation
from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.evaluation.evaluator import (
    compute_off_floor_mask,
    predict_example,
    remove_context,
)
from uncertainty_perception.evaluation.pixel_sampling import sample_at_mask
from uncertainty_perception.evaluation.uncertainty_metrics import ReliabilityHistogram
from uncertainty_perception.inference.prediction import GROUND_PLANE
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.inference.viewpoint import fit_viewpoint_range
from uncertainty_perception.model_format.calibration import Calibration, DegradationPenalty
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.preprocessing import compute_depth_scale
from uncertainty_perception.model_format.spec import ModelSpec

CALIBRATION_SAMPLE_COUNT = 10
# Totals over the dataset, so that memory does not grow with its size.
MAX_IMAGE_COUNT, MAX_LOGIT_COUNT, DEPTH_PIXEL_COUNT = 2000, 40_000_000, 500_000
MAX_ANCHORED_IMAGE_COUNT = 300
SEGMENTATION_FIELDS = ("method", "temperature", "class_scales", "class_biases", "bin_accuracies")


def fit_calibration(
    manifest: Manifest,
    backend: Backend,
    examples: Sequence[Example],
    label_method: str,
    depth_method: str,
    corrects_scale: bool = False,
    seed: int = 0,
) -> Calibration:
    """Fit each task's calibration without anchors, then `ground_std_scale` with extrinsics.

    Whatever the examples have no ground truth or extrinsics for keeps the manifest's value.
    With `corrects_scale`, a constant factor on the depth is fitted too.
    """
    spec, rng = manifest.spec, np.random.default_rng(seed)
    # Without a baseline nothing counts as shift, which would lower the confidence being fitted.
    predictor = Predictor(
        Manifest.create_uncalibrated(spec), backend, CALIBRATION_SAMPLE_COUNT, seed
    )
    predictor.keep_logits = label_method in ("temperature", "vector")
    indices = rng.permutation(len(examples))[:MAX_IMAGE_COUNT]
    logit_count = MAX_LOGIT_COUNT // max(len(indices), 1)
    label_samples, depth_errors, depth_scales, viewpoints, anchored_indices = [], [], [], [], []
    histogram = ReliabilityHistogram(segmentation.BIN_COUNTS.get(label_method, 1))
    for index in tqdm(indices, desc="calibrating", unit="image"):
        example = examples[index]
        prediction = predict_example(predictor, remove_context(example))
        predicted, target = prediction.segmentation, example.labels
        if predicted and target is not None and (is_labeled := target != IGNORE_INDEX).any():
            labels = sample_at_mask(predicted.labels, is_labeled, cv2.INTER_NEAREST_EXACT)
            confidence = sample_at_mask(predicted.confidence, is_labeled)
            histogram.update(confidence, labels == target[is_labeled])
            if predicted.logits is not None:
                label_samples.append(
                    segmentation.sample_labeled_pixels(
                        predicted.logits, target, logit_count, rng, predicted.upsampling_weights
                    )
                )
        valid_mask = example.valid_depth_mask
        if prediction.depth and valid_mask is not None and valid_mask.any():
            assert example.depth is not None and example.camera and spec.training_camera
            if (viewpoint := predictor.fusion.viewpoint) is not None:
                viewpoints.append(viewpoint)
            count = math.ceil(DEPTH_PIXEL_COUNT / len(indices))
            depth_errors.append(
                depth.sample_depth_errors(prediction.depth, example.depth, valid_mask, count, rng)
            )
            depth_scales.append(
                compute_depth_scale(example.camera, spec.training_camera, spec.preprocessing)
            )
            if example.context.extrinsics:
                anchored_indices.append(index)

    calibration = manifest.calibration
    if histogram.counts.any():
        fitted = _fit_segmentation_calibration(label_method, label_samples, histogram)
        calibration = calibration.replace(
            **{name: getattr(fitted, name) for name in SEGMENTATION_FIELDS}
        )
    if not depth_errors:
        return calibration
    depth_calibration = depth.fit_depth_calibration(
        np.hstack(depth_errors), spec.method.likelihood, depth_method, corrects_scale
    )
    height_offset = np.array([math.log(depth_calibration.scale), 0, 0])
    depth_calibration = depth_calibration.replace(
        focal_length_ratio=np.median(depth_scales),
        viewpoints=fit_viewpoint_range([viewpoint + height_offset for viewpoint in viewpoints]),
    )
    calibration = calibration.replace(depth=depth_calibration)
    if depth_method == "none":
        return calibration
    scale = _fit_ground_std_scale(
        spec, calibration, backend, examples, anchored_indices[:MAX_ANCHORED_IMAGE_COUNT], seed
    )
    scale = scale or manifest.calibration.depth.ground_std_scale
    return calibration.replace(depth=depth_calibration.replace(ground_std_scale=scale))


def _fit_segmentation_calibration(
    method: str, samples: list[segmentation.PixelSamples], histogram: ReliabilityHistogram
) -> Calibration:
    if method == "none":
        return Calibration(method=method)
    if method in segmentation.BIN_COUNTS:
        accuracies = segmentation.fit_bin_accuracies(histogram, method == "isotonic")
        return Calibration(method=method, bin_accuracies=accuracies)
    calibration = Calibration(method=method, temperature=segmentation.fit_temperature(samples))
    if method != "vector":
        return calibration
    scales, biases = segmentation.fit_vector_scaling(samples, calibration.temperature)
    return calibration.replace(
        class_scales=scales.round(5).tolist(), class_biases=biases.round(5).tolist()
    )


def _fit_ground_std_scale(
    spec: ModelSpec,
    calibration: Calibration,
    backend: Backend,
    examples: Sequence[Example],
    indices: list[int],
    seed: int,
) -> float | None:
    """Return None if the ground plane anchors none of the examples at `indices`."""

    def create_predictor(ground_std_scale: float) -> Predictor:
        unadjusted = calibration.replace(
            depth=calibration.depth.replace(ground_std_scale=ground_std_scale),
            segmentation_penalty=DegradationPenalty(),
            depth_penalty=DegradationPenalty(),
        )
        manifest = Manifest.create_uncalibrated(spec).replace(calibration=unadjusted)
        return Predictor(manifest, backend, CALIBRATION_SAMPLE_COUNT, seed)

    if not indices:
        return None
    # With one seed, both predictors draw the same dropout masks.
    predictors, rng = (create_predictor(1.0), create_predictor(2.0)), np.random.default_rng(seed)
    count, covering_scales = math.ceil(DEPTH_PIXEL_COUNT / len(indices)), []
    for index in tqdm(indices, desc="calibrating with the ground plane", unit="image"):
        example = examples[index]
        mask = compute_off_floor_mask(example)
        if mask is None or not mask.any():
            continue
        for predictor in predictors:
            predictor.reset()
        first, second = (predict_example(predictor, example).depth for predictor in predictors)
        assert first and second and example.depth is not None
        if first.anchors == (GROUND_PLANE,):
            covering_scales.append(
                depth.sample_covering_scales((first, second), example.depth, mask, count, rng)
            )
    return depth.fit_ground_std_scale(np.hstack(covering_scales)) if covering_scales else None
