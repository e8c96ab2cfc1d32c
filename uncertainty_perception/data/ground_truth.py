"""Reading a dataset's depth and label files."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.resize import has_same_aspect_ratio, resize_nearest
from uncertainty_perception.data.dataset_config import DATASET_CONFIG_FILENAME
from uncertainty_perception.io.depth_messages import SATURATED_DEPTH
from uncertainty_perception.io.image_files import load_image


def read_depth(path: Path, rgb: np.ndarray, meters_per_unit: float) -> np.ndarray:
    """Return (H, W) float32 meters at the size of `rgb`, with 0 for no measurement."""
    image = load_image(path, path)
    values = _convert_to_map(image.convert("RGBA") if image.mode == "P" else image, path)
    values = _resize_to_image(values, rgb, path).astype(np.float32)
    values[~((values > 0) & (values < math.inf)) | (values == SATURATED_DEPTH)] = 0
    return values * meters_per_unit


def read_labels(path: Path, rgb: np.ndarray, class_count: int) -> np.ndarray:
    """Return (H, W) uint8 at the size of `rgb`. An invalid label raises `PerceptionError`."""
    image = load_image(path, path)
    labels = _convert_to_map(image, path)
    if image.mode == "P":
        labels = _resolve_palette(labels, np.asarray(image.convert("RGBA")), class_count, path)
    elif image.mode == "1" and class_count > 2 and labels.any():
        raise _create_ambiguity_error(path)
    if (invalid_labels := _find_invalid_labels(labels, class_count)).size:
        raise PerceptionError(
            f"{path} has label {invalid_labels[0]:g}, expected 0 to {class_count - 1} for the "
            f"classes in {DATASET_CONFIG_FILENAME}, or {IGNORE_INDEX} for unlabeled"
        )
    return _resize_to_image(labels, rgb, path).astype(np.uint8)


def _resolve_palette(
    indices: np.ndarray, colors: np.ndarray, class_count: int, path: Path
) -> np.ndarray:
    """Return the gray values if they are labels, as after a PNG optimizer, and else the indices."""
    grays = colors[..., 0]
    if _has_color(colors) or _find_invalid_labels(grays, class_count).size:
        return indices
    if class_count == 2 and (indices[grays == IGNORE_INDEX] < 2).any() and not (grays == 1).any():
        raise _create_ambiguity_error(path)
    return grays


def _create_ambiguity_error(path: Path) -> PerceptionError:
    return PerceptionError(
        f"{path} is black and white, and white may be a class or {IGNORE_INDEX} for unlabeled: "
        "save it as 8-bit grayscale with the class indices"
    )


def _find_invalid_labels(labels: np.ndarray, class_count: int) -> np.ndarray:
    return labels[((labels >= class_count) | (labels < 0)) & (labels != IGNORE_INDEX)]


def _has_color(values: np.ndarray) -> bool:
    return values.shape[2] >= 3 and bool((values[..., 1:3] != values[..., :1]).any())


def _convert_to_map(image: Image.Image, path: Path) -> np.ndarray:
    """Return the (H, W) values of a gray image, or the indices of a palette image."""
    values = np.asarray(image)
    if values.ndim == 3 and _has_color(values):
        raise PerceptionError(f"{path} is a color image, expected one channel or a palette PNG")
    return values[..., 0] if values.ndim == 3 else values


def _resize_to_image(values: np.ndarray, rgb: np.ndarray, path: Path) -> np.ndarray:
    if values.shape == rgb.shape[:2]:
        return values
    if not has_same_aspect_ratio(values.shape, rgb.shape):
        raise PerceptionError(
            f"{path} is {values.shape[1]}×{values.shape[0]}, expected the aspect ratio of its "
            f"image, {rgb.shape[1]}×{rgb.shape[0]}"
        )
    return resize_nearest(values, (rgb.shape[1], rgb.shape[0]))
