"""Maps and `not_sure` in; an occupancy grid, obstacles, free space and a speed limit out."""

import math
import time

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Bool, Float64, Header, String

from uncertainty_perception.core.constants import SHIFT_THRESHOLD
from uncertainty_perception.core.errors import ExtrinsicsError, PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.io.camera_info import get_stamp_seconds
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.extrinsics_check import check_extrinsics
from uncertainty_perception.navigation.local_map import LocalMap
from uncertainty_perception.navigation.observation import PerceptionFrame
from uncertainty_perception.navigation.speed_limit import compute_speed_percent
from uncertainty_perception.ros.common.conversions import build_image_message
from uncertainty_perception.ros.common.dds import configure_shared_memory
from uncertainty_perception.ros.common.diagnostics import (
    ERROR,
    OK,
    WARN,
    Status,
    build_status_message,
    start_diagnostics,
)
from uncertainty_perception.ros.common.optional_messages import LabelInfo, SpeedLimit, TFMessage
from uncertainty_perception.ros.common.parameters import NodeParameters
from uncertainty_perception.ros.common.protocol import ScoresMessage, parse_model_info, parse_scores
from uncertainty_perception.ros.common.robot_geometry import RobotGeometry
from uncertainty_perception.ros.common.runtime import (
    HEARTBEAT_PERIOD_SECONDS,
    HEARTBEAT_TIMEOUT_SECONDS,
    LATCHED_QOS,
    create_steady_timer,
    get_time_seconds,
    run_node,
)
from uncertainty_perception.ros.common.throttled_logger import ThrottledLogger
from uncertainty_perception.ros.navigation.frame_synchronizer import FrameSynchronizer, Messages
from uncertainty_perception.ros.navigation.outputs import OUTPUTS, build_label_info_message
from uncertainty_perception.ros.navigation.speed_limit_publisher import SpeedLimitPublisher

MISSING_MESSAGE_PACKAGES = [
    warning
    for warning, message_type in (
        ("speed_limit needs nav2_msgs", SpeedLimit),
        ("navigation/label_info needs vision_msgs", LabelInfo),
        ("TF needs tf2_msgs", TFMessage),
    )
    if not message_type
]


class NavigationNode(Node):
    def __init__(self) -> None:
        super().__init__("navigation_node")
        self._own_config = NodeParameters(
            self, NavigationConfig, self._on_parameters_changed
        ).config
        self._throttled_logger = ThrottledLogger(self)
        self._geometry = RobotGeometry(self, "navigation", self._own_config, self._throttled_logger)
        self._map = LocalMap(self._own_config, [])
        self._synchronizer: FrameSynchronizer | None = None
        self._confidence, self._typical_confidence = 0.0, 1.0
        self._frame_time = self._sure_deadline = -math.inf
        self._frame_error: str | None = None  # why the last frame gave nothing
        self._frame_warning: str | None = None  # why it cleared nothing
        self._shift_limit = SHIFT_THRESHOLD
        self._frame_values: dict[str, object] = {}
        self._speed_limit = SpeedLimitPublisher(self, self._throttled_logger)
        self._outputs = [
            (self.create_publisher(message_type, topic, 1), build)
            for topic, (message_type, build) in OUTPUTS.items()
        ]
        self._mask_publisher = self.create_publisher(Image, "navigation/mask", 1)
        self._label_publisher = LabelInfo and self.create_publisher(
            LabelInfo, "navigation/label_info", LATCHED_QOS
        )
        self._status_publisher = self.create_publisher(DiagnosticArray, "navigation/status", 1)
        self.create_subscription(String, "model_info", self._on_model_info, LATCHED_QOS)
        self.create_subscription(Bool, "not_sure", self._on_not_sure, 1)
        self.create_subscription(Float64, "shift_limit", self._on_shift_limit, LATCHED_QOS)
        create_steady_timer(self, HEARTBEAT_PERIOD_SECONDS, self._on_heartbeat)
        start_diagnostics(self, self._get_status)
        for warning in MISSING_MESSAGE_PACKAGES:
            self._throttled_logger.warning(warning)

    def destroy_node(self) -> None:
        self._frame_time = -math.inf  # a speed limit never expires, so the last one is `crawl`
        self._on_heartbeat()
        time.sleep(HEARTBEAT_PERIOD_SECONDS)  # for the messages to be sent
        super().destroy_node()

    @property
    def _is_sure(self) -> bool:
        return time.monotonic() < self._sure_deadline

    def _on_parameters_changed(self, config: NavigationConfig) -> None:
        self._own_config = config
        self._geometry.set_own_config(config)
        self._publish_label_info()

    def _on_model_info(self, message: String) -> None:
        if self._synchronizer:
            self._synchronizer.destroy()
            self._synchronizer = None
        try:
            model = parse_model_info(message)
        except PerceptionError as error:
            self._set_input_error(error)
            return
        self._map.classes, self._typical_confidence = model.classes, model.typical_confidence
        self._synchronizer = FrameSynchronizer(self, model, self._on_frame)
        self._publish_label_info()

    def _publish_label_info(self) -> None:
        if self._label_publisher and self._map.classes:
            header = Header(stamp=self.get_clock().now().to_msg())
            threshold = self._own_config.min_confidence
            message = build_label_info_message(self._map.mask_classes, threshold, header)
            self._label_publisher.publish(message)

    def _on_not_sure(self, message: Bool) -> None:
        deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
        self._sure_deadline = -math.inf if message.data else deadline
        if message.data and self._speed_limit.percent > self._own_config.crawl:
            self._on_heartbeat()

    def _on_shift_limit(self, message: Float64) -> None:
        self._shift_limit = message.data

    def _on_frame(self, messages: Messages) -> None:
        assert self._synchronizer
        scores = parse_scores(messages["scores"])
        try:
            frame = self._synchronizer.decode(messages, scores.inputs.native_size)
        except PerceptionError as error:
            self._set_input_error(error)
            return
        cause = scores.scores.disagreement_cause
        self._frame_error, self._frame_warning = cause and cause.message, None
        self._frame_time = get_time_seconds(self)
        self._update_map(frame, scores, messages["info"])
        if self._frame_warning:
            self._throttled_logger.warning(self._frame_warning)

    def _update_map(self, frame: PerceptionFrame, scores: ScoresMessage, info: CameraInfo) -> None:
        assert self._synchronizer
        header, timestamp = info.header, get_stamp_seconds(info)
        frames = self._geometry.get_frames()
        self._map.set_config(self._own_config.replace(**dict(self._geometry.config)))
        extrinsics = pose = None
        reasons = []  # for which nothing is cleared
        try:
            extrinsics = frames.lookup_extrinsics(header.frame_id, timestamp)
        except ExtrinsicsError as error:
            self._frame_error = str(error)
        except PerceptionError as error:
            reasons.append(str(error))
        is_trusted = False
        try:
            frame = frame._replace(sensor_depth_mm=self._synchronizer.get_sensor_depth(timestamp))
            self._check_frame(frame, scores, extrinsics)
            is_trusted = self._is_sure and not self._frame_error
        except ExtrinsicsError as error:
            self._frame_error = str(error)
        except PerceptionError as error:
            reasons.append(str(error))
        if reasons:
            self._frame_warning = f"nothing is cleared: {'; '.join(reasons)}"
        elif fraction := scores.inputs.missing_fraction:
            self._frame_warning = f"nothing is cleared where the image is missing: {fraction} of it"
        self._confidence = scores.scores.confidence if is_trusted else 0.0
        self._frame_values = {"floor_ratio": scores.floor_ratio} if scores.floor_ratio else {}
        try:
            pose = frames.lookup_pose(timestamp)
            self._frame_values["odometry"] = "in use"
        except PerceptionError as error:
            self._frame_values["odometry"] = f"none, so no occupancy: {error}"

        try:
            view = self._map.update(frame, extrinsics, pose, self._frame_time, is_trusted)
        except PerceptionError as error:
            reason = "; ".join([str(error), *reasons])
            self._frame_warning = f"no obstacles, and nothing is cleared: {reason}"
            self._confidence = 0.0
        else:
            for publisher, build in self._outputs:
                if publisher.get_subscription_count() and (message := build(view, header)):
                    publisher.publish(message)
        if frame.labels is not None and self._mask_publisher.get_subscription_count():
            mask = self._map.create_mask(frame, is_trusted)
            self._mask_publisher.publish(build_image_message(mask, header))

    def _check_frame(
        self, frame: PerceptionFrame, scores: ScoresMessage, extrinsics: CameraExtrinsics | None
    ) -> None:
        """Raise `PerceptionError` with the reason for which the frame is not to be trusted."""
        if error_message := scores.inputs.intrinsics_error or scores.inputs.sensor_error:
            raise PerceptionError(error_message)
        if not scores.scores.shift <= self._shift_limit:
            raise PerceptionError(
                f"shift is {scores.scores.shift:.2f}, above shift_limit {self._shift_limit:g}"
            )
        if extrinsics and not scores.has_extrinsics:
            raise PerceptionError("perception_node has not received the camera's extrinsics")
        if extrinsics and frame.camera:
            check_extrinsics(frame, extrinsics, self._map.classes, self._map.config)

    def _set_input_error(self, error: PerceptionError) -> None:
        self._frame_error = f"navigation_node has bad input: {error}"
        self._throttled_logger.warning(self._frame_error)

    def _get_error_message(self) -> str | None:
        if not abs(get_time_seconds(self) - self._frame_time) <= self._own_config.timeout:
            return (
                self._frame_error or f"no frames reach navigation_node: {self._explain_timeout()}"
            )
        return self._frame_error

    def _explain_timeout(self) -> str:
        if not self._synchronizer:
            return f"perception_node has not published {self.resolve_topic_name('model_info')}"
        if topics := self._synchronizer.list_unpublished_topics():
            return f"nothing publishes {', '.join(topics)}"
        return "perception_node gives no result, and its diagnostics say why"

    def _on_heartbeat(self) -> None:
        config = self._own_config
        confidence = self._confidence if self._is_sure and not self._get_error_message() else 0.0
        percent = compute_speed_percent(confidence, self._typical_confidence, config.crawl)
        self._speed_limit.publish_vote(percent, config, self._geometry.config.base_frame)
        self._status_publisher.publish(build_status_message(self, self._get_status()))

    def _get_status(self) -> Status:
        values = {"speed_percent": round(self._speed_limit.percent, 1), **self._frame_values}
        if MISSING_MESSAGE_PACKAGES:
            values["missing"] = "; ".join(MISSING_MESSAGE_PACKAGES)
        if error_message := self._get_error_message():
            return Status(ERROR, error_message, values)
        missing_votes = self._speed_limit.missing_votes_message
        warnings = [
            self._frame_warning,
            not self._is_sure
            and "nothing is cleared: not_sure is true or silent, so see monitor_node and its alert",
            missing_votes and f"crawling: {missing_votes}",
        ]
        if any(warnings):
            return Status(WARN, "; ".join(warning for warning in warnings if warning), values)
        return Status(OK, "marking and clearing", values)


def main() -> None:
    configure_shared_memory()
    run_node(NavigationNode)


if __name__ == "__main__":
    main()
