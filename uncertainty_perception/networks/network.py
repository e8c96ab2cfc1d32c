"""Trunks, and a head for each task and member that takes a batch of dropout masks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from uncertainty_perception.model_format.spec import ModelSpec
from uncertainty_perception.networks.backbone import Backbone
from uncertainty_perception.networks.decoders import FeaturePyramid, TokenDecoder
from uncertainty_perception.networks.degradation_head import DegradationHead
from uncertainty_perception.networks.heads import Head, HeadOutput
from uncertainty_perception.networks.random_crops import RandomCrops
from uncertainty_perception.networks.upsampler import Upsampler

MIN_DROPOUT_CHANNEL_COUNT = 16  # a layer with fewer inputs, such as the first, has no dropout


class Branch(nn.Module):
    """A trunk, which is a backbone and a decoder, and the heads of the members that share it.

    Segmentation heads give logits; depth heads, log meters in the training camera.
    """

    def __init__(self, spec: ModelSpec, backbone: Backbone, member_count: int) -> None:
        super().__init__()
        architecture, self.member_count = spec.architecture, member_count
        self.backbone = backbone
        self.decoder = (TokenDecoder if backbone.is_transformer else FeaturePyramid)(
            backbone, architecture
        )
        tasks = {"segmentation": (architecture.segmentation_width, len(spec.classes))}
        tasks["depth"] = (architecture.depth_width, int(spec.training_camera is not None))
        self.heads = nn.ModuleDict(
            {
                task: nn.ModuleList(
                    Head(
                        architecture.channels,
                        width,
                        values,
                        spec.method.aleatoric,
                        architecture.has_row_inputs and task == "depth",
                    )
                    for _ in range(member_count)
                )
                for task, (width, values) in tasks.items()
                if values
            }
        )
        self.upsampler = Upsampler(architecture) if architecture.upsampler_width else None
        self.distillation_head: nn.Module | None = None
        self._dropout_layers = list(self._find_weight_layers()) if spec.method.trunk_dropout else []
        self.trunk_channels = sum(layer.weight.shape[1] for layer in self._dropout_layers)

    def run_trunk(
        self, images: Tensor, masks: Tensor, feature_maps: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the decoder's output and the feature maps, for (N, H, W, 3) images.

        `masks` is (N, `trunk_channels`). Given `feature_maps`, the backbone is skipped.
        """
        with self._apply_trunk_dropout(masks):
            feature_maps = feature_maps or self.backbone(images)
            return self.decoder(feature_maps, self.backbone.normalize(images)), feature_maps

    def run_trunk_on_crops(
        self, crops: RandomCrops, images: Tensor, masks: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Run the trunk on crops. A transformer reads full images, as its feature cache does."""
        if not self.backbone.is_transformer:
            return self.run_trunk(crops(images.movedim(3, 1)).movedim(1, 3), masks)
        with self._apply_trunk_dropout(masks):
            feature_maps = self.backbone(images)
            return self.decoder(feature_maps, self.backbone.normalize(images), crops), feature_maps

    def run_upsampler(self, images: Tensor, features: Tensor) -> Tensor | None:
        """Return the weights for `upsample_cells`, or None if upsampling is bilinear."""
        return self.upsampler(features, self.backbone.normalize(images)) if self.upsampler else None

    def run_heads(self, features: Tensor, masks: Tensor) -> dict[str, list[HeadOutput]]:
        """Return every member's output for each task. `masks` is (T, members × channels)."""
        split_masks = masks.chunk(self.member_count, -1)
        return {
            task: [head(features, mask) for head, mask in zip(heads, split_masks, strict=True)]  # type: ignore[call-overload]
            for task, heads in self.heads.items()
        }

    def _find_weight_layers(self) -> Iterator[nn.Conv2d | nn.Linear]:
        for layer in (*self.backbone.modules(), *self.decoder.modules()):
            is_dense = isinstance(layer, nn.Linear) or getattr(layer, "groups", 0) == 1
            if (
                isinstance(layer, nn.Conv2d | nn.Linear)
                and is_dense
                and layer.weight.shape[1] >= MIN_DROPOUT_CHANNEL_COUNT
            ):
                yield layer

    @contextmanager
    def _apply_trunk_dropout(self, masks: Tensor) -> Iterator[None]:
        """Apply dropout before every weight layer, by hooks, which work for any timm model."""
        channel_counts = [layer.weight.shape[1] for layer in self._dropout_layers]
        with ExitStack() as hooks:
            split_masks = masks.split(channel_counts, -1) if channel_counts else ()
            for layer, mask in zip(self._dropout_layers, split_masks, strict=True):
                hooks.enter_context(layer.register_forward_pre_hook(partial(_apply_mask, mask)))
            yield


def _apply_mask(mask: Tensor, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    values = inputs[0]
    if isinstance(layer, nn.Conv2d):
        return values * mask[:, :, None, None]
    return (values.reshape(mask.shape[0], -1, mask.shape[1]) * mask[:, None]).reshape(values.shape)


class Network(nn.Module):
    """One branch, or one per member of a network ensemble. `degradation_head` reads the last."""

    def __init__(self, spec: ModelSpec, pretrained: bool = False) -> None:
        super().__init__()
        self.spec = spec
        architecture, method = spec.architecture, spec.method
        count = method.member_count if method.ensemble == "networks" else 1
        backbones = [
            Backbone(architecture, spec.preprocessing, pretrained or architecture.use_hub_weights)
            for _ in range(1 if architecture.use_hub_weights else count)
        ]
        self.branches = [
            Branch(spec, backbones[index % len(backbones)], method.member_count // count)
            for index in range(count)
        ]
        for index, branch in enumerate(self.branches):
            self.add_module(f"branch{index}", branch)
        self.trunk_channels = sum(branch.trunk_channels for branch in self.branches)
        self.degradation_head = (
            DegradationHead(
                backbones[-1], architecture.degradation_head_width, architecture.has_spectrum_inputs
            )
            if architecture.degradation_head_width
            else None
        )

    @contextmanager
    def use_feature_cache(self, directory: Path | None) -> Iterator[None]:
        """Cache the features of the backbones, which must be frozen and equal, in the context."""
        previous_directory = self.branches[0].backbone.feature_cache_directory
        try:
            for branch in self.branches:
                branch.backbone.feature_cache_directory = directory
            yield
        finally:
            for branch in self.branches:
                branch.backbone.feature_cache_directory = previous_directory

    def split_masks(
        self, masks: Tensor, trunk_masks: Tensor
    ) -> Iterator[tuple[Branch, Tensor, Tensor]]:
        """Yield each branch with its columns of `masks` and of `trunk_masks`."""
        count = len(self.branches)
        trunks = trunk_masks.chunk(count, -1) if self.trunk_channels else [trunk_masks] * count
        return zip(self.branches, masks.chunk(count, -1), trunks, strict=True)


def select_torch_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
