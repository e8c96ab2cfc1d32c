"""The exported module: one trunk pass, all samples as one batch, and their moments."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uncertainty_perception.model_format.spec import MAP_STRIDE
from uncertainty_perception.networks.decoders import resize_bilinear
from uncertainty_perception.networks.degradation_head import MAX_CHANNEL_COUNT
from uncertainty_perception.networks.heads import HeadOutput
from uncertainty_perception.networks.network import Network
from uncertainty_perception.networks.upsampler import arrange_pixels, mix_neighbors, upsample_cells

STATISTICS_MAP_COUNT, STATISTICS_CHANNEL_COUNT = 4, 128
DEPTH_MAP_NAMES = ("depth", "log_depth_aleatoric_variance", "log_depth_epistemic_variance")


def compute_class_logits(logits: Tensor, log_variance: Tensor | None) -> Tensor:
    """Return logits whose softmax approximates the mean under logit noise (MacKay's probit)."""
    if log_variance is None:
        return logits
    return logits * torch.rsqrt(1 + math.pi / 8 * log_variance.exp())


def compute_class_moments(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean probabilities, expected entropy and mutual information over axis 0."""
    # Not softmax: the runtime would move the classes last, and then work a cell at a time.
    shifted_logits = logits - logits.amax(1, keepdim=True)
    weights = shifted_logits.exp()
    normalizer = _sum_over_classes(weights)
    probabilities = weights / normalizer
    aleatoric = _average_over_samples(
        normalizer.log() - _sum_over_classes(probabilities * shifted_logits)
    )
    # As a product, since the runtime's own mean over few large rows is five times slower.
    sample_weights = logits.new_ones(1, logits.shape[0]) / logits.shape[0]
    mean = (sample_weights @ probabilities.flatten(1)).unflatten(1, logits.shape[1:])
    total = -_sum_over_classes(mean * mean.clamp(min=1e-12).log())
    return mean, aleatoric.relu(), (total - aleatoric).relu()


def compute_depth_moments(
    log_depth: Tensor, log_variance: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the mean predicted variance and the variance of the means over axis 0."""
    mean = _average_over_samples(log_depth)
    aleatoric = 0 * mean if log_variance is None else _average_over_samples(log_variance.exp())
    return mean, aleatoric, _average_over_samples(_square(log_depth - mean))


def _sum_over_classes(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True)


def _average_over_samples(values: Tensor) -> Tensor:
    return values.mean(0, keepdim=True)


def _square(values: Tensor) -> Tensor:
    return values * values  # square() exports as Pow, which is far slower


def compute_channel_statistics(feature_maps: list[Tensor], strides: list[int]) -> Tensor:
    """Return each channel's mean and log std, for models without a degradation head."""
    statistics = []
    for feature_map, stride in zip(feature_maps[:STATISTICS_MAP_COUNT], strides, strict=False):
        # The margin is excluded, since a thin border around the image is not a shift.
        margin = max(16 // stride, 1)
        inside = feature_map[:, :, margin:-margin, margin:-margin] if stride <= 16 else feature_map
        values = inside[:, :STATISTICS_CHANNEL_COUNT].flatten(2).flatten(0, 1)
        mean = values.mean(1, keepdim=True)
        log_std = (_square(values - mean).mean(1) + 1e-3).log() / 2
        statistics += [moment.view(feature_map.shape[0], -1) for moment in (mean, log_std)]
    return torch.cat(statistics, 1).mean(0)


class Samples(NamedTuple):
    """Each task's samples, with the last branch's feature maps and upsampling weights."""

    outputs: dict[str, HeadOutput]
    feature_maps: list[Tensor]
    upsampling_weights: Tensor | None


def upsample_to_output(cells: Tensor, image: Tensor, weights: Tensor | None) -> Tensor:
    """Convert (1, C, rows, columns) `cells` to the (C, h, w) maps of an (H, W, 3) image."""
    if weights is not None:
        return upsample_cells(cells, weights[:1]).squeeze(0)
    size = (image.shape[0] // MAP_STRIDE, image.shape[1] // MAP_STRIDE)
    return resize_bilinear(cells, size).squeeze(0)


def select_labels(scores: Tensor, image: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the (h, w) labels of upsampled (1, K, rows, columns) `scores`, and their scores."""
    if weights is None:
        maps = upsample_to_output(scores, image, None)
        labels = maps.argmax(0, keepdim=True)
        top_scores = maps.gather(0, labels)
    else:  # only the winners are arranged as a map, which saves two copies of every class
        pixels = mix_neighbors(scores, weights[:1])
        labels = pixels.argmax(4, keepdim=True)
        top_scores = arrange_pixels(pixels.gather(4, labels)).squeeze(3)
        labels = arrange_pixels(labels.int()).squeeze(3)
    return labels.squeeze(0).int(), top_scores.squeeze(0).clamp(max=1)


def _concatenate_members(members: list[HeadOutput]) -> HeadOutput:
    variances = [member.log_variance for member in members if member.log_variance is not None]
    values = torch.cat([member.values for member in members])
    return HeadOutput(values, torch.cat(variances) if variances else None)


class Sampler(nn.Module):
    """With `float16_trunk`, the trunk runs in float16, and all that follows it in float32."""

    def __init__(self, network: Network, float16_trunk: bool = False) -> None:
        super().__init__()
        self.network, self.float16_trunk = network, float16_trunk

    def forward(
        self, image: Tensor, masks: Tensor, trunk_masks: Tensor, scales: Tensor, biases: Tensor
    ) -> dict[str, Tensor]:
        """Return the graph's outputs for an (H, W, 3) image and one row of masks per sample."""
        return self.reduce(image, self.sample(image, masks, trunk_masks), scales, biases)

    def reduce(
        self, image: Tensor, samples: Samples, scales: Tensor, biases: Tensor
    ) -> dict[str, Tensor]:
        outputs, feature_maps, weights = samples
        maps = {"feature_statistics": self.compute_statistics(feature_maps)}
        if head := self.network.degradation_head:
            cells = head.extract_cell_features(
                [feature_map[:1] for feature_map in feature_maps], image.float().unsqueeze(0)
            ).squeeze(0)
            maps["degradation"] = head(cells).sigmoid().permute(2, 0, 1)
        moments: dict[str, Tensor] = {}  # upsampled together
        if "segmentation" in outputs:
            scales, biases = (vector.view(-1, 1, 1) for vector in (scales, biases))
            maps["class_logits"] = logits = (
                compute_class_logits(*outputs["segmentation"]) * scales + biases
            )
            if weights is not None:
                maps["upsampling_weights"] = weights[0].float()
            mean, *entropies = compute_class_moments(logits)
            maps["labels"], maps["label_confidence"] = select_labels(mean, image, weights)
            moments |= zip(("label_aleatoric", "label_epistemic"), entropies, strict=True)
        if "depth" in outputs:
            moments |= zip(DEPTH_MAP_NAMES, compute_depth_moments(*outputs["depth"]), strict=True)
        upsampled = upsample_to_output(torch.cat([*moments.values()], 1), image, weights)
        maps |= zip(moments, upsampled, strict=True)
        if "depth" in maps:
            maps["depth"] = maps["depth"].exp()
        return maps

    def compute_statistics(self, feature_maps: list[Tensor]) -> Tensor:
        """Return the baseline's (C,) features: only the scene type, given a degradation head."""
        if self.network.degradation_head:
            return feature_maps[:STATISTICS_MAP_COUNT][-1][:, :MAX_CHANNEL_COUNT].mean((0, 2, 3))
        return compute_channel_statistics(feature_maps, self.network.branches[-1].backbone.strides)

    def sample(self, image: Tensor, masks: Tensor, trunk_masks: Tensor) -> Samples:
        images = image.float().unsqueeze(0)  # TensorRT only casts uint8
        if self.network.trunk_channels:
            images = images.expand(masks.shape[0], -1, -1, -1)
        return self._run_members(images, masks, trunk_masks)

    @torch.no_grad()
    def predict_without_dropout(
        self, images: Tensor, upsample: bool = False
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Return each task's mean over the members, and the feature maps, for (N, H, W, 3) images.

        The means are (N, K, rows, columns) class probabilities and (N, 1, rows, columns) log depth.
        With `upsample`, they pass through the network's upsampler, if it has one.
        """
        spec, count = self.network.spec, len(images)
        masks, trunk_masks = (
            torch.ones(count, width, device=images.device)
            for width in (
                spec.method.member_count * spec.architecture.channels,
                self.network.trunk_channels,
            )
        )
        outputs, feature_maps, weights = self._run_members(
            images.float(), masks, trunk_masks, upsample
        )
        maps = {task: output.values for task, output in outputs.items()}
        if "segmentation" in outputs:
            maps["segmentation"] = compute_class_logits(*outputs["segmentation"]).softmax(1)
        means = {task: values.unflatten(0, (-1, count)).mean(0) for task, values in maps.items()}
        if weights is not None:
            means = {task: upsample_cells(cells, weights) for task, cells in means.items()}
        return means, feature_maps

    def _run_members(
        self, images: Tensor, masks: Tensor, trunk_masks: Tensor, upsample: bool = True
    ) -> Samples:
        network = self.network
        shares_backbone = network.spec.architecture.use_hub_weights and not network.trunk_channels
        members: dict[str, list[HeadOutput]] = {}
        autocast = partial(
            torch.autocast, images.device.type, torch.half, self.float16_trunk, cache_enabled=False
        )
        feature_maps = None
        for branch, branch_masks, branch_trunk_masks in network.split_masks(masks, trunk_masks):
            shared_maps = feature_maps if shares_backbone else None
            with autocast():
                features, feature_maps = branch.run_trunk(images, branch_trunk_masks, shared_maps)
            for task, outputs in branch.run_heads(features.float(), branch_masks).items():
                members.setdefault(task, []).extend(outputs)
        assert feature_maps
        with autocast():
            weights = branch.run_upsampler(images, features) if upsample else None
        mixtures = {task: _concatenate_members(outputs) for task, outputs in members.items()}
        return Samples(mixtures, [feature_map.float() for feature_map in feature_maps], weights)
