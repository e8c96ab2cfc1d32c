"""A model's graphs without the tensors of its hub backbone, and filling those in without torch.

The file is xz-compressed: one line of JSON, which is a `TemplateHeader`, and then the bytes of each
graph in the header's order, less its slots.
"""

import json
import logging
import lzma
from io import BytesIO
from pathlib import Path

import numpy as np

from uncertainty_perception.core.config import Config
from uncertainty_perception.core.errors import PerceptionError, require_dependency
from uncertainty_perception.core.filesystem import compute_sha256

HUB_FILENAME = "model.safetensors"
HUB_HINT = "pip install huggingface_hub safetensors"

logger = logging.getLogger(__name__)


class Slot(Config, frozen=True):
    """The hub tensor `key`, in float16, follows `preceding_byte_count` bytes of the template."""

    preceding_byte_count: int
    key: str
    is_transposed: bool


class GraphLayout(Config, frozen=True):
    slots: list[Slot]
    trailing_byte_count: int


class TemplateHeader(Config, frozen=True):
    """The hub file that fills the template, and the layout of each graph by its file name."""

    repository: str
    revision: str
    sha256: str
    graphs: dict[str, GraphLayout]


def write_graph_template(path: Path, header: TemplateHeader, content: bytes) -> None:
    path.write_bytes(lzma.compress(json.dumps(header, default=dict).encode() + b"\n" + content))


def fill_graph_template(path: Path, weights_path: Path) -> dict[str, bytes]:
    """Return each graph by its file name, with the adapters in `weights_path` merged in.

    Raises:
        PerceptionError: The template is corrupt, or the backbone is unavailable or has changed.
    """
    try:
        content = BytesIO(lzma.decompress(path.read_bytes()))
    except lzma.LZMAError as error:
        raise PerceptionError(f"cannot read {path}: {error}") from None
    header = TemplateHeader.from_mapping(json.loads(content.readline()), path)
    logger.warning("Preparing %s from %s, once.", path.parent.name, header.repository)
    hub_path = download_backbone(header.repository, header.revision)
    if (sha256 := compute_sha256(hub_path.read_bytes())) != header.sha256:
        raise PerceptionError(
            f"the SHA-256 of {hub_path} starts with {sha256[:12]!r}, expected "
            f"{header.sha256[:12]!r}: delete {hub_path.resolve()} to download it again"
        )
    tensors, graphs = load_backbone_tensors(hub_path, weights_path), {}
    for filename, layout in header.graphs.items():
        parts = []
        for slot in layout.slots:
            tensor = tensors[slot.key].T if slot.is_transposed else tensors[slot.key]
            parts += [content.read(slot.preceding_byte_count), tensor.tobytes()]
        graphs[filename] = b"".join([*parts, content.read(layout.trailing_byte_count)])
    return graphs


def download_backbone(repository: str, revision: str | None = None) -> Path:
    """Return the weights file in the hub's cache. Its directory's name is the revision."""
    with require_dependency("downloading a backbone", HUB_HINT):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(repository, HUB_FILENAME, revision=revision))
    except Exception as error:  # the hub's client raises many types
        raise PerceptionError(
            f"cannot download {repository} from the model hub ({type(error).__name__}): go online, "
            "or copy the result of `uncertainty-perception export MODEL --out DIRECTORY` from a "
            "machine that is"
        ) from None


def load_backbone_tensors(hub_path: Path, weights_path: Path) -> dict[str, np.ndarray]:
    """Return the hub's tensors in float16, each plus its low-rank adapter if it has one."""
    with require_dependency("reading a backbone", HUB_HINT):
        from safetensors.numpy import load_file
    tensors, weights = load_file(hub_path), load_file(weights_path)
    for name, up in weights.items():
        if name.startswith("branch0.") and name.endswith(".adapter_up"):
            layer = name.removesuffix("adapter_up")
            key = max((key for key in tensors if f"{layer}weight".endswith(f".{key}")), key=len)
            down = weights[f"{layer}adapter_down"]
            tensors[key] = tensors[key] + up.astype(np.float32) @ down.astype(np.float32)
    return {key: tensor.astype("<f2") for key, tensor in tensors.items()}
