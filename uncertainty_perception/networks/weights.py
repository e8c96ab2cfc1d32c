"""Load and save a network's weights.safetensors."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import compute_sha256
from uncertainty_perception.model_format.directory import (
    MANIFEST_FILENAME,
    WEIGHTS_FILENAME,
    read_manifest,
)
from uncertainty_perception.model_format.migration import migrate_weights, to_stored_weights
from uncertainty_perception.networks.adapters import ADAPTER_KEY_PART
from uncertainty_perception.networks.network import Network


def save_weights(network: Network, directory: Path) -> None:
    """Store the kernels in float16, and round the network to what was stored."""
    weights = {
        name: (value.half() if value.ndim > 1 else value).cpu().contiguous()
        for name, value in get_stored_weights(network).items()
    }
    (directory / WEIGHTS_FILENAME).write_bytes(save(to_stored_weights(weights)))
    network.load_state_dict(weights, strict=False)


def check_has_weights(directory: Path) -> None:
    if read_manifest(directory).spec.is_imported:
        raise PerceptionError(
            f"{directory} is an imported model, which has no torch weights: ONNX Runtime runs it, "
            "and `calibrate` and `baseline` adapt it"
        )


def load_network(directory: Path) -> Network:
    """Load the model in `directory`. With `use_hub_weights`, the backbone is downloaded."""
    check_has_weights(directory)
    network, path = Network(read_manifest(directory).spec), directory / WEIGHTS_FILENAME
    try:
        weights = migrate_weights(load_file(path))
    except (OSError, SafetensorError) as error:
        raise PerceptionError(f"cannot read {path}: {error}") from None
    actual, expected = _get_shapes(weights), _get_shapes(get_stored_weights(network))
    for key in sorted(actual.keys() | expected.keys()):
        if actual.get(key) != expected.get(key):
            raise PerceptionError(
                f"{path} does not match {MANIFEST_FILENAME}: "
                f"tensor {key!r} has shape {actual.get(key)}, expected {expected.get(key)}"
            )
    network.load_state_dict(weights, strict=False)
    return network.eval()


def get_stored_weights(network: Network) -> dict[str, Tensor]:
    """Return the state dictionary without the tensors that come from the model hub."""
    use_hub_weights = network.spec.architecture.use_hub_weights
    return {
        name: tensor
        for name, tensor in network.state_dict().items()
        if not use_hub_weights or ".backbone." not in name or ADAPTER_KEY_PART in name
    }


def compute_model_digest(directory: Path) -> str:
    """Return a short hash of the manifest and the weights in `directory`."""
    try:
        contents = [
            (directory / name).read_bytes() for name in (MANIFEST_FILENAME, WEIGHTS_FILENAME)
        ]
    except OSError as error:
        raise PerceptionError(f"cannot read {error.filename}: {error.strerror}") from None
    return compute_sha256(b"".join(contents))[:16]


def _get_shapes(weights: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in weights.items()}
