"""Decides which frames are worth saving. It reads no clock: each frame carries its time."""

import math
from collections import deque
from typing import Literal, NamedTuple

import cv2
import numpy as np

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.monitoring.scores import FrameScores

Reason = Literal["before_alert", "alert", "after_alert", "uncertain"]

FRAME_INTERVAL_SECONDS, ALERT_MARGIN_SECONDS = 0.25, 2.0
THUMBNAIL_SIZE, MIN_DIFFERENCE = (16, 12), 14.0  # mean gray levels between two thumbnails
RECENT_THUMBNAIL_COUNT = 50


class RecordedFrame(NamedTuple):
    """`seconds` is the node's time. `labels` is (h, w) uint8, or None for a model without any."""

    seconds: float
    rgb: np.ndarray
    camera: CameraModel | None
    context: FrameContext
    labels: np.ndarray | None
    scores: FrameScores
    is_alert: bool


def create_thumbnail(rgb: np.ndarray) -> np.ndarray:
    samples = cv2.resize(rgb, (8 * THUMBNAIL_SIZE[0], 8 * THUMBNAIL_SIZE[1]))
    return cv2.resize(samples, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)


def is_similar(thumbnail: np.ndarray, other: np.ndarray) -> bool:
    return cv2.norm(thumbnail, other, cv2.NORM_L1) < MIN_DIFFERENCE * thumbnail.size


class FrameSelector:
    """Selects `ALERT_MARGIN_SECONDS` around an alert's start, and as long after its end.

    Later in an alert it selects only new views, so that a covered lens does not fill the quota.
    Every other frame is an "uncertain" candidate, which the recording may refuse.
    """

    def __init__(self) -> None:
        self._unselected = deque[RecordedFrame](
            maxlen=round(ALERT_MARGIN_SECONDS / FRAME_INTERVAL_SECONDS)
        )
        self._thumbnails = deque[np.ndarray](maxlen=RECENT_THUMBNAIL_COUNT)
        self._start_seconds = self._last_alert_seconds = -math.inf

    def select_frames(self, frame: RecordedFrame) -> list[tuple[RecordedFrame, Reason]]:
        """Add the next frame, and return those to save now, oldest first."""

        def is_within_margin(seconds: float) -> bool:
            return 0 <= frame.seconds - seconds <= ALERT_MARGIN_SECONDS

        is_continued = is_within_margin(self._last_alert_seconds)
        if not (frame.is_alert or is_continued):
            is_full = len(self._unselected) == self._unselected.maxlen
            # A candidate waits until no alert can claim it, so that it is not saved twice.
            expired = [self._unselected.popleft()] if is_full else []
            self._unselected.append(frame)
            return [(candidate, "uncertain") for candidate in expired]
        if not frame.is_alert:
            return [(frame, "after_alert")]
        self._last_alert_seconds = frame.seconds
        if not is_continued:
            self._start_seconds = frame.seconds
        thumbnail = create_thumbnail(frame.rgb)
        if not is_within_margin(self._start_seconds) and any(
            is_similar(thumbnail, other) for other in self._thumbnails
        ):
            return []
        self._thumbnails.append(thumbnail)
        earlier = [it for it in self._unselected if is_within_margin(it.seconds)]
        self._unselected.clear()
        return [*((it, "before_alert") for it in earlier), (frame, "alert")]
