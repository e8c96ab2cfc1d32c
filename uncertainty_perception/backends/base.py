"""The interface that every backend implements."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from uncertainty_perception.model_format.migration import migrate_tensor_name
from uncertainty_perception.model_format.signature import CLASS_LOGITS, UPSAMPLING_WEIGHTS

SHAPE_CACHE_SIZE = 4  # on a GPU, each input shape has its own buffers and kernels
NamedArrays = dict[str, np.ndarray]


class Backend(Protocol):
    """Runs a model's graph. `signature.py` gives the names and shapes of its tensors.

    Attributes:
        device: The name of the device in use.
        trunk_channels: The width of the trunk dropout masks; 0 without trunk dropout.
    """

    device: str
    trunk_channels: int

    def __call__(self, inputs: NamedArrays, include_logits: bool = False) -> NamedArrays: ...


def select_output_names(names: Iterable[str], include_logits: bool) -> list[str]:
    """Exclude the logits and their upsampling weights unless requested: both are large."""
    excluded = () if include_logits else (CLASS_LOGITS, UPSAMPLING_WEIGHTS)
    return [name for name in names if migrate_tensor_name(name) not in excluded]
