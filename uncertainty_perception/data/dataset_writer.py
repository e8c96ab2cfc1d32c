"""Writing frames as a dataset, divided by time into `train`, `val` and `test`."""

import logging
import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.core.measurements import build_measurement_map
from uncertainty_perception.data.dataset_config import DATASET_CONFIG_FILENAME
from uncertainty_perception.data.poses import POSES_FILENAME, StampedPose, write_poses
from uncertainty_perception.io.config import convert_to_pose_config
from uncertainty_perception.io.depth_messages import SATURATED_DEPTH

SPLIT_END_FRACTIONS = {"train": 0.7, "val": 0.85, "test": 1.0}
# The gap after each split is the smaller of these: seconds, and a fraction of the duration.
MAX_GAP_SECONDS, MAX_GAP_FRACTION = 1.0, 0.02
MIN_FRAME_COUNT = 7  # leaves one frame each for val and test
METERS_PER_UNIT = 0.001
EXTRINSICS_TOLERANCE = 0.01  # meters, and about radians
MIN_POSE_FRACTION = 0.9
# Pixels. At a camera's own size, resizing for training would drop most points of a scan.
MAX_SPARSE_DEPTH_WIDTH = 320
SUFFIXES = {"images": ".jpg", "depth": ".png", "labels": ".png"}

logger = logging.getLogger(__name__)


def describe_camera(camera: CameraModel) -> dict[str, Any]:
    """Return dataset.yaml's `camera`."""
    names = ("fx", "fy", "cx", "cy")
    values: dict[str, Any] = {name: round(float(getattr(camera, name)), 3) for name in names}
    if camera.is_fisheye or any(camera.distortion):
        values["distortion_model"] = camera.distortion_model
        values["distortion"] = [*map(float, camera.distortion)]
    return values


def describe_extrinsics(extrinsics: CameraExtrinsics) -> dict[str, float]:
    """Return dataset.yaml's `extrinsics`."""
    # Adding 0.0 turns -0.0 into 0.0.
    return {name: round(value, 4) + 0.0 for name, value in convert_to_pose_config(extrinsics)}


def rasterize_measurements(context: FrameContext, camera: CameraModel) -> np.ndarray | None:
    """Return meters at the camera's aspect ratio, or None without a measurement in view."""
    dense = context.measured_depth
    width = min(
        camera.width,
        MAX_SPARSE_DEPTH_WIDTH if dense is None else max(dense.shape[1], MAX_SPARSE_DEPTH_WIDTH),
    )
    size = width, round(camera.height * width / camera.width)
    depth = build_measurement_map(context, camera.resize(*size))
    return depth if depth is not None and depth.any() else None


def encode_depth(meters: np.ndarray) -> bytes:
    """Return a 16-bit PNG. A depth beyond its range becomes 0, which is no measurement."""
    units = np.rint(meters / METERS_PER_UNIT)
    return encode_map(np.where(units < SATURATED_DEPTH, units, 0).astype(np.uint16))


def encode_map(values: np.ndarray) -> bytes:
    return cv2.imencode(".png", values)[1].tobytes()


class DatasetWriter:
    """Frames are numbered in the order of their timestamps, and stay in `train` until `finish`."""

    def __init__(self, root: Path) -> None:
        self._root, self._errors = root, dict[int, PerceptionError]()
        self._contexts: dict[int, FrameContext] = {}

    def write_file(self, index: int, kind: str, content: bytes) -> None:
        """`kind` is a key of `SUFFIXES`."""
        path = self._get_path("train", kind, index)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def add_frame(self, index: int, context: FrameContext) -> None:
        """`context` needs a timestamp. Its extrinsics, roll and pose are kept too."""
        self._contexts[index] = context._replace(measured_depth=None, points=None)

    def skip_frame(self, index: int, error: PerceptionError) -> None:
        self._errors[index] = error

    def finish(self, config: dict[str, Any], origin: object, description: str) -> dict[str, int]:
        """Write dataset.yaml and the poses, and return each split's image count.

        Raises:
            PerceptionError: Too few frames are usable. `description` says what a frame needs.
        """
        errors = self._errors
        indices = sorted(self._contexts.keys() - errors.keys())
        skipped = f"Skipped {len(errors)} pairs, first: {errors[min(errors)]}" if errors else ""
        if len(indices) < MIN_FRAME_COUNT:
            raise PerceptionError(
                f"{origin} has {len(indices)} usable {description}, "
                f"expected at least {MIN_FRAME_COUNT}" + (skipped and f". {skipped}")
            )
        if skipped:
            logger.warning("%s", skipped)
        if extrinsics := _get_fixed_extrinsics([self._contexts[index] for index in indices]):
            config = config | {"extrinsics": extrinsics}
        (self._root / DATASET_CONFIG_FILENAME).write_text(yaml.safe_dump(config))
        poses = self._select_poses(indices)
        timestamps = {index: self._contexts[index].timestamp or 0.0 for index in poses or indices}
        splits = _split_by_time(timestamps)
        destinations = {index: name for name, members in splits.items() for index in members}
        for index in self._contexts.keys() | errors.keys():
            self._move_frame(index, destinations.get(index))
        for name, members in splits.items() if poses else ():
            rows = {_format_name(index): poses[index] for index in members}
            write_poses(self._root / name / POSES_FILENAME, rows)
        return {name: len(members) for name, members in splits.items()}

    def _get_path(self, split: str, kind: str, index: int) -> Path:
        return self._root / split / kind / f"{_format_name(index)}{SUFFIXES[kind]}"

    def _move_frame(self, index: int, split: str | None) -> None:
        """Move a frame's files from `train` to `split`, or delete them."""
        for kind in SUFFIXES:
            path = self._get_path("train", kind, index)
            if split and path.exists():
                (self._root / split / kind).mkdir(parents=True, exist_ok=True)
                path.replace(self._get_path(split, kind, index))
            else:
                path.unlink(missing_ok=True)

    def _select_poses(self, indices: list[int]) -> dict[int, StampedPose]:
        """Return the poses of those frames that have one, or no pose if too many lack it."""
        poses = {
            index: StampedPose(context.timestamp or 0.0, context.pose)
            for index in indices
            if (context := self._contexts[index]).pose
        }
        if 0 < len(poses) < max(MIN_POSE_FRACTION * len(indices), MIN_FRAME_COUNT):
            logger.warning("Writing no poses: TF has only %d of %d.", len(poses), len(indices))
            return {}
        if 0 < len(poses) < len(indices):
            logger.warning("Skipped %d pairs without a pose in TF.", len(indices) - len(poses))
        return poses


def _format_name(index: int) -> str:
    return f"{index:06}"


def _get_fixed_extrinsics(contexts: list[FrameContext]) -> dict[str, float] | None:
    """Return dataset.yaml's `extrinsics`, or None if they are unknown or the camera moves."""
    extrinsics = [context.extrinsics for context in contexts if context.extrinsics]
    if not extrinsics:
        roll = contexts[0].roll
        return {"camera_height": 0.0, "camera_roll": roll} if roll else None
    if np.ptp([entry.matrix for entry in extrinsics], axis=0).max() > EXTRINSICS_TOLERANCE:
        logger.warning("Writing no extrinsics: the camera moves relative to the base in TF.")
        return None
    return describe_extrinsics(extrinsics[0])


def _split_by_time(timestamps: dict[int, float]) -> dict[str, list[int]]:
    """Gaps separate the splits, since adjacent frames in two splits would inflate every metric."""
    indices, seconds = [*timestamps], [*timestamps.values()]
    gap = min(MAX_GAP_SECONDS, MAX_GAP_FRACTION * (seconds[-1] - seconds[0]))
    splits, start = {}, 0
    for name, end_fraction in SPLIT_END_FRACTIONS.items():
        end = math.floor(end_fraction * len(indices))
        splits[name] = [
            indices[position]
            for position in range(start, end)
            if position == start or end == len(indices) or seconds[end] - seconds[position] >= gap
        ]
        start = end
    return splits
