"""CVAT's format "Segmentation mask 1.1": color masks, and a labelmap.txt that names the colors."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path, PurePosixPath

import numpy as np

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import write_file_atomically
from uncertainty_perception.core.resize import resize_labels
from uncertainty_perception.io.image_files import encode_image, load_image

LABEL_MAP_FILENAME, MASK_DIRECTORY = "labelmap.txt", "SegmentationClass"
IMAGE_SET_PATH = "ImageSets/Segmentation/default.txt"
BACKGROUND = "background"  # CVAT's name for black, which is unlabeled unless it is a class
COLOR_MULTIPLIER = 0x9E3779  # odd, so that the classes get distinct 24-bit colors
MAX_MEMBER_SIZE = 64_000_000  # bytes


def encode_mask(labels: np.ndarray, classes: list[str], size: tuple[int, int]) -> bytes:
    """Return (h, w) uint8 `labels` as a color PNG of `size`."""
    return encode_image(_get_colors(classes)[resize_labels(labels, size)], ".png")


def write_index(directory: Path, classes: list[str], names: list[str]) -> None:
    """Write the label map, and the list of the masks' `names`."""
    colors = {BACKGROUND: [0, 0, 0]}
    colors |= zip(map(_escape_name, classes), _get_colors(classes).tolist(), strict=True)
    lines = ["# label:color_rgb:parts:actions", "# The masks are model-labelled."]
    lines += ["{}:{},{},{}::".format(name, *color) for name, color in colors.items()]
    for path, rows in ((LABEL_MAP_FILENAME, lines), (IMAGE_SET_PATH, names)):
        write_file_atomically(directory / path, "\n".join([*rows, ""]).encode())


class MaskExport:
    """The masks of an export, as indices into `classes`, which grows by each new class in use.

    Attributes:
        masks: The file of each image's mask, by the image's name without its extension.
    """

    def __init__(self, root: Path | zipfile.Path, classes: list[str]) -> None:
        files = list(_list_files(root))
        label_maps = [path for path in files if path.name == LABEL_MAP_FILENAME]
        self.masks = {
            PurePosixPath(path.name).stem: path
            for path in files
            if MASK_DIRECTORY in PurePosixPath(str(path)).parts and path.name.endswith(".png")
        }
        if len(label_maps) != 1 or not self.masks:
            raise PerceptionError(
                f"{root} has {len(label_maps)} {LABEL_MAP_FILENAME} and {len(self.masks)} masks in "
                f'{MASK_DIRECTORY}: export from CVAT as "Segmentation mask 1.1"'
            )
        text = _read_member(label_maps[0]).decode("utf-8-sig", "replace")
        rows = re.findall(r"^([^#:\n][^:\n]*):\s*(\d+),\s*(\d+),\s*(\d+)", text, re.MULTILINE)
        self._names = {_pack_colors(np.array(rgb, int)).item(): name.strip() for name, *rgb in rows}
        self.classes = list(classes)

    def read_labels(self, name: str) -> np.ndarray:
        """Return (H, W) uint8. A color that the label map lacks raises `PerceptionError`."""
        path = self.masks[name]
        rgb = np.asarray(load_image(BytesIO(_read_member(path)), path).convert("RGB"), np.int32)
        colors, indices = np.unique(_pack_colors(rgb), return_inverse=True)
        labels = []
        for color in colors.tolist():
            if color and color not in self._names:
                raise PerceptionError(f"{path} has the color #{color:06x}, which no label has")
            labels.append(self._get_class_index(self._names.get(color, BACKGROUND)))
        return np.array(labels, np.uint8)[indices].reshape(rgb.shape[:2])

    def _get_class_index(self, name: str) -> int:
        names = [*map(_escape_name, self.classes)]
        if name in names:
            return names.index(name)
        if name == BACKGROUND:
            return IGNORE_INDEX
        if len(names) == IGNORE_INDEX:
            raise PerceptionError(f"the masks have more than {IGNORE_INDEX} classes")
        self.classes.append(name)
        return len(names)


@contextmanager
def open_mask_export(path: Path, classes: list[str]) -> Iterator[MaskExport]:
    """Open a ZIP file, or the directory into which one was extracted."""
    if path.is_dir():
        yield MaskExport(path, classes)
        return
    try:
        with zipfile.ZipFile(path) as archive:
            yield MaskExport(zipfile.Path(archive), classes)
    except zipfile.BadZipFile as error:
        raise PerceptionError(f"cannot read {path}: {error}") from None


def _escape_name(name: str) -> str:
    return re.sub(r"[:#\r\n]", "_", name).strip()


def _get_colors(classes: list[str]) -> np.ndarray:
    """Return (K, 3) uint8 RGB."""
    packed = (
        np.arange(1, len(classes) + 1) * COLOR_MULTIPLIER * [name != BACKGROUND for name in classes]
    )
    return (packed[:, None] >> np.array([16, 8, 0])).astype(np.uint8)


def _pack_colors(rgb: np.ndarray) -> np.ndarray:
    return rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]


def _list_files(directory: Path | zipfile.Path) -> Iterator[Path | zipfile.Path]:
    for path in directory.iterdir():
        if not path.name.startswith("."):
            yield from _list_files(path) if path.is_dir() else [path]


def _read_member(path: Path | zipfile.Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_MEMBER_SIZE + 1)
    if len(content) > MAX_MEMBER_SIZE:
        raise PerceptionError(f"{path} has more than {MAX_MEMBER_SIZE:,} bytes")
    return content
