"""The layout of several outputs in one buffer, which a GPU returns in one copy."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from uncertainty_perception.backends.base import NamedArrays

ALIGNMENT_BYTES = 256  # as for a CUDA allocation of its own, which TensorRT requires


class OutputLayout:
    """`outputs` gives each output's dtype and shape. `offsets` and `byte_count` are in bytes."""

    def __init__(self, outputs: Mapping[str, tuple[DTypeLike, Sequence[int]]]) -> None:
        self._outputs = outputs
        self.offsets: dict[str, int] = {}
        self.byte_count = 0
        for name, (dtype, shape) in outputs.items():
            self.offsets[name] = self.byte_count
            byte_count = np.dtype(dtype).itemsize * int(np.prod(shape))
            self.byte_count += -(-byte_count // ALIGNMENT_BYTES) * ALIGNMENT_BYTES

    def unpack_outputs(self, buffer: np.ndarray) -> NamedArrays:
        """Return views of the (`byte_count`,) uint8 `buffer`."""
        return {
            name: np.ndarray(shape, dtype, buffer.data, self.offsets[name])
            for name, (dtype, shape) in self._outputs.items()
        }
