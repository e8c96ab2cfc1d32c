"""Hands frames to a thread that selects and writes them, so that no frame waits for the disk."""

import math
import threading
from pathlib import Path
from queue import Empty, Queue

from uncertainty_perception.recording.frame_selection import (
    FRAME_INTERVAL_SECONDS,
    FrameSelector,
    RecordedFrame,
)
from uncertainty_perception.recording.recording import Recording

MAX_QUEUED_FRAME_COUNT = 16
POLL_SECONDS, CLOSE_TIMEOUT_SECONDS = 0.1, 3.0


class Recorder:
    """No error leaves it, since the robot must keep running without a recording.

    Attributes:
        error_message: Why the last frame was not saved, or an empty string.
        dropped_count: The frames that found the queue full.
    """

    def __init__(self, directory: Path, classes: list[str], quota_bytes: int) -> None:
        self.error_message, self.dropped_count = "", 0
        self._arguments = directory, classes, quota_bytes
        self._recording: Recording | None = None
        self._queue = Queue[RecordedFrame](MAX_QUEUED_FRAME_COUNT)
        self._last_seconds, self._was_alert, self._is_closing = -math.inf, False, False
        self._thread = threading.Thread(target=self._write_frames, name="recorder", daemon=True)
        self._thread.start()

    @property
    def frame_count(self) -> int:
        return self._recording.frame_count if self._recording else 0

    def add_frame(self, frame: RecordedFrame) -> None:
        """Return at once. The frame's arrays must not change afterwards."""
        is_onset, self._was_alert = frame.is_alert and not self._was_alert, frame.is_alert
        if is_onset or abs(frame.seconds - self._last_seconds) >= FRAME_INTERVAL_SECONDS:
            self._last_seconds = frame.seconds
            if self._queue.full():
                self.dropped_count += 1
            else:
                self._queue.put(frame)

    def close(self) -> None:
        """Write the queued frames, unless the disk stalls."""
        self._is_closing = True
        self._thread.join(CLOSE_TIMEOUT_SECONDS)

    def _write_frames(self) -> None:
        selector = FrameSelector()
        while not (self._is_closing and self._queue.empty()):
            try:
                frame = self._queue.get(timeout=POLL_SECONDS)
                self._recording = self._recording or Recording(*self._arguments)
                for selected, reason in selector.select_frames(frame):
                    if self._recording.add_frame(selected, reason):
                        self.error_message = ""
            except Empty:
                continue
            except Exception as error:  # of the disk, or of a dataset.yaml that was edited
                self.error_message = f"not recording: {error}"
        if self._recording:
            self._recording.close()
