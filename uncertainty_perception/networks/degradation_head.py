"""The head that estimates how much corruption has changed the prediction."""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from uncertainty_perception.networks.decoders import resize_bilinear
from uncertainty_perception.networks.spectrum import BLOCK_SIZE, TERM_COUNT, BlockSpectrum

CELL_SIZE = 16  # pixels, where the backbone has no patches of its own
MIN_STRIDE, MAX_CHANNEL_COUNT = 4, 384


class FeatureSource(Protocol):
    """Describes a list of feature maps. A transformer's maps share one grid."""

    channel_counts: list[int]
    strides: list[int]
    is_transformer: bool


class DegradationHead(nn.Module):
    """Reads one grid cell at a time, since with the full frame it overfits the training scenes.

    Its two logits estimate the total variation of the class probabilities, and
    1 - exp(-|change of log depth|). With `has_spectrum_inputs`, it also reads a `BlockSpectrum`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: FeatureSource, width: int, has_spectrum_inputs: bool = False
    ) -> None:
        super().__init__()
        self._strides = [
            CELL_SIZE if backbone.is_transformer else stride for stride in backbone.strides
        ]
        self._has_single_grid = backbone.is_transformer
        self.input_count = 1 + sum(
            min(channels, MAX_CHANNEL_COUNT) * (2 if stride < CELL_SIZE else 1)
            for channels, stride in zip(backbone.channel_counts, self._strides, strict=True)
            if stride >= MIN_STRIDE
        )
        self.spectrum = BlockSpectrum(CELL_SIZE) if has_spectrum_inputs else None
        self.input_count += 4 * TERM_COUNT * has_spectrum_inputs
        self.register_buffer("mean", torch.zeros(self.input_count))
        self.register_buffer("std", torch.ones(self.input_count))
        self.layers = nn.Sequential(
            nn.Linear(self.input_count, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 2),
        )

    @property
    def is_trained(self) -> bool:
        return bool(self.mean.any())

    def copy_task_output(self, source_index: int) -> None:
        """Start the other task's logit from that of `source_index`: 0 is labels, and 1 depth."""
        for values in self.layers[-1].state_dict().values():
            values[1 - source_index] = values[source_index]

    def extract_cell_features(
        self, feature_maps: list[Tensor], images: Tensor | None = None
    ) -> Tensor:
        """Return (N, rows, columns, `input_count`): each cell's features and relative row.

        Args:
            images: (N, H, W, 3) from 0 to 255. Only a head with spectrum inputs needs them.
        """
        parts = []
        for full_map, stride in zip(feature_maps, self._strides, strict=True):
            feature_map = full_map[:, :MAX_CHANNEL_COUNT]
            if stride >= CELL_SIZE:
                parts.append(feature_map)
            elif stride >= MIN_STRIDE:
                parts += _compute_cell_moments(feature_map, stride)
        grid = parts[0].shape[2:]
        if not self._has_single_grid:
            parts[2:] = [resize_bilinear(part, grid) for part in parts[2:]]
        if self.spectrum:
            assert images is not None
            terms, extremes = self.spectrum(images.float().permute(0, 3, 1, 2))
            moments = torch.cat([*_compute_cell_moments(terms, BLOCK_SIZE), extremes], 1)
            parts.append(resize_bilinear(moments, grid))
        rows = torch.ones_like(parts[0][:, :1]).cumsum(2)
        return torch.cat([*parts, (rows - 0.5) / rows[:, :, -1:]], 1).permute(0, 2, 3, 1)

    def forward(self, cells: Tensor) -> Tensor:
        return self.layers((cells - self.mean) / self.std)


def _compute_cell_moments(feature_map: Tensor, stride: int) -> list[Tensor]:
    """Return each channel's mean and log variance within each cell."""
    mean = functional.avg_pool2d(feature_map, CELL_SIZE // stride)
    variance = functional.avg_pool2d(feature_map * feature_map, CELL_SIZE // stride) - mean * mean
    return [mean, (variance.relu() + 1e-3).log()]
