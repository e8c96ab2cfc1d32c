"""Replace an exported model's graphs by a template, which is small enough to distribute."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import timm

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import compute_sha256
from uncertainty_perception.model_format.directory import (
    FLOAT16_GRAPH_FILENAME,
    GRAPH_FILENAME,
    GRAPH_TEMPLATE_FILENAME,
    WEIGHTS_FILENAME,
    read_manifest,
    write_manifest,
)
from uncertainty_perception.model_format.graph_template import (
    GraphLayout,
    Slot,
    TemplateHeader,
    download_backbone,
    load_backbone_tensors,
    write_graph_template,
)

# Torch and NumPy can round a merged adapter to adjacent float16 values.
FLOAT16_TOLERANCES = {"rtol": 2e-3, "atol": 1e-6}


def remove_backbone(directory: Path) -> None:
    """Convert the exported model in `directory` in place."""
    manifest = read_manifest(directory)
    architecture = manifest.spec.architecture
    if not architecture.use_hub_weights:
        raise PerceptionError(
            f"--without-backbone needs a backbone that is frozen or tuned with adapters, but "
            f"training has changed the weights of {architecture.backbone}"
        )
    pretrained_config = timm.get_pretrained_cfg(architecture.backbone)
    assert pretrained_config and pretrained_config.hf_hub_id
    hub_path = download_backbone(pretrained_config.hf_hub_id)
    tensors = load_backbone_tensors(hub_path, directory / WEIGHTS_FILENAME)
    layouts, parts = {}, []
    for filename in (GRAPH_FILENAME, FLOAT16_GRAPH_FILENAME):
        graph, slots, position = (directory / filename).read_bytes(), [], 0
        for offset, key, is_transposed in _find_tensors(graph, tensors):
            parts.append(graph[position:offset])
            slots.append(
                Slot(preceding_byte_count=offset - position, key=key, is_transposed=is_transposed)
            )
            position = offset + tensors[key].nbytes
        parts.append(graph[position:])
        layouts[filename] = GraphLayout(slots=slots, trailing_byte_count=len(graph) - position)
        (directory / filename).unlink()
    header = TemplateHeader(
        repository=pretrained_config.hf_hub_id,
        revision=hub_path.parent.name,
        sha256=compute_sha256(hub_path.read_bytes()),
        graphs=layouts,
    )
    write_graph_template(directory / GRAPH_TEMPLATE_FILENAME, header, b"".join(parts))
    write_manifest(directory, manifest.replace(graph_sha256="", float16_graph_sha256=""))


def _find_tensors(graph: bytes, tensors: dict[str, np.ndarray]) -> Iterator[tuple[int, str, bool]]:
    """Yield the byte offset, key and transposition of each of `tensors` in `graph`, in order.

    They are matched by value, since the exporter renames the tensors that it transposes.
    """
    position = 0
    for initializer in onnx.load_from_string(graph).graph.initializer:
        if initializer.data_type != onnx.TensorProto.FLOAT16:
            continue
        values = onnx.numpy_helper.to_array(initializer)
        matches = (
            (key, is_transposed)
            for key, tensor in tensors.items()
            for is_transposed in (False, True)
            if _is_close(tensor.T if is_transposed else tensor, values)
        )
        if match := next(matches, None):
            offset = graph.index(initializer.raw_data, position)
            position = offset + values.nbytes
            yield offset, *match


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and all(
        np.allclose(first[rows], second[rows], **FLOAT16_TOLERANCES)  # type: ignore[arg-type]
        for rows in (slice(1), slice(None))  # the first row rejects most pairs quickly
    )
