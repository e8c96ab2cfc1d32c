"""Converting a directory of color and depth images to a dataset."""

import logging
import re
from pathlib import Path

import numpy as np
from tqdm import tqdm

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import create_directory_atomically
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.data.dataset import check_median_depth
from uncertainty_perception.data.dataset_writer import (
    METERS_PER_UNIT,
    DatasetWriter,
    describe_camera,
    encode_depth,
)
from uncertainty_perception.data.frame_pairing import check_depth_image, pair_stamps
from uncertainty_perception.data.ground_truth import read_depth
from uncertainty_perception.io.config import SourceConfig
from uncertainty_perception.io.image_files import (
    encode_image,
    list_images,
    read_image,
    sort_naturally,
)

COLOR_DIRECTORIES = ("rgb", "color", "colour", "images", "image")
DEPTH_DIRECTORIES = ("aligned_depth", "depth", "depths")
KIND_WORDS = re.compile("aligned|depth|rgb|colou?r|image", re.IGNORECASE)
TUM_LISTS, TUM_METERS_PER_UNIT = ("rgb.txt", "depth.txt"), 1 / 5000
# Seconds with a fraction, or nanoseconds since 1970.
STAMP_PATTERN = re.compile(r"\d+\.\d+|\d{19}")

logger = logging.getLogger(__name__)


def convert_directory_to_dataset(
    directory: Path,
    output_directory: Path,
    intrinsics: tuple[float, ...],
    meters_per_unit: float | None,
    interval: float,
    config: SourceConfig,
) -> dict[str, int]:
    """Write the dataset, and return each split's image count.

    Args:
        intrinsics: fx and fy, and optionally cx and cy, in pixels.
        meters_per_unit: It defaults to TUM's for a directory with its lists, else to millimeters.
        interval: Seconds between the images that are kept, if they have stamps.
    """
    is_tum = all((directory / name).is_file() for name in TUM_LISTS)
    pairs = _pair_tum_lists(directory, interval) if is_tum else _pair_files(directory, interval)
    if not intrinsics:
        raise PerceptionError(f"{directory} has no intrinsics: give --fx or --intrinsics")
    meters_per_unit = meters_per_unit or (TUM_METERS_PER_UNIT if is_tum else METERS_PER_UNIT)
    context = FrameContext(config.apply(None), roll=config.get_roll())
    with create_directory_atomically(output_directory) as root:
        writer, size, median_depths = DatasetWriter(root), None, []
        for index, (timestamp, color_path, depth_path) in enumerate(tqdm(pairs, delay=1)):
            try:
                rgb = read_image(color_path, config.bit_depth)
                size = size or (rgb.shape[1], rgb.shape[0])
                if rgb.shape[1::-1] != size:
                    raise PerceptionError(
                        f"{color_path} is not {size[0]}×{size[1]}, as the first is"
                    )
                depth = read_depth(depth_path, rgb, meters_per_unit)
                check_depth_image(depth, depth_path)
            except PerceptionError as error:
                writer.skip_frame(index, error)
                continue
            median_depths.append(np.median(depth[depth > 0][::16]))
            writer.write_file(index, "images", encode_image(rgb, ".jpg"))
            writer.write_file(index, "depth", encode_depth(depth))
            writer.add_frame(index, context._replace(timestamp=timestamp))
        description = {}
        if size and median_depths:
            median_depth = float(np.median(median_depths))
            check_median_depth(median_depth, f"--depth-scale {meters_per_unit:g}", directory)
            logger.warning(
                "With --depth-scale %g, the median depth is %.2f m.", meters_per_unit, median_depth
            )
            camera = CameraModel.from_focal_lengths(*size, *intrinsics[:2])
            if intrinsics[2:]:
                camera = CameraModel(*size, *intrinsics[:4])  # type: ignore[arg-type]
            description = {
                "depth_scale": METERS_PER_UNIT,
                "camera": describe_camera(camera.validate()),
            }
        return writer.finish(description, directory, "pairs of color and depth")


Pair = tuple[float, Path, Path]  # seconds or a position in the sequence, color and depth


def _pair_tum_lists(directory: Path, interval: float) -> list[Pair]:
    color, depth = (_read_tum_list(directory / name) for name in TUM_LISTS)
    return _pair_stamped_files(color, depth, interval)


def _read_tum_list(path: Path) -> list[tuple[float, Path]]:
    rows = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            match = re.fullmatch(r"\s*(\d+\.?\d*)[\s,]+(\S.*?)\s*", line)
            if not match:
                raise PerceptionError(
                    f"{path}, line {number}: expected a timestamp and a file name"
                )
            rows.append((float(match[1]), path.parent / match[2].replace("\\", "/")))
    return rows


def _pair_files(directory: Path, interval: float) -> list[Pair]:
    """Pair files by the stamps that name them, or by names that differ only in their kind."""
    children = {path.name.lower(): path for path in directory.iterdir() if path.is_dir()}
    color, depth = (
        next((list_images(children[name]) for name in names if name in children), [])
        for names in (COLOR_DIRECTORIES, DEPTH_DIRECTORIES)
    )
    if not (color or depth):
        depth = [path for path in list_images(directory) if "depth" in path.name.lower()]
        color = sorted({*list_images(directory)} - {*depth})
    if not (color and depth):
        raise PerceptionError(
            f"{directory} has {len(color)} color and {len(depth)} depth images, expected a bag, "
            f"or directories named {COLOR_DIRECTORIES[0]} and depth"
        )
    if all(STAMP_PATTERN.fullmatch(path.stem) for path in (*color, *depth)):
        color_rows, depth_rows = (
            [(float(path.stem) / (1 if "." in path.stem else 1e9), path) for path in paths]
            for paths in (color, depth)
        )
        return _pair_stamped_files(color_rows, depth_rows, interval)
    depth_by_key = {KIND_WORDS.sub("", path.stem).strip("._- "): path for path in depth}
    pairs = [
        (float(position), path, depth_by_key[key])
        for position, path in enumerate(sort_naturally(color))
        if (key := KIND_WORDS.sub("", path.stem).strip("._- ")) in depth_by_key
    ]
    if len(pairs) < len(color):
        logger.warning(
            "%d color images have no depth image of their name.", len(color) - len(pairs)
        )
    return pairs


def _pair_stamped_files(
    color: list[tuple[float, Path]], depth: list[tuple[float, Path]], interval: float
) -> list[Pair]:
    indices = pair_stamps([row[0] for row in color], [row[0] for row in depth], interval)
    return [(*color[first], depth[second][1]) for first, second in indices]
