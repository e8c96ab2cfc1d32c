"""The ONNX Runtime backend for the CPU."""

from typing import Any

import cv2
import onnxruntime

from uncertainty_perception.backends.base import NamedArrays, select_output_names
from uncertainty_perception.model_format.migration import (
    migrate_outputs,
    to_stored_inputs,
    to_stored_tensor_name,
)
from uncertainty_perception.model_format.signature import TRUNK_DROPOUT_MASKS

DEFAULT_THREAD_COUNT = 4  # the layers are too small for more, and other nodes need cores


def create_session_options(thread_count: int = 0) -> onnxruntime.SessionOptions:
    """A `thread_count` of 0 is one thread for each core, up to `DEFAULT_THREAD_COUNT`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = min(cv2.getNumberOfCPUs(), thread_count or DEFAULT_THREAD_COUNT)
    # Spinning gains 4 % on idle cores, and loses far more on cores that other nodes use too.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def get_trunk_channel_count(input_shapes: dict[str, list[Any]]) -> int:
    """Return the width of a graph's trunk dropout masks, or 0 if it has no such input."""
    return input_shapes.get(to_stored_tensor_name(TRUNK_DROPOUT_MASKS), [0])[-1]


class OnnxCpuBackend:
    """Runs a serialized ONNX graph with dynamic shapes."""

    device = "cpu"

    def __init__(self, graph: bytes, thread_count: int = 0) -> None:
        options, providers = create_session_options(thread_count), ["CPUExecutionProvider"]
        self._session = onnxruntime.InferenceSession(graph, options, providers)
        self._session.disable_fallback()
        self._input_shapes = {node.name: node.shape for node in self._session.get_inputs()}
        self.trunk_channels = get_trunk_channel_count(self._input_shapes)
        self._output_names = [node.name for node in self._session.get_outputs()]

    def __call__(self, inputs: NamedArrays, include_logits: bool = False) -> NamedArrays:
        names = select_output_names(self._output_names, include_logits)
        values = self._session.run(names, to_stored_inputs(inputs, self._input_shapes))
        return migrate_outputs(dict(zip(names, values, strict=True)))
