"""The registry of backends, and the order in which the device `auto` tries them."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import onnxruntime

from uncertainty_perception.backends.base import Backend
from uncertainty_perception.backends.cuda_driver import has_gpu
from uncertainty_perception.backends.onnx_cpu import OnnxCpuBackend
from uncertainty_perception.backends.onnx_gpu import PROVIDERS, OnnxGpuBackend
from uncertainty_perception.core.constants import DEVICE_NAMES
from uncertainty_perception.core.errors import PerceptionError, require_dependency
from uncertainty_perception.model_format.directory import read_graph
from uncertainty_perception.model_format.manifest import Manifest


class BackendEntry(NamedTuple):
    """A backend's factory, and the check that decides whether `auto` tries it."""

    create: Callable[[Path, Manifest, int], Backend]
    is_auto_candidate: Callable[[], bool]


def list_candidate_devices(device: str) -> list[str]:
    """Return the keys of `BACKENDS` to try for `device`, in order of preference."""
    if device not in DEVICE_NAMES:
        raise PerceptionError(f"device '{device}' is not one of: {', '.join(DEVICE_NAMES)}")
    if device != "auto":
        return [device]
    return [name for name, entry in BACKENDS.items() if entry.is_auto_candidate()]


def create_backend(
    model_directory: Path, manifest: Manifest, device: str, thread_count: int = 0
) -> Backend:
    """Load a model on `device`, which is a key of `BACKENDS`. 0 threads is the default number."""
    return BACKENDS[device].create(model_directory, manifest, thread_count)


def _has_provider(device: str) -> bool:
    return PROVIDERS[device] in onnxruntime.get_available_providers()


def _has_torch() -> bool:
    return bool(find_spec("torch") and find_spec("timm"))


def _create_onnx_cpu(model_directory: Path, manifest: Manifest, thread_count: int) -> Backend:
    return OnnxCpuBackend(read_graph(model_directory, manifest), thread_count)


def _create_onnx_gpu(
    model_directory: Path, manifest: Manifest, thread_count: int, device: str
) -> Backend:
    if not _has_provider(device):
        raise PerceptionError(
            f"device '{device}' is not available in this build of ONNX Runtime. Install "
            "onnxruntime-gpu in place of onnxruntime, or use device 'torch'"
        )
    return OnnxGpuBackend(read_graph(model_directory, manifest, float16=True), device, thread_count)


def _create_torch(
    model_directory: Path, manifest: Manifest, thread_count: int, gpu_only: bool
) -> Backend:
    with require_dependency("device 'torch'", "install torch, timm and safetensors"):
        from uncertainty_perception.backends.pytorch import create_torch_backend
    return create_torch_backend(model_directory, thread_count, gpu_only)


# In the order that `auto` tries them. On a CPU, ONNX Runtime is faster than torch.
BACKENDS = {
    "tensorrt": BackendEntry(
        partial(_create_onnx_gpu, device="tensorrt"),
        lambda: has_gpu() and _has_provider("tensorrt"),
    ),
    "cuda": BackendEntry(
        partial(_create_onnx_gpu, device="cuda"), lambda: has_gpu() and _has_provider("cuda")
    ),
    "torch-cuda": BackendEntry(
        partial(_create_torch, gpu_only=True), lambda: has_gpu() and _has_torch()
    ),
    "torch": BackendEntry(partial(_create_torch, gpu_only=False), lambda: False),
    "cpu": BackendEntry(_create_onnx_cpu, lambda: True),
}
