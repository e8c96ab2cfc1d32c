"""Datasets on disk, read one example at a time."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from uncertainty_perception.core.camera import CameraModel, PinholeIntrinsics
from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.core.resize import has_same_aspect_ratio
from uncertainty_perception.data.dataset_config import DATASET_CONFIG_FILENAME, read_dataset_config
from uncertainty_perception.data.ground_truth import read_depth, read_labels
from uncertainty_perception.data.poses import POSES_FILENAME, read_poses
from uncertainty_perception.io.config import CameraPoseOverrides
from uncertainty_perception.io.image_files import list_images, read_image
from uncertainty_perception.model_format.spec import ModelSpec

MIN_MEDIAN_DEPTH_M, MAX_MEDIAN_DEPTH_M = 0.1, 150.0
HELD_OUT_FRACTION = 0.15
SIZE_SAMPLE_COUNT = 25  # images that are read to find the most common size

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    """An image and its ground truth, without the border.

    Attributes:
        rgb: (H, W, 3) uint8.
        camera: The focal lengths; None in a split without depth.
        depth: (H, W) float32 meters, with 0 for no measurement.
        valid_depth_mask: (H, W) bool, true where depth is measured and inside `depth_region`.
        labels: (H, W) uint8 class indices, or `IGNORE_INDEX`.
        camera_model: The intrinsics of `rgb`, with the principal point.
        context: The extrinsics, pose and timestamp, where the dataset has them.
    """

    rgb: np.ndarray
    camera: PinholeIntrinsics | None
    depth: np.ndarray | None
    valid_depth_mask: np.ndarray | None
    labels: np.ndarray | None
    camera_model: CameraModel | None = None
    context: FrameContext = FrameContext()  # noqa: RUF009 (immutable)

    @property
    def focal_lengths(self) -> tuple[float, ...]:
        """(fx, fy) in pixels, or an empty tuple."""
        return (self.camera.fx, self.camera.fy) if self.camera else ()

    def get_valid_depth(self) -> np.ndarray | None:
        """Return `depth`, with 0 outside `valid_depth_mask`."""
        return None if self.depth is None else self.depth * self.valid_depth_mask

    def turn_upright(self) -> "Example":
        """Return the example as a camera without the quarter turns of its roll would see it."""
        if not (turns := self.context.upright_turns):
            return self
        maps: dict = {
            name: np.ascontiguousarray(np.rot90(values, turns))
            for name in ("rgb", "depth", "valid_depth_mask", "labels")
            if (values := getattr(self, name)) is not None
        }
        extrinsics = self.context.extrinsics
        return replace(
            self,
            **maps,
            camera=_rotate_intrinsics(self.camera, turns),
            camera_model=self.camera_model and self.camera_model.rotate(turns),
            context=self.context._replace(
                extrinsics=extrinsics and extrinsics.rotate(turns), roll=0
            ),
        )


class ExampleFiles(NamedTuple):
    image: Path
    depth: Path | None
    labels: Path | None


class DatasetSplit(Sequence[Example]):
    """A dataset's `train`, `val` or `test` directory, or a subset of one.

    Args:
        root: The directory that contains dataset.yaml.
        name: The split's directory name.
        annotations: The ground truth to read. An image may lack either kind.
        needs_annotations: Whether the split must have some, unless `annotations` is empty.

    Raises:
        PerceptionError: A file is missing, or dataset.yaml or poses.csv is invalid.
    """

    def __init__(
        self,
        root: Path,
        name: str,
        annotations: tuple[str, ...] = ("depth", "labels"),
        needs_annotations: bool = True,
    ) -> None:
        self.config = config = read_dataset_config(root)
        self.name, self.directory = name, root / name
        image_paths = _list_images_if_present(self.directory / "images")
        if not image_paths:
            raise PerceptionError(f"no images in {self.directory / 'images'}")
        annotation_paths = (
            _match_annotation_files(image_paths, self.directory / annotation)
            if annotation in annotations
            else [None] * len(image_paths)
            for annotation in ("depth", "labels")
        )
        self.files = list(map(ExampleFiles, image_paths, *annotation_paths))
        self.has_depth, has_labels = map(any, [*zip(*self.files, strict=True)][1:])
        self.classes = config.classes if has_labels else []
        config_path = root / DATASET_CONFIG_FILENAME
        if annotations and needs_annotations and not (self.has_depth or has_labels):
            raise PerceptionError(f"{self.directory} has no {' or '.join(annotations)} directory")
        if self.has_depth and not (config.camera and config.depth_scale):
            raise PerceptionError(f"{config_path}: depth needs camera and depth_scale")
        if has_labels and not 2 <= len(self.classes) <= IGNORE_INDEX:
            raise PerceptionError(
                f"{config_path}: classes has {len(self.classes)} names, "
                f"expected 2 to {IGNORE_INDEX} for labels"
            )
        self.extrinsics = config.extrinsics.to_extrinsics() if config.extrinsics else None
        self.roll = config.extrinsics.camera_roll if config.extrinsics else 0.0
        poses_path = self.directory / POSES_FILENAME
        self.poses = read_poses(poses_path, image_paths) if poses_path.is_file() else {}

    @property
    def image_paths(self) -> list[Path]:
        return [files.image for files in self.files]

    @cached_property
    def size(self) -> tuple[int, int]:
        """The width and height that dataset.yaml's pixels refer to: the most common in `train`."""
        root, size_counts = self.directory.parent, Counter[tuple[int, int]]()
        for name in dict.fromkeys(("train", "val", self.directory.name)):
            image_paths = _list_images_if_present(root / name / "images")
            for path in image_paths[:: len(image_paths) // SIZE_SAMPLE_COUNT + 1]:
                # A corrupt image raises where it is used, which may be in another split.
                with suppress(PerceptionError):
                    size_counts[self._read_image(path).shape[1::-1]] += 1
            if size_counts:
                return size_counts.most_common(1)[0][0]
        return self._read_image(self.files[0].image).shape[1::-1]

    @property
    def camera(self) -> PinholeIntrinsics | None:
        """The intrinsics at `size`, border included and upright; None without depth."""
        intrinsics = self._build_intrinsics(*self.size, scale=1.0)
        return _rotate_intrinsics(
            intrinsics, FrameContext(self.extrinsics, roll=self.roll).upright_turns
        )

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        """Return the example upright, as the network gets it in training and on the robot."""
        return self.read_example(index).turn_upright()

    def read_example(self, index: int) -> Example:
        """Return the example in its stored orientation."""
        files = self.files[index]
        rgb = self._read_image(files.image)
        height, width = rgb.shape[:2]
        # An image with the usual aspect ratio counts as resized, and any other as cropped.
        is_resized = has_same_aspect_ratio((width, height), self.size)
        scale = width / self.size[0] if is_resized else 1.0
        border = round(scale * self.config.border)
        if 2 * border >= min(height, width):
            raise PerceptionError(
                f"border is {border} pixels, expected less than half of {files.image}'s "
                f"{width}×{height}"
            )
        interior = np.s_[border : height - border, border : width - border]
        depth = valid_depth_mask = labels = None
        if files.depth:
            depth = read_depth(files.depth, rgb, self.config.depth_scale or 0)[interior]
            corners = self.config.depth_region or (0, 0, 10**6, 10**6)
            x0, y0, x1, y1 = (round(scale * coordinate) for coordinate in corners)
            region_mask = np.zeros((height, width), bool)
            region_mask[y0:y1, x0:x1] = True
            valid_depth_mask = region_mask[interior] & (depth > 0)
        if files.labels and self.classes:
            labels = read_labels(files.labels, rgb, len(self.classes))[interior]
        interior_size = width - 2 * border, height - 2 * border
        timestamp, pose = self.poses.get(files.image, (None, None))
        return Example(
            rgb[interior],
            self._build_intrinsics(*interior_size, scale),
            depth,
            valid_depth_mask,
            labels,
            self._build_camera_model(*interior_size, scale, border, is_resized),
            FrameContext(self.extrinsics, pose=pose, timestamp=timestamp, roll=self.roll),
        )

    def select_subset(self, name: str, indices: slice | Iterable[int]) -> "DatasetSplit":
        """Return a copy with another name and only the examples at `indices`."""
        subset = copy.copy(self)
        indices = range(len(self))[indices] if isinstance(indices, slice) else indices
        subset.name, subset.files = name, [self.files[index] for index in indices]
        return subset

    def override_extrinsics(self, overrides: CameraPoseOverrides) -> "DatasetSplit":
        """Return a copy whose examples have dataset.yaml's extrinsics with `overrides`."""
        split = copy.copy(self)
        split.extrinsics = overrides.apply(self.extrinsics)
        split.roll = overrides.get_roll(self.roll)
        return split

    def filter_tasks(self, spec: ModelSpec) -> "DatasetSplit":
        """Return a copy without labels if their classes are not the model's.

        Raises:
            PerceptionError: The model and the split have no task in common.
        """
        split = copy.copy(self)
        has_common_depth = self.has_depth and spec.training_camera
        if self.classes and spec.classes and self.classes != spec.classes:
            reason = (
                f"the classes in {DATASET_CONFIG_FILENAME} are not the model's, "
                "in the model's order"
            )
            if not has_common_depth:
                raise PerceptionError(f"{reason}: {', '.join(spec.classes)}")
            logger.warning("Using depth alone, since %s.", reason)
            split.classes = []
        if not has_common_depth and not (self.classes and spec.classes):
            output, target = ("depth", "labels") if spec.training_camera else ("labels", "depth")
            raise PerceptionError(
                f"the model predicts only {output}, and {self.directory} has only {target}"
            )
        return split

    def validate_and_count_classes(self) -> np.ndarray:
        """Read every example, and return each class's pixel count.

        Raises:
            PerceptionError: A file is invalid, or the ground truth is empty or implausible.
        """
        pixel_counts, median_depths = np.zeros(IGNORE_INDEX + 1), []
        for example in tqdm(self, desc=f"checking {self.name}", unit="image", delay=1):
            if example.labels is not None:
                pixel_counts += np.bincount(example.labels.ravel(), minlength=len(pixel_counts))
            valid_mask = example.valid_depth_mask
            if example.depth is not None and valid_mask is not None and valid_mask.any():
                median_depths.append(np.median(example.depth[valid_mask][::16]))
        if self.classes and not pixel_counts[:IGNORE_INDEX].any():
            raise PerceptionError(f"{self.directory / 'labels'} has no labeled pixel")
        if self.classes and np.count_nonzero(pixel_counts[:IGNORE_INDEX]) < 2:
            present_class = self.classes[pixel_counts[:IGNORE_INDEX].argmax()]
            empty_class = self.classes[pixel_counts[: len(self.classes)].argmin()]
            raise PerceptionError(
                f"class {empty_class!r} has no pixels in {self.directory / 'labels'}, where only "
                f"{present_class!r} has any: labels are class indices, and {IGNORE_INDEX} is "
                "unlabeled, so a binary mask needs the values 0 and 1"
            )
        if self.has_depth and not median_depths:
            raise PerceptionError(f"{self.directory / 'depth'} has no measurement in depth_region")
        if median_depths:
            scale = f"depth_scale {self.config.depth_scale:g}"
            check_median_depth(float(np.median(median_depths)), scale, self.directory)
        return pixel_counts[: len(self.classes)]

    def compute_fingerprint(self) -> str:
        """Return a string that changes with dataset.yaml and each file's name, size and mtime."""
        paths = (path for files in self.files for path in files if path)
        file_stats = [(path.name, path.stat().st_size, path.stat().st_mtime) for path in paths]
        return repr((self.config, file_stats))

    def _read_image(self, path: Path) -> np.ndarray:
        return read_image(path, self.config.bit_depth)

    def _build_intrinsics(self, width: int, height: int, scale: float) -> PinholeIntrinsics | None:
        intrinsics = self.config.camera
        if intrinsics is None or not self.has_depth:
            return None
        fx, fy = scale * intrinsics.fx, scale * intrinsics.fy
        return PinholeIntrinsics(width=width, height=height, fx=fx, fy=fy)

    def _build_camera_model(
        self, width: int, height: int, scale: float, border: int, is_resized: bool
    ) -> CameraModel | None:
        """A crop's offset is unknown, so its principal point is taken to be its center."""
        intrinsics = self.config.camera
        if intrinsics is None:
            return None
        fx, fy = scale * intrinsics.fx, scale * intrinsics.fy
        principal_point: dict = {
            name: scale * (value + 0.5) - 0.5 - border
            for name, value in (("cx", intrinsics.cx), ("cy", intrinsics.cy))
            if value is not None and is_resized
        }
        camera = replace(
            CameraModel.from_focal_lengths(width, height, fx, fy),
            distortion_model=intrinsics.distortion_model,
            distortion=intrinsics.distortion or CameraModel.distortion,
            **principal_point,
        )
        try:
            return camera.validate() if is_resized else camera
        except PerceptionError as error:
            raise PerceptionError(
                f"{self.directory.parent / DATASET_CONFIG_FILENAME}: {error}"
            ) from None


def check_median_depth(median_depth: float, scale: str, directory: Path) -> None:
    """Raise `PerceptionError`, which starts with `scale`, for an implausible depth in meters."""
    if not MIN_MEDIAN_DEPTH_M <= median_depth <= MAX_MEDIAN_DEPTH_M:
        raise PerceptionError(
            f"{scale} puts the median depth of {directory} at {median_depth:.4g} m, expected "
            f"{MIN_MEDIAN_DEPTH_M:g} to {MAX_MEDIAN_DEPTH_M:g} m: it is meters per unit, 0.001 for "
            "millimeters"
        )


def _rotate_intrinsics(
    intrinsics: PinholeIntrinsics | None, turns: int
) -> PinholeIntrinsics | None:
    if intrinsics is None or turns % 2 == 0:
        return intrinsics
    return PinholeIntrinsics(
        width=intrinsics.height, height=intrinsics.width, fx=intrinsics.fy, fy=intrinsics.fx
    )


def open_train_and_val(root: Path) -> tuple[DatasetSplit, DatasetSplit]:
    """Open both splits. Of a single one, hold out the end, since neighbors are similar."""
    if has_split(root, "train") and has_split(root, "val"):
        return DatasetSplit(root, "train"), DatasetSplit(root, "val")
    name, missing = ("val", "train") if has_split(root, "val") else ("train", "val")
    split = DatasetSplit(root, name)
    files = [files for files in split.files if files.depth or files.labels]
    if len(files) < 2:
        raise PerceptionError(
            f"{root} has 1 image with ground truth, expected at least 2: one to train and one to "
            "calibrate"
        )
    count = math.ceil(HELD_OUT_FRACTION * len(files))
    logger.warning(
        "%s has no %s images, so the last %d of %s serve as val.", root, missing, count, name
    )
    boundary = split.files.index(files[-count])
    return split.select_subset("train", range(boundary)), split.select_subset(
        "val", range(boundary, len(split))
    )


def open_split(root: Path, name: str) -> DatasetSplit:
    """Open one split. A missing `val` is held out from `train`."""
    if name == "val" and not has_split(root, "val"):
        return open_train_and_val(root)[1]
    return DatasetSplit(root, name)


def has_split(root: Path, name: str) -> bool:
    return bool(_list_images_if_present(root / name / "images"))


def _list_images_if_present(directory: Path) -> list[Path]:
    return list_images(directory) if directory.is_dir() else []


def _match_annotation_files(image_paths: list[Path], directory: Path) -> list[Path | None]:
    """Return each image's file in `directory`, or None.

    Raises:
        PerceptionError: An image lacks its file while a file lacks its image, as after a renaming.
    """
    # A PNG sorts last, so that it takes precedence over a JPEG preview of the same name.
    paths = sorted(_list_images_if_present(directory), key=lambda p: p.suffix.lower() == ".png")
    paths_by_stem = {path.stem: path for path in paths}
    unmatched_images = [path for path in image_paths if path.stem not in paths_by_stem]
    unmatched_stems = paths_by_stem.keys() - {path.stem for path in image_paths}
    if unmatched_images and unmatched_stems:
        raise PerceptionError(
            f"{unmatched_images[0]} has no annotation file {directory / unmatched_images[0].stem}"
            f".png, and {paths_by_stem[min(unmatched_stems)]} has no image"
        )
    if unmatched_images and paths:
        count, total = len(unmatched_images), len(image_paths)
        logger.warning("%s has no file for %d of %d images.", directory, count, total)
    return [paths_by_stem.get(path.stem) for path in image_paths]
