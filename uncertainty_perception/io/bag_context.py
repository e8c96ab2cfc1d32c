"""The extrinsics, odometry and range measurements of a bag, at each image's stamp."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics, GroundConfig
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.core.robot_frames import RobotFrames
from uncertainty_perception.core.transform_buffer import TransformBuffer
from uncertainty_perception.io.bag import (
    IMAGE_MESSAGE_TYPES,
    read_messages,
    read_summary,
    select_topic,
)
from uncertainty_perception.io.camera_info import get_stamp_seconds
from uncertainty_perception.io.config import SourceConfig, convert_to_pose_config
from uncertainty_perception.io.depth_messages import decode_depth_meters
from uncertainty_perception.io.range_messages import (
    MAX_DEPTH_OFFSET_SECONDS,
    MAX_POINTS_OFFSET_SECONDS,
    decode_point_cloud,
    decode_scan,
)

TF_MESSAGE_TYPE = "tf2_msgs/msg/TFMessage"
SCAN_TYPE, CLOUD_TYPE = "sensor_msgs/msg/LaserScan", "sensor_msgs/msg/PointCloud2"
GROUND_PLANE_INPUT = "the ground plane"  # its name in `on_error`
TF_LOOKAHEAD_NANOSECONDS = 500_000_000  # the transform after an image's stamp is recorded later


class NearestMessageReader:
    """Streams one topic, and holds only the two messages around the last requested stamp."""

    def __init__(self, path: Path, topic: str, max_offset: float) -> None:
        self.topic, self._max_offset = topic, max_offset
        self._records = read_messages(path, topic)
        self._previous: tuple[float, Any] = (-math.inf, None)
        self._next = self._previous

    def read_nearest(self, timestamp: float) -> tuple[float, Any]:
        """Return the nearest message's stamp in seconds, and the message.

        Raises:
            PerceptionError: No message is within `max_offset` seconds of `timestamp`.
        """
        while self._next[0] <= timestamp:
            self._previous, self._next = self._next, (math.inf, None)
            if record := next(self._records, None):
                _, record_time, message = record
                self._next = get_stamp_seconds(message) or record_time / 1e9, message
        nearest = min(self._previous, self._next, key=lambda entry: abs(entry[0] - timestamp))
        if (offset := abs(nearest[0] - timestamp)) > self._max_offset:
            raise PerceptionError(
                f"no message within {self._max_offset} s of stamp {timestamp:.3f}; "
                f"the nearest is {offset:.3f} s away"
            )
        return nearest

    def close(self) -> None:
        self._records.close()


class BagContextReader:
    """Reads TF and the configured sensors in step with a bag's images, in bounded memory.

    An input that fails is excluded from that frame, and reported to `on_error` with its name.

    Raises:
        PerceptionError: The bag lacks a topic that `config` names.
    """

    def __init__(
        self, path: Path, config: SourceConfig, on_error: Callable[[str, PerceptionError], None]
    ) -> None:
        self._config, self._on_error = config, on_error
        topic_types = read_summary(path).message_types

        def open_sensor(
            topic: str, message_types: tuple[str, ...], option: str, max_offset: float
        ) -> NearestMessageReader:
            topics = [name for name in topic_types if topic_types[name] in message_types]
            type_name = message_types[0].rpartition("/")[2]
            topic = select_topic(path, topic, topics, type_name, option)
            return NearestMessageReader(path, topic, max_offset)

        self._depth_reader = None
        if config.depth_topic:
            self._depth_reader = open_sensor(
                config.depth_topic, IMAGE_MESSAGE_TYPES, "--depth-topic", MAX_DEPTH_OFFSET_SECONDS
            )
        self._point_decoders = {
            open_sensor(topic, (message_type,), option, MAX_POINTS_OFFSET_SECONDS): decode
            for topic, message_type, option, decode in (
                (config.scan_topic, SCAN_TYPE, "--scan-topic", decode_scan),
                (config.points_topic, CLOUD_TYPE, "--points-topic", decode_point_cloud),
            )
            if topic
        }

        dynamic_topics, static_topics = (
            _find_tf_topics(topic_types, name) for name in ("/tf", "/tf_static")
        )
        self.has_tf = bool(dynamic_topics or static_topics)
        if not self.has_tf:
            config.apply(None)
        self._transforms = TransformBuffer()
        # Static transforms are valid from the start, however late they were recorded.
        for _, _, message in read_messages(path, *static_topics):
            self._transforms.add_message(message, is_static=True)
        self._tf_records = read_messages(path, *dynamic_topics)
        self._tf_record_time = -math.inf if dynamic_topics else math.inf
        self._ground_config = GroundConfig(
            base_frame=config.base_frame,
            base_height=config.base_height,
            odom_frame=config.odom_frame,
        )
        self._frames = RobotFrames(self._transforms, self._ground_config)

    def read_context(self, image_message: Any, record_time: int) -> FrameContext:
        """Return the context of the next image, which was recorded at `record_time` nanoseconds."""
        timestamp = get_stamp_seconds(image_message) or record_time / 1e9
        camera_frame = image_message.header.frame_id
        self._read_transforms_until(record_time + TF_LOOKAHEAD_NANOSECONDS)
        pose = None
        with suppress(PerceptionError):  # odometry is optional
            pose = self._frames.lookup_pose(timestamp)
        extrinsics = self._lookup_extrinsics(camera_frame, timestamp)
        roll = self._config.get_roll(extrinsics.roll if extrinsics else 0.0)
        if extrinsics or self._config.camera_height is not None:
            extrinsics = self._config.apply(extrinsics)
        points = self._read_points(camera_frame, timestamp, extrinsics)
        return FrameContext(extrinsics, self._read_depth(timestamp), points, pose, timestamp, roll)

    def close(self) -> None:
        self._tf_records.close()
        for reader in filter(None, (self._depth_reader, *self._point_decoders)):
            reader.close()

    def _read_transforms_until(self, record_time: int) -> None:
        while self._tf_record_time <= record_time:
            if (record := next(self._tf_records, None)) is None:
                self._tf_record_time = math.inf
            else:
                _, self._tf_record_time, message = record
                self._transforms.add_message(message, is_static=False)

    def _lookup_extrinsics(self, camera_frame: str, timestamp: float) -> CameraExtrinsics | None:
        try:
            return self._frames.lookup_extrinsics(camera_frame, timestamp)
        except PerceptionError as error:
            if self.has_tf and self._config.camera_height is None:
                self._on_error(GROUND_PLANE_INPUT, error)
            return None

    def _read_depth(self, timestamp: float) -> np.ndarray | None:
        if self._depth_reader:
            try:
                _, message = self._depth_reader.read_nearest(timestamp)
                return decode_depth_meters(message)
            except PerceptionError as error:
                self._on_error(self._depth_reader.topic, error)
        return None

    def _read_points(
        self, camera_frame: str, timestamp: float, extrinsics: CameraExtrinsics | None
    ) -> np.ndarray | None:
        frames, clouds = self._frames, []
        if extrinsics and self._point_decoders:
            # The extrinsics locate a camera that TF does not connect to the sensor.
            ground_config = self._ground_config.replace(**dict(convert_to_pose_config(extrinsics)))
            frames = RobotFrames(self._transforms, ground_config)
        for reader, decode in self._point_decoders.items():
            try:
                stamp, message = reader.read_nearest(timestamp)
                clouds.append(
                    frames.transform_to_camera(
                        decode(message), message.header.frame_id, stamp, camera_frame, timestamp
                    )
                )
            except PerceptionError as error:
                self._on_error(reader.topic, error)
        return np.concatenate(clouds) if clouds else None


def _find_tf_topics(topic_types: dict[str, str], name: str) -> list[str]:
    """Return the global topic `name`, else the only one in a namespace, else no topic."""
    topics = [
        topic
        for topic, message_type in topic_types.items()
        if message_type == TF_MESSAGE_TYPE and topic.endswith(name)
    ]
    if name in topics:
        return [name]
    return topics if len(topics) == 1 else []
