"""The ONNX Runtime backend for CUDA and TensorRT: static shapes, I/O binding and CUDA graphs."""

import logging
import os
import shutil
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import InferenceSession, OrtValue

from uncertainty_perception.backends.base import SHAPE_CACHE_SIZE, NamedArrays, select_output_names
from uncertainty_perception.backends.onnx_cpu import create_session_options, get_trunk_channel_count
from uncertainty_perception.backends.output_buffer import OutputLayout
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import compute_sha256, get_cache_directory
from uncertainty_perception.model_format.migration import migrate_outputs, to_stored_inputs

PROVIDERS = {
    "tensorrt": "TensorrtExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
TENSOR_DTYPES = {"tensor(float)": np.float32, "tensor(int32)": np.int32}
COMPLETE_MARKER_FILENAME = "complete"
CUDA_GRAPH_ERROR_TEXT = "cannot use the graph capture feature"

logger = logging.getLogger(__name__)


class OnnxGpuBackend:
    """Runs a serialized ONNX graph with one session per input shape.

    The device `cpu` runs the same code, so that it can be tested without a GPU.
    """

    def __init__(self, graph: bytes, device: str, thread_count: int = 0) -> None:
        self.device, self._graph, self._thread_count = device, graph, thread_count
        self._shape_errors: dict[tuple[tuple[str, int], ...], str] = {}
        if device != "cpu" and hasattr(onnxruntime, "preload_dlls"):  # from version 1.21
            onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip has installed them
        options = create_session_options(self._thread_count)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 3
        inputs = InferenceSession(graph, options, [PROVIDERS["cpu"]]).get_inputs()
        self._input_shapes = {node.name: node.shape for node in inputs}
        self.trunk_channels = get_trunk_channel_count(self._input_shapes)
        self._get_binding = lru_cache(SHAPE_CACHE_SIZE)(self._create_binding)

    def __call__(self, inputs: NamedArrays, include_logits: bool = False) -> NamedArrays:
        inputs = to_stored_inputs(inputs, self._input_shapes)
        dimension_sizes = {
            (dimension, size)
            for name, shape in self._input_shapes.items()
            for dimension, size in zip(shape, inputs[name].shape, strict=True)
            if isinstance(dimension, str)
        }
        shape = tuple(sorted(dimension_sizes))
        # A failed engine build can take minutes, so it is not repeated for every frame.
        if shape in self._shape_errors:
            raise PerceptionError(self._shape_errors[shape])
        try:
            binding = self._get_binding(*shape)
        except Exception as error:  # the runtime's errors share no base class
            self._shape_errors[shape] = str(error)
            raise
        return migrate_outputs(binding(inputs, include_logits))

    def _create_binding(self, *dimension_sizes: tuple[str, int]) -> "BoundSession":
        shape_key = "-".join(f"{dimension}{size}" for dimension, size in dimension_sizes)
        # An engine is specific to the graph, the runtime version and the input shape.
        engine_directory = (
            get_cache_directory()
            / f"{compute_sha256(self._graph)[:16]}-{onnxruntime.__version__}-{shape_key}"
        )
        # ONNX Runtime never rebuilds a truncated engine, so only one that has started is kept.
        marker_path = engine_directory / COMPLETE_MARKER_FILENAME
        builds_engine = self.device == "tensorrt" and not marker_path.exists()
        if builds_engine:
            shutil.rmtree(engine_directory, ignore_errors=True)
            engine_directory.mkdir(parents=True, exist_ok=True)
            logger.warning(
                "Building a TensorRT engine for %s. It can take ten minutes, once.", shape_key
            )
        try:
            session = self._create_session(dimension_sizes, engine_directory, use_cuda_graph=True)
        except Exception as error:
            if CUDA_GRAPH_ERROR_TEXT not in str(error):
                raise
            logger.warning("Running without a CUDA graph: %s", error)
            session = self._create_session(dimension_sizes, engine_directory, use_cuda_graph=False)
        # ONNX Runtime only warns when a provider fails to start, so check the active ones.
        if PROVIDERS[self.device] not in session.get_providers():
            raise PerceptionError(
                f"device '{self.device}' did not start: check the GPU's driver and libraries"
            )
        if builds_engine:
            os.sync()
            marker_path.touch()
        return BoundSession(session, "cpu" if self.device == "cpu" else "cuda")

    def _create_session(
        self,
        dimension_sizes: tuple[tuple[str, int], ...],
        engine_directory: Path,
        use_cuda_graph: bool,
    ) -> InferenceSession:
        options = create_session_options(self._thread_count)
        for dimension, size in dimension_sizes:  # so that no shape computation is left on the CPU
            options.add_free_dimension_override_by_name(dimension, size)
        providers = get_provider_options(self.device, engine_directory, use_cuda_graph)
        session = InferenceSession(self._graph, options, [*providers], [*providers.values()])
        session.disable_fallback()
        return session


def get_provider_options(
    device: str, engine_directory: Path, use_cuda_graph: bool
) -> dict[str, dict[str, str]]:
    """Return each execution provider's options for `device`, in order of priority."""
    if device == "tensorrt":
        # No trt_fp16_enable: without it TensorRT keeps each tensor's dtype, and with it, it may
        # run the reductions in float16 too.
        tensorrt_options = {
            "trt_cuda_graph_enable": str(use_cuda_graph),
            "trt_engine_cache_enable": "True",
            "trt_engine_cache_path": str(engine_directory),
            "trt_timing_cache_enable": "True",
            "trt_timing_cache_path": str(engine_directory),
        }
        return {PROVIDERS["tensorrt"]: tensorrt_options, PROVIDERS["cuda"]: {}}
    cuda_options = {"enable_cuda_graph": str(int(use_cuda_graph)), "use_tf32": "0"}
    return {PROVIDERS[device]: cuda_options if device == "cuda" else {}}


class BoundSession:
    """A session with preallocated inputs and outputs, as CUDA graph replay requires.

    The maps share one buffer, and the logits, which few callers read, another.
    """

    def __init__(self, session: InferenceSession, device_type: str) -> None:
        self._session, self._binding = session, session.io_binding()
        self._inputs: dict[str, OrtValue] = {}
        for node in session.get_inputs():
            dtype = TENSOR_DTYPES.get(node.type, np.uint8)
            value = OrtValue.ortvalue_from_shape_and_type(node.shape, dtype, device_type)
            self._binding.bind_ortvalue_input(node.name, value)
            self._inputs[node.name] = value
        outputs = {
            node.name: (TENSOR_DTYPES.get(node.type, np.uint8), node.shape)
            for node in session.get_outputs()
        }
        map_names = select_output_names(outputs, include_logits=False)
        self._buffers: list[tuple[OutputLayout, OrtValue]] = []
        for names in filter(None, (map_names, sorted(outputs.keys() - map_names))):
            layout = OutputLayout({name: outputs[name] for name in names})
            buffer = OrtValue.ortvalue_from_shape_and_type(
                [layout.byte_count], np.uint8, device_type
            )
            for name, offset in layout.offsets.items():
                address = buffer.data_ptr() + offset
                self._binding.bind_output(name, device_type, 0, *outputs[name], address)
            self._buffers.append((layout, buffer))

    def __call__(self, inputs: NamedArrays, include_logits: bool) -> NamedArrays:
        for name, value in self._inputs.items():
            value.update_inplace(np.ascontiguousarray(inputs[name]))
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        outputs: NamedArrays = {}
        for layout, buffer in self._buffers if include_logits else self._buffers[:1]:
            outputs |= layout.unpack_outputs(buffer.numpy().copy())
        return outputs
