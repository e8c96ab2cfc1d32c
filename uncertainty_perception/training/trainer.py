"""The optimization loop: epochs, learning rates and checkpoints."""

import logging
import math
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from uncertainty_perception.backends.inputs import draw_channel_masks
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.networks.backbone import get_backbone_info
from uncertainty_perception.networks.network import Network
from uncertainty_perception.training.augmentation import (
    NARROW_ZOOM_RANGE,
    WIDE_ZOOM_RANGE,
    ZoomRange,
)
from uncertainty_perception.training.augmented_dataset import AugmentedDataset
from uncertainty_perception.training.config import TrainingConfig
from uncertainty_perception.training.train_step import TrainStep

# Backbone learning rates, as fractions of `TrainingConfig.learning_rate`.
CONVOLUTIONAL_RATE_FACTOR, ADAPTER_RATE_FACTOR, LAST_BLOCK_RATE_FACTOR = 0.4, 0.3, 0.05
LAYER_DECAY = 0.8  # from each block of a transformer to the one before it
MAX_GRADIENT_NORM = 5.0
MAX_CHECKPOINT_TIME_FRACTION = 0.03

logger = logging.getLogger(__name__)


class Phase(NamedTuple):
    """A part of training. Its duration and learning rate are fractions of the configured ones."""

    name: str
    duration_factor: float
    learning_rate_factor: float
    zoom_range: ZoomRange
    uses_batch_statistics: bool
    config_overrides: dict[str, float]


MAIN_PHASE = Phase("training", 1, 1, WIDE_ZOOM_RANGE, True, {})
# Batch statistics disturb each image's depth scale, so training ends with the running statistics.
FROZEN_BATCH_NORM_PHASE = Phase(
    "finishing", 0.04, 1 / 8, NARROW_ZOOM_RANGE, False, {"crop": 1, "depth_weight": 1}
)
PHASES = (MAIN_PHASE, FROZEN_BATCH_NORM_PHASE)


class Schedule:
    """The progress of a phase, by steps or, with `TrainingConfig.minutes`, by time."""

    def __init__(self, config: TrainingConfig, phase: Phase, steps_per_epoch: int) -> None:
        self.step_count, self._elapsed_seconds = 0, 0.0
        self._last_timestamp: float | None = None
        self._max_seconds = 60 * phase.duration_factor * config.minutes if config.minutes else None
        epoch_count = math.ceil(phase.duration_factor * config.epochs)
        self.max_step_count = None if config.minutes else epoch_count * steps_per_epoch

    @property
    def progress(self) -> float:
        if self._max_seconds:
            return self._elapsed_seconds / self._max_seconds
        return self.step_count / self.max_step_count if self.max_step_count else 1.0

    @property
    def learning_rate_factor(self) -> float:
        """A short warm-up, then a linear decay to zero."""
        return min(0.02 + self.progress / 0.03, 1 - self.progress)

    def step(self) -> None:
        """Count a finished step. The clock starts after the first, which selects GPU kernels."""
        timestamp = time.monotonic()
        self._elapsed_seconds += timestamp - (self._last_timestamp or timestamp)
        self.step_count, self._last_timestamp = self.step_count + 1, timestamp

    def state_dict(self) -> dict[str, Any]:
        return {"step_count": self.step_count, "elapsed_seconds": self._elapsed_seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step_count, self._elapsed_seconds = state["step_count"], state["elapsed_seconds"]


class Checkpoint:
    """Saves and restores the state dictionaries of `components`. Without `path` it does nothing."""

    def __init__(self, path: Path | None, **components: Any) -> None:
        self._path, self._components, self._next_timestamp = path, components, -math.inf

    def restore(self) -> None:
        if self._path and self._path.exists():
            states = torch.load(self._path, map_location="cpu", weights_only=True)
            for name, component in self._components.items():
                component.load_state_dict(states[name])

    def save(self, force: bool) -> None:
        """Save, unless that would take more than `MAX_CHECKPOINT_TIME_FRACTION` of the time."""
        start = time.monotonic()
        if self._path and (force or start >= self._next_timestamp):
            partial_path = self._path.with_suffix(".part")
            states = {name: component.state_dict() for name, component in self._components.items()}
            torch.save(states, partial_path)
            partial_path.replace(self._path)
            self._next_timestamp = start + (time.monotonic() - start) / MAX_CHECKPOINT_TIME_FRACTION


def train_network(
    network: Network,
    dataset: AugmentedDataset,
    class_weights: Tensor,
    config: TrainingConfig,
    phase: Phase,
    checkpoint_path: Path | None = None,
) -> None:
    """Train `network` in place on `dataset.device`, resuming from `checkpoint_path` if it exists.

    Raises:
        PerceptionError: If the loss is not finite.
    """
    device, config = dataset.device, config.replace(**phase.config_overrides)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.train(phase.uses_batch_statistics and not config.trains_only_depth_head)
    optimizer = _create_optimizer(network, config)
    train_step = TrainStep(network.spec, config, class_weights.to(device))
    steps_per_epoch = dataset.count_steps_per_epoch(config)
    schedule = Schedule(config, phase, steps_per_epoch)
    checkpoint = Checkpoint(
        checkpoint_path, network=network, optimizer=optimizer, schedule=schedule
    )
    checkpoint.restore()
    if 0 < schedule.progress < 1:
        logger.warning("Resuming after epoch %d.", schedule.step_count // steps_per_epoch)

    total, initial = schedule.max_step_count, schedule.step_count
    with tqdm(desc=phase.name, total=total, initial=initial, unit="step") as progress_bar:
        while schedule.progress < 1:
            # Seeded by epoch, so that a resumed run equals an uninterrupted one.
            epoch, losses = schedule.step_count // steps_per_epoch, []
            rng = np.random.default_rng([config.seed, epoch, phase.uses_batch_statistics])
            torch.manual_seed(int(rng.integers(2**31)))
            # Each branch has its own order and its own augmentations.
            epochs = [
                dataset.generate_epoch(config, phase.zoom_range, rng) for _ in network.branches
            ]
            for batches in zip(*epochs, strict=True):
                factor = phase.learning_rate_factor * schedule.learning_rate_factor
                for group in optimizer.param_groups:
                    group["lr"] = factor * group["peak_lr"]
                optimizer.zero_grad()
                for branch, batch in zip(network.branches, batches, strict=True):
                    rate = network.spec.method.trunk_dropout
                    masks = draw_channel_masks(rng, config.batch_size, branch.trunk_channels, rate)
                    trunk_masks = torch.from_numpy(masks).to(device, non_blocking=True)
                    losses.append(train_step.backward(branch, batch, trunk_masks))
                    torch.nn.utils.clip_grad_norm_(branch.parameters(), MAX_GRADIENT_NORM)
                optimizer.step()
                schedule.step()
                progress_bar.update()
                if schedule.progress >= 1:
                    break
            loss = torch.stack(losses).mean().item()
            if not math.isfinite(loss):
                raise PerceptionError(
                    f"the loss of epoch {epoch + 1} is {loss}, expected a finite value: "
                    f"use a --learning-rate below {config.learning_rate:g}"
                )
            progress_bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            checkpoint.save(force=schedule.progress >= 1)
    network.eval()


def _create_optimizer(network: Network, config: TrainingConfig) -> torch.optim.Optimizer:
    for branch in network.branches:
        branch.backbone.select_trainable_parameters(config.freeze)
        if config.trains_only_depth_head:
            branch.requires_grad_(False).heads["depth"].requires_grad_()
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            learning_rate = config.learning_rate * _get_learning_rate_factor(network, name)
            weight_decay = config.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((learning_rate, weight_decay), []).append(parameter)
    options = [
        {"params": parameters, "peak_lr": learning_rate, "weight_decay": weight_decay}
        for (learning_rate, weight_decay), parameters in groups.items()
    ]
    return torch.optim.AdamW(options, betas=(0.9, 0.99), fused=True)


def _get_learning_rate_factor(network: Network, parameter_name: str) -> float:
    backbone = network.branches[0].backbone
    if ".backbone." not in parameter_name:
        return 1.0
    if network.spec.architecture.adapter_rank:
        return ADAPTER_RATE_FACTOR
    if not backbone.is_transformer:
        return CONVOLUTIONAL_RATE_FACTOR
    block = re.search(r"\.blocks\.(\d+)\.", parameter_name)
    last_block_index = get_backbone_info(backbone.name).options["out_indices"][-1]
    distance = last_block_index - (int(block[1]) if block else -1)
    return LAST_BLOCK_RATE_FACTOR * LAYER_DECAY**distance
