"""Each topic that navigation_node publishes from a frame, and its message builder."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from nav_msgs.msg import OccupancyGrid
from sensor_msgs.msg import LaserScan, PointCloud2
from std_msgs.msg import Header

from uncertainty_perception.navigation.map_view import MIN_RANGE_M, MapView
from uncertainty_perception.navigation.observation import BEARING_STEP
from uncertainty_perception.ros.common.conversions import build_point_cloud_message
from uncertainty_perception.ros.common.optional_messages import LabelInfo, VisionClass

XYZ_DTYPE = np.dtype([(name, "<f4") for name in "xyz"])


def _build_cloud(points: np.ndarray, header: Header) -> PointCloud2:
    records = np.ascontiguousarray(points, np.float32).view(XYZ_DTYPE)[..., 0]
    return build_point_cloud_message(np.atleast_2d(records), header, points.ndim == 2)


def _build_scan(view: MapView, header: Header) -> LaserScan:
    return LaserScan(
        header=Header(stamp=header.stamp, frame_id=view.config.base_frame),
        angle_min=-math.pi,
        angle_max=math.pi - BEARING_STEP,
        angle_increment=BEARING_STEP,
        range_min=MIN_RANGE_M / 2,
        range_max=view.config.max_range,
        ranges=array("f", view.scan.tobytes()),
    )


def _build_occupancy(view: MapView, header: Header) -> OccupancyGrid | None:
    if not (view.grid and view.has_odometry):
        return None
    grid = view.grid
    message = OccupancyGrid(header=Header(stamp=header.stamp, frame_id=view.config.odom_frame))
    info = message.info
    info.map_load_time, info.resolution = header.stamp, grid.cell_size
    info.width = info.height = grid.size
    info.origin.position.x, info.origin.position.y = (it * grid.cell_size for it in grid.origin)
    message.data = array("b", grid.to_percent().tobytes())
    return message


# Marks are published before the rays that clear. A builder returns None to publish nothing.
OUTPUTS: dict[str, tuple[type, Callable[[MapView, Header], Any]]] = {
    "obstacles": (PointCloud2, lambda view, header: _build_cloud(view.obstacles, header)),
    "scan": (LaserScan, _build_scan),
    "free_space": (PointCloud2, lambda view, header: _build_cloud(view.free_space, header)),
    "occupancy": (OccupancyGrid, _build_occupancy),
    "navigation/points": (
        PointCloud2,
        # The semantic layer keeps a cell's cost until it sees that cell again.
        lambda view, header: _build_cloud(view.aligned_points, header) if view.is_trusted else None,
    ),
}


def build_label_info_message(classes: Sequence[str], threshold: float, header: Header) -> Any:
    entries = [VisionClass(class_id=index, class_name=name) for index, name in enumerate(classes)]
    return LabelInfo(header=header, class_map=entries, threshold=threshold)
