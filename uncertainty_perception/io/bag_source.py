"""A ROS 2 bag as a frame source."""

import logging
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.io import bag
from uncertainty_perception.io.bag_context import BagContextReader
from uncertainty_perception.io.camera_info import get_camera_info_topic, get_stamp_seconds
from uncertainty_perception.io.color_messages import decode_color_message
from uncertainty_perception.io.config import SourceConfig
from uncertainty_perception.io.depth_messages import is_depth_message
from uncertainty_perception.io.frames import CameraImage, FrameSource, LazyFrame, select_frame_rate

logger = logging.getLogger(__name__)


def open_bag(path: Path, topic: str | None, config: SourceConfig | None = None) -> FrameSource:
    """Open an image topic. With `config`, its frames have extrinsics, poses and measurements.

    Raises:
        PerceptionError: The bag is unreadable, or a topic is missing or ambiguous.
    """
    message_counts, duration = bag.list_image_topics(path)
    depth_topic = config.depth_topic.lstrip("/") if config else ""
    topics = [name for name in message_counts if name.lstrip("/") != depth_topic]
    if not topic and len(topics) > 1:
        is_depth = {
            name: is_depth_message(name, bag.read_first_message(path, name)) for name in topics
        }
        topics = [name for name in topics if not is_depth[name]] or topics
    image_topic = bag.select_topic(path, topic or "", topics, "image", "--topic")
    failed_inputs: set[str] = set()

    def warn_once(name: str, error: PerceptionError) -> None:
        if name not in failed_inputs:
            failed_inputs.add(name)
            logger.warning("At least one frame lacks %s: %s", name, error)

    def generate_frames() -> Iterator[LazyFrame]:
        if config is None:
            yield from _generate_frames(path, image_topic, None, 0)
        else:
            with closing(BagContextReader(path, config, warn_once)) as context_reader:
                yield from _generate_frames(path, image_topic, context_reader, config.bit_depth)

    if config:
        BagContextReader(path, config, warn_once).close()  # validates the topics
    frame_count = message_counts[image_topic]
    rate = (frame_count - 1) / duration if duration > 0 else 0
    return FrameSource(generate_frames, frame_count, select_frame_rate(rate))


def _generate_frames(
    path: Path, topic: str, context_reader: BagContextReader | None, bit_depth: int
) -> Iterator[LazyFrame]:
    # The first CameraInfo is often recorded just after the first image.
    info_topic = get_camera_info_topic(topic)
    camera_info = bag.read_first_message(path, info_topic)
    for name, record_time, message in bag.read_messages(path, topic, info_topic):
        if name != topic:
            camera_info = message
            continue
        context = context_reader.read_context(message, record_time) if context_reader else ()
        yield LazyFrame(
            partial(_decode_image, message, camera_info, topic, bit_depth),
            timestamp=get_stamp_seconds(message),
            read_context=partial(FrameContext, *context),
        )


def _decode_image(message: Any, camera_info: Any, topic: str, bit_depth: int) -> CameraImage:
    return CameraImage.from_camera_info(
        decode_color_message(message, bit_depth), camera_info, topic
    )
