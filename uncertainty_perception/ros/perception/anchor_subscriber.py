"""The ground plane and the range sensors at an image's stamp."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from rclpy.node import Node
from sensor_msgs.msg import Image, LaserScan, PointCloud2

from uncertainty_perception.core.errors import ExtrinsicsError, PerceptionError
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.inference.prediction import GROUND_PLANE, MEASURED_DEPTH
from uncertainty_perception.io.camera_info import get_stamp_seconds
from uncertainty_perception.io.depth_messages import decode_depth_meters
from uncertainty_perception.io.range_messages import (
    MAX_DEPTH_OFFSET_SECONDS,
    MAX_POINTS_OFFSET_SECONDS,
    decode_point_cloud,
    decode_scan,
)
from uncertainty_perception.ros.common.robot_geometry import RobotGeometry
from uncertainty_perception.ros.common.runtime import get_time_seconds
from uncertainty_perception.ros.common.sensor_subscriber import (
    SENSOR_TIMEOUT_SECONDS,
    SensorSubscriber,
)

MAX_WAIT_SECONDS = 0.03
SAME_FRAME_SECONDS = 0.02  # the color and depth of one RGB-D frame have stamps this close


class Sensor(NamedTuple):
    """A message is usable within `max_offset` seconds of an image.

    A newer one is awaited if it is older than `current_offset` seconds.
    """

    message_type: type
    decode: Callable[[Any], np.ndarray]
    max_offset: float = MAX_POINTS_OFFSET_SECONDS
    current_offset: float = MAX_POINTS_OFFSET_SECONDS


SENSORS = {
    "aligned_depth": Sensor(
        Image, decode_depth_meters, MAX_DEPTH_OFFSET_SECONDS, SAME_FRAME_SECONDS
    ),
    "range_scan": Sensor(LaserScan, decode_scan),
    "range_points": Sensor(PointCloud2, decode_point_cloud),
}


class AnchorSubscriber:
    """After each frame, three attributes describe what was lacking.

    Attributes:
        warnings: Why each sensor that exists was not used, and why extrinsics were rejected.
        sensor_error: The warnings of those sensors that have been unusable for a second.
        missing_anchor: The absent anchor that would help most, and how to provide it.
    """

    def __init__(self, node: Node, geometry: RobotGeometry, has_depth: bool) -> None:
        """A model without depth takes no sensors, and only the roll of the extrinsics."""
        self.warnings: list[str] = []
        self.sensor_error, self.missing_anchor = "", "none"
        self._node, self._geometry = node, geometry
        self._sensors = {
            SensorSubscriber(node, sensor.message_type, topic, sensor.max_offset): sensor
            for topic, sensor in SENSORS.items()
            if has_depth
        }
        self._usable_times = dict.fromkeys(self._sensors, -math.inf)

    def get_context(self, image_message: Any) -> FrameContext:
        """A sensor or transform that fails is left out, and never fails the frame."""
        timestamp, camera_frame = get_stamp_seconds(image_message), image_message.header.frame_id
        # A measurement of the same moment may be just behind the image.
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        for subscriber, sensor in self._sensors.items():
            subscriber.wait_for_stamp(timestamp - sensor.current_offset, deadline)

        frames, now = self._geometry.get_frames(), get_time_seconds(self._node)
        measured_depth, clouds, self.warnings, lasting_warnings = None, [], [], []
        for subscriber, sensor in self._sensors.items():
            try:
                if (message := subscriber.get_nearest_message(timestamp)) is None:
                    continue
                if sensor.message_type is Image:
                    measured_depth = sensor.decode(message)
                else:
                    origin = message.header.frame_id, get_stamp_seconds(message)
                    points = sensor.decode(message)
                    clouds.append(
                        frames.transform_to_camera(points, *origin, camera_frame, timestamp)
                    )
                self._usable_times[subscriber] = now
            except PerceptionError as error:
                prefix = "" if subscriber.topic in str(error) else f"{subscriber.topic}: "
                self.warnings.append(f"{prefix}{error}")
                if abs(now - self._usable_times[subscriber]) > SENSOR_TIMEOUT_SECONDS:
                    lasting_warnings.append(self.warnings[-1])
        self.sensor_error = "; ".join(lasting_warnings)

        extrinsics, self.missing_anchor = None, "none"
        if measured_depth is None and not clouds:
            self.missing_anchor = (
                f"{MEASURED_DEPTH}: publish aligned_depth, range_scan or range_points"
            )
        roll = self._geometry.config.camera_roll
        try:
            extrinsics = frames.lookup_extrinsics(camera_frame, timestamp)
        except PerceptionError as error:
            self.missing_anchor = f"{GROUND_PLANE}: {error}"
            if isinstance(error, ExtrinsicsError):
                self.warnings.append(str(error))
                roll = 0.0
        all_points = np.concatenate(clouds) if clouds else None
        return FrameContext(extrinsics, measured_depth, all_points, None, timestamp, roll)

    def destroy(self) -> None:
        for subscriber in self._sensors:
            subscriber.destroy()
