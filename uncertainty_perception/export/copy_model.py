"""Copy a model, for commands that change only its manifest."""

import shutil
from pathlib import Path

from uncertainty_perception.core.errors import require_dependency
from uncertainty_perception.model_format.directory import (
    FLOAT16_GRAPH_FILENAME,
    GRAPH_FILENAME,
    WEIGHTS_FILENAME,
    read_manifest,
    write_manifest,
)


def copy_model(source: Path, directory: Path) -> None:
    """Copy a model in the written format. A graph without logits is exported again."""
    manifest = read_manifest(source)
    if not manifest.has_logits:
        with require_dependency(
            "changing a model whose graph has no logits", "install the extra [train]"
        ):
            from uncertainty_perception.export.onnx_export import rebuild_model
        rebuild_model(source, directory)
    else:
        for name in (
            GRAPH_FILENAME,
            *([] if manifest.spec.is_imported else [WEIGHTS_FILENAME]),
            *([FLOAT16_GRAPH_FILENAME] if manifest.float16_graph_sha256 else []),
        ):
            shutil.copyfile(source / name, directory / name)
        write_manifest(directory, manifest)
