"""A timm backbone as a feature extractor."""

import hashlib
import logging
import math
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.model_format.spec import Architecture, Preprocessing
from uncertainty_perception.networks.adapters import ADAPTER_KEY_PART, add_adapters
from uncertainty_perception.networks.feature_cache import save_tensors_atomically

TRANSFORMER_FEATURE_MAP_COUNT = 4
TRANSFORMER_PIXEL_COUNT = 448 * 336
FIRST_LAYER_PREFIXES = ("conv_stem.", "bn1.", "blocks.0.")


class BackboneInfo(NamedTuple):
    """`patch_size` is None unless all blocks work on one grid of patches, as in a ViT."""

    patch_size: int | None
    options: dict[str, Any]
    preprocessing: Preprocessing


@cache
def get_backbone_info(name: str) -> BackboneInfo:
    """Return the properties of the timm model `name`, without downloading its weights."""
    try:
        model: Any = timm.create_model(name)
        strides = [entry["reduction"] for entry in model.feature_info]
    except (RuntimeError, AttributeError) as error:
        raise PerceptionError(
            f"'{name}' is not a timm backbone with feature maps: {error}"
        ) from None
    pretrained_config, options = model.pretrained_cfg, {}
    preprocessing = Preprocessing(mean=pretrained_config["mean"], std=pretrained_config["std"])
    patch = strides[0] if len(set(strides)) == 1 else None
    if patch:
        numerators = range(1, TRANSFORMER_FEATURE_MAP_COUNT + 1)
        block_indices = {
            math.ceil(numerator * len(strides) / TRANSFORMER_FEATURE_MAP_COUNT) - 1
            for numerator in numerators
        }
        options["out_indices"] = sorted(block_indices)
        preprocessing = preprocessing.replace(
            pixel_count=TRANSFORMER_PIXEL_COUNT, size_divisor=patch
        )
    if hasattr(model, "dynamic_img_size"):
        options["dynamic_img_size"] = True  # type: ignore[assignment]
    # Windowed attention, as in Swin, does not export in reasonable time unless the size is fixed.
    if pretrained_config.get("fixed_input_size") and not (patch and "dynamic_img_size" in options):
        preprocessing = preprocessing.replace(fixed_size=pretrained_config["input_size"][:0:-1])
    return BackboneInfo(patch, options, preprocessing)


class Backbone(nn.Module):
    """With `feature_cache_directory` set, a frozen backbone computes each image only once."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, architecture: Architecture, preprocessing: Preprocessing, pretrained: bool
    ) -> None:
        super().__init__()
        name = architecture.backbone
        self.name, self.is_transformer = name, get_backbone_info(name).patch_size is not None
        self.feature_cache_directory: Path | None = None
        for buffer_name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(
                buffer_name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False
            )
        self.layers = _create_timm_model(name, pretrained)
        self._has_adapters = architecture.adapter_rank > 0
        if self._has_adapters:
            add_adapters(self.layers, architecture.adapter_rank)
        feature_info: Any = self.layers.feature_info
        self.channel_counts: list[int] = feature_info.channels()
        self.strides: list[int] = feature_info.reduction()

    def select_trainable_parameters(self, freeze: bool) -> None:
        """Train nothing with `freeze`; otherwise the adapters, or all but the first layers.

        The first layers suit any camera, and cost the most to train.
        """
        for name, parameter in self.layers.named_parameters():
            is_trainable = (
                ADAPTER_KEY_PART in name
                if self._has_adapters
                else not name.startswith(FIRST_LAYER_PREFIXES)
            )
            parameter.requires_grad_(is_trainable and not freeze)
        if freeze:
            self.eval()

    def normalize(self, images: Tensor) -> Tensor:
        return (images.float().permute(0, 3, 1, 2) - self.mean) / self.std

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return (N, C, h, w) feature maps, earliest first, of (N, H, W, 3) images in 0..255."""
        if self.feature_cache_directory is None:
            return self._compute_feature_maps(images)
        cached = [self._load_or_compute(image, self.feature_cache_directory) for image in images]
        return [
            torch.stack([values.float() for values in feature_map])
            .to(images.device)
            .permute(0, 3, 1, 2)
            for feature_map in zip(*cached, strict=True)
        ]

    def _compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        feature_maps = self.layers(self.normalize(images))
        if self.is_transformer:
            tokens = (feature_map.permute(0, 2, 3, 1) for feature_map in feature_maps)
            feature_maps = [functional.layer_norm(values, values.shape[-1:]) for values in tokens]
        if self.is_transformer or getattr(self.layers, "output_fmt", "") == "NHWC":
            feature_maps = [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        return feature_maps

    @torch.no_grad()
    def _load_or_compute(self, image: Tensor, directory: Path) -> list[Tensor]:
        key = hashlib.sha256(repr((self.name, tuple(image.shape))).encode())
        key.update(image.float().cpu().numpy().tobytes())
        path = directory / f"{key.hexdigest()[:32]}.safetensors"
        if not path.exists():
            feature_maps = enumerate(self._compute_feature_maps(image[None]))
            save_tensors_atomically(
                {str(n): feature_map[0].permute(1, 2, 0).half() for n, feature_map in feature_maps},
                path,
            )
        return [feature_map for _, feature_map in sorted(load_file(path).items())]


def _create_timm_model(name: str, pretrained: bool) -> nn.Module:
    logging.getLogger("timm").setLevel(logging.ERROR)  # it warns of the unused classifier
    options = get_backbone_info(name).options
    try:
        return timm.create_model(name, pretrained, features_only=True, **options)
    except Exception as error:  # the hub's client raises many types
        raise PerceptionError(
            f"cannot download the backbone {name} from the model hub ({type(error).__name__}): "
            "go online, or use a model that is bundled with its backbone, such as --model indoor"
        ) from None
