"""Frame sources with extrinsics, poses and measurements, including a dataset's split."""

import os
from functools import cache
from pathlib import Path

import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.data.dataset import DatasetSplit, Example
from uncertainty_perception.data.dataset_config import DATASET_CONFIG_FILENAME
from uncertainty_perception.data.simulated_sensors import add_measurements, validate_sensor
from uncertainty_perception.io.config import SourceConfig
from uncertainty_perception.io.frames import CameraImage, FrameSource, LazyFrame, select_frame_rate
from uncertainty_perception.io.sources import open_source, reject_bag_options


def open_source_with_context(source: str, config: SourceConfig, seed: int = 0) -> FrameSource:
    """Open a dataset's split directory, or any source that `open_source` accepts.

    `seed` is that of the simulated sensor that `config.measurements` selects.

    Raises:
        PerceptionError: The source is unreadable, or an option does not apply to it.
    """
    # Not resolved, since a split may be a symbolic link into another dataset.
    path = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100
    if source and _is_split_directory(path):
        reject_bag_options(source, config.topic, config)
        return _open_split(path, config, seed)
    if source and (names := [name for name in ("train", "val", "test") if _has_split(path, name)]):
        raise PerceptionError(
            f"{source} is a dataset, expected one of its splits: {', '.join(names)}"
        )
    if config.measurements:
        raise PerceptionError(
            f"--measurements is for a dataset's split directory, and '{source}' is not one"
        )
    return open_source(source, config.topic, config)


def _is_split_directory(path: Path) -> bool:
    return _has_split(path.parent, path.name)


def _has_split(root: Path, name: str) -> bool:
    return (root / name / "images").is_dir() and (root / DATASET_CONFIG_FILENAME).is_file()


def _open_split(directory: Path, config: SourceConfig, seed: int) -> FrameSource:
    annotations = ("depth",) if config.measurements else ()
    split = DatasetSplit(directory.parent, directory.name, annotations).override_extrinsics(config)
    if config.bit_depth:
        split.config = split.config.replace(bit_depth=config.bit_depth)
    if config.measurements:
        validate_sensor(config.measurements, split)
    timestamps = [split.poses[path].timestamp for path in split.image_paths if split.poses]

    def create_frame(index: int) -> LazyFrame:
        @cache
        def read_example() -> Example:
            return split.read_example(index)

        def read_context() -> FrameContext:
            example = read_example()
            if config.measurements == "depth":
                return example.context._replace(measured_depth=example.depth)
            if config.measurements:
                return add_measurements(example, config.measurements, seed, index).context
            return example.context

        return LazyFrame(
            lambda: CameraImage(read_example().rgb, read_example().camera_model),
            split.files[index].image.name,
            timestamps[index] if timestamps else None,
            read_context,
        )

    periods = np.diff(timestamps)
    periods = periods[periods > 0]  # a split may join several recordings
    return FrameSource(
        lambda: map(create_frame, range(len(split))),
        len(split),
        select_frame_rate(1 / float(periods.mean()) if len(periods) else 0),
        is_sequence=bool(timestamps),
    )
