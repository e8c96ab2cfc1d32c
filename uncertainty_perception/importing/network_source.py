"""Reads an ONNX file or converts a torch module. A file can neither run code nor name others."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, inliner, version_converter

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.export.onnx_export import OPSET, export_module

MAX_FILE_SIZE = 1_500_000_000  # bytes; a protocol buffer ends at 2 GiB
STANDARD_DOMAINS = ("", "ai.onnx")
RUNTIME_DOMAIN = "com.microsoft"
# Operators of that domain which load a compiled library or engine.
LOADER_OPERATORS = ("EPContext", "Snpe")
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".bin", ".safetensors")


def read_onnx_file(path: Path) -> onnx.ModelProto:
    """Return the model with its external data loaded, in an opset of at least `OPSET`."""
    if path.suffix.lower() in TORCH_SUFFIXES:
        raise PerceptionError(
            f"{path} is not an ONNX file: export it, or pass the torch.nn.Module to "
            "uncertainty_perception.import_model"
        )
    if not path.is_file():
        raise PerceptionError(f"{path} is not a file")
    _check_size({path}, path)
    try:
        model = onnx.load_from_string(path.read_bytes())
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node:
        raise PerceptionError(f"{path} is not an ONNX file, or it is truncated")
    _check_operators(model, path)
    try:
        _load_external_data(model, path)
        model = inliner.inline_local_functions(model)
        return convert_opset(model, max(get_opset(model), OPSET))
    except PerceptionError:
        raise
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise PerceptionError(f"cannot read {path}: {' '.join(str(error).split())}") from None


def convert_torch_module(module: torch.nn.Module, size: tuple[int, int]) -> onnx.ModelProto:
    """Export a copy of `module`, which takes a (1, 3, height, width) float32 tensor."""
    module, images = copy.deepcopy(module).cpu().float().eval(), torch.zeros(1, 3, *size[::-1])
    try:
        with torch.no_grad():
            outputs = module(images)
        names = None
        if isinstance(outputs, dict) and all(map(torch.is_tensor, outputs.values())):
            names = list(outputs)
        return export_module(module, (images,), output_names=names)
    except Exception as error:  # the module and the exporter raise many types
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise PerceptionError(
            f"cannot export the module for an input of {tuple(images.shape)}: {cause}"
        ) from error


def get_opset(model: onnx.ModelProto) -> int:
    versions = (entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
    return max(versions, default=OPSET)


def convert_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    return model if get_opset(model) == opset else version_converter.convert_version(model, opset)


def _check_operators(model: onnx.ModelProto, path: Path) -> None:
    functions = {(function.domain, function.name) for function in model.functions}
    for node in _find_messages(model, onnx.NodeProto):
        is_built_in = node.domain in STANDARD_DOMAINS or (
            node.domain == RUNTIME_DOMAIN and node.op_type not in LOADER_OPERATORS
        )
        if not is_built_in and (node.domain, node.op_type) not in functions:
            raise PerceptionError(
                f"{path} uses the operator {node.op_type!r} of domain {node.domain!r}, which needs "
                "code from outside ONNX Runtime: export the network with standard operators"
            )


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    # A model hub's cache links a file and its data into one other directory.
    directories = path.parent.resolve(), path.resolve().parent
    data_paths = []
    for tensor in _find_messages(model, onnx.TensorProto):
        if external_data_helper.uses_external_data(tensor):
            location = external_data_helper.ExternalDataInfo(tensor).location
            data_path = (path.parent / location).resolve()
            if not (any(map(data_path.is_relative_to, directories)) and data_path.is_file()):
                raise PerceptionError(
                    f"{path} has its weights in {location!r}, expected a file inside {path.parent}"
                )
            data_paths.append((tensor, data_path))
    _check_size({path, *(data_path for _, data_path in data_paths)}, path)
    for tensor, data_path in data_paths:
        for entry in tensor.external_data:
            entry.value = data_path.name if entry.key == "location" else entry.value
        external_data_helper.load_external_data_for_tensor(tensor, str(data_path.parent))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _check_size(paths: set[Path], origin: Path) -> None:
    if (size := sum(path.stat().st_size for path in paths)) > MAX_FILE_SIZE:
        raise PerceptionError(f"{origin} has {size:,} bytes, expected at most {MAX_FILE_SIZE:,}")


def _find_messages(message: Message, message_type: type) -> Iterator[Any]:
    """Yield each nested message of that type, also in subgraphs, functions and attributes."""
    if isinstance(message, message_type):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            value = getattr(message, field.name)
            if not isinstance(value, Message):
                for item in value:
                    yield from _find_messages(item, message_type)
            elif message.HasField(field.name):
                yield from _find_messages(value, message_type)
