"""Decoded training images and their targets, as memory-mapped tensors in a cache directory."""

import fcntl
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset
from tqdm import tqdm

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import compute_sha256, create_directory_atomically
from uncertainty_perception.core.resize import resize_antialiased, resize_nearest
from uncertainty_perception.core.selection import select_even_indices
from uncertainty_perception.data.dataset import DatasetSplit, Example
from uncertainty_perception.io.sources import open_source, sample_frames, validate_source
from uncertainty_perception.model_format.spec import ModelSpec
from uncertainty_perception.training.depth_completion import DepthCompleter

# Depth is stored times this over the image's focal length in pixels, which makes it independent of
# the camera. A teacher can therefore supply it for an image whose camera is unknown.
REFERENCE_FOCAL_LENGTH = 500.0
# Stored pixels per input pixel. Bilinear warping would alias a larger image.
MAX_OVERSAMPLING = 2
MAX_UNLABELED_FRAME_COUNT, SIZE_SAMPLE_COUNT = 20_000, 25
MAX_DEVICE_MEMORY_FRACTION = 0.25
LAYOUT_FILENAME = "layout.json"

Row = dict[str, np.ndarray]


@dataclass(frozen=True)
class ImageStore:
    """Images of one size and their targets. Every tensor has one row per image.

    Attributes:
        key: Identifies the content, for caches and checkpoints.
        tensors: "images", (N, H, W, 3) uint8. Where there is ground truth: "labels", (N, 1, H, W)
            uint8, and "depth", (N, 1, H, W) float16 at `REFERENCE_FOCAL_LENGTH`, 0 where missing.
            `add_pseudo_labels` adds the teacher's maps.
    """

    key: str
    tensors: dict[str, Tensor]

    def __len__(self) -> int:
        return len(self.tensors["images"])

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the images."""
        _, height, width, _ = self.tensors["images"].shape
        return width, height

    @property
    def is_labeled(self) -> bool:
        return "labels" in self.tensors or "depth" in self.tensors

    def select_rows(self, rows: slice) -> "ImageStore":
        tensors = {name: tensor[rows] for name, tensor in self.tensors.items()}
        return ImageStore(compute_cache_key(self.key, rows), tensors)

    def move_if_fits(self, device: torch.device) -> "ImageStore":
        """Return a copy in GPU memory, or this store if `device` is the CPU or is too full."""
        byte_count = sum(tensor.nbytes for tensor in self.tensors.values())
        if device.type != "cuda" or (
            byte_count > MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        ):
            return self
        return replace(self, tensors={name: rows.to(device) for name, rows in self.tensors.items()})


def concatenate_examples(parts: Sequence[Sequence[Example]]) -> Sequence[Example]:
    """Return one sequence that reads each example when it is indexed."""
    return cast(Sequence[Example], ConcatDataset(cast(Any, parts)))


def compute_cache_key(*parts: object) -> str:
    return compute_sha256(repr(parts).encode())[:16]


def load_cached_rows(
    directory: Path, generate_rows: Callable[[], Iterable[Row]]
) -> dict[str, Tensor]:
    """Memory-map the stacked rows in `directory`, which `generate_rows` fills on first use.

    Runs that share a cache wait for the one that is writing it.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.is_dir():
            with create_directory_atomically(directory) as partial_directory:
                _write_rows(generate_rows(), partial_directory)
    layout = json.loads((directory / LAYOUT_FILENAME).read_text())
    return {
        name: torch.from_numpy(np.memmap(directory / name, dtype, "c").reshape(-1, *shape))
        for name, (dtype, shape) in layout.items()
    }


def _write_rows(rows: Iterable[Row], directory: Path) -> None:
    layout = {}
    for row in rows:
        for name, values in row.items():
            layout[name] = values.dtype.name, values.shape
            with (directory / name).open("ab") as file:
                file.write(values.tobytes())
    (directory / LAYOUT_FILENAME).write_text(json.dumps(layout))


def load_labeled_store(
    split: DatasetSplit,
    spec: ModelSpec,
    cache_directory: Path,
    completer: DepthCompleter | None = None,
) -> ImageStore:
    """Return the images of `split` with their ground truth."""
    indices = select_even_indices(len(split), SIZE_SAMPLE_COUNT)
    size = _select_size((split[index].rgb for index in indices), spec)
    completer = completer if split.has_depth else None
    key = compute_cache_key(
        split.compute_fingerprint(),
        split.directory.name,
        split.classes,
        size,
        completer and completer.key,
    )
    empty_targets: Row = {}  # for an image that lacks what others have
    if split.classes:
        empty_targets["labels"] = np.full((1, *size[::-1]), IGNORE_INDEX, np.uint8)
    if split.has_depth:
        empty_targets["depth"] = np.zeros((1, *size[::-1]), np.float16)

    def generate_rows() -> Iterator[Row]:
        for example in tqdm(split, desc=f"decoding {split.name}", unit="image", delay=1):
            completed = completer.complete_example(example) if completer else example
            yield empty_targets | _convert_example(completed, size)

    return ImageStore(key, load_cached_rows(cache_directory / f"images-{key}", generate_rows))


def check_unlabeled_source(source: str) -> None:
    """Reject a source without readable frames, and a camera, whose frames cannot be cached."""
    if not source or not Path(source).expanduser().exists():
        raise PerceptionError(f"--unlabeled is '{source}', expected an existing file or directory")
    validate_source(open_source(source), source)


def load_unlabeled_store(source: str, spec: ModelSpec, cache_directory: Path) -> ImageStore:
    """Return up to `MAX_UNLABELED_FRAME_COUNT` evenly spaced frames of `source`."""
    path = Path(source).expanduser()
    size = _select_size(
        (frame.rgb for frame in sample_frames(source, None, SIZE_SAMPLE_COUNT)), spec
    )
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime) for file in files]
    key = compute_cache_key(stamps, size)

    def generate_rows() -> Iterator[Row]:
        for frame in sample_frames(source, None, MAX_UNLABELED_FRAME_COUNT):
            yield _convert_example(Example(frame.rgb, None, None, None, None), size)

    return ImageStore(key, load_cached_rows(cache_directory / f"images-{key}", generate_rows))


def _select_size(images: Iterable[np.ndarray], spec: ModelSpec) -> tuple[int, int]:
    """Return the size with the median aspect ratio, reduced to `MAX_OVERSAMPLING`."""
    sizes = sorted((rgb.shape[1::-1] for rgb in images), key=lambda size: (size[0] / size[1], size))
    width, height = sizes[len(sizes) // 2]
    max_pixel_count = MAX_OVERSAMPLING * spec.preprocessing.pixel_count
    scale = min(math.sqrt(max_pixel_count / (width * height)), 1)
    return round(scale * width), round(scale * height)


def _convert_example(example: Example, size: tuple[int, int]) -> Row:
    """Crop the center of `example` to the aspect ratio of `size`, and resize it to `size`."""
    height, width = example.rgb.shape[:2]
    scale = max(size[0] / width, size[1] / height)
    left, top = int(width - size[0] / scale) // 2, int(height - size[1] / scale) // 2
    crop = np.s_[top : height - top, left : width - left]
    row = {"images": resize_antialiased(example.rgb[crop], size)}
    if example.labels is not None:
        row["labels"] = resize_nearest(example.labels[crop], size)[None]
    if example.depth is not None and example.camera:
        focal_length = scale * math.sqrt(example.camera.fx * example.camera.fy)
        depth = resize_nearest(example.depth[crop], size) * (REFERENCE_FOCAL_LENGTH / focal_length)
        row["depth"] = depth[None].clip(max=np.finfo(np.float16).max).astype(np.float16)
    return row
