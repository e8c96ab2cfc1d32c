"""Decides which anchors a frame can use, and carries what they showed to later frames."""

import math
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
from threadpoolctl import ThreadpoolController

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.extrinsics import CameraExtrinsics, GroundConfig
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.core.ground_projection import get_ground_projection
from uncertainty_perception.core.measurements import build_measurement_map
from uncertainty_perception.inference.anchors import (
    compute_median,
    subsample_evenly,
)
from uncertainty_perception.inference.conditioning import condition_depth
from uncertainty_perception.inference.fusion_state import (
    CoverageTracker,
    DisagreementDetector,
    ScaleMemory,
)
from uncertainty_perception.inference.ground_plane import GroundPlane, estimate_floor_confidence
from uncertainty_perception.inference.prediction import (
    GROUND_PLANE,
    MEASURED_DEPTH,
    NO_ANCHOR,
    Depth,
    FusionReport,
    Prediction,
)
from uncertainty_perception.inference.viewpoint import compute_scale_std, estimate_viewpoint

MIN_SHIFTED_FLOOR_CONFIDENCE = 0.55
DEFAULT_FRAME_SECONDS, MAX_FRAME_SECONDS = 0.1, 0.5
# A network's scale errs by about this power of the ratio of its camera height to the real one.
HEIGHT_SCALE_EXPONENT = 0.5
DEFAULT_TRAINING_HEIGHT_M = 1.5  # for a model without calibrated viewpoints
# In log depth: how far beyond `max_scale` a sensor may be from the network, and how scattered.
SENSOR_SCALE_MARGIN, MAX_SENSOR_LOG_SPREAD = 0.25, 0.4
MAX_RELATIVE_SCALE = 10.0  # the factor by which the guessed scale of relative depth may be wrong
MIN_CHECKED_COUNT, MAX_CHECKED_COUNT = 8, 200


class RangeFusion:
    """Fuses one camera's frames, in their order. docs/range_fusion.md gives the method."""

    def __init__(self, classes: list[str], config: GroundConfig) -> None:
        self._classes = classes
        self.set_config(config)
        self.reset()

    def set_config(self, config: GroundConfig) -> None:
        self.config = config
        self._floor_table = config.get_floor_lookup_table(self._classes).astype(np.float32)

    def reset(self) -> None:
        self._coverage, self._scale = CoverageTracker(), ScaleMemory()
        self._detectors = {name: DisagreementDetector() for name in (MEASURED_DEPTH, GROUND_PLANE)}
        self._timestamp: float | None = None
        self.viewpoint: np.ndarray | None = None  # the last frame's, from `estimate_viewpoint`

    def fuse(
        self,
        prediction: Prediction,
        rgb: np.ndarray,
        camera: CameraModel,
        context: FrameContext,
    ) -> tuple[Depth, FusionReport]:
        """Return the prediction's depth, conditioned on the anchors, and the self-check's state.

        Args:
            rgb: (H, W, 3) uint8 image of any size.
            camera: That image's intrinsics.
            context: Without a timestamp, frames count as `DEFAULT_FRAME_SECONDS` apart.
        """
        depth = prediction.depth
        assert depth is not None
        camera, extrinsics = camera.resize(*prediction.size), context.extrinsics
        measured_depth = build_measurement_map(context, camera)
        seconds = self._advance_time(context.timestamp)
        step = min(seconds, MAX_FRAME_SECONDS) / self.config.floor_time
        self._scale.fade(seconds)
        log_depth = np.log(depth.mean)
        floor_confidence = self._get_floor_confidence(prediction)
        unverified_std = self._update_unverified_std(
            depth, None if prediction.is_degraded else floor_confidence, camera, extrinsics
        )

        disagrees = None
        max_scale = MAX_RELATIVE_SCALE if depth.is_relative else self.config.max_scale
        if measured_depth is not None:
            disagrees, is_usable = self._check_sensor(
                log_depth, measured_depth, unverified_std, math.log(max_scale)
            )
            if disagrees:
                self._scale.weight = 0.0
            measured_depth = measured_depth if is_usable else None
        self._detectors[MEASURED_DEPTH].update(disagrees, step)

        plane = floor_ratio = disagrees = None
        # Under shift only labels can identify the floor, since their confidence accounts for it.
        is_shifted = prediction.is_shifted
        if extrinsics and not (is_shifted and floor_confidence is None):
            projection = get_ground_projection(camera, extrinsics)
            if floor_confidence is None:
                floor_confidence = estimate_floor_confidence(projection, log_depth)
            elif is_shifted:
                floor_confidence *= floor_confidence >= MIN_SHIFTED_FLOOR_CONFIDENCE
            # A network sees the floor anywhere from its true distance to its distance in training.
            min_ratio, max_ratio = sorted((1.0, _get_height_ratio(depth, extrinsics)))
            if depth.is_relative:
                min_ratio, max_ratio = 1 / MAX_RELATIVE_SCALE, MAX_RELATIVE_SCALE
            plane = GroundPlane(projection, log_depth, floor_confidence, measured_depth, min_ratio)
            floor_ratio = plane.floor_ratio
            disagrees = self._check_plane(plane, min_ratio, max_ratio)
        self._detectors[GROUND_PLANE].update(None if is_shifted else disagrees, step)
        if disagrees or self._detectors[GROUND_PLANE].is_active:
            plane, unverified_std = None, max(unverified_std, math.log(self.config.max_scale))

        if measured_depth is None:
            self._coverage.fade(seconds)
        if measured_depth is None and not (plane and plane.floor_mask.any()):
            depth = self._apply_remembered_scale(depth, unverified_std, plane)
        else:
            # Idle BLAS threads spin, and would slow the next frame's network down.
            with _get_thread_controller().limit(limits=1, user_api="blas"):
                depth, log_scale, is_covered, is_spread = condition_depth(
                    depth, rgb, plane, measured_depth, unverified_std, self._coverage.interval_scale
                )
            self._scale.update(log_scale, seconds)
            if is_covered is not None:
                self._coverage.update(is_covered, may_narrow=is_spread)
        disagreement = next(
            (name for name, detector in self._detectors.items() if detector.is_active),
            None if depth.is_metric else NO_ANCHOR,
        )
        coverage = self._coverage
        return depth, FusionReport(
            coverage.coverage, coverage.interval_scale, floor_ratio, disagreement
        )

    def _advance_time(self, timestamp: float | None) -> float:
        previous, self._timestamp = self._timestamp, timestamp
        if previous is None or timestamp is None or timestamp <= previous:
            return DEFAULT_FRAME_SECONDS
        return timestamp - previous

    def _get_floor_confidence(self, prediction: Prediction) -> np.ndarray | None:
        if not (prediction.segmentation and self._floor_table.any()):
            return None
        is_floor = cv2.LUT(prediction.segmentation.labels, self._floor_table)
        return is_floor * prediction.segmentation.confidence

    def _update_unverified_std(
        self,
        depth: Depth,
        floor_confidence: np.ndarray | None,
        camera: CameraModel,
        extrinsics: CameraExtrinsics | None,
    ) -> float:
        """Return the standard deviation of log scale that calibration does not account for."""
        self.viewpoint = None
        if extrinsics:
            return HEIGHT_SCALE_EXPONENT * abs(math.log(_get_height_ratio(depth, extrinsics)))
        if floor_confidence is not None:
            self.viewpoint = estimate_viewpoint(depth.mean, floor_confidence, camera)
        if self.viewpoint is not None and (calibrated := depth.calibration.viewpoints):
            self._scale.unverified_std = compute_scale_std(self.viewpoint, calibrated)
        return self._scale.unverified_std

    def _check_sensor(
        self,
        log_depth: np.ndarray,
        measured_depth: np.ndarray,
        unverified_std: float,
        max_log_scale: float,
    ) -> tuple[bool | None, bool]:
        """Return whether the sensor disagrees with the network, and whether to use it.

        A sensor that reads too near is used all the same, since that is the safe side.
        """
        indices = subsample_evenly(np.flatnonzero(measured_depth > 0), MAX_CHECKED_COUNT)
        if not len(indices):
            return None, False
        errors = np.log(measured_depth.take(indices)) - log_depth.take(indices)
        log_scale = compute_median(errors)
        tolerance = max_log_scale + SENSOR_SCALE_MARGIN
        is_too_far = log_scale > tolerance + unverified_std
        if len(indices) < MIN_CHECKED_COUNT:
            return None, not is_too_far
        is_too_near = -log_scale > tolerance + 2 * unverified_std
        is_unrelated = compute_median(np.abs(errors - log_scale)) > MAX_SENSOR_LOG_SPREAD
        return is_too_far or is_too_near or is_unrelated, not is_too_far

    def _check_plane(self, plane: GroundPlane, min_ratio: float, max_ratio: float) -> bool | None:
        """Return whether the image contradicts the plane, or None if it shows no floor."""
        if plane.is_contradicted or plane.floor_ratio is None:
            return plane.is_contradicted or None
        max_scale = self.config.max_scale
        return not min_ratio / max_scale < plane.floor_ratio < max_ratio * max_scale

    def _apply_remembered_scale(
        self, depth: Depth, unverified_std: float, plane: GroundPlane | None
    ) -> Depth:
        log_scale, variance = self._scale.predict(unverified_std)
        mean = depth.mean * np.float32(math.exp(log_scale))
        if plane:  # nothing is visible below the floor
            mean = np.minimum(mean, np.exp(np.minimum(plane.log_depth + plane.log_std, 10)))
        return replace(
            depth,
            mean=mean,
            log_epistemic_variance=depth.log_epistemic_variance + np.float32(variance),
            fusion_std_ratio=max(self._coverage.interval_scale, 1.0),
        )


@cache
def _get_thread_controller() -> ThreadpoolController:
    return ThreadpoolController()


def _get_height_ratio(depth: Depth, extrinsics: CameraExtrinsics) -> float:
    """Return the calibration camera's height over this camera's."""
    viewpoints = depth.calibration.viewpoints
    height = math.exp(viewpoints.center[0]) if viewpoints else DEFAULT_TRAINING_HEIGHT_M
    return height / extrinsics.height
