"""The PyTorch backends, for fitting before export and for GPUs that ONNX Runtime cannot use."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uncertainty_perception.backends.base import SHAPE_CACHE_SIZE, NamedArrays, select_output_names
from uncertainty_perception.backends.output_buffer import OutputLayout
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.model_format.signature import INPUT_NAMES
from uncertainty_perception.networks.adapters import merge_adapters
from uncertainty_perception.networks.network import Network, select_torch_device
from uncertainty_perception.networks.sampler import Sampler
from uncertainty_perception.networks.weights import load_network

WARM_UP_RUN_COUNT = 3  # before capture, so that kernels are selected and memory is allocated
NUMPY_DTYPES = {torch.float32: np.float32, torch.int32: np.int32}


class PackedOutputs(NamedTuple):
    """The maps in one uint8 `buffer`, and the outputs that only `include_logits` selects."""

    layout: OutputLayout
    buffer: Tensor
    logits: dict[str, Tensor]


class TorchBackend:
    """Runs `network` eagerly on its own device. `float16` applies to the trunk only."""

    def __init__(self, network: Network, float16: bool = False) -> None:
        self._sampler = Sampler(network, float16).eval()
        self._torch_device = next(network.parameters()).device
        self.device = f"torch-{self._torch_device.type}"
        self.trunk_channels = network.trunk_channels

    @torch.no_grad()
    def __call__(self, inputs: NamedArrays, include_logits: bool = False) -> NamedArrays:
        arrays = (np.require(inputs[name], None, ["C", "W"]) for name in INPUT_NAMES)
        layout, buffer, logits = self._run([*map(torch.from_numpy, arrays)])
        outputs = layout.unpack_outputs(buffer.cpu().numpy())
        if include_logits:
            outputs |= {name: tensor.cpu().numpy() for name, tensor in logits.items()}
        return outputs

    def _run(self, tensors: list[Tensor]) -> PackedOutputs:
        return _pack_outputs(self._sampler(*(tensor.to(self._torch_device) for tensor in tensors)))


class TorchCudaGraphBackend(TorchBackend):
    """Replays one CUDA graph per input shape. Masks are inputs, so each replay resamples them."""

    def __init__(self, network: Network) -> None:
        super().__init__(network, float16=True)
        # One stream for all shapes, since torch keeps a workspace and a memory pool for each.
        self._warm_up_stream = torch.cuda.Stream()
        self._get_replay_function = lru_cache(SHAPE_CACHE_SIZE)(self._capture_graph)

    def _run(self, tensors: list[Tensor]) -> PackedOutputs:
        replay = self._get_replay_function(*((tensor.shape, tensor.dtype) for tensor in tensors))
        return replay(tensors)

    def _capture_graph(
        self, *tensor_specs: tuple[torch.Size, torch.dtype]
    ) -> Callable[[list[Tensor]], PackedOutputs]:
        """Capture a CUDA graph, and return a function that replays it on new inputs."""
        static_inputs = [
            torch.ones(shape, dtype=dtype, device=self._torch_device)
            for shape, dtype in tensor_specs
        ]
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._warm_up_stream):
            for _ in range(WARM_UP_RUN_COUNT):
                super()._run(static_inputs)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            static_outputs = super()._run(static_inputs)

        def replay(tensors: list[Tensor]) -> PackedOutputs:
            for static_input, tensor in zip(static_inputs, tensors, strict=True):
                static_input.copy_(tensor)
            graph.replay()
            return static_outputs

        return replay


def _pack_outputs(outputs: dict[str, Tensor]) -> PackedOutputs:
    maps = {name: outputs.pop(name) for name in select_output_names(outputs, include_logits=False)}
    layout = OutputLayout({name: (NUMPY_DTYPES[it.dtype], it.shape) for name, it in maps.items()})
    buffer = next(iter(maps.values())).new_empty(layout.byte_count, dtype=torch.uint8)
    for name, tensor in maps.items():
        target = buffer.narrow(0, layout.offsets[name], tensor.nbytes)
        target.view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return PackedOutputs(layout, buffer, outputs)


def create_torch_backend(model_directory: Path, thread_count: int, gpu_only: bool) -> TorchBackend:
    """Load a model's weights on the best device. With `gpu_only`, raise if CUDA is missing."""
    if gpu_only and not torch.cuda.is_available():
        raise PerceptionError("this build of torch cannot use the GPU")
    if thread_count:
        torch.set_num_threads(thread_count)
    network = load_network(model_directory)
    merge_adapters(network)  # otherwise every frame would recompute the adapted weights
    network.to(select_torch_device())
    return TorchCudaGraphBackend(network) if torch.cuda.is_available() else TorchBackend(network)
