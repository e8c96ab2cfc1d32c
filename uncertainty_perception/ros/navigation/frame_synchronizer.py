"""Exact-time synchronization of perception_node's topics."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, Image

from uncertainty_perception.core.constants import TOO_CLOSE_DEPTH_M
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.resize import resize_nearest
from uncertainty_perception.io.camera_info import convert_camera_info, get_stamp_seconds
from uncertainty_perception.io.color_messages import decode_raw_pixels
from uncertainty_perception.io.depth_messages import check_measured, decode_depth_message
from uncertainty_perception.io.range_messages import MAX_DEPTH_OFFSET_SECONDS
from uncertainty_perception.navigation.observation import PerceptionFrame
from uncertainty_perception.ros.common.protocol import ModelInfo
from uncertainty_perception.ros.common.sensor_subscriber import SensorSubscriber

# Each field of `PerceptionFrame`, with its topic and dtype.
DEPTH_MAPS = {"depth": ("depth/image", "f4"), "lower": ("depth/lower", "f4")}
LABEL_MAPS = {
    "labels": ("segmentation/mask", "u1"),
    "confidence": ("segmentation/confidence", "u1"),
}
MAX_PENDING_FRAME_COUNT = 8

Messages = dict[str, Any]


class FrameSynchronizer:
    """Calls back with the messages of one stamp: `scores`, `info` and the model's maps."""

    def __init__(self, node: Node, model: ModelInfo, callback: Callable[[Messages], None]) -> None:
        self._node, self._callback = node, callback
        self._maps = (DEPTH_MAPS if model.depth else {}) | (LABEL_MAPS if model.classes else {})
        self._pending: dict[float, Messages] = {}
        topics = {
            "scores": (DiagnosticArray, "scores"),
            "info": (CameraInfo, f"{'depth' if model.depth else 'segmentation'}/camera_info"),
            **{name: (Image, topic) for name, (topic, _) in self._maps.items()},
        }
        self._topics = {name: topic for name, (_, topic) in topics.items()}
        # Depth 2, since a frame's first message may arrive before the previous frame's last.
        self._subscriptions = [
            node.create_subscription(message_type, topic, partial(self._add_message, name), 2)
            for name, (message_type, topic) in topics.items()
        ]
        self._depth_sensor = None
        if not model.depth:  # otherwise perception_node fuses it
            self._depth_sensor = SensorSubscriber(
                node, Image, "aligned_depth", MAX_DEPTH_OFFSET_SECONDS
            )

    def decode(self, messages: Messages, native_size: str) -> PerceptionFrame:
        """Maps that perception_node has enlarged are reduced to `native_size`: WIDTHxHEIGHT."""
        maps, info = {}, messages["info"]
        size = info.width, info.height
        camera = convert_camera_info(info, size)
        if camera and not (min(camera.fx, camera.fy) > 0 and np.isfinite(camera.matrix).all()):
            raise PerceptionError(f"{self._topics['info']} has an invalid K: {list(info.k)}")
        if match := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", native_size):
            size = int(match[1]), int(match[2])
        for name, (topic, dtype) in self._maps.items():
            message = messages[name]
            if (message.width, message.height) != (info.width, info.height):
                raise PerceptionError(
                    f"{topic} is {message.width}×{message.height}, expected its camera_info's "
                    f"{info.width}×{info.height}"
                )
            values = decode_raw_pixels(message, message.height, 1, dtype)
            maps[name] = values = resize_nearest(values, size) if match else values
            if dtype == "f4" and not 0 < values.min() <= values.max() < np.inf:
                raise PerceptionError(f"{topic} holds depths that are not positive and finite")
        if "confidence" in maps:
            maps["confidence"] = maps["confidence"] / np.float32(255)
        return PerceptionFrame(camera and camera.resize(*size), **maps)

    def list_unpublished_topics(self) -> list[str]:
        topics = [self._node.resolve_topic_name(topic) for topic in self._topics.values()]
        return [topic for topic in topics if not self._node.count_publishers(topic)]

    def get_sensor_depth(self, timestamp: float) -> np.ndarray | None:
        """Return the depth camera's millimeters at `timestamp`, or None without such a camera.

        Raises:
            PerceptionError: The depth camera has no usable image near `timestamp`.
        """
        if not self._depth_sensor or not (
            image := self._depth_sensor.get_nearest_message(timestamp)
        ):
            return None
        try:
            check_measured(depth := decode_depth_message(image, TOO_CLOSE_DEPTH_M))
            return depth
        except PerceptionError as error:
            raise PerceptionError(f"{self._depth_sensor.topic}: {error}") from None

    def destroy(self) -> None:
        for subscription in self._subscriptions:
            self._node.destroy_subscription(subscription)
        if self._depth_sensor:
            self._depth_sensor.destroy()

    def _add_message(self, name: str, message: Any) -> None:
        messages = self._pending.setdefault(stamp := get_stamp_seconds(message), {})
        messages[name] = message
        stamps = list(self._pending)
        if len(messages) == len(self._subscriptions):
            for earlier in stamps[: stamps.index(stamp) + 1]:
                del self._pending[earlier]
            self._callback(messages)
        elif len(stamps) > MAX_PENDING_FRAME_COUNT:
            del self._pending[stamps[0]]
