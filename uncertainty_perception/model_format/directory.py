"""Locating, reading and writing a model directory."""

import json
import shutil
from pathlib import Path

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import (
    compute_sha256,
    create_directory_atomically,
    get_cache_directory,
)
from uncertainty_perception.model_format.graph_template import fill_graph_template
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.migration import (
    migrate_manifest,
    to_stored_manifest,
)

MANIFEST_FILENAME = "manifest.json"
GRAPH_FILENAME, FLOAT16_GRAPH_FILENAME = "graph.onnx", "graph_fp16.onnx"
WEIGHTS_FILENAME, GRAPH_TEMPLATE_FILENAME = "weights.safetensors", "graph_template.xz"
BUNDLED_MODELS_DIRECTORY = Path(__file__).parent.parent / "models"


def find_model(model: str | Path) -> Path:
    """Return the directory for a bundled model's name, or for a path. The name takes precedence.

    Raises:
        PerceptionError: The directory has no manifest.
    """
    bundled_names = sorted(
        path.parent.name for path in BUNDLED_MODELS_DIRECTORY.glob(f"*/{MANIFEST_FILENAME}")
    )
    model_directory = (
        BUNDLED_MODELS_DIRECTORY / model if model in bundled_names else Path(model).expanduser()
    )
    if not (model_directory / MANIFEST_FILENAME).is_file():
        raise PerceptionError(
            f"model '{model}' is neither a directory with a {MANIFEST_FILENAME} "
            f"nor one of: {', '.join(bundled_names)}"
        )
    return model_directory


def read_manifest(model_directory: Path) -> Manifest:
    """Read, migrate and validate a manifest. Raises `PerceptionError` if that fails."""
    path = model_directory / MANIFEST_FILENAME
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PerceptionError(f"cannot read {path}: {error}") from None
    return Manifest.from_mapping(migrate_manifest(values, path), path)


def write_manifest(model_directory: Path, manifest: Manifest) -> None:
    """Write the current format with one line per section, so that long arrays hide nothing."""
    stored = to_stored_manifest(manifest.to_dict())
    sections = (f'  "{name}": {json.dumps(value)}' for name, value in stored.items())
    (model_directory / MANIFEST_FILENAME).write_text("{\n" + ",\n".join(sections) + "\n}\n")


def read_graph(model_directory: Path, manifest: Manifest, float16: bool = False) -> bytes:
    """Return the serialized ONNX graph; with `float16`, the GPU graph if the model has one.

    Raises:
        PerceptionError: The file is missing, or its checksum differs from the manifest's.
    """
    if float16 and manifest.float16_graph_sha256:
        path, expected_sha256 = (
            model_directory / FLOAT16_GRAPH_FILENAME,
            manifest.float16_graph_sha256,
        )
    else:
        path, expected_sha256 = model_directory / GRAPH_FILENAME, manifest.graph_sha256
    if not path.is_file():
        raise PerceptionError(f"{path} is missing")
    graph = path.read_bytes()
    if (actual_sha256 := compute_sha256(graph)) != expected_sha256:
        raise PerceptionError(
            f"{path} is corrupt or does not match {MANIFEST_FILENAME}: "
            f"its SHA-256 starts with {actual_sha256[:12]!r}, expected {expected_sha256[:12]!r}"
        )
    return graph


def resolve_exported_model(model_directory: Path) -> Path:
    """Return `model_directory` if it has a graph, and otherwise its export in the cache.

    A model with a graph template is exported on first use.

    Raises:
        PerceptionError: The model has no graph, and none can be built without torch.
    """
    if read_manifest(model_directory).graph_sha256:
        return model_directory
    export_directory = get_export_cache_directory(model_directory)
    if export_directory.is_dir():
        return export_directory
    if not has_graph_template(model_directory):
        raise PerceptionError(
            f"model '{model_directory}' has no graph yet: "
            f"run `uncertainty-perception export {model_directory}` once"
        )
    try:
        with create_directory_atomically(export_directory) as directory:
            _export_from_template(model_directory, directory)
    except (PerceptionError, OSError):
        if not export_directory.is_dir():  # otherwise another process has finished first
            raise
    return export_directory


def has_graph_template(model_directory: Path) -> bool:
    return (model_directory / GRAPH_TEMPLATE_FILENAME).is_file()


def _export_from_template(source: Path, directory: Path) -> None:
    graphs = fill_graph_template(source / GRAPH_TEMPLATE_FILENAME, source / WEIGHTS_FILENAME)
    for filename in (GRAPH_FILENAME, FLOAT16_GRAPH_FILENAME):
        (directory / filename).write_bytes(graphs[filename])
    shutil.copyfile(source / WEIGHTS_FILENAME, directory / WEIGHTS_FILENAME)
    manifest = read_manifest(source).replace(
        graph_sha256=compute_sha256(graphs[GRAPH_FILENAME]),
        float16_graph_sha256=compute_sha256(graphs[FLOAT16_GRAPH_FILENAME]),
    )
    write_manifest(directory, manifest)


def get_export_cache_directory(model_directory: Path) -> Path:
    """Return where a model that is distributed without its graph is exported."""
    names = (MANIFEST_FILENAME, WEIGHTS_FILENAME, GRAPH_TEMPLATE_FILENAME)
    paths = (model_directory / name for name in names)
    content = b"".join(path.read_bytes() for path in paths if path.is_file())
    return get_cache_directory() / f"model-{compute_sha256(content)[:16]}"
