"""The types that every frame source provides."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.io.camera_info import parse_camera_info

DEFAULT_FRAME_RATE, MAX_FRAME_RATE = 15.0, 240.0


class CameraImage(NamedTuple):
    """An (H, W, 3) uint8 image, and its intrinsics if they are known.

    `intrinsics_error` says why the source's own intrinsics were rejected, if they were.
    """

    rgb: np.ndarray
    camera_model: CameraModel | None = None
    intrinsics_error: str = ""

    @classmethod
    def from_camera_info(cls, rgb: np.ndarray, info: Any, topic: str) -> "CameraImage":
        """Treat the image of `topic` as uncalibrated if `info`, a CameraInfo, is implausible."""
        try:
            return cls(rgb, parse_camera_info(info, topic, rgb))
        except PerceptionError as error:
            return cls(rgb, None, str(error))

    def rotate(self, quarter_turns: int) -> "CameraImage":
        rgb = np.ascontiguousarray(np.rot90(self.rgb, quarter_turns))
        return CameraImage(rgb, self.camera_model and self.camera_model.rotate(quarter_turns))

    def with_focal_length(self, fx: float | None) -> "CameraImage":
        """Return the image with a centered pinhole camera of `fx` pixels, unless `fx` is unset."""
        if not fx:
            return self
        height, width = self.rgb.shape[:2]
        camera = CameraModel.from_focal_lengths(width, height, fx, fx)
        return CameraImage(self.rgb, camera.validate())


@dataclass(frozen=True)
class LazyFrame:
    """A frame that is decoded on demand, so that a corrupt one does not end its source.

    Attributes:
        read: Returns the image, or raises `PerceptionError`.
        timestamp: Seconds on the source's clock.
        read_context: Returns the extrinsics, pose and measurements, or raises `PerceptionError`.
    """

    read: Callable[[], CameraImage]
    name: str = "frame"
    timestamp: float | None = None
    read_context: Callable[[], FrameContext] = FrameContext


@dataclass(frozen=True)
class FrameSource:
    """A replayable stream of frames.

    Attributes:
        frames: Returns a new iterator from the first frame.
        rate: Frames per second.
        is_sequence: False if the images are unrelated, so that no state may pass between them.
    """

    frames: Callable[[], Iterator[LazyFrame]]
    frame_count: int | None = None
    rate: float = DEFAULT_FRAME_RATE
    is_sequence: bool = True


def select_frame_rate(rate: float) -> float:
    """Return `rate` in frames per second if it is plausible, and otherwise the default."""
    return rate if 0 < rate <= MAX_FRAME_RATE else DEFAULT_FRAME_RATE
