"""The likelihood losses of Kendall and Gal 2017, and auxiliary losses for each task."""

import math

import torch
from torch import Tensor

from uncertainty_perception.model_format.spec import Likelihood

LOGIT_SAMPLE_COUNT = 4
MIN_CLASS_PIXEL_COUNT = 10  # for a class to count in a batch's soft IoU
SCALE_INVARIANT_WEIGHT, GRADIENT_OFFSETS = 1.5, (1, 4)


def compute_noisy_softmax(
    logits: Tensor, log_variance: Tensor | None, sample_count: int = LOGIT_SAMPLE_COUNT
) -> Tensor:
    """Return the mean softmax of (N, K, H, W) `logits` under Gaussian noise of that variance."""
    if log_variance is None:
        return logits.softmax(1)
    noise = torch.randn(sample_count // 2, *logits.shape, device=logits.device)
    # Antithetic pairs halve the random numbers needed and reduce the estimate's variance.
    noise = torch.cat([noise, -noise]) * torch.exp(log_variance / 2)
    return (logits + noise).softmax(2).mean(0)


def compute_segmentation_loss(
    probabilities: Tensor, targets: Tensor, class_weights: Tensor, soft_iou_weight: float
) -> Tensor:
    """Return the weighted cross-entropy, plus `soft_iou_weight` times (1 - soft mean IoU).

    Args:
        probabilities: (N, K, H, W) predicted class probabilities.
        targets: (N, K, H, W) target probabilities, all 0 at a pixel without a target.
        class_weights: (K,) weights of the cross-entropy.
    """
    axes = (0, 2, 3)
    target_areas = targets.sum(axes)
    log_likelihoods = (targets * (probabilities + 1e-8).log()).sum(axes)
    total_weight = (class_weights * target_areas).sum().clamp(min=1e-6)
    loss = -(class_weights * log_likelihoods).sum() / total_weight
    if soft_iou_weight:
        intersections = (targets * probabilities).sum(axes)
        predicted_areas = (probabilities * targets.sum(1, keepdim=True)).sum(axes)
        ious = intersections / (target_areas + predicted_areas - intersections + 1)
        is_present = target_areas >= MIN_CLASS_PIXEL_COUNT
        loss = loss + soft_iou_weight * _compute_masked_mean(1 - ious, is_present)
    return loss


def compute_depth_loss(
    log_depth: Tensor, log_variance: Tensor, depth: Tensor, likelihood: Likelihood
) -> Tensor:
    """Return the negative log-likelihood of log depth, less its constant, where `depth` > 0."""
    error = _compute_log_error(log_depth, depth) * torch.exp(-log_variance / 2)
    penalty = math.sqrt(2) * error.abs() if likelihood == "laplace" else error * error / 2
    return _compute_masked_mean(penalty + log_variance / 2, depth > 0)


def compute_depth_structure_loss(log_depth: Tensor, depth: Tensor) -> Tensor:
    """Return the scale-invariant and gradient errors of (N, 1, H, W) maps, where `depth` > 0.

    One wrong scale per image dominates the likelihood, which alone therefore gives blurred maps.
    """
    is_valid = depth > 0
    error = _compute_log_error(log_depth, depth) * is_valid
    valid_counts = is_valid.sum((2, 3), keepdim=True).clamp(min=1)
    scale_error = error.sum((2, 3), keepdim=True) / valid_counts
    loss = SCALE_INVARIANT_WEIGHT * _compute_masked_mean((error - scale_error).abs(), is_valid)
    for offset in GRADIENT_OFFSETS:
        for first, second in (
            ((..., slice(offset, None)), (..., slice(-offset))),
            ((..., slice(offset, None), slice(None)), (..., slice(-offset), slice(None))),
        ):
            gradient_error = (error[first] - error[second]).abs()
            loss = loss + _compute_masked_mean(gradient_error, is_valid[first] & is_valid[second])
    return loss


def _compute_log_error(log_depth: Tensor, depth: Tensor) -> Tensor:
    return log_depth - depth.clamp(min=1e-3).log()


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
