"""Int8 quantization for the CPU: of the decoder, and of a transformer's MLP expansion layers.

A convolutional backbone stays in float32: the degradation head would read rounding as corruption.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantType,
    quantize_dynamic,
    quantize_static,
)

from uncertainty_perception.backends.base import NamedArrays
from uncertainty_perception.backends.inputs import build_graph_inputs
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import compute_sha256
from uncertainty_perception.core.selection import select_even_indices
from uncertainty_perception.data.dataset import open_split
from uncertainty_perception.evaluation.evaluator import evaluate_examples
from uncertainty_perception.export.float16 import convert_weights_to_float16
from uncertainty_perception.inference.estimator import Estimator
from uncertainty_perception.model_format.directory import (
    GRAPH_FILENAME,
    read_graph,
    read_manifest,
    write_manifest,
)
from uncertainty_perception.model_format.migration import to_stored_inputs

CALIBRATION_IMAGE_COUNT, MIN_EXPANSION_INPUT_COUNT = 32, 192
# Seven bits, or sums overflow on an x86 without VNNI.
WEIGHT_OPTIONS = {"per_channel": True, "reduce_range": True}
MAX_METRIC_DECREASE = {"miou": 0.005, "delta1": 0.005, "ece": -0.003, "not_sure": -0.02}

Metrics = dict[str, float]


class CalibrationInputs(CalibrationDataReader):
    def __init__(self, calibration_inputs: Iterable[NamedArrays]) -> None:
        self._inputs = iter(calibration_inputs)

    def get_next(self) -> NamedArrays | None:
        return next(self._inputs, None)


def quantize_graph(graph: bytes, calibration_inputs: Iterable[NamedArrays]) -> bytes:
    """Return the quantized graph. `calibration_inputs` determine the activation ranges."""
    with tempfile.TemporaryDirectory() as working_directory:
        path, options = Path(working_directory) / GRAPH_FILENAME, onnxruntime.SessionOptions()
        # The quantizer needs float32 initializers, not float16 ones behind a cast.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {"onnx.quant.pre_process": "onnxruntime.quant"})
        onnx.save(model, path)
        input_names = [node.name for node in session.get_inputs()]
        quantize_static(
            path,
            path,
            CalibrationInputs(
                to_stored_inputs(inputs, input_names) for inputs in calibration_inputs
            ),
            activation_type=QuantType.QUInt8,
            nodes_to_quantize=_find_blend_nodes(model.graph),
            extra_options={"CalibMovingAverage": True},
            **WEIGHT_OPTIONS,
        )
        if expansion_nodes := _find_expansion_nodes(model.graph):
            quantize_dynamic(
                path, path, ["MatMul"], nodes_to_quantize=expansion_nodes, **WEIGHT_OPTIONS
            )
        model = onnx.load(path)
    convert_weights_to_float16(model.graph)
    standard = [opset for opset in model.opset_import if not opset.domain]
    model.ClearField("opset_import")  # an older runtime refuses newer domains, even unused
    model.opset_import.extend(standard)
    return model.SerializeToString()


def _find_blend_nodes(graph: onnx.GraphProto) -> list[str]:
    blends = [node for node in graph.node if node.op_type == "Conv" and ".blend." in node.input[1]]
    results = {node.output[0] for node in blends}
    relus = [node for node in graph.node if node.op_type == "Relu" and node.input[0] in results]
    return [node.name for node in (*blends, *relus)]


def _find_expansion_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the MLP expansion layers. The other layers read outliers that int8 cannot hold."""
    weight_names = {
        tensor.name
        for tensor in graph.initializer
        if len(tensor.dims) == 2 and tensor.dims[1] > tensor.dims[0] >= MIN_EXPANSION_INPUT_COUNT
    }
    return [
        node.name
        for node in graph.node
        if node.op_type == "MatMul" and node.input[1] in weight_names
    ]


def quantize_model(directory: Path, dataset: Path) -> tuple[Metrics, Metrics]:
    """Quantize an exported model in place, and return the metrics on `val` before and after."""
    manifest, rng = read_manifest(directory), np.random.default_rng(0)
    spec, float_estimator = manifest.spec, Estimator(directory, device="cpu")
    train, val = (open_split(dataset, name).filter_tasks(spec) for name in ("train", "val"))
    calibration_inputs = (
        build_graph_inputs(
            train[index].rgb,
            spec,
            manifest.calibration,
            rng,
            2,
            float_estimator.backend.trunk_channels,
        )
        for index in select_even_indices(len(train), CALIBRATION_IMAGE_COUNT)
    )
    graph = quantize_graph(read_graph(directory, manifest), calibration_inputs)
    (directory / GRAPH_FILENAME).write_bytes(graph)
    write_manifest(directory, manifest.replace(graph_sha256=compute_sha256(graph)))
    before, after = (
        evaluate_examples(float_estimator, val),
        evaluate_examples(Estimator(directory, device="cpu"), val),
    )
    for name, max_decrease in MAX_METRIC_DECREASE.items():
        if name in before and (before[name] - after[name]) / max_decrease > 1:
            raise PerceptionError(
                f"int8 changes {name} on val from {before[name]:.3f} to {after[name]:.3f}: "
                "export this model without --int8"
            )
    return before, after
