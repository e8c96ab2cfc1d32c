"""TensorRT-RTX builds each bundled graph. Unlike TensorRT, it needs no GPU for that."""

import onnxruntime
import pytest

from uncertainty_perception.backends.onnx_cpu import create_session_options
from uncertainty_perception.model_format.directory import (
    find_model,
    read_graph,
    read_manifest,
    resolve_exported_model,
)
from uncertainty_perception.model_format.preprocessing import compute_input_size

pytest.importorskip("tensorrt_rtx_libs", reason="needs the extra [tensorrt-test]")
tensorrt = pytest.importorskip("tensorrt_rtx_bindings", reason="needs the extra [tensorrt-test]")


def write_static_graph(model, path):
    """Write the float16 graph as a GPU provider receives it, for a 16:9 camera and 10 samples."""
    directory = resolve_exported_model(find_model(model))
    manifest, options = read_manifest(directory), create_session_options()
    width, height = compute_input_size(1280, 720, manifest.spec.preprocessing)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    for dimension, size in {"height": height, "width": width, "samples": 10}.items():
        options.add_free_dimension_override_by_name(dimension, size)
    graph = read_graph(directory, manifest, float16=True)
    onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


@pytest.mark.parametrize("model", ["indoor", "road", "indoor_large", "road_large"])
def test_engine_builds(model, tmp_path):
    write_static_graph(model, tmp_path / "static.onnx")
    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    network = builder.create_network()
    parser = tensorrt.OnnxParser(network, logger)
    is_parsed = parser.parse((tmp_path / "static.onnx").read_bytes())
    assert is_parsed, [str(parser.get_error(index)) for index in range(parser.num_errors)]
    assert builder.build_serialized_network(network, builder.create_builder_config()).nbytes
