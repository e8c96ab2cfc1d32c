"""LaserScan and PointCloud2 messages as (N, 3) float32 points in the sensor's frame."""

from typing import Any

import numpy as np

from uncertainty_perception.core.constants import TOO_CLOSE_DEPTH_M
from uncertainty_perception.core.errors import PerceptionError

# The largest difference between an image's stamp and a depth image's, or a scan's or cloud's.
MAX_DEPTH_OFFSET_SECONDS, MAX_POINTS_OFFSET_SECONDS = 0.1, 0.2
MAX_POINT_COUNT = 10_000  # of one cloud; more would add cost and little accuracy
FLOAT_DATATYPES = {7: "f4", 8: "f8"}  # PointField.FLOAT32 and FLOAT64


def decode_scan(message: Any) -> np.ndarray:
    """Return the returns between `range_min` and `range_max`. One at `range_max` is no return.

    -Inf, which means too close to measure, is a near return.
    """
    ranges = np.asarray(message.ranges, np.float32)
    too_close_range = np.float32(max(message.range_min, TOO_CLOSE_DEPTH_M))
    ranges = np.where(ranges == -np.inf, too_close_range, ranges)
    indices = np.flatnonzero((ranges >= message.range_min) & (ranges < message.range_max))
    angles = (message.angle_min + message.angle_increment * indices).astype(np.float32)
    directions = np.column_stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)])
    return ranges[indices, None] * directions


def decode_point_cloud(message: Any) -> np.ndarray:
    """Return at most `MAX_POINT_COUNT` finite points, evenly spaced in the message's order."""
    fields = {field.name: field for field in message.fields}
    if any(name not in fields or fields[name].datatype not in FLOAT_DATATYPES for name in "xyz"):
        raise PerceptionError(
            f"the point cloud has the fields {list(fields)}, expected x, y and z as floats"
        )
    shape = message.height, message.width
    point_count = message.height * message.width
    if not point_count:
        return np.empty((0, 3), np.float32)
    row_step = max(message.row_step, message.width * message.point_step)
    # An odd stride, since a lidar's number of rings is even.
    stride = -(-point_count // MAX_POINT_COUNT) | 1
    points = np.empty((3, -(-point_count // stride)), np.float32)
    for axis, name in enumerate("xyz"):
        dtype = "<>"[message.is_bigendian] + FLOAT_DATATYPES[fields[name].datatype]
        try:
            values: np.ndarray = np.ndarray(
                shape, dtype, message.data, fields[name].offset, (row_step, message.point_step)
            )
        except (TypeError, ValueError):
            raise PerceptionError(
                f"the point cloud has {len(message.data)} bytes, expected "
                f"{message.height * row_step} for {message.width}×{message.height} points"
            ) from None
        points[axis] = values.reshape(-1)[::stride]
    return points.compress(np.isfinite(points.sum(0)), axis=1).T
