"""Augmented batches of images and targets, from labeled and unlabeled image stores."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.model_format.preprocessing import (
    compute_input_focal_length,
    compute_input_size,
)
from uncertainty_perception.model_format.spec import ModelSpec
from uncertainty_perception.networks.network import select_torch_device
from uncertainty_perception.training.augmentation import (
    NARROW_ZOOM_RANGE,
    WIDE_ZOOM_RANGE,
    Augmentation,
    AugmentationBatch,
    ZoomRange,
    draw_augmentation,
    warp_maps,
)
from uncertainty_perception.training.config import TrainingConfig
from uncertainty_perception.training.image_store import REFERENCE_FOCAL_LENGTH, ImageStore

BILINEAR_TARGETS_PER_CELL = 2  # along each side of a grid cell, without an upsampler
MAX_TARGET_COORDINATE = 1.1  # beyond it, a reflected image is too implausible to have targets
SKY_DEPTH_M = 100.0
# The fraction of batches at the first dataset's aspect ratio, besides its turn among all datasets.
PRIMARY_SIZE_FRACTION = 0.5

Batch = dict[str, Tensor]


class SampleKey(NamedTuple):
    """Augmentation 0 leaves the image unchanged. Any other number seeds a random one."""

    store_index: int
    row: int
    augmentation_index: int


class AugmentedDataset:
    """Builds batches on the training device. The first of `stores` must be labeled.

    Args:
        augmentation_count: If given, augmentation indices wrap around at it, so that a feature
            cache holds every augmented image.
        sky_class: The class whose pixels get `SKY_DEPTH_M` where they have no measured depth.
        keeps_viewpoint: Whether to augment only by mirroring and by color.
    """

    def __init__(
        self,
        stores: Sequence[ImageStore],
        spec: ModelSpec,
        augmentation_count: int | None = None,
        sky_class: str | None = None,
        keeps_viewpoint: bool = False,
    ) -> None:
        self.device, self.spec = select_torch_device(), spec
        self.stores = [store.move_if_fits(self.device) for store in stores]
        self.input_sizes = [compute_input_size(*store.size, spec.preprocessing) for store in stores]
        self.augmentation_count, self._keeps_viewpoint = augmentation_count, keeps_viewpoint
        self._sky_label = spec.classes.index(sky_class) if sky_class else None

    def generate_epoch(
        self, config: TrainingConfig, zoom_range: ZoomRange, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """Yield batches that hold each labeled image at least once, and random unlabeled ones."""
        labeled_count, unlabeled_count = self._split_batch_size(config)
        step_count = self.count_steps_per_epoch(config)
        labeled, unlabeled = (
            np.resize(rng.permutation(self.list_rows(is_labeled)), (step_count, count, 2))
            for is_labeled, count in ((True, labeled_count), (False, unlabeled_count))
        )
        pairs = zip(self.input_sizes, self.stores, strict=True)
        sizes = [size for size, store in pairs if store.is_labeled]
        for rows in np.concatenate([labeled, unlabeled], 1):
            indices = rng.integers(1, 2**31, len(rows))
            size = sizes[0 if rng.random() < PRIMARY_SIZE_FRACTION else rng.integers(len(sizes))]
            if self.augmentation_count and len(set(sizes)) > 1:
                is_resized = np.array([self.input_sizes[index] != size for index in rows[:, 0]])
                indices = _assign_cached_augmentations(indices, is_resized, self.augmentation_count)
            keys = np.column_stack([rows, indices]).tolist()
            yield self.build_batch(sorted(SampleKey(*key) for key in keys), size, zoom_range)

    def count_steps_per_epoch(self, config: TrainingConfig) -> int:
        return math.ceil(len(self.list_rows(True)) / self._split_batch_size(config)[0])

    def build_batch(
        self,
        keys: Iterable[SampleKey],
        size: tuple[int, int],
        zoom_range: ZoomRange = WIDE_ZOOM_RANGE,
    ) -> Batch:
        """Return the augmented images of `keys`, at `size`, and their targets.

        Returns:
            "images", (N, H, W, 3) uint8. For the model's tasks: "class_targets", (N, K, h, w)
            probabilities, and "depth", (N, 1, h, w) meters in the training camera; both are 0 where
            there is no target. With a teacher's features: "teacher_features", (N, C, rows, columns)
            with one cell per `size_divisor` pixels.
        """
        parts = []
        for _, store_keys in groupby(keys, lambda key: key.store_index):
            sources, augmentations = self._load_sources(list(store_keys), size, zoom_range)
            images = augmentations.augment_images(sources["images"])
            parts.append({"images": images, **self._warp_targets(sources, augmentations, size)})
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def build_images(self, keys: list[SampleKey]) -> np.ndarray:
        """Return the (N, H, W, 3) uint8 images of `keys`, of one store, at its input size."""
        size = self.input_sizes[keys[0].store_index]
        sources, augmentations = self._load_sources(keys, size, NARROW_ZOOM_RANGE)
        return augmentations.augment_images(sources["images"]).cpu().numpy()

    def list_rows(self, is_labeled: bool) -> np.ndarray:
        """Return the (N, 2) store indices and rows of the labeled or the unlabeled images."""
        rows = [
            (store_index, row)
            for store_index, store in enumerate(self.stores)
            if store.is_labeled == is_labeled
            for row in range(len(store))
        ]
        return np.array(rows, np.int64).reshape(-1, 2)

    def _split_batch_size(self, config: TrainingConfig) -> tuple[int, int]:
        """Return the number of labeled and of unlabeled images in a batch."""
        if all(store.is_labeled for store in self.stores):
            return config.batch_size, 0
        labeled_count = max(round((1 - config.unlabeled_fraction) * config.batch_size), 1)
        return labeled_count, config.batch_size - labeled_count

    def _load_sources(
        self, keys: list[SampleKey], size: tuple[int, int], zoom_range: ZoomRange
    ) -> tuple[dict[str, Tensor], AugmentationBatch]:
        store = self.stores[keys[0].store_index]
        rows = torch.tensor([key.row for key in keys])
        rows = rows.to(store.tensors["images"].device, non_blocking=True)
        sources = {name: tensor[rows].to(self.device) for name, tensor in store.tensors.items()}
        augmentations = [self._draw_augmentation(key, zoom_range) for key in keys]
        return sources, AugmentationBatch(augmentations, store.size, size, self.device)

    def _draw_augmentation(self, key: SampleKey, zoom_range: ZoomRange) -> Augmentation:
        if self.augmentation_count:
            key = key._replace(augmentation_index=key.augmentation_index % self.augmentation_count)
            zoom_range = NARROW_ZOOM_RANGE
        if not key.augmentation_index:
            return Augmentation()
        augmentation = draw_augmentation(np.random.default_rng(key), zoom_range)
        return augmentation.keep_viewpoint() if self._keeps_viewpoint else augmentation

    def _warp_targets(
        self, sources: dict[str, Tensor], augmentations: AugmentationBatch, size: tuple[int, int]
    ) -> Batch:
        """Use ground truth where a pixel has it, and otherwise the teacher's prediction."""
        spec, divisor = self.spec, self.spec.preprocessing.size_divisor
        columns, rows = size[0] // divisor, size[1] // divisor
        architecture = spec.architecture
        density = max(round(divisor / architecture.stride), 1) * (
            architecture.upsampling_factor
            if architecture.upsampler_width
            else BILINEAR_TARGETS_PER_CELL
        )
        grid, magnification = augmentations.compute_grid((density * columns, density * rows))
        is_inside = (grid.abs().amax(-1) <= MAX_TARGET_COORDINATE)[:, None]
        targets, labels = {}, None
        if spec.classes:
            probabilities = torch.zeros_like(magnification).expand(-1, len(spec.classes), -1, -1)
            if "teacher_probabilities" in sources:
                probabilities = warp_maps(sources["teacher_probabilities"], grid) / 255
            if "labels" in sources:
                labels = warp_maps(sources["labels"], grid, "nearest")
                classes = torch.arange(len(spec.classes), device=self.device).view(-1, 1, 1)
                probabilities = torch.where(
                    labels == IGNORE_INDEX, probabilities, labels == classes
                )
            targets["class_targets"] = probabilities * is_inside
        if spec.training_camera:
            focal_length = compute_input_focal_length(spec.training_camera, spec.preprocessing)
            to_meters = focal_length / REFERENCE_FOCAL_LENGTH / magnification
            depth = torch.zeros_like(magnification)
            if "teacher_depth" in sources:
                depth = warp_maps(sources["teacher_depth"], grid) * to_meters
            if labels is not None and self._sky_label is not None:
                depth = depth.masked_fill(labels == self._sky_label, SKY_DEPTH_M)
            if "depth" in sources:
                measured = warp_maps(sources["depth"], grid, "nearest") * to_meters
                depth = torch.where(measured > 0, measured, depth)
            targets["depth"] = depth * is_inside
        if "teacher_features" in sources:
            cell_grid, _ = augmentations.compute_grid((columns, rows))
            targets["teacher_features"] = warp_maps(sources["teacher_features"], cell_grid)
        return targets


def _assign_cached_augmentations(
    indices: np.ndarray, is_resized: np.ndarray, augmentation_count: int
) -> np.ndarray:
    """Return even indices for images at their own size, and odd ones for the other images.

    A feature cache then holds fewer than every augmentation at every size.
    """
    counts = np.maximum((augmentation_count + 1 - is_resized) // 2, 1)
    return 2 * (indices % counts) + is_resized
