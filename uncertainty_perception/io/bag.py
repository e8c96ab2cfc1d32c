"""Reading ROS 1 and ROS 2 bags without ROS."""

from collections import Counter
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from rosbags.typesys import Stores, get_typestore

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.io.bag_files import list_storage_files
from uncertainty_perception.io.bag_storage import decompress_message, open_storage

IMAGE_MESSAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
# A bag's own definitions are absent on Humble, and keep ROS 1's field names after a conversion.
STANDARD_TYPES = get_typestore(Stores.ROS2_HUMBLE)
RENAMED_TYPES = {"tf/msg/tfMessage": "tf2_msgs/msg/TFMessage"}

# The topic, the time of recording in nanoseconds, and the message.
BagRecord = tuple[str, int, Any]


class BagSummary(NamedTuple):
    """The type and count of each topic that has messages, and the duration in seconds."""

    message_types: dict[str, str]
    message_counts: Counter[str]
    duration: float


def read_summary(path: Path) -> BagSummary:
    if not (files := list_storage_files(path)):
        raise PerceptionError(f"{path} is not a bag: expected .mcap, .db3 or .bag files")
    message_types, message_counts, times = {}, Counter[str](), []
    for file in files:
        with open_storage(file) as storage:
            for topic, message_type, message_count in storage.channels:
                if message_count:
                    message_types[topic] = RENAMED_TYPES.get(message_type, message_type)
                    message_counts[topic] += message_count
                    times += [storage.start_time, storage.end_time]
    duration = (max(times, default=0) - min(times, default=0)) / 1e9
    return BagSummary(dict(sorted(message_types.items())), message_counts, duration)


def list_image_topics(path: Path) -> tuple[dict[str, int], float]:
    """Return each image topic's message count, and the bag's duration in seconds."""
    summary = read_summary(path)
    message_counts = {
        topic: summary.message_counts[topic]
        for topic, message_type in summary.message_types.items()
        if message_type in IMAGE_MESSAGE_TYPES
    }
    if not message_counts:
        raise PerceptionError(f"{path} has no Image or CompressedImage messages")
    return message_counts, summary.duration


def select_topic(
    path: Path,
    requested: str,
    topics: list[str],
    content: str,
    option: str,
    keywords: tuple[str, ...] = (),
) -> str:
    """Return the `requested` topic, else the only one, else the only one with a keyword.

    Raises:
        PerceptionError: No single topic matches. The message names `content` and `option`.
    """
    if not topics:
        raise PerceptionError(f"{path} has no {content} topic")
    if requested:
        matches = [topic for topic in topics if topic.lstrip("/") == requested.lstrip("/")]
    else:
        matches = [topic for topic in topics if any(word in topic for word in keywords)] or topics
    if len(matches) != 1:
        reason = f"no {content} topic '{requested}'" if requested else f"several {content} topics"
        raise PerceptionError(f"{path} has {reason}: set {option} to one of {', '.join(topics)}")
    return matches[0]


def read_messages(path: Path, *topics: str) -> Generator[BagRecord, None, None]:
    """Yield the topics' messages in the order of recording."""
    for file in list_storage_files(path) if topics else ():
        with open_storage(file) as storage:
            message_types = {channel.topic: channel.message_type for channel in storage.channels}
            for topic, record_time, data in storage.read(topics):
                message_type = RENAMED_TYPES.get(message_types[topic], message_types[topic])
                if file.suffix.lower() == ".bag":
                    data = bytes(STANDARD_TYPES.ros1_to_cdr(data, message_type))
                message = STANDARD_TYPES.deserialize_cdr(decompress_message(data), message_type)
                yield topic, record_time, message


def read_first_message(path: Path, topic: str) -> Any:
    """Return None if the topic has no message."""
    with closing(read_messages(path, topic)) as records:
        return next((message for _, _, message in records), None)
