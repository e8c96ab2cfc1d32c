"""Publishes a frame source as a robot would, optionally with the demo's camera faults."""

import math
import time
from typing import Any

import cv2
import numpy as np
from builtin_interfaces.msg import Time
from geometry_msgs.msg import Quaternion, Transform, TransformStamped, Vector3
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from std_msgs.msg import Header, String

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics, GroundConfig
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.data import camera_faults
from uncertainty_perception.data.sources import open_source_with_context
from uncertainty_perception.io.frames import CameraImage, LazyFrame
from uncertainty_perception.io.sources import validate_source
from uncertainty_perception.ros.common.conversions import (
    build_camera_info_message,
    build_image_message,
    build_point_cloud_message,
)
from uncertainty_perception.ros.common.dds import configure_shared_memory
from uncertainty_perception.ros.common.diagnostics import OK, WARN, Status, start_diagnostics
from uncertainty_perception.ros.common.optional_messages import TFMessage
from uncertainty_perception.ros.common.parameters import NodeParameters
from uncertainty_perception.ros.common.runtime import LATCHED_QOS, create_steady_timer, run_node
from uncertainty_perception.ros.common.throttled_logger import ThrottledLogger
from uncertainty_perception.ros.config import ReplayConfig

# The other nodes' defaults, whatever a bag calls its own frames.
BASE_FRAME, ODOM_FRAME = GroundConfig().base_frame, GroundConfig().odom_frame
POINT_DTYPE = np.dtype([(axis, np.float32) for axis in "xyz"])
TF_QUEUE_DEPTH = 100


class ContextPublisher:
    """Publishes a frame's extrinsics and pose on TF, and its range measurements."""

    def __init__(self, node: Node, config: ReplayConfig, logger: ThrottledLogger) -> None:
        self._camera_frame, self._logger = config.frame_id, logger
        self._extrinsics: CameraExtrinsics | None = None
        # perception_node expects messages from every advertised sensor.
        self._depth_publisher = self._points_publisher = None
        if config.depth_topic or config.measurements:
            self._depth_publisher = node.create_publisher(Image, "aligned_depth", 1)
        if config.scan_topic or config.points_topic:
            self._points_publisher = node.create_publisher(PointCloud2, "range_points", 1)
        if TFMessage:
            self._tf_publisher = node.create_publisher(TFMessage, "/tf", TF_QUEUE_DEPTH)
            self._static_tf_publisher = node.create_publisher(TFMessage, "/tf_static", LATCHED_QOS)

    def publish(self, context: FrameContext, stamp: Time) -> None:
        """Publish each field that `context` has, with `stamp`."""
        if TFMessage:
            self._publish_transforms(context, stamp)
        elif context.extrinsics or context.pose:
            self._logger.warning("cannot publish extrinsics and poses: tf2_msgs is not installed")
        if context.upright_turns and not context.extrinsics:
            self._logger.warning("TF needs camera_height: give camera_roll to perception_node")
        header = Header(stamp=stamp, frame_id=self._camera_frame)
        if self._depth_publisher and context.measured_depth is not None:
            self._depth_publisher.publish(build_image_message(context.measured_depth, header))
        if self._points_publisher and context.points is not None:
            points = np.ascontiguousarray(context.points, np.float32).view(POINT_DTYPE)
            self._points_publisher.publish(build_point_cloud_message(points.reshape(1, -1), header))

    def _publish_transforms(self, context: FrameContext, stamp: Time) -> None:
        if (extrinsics := context.extrinsics) and extrinsics != self._extrinsics:
            self._extrinsics = extrinsics
            rotation = cv2.Rodrigues(np.reshape(extrinsics.rotation, (3, 3)))[0].ravel()
            header = Header(stamp=stamp, frame_id=BASE_FRAME)
            self._static_tf_publisher.publish(
                _build_tf_message(header, self._camera_frame, extrinsics[:3], rotation)
            )
        if pose := context.pose:
            header = Header(stamp=stamp, frame_id=ODOM_FRAME)
            self._tf_publisher.publish(
                _build_tf_message(header, BASE_FRAME, (*pose[:2], 0), np.array([0, 0, pose.yaw]))
            )


class ReplayNode(Node):
    """Starts at the first subscriber to `image`, and stamps frames with the current time."""

    def __init__(self) -> None:
        super().__init__("replay_node")
        config = NodeParameters(self, ReplayConfig, self._on_parameters_changed).config
        self._config: ReplayConfig = config
        self._source = open_source_with_context(str(config.source), config)
        if config.fx:
            validate_source(self._source, str(config.source), config.fx)
        self._frames = self._source.frames()
        self._has_looped = False
        self._rng = np.random.default_rng(0)
        self._start_time: float | None = None
        self._phase = ""
        self._frame_count = 0
        self._throttled_logger = ThrottledLogger(self)
        self._status = OK, "waiting for a subscriber"
        self._context_publisher = ContextPublisher(self, config, self._throttled_logger)
        self._image_publisher = self.create_publisher(Image, "image", 1)
        self._info_publisher = self.create_publisher(CameraInfo, "camera_info", 1)
        self._phase_publisher = self.create_publisher(String, "replay/phase", LATCHED_QOS)
        create_steady_timer(self, 1 / (config.rate or self._source.rate), self._on_timer)
        start_diagnostics(self, lambda: Status(*self._status, {"frames": self._frame_count}))

    def _on_parameters_changed(self, config: ReplayConfig) -> None:
        if config.replace(degrade=self._config.degrade) != self._config:
            raise PerceptionError("only degrade can change while replay_node runs")
        self._config, self._start_time = config, None

    def _on_timer(self) -> None:
        if self._start_time is None:
            if not self._image_publisher.get_subscription_count():
                return  # otherwise the first frames would be lost
            self._start_time = time.monotonic()
        elapsed = time.monotonic() - self._start_time
        phase = camera_faults.get_phase(elapsed) if self._config.degrade else camera_faults.CLEAN
        if phase != self._phase:
            self._phase = phase
            self._phase_publisher.publish(String(data=phase))
        if (frame := self._read_next_frame()) is None:
            self._status = WARN, "the source has ended"
            return
        try:
            self._publish_frame(frame)
        except PerceptionError as error:
            self._status = WARN, f"skipped a frame: {error}"
            self._throttled_logger.warning(self._status[1])

    def _read_next_frame(self) -> LazyFrame | None:
        frame = next(self._frames, None)
        if frame is None and self._config.loop:
            self._frames, self._has_looped = self._source.frames(), True
            frame = next(self._frames, None)
        return frame

    def _publish_frame(self, frame: LazyFrame) -> None:
        """Publish the image last, so that its subscribers already have its context."""
        context = frame.read_context()
        # Odometry and range sensors continue while the camera is stopped.
        image = None if self._phase == camera_faults.STOPPED else self._read_image(frame)
        stamp = self.get_clock().now().to_msg()
        self._context_publisher.publish(context, stamp)
        if image is None:
            return
        header = Header(stamp=stamp, frame_id=self._config.frame_id)
        if image.camera_model:
            self._info_publisher.publish(build_camera_info_message(image.camera_model, header))
        self._image_publisher.publish(build_image_message(image.rgb, header))
        self._frame_count += 1
        self._status = OK, f"playing: {self._phase}"

    def _read_image(self, frame: LazyFrame) -> CameraImage:
        rgb, camera, intrinsics_error = frame.read().with_focal_length(self._config.fx)
        if intrinsics_error:
            self._throttled_logger.warning(f"ignoring the CameraInfo: {intrinsics_error}")
        if apply_fault := camera_faults.CAMERA_FAULTS.get(self._phase):
            rgb = apply_fault(rgb)
        if self._has_looped:  # a repeated image would count as frozen
            rgb = camera_faults.add_sensor_noise(rgb, self._rng)
        return CameraImage(rgb, camera)


def _build_tf_message(
    header: Header, child_frame: str, translation: tuple, rotation_vector: np.ndarray
) -> Any:
    """Build a TFMessage from meters and a (3,) axis-angle vector in radians."""
    angle = float(np.linalg.norm(rotation_vector))
    x, y, z = (rotation_vector * (math.sin(angle / 2) / angle if angle else 0.0)).tolist()
    transform = Transform(
        translation=Vector3(**dict(zip("xyz", map(float, translation), strict=True))),
        rotation=Quaternion(x=x, y=y, z=z, w=math.cos(angle / 2)),
    )
    stamped = TransformStamped(header=header, child_frame_id=child_frame, transform=transform)
    return TFMessage(transforms=[stamped])


def main() -> None:
    configure_shared_memory()
    run_node(ReplayNode)


if __name__ == "__main__":
    main()
