"""Conversion between stored model formats and the in-memory form.

This is the only module that knows a format version or a stored name. Formats 1 to 8 are read, and
format 8 is written.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.model_format import signature

FORMAT_VERSION = 8

# For each section of the manifest, the stored name of each renamed field and its name in code.
# A section's path is the same in both forms, except for the two penalties, which are listed twice.
_PENALTY_FIELDS = {"cell_floor": "cell_threshold", "frame_floor": "frame_threshold"}
_THRESHOLD_FIELDS = {
    "distance_limit": "distance_threshold",
    "epistemic_ratio_limit": "epistemic_ratio_threshold",
}
_MANIFEST_FIELDS = {
    "": {"figures": "metrics", "half_graph_sha256": "float16_graph_sha256"},
    "/spec": {"camera": "training_camera"},
    "/spec/preprocessing": {
        "pixels": "pixel_count",
        "multiple": "size_divisor",
        "size": "fixed_size",
    },
    "/spec/architecture": {"borrowed": "use_hub_weights", "harm_width": "degradation_head_width"},
    "/spec/method": {"members": "member_count"},
    "/calibration": {
        "accuracies": "bin_accuracies",
        "label_discount": "segmentation_penalty",
        "depth_discount": "depth_penalty",
        "familiar_novelty": "novelty_threshold",
    },
    "/calibration/label_discount": _PENALTY_FIELDS,
    "/calibration/segmentation_penalty": _PENALTY_FIELDS,
    "/calibration/depth_discount": _PENALTY_FIELDS,
    "/calibration/depth_penalty": _PENALTY_FIELDS,
    "/calibration/depth": {"lens_factor": "focal_length_ratio", "levels": "coverage_levels"},
    "/baseline": {
        **_THRESHOLD_FIELDS,
        "distance_floor": "distance_offset",
        "typical_epistemic": "median_epistemic",
        "typical_confidence": "median_confidence",
    },
    "/baseline/features": {"directions": "components"},
    "/baseline/sites": {**_THRESHOLD_FIELDS, "centres": "centroids"},
}

_TENSOR_NAMES = {
    "picture": signature.IMAGE,
    "masks": signature.HEAD_DROPOUT_MASKS,
    "trunk_masks": signature.TRUNK_DROPOUT_MASKS,
    "scales": signature.LOGIT_SCALES,
    "biases": signature.LOGIT_BIASES,
    "statistics": "feature_statistics",
    "harm": "degradation",
    "depth_aleatoric": "log_depth_aleatoric_variance",
    "depth_epistemic": "log_depth_epistemic_variance",
}
_TEMPERATURE = "temperature"  # format 1 takes it instead of logit scales and biases
_CHANNELS_LAST_LOGITS = "logits"  # formats 2 and 3

_WEIGHT_KEY_PATTERNS = (
    (r"^harm\.", "degradation_head."),
    # Format 1.
    (r"^trunk\.backbone\.", "branch0.backbone.layers."),
    (r"^trunk\.", "branch0.decoder."),
    (r"^(segmentation|depth)\.", r"branch0.heads.\1.0."),
)

TensorT = TypeVar("TensorT")


def migrate_manifest(stored: Any, origin: object) -> dict[str, Any]:
    """Convert a parsed manifest.json of any format to the fields of `Manifest`.

    Raises:
        PerceptionError: If the format version is unknown. The message starts with `origin`.
    """
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int | float) or version not in range(1, FORMAT_VERSION + 1):
        raise PerceptionError(
            f"{origin} has format_version {version}, and this release reads 1 to "
            f"{FORMAT_VERSION}: a newer model needs a newer uncertainty_perception"
        )
    fields = _rename_fields(stored, _MANIFEST_FIELDS)
    del fields["format_version"]
    with suppress(KeyError, TypeError, AttributeError):  # validation reports a malformed manifest
        spec = fields["spec"]
        if version == 1:
            fields["has_logits"] = False
            spec["method"] = {
                "dropout": spec["architecture"].pop("dropout"),
                "likelihood": "laplace",
            }
        if version <= 2:
            spec["architecture"].setdefault("degradation_head_width", 0)
    if version <= 3:
        fields.setdefault("float16_graph_sha256", "")
    return fields


def to_stored_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the fields of `Manifest`, as nested dictionaries, to the written format."""
    inverse = {
        section: {name: stored_name for stored_name, name in names.items()}
        for section, names in _MANIFEST_FIELDS.items()
    }
    stored = _rename_fields(fields, inverse)
    if not stored.pop("has_logits"):
        raise ValueError(f"has_logits is False, but format {FORMAT_VERSION} requires logits")
    return {"format_version": FORMAT_VERSION, **stored}


def _rename_fields(value: Any, names: dict[str, dict[str, str]], section: str = "") -> Any:
    if section not in names:
        return value
    if isinstance(value, list):
        return [_rename_fields(item, names, section) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        names[section].get(key, key): _rename_fields(item, names, f"{section}/{key}")
        for key, item in value.items()
    }


def migrate_tensor_name(stored_name: str) -> str:
    """Return the name in code of a graph's input or output."""
    if stored_name == _CHANNELS_LAST_LOGITS:
        return signature.CLASS_LOGITS
    return _TENSOR_NAMES.get(stored_name, stored_name)


def to_stored_tensor_name(name: str) -> str:
    """Return the name that the written format gives to a graph's input or output."""
    return next((stored for stored, in_code in _TENSOR_NAMES.items() if in_code == name), name)


def to_stored_inputs(
    inputs: Mapping[str, np.ndarray], stored_names: Iterable[str]
) -> dict[str, np.ndarray]:
    """Return the arrays that a graph with the input names `stored_names` takes."""
    return {
        name: _compute_temperature(inputs)
        if name == _TEMPERATURE
        else inputs[migrate_tensor_name(name)]
        for name in stored_names
    }


def _compute_temperature(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    scales = inputs[signature.LOGIT_SCALES]
    return 1 / scales[:1] if scales.size else np.ones(1, np.float32)


def migrate_outputs(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert a graph's outputs to the names and layouts of `signature.py`."""
    return {
        migrate_tensor_name(name): np.moveaxis(values, -1, 1)
        if name == _CHANNELS_LAST_LOGITS
        else values
        for name, values in stored.items()
    }


def migrate_weights(stored: dict[str, TensorT]) -> dict[str, TensorT]:
    """Convert the keys of a weights file of any format to `Network`'s state dictionary keys."""
    for pattern, replacement in _WEIGHT_KEY_PATTERNS:
        stored = {re.sub(pattern, replacement, key): value for key, value in stored.items()}
    return stored


def to_stored_weights(weights: dict[str, TensorT]) -> dict[str, TensorT]:
    """Convert `Network`'s state dictionary keys to those of the written format."""
    return {re.sub(r"^degradation_head\.", "harm.", key): value for key, value in weights.items()}
