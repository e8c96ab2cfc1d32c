"""Task heads that evaluate a batch of dropout masks at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# Of a typical error in log depth. With a larger variance, the label loss would dominate.
DEPTH_LOG_VARIANCE = math.log(0.2**2)
ROW_INPUT_COUNT, ROW_INPUT_SCALE = 6, 4.0  # the scale lets their weights learn from 0 in time


class HeadOutput(NamedTuple):
    """Both are (samples, values, rows, columns). The variance is None without that method."""

    values: Tensor
    log_variance: Tensor | None


class Head(nn.Module):
    """Channel dropout, a hidden layer, then a task's values and their log variance.

    With `has_row_inputs`, the hidden layer also reads each cell's row, which starts with no weight.
    """

    bias_row: Tensor

    def __init__(
        self, channels: int, width: int, values: int, aleatoric: str, has_row_inputs: bool = False
    ) -> None:
        super().__init__()
        self.values = values
        self.hidden = nn.Linear(channels, width)
        self.output = nn.Linear(width, values + (aleatoric == "heteroscedastic"))
        row_input_count = ROW_INPUT_COUNT * has_row_inputs
        self.row_weights = (
            nn.Parameter(torch.zeros(width, row_input_count)) if has_row_inputs else None
        )
        bias_row = torch.eye(channels + row_input_count + 1)[-1:].clone()
        self.register_buffer("bias_row", bias_row, persistent=False)
        initial_value = torch.tensor([DEPTH_LOG_VARIANCE if values == 1 else 0.0])
        self.log_variance = nn.Parameter(initial_value) if aleatoric == "homoscedastic" else None

    def forward(self, features: Tensor, masks: Tensor) -> HeadOutput:
        """Evaluate (T, C) `masks` on (1, C, rows, columns) or (T, C, rows, columns) `features`."""
        # Masking the weights equals masking the features, without T copies of the features. Biases
        # are the weights of one more channel that is always 1, which saves two passes.
        hidden = _append_bias(self.hidden)
        if self.row_weights is not None:
            hidden = torch.cat([hidden[:, :-1], self.row_weights, hidden[:, -1:]], 1)
            features = torch.cat([features, _encode_rows(features)], 1)
        hidden = torch.cat([hidden, self.bias_row])
        unmasked_count = hidden.shape[1] - self.hidden.in_features
        weights = hidden * functional.pad(masks, (0, unmasked_count), value=1)[:, None]
        cells = functional.pad(features.flatten(2), (0, 0, 0, 1), value=1)
        outputs = _append_bias(self.output) @ torch.relu(weights @ cells)
        outputs = outputs.unflatten(2, features.shape[2:])
        if outputs.shape[1] > self.values:
            return HeadOutput(*outputs.split([self.values, 1], 1))
        if self.log_variance is None:
            return HeadOutput(outputs, None)
        return HeadOutput(outputs, self.log_variance.expand_as(outputs[:, :1]))


def _encode_rows(features: Tensor) -> Tensor:
    """Return (N, `ROW_INPUT_COUNT`, rows, columns) cosines of each cell's relative row."""
    rows = torch.ones_like(features[:, :1]).cumsum(2)
    frequencies = math.pi * torch.arange(1, ROW_INPUT_COUNT + 1, device=rows.device).view(-1, 1, 1)
    return ROW_INPUT_SCALE * torch.cos(frequencies * (rows - 0.5) / rows[:, :, -1:])


def _append_bias(layer: nn.Linear) -> Tensor:
    return torch.cat([layer.weight, layer.bias[:, None]], 1)
