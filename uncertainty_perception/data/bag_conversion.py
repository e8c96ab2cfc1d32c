"""Converting a bag with a color camera and a depth camera, a scan or a cloud to a dataset."""

import logging
import math
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from uncertainty_perception.core.camera import INTRINSICS_TOLERANCE, CameraModel
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import create_directory_atomically
from uncertainty_perception.core.resize import has_same_aspect_ratio
from uncertainty_perception.data.dataset_writer import (
    METERS_PER_UNIT,
    DatasetWriter,
    describe_camera,
    encode_depth,
    encode_map,
    rasterize_measurements,
)
from uncertainty_perception.data.frame_pairing import (
    MAX_STAMP_OFFSET_SECONDS,
    check_depth_image,
    is_due,
    pair_stamps,
)
from uncertainty_perception.io import bag
from uncertainty_perception.io.bag_context import (
    CLOUD_TYPE,
    GROUND_PLANE_INPUT,
    SCAN_TYPE,
    BagContextReader,
)
from uncertainty_perception.io.camera_info import get_camera_info_topic, get_stamp_seconds
from uncertainty_perception.io.color_messages import decode_color_message
from uncertainty_perception.io.config import SourceConfig
from uncertainty_perception.io.depth_messages import decode_depth_message, is_depth_message
from uncertainty_perception.io.frames import CameraImage
from uncertainty_perception.io.image_files import encode_image

COLOR_KEYWORDS = ("color", "rgb")
ALIGNED_KEYWORDS = ("aligned", "registered", "to_rgb", "to_color")

logger = logging.getLogger(__name__)


def convert_bag_to_dataset(
    path: Path,
    output_directory: Path,
    color_topic: str = "",
    depth_topic: str = "",
    interval: float = 0.2,
    fx: float | None = None,
    is_aligned: bool = False,
    source_config: SourceConfig | None = None,
) -> dict[str, int]:
    """Write the dataset, and return each split's image count.

    Args:
        color_topic, depth_topic: If empty, the topic is selected by its encoding and name.
        interval: Seconds between the images that are kept.
        fx: Focal length in pixels, which replaces the bag's intrinsics.
        is_aligned: Skip the check that depth is aligned with color.
        source_config: The bit depth, the robot's frames, and a scan or cloud to use as depth.

    Raises:
        PerceptionError: A topic or the intrinsics are missing, depth is not aligned, or too few
            pairs are usable.
    """
    config = source_config or SourceConfig()
    if depth_topic and (config.scan_topic or config.points_topic):
        raise PerceptionError("give --depth-topic, or --scan-topic and --points-topic, not both")
    with create_directory_atomically(output_directory) as root:
        counts, _ = bag.list_image_topics(path)
        first_messages = {topic: bag.read_first_message(path, topic) for topic in counts}
        depth_topics = [topic for topic in counts if is_depth_message(topic, first_messages[topic])]
        color_topics = [topic for topic in counts if topic not in depth_topics]
        color_topic = bag.select_topic(
            path, color_topic, color_topics, "color", "--topic", COLOR_KEYWORDS
        )
        if not (depth_topic or depth_topics or config.scan_topic or config.points_topic):
            config = _select_range_topic(path, config)
        is_sparse = bool(config.scan_topic or config.points_topic)
        if not is_sparse:
            depth_topic = bag.select_topic(
                path, depth_topic, depth_topics, "depth", "--depth-topic", ALIGNED_KEYWORDS
            )
        color_message = first_messages[color_topic]
        rgb = decode_color_message(color_message, config.bit_depth)
        camera, writer = _read_color_camera(path, color_topic, rgb, fx), DatasetWriter(root)
        converter = BagConverter(path, color_topic, camera, config, writer)
        if is_sparse:
            converter.write_sparse_frames(interval, counts[color_topic])
            description = "images with measurements in view,"
        else:
            if not is_aligned:
                _check_alignment(
                    path, camera, color_message, depth_topic, first_messages[depth_topic]
                )
            converter.write_pairs(depth_topic, interval, counts[color_topic] + counts[depth_topic])
            description = (
                f"pairs of color and depth, stamped within {MAX_STAMP_OFFSET_SECONDS} s of each "
                "other and"
            )
        values = {"depth_scale": METERS_PER_UNIT, "camera": describe_camera(camera)}
        return writer.finish(values, path, f"{description} {interval} s apart")


class BagConverter:
    """Passes the frames of `color_topic` to `writer`."""

    def __init__(
        self,
        path: Path,
        color_topic: str,
        camera: CameraModel,
        config: SourceConfig,
        writer: DatasetWriter,
    ) -> None:
        self._path, self._color_topic, self._camera = path, color_topic, camera
        self._config, self._writer = config, writer
        self._input_errors: dict[str, PerceptionError] = {}

    def write_pairs(self, depth_topic: str, interval: float, message_count: int) -> None:
        """Write the color images that have a depth image with their stamp."""
        stamps: dict[str, list[float]] = {self._color_topic: [], depth_topic: []}
        for topic, record_time, message in self._read(stamps, message_count, "pairing"):
            stamps[topic].append(get_stamp_seconds(message) or record_time / 1e9)
        pairs = pair_stamps(stamps[self._color_topic], stamps[depth_topic], interval)
        # For each topic, the index of each message's pair.
        indices = {
            topic: {pair[column]: index for index, pair in enumerate(pairs)}
            for column, topic in enumerate(stamps)
        }
        message_counts, has_extrinsics = dict.fromkeys(stamps, 0), False
        with self._open_context_reader() as reader:
            for topic, record_time, message in self._read(stamps, message_count, "writing"):
                index = indices[topic].get(message_counts[topic])
                message_counts[topic] += 1
                if index is None:
                    continue
                try:
                    if topic == self._color_topic:
                        context = reader.read_context(message, record_time)
                        has_extrinsics |= context.extrinsics is not None
                        self._writer.add_frame(index, context)
                        self._write_image(index, message)
                    else:
                        depth = self._check_aspect_ratio(decode_depth_message(message), topic)
                        check_depth_image(depth, topic)
                        self._writer.write_file(index, "depth", encode_map(depth))
                except PerceptionError as error:
                    self._writer.skip_frame(index, error)
        self._report_extrinsics(has_extrinsics)

    def write_sparse_frames(self, interval: float, message_count: int) -> None:
        """Write the color images with the scan and the cloud projected into them."""
        previous_stamp, has_extrinsics, index = -math.inf, False, 0
        sensor_topics = self._config.scan_topic, self._config.points_topic
        with self._open_context_reader() as reader:
            for _, record_time, message in self._read(
                [self._color_topic], message_count, "writing"
            ):
                stamp = get_stamp_seconds(message) or record_time / 1e9
                if not is_due(stamp, previous_stamp, interval):
                    continue
                previous_stamp = stamp
                try:
                    context = reader.read_context(message, record_time)
                    has_extrinsics |= context.extrinsics is not None
                    if (depth := rasterize_measurements(context, self._camera)) is None:
                        causes = (
                            f"{name}: {error}"
                            for name, error in self._input_errors.items()
                            if name != GROUND_PLANE_INPUT and context.points is None
                        )
                        topics = " and ".join(filter(None, sensor_topics))
                        raise PerceptionError(next(causes, f"{topics}: no point is in the image"))
                    self._write_image(index, message)
                    self._writer.write_file(index, "depth", encode_depth(depth))
                    self._writer.add_frame(index, context)
                except PerceptionError as error:
                    self._writer.skip_frame(index, error)
                index += 1
        self._report_extrinsics(has_extrinsics)

    def _read(self, topics: Iterable[str], total: int, description: str) -> Iterable[bag.BagRecord]:
        records = bag.read_messages(self._path, *topics)
        return tqdm(records, desc=description, total=total, unit="message", delay=1)

    def _open_context_reader(self) -> closing[BagContextReader]:
        return closing(BagContextReader(self._path, self._config, self._input_errors.__setitem__))

    def _write_image(self, index: int, message: Any) -> None:
        rgb = decode_color_message(message, self._config.bit_depth)
        content = encode_image(self._check_aspect_ratio(rgb, self._color_topic), ".jpg")
        self._writer.write_file(index, "images", content)

    def _check_aspect_ratio(self, pixels: np.ndarray, topic: str) -> np.ndarray:
        width, height = self._camera.size
        if not has_same_aspect_ratio(pixels.shape, (height, width)):
            raise PerceptionError(
                f"{topic} is {pixels.shape[1]}×{pixels.shape[0]}, expected the aspect ratio of "
                f"{width}×{height}"
            )
        return pixels

    def _report_extrinsics(self, has_extrinsics: bool) -> None:
        if not has_extrinsics and (error := self._input_errors.get(GROUND_PLANE_INPUT)):
            logger.warning("Writing no extrinsics: %s", error)


def _select_range_topic(path: Path, config: SourceConfig) -> SourceConfig:
    """Return `config` with the bag's point cloud, or else with its scan, if it has one."""
    message_types = bag.read_summary(path).message_types
    for message_type, name in ((CLOUD_TYPE, "points"), (SCAN_TYPE, "scan")):
        if topics := [topic for topic in message_types if message_types[topic] == message_type]:
            topic = bag.select_topic(
                path, "", topics, message_type.rpartition("/")[2], f"--{name}-topic"
            )
            logger.warning("Using %s as sparse depth.", topic)
            return config.replace(**{f"{name}_topic": topic})
    return config


def _read_color_camera(path: Path, topic: str, rgb: np.ndarray, fx: float | None) -> CameraModel:
    info_topic = get_camera_info_topic(topic)
    image = CameraImage.from_camera_info(rgb, bag.read_first_message(path, info_topic), topic)
    _, camera, intrinsics_error = image.with_focal_length(fx)
    if camera is None:
        reason = intrinsics_error and f" ({intrinsics_error})"
        raise PerceptionError(f"{path} has no usable intrinsics on {info_topic}{reason}: give --fx")
    return camera


def _check_alignment(
    path: Path, camera: CameraModel, color_message: Any, depth_topic: str, depth_message: Any
) -> None:
    """Reject depth from another viewpoint, which would train shifted edges and wrong scales."""
    depth = decode_depth_message(depth_message)
    depth_info = bag.read_first_message(path, get_camera_info_topic(depth_topic))
    depth_camera = CameraImage.from_camera_info(depth, depth_info, depth_topic).camera_model
    if not has_same_aspect_ratio(depth.shape, (camera.height, camera.width)):
        raise PerceptionError(
            f"{depth_topic} is {depth.shape[1]}×{depth.shape[0]}, expected the aspect ratio of "
            f"the color images, {camera.width}×{camera.height}"
        )
    mismatch = None
    if depth_camera:
        difference = np.abs(depth_camera.resize(*camera.size).matrix - camera.matrix).max()
        if difference > INTRINSICS_TOLERANCE * camera.fx:
            mismatch = f"intrinsics differ by {difference:.1f} pixels"
    elif (depth_frame := depth_message.header.frame_id) != color_message.header.frame_id:
        mismatch = f"frames differ ({depth_frame!r} and {color_message.header.frame_id!r})"
    if mismatch:
        raise PerceptionError(
            f"{depth_topic} seems not to be aligned with the color images, since their "
            f"{mismatch}: record aligned depth, or give --aligned if it is"
        )
