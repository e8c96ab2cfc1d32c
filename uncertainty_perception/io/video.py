"""Video files and cameras, through OpenCV."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.io.frames import (
    DEFAULT_FRAME_RATE,
    CameraImage,
    FrameSource,
    LazyFrame,
    select_frame_rate,
)
from uncertainty_perception.io.image_files import check_image_size

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".gif"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".h264", ".h265", ".mjpg", ".mjpeg"),
}
COUNTED_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi"}  # these store their frame count
MAX_FAILURE_COUNT = 1000  # consecutive packets
MIN_GAP_COUNT = 1.5  # frames
MAX_AUDIO_EXCESS_SECONDS = 0.5


def open_video(origin: Path | int) -> FrameSource:
    """Open a video file or a camera index, or raise `PerceptionError`."""
    capture = _open_capture(origin)
    frame_count, rate = int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), capture.get(cv2.CAP_PROP_FPS)
    capture.release()
    return FrameSource(
        partial(_generate_frames, origin),
        frame_count if frame_count > 0 else None,
        select_frame_rate(rate),
    )


def _open_capture(origin: Path | int) -> cv2.VideoCapture:
    if isinstance(origin, int):
        capture, error_message = cv2.VideoCapture(origin), f"camera {origin} does not open"
    else:
        # An absolute path, so that FFmpeg cannot parse the name as a protocol.
        capture = cv2.VideoCapture(str(origin.resolve()), cv2.CAP_FFMPEG)
        error_message = f"{origin} is not a readable video"
    if not capture.isOpened():
        raise PerceptionError(error_message)
    width, height = capture.get(cv2.CAP_PROP_FRAME_WIDTH), capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
    check_image_size(int(width), int(height), origin)
    return capture


def _generate_frames(origin: Path | int) -> Iterator[LazyFrame]:
    """A file's lost frames are yielded too, and raise `PerceptionError` when read."""
    capture = _open_capture(origin)
    declared_count, timestamps, lost_count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), [], 0
    try:
        # A packet that does not decode fails as the end of the file does.
        max_failure_count, failure_count = MAX_FAILURE_COUNT if isinstance(origin, Path) else 0, 0
        while failure_count <= max_failure_count:
            is_decoded, bgr = capture.read()
            if not is_decoded:
                failure_count += 1
                continue
            timestamp = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            message = f"{origin} is damaged before {timestamp:.2f} s"
            yield from [_create_lost_frame(message)] * failure_count
            lost_count, failure_count = lost_count + failure_count, 0
            if declared_count > 0:
                timestamps.append(timestamp)
            rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
            yield LazyFrame(partial(CameraImage, rgb), timestamp=timestamp)
        rate = capture.get(cv2.CAP_PROP_FPS) or DEFAULT_FRAME_RATE
    finally:
        capture.release()
    if (
        isinstance(origin, Path)
        and len(timestamps) + lost_count < declared_count
        and _has_lost_packets(origin, timestamps, declared_count, rate)
    ):
        yield _create_lost_frame(
            f"{origin} is damaged or truncated: {len(timestamps)} of its {declared_count} frames "
            "are readable"
        )


def _has_lost_packets(
    path: Path, timestamps: list[float], declared_count: int, rate: float
) -> bool:
    """Tell damage from an edit list, a variable rate or long audio, which lower the count too."""
    capture = _open_capture(path)
    capture.set(cv2.CAP_PROP_FORMAT, -1)  # no decoding
    packets = (capture.retrieve()[1] for _ in iter(capture.grab, False))
    sizes = [packet.size for packet in packets if np.any(packet)]
    capture.release()
    if len(sizes) >= declared_count or len(timestamps) < 2:
        return len(sizes) < declared_count
    # Other containers store only a duration, from which OpenCV estimates the count.
    tolerance = 1.5 / rate if path.suffix.lower() in COUNTED_SUFFIXES else MAX_AUDIO_EXCESS_SECONDS
    periods = np.diff(timestamps)
    gap_count = periods.max() / max(np.median(periods), 1e-6) - 1
    unread_count = (path.stat().st_size - sum(sizes)) / np.mean(sizes or 1)
    ends_early = declared_count / rate - timestamps[-1] > tolerance
    return bool(ends_early or (gap_count > MIN_GAP_COUNT and unread_count > gap_count / 2))


def _create_lost_frame(message: str) -> LazyFrame:
    def raise_error() -> CameraImage:
        raise PerceptionError(message)

    return LazyFrame(raise_error)
