"""A user's graph behind our image input, with any of its tensors as float32 outputs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, compose, helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from uncertainty_perception.backends.onnx_cpu import create_session_options
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.resize import resize_antialiased
from uncertainty_perception.importing.config import ImportConfig, Normalization
from uncertainty_perception.model_format.migration import to_stored_tensor_name
from uncertainty_perception.model_format.signature import IMAGE

PREFIX = "network/"  # on each of the user's names, so that none collides with ours
PIXELS = "import/pixels"  # (1, 3, H, W) float32 RGB from 0 to 255
MIN_INPUT_SIDE, MAX_INPUT_PIXEL_COUNT, SIZE_MULTIPLE = 64, 2048 * 1088, 32
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


@dataclass(frozen=True)
class UserNetwork:
    """`size` is the width and height of the input. Tensor names include `PREFIX`."""

    model: onnx.ModelProto
    size: tuple[int, int]
    is_channels_last: bool
    normalization: Normalization

    @property
    def takes_integers(self) -> bool:
        """Such a network normalizes the image itself."""
        return self.model.graph.input[0].type.tensor_type.elem_type not in FLOAT_TYPES

    def build_graph(self, names: Sequence[str], op_type: str = "Cast") -> onnx.ModelProto:
        """Return a graph whose outputs are the tensors `names`, or with "Shape" their shapes."""
        is_cast, image = op_type == "Cast", to_stored_tensor_name(IMAGE)
        attributes: dict[str, Any] = {"to": TensorProto.FLOAT} if is_cast else {}
        element_type = TensorProto.FLOAT if is_cast else TensorProto.INT64
        outputs = [f"import/output{index}" for index in range(len(names))]
        nodes = [
            helper.make_node(op_type, [name], [output], **attributes)
            for name, output in zip(names, outputs, strict=True)
        ]
        graph = helper.make_graph(
            [*self._build_preprocessing(image), *self.model.graph.node, *nodes],
            "imported",
            [helper.make_tensor_value_info(image, TensorProto.UINT8, (*self.size[::-1], 3))],
            [helper.make_tensor_value_info(name, element_type, None) for name in outputs],
            self.model.graph.initializer,
        )
        model = helper.make_model(
            graph, opset_imports=self.model.opset_import, ir_version=max(self.model.ir_version, 8)
        )
        remove_unused_nodes(model)
        return model

    def _build_preprocessing(self, image: str) -> list[onnx.NodeProto]:
        nodes: list[onnx.NodeProto] = []

        def append(op_type: str, constant: np.ndarray | None = None, **attributes: Any) -> None:
            inputs, output = [nodes[-1].output[0] if nodes else image], f"import/{len(nodes)}"
            if constant is not None:
                inputs.append(f"{output}/constant")
                value = numpy_helper.from_array(constant)
                nodes.append(helper.make_node("Constant", [], inputs[1:], value=value))
            nodes.append(helper.make_node(op_type, inputs, [output], **attributes))

        append("Cast", to=TensorProto.FLOAT)
        append("Transpose", perm=(2, 0, 1))
        append("Unsqueeze", np.array([0]))
        nodes[-1].output[0] = PIXELS
        mean, std = np.array(self.normalization[:2], np.float32)[..., None, None]
        if not self.takes_integers:
            append("Sub", 255 * mean)
            append("Mul", 1 / (255 * std))
        if self.normalization.is_bgr:
            append("Gather", np.array([2, 1, 0]), axis=1)
        if self.is_channels_last:
            append("Transpose", perm=(0, 2, 3, 1))
        network_input = self.model.graph.input[0]
        if len(network_input.type.tensor_type.shape.dim) == 3:
            append("Squeeze", np.array([0]))
        append("Cast", to=network_input.type.tensor_type.elem_type)
        nodes[-1].output[0] = network_input.name
        return nodes


class NetworkRunner:
    """Runs `UserNetwork.build_graph(names, op_type)` on the CPU."""

    def __init__(self, network: UserNetwork, names: Sequence[str], op_type: str = "Cast") -> None:
        self._size, options = network.size, create_session_options()
        options.log_severity_level = 4  # its errors are raised
        graph = network.build_graph(names, op_type).SerializeToString()
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            self(np.full((8, 8, 3), 128, np.uint8))
        except Exception as error:  # the runtime's errors share no base class
            raise PerceptionError(
                "the network does not run on an input of {}×{}: {}".format(
                    *network.size, " ".join(str(error).split())[:400]
                )
            ) from None

    def __call__(self, rgb: np.ndarray) -> list[np.ndarray]:
        """Return the outputs for an (H, W, 3) uint8 image of any size."""
        image = resize_antialiased(np.ascontiguousarray(rgb), self._size)
        return self._session.run(None, {to_stored_tensor_name(IMAGE): image})


def get_tensor_shapes(network: UserNetwork, names: Sequence[str]) -> list[tuple[int, ...]]:
    shapes = NetworkRunner(network, names, "Shape")(np.zeros((8, 8, 3), np.uint8))
    return [tuple(shape.tolist()) for shape in shapes]


def check_input_size(size: tuple[int, int]) -> tuple[int, int]:
    if min(size) < MIN_INPUT_SIDE or size[0] * size[1] > MAX_INPUT_PIXEL_COUNT:
        raise PerceptionError(
            f"the network's input would be {size[0]}×{size[1]}, expected sides of at least "
            f"{MIN_INPUT_SIDE} and at most {MAX_INPUT_PIXEL_COUNT:,} pixels: give --size"
        )
    return size


def wrap_network(
    model: onnx.ModelProto, config: ImportConfig, image_size: tuple[int, int]
) -> UserNetwork:
    """Read the input's layout and size from the graph. A dynamic size defaults to `image_size`."""
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    if len(inputs) != 1:
        names = [value.name for value in inputs]
        raise PerceptionError(f"the network has the inputs {names}, expected only an image")
    shape = [max(axis.dim_value, 0) or None for axis in inputs[0].type.tensor_type.shape.dim]
    is_channels_last = _is_channels_last(inputs[0].name, shape, config.layout)
    height, width = shape[-3:-1] if is_channels_last else shape[-2:]
    size = config.size or image_size
    if config.size and config.size != (width or size[0], height or size[1]):
        raise PerceptionError(
            f"--size is {size[0]} {size[1]}, but the network's input has the shape {shape}"
        )
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    network = UserNetwork(
        compose.add_prefix(model, PREFIX, inplace=True),
        check_input_size((width or size[0], height or size[1])),
        is_channels_last,
        config.get_normalization(),
    )
    if not (config.size or width or height):
        with suppress(PerceptionError):
            NetworkRunner(network, [value.name for value in model.graph.output])
            return network
        # Many networks take only multiples of their largest stride.
        width, height = (SIZE_MULTIPLE * round(side / SIZE_MULTIPLE) for side in size)
        return replace(network, size=(width, height))
    return network


def _is_channels_last(name: str, shape: list[int | None], layout: str | None) -> bool:
    if len(shape) == 3 or (len(shape) == 4 and shape[0] in (1, None)):
        channel_counts = {"nchw": shape[-3], "nhwc": shape[-1]}
        if layout and channel_counts[layout] in (3, None):
            return layout == "nhwc"
        if not layout and 3 in channel_counts.values():
            return channel_counts["nchw"] != 3
        if not layout and shape[-3:] == [None] * 3:
            raise PerceptionError(
                f"the input {name!r} has no fixed axis: give --layout nchw or --layout nhwc"
            )
    raise PerceptionError(
        f"the input {name!r} has the shape {shape}, expected one image with 3 channels"
        + (f" in the layout {layout}" if layout else "")
    )
