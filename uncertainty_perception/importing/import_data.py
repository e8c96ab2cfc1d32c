"""The images on which an imported model is fitted, from a dataset or from any frame source."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from uncertainty_perception.core.camera import CameraModel, PinholeIntrinsics
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.resize import resize_antialiased
from uncertainty_perception.core.selection import select_even_indices
from uncertainty_perception.data.dataset import DatasetSplit, Example, has_split
from uncertainty_perception.data.dataset_config import DATASET_CONFIG_FILENAME
from uncertainty_perception.io.sources import sample_frames
from uncertainty_perception.training.image_store import MAX_OVERSAMPLING, ImageStore

MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 6, 100  # in total, and for each part
# A split or a source is cut into runs, so that both parts span it and few frames are adjacent.
RUN_COUNT, FITTING_RUNS = 10, (1, 3, 6, 8)
MAX_SOURCE_FRAME_COUNT = 200


class ImportData(NamedTuple):
    """The heads are trained on `fitting`. `held_out` gives the calibration and the thresholds.

    Attributes:
        classes, camera: What the data says about them, if anything.
        splits: The two parts, if they come from a dataset.
        familiar: The rest of `train` beside a `val`. The network may have been trained on it.
    """

    fitting: Sequence[Example]
    held_out: Sequence[Example]
    size: tuple[int, int]
    classes: list[str]
    camera: PinholeIntrinsics | None
    splits: tuple[DatasetSplit, ...] = ()
    familiar: Sequence[Example] = ()

    @property
    def has_labels(self) -> bool:
        return bool(self.splits and self.splits[1].classes)

    @property
    def has_depth(self) -> bool:
        return bool(self.splits and self.splits[1].has_depth)


def open_import_data(source: str, fx: float | None) -> ImportData:
    """Open a dataset's `train` and `val`, or divide its only one, or sample a frame source.

    Raises:
        PerceptionError: The source is invalid, or has fewer than `MIN_IMAGE_COUNT` images.
    """
    root = Path(source).expanduser()
    is_dataset = (root / DATASET_CONFIG_FILENAME).is_file()
    if not is_dataset and (has_split(root, "val") or has_split(root, "train")):
        raise PerceptionError(f"{root} is not a dataset: it has no {DATASET_CONFIG_FILENAME}")
    data = _open_dataset(root) if is_dataset else _sample_source(source)
    if fx and data.has_depth:
        raise PerceptionError(f"--fx would contradict the camera in {DATASET_CONFIG_FILENAME}")
    if fx:
        camera = CameraModel.from_focal_lengths(*data.size, fx, fx).validate()
        return data._replace(camera=camera.to_intrinsics())
    return data


def create_image_store(examples: Sequence[Example], input_size: tuple[int, int]) -> ImageStore:
    """Stretch the images as the network's input is, with spare resolution for zooming in."""
    height, width = examples[0].rgb.shape[:2]
    scale = min(width / input_size[0], height / input_size[1], math.sqrt(MAX_OVERSAMPLING))
    size = round(max(scale, 1) * input_size[0]), round(max(scale, 1) * input_size[1])
    images = np.stack([resize_antialiased(example.rgb, size) for example in examples])
    return ImageStore("", {"images": torch.from_numpy(images)})


def _open_dataset(root: Path) -> ImportData:
    names = [name for name in ("train", "val") if has_split(root, name)] or ["val"]
    splits = [DatasetSplit(root, name, needs_annotations=False) for name in names]
    _check_image_count(sum(map(len, splits)), root)
    parts = [splits[0].select_subset(names[0], it) for it in _divide_indices(len(splits[0]))]
    if len(splits) == 2 and len(splits[0]) < MIN_IMAGE_COUNT:
        parts = splits[:1]
    fitting, *familiar, held_out = (
        part.select_subset(part.name, select_even_indices(len(part), MAX_IMAGE_COUNT))
        for part in (*parts, *splits[1:])
    )
    held_out.validate_and_count_classes()
    camera = held_out.camera
    if camera is None and (model := held_out[0].camera_model):
        camera = model.to_intrinsics()
    size = (camera.width, camera.height) if held_out.has_depth and camera else held_out.size
    return ImportData(
        fitting, held_out, size, held_out.config.classes, camera, (fitting, held_out), *familiar
    )


def _sample_source(source: str) -> ImportData:
    examples = [
        Example(frame.rgb, None, None, None, None, frame.camera_model)
        for frame in sample_frames(source, None, MAX_SOURCE_FRAME_COUNT)
    ]
    _check_image_count(len(examples), source)
    fitting, held_out = ([examples[it] for it in part] for part in _divide_indices(len(examples)))
    model = examples[0].camera_model
    height, width = examples[0].rgb.shape[:2]
    camera = model.to_intrinsics() if model else None
    return ImportData(fitting, held_out, (width, height), [], camera)


def _divide_indices(count: int) -> tuple[list[int], list[int]]:
    is_fitting = np.isin(np.arange(count) * RUN_COUNT // count, FITTING_RUNS)
    return np.flatnonzero(is_fitting).tolist(), np.flatnonzero(~is_fitting).tolist()


def _check_image_count(count: int, origin: object) -> None:
    if count < MIN_IMAGE_COUNT:
        raise PerceptionError(
            f"{origin} has {count} images, expected at least {MIN_IMAGE_COUNT}, and better 100"
        )
