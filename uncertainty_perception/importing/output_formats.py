"""Converts a network's output tensor to (1, C, h, w) class scores, or to depth in meters."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uncertainty_perception.importing.config import DepthType
from uncertainty_perception.importing.tensor_selection import OutputTensor

MIN_PROBABILITY = 1e-7
TYPICAL_DEPTH_M, DEPTH_RANGE_M = 3.0, (0.01, 1000.0)
RANGE_MARGIN, FITTED_PIXELS_PER_IMAGE = 2.0, 1000


def to_channels_first(values: Tensor, output: OutputTensor) -> Tensor:
    rows, columns = output.size[::-1]
    if output.is_channels_last:
        return values.reshape(1, rows, columns, -1).permute(0, 3, 1, 2)
    return values.reshape(1, -1, rows, columns)


class ScoreFormat(NamedTuple):
    """`channel_order[k]` is the network's channel for class `k`. Empty keeps the order."""

    is_probability: bool
    channel_order: tuple[int, ...] = ()

    @classmethod
    def detect(cls, values: Tensor, channel_order: tuple[int, ...] = ()) -> "ScoreFormat":
        return cls(bool(values.min() >= 0 and values.max() <= 1), channel_order)

    def to_scores(self, values: Tensor) -> Tensor:
        """A single channel scores the second of two classes."""
        if values.shape[1] == 1:
            values = torch.cat([1 - values if self.is_probability else 0 * values, values], 1)
        return values[:, list(self.channel_order)] if self.channel_order else values

    def to_logits(self, scores: Tensor) -> Tensor:
        return scores.clamp(min=MIN_PROBABILITY).log() if self.is_probability else scores


class DepthFormat(NamedTuple):
    """A relative map is normalized within its image, and then given a typical scene's scale.

    Attributes:
        coefficients: For metric depth, the meters per unit. Otherwise the weights of
            `_compute_basis`, whose sum is depth, or its reciprocal for an inverse map.
        depth_range: The minimum and maximum depth in meters.
    """

    type: DepthType
    coefficients: tuple[float, ...]
    depth_range: tuple[float, float] = DEPTH_RANGE_M

    @classmethod
    def create_unfitted(cls, depth_type: DepthType, meters_per_unit: float) -> "DepthFormat":
        if depth_type == "metric":
            return cls(depth_type, (meters_per_unit,))
        scale = 1 / TYPICAL_DEPTH_M if depth_type == "inverse" else TYPICAL_DEPTH_M
        return cls(depth_type, (0.0, scale, 0.0))

    @classmethod
    def fit_relative(
        cls, depth_type: DepthType, outputs: list[Tensor], targets: list[np.ndarray]
    ) -> "DepthFormat":
        """Fit to (h, w) `targets` in meters, which are 0 without a measurement."""
        rng, rows, depths = np.random.default_rng(0), [], []
        for values, target in zip(outputs, targets, strict=True):
            indices = rng.choice(np.flatnonzero(target), FITTED_PIXELS_PER_IMAGE)
            rows.append(torch.stack(_compute_basis(values)).flatten(1).numpy()[:, indices].T)
            depths.append(target.take(indices))
        basis, depth = np.concatenate(rows), np.concatenate(depths)
        goal = 1 / depth if depth_type == "inverse" else depth
        weights = goal**-0.5  # between the absolute error and the relative one
        coefficients = np.linalg.lstsq(basis * weights[:, None], goal * weights, rcond=1e-3)[0]
        depth_range = float(depth.min()) / RANGE_MARGIN, float(depth.max()) * RANGE_MARGIN
        return cls(depth_type, tuple(coefficients.tolist()), depth_range)

    def to_depth(self, values: Tensor) -> Tensor:
        terms = [values] if self.type == "metric" else _compute_basis(values)
        first, *others = map(torch.mul, terms, self.coefficients)
        total, (minimum, maximum) = sum(others, first), self.depth_range
        if self.type == "inverse":
            return 1 / total.clamp(1 / maximum, 1 / minimum)
        return total.clamp(minimum, maximum)


def _compute_basis(values: Tensor) -> list[Tensor]:
    """The first term suits a map of unknown scale and offset, the second one of unknown scale."""
    centered = values - values.mean()
    return [
        centered / (centered.abs().mean() + 1e-9),
        values / (values.abs().mean() + 1e-9),
        torch.ones_like(values),
    ]
