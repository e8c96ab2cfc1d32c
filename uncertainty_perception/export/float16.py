"""Float16 in an ONNX graph: to store its weights, and to run its trunk on a GPU."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from uncertainty_perception.model_format.migration import to_stored_tensor_name
from uncertainty_perception.model_format.signature import HEAD_DROPOUT_MASKS, IMAGE

MIN_FLOAT16_SIZE = 256  # values per kernel


def convert_weights_to_float16(graph: onnx.GraphProto) -> None:
    """Store the kernels in float16. The runtime casts them back once, when it loads the graph."""
    for tensor in graph.initializer:
        tensor.ClearField("metadata_props")
        values = numpy_helper.to_array(tensor)
        is_kernel = (
            values.dtype == np.float32 and values.ndim > 1 and values.size >= MIN_FLOAT16_SIZE
        )
        if is_kernel and np.abs(values).max() < np.finfo(np.float16).max:
            name, float16_name = tensor.name, f"{tensor.name}.half"
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), float16_name))
            graph.node.insert(
                0, helper.make_node("Cast", [float16_name], [name], to=TensorProto.FLOAT)
            )


def convert_trunk_to_float16(content: bytes) -> bytes:
    """Return the graph with a float16 trunk. The heads stay in float32, which variances need."""
    model = onnx.load_from_string(content)
    graph, trunk = model.graph, _find_trunk_tensors(list(model.graph.node))
    typed = (*graph.value_info, *graph.input)
    floats = {
        tensor.name for tensor in typed if tensor.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    floats |= {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    nodes, casts = [], set()
    for node in graph.node:
        is_in_trunk = node.output[0] in trunk
        for index, name in enumerate(node.input[:1] if node.op_type == "Resize" else node.input):
            if name in floats and (name in trunk) != is_in_trunk and node.op_type != "Shape":
                to = TensorProto.FLOAT16 if is_in_trunk else TensorProto.FLOAT
                node.input[index] = cast = f"{name}.cast"
                if cast not in casts:
                    casts.add(cast)
                    nodes.append(helper.make_node("Cast", [name], [cast], to=to))
        if is_in_trunk and node.op_type == "Cast" and node.output[0] in floats:
            node = helper.make_node("Cast", node.input, node.output, to=TensorProto.FLOAT16)
        nodes.append(node)
    graph.ClearField("value_info")
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model.SerializeToString()


def _find_trunk_tensors(nodes: list[onnx.NodeProto]) -> set[str]:
    """Return the names of the tensors between the image and the heads' dropout masks."""
    image, masks = map(to_stored_tensor_name, (IMAGE, HEAD_DROPOUT_MASKS))
    image_dependent, masked = (
        _find_downstream_tensors(nodes, [image]),
        _find_downstream_tensors(nodes, [masks]),
    )
    needed = set(masked)
    for node in reversed(nodes):
        if node.op_type != "Shape" and needed.intersection(node.output):
            needed.update(node.input)
    return (image_dependent & needed) - masked - {image}


def _find_downstream_tensors(nodes: list[onnx.NodeProto], input_names: Iterable[str]) -> set[str]:
    reached = set(input_names)
    for node in nodes:
        if node.op_type != "Shape" and reached.intersection(node.input):
            reached.update(node.output)
    return reached
