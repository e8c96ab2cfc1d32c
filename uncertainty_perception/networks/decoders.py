"""Decoders from a backbone's feature maps to the one map that the heads read."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from uncertainty_perception.model_format.spec import Architecture
from uncertainty_perception.networks.backbone import Backbone
from uncertainty_perception.networks.random_crops import RandomCrops


def resize_bilinear(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return functional.interpolate(maps, size=size, mode="bilinear", align_corners=False)


def _create_norm(channels: int, is_enabled: bool) -> nn.Module:
    return nn.BatchNorm2d(channels) if is_enabled else nn.Identity()


def _create_convolution(
    input_channels: int,
    output_channels: int,
    kernel_size: int,
    has_norm: bool = True,
    stride: int = 1,
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(
            input_channels,
            output_channels,
            kernel_size,
            stride,
            (kernel_size - 1) // 2,
            bias=not has_norm,
        ),
        _create_norm(output_channels, has_norm),
        nn.ReLU(inplace=True),
    )


class FeaturePyramid(nn.Module):
    """For a hierarchical backbone: each feature map is blended into the next finer one."""

    def __init__(self, backbone: Backbone, architecture: Architecture) -> None:
        super().__init__()
        pairs = zip(backbone.channel_counts, backbone.strides, strict=True)
        channel_counts = [count for count, stride in pairs if stride >= architecture.stride][::-1]
        self.lateral = nn.ModuleList(
            _create_convolution(count, architecture.channels, 1) for count in channel_counts
        )
        self.context = nn.Conv2d(channel_counts[0], architecture.channels, 1)
        self.blend = nn.ModuleList(
            _create_convolution(architecture.channels, architecture.channels, 3)
            for _ in channel_counts
        )

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        features = self.context(feature_maps[-1].mean((2, 3), keepdim=True))
        for index, (lateral, blend) in enumerate(zip(self.lateral, self.blend, strict=True)):
            feature_map = feature_maps[-1 - index]
            coarser = resize_bilinear(features, feature_map.shape[2:]) if index else features
            features = blend(lateral(feature_map) + coarser)
        return features


class TokenDecoder(nn.Module):
    """For a transformer: mixes tokens, splits them into grid cells and adds the image's edges."""

    def __init__(self, backbone: Backbone, architecture: Architecture) -> None:
        super().__init__()
        width, has_norm = architecture.token_width, architecture.batch_norm
        self.cells_per_token = max(round(backbone.strides[0] / architecture.stride), 1)
        self.lateral = nn.ModuleList(
            nn.Conv2d(count, width, 1) for count in backbone.channel_counts
        )
        self.context = nn.Conv2d(sum(backbone.channel_counts), width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 5, padding=2, groups=width),
                _create_norm(width, has_norm),
                nn.Conv2d(width, 2 * width, 1),
                nn.ReLU(inplace=True),
                nn.Conv2d(2 * width, width, 1),
            )
            for _ in range(architecture.token_blocks)
        )
        split = nn.Conv2d(width, architecture.channels * self.cells_per_token**2, 1)
        # A token's cells start equal, or their random differences remain as a checkerboard pattern.
        for values in split.state_dict().values():
            values.copy_(
                values[:: self.cells_per_token**2].repeat_interleave(self.cells_per_token**2, 0)
            )
        self.split = nn.Sequential(_create_norm(width, has_norm), split)
        self.detail = _create_convolution(3, architecture.channels, 4, has_norm, stride=2)
        self.blend = _create_convolution(architecture.channels, architecture.channels, 3, has_norm)

    def forward(
        self, feature_maps: list[Tensor], images: Tensor, crops: RandomCrops | None = None
    ) -> Tensor:
        means = [feature_map.mean((2, 3), keepdim=True) for feature_map in feature_maps]
        tokens = self.context(torch.cat(means, 1))
        if crops:
            images, *feature_maps = map(crops, (images, *feature_maps))
        for lateral, feature_map in zip(self.lateral, feature_maps, strict=True):
            tokens = lateral(feature_map) + tokens
        for block in self.blocks:
            tokens = tokens + block(tokens)
        cells = functional.pixel_shuffle(self.split(tokens), self.cells_per_token)
        detail = self.detail(resize_bilinear(images, (2 * cells.shape[2], 2 * cells.shape[3])))
        return self.blend(detail + cells)
