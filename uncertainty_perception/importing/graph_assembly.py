"""Joins a user's graph and the attached heads into one graph."""

import numpy as np
import torch

from uncertainty_perception.backends.inputs import draw_dropout_masks
from uncertainty_perception.export.onnx_export import export_module
from uncertainty_perception.importing.attached_heads import AttachedHeads
from uncertainty_perception.importing.network_source import convert_opset, get_opset
from uncertainty_perception.importing.user_network import UserNetwork, get_tensor_shapes
from uncertainty_perception.model_format.calibration import Calibration
from uncertainty_perception.model_format.migration import to_stored_tensor_name
from uncertainty_perception.model_format.signature import (
    HEAD_DROPOUT_MASKS,
    LOGIT_BIASES,
    LOGIT_SCALES,
)
from uncertainty_perception.model_format.spec import ModelSpec


def assemble_graph(
    network: UserNetwork, tensor_names: list[str], heads: AttachedHeads, spec: ModelSpec
) -> bytes:
    """Return the serialized graph, in which `heads` reads the tensors `tensor_names`."""
    model, names = (
        network.build_graph(tensor_names),
        (HEAD_DROPOUT_MASKS, LOGIT_SCALES, LOGIT_BIASES),
    )
    arrays = draw_dropout_masks(np.random.default_rng(0), 7, spec, 0)
    arrays |= Calibration().get_logit_scaling(len(spec.classes))
    tensors = [torch.ones(shape) for shape in get_tensor_shapes(network, tensor_names)]
    inputs = (*(torch.from_numpy(arrays[name]) for name in names), tensors)
    links = [value.name for value in model.graph.output]
    attached = export_module(
        heads.eval(),
        inputs,
        input_names=[*map(to_stored_tensor_name, names), *links],
        output_names=[to_stored_tensor_name(name) for name in heads(*inputs)],
        dynamic_shapes=({0: "samples"}, None, None, [None] * len(tensors)),
    )
    graph, added = model.graph, convert_opset(attached, get_opset(model)).graph
    graph.input.extend(value for value in added.input if value.name not in links)
    graph.node.extend(added.node)
    graph.initializer.extend(added.initializer)
    graph.ClearField("output")
    graph.output.extend(added.output)
    return model.SerializeToString()
