"""The subset of a tf2 buffer that the nodes and the bag reader need, without tf2_ros."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from uncertainty_perception.core.errors import PerceptionError

MAX_TRANSFORM_COUNT = 2000  # for each frame: 10 s at 200 Hz
MAX_TRANSFORM_OFFSET_SECONDS = 0.5  # from a stamp to the nearest transform
MAX_EXTRAPOLATION_SECONDS = 0.1
CLOCK_RESET_SECONDS = 1.0


class StampedTransform(NamedTuple):
    """A frame's pose in `parent`. `timestamp` is in seconds, and None for a static transform."""

    parent: str
    translation: Sequence[float]
    quaternion: Sequence[float]  # x, y, z, w
    timestamp: float | None = None


class TransformBuffer:
    def __init__(self) -> None:
        self._transforms: dict[str, list[StampedTransform]] = {}

    def set_transform(self, frame: str, transform: StampedTransform) -> None:
        transform = transform._replace(parent=transform.parent.lstrip("/"))
        history = self._transforms.setdefault(frame.lstrip("/"), [])
        timestamp, last = transform.timestamp, history[-1] if history else transform
        if (
            timestamp is None
            or last.timestamp is None
            or last.parent != transform.parent
            or timestamp < last.timestamp - CLOCK_RESET_SECONDS
        ):
            history[:] = [transform]
        else:
            history.insert(_find_index(history, timestamp), transform)
            del history[:-MAX_TRANSFORM_COUNT]

    def add_message(self, message: Any, is_static: bool) -> None:
        """Add each transform of a tf2_msgs/TFMessage."""
        for entry in message.transforms:
            stamp = entry.header.stamp
            transform = StampedTransform(
                entry.header.frame_id,
                attrgetter(*"xyz")(entry.transform.translation),
                attrgetter(*"xyzw")(entry.transform.rotation),
                None if is_static else stamp.sec + stamp.nanosec / 1e9,
            )
            self.set_transform(entry.child_frame_id, transform)

    def can_transform(self, target_frame: str, source_frame: str) -> bool:
        """Return whether the two frames are in one tree."""
        return self._get_parent_chain(source_frame)[-1] in self._get_parent_chain(target_frame)

    def lookup_transform(
        self,
        target_frame: str,
        source_frame: str,
        timestamp: float,
    ) -> np.ndarray:
        """Return the (4, 4) matrix that maps points of `source_frame` to `target_frame`.

        Moving frames are interpolated to `timestamp`. A timestamp of 0 takes the latest transforms.

        Raises:
            PerceptionError: The frames are not connected, or a transform is stale or invalid.
        """
        chains = self._get_parent_chain(target_frame), self._get_parent_chain(source_frame)
        ancestor = next((frame for frame in chains[1] if frame in chains[0]), None)
        if ancestor is None:
            raise PerceptionError(f"TF has no path from {target_frame!r} to {source_frame!r}")
        matrices = [np.eye(4), np.eye(4)]
        for index, chain in enumerate(chains):
            for frame in chain[: chain.index(ancestor)]:
                matrices[index] = self._interpolate(frame, timestamp) @ matrices[index]
        return np.linalg.solve(*matrices)

    def _get_parent_chain(self, frame: str) -> list[str]:
        frames = [frame.lstrip("/")]
        while (history := self._transforms.get(frames[-1])) and history[-1].parent not in frames:
            frames.append(history[-1].parent)
        return frames

    def _interpolate(self, frame: str, timestamp: float) -> np.ndarray:
        history = self._transforms[frame]
        if history[-1].timestamp is None or not timestamp:
            return _blend_transforms(frame, history[-1], history[-1], 0)
        index = min(max(_find_index(history, timestamp), 1), len(history) - 1)
        before, after = history[max(index - 1, 0)], history[index]
        assert before.timestamp is not None and after.timestamp is not None
        offset = min(abs(timestamp - before.timestamp), abs(timestamp - after.timestamp))
        if offset > MAX_TRANSFORM_OFFSET_SECONDS:
            raise PerceptionError(
                f"TF has no pose of {frame!r} at the image's stamp: the nearest is "
                f"{offset:.2f} s away, expected at most {MAX_TRANSFORM_OFFSET_SECONDS} s"
            )
        # Odometry often arrives just after the image, so its last step is continued briefly.
        duration = after.timestamp - before.timestamp
        max_elapsed = duration + min(duration, MAX_EXTRAPOLATION_SECONDS)
        elapsed = min(max(timestamp - before.timestamp, 0), max_elapsed)
        return _blend_transforms(frame, before, after, elapsed / duration if duration else 0)


def _find_index(history: list[StampedTransform], timestamp: float) -> int:
    return bisect_left(history, timestamp, key=attrgetter("timestamp"))


def _blend_transforms(
    frame: str, before: StampedTransform, after: StampedTransform, fraction: float
) -> np.ndarray:
    """Interpolate linearly, with a normalized quaternion, and return the (4, 4) matrix."""
    for transform in (before, after):
        length = math.hypot(*transform.quaternion)
        if not (abs(length - 1) < 0.01 and math.isfinite(sum(transform.translation))):
            raise PerceptionError(
                f"TF holds an invalid transform for {frame!r}: translation "
                f"{tuple(transform.translation)} and a quaternion of length {length:.3g}, "
                "expected finite values and length 1"
            )
    # q and -q are one rotation.
    sign = math.copysign(1, np.dot(before.quaternion, after.quaternion))
    quaternion = np.dot([1 - fraction, sign * fraction], [before.quaternion, after.quaternion])
    x, y, z, w = quaternion / math.hypot(*quaternion)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix = np.eye(4)
    matrix[:3, :3] += 2 * (w * cross + cross @ cross)
    matrix[:3, 3] = np.dot([1 - fraction, fraction], [before.translation, after.translation])
    return matrix
