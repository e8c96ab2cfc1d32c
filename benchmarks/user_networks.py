"""Trains three networks that share no code with this package, for `imported_models.py`.

Usage: python benchmarks/user_networks.py DATA_DIRECTORY OUTPUT_DIRECTORY [NAME...]

It needs `transformers`. DATA_DIRECTORY holds the datasets `camvid` and `nyuv2`.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.segmentation import lraspp_mobilenet_v3_large
from tqdm import trange

from uncertainty_perception.data.dataset import open_split

BATCH_SIZE = 8
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Design(NamedTuple):
    create: Callable[[], nn.Module]
    output_key: str
    dataset: str
    size: tuple[int, int]
    step_count: int
    learning_rate: float


def create_segformer() -> nn.Module:
    config = transformers.SegformerConfig(num_labels=11, decoder_hidden_size=128)
    return transformers.SegformerForSemanticSegmentation(config)


def create_dpt() -> nn.Module:
    backbone_config = transformers.Dinov2Config.from_pretrained(
        "facebook/dinov2-small", out_indices=[3, 6, 9, 12], reshape_hidden_states=False
    )
    backbone = transformers.Dinov2Backbone.from_pretrained(
        "facebook/dinov2-small", config=backbone_config, use_kernels=False
    )
    config = transformers.DPTConfig(
        backbone_config=backbone.config, neck_hidden_sizes=[24, 48, 64, 96], fusion_hidden_size=32
    )
    network = transformers.DPTForDepthEstimation(config)
    network.backbone = backbone.requires_grad_(False)
    nn.init.constant_(network.head.head[-2].bias, 2.5)
    return network


DESIGNS = {
    "lraspp": Design(
        lambda: lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=11),
        *("out", "camvid", (320, 240), 220, 4e-3),
    ),
    "segformer": Design(create_segformer, "logits", "camvid", (256, 192), 220, 1e-3),
    "dpt": Design(create_dpt, "predicted_depth", "nyuv2", (224, 168), 200, 2e-3),
}


class SelectOutput(nn.Module):
    def __init__(self, network: nn.Module, key: str) -> None:
        super().__init__()
        self.network, self.key = network, key

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)[self.key]


def normalize_image(rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return (3, H, W) float32, as the networks' own pipeline makes it."""
    resized = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    mean, std = np.array(IMAGENET, np.float32)
    return ((resized / 255 - mean) / std).transpose(2, 0, 1)


def train_network(design: Design, data_directory: Path) -> nn.Module:
    torch.manual_seed(0)
    network, images, targets = SelectOutput(design.create(), design.output_key), [], []
    for example in open_split(data_directory / design.dataset, "train"):
        images.append(normalize_image(example.rgb, design.size))
        target = example.labels if design.dataset == "camvid" else example.depth
        targets.append(cv2.resize(target, design.size, interpolation=cv2.INTER_NEAREST_EXACT))
    images, targets = torch.from_numpy(np.stack(images)), torch.from_numpy(np.stack(targets))
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.1  # the default of 0.01 needs a longer schedule
    optimizer = torch.optim.AdamW(network.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, design.learning_rate, design.step_count, pct_start=0.1
    )
    for step in trange(design.step_count):
        indices, flipped_axes = torch.randint(len(images), (BATCH_SIZE,)), [-1] * (step % 2)
        output, target = (
            network(images[indices].flip(flipped_axes)),
            targets[indices].flip(flipped_axes),
        )
        target = functional.interpolate(target[:, None], output.shape[-2:], mode="nearest-exact")[
            :, 0
        ]
        if target.is_floating_point():
            loss = ((output + 0.01) / target).log()[target > 0].abs().mean()
        else:
            loss = functional.cross_entropy(output, target.long(), ignore_index=255)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return network.eval()


def main() -> None:
    data_directory, output_directory = map(Path, sys.argv[1:3])
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[3:] or DESIGNS:
        network = train_network(DESIGNS[name], data_directory)
        images = torch.zeros(1, 3, *DESIGNS[name].size[::-1])
        torch.onnx.export(network, (images,), output_directory / f"{name}.onnx", verbose=False)


if __name__ == "__main__":
    main()
