"""Fits `AttachedHeads` to a user's network, which stays unchanged."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.resize import resize_nearest
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.importing.attached_heads import (
    AttachedHeads,
    FrameFeatures,
    scale_logits,
)
from uncertainty_perception.importing.user_network import NetworkRunner
from uncertainty_perception.model_format.spec import ModelSpec
from uncertainty_perception.networks.heads import HeadOutput
from uncertainty_perception.training.augmented_dataset import AugmentedDataset
from uncertainty_perception.training.degradation_trainer import (
    BatchFeatures,
    DegradationSchedule,
    fit_degradation_head,
)
from uncertainty_perception.training.losses import compute_depth_loss
from uncertainty_perception.training.train_step import LOG_VARIANCE_RANGE

STEP_COUNT, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 500, 512, 3e-3, 0.1
IMITATION_WEIGHT = 10.0  # of the error in log depth, against the likelihood of the variance
BLOCKS_PER_IMAGE, MAX_GROUPS_PER_IMAGE = 600, 24


def fit_heads(
    heads: AttachedHeads,
    runner: NetworkRunner,
    dataset: AugmentedDataset,
    examples: Iterable[Example],
    group_count: int,
) -> np.ndarray:
    """Train `heads` in place, and return the (N, S) feature statistics of clean frames.

    Args:
        runner: It gives the arguments of `AttachedHeads.extract_features`.
        dataset: The images of `examples`, from which `group_count` are corrupted.
    """
    schedule = DegradationSchedule(MAX_GROUPS_PER_IMAGE, group_count, 0, 1)
    extract_batch = partial(_extract_batch, heads, runner, dataset.spec)
    statistics = fit_degradation_head(heads.degradation_head, extract_batch, dataset, [], schedule)
    rows = [
        _sample_blocks(_extract_frame(heads, runner, example.rgb), example, dataset.spec)
        for example in examples
    ]
    _optimize_dropout_head(heads, [*map(torch.cat, zip(*rows, strict=True))], dataset.spec)
    return statistics


@torch.no_grad()
def _extract_frame(heads: AttachedHeads, runner: NetworkRunner, rgb: np.ndarray) -> FrameFeatures:
    return heads.extract_features(*map(torch.from_numpy, runner(rgb)))


def _extract_batch(
    heads: AttachedHeads, runner: NetworkRunner, spec: ModelSpec, images: np.ndarray
) -> BatchFeatures:
    frames = (_extract_frame(heads, runner, rgb)[1:] for rgb in images)
    blocks, cells, statistics = zip(*frames, strict=True)
    maps = torch.cat(blocks)
    predictions = {"segmentation": maps.softmax(1)} if spec.classes else {"depth": maps}
    return BatchFeatures(predictions, torch.cat(cells), torch.stack(statistics))


def _sample_blocks(frame: FrameFeatures, example: Example, spec: ModelSpec) -> list[Tensor]:
    """Return (N, ·) features, outputs and ground truth of random blocks, the labeled first."""
    (_, cell_rows, cell_columns, _), (*_, rows, columns) = frame.cells.shape, frame.blocks.shape
    truth, missing = (
        (example.labels, IGNORE_INDEX) if spec.classes else (example.get_valid_depth(), 0)
    )
    target = torch.full((rows * columns,), float(missing))
    if truth is not None:
        target = torch.from_numpy(resize_nearest(truth, (columns, rows))).flatten().float()
    indices = (torch.rand(len(target)) + (target == missing)).argsort()[:BLOCKS_PER_IMAGE]
    row_indices = (indices // columns + 0.5) * cell_rows / rows
    column_indices = (indices % columns + 0.5) * cell_columns / columns
    cells = frame.cells[0, row_indices.long(), column_indices.long()]
    return [cells.half(), frame.blocks[0].flatten(1).T[indices], target[indices, None]]


def _optimize_dropout_head(heads: AttachedHeads, columns: list[Tensor], spec: ModelSpec) -> None:
    parameters = [*heads.projection.parameters(), *heads.head.parameters()]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEP_COUNT)
    unit_masks = torch.ones(1, spec.architecture.channels)
    for _ in range(STEP_COUNT):
        indices = torch.randint(len(columns[0]), (BATCH_SIZE,))
        cells, *maps = (column[indices][None, None].float() for column in columns)
        outputs, targets = (values.permute(0, 3, 1, 2) for values in maps)
        features = functional.dropout(heads.project_cells(cells), spec.method.dropout)
        compute_loss = _compute_label_loss if spec.classes else _compute_depth_loss
        loss = compute_loss(heads.head(features, unit_masks), outputs, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()


def _compute_label_loss(head_output: HeadOutput, logits: Tensor, labels: Tensor) -> Tensor:
    """The head's values imitate the network, and its variance fits the network to the labels."""
    loss = functional.cross_entropy(head_output.values, logits.softmax(1))
    if head_output.log_variance is None:
        return loss
    scaled = scale_logits(logits, head_output.log_variance)
    return (
        loss
        + functional.cross_entropy(
            scaled, labels[:, 0].long(), reduction="sum", ignore_index=IGNORE_INDEX
        )
        / BATCH_SIZE
    )


def _compute_depth_loss(head_output: HeadOutput, log_depth: Tensor, depth: Tensor) -> Tensor:
    loss = IMITATION_WEIGHT * functional.l1_loss(head_output.values, log_depth)
    if head_output.log_variance is None:
        return loss
    log_variance = head_output.log_variance.clamp(*LOG_VARIANCE_RANGE)
    return loss + compute_depth_loss(log_depth, log_variance, depth, "laplace")
