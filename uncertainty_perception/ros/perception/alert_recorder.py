"""Connects the recorder to the node's frames and to the monitor's `not_sure`."""

from pathlib import Path

import numpy as np
from rclpy.node import Node
from std_msgs.msg import Bool

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.inference.prediction import Prediction
from uncertainty_perception.monitoring.scores import FrameScores
from uncertainty_perception.recording.frame_selection import RecordedFrame
from uncertainty_perception.recording.recorder import Recorder
from uncertainty_perception.ros.common.runtime import get_time_seconds


class AlertRecorder:
    """A frame belongs to an alert if it is flagged itself, or if `not_sure` has risen."""

    def __init__(self, node: Node, directory: str, quota_mb: float, classes: list[str]) -> None:
        self._node, self._has_been_sure, self._is_alert = node, False, False
        self._recorder = Recorder(Path(directory).expanduser(), classes, round(1e6 * quota_mb))
        self._subscription = node.create_subscription(Bool, "not_sure", self._on_not_sure, 1)

    @property
    def error_message(self) -> str:
        return self._recorder.error_message

    def get_counts(self) -> dict[str, int]:
        recorder = self._recorder
        return {
            "recorded_frames": recorder.frame_count,
            "unrecorded_frames": recorder.dropped_count,
        }

    def add_frame(
        self,
        rgb: np.ndarray,
        camera: CameraModel | None,
        context: FrameContext,
        prediction: Prediction,
        scores: FrameScores,
    ) -> None:
        labels = prediction.segmentation.labels if prediction.segmentation else None
        seconds, is_alert = get_time_seconds(self._node), self._is_alert or prediction.not_sure
        self._recorder.add_frame(
            RecordedFrame(seconds, rgb, camera, context, labels, scores, is_alert)
        )

    def destroy(self) -> None:
        self._node.destroy_subscription(self._subscription)
        self._recorder.close()

    def _on_not_sure(self, message: Bool) -> None:
        self._has_been_sure |= not message.data  # it starts true, which is no alert
        self._is_alert = message.data and self._has_been_sure
