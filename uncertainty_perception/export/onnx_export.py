"""Export a network to its ONNX graphs and model directory."""

import copy
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from uncertainty_perception.backends.inputs import build_graph_inputs
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import compute_sha256
from uncertainty_perception.export.float16 import (
    convert_trunk_to_float16,
    convert_weights_to_float16,
)
from uncertainty_perception.model_format.baseline import UNFITTED_BASELINE
from uncertainty_perception.model_format.calibration import Calibration
from uncertainty_perception.model_format.directory import (
    FLOAT16_GRAPH_FILENAME,
    GRAPH_FILENAME,
    read_manifest,
    write_manifest,
)
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.migration import to_stored_tensor_name
from uncertainty_perception.model_format.preprocessing import compute_input_size
from uncertainty_perception.model_format.signature import INPUT_NAMES
from uncertainty_perception.networks.adapters import merge_adapters
from uncertainty_perception.networks.network import Network
from uncertainty_perception.networks.sampler import Sampler
from uncertainty_perception.networks.weights import load_network, save_weights

OPSET = 18


@torch.no_grad()
def export_graph(network: Network) -> bytes:
    """Return the graph for any sample count, and any image size that the backbone takes."""
    network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    if network.spec.architecture.adapter_rank:
        network = copy.deepcopy(network)
        merge_adapters(network)
    sampler, spec = Sampler(network).eval(), network.spec
    width, height = compute_input_size(4, 3, spec.preprocessing)
    image, rng = np.zeros((height, width, 3), np.uint8), np.random.default_rng(0)
    arrays = build_graph_inputs(image, spec, Calibration(), rng, 7, network.trunk_channels)
    inputs = tuple(torch.tensor(arrays[name]) for name in INPUT_NAMES)
    image_axes = None if spec.preprocessing.fixed_size else {0: "height", 1: "width"}
    model = export_module(
        sampler,
        inputs,
        input_names=[to_stored_tensor_name(name) for name in INPUT_NAMES],
        output_names=[to_stored_tensor_name(name) for name in sampler(*inputs)],
        dynamic_shapes=(image_axes, {0: "samples"}, {0: "samples"}, None, None),
    )
    convert_weights_to_float16(model.graph)
    return model.SerializeToString()


def export_module(module: torch.nn.Module, inputs: tuple, **options: Any) -> onnx.ModelProto:
    """Export `module` without its unused inputs. `options` are those of `torch.onnx.export`."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the exporter's warnings about its own internals
        program = torch.onnx.export(
            module, inputs, opset_version=OPSET, dynamo=True, verbose=False, **options
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter's metadata holds stack traces with the paths of the machine that trained.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    used_names = {name for node in graph.node for name in node.input}
    for unused in [value for value in graph.input if value.name not in used_names]:
        graph.input.remove(unused)
    return model


def write_model(network: Network, manifest: Manifest, directory: Path) -> Manifest:
    """Write the weights, graphs and manifest in the current format, and return the manifest."""
    save_weights(network, directory)
    graph = export_graph(network)
    float16_graph = convert_trunk_to_float16(graph)
    (directory / GRAPH_FILENAME).write_bytes(graph)
    (directory / FLOAT16_GRAPH_FILENAME).write_bytes(float16_graph)
    manifest = manifest.replace(
        has_logits=True,
        graph_sha256=compute_sha256(graph),
        float16_graph_sha256=compute_sha256(float16_graph),
    )
    write_manifest(directory, manifest)
    return manifest


def rebuild_model(source: Path, directory: Path) -> Manifest:
    """Write an exported model to `directory`, from the weights and the manifest in `source`."""
    manifest = read_manifest(source)
    if manifest.baseline == UNFITTED_BASELINE:
        raise PerceptionError(
            f"{source} was trained with --weights-only, so it has no calibration and no alarm: "
            f"complete it with `train DATASET --model {source} --epochs 0`"
        )
    return write_model(load_network(source), manifest, directory)
