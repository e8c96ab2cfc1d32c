"""A camera's image and CameraInfo topics as one input."""

import time
from collections.abc import Callable
from typing import Any

from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from uncertainty_perception.io.color_messages import decode_color_message
from uncertainty_perception.io.frames import CameraImage
from uncertainty_perception.ros.common.adaptive_subscription import AdaptiveQosSubscription
from uncertainty_perception.ros.common.dds import SHARED_MEMORY_PROFILE_PATH, get_profile_variable

TIMEOUT_SECONDS = 2.0
IMAGE_TYPES = {"sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"}
PROFILE_HINT = (
    ", although it is advertised. If the camera runs, Fast DDS is probably dropping large "
    f"images: start its driver with {get_profile_variable()}={SHARED_MEMORY_PROFILE_PATH}"
)


class CameraSubscriber:
    def __init__(self, node: Node, compressed: bool, callback: Callable[[Any], None]) -> None:
        self._node = node
        self._callback = callback
        self._info: CameraInfo | None = None
        self._receive_time = time.monotonic()
        message_type, topic = Image, "image"
        if compressed:
            # As image_transport does, so that remapping `image` is enough.
            topic = node.resolve_topic_name("image").removesuffix("/compressed") + "/compressed"
            message_type = CompressedImage
        self._infos = AdaptiveQosSubscription(
            node, CameraInfo, "camera_info", self._on_info, accept_latched=True
        )
        self._images = AdaptiveQosSubscription(node, message_type, topic, self._on_image)
        self.topic, self.info_topic = self._images.topic, self._infos.topic

    def decode(self, message: Any, bit_depth: int) -> CameraImage:
        """The result has an `intrinsics_error` whenever it has no intrinsics."""
        rgb = decode_color_message(message, bit_depth)
        image = CameraImage.from_camera_info(rgb, self._info, self.topic)
        if image.camera_model:
            return image
        reason = image.intrinsics_error or ("K is 0" if self._info else "none has arrived")
        return CameraImage(rgb, None, f"no calibrated CameraInfo on {self.info_topic} ({reason})")

    def get_timeout_message(self) -> str | None:
        """Return why frames may be missing, or None while they arrive."""
        if time.monotonic() - self._receive_time < TIMEOUT_SECONDS:
            return None
        node = self._node
        own_topics = dict(
            node.get_publisher_names_and_types_by_node(node.get_name(), node.get_namespace())
        )
        candidates = [
            f"{name} ({types[0].rpartition('/')[2]})"
            for name, types in node.get_topic_names_and_types()
            if IMAGE_TYPES & set(types) and name not in own_topics and node.count_publishers(name)
        ]
        hint = PROFILE_HINT if self._images.is_advertised else ""
        return f"no frames on {self.topic}{hint}. Image topics: {', '.join(candidates) or 'none'}"

    def destroy(self) -> None:
        self._images.destroy()
        self._infos.destroy()

    def _on_info(self, info: CameraInfo) -> None:
        self._info = info

    def _on_image(self, message: Any) -> None:
        self._receive_time = time.monotonic()
        self._callback(message)
