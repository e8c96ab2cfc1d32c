"""A split's poses.csv: each image's timestamp, and the base's pose in the odometry frame."""

import codecs
import csv
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.io.image_files import IMAGE_SUFFIXES

POSES_FILENAME = "poses.csv"
COLUMNS = ("name", "seconds", "x", "y", "yaw")
DELIMITERS = ",;\t"


class StampedPose(NamedTuple):
    """`timestamp` is in seconds."""

    timestamp: float
    pose: Pose2D


def read_poses(path: Path, image_paths: list[Path]) -> dict[Path, StampedPose]:
    """Return each image's pose. Other rows and other columns are ignored.

    The file may be saved by a spreadsheet: with a byte order mark, semicolons or tabs, decimal
    commas, empty rows, and numeric names that have lost their leading zeros.

    Raises:
        PerceptionError: A column or an image's row is missing, or a row is invalid or repeated.
    """
    poses: dict[str, StampedPose] = {}
    for line_number, row in _read_rows(path):
        origin = f"{path}, line {line_number}"
        name, suffix = row["name"], Path(row["name"]).suffix
        if suffix.lower() in IMAGE_SUFFIXES:
            name = name.removesuffix(suffix)
        if name in poses:
            raise PerceptionError(f"{origin}: name {name!r} is repeated, expected one row for it")
        timestamp, *pose = (_parse_number(row[column], column, origin) for column in COLUMNS[1:])
        poses[name] = StampedPose(timestamp, Pose2D(*pose))
    matched = {}
    for image_path in image_paths:
        stem = image_path.stem
        name = str(int(stem)) if stem not in poses and stem.isdecimal() else stem
        if name not in poses:
            raise PerceptionError(f"{path} has no row named {stem!r}, expected one for each image")
        matched[image_path] = poses[name]
    return matched


def write_poses(path: Path, poses: Mapping[str, StampedPose]) -> None:
    """Write one row for each image name."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for name, (timestamp, pose) in poses.items():
            writer.writerow([name, *(f"{value:.6f}" for value in (timestamp, *pose))])


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each data row's line number and its cells, by column name."""
    lines = _decode_text(path.read_bytes()).splitlines()
    if lines and lines[0].lower().startswith("sep="):  # Excel's delimiter hint
        lines[0] = ""
    delimiter = max(DELIMITERS, key=next(filter(str.strip, lines), "").count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise PerceptionError(f"{path} is not a CSV file: {error}") from None
    rows = [(line_number, cells) for line_number, cells in rows if any(cells)]
    header = [name.lower() for name in rows[0][1]] if rows else []
    if not set(COLUMNS) <= set(header):
        raise PerceptionError(
            f"{path} has the header {','.join(header)[:80]!r}, expected {','.join(COLUMNS)!r}"
        )
    for line_number, cells in rows[1:]:
        if any(cells[len(header) :]):  # such as unquoted decimal commas
            raise PerceptionError(
                f"{path}, line {line_number} has {len(cells)} cells, expected {len(header)}"
            )
        yield line_number, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _decode_text(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


def _parse_number(text: str, column: str, origin: str) -> float:
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise PerceptionError(f"{origin}: {column} is {text!r}, expected a finite number")
    return value
