"""The clean frames from which the alarm's thresholds are set."""

import math
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from uncertainty_perception.data.domain_randomization import randomize_domain
from uncertainty_perception.training.augmented_dataset import AugmentedDataset, SampleKey

MAX_AUGMENTATION_COUNT = 10


def generate_baseline_images(
    dataset: AugmentedDataset,
    rows: np.ndarray,
    frame_count: int,
    seed: int,
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield each image unaugmented (with True), then augmented, then domain-randomized.

    Args:
        rows: (N, 2) store indices and rows of the images.
        frame_count: About this many frames are yielded, besides the domain-randomized ones.
    """
    rng = np.random.default_rng(seed)
    selected = rng.permutation(rows)[:frame_count].tolist()
    max_repeats = dataset.augmentation_count or MAX_AUGMENTATION_COUNT
    repeats = min(math.ceil(frame_count / len(selected)), max_repeats)
    randomized_count = max(repeats // 3, 1) if dataset.augmentation_count else -(-repeats // 2)
    for store_index, row in tqdm(selected, desc="baseline", unit="image"):
        images = dataset.build_images(
            [SampleKey(store_index, row, index) for index in range(repeats)]
        )
        for augmentation_index, image in enumerate(images):
            yield image, augmentation_index == 0
        source = dataset.stores[store_index].tensors["images"][row].cpu().numpy()
        for _ in range(randomized_count):
            yield randomize_domain(source, dataset.input_sizes[store_index], rng), False
