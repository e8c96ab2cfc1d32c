"""Train the degradation head. Its target is the change in the network's own prediction."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm, trange

from uncertainty_perception.data.domain_randomization import randomize_domain
from uncertainty_perception.data.random_corruptions import (
    apply_random_corruption,
    apply_random_occlusion,
)
from uncertainty_perception.networks.degradation_head import DegradationHead
from uncertainty_perception.networks.network import Network
from uncertainty_perception.networks.sampler import Sampler
from uncertainty_perception.training.augmented_dataset import AugmentedDataset, SampleKey

UPSIDE_DOWN_FRACTION = 0.02
OOD_DEGRADATION, GROUPS_PER_OOD_IMAGE = 0.4, 8
# These bound the memory, whatever the dataset's size.
MAX_STORED_VALUE_COUNT, MAX_CELLS_PER_FRAME, FRAMES_PER_GROUP = 250_000_000, 100, 5
CLEAN_WEIGHT = 4.0  # a false alarm costs more than a low estimate, which calibration corrects
STEPS_PER_GROUP, MIN_STEP_COUNT, BATCH_SIZE = 2, 300, 1536
INPUT_DROPOUT, MASK_COUNT = 0.25, 96
MIN_AUGMENTATION_COUNT, MAX_THREAD_COUNT = 4, 8

Corruption = Callable[[np.ndarray, np.random.Generator], np.ndarray]


class DegradationSchedule(NamedTuple):
    """A group is one image: augmented, corrupted twice, and with randomized domains."""

    max_groups_per_image: int
    max_group_count: int
    randomized_count: int
    groups_per_batch: int


CONVOLUTIONAL_SCHEDULE = DegradationSchedule(6, 2100, 2, 1)
TRANSFORMER_SCHEDULE = DegradationSchedule(1, 700, 1, 1)
GPU_SCHEDULE = DegradationSchedule(6, 3000, 1, 16)


class Frame(NamedTuple):
    """An (H, W, 3) uint8 image. A corrupted frame follows the clean one that it was made from."""

    image: np.ndarray
    is_corrupted: bool = False
    is_upside_down: bool = False


class BatchFeatures(NamedTuple):
    """What a network makes of N frames.

    Attributes:
        predictions: By task, (N, K, h, w) class probabilities and (N, 1, h, w) log depth.
        cells: (N, rows, columns, F) inputs of the degradation head.
        statistics: (N, C) feature statistics.
    """

    predictions: dict[str, Tensor]
    cells: Tensor
    statistics: Tensor


def train_degradation_head(
    network: Network, dataset: AugmentedDataset, ood_images: list[np.ndarray]
) -> np.ndarray:
    """Apply `fit_degradation_head` to the head of `network`."""
    head, is_on_gpu = network.degradation_head, dataset.device.type == "cuda"
    assert head
    is_transformer = network.branches[0].backbone.is_transformer
    schedule = TRANSFORMER_SCHEDULE if is_transformer else CONVOLUTIONAL_SCHEDULE
    sampler = Sampler(network.to(dataset.device), is_on_gpu).eval()

    def extract_features(images: np.ndarray) -> BatchFeatures:
        batch = torch.from_numpy(images).to(dataset.device)
        predictions, feature_maps = sampler.predict_without_dropout(batch)
        statistics = [
            sampler.compute_statistics([maps[index, None] for maps in feature_maps])
            for index in range(len(images))
        ]
        cells = head.extract_cell_features(feature_maps, batch)
        return BatchFeatures(predictions, cells, torch.stack(statistics))

    schedule = GPU_SCHEDULE if is_on_gpu else schedule
    return fit_degradation_head(head, extract_features, dataset, ood_images, schedule)


def fit_degradation_head(
    head: DegradationHead,
    extract_features: Callable[[np.ndarray], BatchFeatures],
    dataset: AugmentedDataset,
    ood_images: list[np.ndarray],
    schedule: DegradationSchedule,
) -> np.ndarray:
    """Train `head` in place, and return the (N, C) feature statistics of the clean frames.

    Args:
        extract_features: It takes (N, H, W, 3) uint8 images.
        ood_images: Images at the input size, whose target is at least `OOD_DEGRADATION`.
    """
    image_count = sum(map(len, dataset.stores))
    group_count = min(schedule.max_groups_per_image * image_count, schedule.max_group_count)
    if head.is_trained:
        group_count = math.ceil(group_count / 2)
    values_per_frame = MAX_STORED_VALUE_COUNT // (group_count * FRAMES_PER_GROUP)
    cell_count = min(values_per_frame // head.input_count, MAX_CELLS_PER_FRAME)

    torch.manual_seed(0)
    rows, clean_statistics = [], []
    for frames, is_ood in _generate_batches(dataset, ood_images, group_count, schedule):
        predictions, cells, statistics = extract_features(np.stack([it.image for it in frames]))
        targets = _compute_degradation(predictions, frames, (cells.shape[1], cells.shape[2]))
        if is_ood:
            targets = 1 - (1 - OOD_DEGRADATION) * (1 - targets)
        weights = torch.ones_like(targets[..., :1])
        for index, frame in enumerate(frames):
            if not (frame.is_corrupted or is_ood):
                weights[index] = CLEAN_WEIGHT
                clean_statistics.append(statistics[index])
        candidates = torch.cat([cells, targets, weights], -1).flatten(0, 2)
        selection = torch.randperm(len(candidates), device=candidates.device)
        rows.append(candidates[selection[: cell_count * len(frames)]].half())
    _optimize_head(head, torch.cat(rows), max(STEPS_PER_GROUP * group_count, MIN_STEP_COUNT))
    return torch.stack(clean_statistics).double().cpu().numpy()


def _generate_batches(
    dataset: AugmentedDataset,
    ood_images: list[np.ndarray],
    group_count: int,
    schedule: DegradationSchedule,
) -> Iterator[tuple[list[Frame], bool]]:
    """Yield frames of one size, and whether they are out of distribution."""
    rng = np.random.default_rng(0)
    create_group = partial(_create_group, randomized_count=schedule.randomized_count)
    # Square roots, so that a small labeled dataset still counts beside a large unlabeled one.
    weights = np.sqrt([len(store) for store in dataset.stores])
    counts = np.ceil(group_count * weights / weights.sum()).astype(int)
    with (
        ThreadPoolExecutor(min(cv2.getNumberOfCPUs(), MAX_THREAD_COUNT)) as pool,
        tqdm(desc="corrupting", total=int(counts.sum()), unit="image") as progress_bar,
    ):
        for store_index, (store, count) in enumerate(zip(dataset.stores, counts, strict=True)):
            augmentation_count = max(math.ceil(count / len(store)), MIN_AUGMENTATION_COUNT)
            keys = [
                SampleKey(store_index, row, (index // len(store) + row) % augmentation_count)
                for index, row in enumerate(np.resize(rng.permutation(len(store)), count).tolist())
            ]
            for start in range(0, count, schedule.groups_per_batch):
                batch_keys = keys[start : start + schedule.groups_per_batch]
                sources = store.tensors["images"][[key.row for key in batch_keys]].cpu().numpy()
                seeds = rng.integers(2**31, size=len(batch_keys))
                groups = pool.map(create_group, dataset.build_images(batch_keys), sources, seeds)
                yield [frame for group in groups for frame in group], False
                progress_bar.update(len(batch_keys))
    for index in range(math.ceil(group_count / GROUPS_PER_OOD_IMAGE) if ood_images else 0):
        image = ood_images[index % len(ood_images)]
        yield _corrupt_image(image, [apply_random_corruption] * 2, rng), True


def _create_group(
    augmented: np.ndarray, source: np.ndarray, seed: int, randomized_count: int
) -> list[Frame]:
    rng = np.random.default_rng(seed)
    frames = _corrupt_image(augmented, [apply_random_corruption] * 2, rng)
    for index in range(randomized_count):
        randomized = randomize_domain(source, (augmented.shape[1], augmented.shape[0]), rng)
        is_occluded = index == 0 and rng.random() < 0.5
        frames += _corrupt_image(randomized, [apply_random_occlusion] * is_occluded, rng)
    return frames


def _corrupt_image(
    image: np.ndarray, corruptions: list[Corruption], rng: np.random.Generator
) -> list[Frame]:
    """Return the clean frame, then one corrupted frame for each of `corruptions`."""
    return [Frame(image)] + [
        Frame(image[::-1, ::-1], is_corrupted=True, is_upside_down=True)
        if rng.random() < UPSIDE_DOWN_FRACTION
        else Frame(corrupt(image, rng), is_corrupted=True)
        for corrupt in corruptions
    ]


def _compute_degradation(
    predictions: dict[str, Tensor], frames: list[Frame], grid: tuple[int, int]
) -> Tensor:
    """Return the head's (N, rows, columns, 2) targets: each frame's change from its clean one."""
    degradation = next(iter(predictions.values())).new_zeros(len(frames), 2, *grid)
    for task, maps in predictions.items():
        references = []
        for frame, frame_map in zip(frames, maps, strict=True):
            if not frame.is_corrupted:
                clean_map = frame_map
            references.append(clean_map.flip(1, 2) if frame.is_upside_down else clean_map)
        change = (maps - torch.stack(references)).abs().sum(1)
        change = functional.adaptive_avg_pool2d(change, grid)
        if task == "segmentation":
            degradation[:, 0] = (change / 2).clamp(max=1)
        else:
            degradation[:, 1] = 1 - (-change).exp()
    return degradation.permute(0, 2, 3, 1)


def _optimize_head(head: DegradationHead, rows: Tensor, step_count: int) -> None:
    """Each of `rows` holds a grid cell's inputs, its two targets and its loss weight."""

    def draw_rows(count: int) -> tuple[Tensor, ...]:
        indices = torch.randint(len(rows), (count,), device=rows.device)
        return rows[indices].float().split([head.input_count, 2, 1], 1)

    # A small dataset must not overwrite what a trained head has generalized from a large one.
    learning_rate = 3e-4 if head.is_trained else 3e-3
    if not head.is_trained:
        std, head.mean = torch.std_mean(draw_rows(10 * BATCH_SIZE)[0], 0)
        head.std = std + 1e-3
    optimizer = torch.optim.AdamW(head.parameters(), learning_rate, weight_decay=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, step_count, pct_start=0.1
    )
    for _ in trange(step_count, desc="degradation head", unit="step"):
        cells, targets, weights = draw_rows(BATCH_SIZE)
        # Cells share masks, since drawing one per cell would take as long as the step.
        masks = functional.dropout(cells.new_ones(MASK_COUNT, head.input_count), INPUT_DROPOUT)
        cells = head.mean + (cells - head.mean) * masks.repeat(BATCH_SIZE // MASK_COUNT, 1)
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(head(cells), targets, weights).backward()
        optimizer.step()
        scheduler.step()
