"""The forward and backward pass of one batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from uncertainty_perception.model_format.spec import ModelSpec
from uncertainty_perception.networks.decoders import resize_bilinear
from uncertainty_perception.networks.heads import DEPTH_LOG_VARIANCE
from uncertainty_perception.networks.network import Branch
from uncertainty_perception.networks.random_crops import RandomCrops
from uncertainty_perception.networks.upsampler import upsample_cells
from uncertainty_perception.training.augmented_dataset import Batch
from uncertainty_perception.training.config import TrainingConfig
from uncertainty_perception.training.losses import (
    compute_depth_loss,
    compute_depth_structure_loss,
    compute_noisy_softmax,
    compute_segmentation_loss,
)

CLASS_WEIGHT_EXPONENT = -0.25
TEACHER_FEATURE_WEIGHT = 2.0
LOG_VARIANCE_RANGE = (-12.0, 6.0)  # keeps the losses finite


def compute_class_weights(pixel_counts: np.ndarray) -> Tensor:
    """Return (K,) loss weights that favor rare classes, from each class's pixel count."""
    fractions = pixel_counts / max(pixel_counts.sum(), 1)
    return torch.tensor((fractions + 1e-3) ** CLASS_WEIGHT_EXPONENT, dtype=torch.float32)


@dataclass(frozen=True)
class TrainStep:
    """`class_weights` must be on the device of the batches."""

    spec: ModelSpec
    config: TrainingConfig
    class_weights: Tensor

    def backward(self, branch: Branch, batch: Batch, trunk_masks: Tensor) -> Tensor:
        """Accumulate the gradients of `batch` and return its loss, detached.

        Args:
            trunk_masks: (N, `branch.trunk_channels`) dropout masks, one row per image.
        """
        images, attack_step = batch["images"], self.config.adversarial
        (count, height, width, _), divisor = images.shape, self.spec.preprocessing.size_divisor
        crops = RandomCrops.sample(count, (height // divisor, width // divisor), self.config.crop)
        targets = {name: crops(maps) for name, maps in batch.items() if name != "images"}

        def accumulate_gradients(images: Tensor) -> Tensor:
            device = images.device
            with torch.autocast(device.type, torch.bfloat16, _has_bfloat16(device)):
                features, feature_maps = branch.run_trunk_on_crops(crops, images, trunk_masks)
                weights = branch.run_upsampler(crops(images.movedim(3, 1)).movedim(1, 3), features)
            features = features.float()
            loss = self._compute_task_loss(branch, features, weights, targets)
            if branch.distillation_head:
                loss = loss + TEACHER_FEATURE_WEIGHT * branch.distillation_head(
                    features, feature_maps, targets["teacher_features"]
                )
            loss.backward()
            return loss.detach()

        if not attack_step:
            return accumulate_gradients(images)
        images = images.float().requires_grad_()
        loss = accumulate_gradients(images)
        assert images.grad is not None
        accumulate_gradients((images.detach() + attack_step * images.grad.sign()).clamp(0, 255))
        return loss

    def _compute_task_loss(
        self, branch: Branch, features: Tensor, upsampling_weights: Tensor | None, targets: Batch
    ) -> Tensor:
        """Return the sum over the tasks, averaged over the branch's members."""

        def upsample_like(cells: Tensor, target: Tensor) -> Tensor:
            if upsampling_weights is None:
                return resize_bilinear(cells, target.shape[2:])
            return upsample_cells(cells, upsampling_weights)

        # A head reads one grid cell, so a mask per cell trains it equally, with less noise.
        dropped = functional.dropout(features, self.spec.method.dropout)
        unit_masks = dropped.new_ones(len(dropped), branch.member_count * dropped.shape[1])
        outputs, config, losses = branch.run_heads(dropped, unit_masks), self.config, []
        for logits, log_variance in outputs.get("segmentation", []):
            class_targets = targets["class_targets"]
            if log_variance is not None:
                log_variance = log_variance.clamp(*LOG_VARIANCE_RANGE)
            probabilities = compute_noisy_softmax(logits, log_variance)
            probabilities = upsample_like(probabilities, class_targets)
            losses.append(
                compute_segmentation_loss(
                    probabilities, class_targets, self.class_weights, config.soft_iou_weight
                )
            )
        for log_depth, log_variance in outputs.get("depth", []):
            depth, likelihood = targets["depth"], self.spec.method.likelihood
            if log_variance is None:
                log_variance = torch.full_like(log_depth, DEPTH_LOG_VARIANCE)
            moments = torch.cat([log_depth, log_variance.clamp(*LOG_VARIANCE_RANGE)], 1)
            log_depth, log_variance = upsample_like(moments, depth).split(1, 1)
            losses.append(
                config.depth_weight * compute_depth_loss(log_depth, log_variance, depth, likelihood)
                + config.depth_structure_weight * compute_depth_structure_loss(log_depth, depth)
            )
        return torch.stack(losses).sum() / branch.member_count


def _has_bfloat16(device: torch.device) -> bool:
    """Native bfloat16 nearly halves the time, but emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
