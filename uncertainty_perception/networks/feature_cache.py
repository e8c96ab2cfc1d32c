"""Atomic writes of the tensor files in a feature cache."""

import os
from pathlib import Path

from safetensors.torch import save
from torch import Tensor


def save_tensors_atomically(tensors: dict[str, Tensor], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_suffix(f".{os.getpid()}.part")  # runs may share a cache
    partial_path.write_bytes(save({name: tensor.contiguous() for name, tensor in tensors.items()}))
    partial_path.replace(path)
