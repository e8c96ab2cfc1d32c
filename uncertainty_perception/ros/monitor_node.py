"""Scores in; `not_sure` and its cause out."""

import time

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from std_msgs.msg import Bool, Float64, Header
from visualization_msgs.msg import MarkerArray

from uncertainty_perception.io.camera_info import get_stamp_seconds
from uncertainty_perception.monitoring.causes import Alert, Cause, Level
from uncertainty_perception.monitoring.config import MonitorConfig
from uncertainty_perception.monitoring.monitor import Monitor
from uncertainty_perception.ros.common.diagnostics import (
    ERROR,
    OK,
    WARN,
    Status,
    build_status_message,
    start_diagnostics,
)
from uncertainty_perception.ros.common.parameters import NodeParameters
from uncertainty_perception.ros.common.protocol import parse_fault, parse_scores
from uncertainty_perception.ros.common.runtime import (
    HEARTBEAT_PERIOD_SECONDS,
    LATCHED_QOS,
    create_steady_timer,
    get_time_seconds,
    is_using_sim_time,
    run_node,
)
from uncertainty_perception.ros.common.status_marker import build_status_markers
from uncertainty_perception.ros.common.throttled_logger import ThrottledLogger
from uncertainty_perception.ros.common.view_frame import get_view_frame_id

DIAGNOSTIC_LEVELS = {Level.WARN: WARN, Level.ERROR: ERROR}
CAUSES_WITHOUT_FRAME = (
    Cause.NO_FRAMES_YET,
    Cause.NO_FRAMES,
    Cause.CLOCK_STOPPED,
    Cause.BAD_FRAME,
    Cause.MONITOR_STOPPED,
)


class MonitorNode(Node):
    def __init__(self) -> None:
        super().__init__("monitor_node")
        parameters = NodeParameters(self, MonitorConfig, self._on_parameters_changed)
        self._monitor = Monitor(parameters.config)
        self._frame_header: Header | None = None
        self._frame_numbers: dict[str, float] = {}
        self._published_alert: Alert | None = None
        self._throttled_logger = ThrottledLogger(self)
        self._not_sure_publisher = self.create_publisher(Bool, "not_sure", LATCHED_QOS)
        self._alert_publisher = self.create_publisher(DiagnosticArray, "alert", LATCHED_QOS)
        self._shift_limit_publisher = self.create_publisher(Float64, "shift_limit", LATCHED_QOS)
        self._on_parameters_changed(parameters.config)
        self._marker_publisher = self.create_publisher(MarkerArray, "view/status", 1)
        self.create_subscription(DiagnosticArray, "scores", self._on_scores, 10)
        self.create_subscription(DiagnosticArray, "navigation/status", self._on_navigation, 1)
        create_steady_timer(self, HEARTBEAT_PERIOD_SECONDS, self._on_heartbeat)
        start_diagnostics(self, self._get_status)
        self._publish_if_changed()

    def destroy_node(self) -> None:
        self._monitor.stop()  # a subscriber that keeps the last value must not keep "sure"
        self._publish_if_changed()
        time.sleep(HEARTBEAT_PERIOD_SECONDS)  # for the message to be sent
        super().destroy_node()

    def _on_parameters_changed(self, config: MonitorConfig) -> None:
        self._monitor.config = config
        self._shift_limit_publisher.publish(Float64(data=float(config.shift_limit)))

    def _on_navigation(self, message: DiagnosticArray) -> None:
        self._monitor.observe_navigation(parse_fault(message), time.monotonic())
        self._publish_if_changed()

    def _on_scores(self, message: DiagnosticArray) -> None:
        now = get_time_seconds(self)
        self._monitor.check_watchdogs(now, time.monotonic())
        self._frame_header = message.header
        if (fault := parse_fault(message)) is not None:
            self._monitor.observe_bad_frame(fault, now)
        else:
            frame, stamp = parse_scores(message), get_stamp_seconds(message)
            age = self.get_clock().now().nanoseconds / 1e9 - stamp if stamp else 0.0
            numbers = frame.scores.numbers | {"age": age}
            self._frame_numbers = {name: round(value, 3) for name, value in numbers.items()}
            # A simulated camera has no sensor noise.
            is_repeated = frame.is_repeated and not is_using_sim_time(self)
            self._monitor.observe(frame.scores, now, age, is_repeated)
        self._publish_if_changed()

    def _on_heartbeat(self) -> None:
        now = get_time_seconds(self)
        self._monitor.check_watchdogs(now, time.monotonic())
        self._monitor.tick(now)
        self._publish_if_changed()
        self._not_sure_publisher.publish(Bool(data=self._monitor.not_sure))
        if self._marker_publisher.get_subscription_count():
            self._marker_publisher.publish(self._build_markers())

    def _publish_if_changed(self) -> None:
        if self._monitor.cause in CAUSES_WITHOUT_FRAME:
            self._frame_numbers = {}
        if (alert := self._monitor.alert) == self._published_alert:
            return
        was_sure, self._published_alert = self._published_alert is None, alert
        status = self._get_status()
        self._not_sure_publisher.publish(Bool(data=alert is not None))
        header = self._frame_header if self._frame_numbers else None
        self._alert_publisher.publish(build_status_message(self, status, header))
        if self._monitor.cause in (None, Cause.NO_FRAMES_YET):
            self.get_logger().info(status.message)
        elif was_sure:
            self.get_logger().warning(status.message)
        else:
            self._throttled_logger.warning(status.message)

    def _get_status(self) -> Status:
        if (alert := self._published_alert) is None:
            return Status(OK, "sure", self._frame_numbers)
        level = DIAGNOSTIC_LEVELS[alert.cause.level]
        return Status(level, f"not sure: {alert.message}", self._frame_numbers)

    def _build_markers(self) -> MarkerArray:
        text = self._get_status().message
        if "confidence" in self._frame_numbers:
            text += f"\nconfidence {self._frame_numbers['confidence']:.2f}"
        camera_frame = self._frame_header and self._frame_header.frame_id
        frame_id = camera_frame or get_view_frame_id(self)
        return build_status_markers(text, not self._published_alert, frame_id, bool(camera_frame))


def main() -> None:
    run_node(MonitorNode)


if __name__ == "__main__":
    main()
