"""Finds the prediction among a graph's outputs, and feature maps among its inner tensors."""

import math
from itertools import takewhile
from typing import NamedTuple

import onnx

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.resize import has_same_aspect_ratio
from uncertainty_perception.importing.config import ImportConfig, Task
from uncertainty_perception.importing.user_network import (
    FLOAT_TYPES,
    PREFIX,
    UserNetwork,
    get_tensor_shapes,
)

MIN_MAP_SIDE, ASPECT_RATIO_TOLERANCE = 4, 0.2
FEATURE_STRIDES, MIN_FEATURE_CHANNEL_COUNT = (4, 8, 16, 32), 8
RESHAPING_OPERATORS = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class OutputTensor(NamedTuple):
    """`name` is the user's name of the output, and `tensor` the name of its float values."""

    name: str
    tensor: str
    channel_count: int
    size: tuple[int, int]
    is_channels_last: bool


class FeatureTensor(NamedTuple):
    """A (1, C, rows, columns) tensor. `stride` is the nearest power of two."""

    tensor: str
    channel_count: int
    stride: int


def select_output(network: UserNetwork, config: ImportConfig) -> OutputTensor:
    """Raise `PerceptionError`, which names `--output`, unless exactly one output fits the task."""
    graph = network.model.graph
    outputs = {value.name.removeprefix(PREFIX): value for value in graph.output}
    if config.output is not None:
        if config.output not in outputs:
            raise PerceptionError(f"--output is {config.output!r}, expected one of {[*outputs]}")
        outputs = {config.output: outputs[config.output]}
    tensors = {name: _find_scores(graph, value) for name, value in outputs.items()}
    shapes = dict(zip(tensors, get_tensor_shapes(network, [*tensors.values()]), strict=True))
    maps = {
        output.tensor: output
        for name, tensor in tensors.items()
        if (output := _describe_map(name, tensor, shapes[name], network))
    }
    by_task: dict[Task | None, list[OutputTensor]] = {None: [*maps.values()]}
    by_task["depth"] = [output for output in by_task[None] if output.channel_count == 1]
    by_task["segmentation"] = [it for it in by_task[None] if it.channel_count > 1] or by_task[None]
    candidates = by_task[config.task]
    if not candidates:
        expected = "one channel" if config.task == "depth" else "class scores or depth"
        raise PerceptionError(f"the outputs have the shapes {shapes}, expected a map of {expected}")
    if len(candidates) > 1:
        names = [output.name for output in candidates]
        raise PerceptionError(f"the network has several maps: give --output, one of {names}")
    return candidates[0]


def select_features(network: UserNetwork, output: OutputTensor) -> list[FeatureTensor]:
    """Return the encoder's last map at each stride, in order of depth, then the decoder's last.

    The candidates are the inputs of convolutions, whose layout is known in any architecture.
    """
    graph = network.build_graph([output.tensor]).graph
    names = [*{node.input[0]: None for node in graph.node if node.op_type.startswith("Conv")}]
    shapes = get_tensor_shapes(network, [*names, output.tensor])
    candidates = [
        FeatureTensor(name, shape[1], 2 ** round(math.log2(network.size[0] / shape[3])))
        for name, shape in zip(names, shapes, strict=False)
        if len(shape) == 4
        and shape[0] == 1
        and shape[1] >= MIN_FEATURE_CHANNEL_COUNT
        and _is_map_size(shape[2:], network)
    ]
    candidates = [feature for feature in candidates if feature.stride in FEATURE_STRIDES]
    selected = []
    for stride in sorted({feature.stride for feature in candidates}):
        start = [feature.stride for feature in candidates].index(stride)
        selected.append([*takewhile(lambda it: it.stride == stride, candidates[start:])][-1])  # noqa: B023
    return selected + [feature for feature in candidates[-1:] if feature not in selected]


def _find_scores(graph: onnx.GraphProto, output: onnx.ValueInfoProto) -> str:
    """Return the output's name, or for integer labels the name of the scores behind them."""
    if output.type.tensor_type.elem_type in FLOAT_TYPES:
        return output.name
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(output.name)
    while node and node.op_type in RESHAPING_OPERATORS:
        node = producers.pop(node.input[0], None)
    if node is None or node.op_type != "ArgMax":
        raise PerceptionError(
            f"the output {output.name.removeprefix(PREFIX)!r} holds integers, expected class "
            "scores or depth: export the network without its last steps, or give --output"
        )
    return node.input[0]


def _describe_map(
    name: str, tensor: str, shape: tuple[int, ...], network: UserNetwork
) -> OutputTensor | None:
    shape = tuple(length for length in shape if length != 1)
    shape = (1, *shape) if len(shape) == 2 else shape
    if len(shape) == 3:
        for is_channels_last in (network.is_channels_last, not network.is_channels_last):
            channel_count, rows, columns = (shape[2], *shape[:2]) if is_channels_last else shape
            if _is_map_size((rows, columns), network):
                return OutputTensor(name, tensor, channel_count, (columns, rows), is_channels_last)
    return None


def _is_map_size(shape: tuple[int, ...], network: UserNetwork) -> bool:
    return min(shape) >= MIN_MAP_SIDE and has_same_aspect_ratio(
        shape, network.size[::-1], ASPECT_RATIO_TOLERANCE
    )
