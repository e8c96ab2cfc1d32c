"""A range sensor's message that is nearest to an image's stamp."""

import math
import time
from collections import deque
from typing import Any

from rclpy.node import Node

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.io.camera_info import get_stamp_seconds
from uncertainty_perception.ros.common.adaptive_subscription import AdaptiveQosSubscription

BUFFER_SIZE, QUEUE_DEPTH = 10, 3
SENSOR_TIMEOUT_SECONDS = 1.0  # a sensor that has been silent for longer is not waited for
POLL_PERIOD_SECONDS = 0.002


class SensorSubscriber:
    """`max_offset` is the largest difference in seconds between the two stamps."""

    def __init__(self, node: Node, message_type: type, topic: str, max_offset: float) -> None:
        self._max_offset = max_offset
        self._messages: deque[Any] = deque(maxlen=BUFFER_SIZE)
        self._receive_time = -math.inf
        self._subscription = AdaptiveQosSubscription(
            node, message_type, topic, self._add_message, depth=QUEUE_DEPTH
        )
        self.topic = self._subscription.topic
        # A topic that the user has remapped is expected, even before it is advertised.
        self._is_remapped = self.topic != node.resolve_topic_name(topic, only_expand=True)

    def wait_for_stamp(self, timestamp: float, deadline: float) -> None:
        """Wait until a message is as new as `timestamp`, or until the steady `deadline`."""
        while True:
            self._subscription.drain()
            now = time.monotonic()
            if now > min(deadline, self._receive_time + SENSOR_TIMEOUT_SECONDS):
                return
            if get_stamp_seconds(self._messages[-1]) >= timestamp:
                return
            time.sleep(POLL_PERIOD_SECONDS)

    def get_nearest_message(self, timestamp: float) -> Any:
        """Return None if there is no such sensor.

        Raises:
            PerceptionError: There is a sensor, but no message near `timestamp`.
        """
        self._subscription.drain()
        if not (self._messages or self._subscription.is_advertised or self._is_remapped):
            return None
        offsets = [abs(get_stamp_seconds(message) - timestamp) for message in self._messages]
        if (offset := min(offsets, default=math.inf)) > self._max_offset:
            nearest = f"the nearest is {offset:.3f} s away" if offsets else "none has arrived"
            raise PerceptionError(
                f"{self.topic} has no message within {self._max_offset} s of the image: {nearest}"
            )
        return self._messages[offsets.index(offset)]

    def destroy(self) -> None:
        self._subscription.destroy()

    def _add_message(self, message: Any) -> None:
        self._messages.append(message)
        self._receive_time = time.monotonic()
