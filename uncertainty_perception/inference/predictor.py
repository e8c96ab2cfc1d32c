"""Preprocessing, backend execution, calibration, shift adjustment and range fusion."""

import sys
from dataclasses import replace

import cv2
import numpy as np

from uncertainty_perception.backends.base import Backend, NamedArrays
from uncertainty_perception.backends.inputs import build_graph_inputs
from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.constants import MIN_CONTRAST, SHIFT_THRESHOLD, OutputSize
from uncertainty_perception.core.errors import NonFiniteOutputError
from uncertainty_perception.core.extrinsics import GroundConfig
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.core.measurements import build_measurement_map
from uncertainty_perception.inference import arguments
from uncertainty_perception.inference.missing_regions import compute_contrast, find_missing_regions
from uncertainty_perception.inference.prediction import (
    MEASURED_DEPTH,
    Depth,
    Prediction,
    Segmentation,
    UnadjustedPrediction,
)
from uncertainty_perception.inference.range_fusion import RangeFusion
from uncertainty_perception.inference.shift_adjustment import ShiftAdjuster
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.preprocessing import (
    compute_depth_scale,
    compute_focal_length_std_scale,
    get_default_intrinsics,
)
from uncertainty_perception.model_format.signature import CLASS_LOGITS, UPSAMPLING_WEIGHTS

NO_CONTEXT = FrameContext()
# Half widths in log depth. The first spans fields of view from 30° to 110° around a usual 63°.
UNKNOWN_LENS_HALF_WIDTH, MISSING_REGION_HALF_WIDTH = 0.9, 20.0
BLANK_SHIFT_FACTOR = 2.0
MAX_UNIFORM_CONTRAST = 1 / 255  # below it, nothing of the scene is left to predict from
ROTATE_CODES = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}


class Predictor:
    """Runs a manifest on a backend. Neither needs to be stored in a model directory yet."""

    def __init__(self, manifest: Manifest, backend: Backend, samples: int, seed: int = 0) -> None:
        self.manifest = manifest
        self.backend = backend
        self.device = backend.device
        self.classes = list(manifest.spec.classes)
        self.keep_logits = False
        self.output_size: OutputSize = "native"
        self.shift_limit = SHIFT_THRESHOLD
        self.fusion = RangeFusion(self.classes, GroundConfig())
        self._samples_per_member = manifest.spec.method.get_samples_per_member(samples)
        self.samples = self._samples_per_member * manifest.spec.method.member_count
        self._shift_adjuster = ShiftAdjuster(manifest)
        self._rng = np.random.default_rng(seed)

    def __call__(
        self,
        rgb: np.ndarray,
        fx: float | None = None,
        fy: float | None = None,
        cx: float | None = None,
        cy: float | None = None,
        *,
        camera_height: float | None = None,
        camera_pitch: float = 0.0,
        camera_roll: float = 0.0,
        measured_depth: np.ndarray | None = None,
        timestamp: float | None = None,
    ) -> Prediction:
        """Predict from the next frame of one camera.

        Args:
            rgb: (H, W, 3) uint8.
            fx, fy: Focal lengths in this image's pixels. `fy` defaults to `fx`. Without them, the
                training camera's field of view is assumed, and the intervals cover other lenses.
            cx, cy: Principal point in pixels. It defaults to the image center.
            camera_height: Meters above the floor. It anchors depth to the ground plane.
            camera_pitch, camera_roll: Radians down from level, and clockwise as seen from behind.
                The network gets a rolled image upright, with or without `camera_height`.
            measured_depth: Float meters along the optical axis, aligned with the image, of any
                size and density. 0 and NaN are no measurement.
            timestamp: Seconds. Without it, frames count as 0.1 s apart.

        Raises:
            PerceptionError: An argument is invalid, or the network's output is not finite.
        """
        arguments.validate_image(rgb)
        arguments.validate_focal_lengths(fx, fy)
        height, width = rgb.shape[:2]
        arguments.validate_number("cx", cx, 0, width, "pixels")
        arguments.validate_number("cy", cy, 0, height, "pixels")
        arguments.validate_number("timestamp", timestamp, 0, sys.float_info.max, "seconds")
        context = FrameContext(
            arguments.parse_extrinsics(camera_height, camera_pitch, camera_roll),
            arguments.parse_measured_depth(measured_depth),
            timestamp=timestamp,
            roll=camera_roll or 0.0,
        )
        camera = self.get_default_camera(width, height)
        if fx is not None:
            camera = CameraModel.from_focal_lengths(width, height, float(fx), float(fy or fx))
            camera.validate()
        if camera:
            cx, cy = (camera.cx if cx is None else cx), (camera.cy if cy is None else cy)
            camera = replace(camera, cx=float(cx), cy=float(cy))
        return self.predict(rgb, camera, context)

    def predict(
        self, rgb: np.ndarray, camera: CameraModel | None, context: FrameContext = NO_CONTEXT
    ) -> Prediction:
        """Predict from validated inputs. Without `camera`, the default camera is assumed."""
        image_size = rgb.shape[1], rgb.shape[0]
        camera = camera or self.get_default_camera(*image_size)
        maps = self._run_backend_upright(rgb, context.upright_turns)
        unadjusted = UnadjustedPrediction(
            self._build_depth(maps, camera),
            self._build_segmentation(maps),
            self._compute_mean_epistemic(maps),
        )
        prediction = self._shift_adjuster(
            unadjusted, maps["feature_statistics"], maps.get("degradation")
        )
        is_missing = find_missing_regions(rgb, prediction.size)
        missing_fraction = 0.0 if is_missing is None else float(is_missing.mean())
        segmentation, shift = prediction.segmentation, prediction.shift
        # The network can take a blank image for a familiar, plain wall.
        if (contrast := compute_contrast(rgb)) < MIN_CONTRAST:
            shift = max(shift, BLANK_SHIFT_FACTOR * self.shift_limit)
        if contrast < MAX_UNIFORM_CONTRAST:
            is_missing = np.ones(prediction.size[::-1], bool)
        if segmentation and is_missing is not None:
            segmentation = replace(segmentation, confidence=segmentation.confidence * ~is_missing)
        prediction = replace(
            prediction,
            segmentation=segmentation,
            shift=shift,
            shift_limit=self.shift_limit,
            missing_fraction=missing_fraction,
        )
        if prediction.depth and camera:
            prediction = self._fuse_depth(prediction, rgb, camera, context, is_missing)
        return prediction.resize(image_size) if self.output_size == "image" else prediction

    def reset(self) -> None:
        """Forget what range fusion learned from earlier frames."""
        self.fusion.reset()

    def get_default_camera(self, width: int, height: int) -> CameraModel | None:
        """Return the training camera's field of view at this size, or None without depth."""
        if training_camera := self.manifest.spec.training_camera:
            intrinsics = get_default_intrinsics(width, height, training_camera)
            return replace(CameraModel.from_intrinsics(intrinsics), is_calibrated=False)
        return None

    def run_backend(self, rgb: np.ndarray, rng: np.random.Generator) -> NamedArrays:
        """Return the graph's outputs for an (H, W, 3) uint8 image."""
        spec, calibration = self.manifest.spec, self.manifest.calibration
        inputs = build_graph_inputs(
            rgb, spec, calibration, rng, self._samples_per_member, self.backend.trunk_channels
        )
        maps = self.backend(inputs, self.keep_logits)
        for name, values in maps.items():
            if not np.isfinite(values).all():
                raise NonFiniteOutputError(f"the network's output '{name}' is not finite")
        return maps

    def _run_backend_upright(self, rgb: np.ndarray, turns: int) -> NamedArrays:
        """Turn the image by `turns` quarter turns for the network, and turn its maps back."""
        if not turns:
            return self.run_backend(rgb, self._rng)
        maps = self.run_backend(cv2.rotate(rgb, ROTATE_CODES[turns]), self._rng)
        return {
            name: np.rot90(values, -turns, (-2, -1)).copy() if values.ndim > 1 else values
            for name, values in maps.items()
            if name not in (CLASS_LOGITS, UPSAMPLING_WEIGHTS)  # datasets give upright examples
        }

    def _fuse_depth(
        self,
        prediction: Prediction,
        rgb: np.ndarray,
        camera: CameraModel,
        context: FrameContext,
        is_missing: np.ndarray | None,
    ) -> Prediction:
        """Fuse the anchors, then widen the intervals by the errors that they do not correct."""
        # Only a depth image anchors the same pixels and depths whatever the lens is.
        if not camera.is_calibrated and context.measured_depth is not None:
            context = context._replace(extrinsics=None, points=None)
        depth, report = self.fusion.fuse(prediction, rgb, camera, context)
        is_measured = context.measured_depth is not None and MEASURED_DEPTH in depth.anchors
        if not (camera.is_calibrated or is_measured):
            depth = depth.widen(UNKNOWN_LENS_HALF_WIDTH)
        if is_missing is not None:
            if MEASURED_DEPTH in depth.anchors:
                measurements = build_measurement_map(context, camera.resize(*prediction.size))
                is_missing = is_missing & (measurements == 0)
            depth = depth.widen(np.float32(MISSING_REGION_HALF_WIDTH) * is_missing)
        return replace(prediction, depth=depth, fusion=report)

    def _build_depth(self, maps: NamedArrays, camera: CameraModel | None) -> Depth | None:
        spec, calibration = self.manifest.spec, self.manifest.calibration.depth
        if not (spec.training_camera and camera):
            return None
        scale = compute_depth_scale(
            camera.to_intrinsics(), spec.training_camera, spec.preprocessing
        )
        return Depth(
            maps["depth"] * (scale * calibration.scale),
            maps["log_depth_aleatoric_variance"],
            maps["log_depth_epistemic_variance"],
            calibration,
            std_scale=compute_focal_length_std_scale(scale / calibration.focal_length_ratio),
            is_relative=spec.has_relative_depth,
        )

    def _build_segmentation(self, maps: NamedArrays) -> Segmentation | None:
        if not self.classes:
            return None
        logits = maps.get(CLASS_LOGITS)
        return Segmentation(
            maps["labels"].astype(np.uint8),
            self.manifest.calibration.calibrate_confidence(maps["label_confidence"]),
            maps["label_aleatoric"],
            maps["label_epistemic"],
            None if logits is None else np.ascontiguousarray(np.moveaxis(logits, 1, -1)),
            maps.get(UPSAMPLING_WEIGHTS),
        )

    def _compute_mean_epistemic(self, maps: NamedArrays) -> float:
        """Apply Bessel's correction, so that the mean does not depend on the sample count."""
        name = "label_epistemic" if self.classes else "log_depth_epistemic_variance"
        mean = float(maps[name].mean())
        return mean * self.samples / (self.samples - 1) if self.samples > 1 else 0.0
