"""Camera frames and range measurements in; maps, uncertainty and scores out."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from std_msgs.msg import Float64, String

from uncertainty_perception.core.constants import SHIFT_THRESHOLD
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.extrinsics import GroundConfig
from uncertainty_perception.inference.estimator import Estimator
from uncertainty_perception.monitoring.repeat_detector import RepeatDetector
from uncertainty_perception.monitoring.scores import FrameScores
from uncertainty_perception.ros.common import protocol
from uncertainty_perception.ros.common.dds import (
    configure_publisher_memory,
    configure_shared_memory,
)
from uncertainty_perception.ros.common.diagnostics import (
    ERROR,
    OK,
    WARN,
    Status,
    build_status_message,
    start_diagnostics,
)
from uncertainty_perception.ros.common.parameters import NodeParameters
from uncertainty_perception.ros.common.robot_geometry import RobotGeometry
from uncertainty_perception.ros.common.runtime import LATCHED_QOS, get_time_seconds, run_node
from uncertainty_perception.ros.common.throttled_logger import ThrottledLogger
from uncertainty_perception.ros.common.view_frame import ViewFramePublisher
from uncertainty_perception.ros.config import PerceptionConfig
from uncertainty_perception.ros.perception.alert_recorder import AlertRecorder
from uncertainty_perception.ros.perception.anchor_subscriber import AnchorSubscriber
from uncertainty_perception.ros.perception.camera_subscriber import CameraSubscriber
from uncertainty_perception.ros.perception.outputs import FrameResult, TopicOutput, select_outputs
from uncertainty_perception.ros.perception.rate_limiter import RateLimiter
from uncertainty_perception.visualization.dashboard import FrameViews


class PerceptionNode(LifecycleNode):
    def __init__(self) -> None:
        super().__init__("perception_node")
        self._estimator: Estimator | None = None
        self._camera: CameraSubscriber | None = None
        self._anchors: AnchorSubscriber | None = None
        self._recorder: AlertRecorder | None = None
        self._rate_limiter = RateLimiter()
        self._outputs: list[tuple[Any, TopicOutput]] = []
        self._fault: str | None = None
        self._unreported_fault: str | None = None  # one that ended between two diagnostics
        self._inputs = protocol.InputReport()
        self._fusion_values: dict[str, object] = {}
        self._repeat_detector = RepeatDetector()
        self._shift_limit = SHIFT_THRESHOLD
        self._frame_count = self._bad_frame_count = 0
        self._frame_seconds = 0.0
        self._throttled_logger = ThrottledLogger(self)
        self._node_parameters = NodeParameters(self, PerceptionConfig, self._on_parameters_changed)
        config = self._node_parameters.config
        self._geometry = RobotGeometry(self, "perception", config, self._throttled_logger)
        self._view_frame = ViewFramePublisher(self)
        self._scores_publisher = self.create_publisher(DiagnosticArray, "scores", 10)
        self._model_info_publisher = self.create_publisher(String, "model_info", LATCHED_QOS)
        self.create_subscription(Float64, "shift_limit", self._on_shift_limit, LATCHED_QOS)
        start_diagnostics(self, self._get_status)
        service = self._service_change_state
        service.callback = partial(_refuse_invalid_transition, service.callback)
        if config.autostart:
            if self.trigger_configure() != TransitionCallbackReturn.SUCCESS:
                raise PerceptionError("perception_node did not start")
            self.trigger_activate()

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        config = self._node_parameters.config
        try:
            self._estimator = Estimator(
                config.model,
                config.samples,
                config.device,
                config.seed,
                thread_count=config.thread_count,
            )
        except Exception as error:  # rclpy would swallow it silently
            self._fault = str(error)
            self.get_logger().error(self._fault)
            return TransitionCallbackReturn.FAILURE
        self._fault = None
        self._outputs = [
            (self.create_publisher(output.message_type, topic, 1), output)
            for topic, output in select_outputs(self._estimator.manifest.spec).items()
        ]
        model_info = protocol.build_model_info_message(self._estimator.manifest)
        self._model_info_publisher.publish(model_info)
        self.get_logger().info(
            f"model {config.model} with {config.samples} samples on {self._estimator.device}"
        )
        return TransitionCallbackReturn.SUCCESS

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        assert self._estimator
        self._estimator.reset()
        has_depth = self._estimator.manifest.spec.training_camera is not None
        self._anchors = AnchorSubscriber(self, self._geometry, has_depth)
        config = self._node_parameters.config
        if config.record_directory:
            self._recorder = AlertRecorder(
                self, config.record_directory, config.record_quota_mb, self._estimator.classes
            )
        is_compressed = config.image_transport == "compressed"
        self._camera = CameraSubscriber(self, is_compressed, self._on_frame)
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        for subscriber in (self._camera, self._anchors, self._recorder):
            if subscriber:
                subscriber.destroy()
        self._camera = self._anchors = self._recorder = self._fault = None
        return TransitionCallbackReturn.SUCCESS

    def on_cleanup(self, state: LifecycleState) -> TransitionCallbackReturn:
        for publisher, _ in self._outputs:
            self.destroy_publisher(publisher)
        self._estimator, self._outputs = None, []
        return self.on_deactivate(state)

    on_shutdown = on_cleanup

    def destroy_node(self) -> None:
        if self._recorder:
            self._recorder.destroy()
        super().destroy_node()

    def _on_parameters_changed(self, config: PerceptionConfig) -> None:
        changed = {
            name for name, value in self._node_parameters.config if value != getattr(config, name)
        }
        if self._estimator and changed - {"max_rate", *dict(GroundConfig())}:
            raise PerceptionError("deactivate and clean up the node before you change this")
        self._geometry.set_own_config(config)

    def _on_shift_limit(self, message: Float64) -> None:
        self._shift_limit = message.data

    def _on_frame(self, message: Any) -> None:
        requested = [pair for pair in self._outputs if pair[0].get_subscription_count()]
        if not (requested or self._recorder or self._scores_publisher.get_subscription_count()):
            return
        if not self._rate_limiter.accept_frame(
            get_time_seconds(self), self._node_parameters.config.max_rate
        ):
            return
        start_time = time.perf_counter()
        try:
            result, scores = self._process_frame(message)
        except (PerceptionError, cv2.error) as error:
            self._fault = self._unreported_fault = f"bad frame: {error}"
            self._bad_frame_count += 1
            self._throttled_logger.warning(self._fault)
            self._publish_scores(Status(ERROR, self._fault), message)
            return
        self._fault = None
        is_repeated = self._repeat_detector.add_image(message.data)
        values = self._fusion_values | protocol.build_input_values(self._inputs)
        status = protocol.build_scores_status(scores, is_repeated, values)
        self._publish_scores(status, message)
        for publisher, output in requested:
            publisher.publish(output.build(result))
        self._view_frame.publish_if_changed(message.header)
        self._frame_count += 1
        self._frame_seconds = time.perf_counter() - start_time

    def _process_frame(self, message: Any) -> tuple[FrameResult, FrameScores]:
        assert self._estimator and self._camera and self._anchors
        estimator, config = self._estimator, self._node_parameters.config
        rgb, camera, intrinsics_error = self._camera.decode(message, config.bit_depth)
        image_size, calibrated_camera = (rgb.shape[1], rgb.shape[0]), camera
        camera = camera or estimator.get_default_camera(*image_size)
        context = self._anchors.get_context(message)
        estimator.fusion.set_config(self._geometry.config)
        estimator.shift_limit = self._shift_limit
        prediction = estimator.predict(rgb, camera, context)
        is_resized = config.output_size == "image"
        self._fusion_values = protocol.build_fusion_values(prediction, bool(context.extrinsics))
        self._inputs = protocol.InputReport(
            intrinsics_error,
            self._anchors.sensor_error,
            f"{prediction.missing_fraction:.2f}" if prediction.missing_fraction else "",
            "{}x{}".format(*prediction.size) if is_resized else "",
        )
        scores = FrameScores.from_prediction(prediction, rgb, estimator.manifest.baseline)
        if self._recorder:
            self._recorder.add_frame(rgb, calibrated_camera, context, prediction, scores)
        views = FrameViews(rgb, prediction, scores, estimator.classes)
        if is_resized:
            prediction = prediction.resize(image_size)
        map_camera = camera.resize(*prediction.size) if camera else None
        return FrameResult(message.header, prediction, map_camera, views), scores

    def _publish_scores(self, status: Status, image_message: Any) -> None:
        self._scores_publisher.publish(build_status_message(self, status, image_message.header))

    def _get_status(self) -> Status:
        if not (self._estimator and self._camera and self._anchors):
            return Status(ERROR, self._fault) if self._fault else Status(WARN, "not active")
        values = {
            "model": self._node_parameters.config.model,
            "device": self._estimator.device,
            "samples": self._estimator.samples,
            "calibrated": self._estimator.manifest.is_calibrated,
            "frames": self._frame_count,
            "bad_frames": self._bad_frame_count,
            "last_frame_ms": round(1000 * self._frame_seconds, 1),
        }
        if self._recorder:
            values |= self._recorder.get_counts()
        if self._fusion_values:
            values |= {**self._fusion_values, "missing_anchor": self._anchors.missing_anchor}
        fault, self._unreported_fault = self._fault or self._unreported_fault, None
        if timeout_message := self._camera.get_timeout_message():
            self._throttled_logger.warning(timeout_message)
            return Status(ERROR, timeout_message, values)
        if fault:
            return Status(ERROR, fault, values)
        warnings = list(self._anchors.warnings)
        if self._inputs.missing_fraction:
            warnings.append(f"{self._inputs.missing_fraction} of the image is missing")
        if self._recorder and self._recorder.error_message:
            warnings.append(self._recorder.error_message)
        for warning in warnings:
            self._throttled_logger.warning(warning)
        if self._inputs.intrinsics_error and self._fusion_values:
            warnings.append(f"{self._inputs.intrinsics_error}: depth assumes the training camera")
            self.get_logger().warning(warnings[-1], once=True)
        if warnings:
            return Status(WARN, "; ".join(warnings), values)
        return Status(OK, f"running on {self._estimator.device}", values)


def _refuse_invalid_transition(change: Callable[..., Any], request: Any, response: Any) -> Any:
    try:
        return change(request, response)
    except RuntimeError:  # rclpy raises it out of the executor, which would end the node
        response.success = False
        return response


def main() -> None:
    configure_shared_memory()
    configure_publisher_memory()
    run_node(PerceptionNode)


if __name__ == "__main__":
    main()
