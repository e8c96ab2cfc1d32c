"""A teacher's cached pseudo-labels, and the head with which a student predicts its features."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.selection import select_even_indices
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.model_format.directory import read_manifest
from uncertainty_perception.model_format.preprocessing import (
    compute_input_focal_length,
    compute_input_size,
    resize_to_input,
)
from uncertainty_perception.model_format.spec import MAP_STRIDE, ModelSpec
from uncertainty_perception.networks.backbone import get_backbone_info
from uncertainty_perception.networks.decoders import resize_bilinear
from uncertainty_perception.networks.network import Branch, Network, select_torch_device
from uncertainty_perception.networks.sampler import Sampler
from uncertainty_perception.networks.weights import compute_model_digest, load_network
from uncertainty_perception.training.augmented_dataset import AugmentedDataset
from uncertainty_perception.training.image_store import (
    REFERENCE_FOCAL_LENGTH,
    ImageStore,
    Row,
    compute_cache_key,
    load_cached_rows,
)

FEATURE_DIMENSION, PROJECTION_IMAGE_COUNT = 128, 64
MIRRORED_PASS_ZOOM = 1.2
BATCH_SIZES = {"cpu": 1, "cuda": 32}


def select_teacher_targets(teacher: ModelSpec, student: ModelSpec, freeze: bool) -> list[str]:
    """Return the names of the pseudo-labels on which `student` can train.

    Raises:
        PerceptionError: If there is none.
    """
    is_transformer = get_backbone_info(student.architecture.backbone).patch_size is not None
    is_usable = {
        "teacher_probabilities": student.classes and student.classes == teacher.classes,
        "teacher_depth": student.training_camera and teacher.training_camera,
        "teacher_features": not (freeze or is_transformer),
    }
    if not any(is_usable.values()):
        raise PerceptionError(
            "--teacher shares neither its classes nor depth with the dataset, and its features "
            "need a convolutional backbone that is not frozen"
        )
    return [name for name, usable in is_usable.items() if usable]


class Teacher:
    """Computes pseudo-labels once per image. The network is loaded only on a cache miss.

    Args:
        split: The images from which the principal components of the features are computed.
    """

    def __init__(self, model_directory: Path, split: DatasetSplit, cache_directory: Path) -> None:
        self._model_directory, self._split = model_directory, split
        self._spec, self._cache_directory = read_manifest(model_directory).spec, cache_directory
        self._device = select_torch_device()
        self._key = compute_cache_key(
            compute_model_digest(model_directory), split.compute_fingerprint()
        )

    def add_pseudo_labels(self, store: ImageStore, names: list[str]) -> ImageStore:
        """Return `store` with the tensors `names`, at most at half the images' resolution.

        "teacher_probabilities" is (N, K, h, w) uint8 in 255ths, "teacher_depth" is (N, 1, h, w)
        float16 at `REFERENCE_FOCAL_LENGTH`, and "teacher_features" is (N, C, h, w) float16.
        """
        key = compute_cache_key(self._key, store.key)
        directory = self._cache_directory / f"pseudo-labels-{key}"
        pseudo_labels = load_cached_rows(directory, lambda: self._generate_rows(store))
        return ImageStore(key, store.tensors | {name: pseudo_labels[name] for name in names})

    @cached_property
    def _sampler(self) -> Sampler:
        network = load_network(self._model_directory).to(self._device)
        return Sampler(network, self._device.type == "cuda").eval()

    def _generate_rows(self, store: ImageStore) -> Iterator[Row]:
        directory = self._cache_directory / f"projection-{self._key}"
        projection = load_cached_rows(directory, lambda: [self._fit_projection()])
        mean, components = (projection[name][0].to(self._device) for name in ("mean", "components"))
        batches = store.tensors["images"].split(BATCH_SIZES[self._device.type])
        max_size = store.size[1] // MAP_STRIDE, store.size[0] // MAP_STRIDE
        for batch in tqdm(batches, "pseudo-labeling", unit="batch"):
            images = batch.to(self._device).permute(0, 3, 1, 2).float()
            maps, features = self._predict(images, 1)
            mirrored_maps, _ = self._predict(images.flip(3), MIRRORED_PASS_ZOOM)
            for task, mirrored in mirrored_maps.items():
                size = min(maps[task].shape[2:], max_size)
                maps[task] = (
                    resize_bilinear(maps[task], size) + resize_bilinear(mirrored.flip(3), size)
                ) / 2
            projected = (features.movedim(1, 3) - mean) @ components
            columns = {"teacher_features": projected.movedim(3, 1).half()}
            if "segmentation" in maps:
                columns["teacher_probabilities"] = (255 * maps["segmentation"]).round().byte()
            if "depth" in maps:
                columns["teacher_depth"] = maps["depth"].exp().half()
            arrays = {name: column.contiguous().cpu().numpy() for name, column in columns.items()}
            for row in range(len(batch)):
                yield {name: array[row] for name, array in arrays.items()}

    def _predict(self, images: Tensor, zoom: float) -> tuple[dict[str, Tensor], Tensor]:
        """Return each task's map and the last feature map, for (N, 3, H, W) `images`."""
        preprocessing, camera = self._spec.preprocessing, self._spec.training_camera
        zoomed = preprocessing.replace(pixel_count=round(zoom**2 * preprocessing.pixel_count))
        width, height = compute_input_size(images.shape[3], images.shape[2], zoomed)
        inputs = functional.interpolate(images, (height, width), mode="bilinear", antialias=True)
        maps, feature_maps = self._sampler.predict_without_dropout(
            inputs.permute(0, 2, 3, 1), upsample=True
        )
        if camera:
            scale = math.sqrt(width * height / (images.shape[2] * images.shape[3]))
            focal_length = compute_input_focal_length(camera, preprocessing)
            maps["depth"] += math.log(scale * REFERENCE_FOCAL_LENGTH / focal_length)
        return maps, feature_maps[-1]

    def _fit_projection(self) -> Row:
        """Return the features' mean and their partly whitened principal components."""
        cells = []
        for index in select_even_indices(len(self._split), PROJECTION_IMAGE_COUNT):
            image = resize_to_input(self._split[index].rgb, self._spec.preprocessing)
            images = torch.tensor(image[None], device=self._device)
            cells.append(self._sampler.predict_without_dropout(images)[1][-1][0].flatten(1))
        features = torch.cat(cells, 1)
        variances, components = torch.linalg.eigh(features.cov().cpu().double())
        components = (components * variances.clamp(min=1e-6) ** -0.25)[:, -FEATURE_DIMENSION:]
        return {"mean": features.mean(1).cpu().numpy(), "components": components.float().numpy()}


class DistillationHead(nn.Module):
    """Predicts a teacher's features from a branch's decoder output and last two feature maps."""

    def __init__(self, branch: Branch, decoder_channels: int, teacher_channels: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(
            nn.Conv2d(channel_count, teacher_channels, 1)
            for channel_count in (decoder_channels, *branch.backbone.channel_counts[-2:])
        )

    def forward(self, features: Tensor, feature_maps: list[Tensor], targets: Tensor) -> Tensor:
        """Return the mean cosine distance to the (N, C, rows, columns) `targets`."""
        size = targets.shape[2], targets.shape[3]
        inputs = functional.adaptive_avg_pool2d(features, size), *feature_maps[-2:]
        predictions = [
            resize_bilinear(projection(values.float()), size)
            for projection, values in zip(self.projections, inputs, strict=True)
        ]
        return (
            1 - functional.cosine_similarity(sum(predictions[1:], predictions[0]), targets).mean()
        )


@contextmanager
def attach_distillation_heads(network: Network, dataset: AugmentedDataset) -> Iterator[None]:
    """Give each branch a `DistillationHead` within the context, if `dataset` has features."""
    teacher_features = dataset.stores[0].tensors.get("teacher_features")
    for branch in network.branches:
        if teacher_features is not None:
            branch.distillation_head = DistillationHead(
                branch, network.spec.architecture.channels, teacher_features.shape[1]
            )
    yield
    for branch in network.branches:
        branch.distillation_head = None
