"""Nav2's own costmap, configured by config/nav2.yaml, on a recorded run through corridors.

UNCERTAINTY_TEST_SPLIT selects the split of the `corridor` dataset. The default is `val`.
UNCERTAINTY_TEST_MODEL selects another model than `indoor`.
"""

import os
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import yaml
from scipy.spatial import KDTree

from support.launch_files import describe_launch, launch_pytest, require_package

# isort: split
from launch_ros.actions import Node
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from nav_msgs.msg import OccupancyGrid
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from std_msgs.msg import Header

from support.transforms import CAMERA_FRAME, build_camera_transform, build_odometry_transform
from uncertainty_perception.core.extrinsics import CameraPoseConfig
from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.core.ground_projection import GroundProjection
from uncertainty_perception.data.camera_faults import add_sensor_noise
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.io.camera_info import get_stamp_seconds
from uncertainty_perception.ros.common.conversions import (
    build_camera_info_message,
    build_image_message,
)
from uncertainty_perception.ros.common.optional_messages import TFMessage

CONFIG_PATH = Path(__file__).parents[2] / "config" / "nav2.yaml"
CAMERA_PARAMETERS = {"camera_height": 0.495, "camera_pitch": 0.35, "camera_x": 0.18}
EXTRINSICS = CameraPoseConfig(**CAMERA_PARAMETERS).to_extrinsics()
CELL_SIZE_M = 0.05
OCCUPIED_PERCENT, LETHAL_COST = 65, 100
PATH_LENGTH_M, PATH_CLEARANCE_M = 1.5, 0.22
NEAR_M, FAR_M, DETECTION_RADIUS_M = 0.8, 2.2, 0.2
MIN_OBSTACLE_HEIGHT_M, MAX_OBSTACLE_HEIGHT_M, MIN_CELL_POINT_COUNT = 0.1, 1.5, 10
MIN_CLEAR_FRACTION, MIN_DETECTED_FRACTION = 0.95, 0.85
MIN_PROCESSED_FRACTION, MAX_LAGGING_FRACTION, MIN_NEW_CELL_COUNT = 0.8, 0.05, 5
FRAME_PERIOD_SECONDS = 0.3


pytestmark = require_package("nav2_costmap_2d")


class Snapshot(NamedTuple):
    """A grid's publication time in seconds, and its marked cells' (N, 2) centers in `odom`."""

    timestamp: float
    cells: np.ndarray


class FrameResult(NamedTuple):
    """`costmaps` are those published after this frame's `obstacles` and before the next's."""

    index: int
    occupancy: Snapshot
    costmaps: list[Snapshot]


@pytest.fixture(scope="module")
def split(real_data_directory):
    name = os.environ.get("UNCERTAINTY_TEST_SPLIT", "val")
    return DatasetSplit(real_data_directory / "corridor", name, ("depth",))


def build_costmap_parameters(namespace):
    config = yaml.safe_load(CONFIG_PATH.read_text().replace("/uncertainty/", f"{namespace}/"))
    parameters = config["local_costmap"]["local_costmap"]["ros__parameters"]
    return parameters | {
        "global_frame": "odom",
        "rolling_window": True,
        "width": 8,
        "height": 8,
        "resolution": CELL_SIZE_M,
        # The footprint that `occupancy` clears. A larger one would erase false marks on the path.
        "robot_radius": 0.1,
        "update_frequency": 10.0,
        "publish_frequency": 100.0,  # every update
        "always_send_full_costmap": True,
    }


def get_tf_remappings(namespace):
    return "-r", f"/tf:={namespace}/tf", "-r", f"/tf_static:={namespace}/tf_static"


@launch_pytest.fixture
def costmap(ros_harness):
    namespace = ros_harness.namespace
    node = Node(
        package="nav2_costmap_2d",
        executable="nav2_costmap_2d",
        namespace=namespace,
        parameters=[build_costmap_parameters(namespace)],
        arguments=["--ros-args", *get_tf_remappings(namespace)],
    )
    return describe_launch(node)


def activate_costmap(ros_harness, initial_pose):
    """Return the list that collects the costmap's messages."""
    node = ros_harness.node
    # Activation blocks until the costmap has the base's pose.
    publisher = node.create_publisher(TFMessage, "tf", 10)
    transform = build_odometry_transform(initial_pose, node.get_clock().now().to_msg())
    timer = node.create_timer(0.1, lambda: publisher.publish(TFMessage(transforms=[transform])))
    for transition_id in (Transition.TRANSITION_CONFIGURE, Transition.TRANSITION_ACTIVATE):
        transition = Transition(id=transition_id)
        assert ros_harness.call_service(
            "costmap/change_state", ChangeState, transition=transition
        ).success
    timer.cancel()
    costmaps = ros_harness.collect_messages("costmap", OccupancyGrid, 100)
    ros_harness.wait_until(lambda: costmaps)
    return costmaps


def start_pipeline(ros_harness):
    remappings = get_tf_remappings(ros_harness.namespace)
    model = os.environ.get("UNCERTAINTY_TEST_MODEL", "indoor")
    ros_harness.start_node("perception_node", *remappings, model=model, device="cpu")
    ros_harness.start_node("monitor_node")
    ros_harness.start_node("navigation_node", *remappings)
    # navigation_node subscribes once perception_node has loaded its model.
    ros_harness.wait_until(lambda: ros_harness.node.count_subscribers("depth/lower"))


def get_marked_cells(grid, threshold):
    info = grid.info
    rows, columns = np.divmod(np.flatnonzero(np.asarray(grid.data) >= threshold), info.width)
    origin = info.origin.position.x, info.origin.position.y
    return origin + (np.column_stack([columns, rows]) + 0.5) * info.resolution


def compute_distances(points, cells):
    """Return each point's distance to the nearest cell, or infinity if there is no cell."""
    return KDTree(cells).query(points)[0]


def compute_true_obstacle_cells(example):
    """Return the (N, 2) centers in `odom` of the cells in which the depth camera has obstacles."""
    projection, depth = GroundProjection(example.camera_model, EXTRINSICS), example.depth
    heights = projection.compute_heights(depth)
    is_obstacle = (heights > MIN_OBSTACLE_HEIGHT_M) & (heights < MAX_OBSTACLE_HEIGHT_M)
    x, y = EXTRINSICS.x + depth * projection.ray_x, EXTRINSICS.y + depth * projection.ray_y
    is_obstacle &= example.valid_depth_mask & (x > NEAR_M) & (x < FAR_M)
    points = np.column_stack(example.context.pose.transform_points(x[is_obstacle], y[is_obstacle]))
    cells, counts = np.unique(np.floor(points / CELL_SIZE_M), axis=0, return_counts=True)
    return (cells[counts >= MIN_CELL_POINT_COUNT] + 0.5) * CELL_SIZE_M


def get_poses(split):
    return [split.poses[path].pose for path in split.image_paths]


def sample_path(poses):
    """Return (N, 2) points on the first `PATH_LENGTH_M` of the path through `poses`."""
    positions = np.array(poses)[:, :2]
    lengths = np.append(0, np.cumsum(np.hypot(*np.diff(positions, axis=0).T)))
    samples = np.arange(0, min(PATH_LENGTH_M, lengths[-1]) + 1e-6, CELL_SIZE_M)
    return np.column_stack([np.interp(samples, lengths, axis) for axis in positions.T])


def match_stamps_to_indices(tf_messages, poses):
    """Return each stamp's frame index. replay_node publishes one pose with each frame's stamp.

    Messages are counted from the last, since the first may precede discovery.
    """
    indices = {}
    for index, message in enumerate(tf_messages, len(poses) - len(tf_messages)):
        (stamped,) = message.transforms
        position = stamped.transform.translation
        assert (position.x, position.y) == pytest.approx(poses[index][:2])
        indices[get_stamp_seconds(stamped)] = index
    return indices


def replay_split(ros_harness, split):
    """Return a `FrameResult` for each frame that navigation_node processed, but the last."""
    poses, publication_times = get_poses(split), {}

    def record_publication_time(message, info):
        publication_times[get_stamp_seconds(message)] = info["source_timestamp"] / 1e9

    ros_harness.node.create_subscription(PointCloud2, "obstacles", record_publication_time, 100)
    grids = ros_harness.collect_messages("occupancy", OccupancyGrid, 100)
    costmaps = activate_costmap(ros_harness, poses[0])
    start_pipeline(ros_harness)
    tf_messages = ros_harness.collect_messages("tf", TFMessage, 100)
    statuses = ros_harness.collect_diagnostics("replay_node")
    ros_harness.start_node(
        "replay_node",
        *get_tf_remappings(ros_harness.namespace),
        source=str(split.directory.resolve()),
        loop=False,
        **CAMERA_PARAMETERS,
    )

    def has_ended():
        return statuses and "ended" in statuses[-1].message

    while not has_ended():  # the replay takes longer than one timeout
        grid_count = len(grids)
        ros_harness.wait_until(lambda count=grid_count: len(grids) > count or has_ended())

    indices = match_stamps_to_indices(tf_messages, poses)
    frames = [
        (indices[stamp], Snapshot(publication_times[stamp], get_marked_cells(it, OCCUPIED_PERCENT)))
        for it in grids
        if (stamp := get_stamp_seconds(it)) in indices and stamp in publication_times
    ]
    snapshots = [
        Snapshot(get_stamp_seconds(it), get_marked_cells(it, LETHAL_COST)) for it in costmaps
    ]
    return [
        FrameResult(
            index, start, [it for it in snapshots if start.timestamp < it.timestamp < end.timestamp]
        )
        for (index, start), (_, end) in pairwise(frames)
    ]


def compute_latencies(results, poses):
    """Return the seconds until the costmap has each frame's new marks, for frames with enough.

    A latency is infinite if the costmap does not have them before the next frame.
    """
    latencies = []
    known_cells = np.empty((0, 2))
    for result in results:
        cells = result.occupancy.cells
        ranges = np.hypot(*(cells - poses[result.index][:2]).T)
        is_new = compute_distances(cells, known_cells) > CELL_SIZE_M / 2
        new_cells = cells[is_new & (ranges > NEAR_M) & (ranges < FAR_M)]
        # An update applies a whole cloud, so one new mark identifies it.
        delays = [
            costmap.timestamp - result.occupancy.timestamp
            for costmap in result.costmaps
            if np.any(compute_distances(new_cells, costmap.cells) < CELL_SIZE_M / 2)
        ]
        if len(new_cells) >= MIN_NEW_CELL_COUNT:
            latencies.append(min(delays, default=np.inf))
        known_cells = np.concatenate([cells, *(it.cells for it in result.costmaps[-1:])])
    return np.array(latencies)


def compute_scores(cells_by_index, poses, true_cells_by_index):
    """Return the fraction of frames with a clear path, and that of obstacle cells detected."""
    is_clear, is_detected = [], []
    for index, cells in cells_by_index.items():
        clearance = compute_distances(sample_path(poses[index:]), cells).min()
        is_clear.append(clearance > PATH_CLEARANCE_M)
        distances = compute_distances(true_cells_by_index[index], cells)
        is_detected.extend(distances < DETECTION_RADIUS_M + 1e-3)  # exactly 4 cells count
    return np.mean(is_clear), np.mean(is_detected)


@pytest.mark.launch(fixture=costmap)
def test_costmap_leaves_driven_path_open_and_holds_walls(split, ros_harness, capsys):
    poses, results = get_poses(split), replay_split(ros_harness, split)
    latencies = compute_latencies(results, poses)
    results = [result for result in results if result.costmaps]
    true_cells = {it.index: compute_true_obstacle_cells(split[it.index]) for it in results}
    occupancy_clear, occupancy_detected = compute_scores(
        {it.index: it.occupancy.cells for it in results}, poses, true_cells
    )
    costmap_clear, costmap_detected = compute_scores(
        {it.index: it.costmaps[-1].cells for it in results}, poses, true_cells
    )
    lagging_fraction = np.isinf(latencies).mean()
    with capsys.disabled():
        print(
            f"\ncorridor/{split.name}: {len(results)} of {len(split)} frames scored, median costmap"
            f" latency {np.median(latencies):.3f} s, {lagging_fraction:.1%} of frames lagging"
            f"\npath clear: occupancy {occupancy_clear:.1%}, costmap {costmap_clear:.1%}"
            f"\nobstacle cells detected: occupancy {occupancy_detected:.1%},"
            f" costmap {costmap_detected:.1%}"
        )

    assert len(results) >= MIN_PROCESSED_FRACTION * len(split), "too many frames were dropped"
    assert lagging_fraction <= MAX_LAGGING_FRACTION, "the costmap lags or rejects obstacles"
    assert costmap_clear >= MIN_CLEAR_FRACTION
    assert costmap_detected >= MIN_DETECTED_FRACTION


class StationaryCamera:
    """Publishes one image at a time, with TF for a base at the origin of `odom`."""

    def __init__(self, ros_harness, camera_model):
        self._ros_harness, self._camera_model = ros_harness, camera_model
        self._rng = np.random.default_rng(0)
        node = ros_harness.node
        self._tf_publisher = node.create_publisher(TFMessage, "tf", 10)
        self._info_publisher = node.create_publisher(CameraInfo, "camera_info", 1)
        self._image_publisher = node.create_publisher(Image, "image", 1)
        self._clouds = ros_harness.collect_messages("free_space", PointCloud2)

    @property
    def is_clearing(self):
        return bool(self._clouds and self._clouds[-1].width)

    def publish_frame(self, rgb):
        """Publish `rgb` with sensor noise, spin for one frame period, and return its stamp."""
        stamp = self._ros_harness.node.get_clock().now().to_msg()
        transforms = [build_odometry_transform(Pose2D(), stamp), build_camera_transform(EXTRINSICS)]
        transforms[1].header.stamp = stamp
        self._tf_publisher.publish(TFMessage(transforms=transforms))
        header = Header(stamp=stamp, frame_id=CAMERA_FRAME)
        self._info_publisher.publish(build_camera_info_message(self._camera_model, header))
        self._image_publisher.publish(build_image_message(add_sensor_noise(rgb, self._rng), header))
        self._ros_harness.spin_for(FRAME_PERIOD_SECONDS)
        return stamp

    def publish_for(self, rgb, seconds):
        """Publish at least one frame, and wait until navigation_node has processed the last."""
        for _ in range(max(int(np.ceil(seconds / FRAME_PERIOD_SECONDS)), 1)):
            stamp = self.publish_frame(rgb)
        self._ros_harness.wait_until(lambda: self._clouds[-1].header.stamp == stamp)

    def publish_until_clearing(self, rgb):
        self._ros_harness.wait_until(lambda: self.publish_frame(rgb) and self.is_clearing)


def find_open_floor_example(split):
    """Return the example whose obstacles are farthest from a straight path ahead."""

    def compute_clearance(example):
        path = example.context.pose.transform_points(np.arange(0, FAR_M, CELL_SIZE_M), 0)
        cells = compute_true_obstacle_cells(example)
        # Without obstacles in view, an empty costmap would not show that marking works.
        return compute_distances(np.column_stack(path), cells).min() if len(cells) > 20 else 0

    return max((split[index] for index in range(0, len(split), 5)), key=compute_clearance)


@pytest.mark.parametrize("covered_seconds", [0, 2.5], ids=["one_frame", "2.5_seconds"])
@pytest.mark.launch(fixture=costmap)
def test_covered_lens_leaves_no_lethal_cell(split, ros_harness, covered_seconds):
    example = find_open_floor_example(split)
    path = sample_path([Pose2D(), Pose2D(x=PATH_LENGTH_M)])
    camera = StationaryCamera(ros_harness, example.camera_model)
    costmaps = activate_costmap(ros_harness, Pose2D())

    def wait_for_lethal_cells():
        now = ros_harness.node.get_clock().now().nanoseconds / 1e9
        ros_harness.wait_until(lambda: get_stamp_seconds(costmaps[-1]) > now + 0.1)
        return get_marked_cells(costmaps[-1], LETHAL_COST)

    start_pipeline(ros_harness)
    camera.publish_until_clearing(example.rgb)
    camera.publish_for(example.rgb, 3)
    initial_cells = wait_for_lethal_cells()
    assert len(initial_cells), "the obstacles beside the open floor are not marked"
    initial_clearance = compute_distances(path, initial_cells).min()
    assert initial_clearance > PATH_CLEARANCE_M

    start_index = len(costmaps)
    camera.publish_for(np.zeros_like(example.rgb), covered_seconds)
    covered_cells = wait_for_lethal_cells()
    assert covered_cells == pytest.approx(initial_cells)
    assert not camera.is_clearing

    camera.publish_until_clearing(example.rgb)
    camera.publish_for(example.rgb, 1)
    wait_for_lethal_cells()

    cells = np.concatenate([get_marked_cells(it, LETHAL_COST) for it in costmaps[start_index:]])
    # Sensor noise adds marks beside the obstacles, with or without a covered lens.
    min_clearance = max(initial_clearance - DETECTION_RADIUS_M, PATH_CLEARANCE_M)
    assert compute_distances(path, cells).min() > min_clearance
