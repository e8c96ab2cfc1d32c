"""The module that turns a user's output and feature maps into the outputs of `signature.py`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uncertainty_perception.importing.output_formats import (
    DepthFormat,
    ScoreFormat,
    to_channels_first,
)
from uncertainty_perception.importing.tensor_selection import FeatureTensor, OutputTensor
from uncertainty_perception.model_format.spec import ModelSpec
from uncertainty_perception.networks.decoders import resize_bilinear
from uncertainty_perception.networks.degradation_head import CELL_SIZE, DegradationHead
from uncertainty_perception.networks.heads import Head
from uncertainty_perception.networks.sampler import compute_class_moments, compute_depth_moments
from uncertainty_perception.networks.spectrum import BLOCK_SIZE, TERM_COUNT, BlockSpectrum

MAX_LOG_VARIANCE = 6.0
# By stride. The heads read a map's first channels, which bounds their time.
MAX_CHANNEL_COUNTS = {4: 32, 8: 48, 16: 128, 32: 192}


@dataclass
class FeatureLayout:
    channel_counts: list[int]
    strides: list[int]
    is_transformer: bool = False


class FrameFeatures(NamedTuple):
    """One frame, before any head.

    Attributes:
        values: (1, C, h, w) class scores, or depth in meters, at the size of the user's output.
        blocks: (1, C, rows, columns) logits or log depth, in blocks of at least `BLOCK_SIZE`.
        cells: (1, rows, columns, F) features of each cell of `CELL_SIZE`.
        statistics: (S,) the mean of the deepest feature map.
    """

    values: Tensor
    blocks: Tensor
    cells: Tensor
    statistics: Tensor


class AttachedHeads(nn.Module):
    """Labels and depth are the network's own. The heads only say how uncertain they are.

    The dropout head imitates the network from its features, and its samples' spread is the
    epistemic uncertainty. With ground truth it also predicts the variance of the network's error.
    """

    def __init__(
        self,
        spec: ModelSpec,
        output: OutputTensor,
        output_format: ScoreFormat | DepthFormat,
        features: list[FeatureTensor],
    ) -> None:
        super().__init__()
        self._output, self._format, architecture = output, output_format, spec.architecture
        self.spectrum = BlockSpectrum(CELL_SIZE)
        self._channel_counts = [
            min(feature.channel_count, MAX_CHANNEL_COUNTS[feature.stride]) for feature in features
        ]
        # The spectrum is first, and so stands in for a network without feature maps.
        strides = [BLOCK_SIZE, *(feature.stride for feature in features)]
        self._deepest_index = strides.index(max(strides))
        value_count = len(spec.classes) or 1
        layout = FeatureLayout(
            [TERM_COUNT, *self._channel_counts, value_count, 2 * TERM_COUNT],
            [*strides, CELL_SIZE if spec.classes else BLOCK_SIZE, CELL_SIZE],
        )
        self.degradation_head = DegradationHead(layout, architecture.degradation_head_width)
        self.projection = nn.Linear(self.degradation_head.input_count, architecture.channels)
        width = architecture.segmentation_width if spec.classes else architecture.depth_width
        self.head = Head(architecture.channels, width, value_count, spec.method.aleatoric)

    def extract_features(self, pixels: Tensor, output: Tensor, *maps: Tensor) -> FrameFeatures:
        """`pixels` is (1, 3, H, W) from 0 to 255. `output` and `maps` are the user's tensors."""
        spectrum, extremes = self.spectrum(pixels)
        values, block_shape = to_channels_first(output, self._output), spectrum.shape[2:]
        if isinstance(self._format, ScoreFormat):
            values = self._format.to_scores(values)
            is_finer = values.shape[2] > block_shape[0]
            blocks = resize_bilinear(values, block_shape) if is_finer else values
            blocks = self._format.to_logits(blocks)
        else:
            values = self._format.to_depth(values)
            blocks = resize_bilinear(values, block_shape).log()
        feature_maps = [
            spectrum,
            *(it[:, :count] for it, count in zip(maps, self._channel_counts, strict=True)),
        ]
        cells = self.degradation_head.extract_cell_features([*feature_maps, blocks, extremes])
        statistics = feature_maps[self._deepest_index].mean((0, 2, 3))
        return FrameFeatures(values, blocks, cells, statistics)

    def project_cells(self, cells: Tensor) -> Tensor:
        """Convert (1, rows, columns, F) `cells` to the dropout head's (1, C, rows, columns)."""
        standardized = (cells - self.degradation_head.mean) / self.degradation_head.std
        return self.projection(standardized).relu().permute(0, 3, 1, 2)

    def forward(
        self, masks: Tensor, scales: Tensor, biases: Tensor, tensors: list[Tensor]
    ) -> dict[str, Tensor]:
        """`tensors` are the arguments of `extract_features`."""
        values, blocks, cells, statistics = self.extract_features(*tensors)
        samples = self.head(self.project_cells(cells), masks)
        maps = {
            "feature_statistics": statistics,
            "degradation": self.degradation_head(cells[0]).sigmoid().permute(2, 0, 1),
        }

        def upsample(coarse: Tensor) -> Tensor:
            return resize_bilinear(coarse, values.shape[2:]).reshape(values.shape[2:])

        if isinstance(self._format, DepthFormat):
            _, aleatoric, epistemic = compute_depth_moments(*samples)
            return maps | {
                "depth": values.reshape(values.shape[2:]),
                "log_depth_aleatoric_variance": upsample(aleatoric),
                "log_depth_epistemic_variance": upsample(epistemic),
            }
        scales, biases = (vector.view(-1, 1, 1) for vector in (scales, biases))
        if samples.log_variance is not None:
            log_variance = samples.log_variance.mean(0, keepdim=True)
            blocks = scale_logits(blocks, resize_bilinear(log_variance, blocks.shape[2:]))
        logits = blocks * scales + biases
        probabilities, entropy, _ = compute_class_moments(logits)
        return maps | {
            "class_logits": logits,
            "labels": values.argmax(1).squeeze(0).int(),
            "label_confidence": upsample(probabilities.amax(1, keepdim=True).clamp(max=1)),
            "label_aleatoric": upsample(entropy),
            "label_epistemic": upsample(compute_class_moments(samples.values * scales + biases)[2]),
        }


def scale_logits(logits: Tensor, log_variance: Tensor) -> Tensor:
    """Apply a local temperature. Unlike logit noise, it can raise the confidence too."""
    return logits * torch.exp(-log_variance.clamp(-MAX_LOG_VARIANCE, MAX_LOG_VARIANCE) / 2)
