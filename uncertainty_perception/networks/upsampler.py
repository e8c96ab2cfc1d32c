"""Upsampling of grid cells along the image's edges.

Each output pixel is a convex combination of the 3 × 3 nearest cells, as in RAFT (Teed and Deng
2020). The weights do not depend on the dropout masks, so they are computed once per frame, and a
combination of probabilities or variances is again valid.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from uncertainty_perception.model_format.spec import Architecture
from uncertainty_perception.networks.decoders import resize_bilinear

NEIGHBOR_OFFSETS = [(row, column) for row in range(3) for column in range(3)]
EMBEDDING_WIDTH = 16
MIN_INITIAL_WEIGHT = 0.01  # so that every neighbor gets a gradient


class Upsampler(nn.Module):
    """Predicts the weights. Before training they approximate bilinear interpolation."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, self._factor = architecture.upsampler_width, architecture.upsampling_factor
        self.embed = nn.Sequential(
            nn.Conv2d(3, EMBEDDING_WIDTH, 4, 2, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(EMBEDDING_WIDTH, EMBEDDING_WIDTH, 3, padding=1),
        )
        self.feature_projection = nn.Conv2d(architecture.channels, width, 1)
        self.embedding_projection = nn.Conv2d(EMBEDDING_WIDTH, width, self._factor, self._factor)
        self.mix = nn.Sequential(
            nn.ReLU(inplace=True), nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True)
        )
        self.output = nn.Linear(width, (EMBEDDING_WIDTH + self._factor**2) * len(NEIGHBOR_OFFSETS))
        with torch.no_grad():
            self.output.weight.mul_(0.1)
            biases = self.output.bias.zero_().view(-1, len(NEIGHBOR_OFFSETS))
            biases[EMBEDDING_WIDTH:] = _compute_bilinear_weights(self._factor).log()

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        """Return (N, rows, columns, factor², 9) weights, for normalized (N, 3, H, W) `images`."""
        (rows, columns), factor = features.shape[2:], self._factor
        embeddings = self.embed(resize_bilinear(images, (2 * factor * rows, 2 * factor * columns)))
        hidden = self.mix(self.feature_projection(features) + self.embedding_projection(embeddings))
        outputs = self.output(hidden.permute(0, 2, 3, 1)).unflatten(3, (-1, len(NEIGHBOR_OFFSETS)))
        # A cell predicts, for each neighbor, the appearance of the pixels that belong to it.
        queries, biases = outputs.split([EMBEDDING_WIDTH, factor**2], 3)
        # In two steps that each move one axis, since the runtime is ten times slower with more.
        pixels = embeddings.permute(0, 2, 3, 1)
        pixels = pixels.reshape(-1, rows, factor, columns, factor * EMBEDDING_WIDTH).transpose(2, 3)
        pixels = pixels.reshape(-1, rows, columns, factor**2, EMBEDDING_WIDTH)
        return (pixels @ queries + biases).softmax(4)


def upsample_cells(cells: Tensor, weights: Tensor) -> Tensor:
    """Convert (N, C, rows, columns) `cells` to (N, C, factor × rows, factor × columns) maps."""
    return arrange_pixels(mix_neighbors(cells, weights)).permute(0, 3, 1, 2)


def mix_neighbors(cells: Tensor, weights: Tensor) -> Tensor:
    """Return the (N, rows, columns, factor², C) pixels of (N, C, rows, columns) `cells`."""
    channel_count, rows, columns = cells.shape[1:]
    padded = functional.pad(cells, (1, 1, 1, 1), "replicate").permute(0, 2, 3, 1)
    neighbors = torch.cat(
        [padded[:, top : top + rows, left : left + columns] for top, left in NEIGHBOR_OFFSETS], 3
    )
    return weights.float() @ neighbors.unflatten(3, (len(NEIGHBOR_OFFSETS), channel_count))


def arrange_pixels(pixels: Tensor) -> Tensor:
    """Convert the result of `mix_neighbors` to (N, factor × rows, factor × columns, C)."""
    _, rows, columns, pixel_count, channel_count = pixels.shape
    factor = math.isqrt(pixel_count)
    pixels = pixels.reshape(-1, rows, columns, factor, factor * channel_count).transpose(2, 3)
    return pixels.reshape(-1, factor * rows, factor * columns, channel_count)


def _compute_bilinear_weights(factor: int) -> Tensor:
    """Return the (factor², 9) weights of the neighbors for each pixel of a cell."""
    positions = (torch.arange(factor) + 0.5) / factor + 0.5
    weights = (1 - (positions[:, None] - torch.arange(3)).abs()).relu()
    return torch.kron(weights, weights).clamp(min=MIN_INITIAL_WEIGHT)
