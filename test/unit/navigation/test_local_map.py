import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.synthetic_scene import (
    BOX,
    CAMERA_HEIGHT,
    CAMERA_PITCH,
    CLASSES,
    EXTRINSICS,
    POLE,
    WALL_DISTANCE,
    Costmap,
    render_scene,
    transform_to_base_frame,
)
from uncertainty_perception import PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.local_map import LocalMap
from uncertainty_perception.navigation.observation import BEARING_COUNT

AHEAD = BEARING_COUNT // 2
ORIGIN = Pose2D()
TOLERANCE_M = 0.15
with_and_without_odometry = pytest.mark.parametrize("pose", [ORIGIN, None])


class Robot:
    """Feeds a `LocalMap` at 10 Hz."""

    def __init__(self, classes=CLASSES, extrinsics=EXTRINSICS, **parameters):
        self.map = LocalMap(NavigationConfig(**parameters), classes)
        self._extrinsics, self._timestamp = extrinsics, 0.0

    def observe(self, frame, pose=ORIGIN, count=1, is_trusted=True):
        for _ in range(count):
            self._timestamp += 0.1
            view = self.map.update(frame, self._extrinsics, pose, self._timestamp, is_trusted)
        return view

    def get_percent(self, x, y, radius=1):
        """Return the highest occupancy within `radius` cells of a point of the odometry frame."""
        grid = self.map.grid
        column, row, _ = map(int, grid.to_cell_coordinates(Pose2D(x, y)))
        rows, columns = (slice(index - radius, index + radius + 1) for index in (row, column))
        return grid.to_percent()[rows, columns].max()

    def is_marked(self, box):
        return self.get_percent(box[0], (box[1] + box[2]) / 2) >= 65


def get_nearest_mark(view):
    return transform_to_base_frame(view.obstacles)[0].min(initial=np.inf)


def clears_nothing(view):
    return not len(view.free_space) and np.isnan(view.scan).all()


@with_and_without_odometry
@pytest.mark.parametrize("interval_factor", [1.05, 1.5, 3])
def test_obstacles_are_marked_at_their_depth_for_any_interval(interval_factor, pose):
    view = Robot().observe(render_scene(BOX, interval_factor=interval_factor), pose)
    assert BOX[0] - 0.25 < get_nearest_mark(view) <= BOX[0]
    assert 0.95 * (BOX[0] - 0.25) < view.scan[AHEAD] <= BOX[0]
    wall_range = WALL_DISTANCE / math.cos(math.radians(20))
    assert view.scan[AHEAD + 40] == pytest.approx(wall_range, abs=0.3)
    assert np.isnan(view.scan[: BEARING_COUNT // 4]).all()
    ahead, left, _ = transform_to_base_frame(view.free_space)
    assert 0.8 * WALL_DISTANCE < ahead.max() < WALL_DISTANCE + view.config.cell_size
    assert ahead[np.abs(left / ahead) < 0.14].max() < BOX[0]


def test_obstacle_with_imprecise_depth_is_marked_where_the_floor_ends():
    frame = render_scene(BOX)
    is_off_floor = frame.labels != CLASSES.index("floor")
    depth = np.where(is_off_floor, 1.6 * frame.depth, frame.depth)
    frame = frame._replace(depth=depth, lower=np.where(is_off_floor, depth / 2, frame.lower))
    view = Robot().observe(frame, count=3)
    assert get_nearest_mark(view) == pytest.approx(BOX[0], abs=TOLERANCE_M)


def test_open_floor_is_free_up_to_max_range():
    view = Robot().observe(render_scene(wall=50))
    assert view.scan[AHEAD] == np.inf and not len(view.obstacles)
    ranges = np.hypot(*transform_to_base_frame(view.free_space)[:2])
    assert ranges.max() == pytest.approx(view.config.max_range)


def test_seen_floor_is_free_and_unseen_cells_stay_unknown():
    robot = Robot()
    robot.observe(render_scene(BOX), count=5)
    assert 0 <= robot.get_percent(1.2, 0) < 20 and robot.get_percent(2.0, 0) == 100
    behind_box, blind_zone, beside, behind_wall = (3, 0), (0.4, 0), (0, 1.5), (5, 1)
    for point in (behind_box, blind_zone, beside, behind_wall):
        assert robot.get_percent(*point) == -1


@settings(max_examples=25)
@given(st.integers(0, 1000), st.floats(0, 1), st.floats(0, 1))
def test_more_uncertainty_never_clears_an_obstacle(seed, widening, weakening):
    frame = render_scene(BOX, POLE)
    wider, weaker = np.random.default_rng(seed).random((2, *frame.depth.shape), np.float32)
    uncertain = frame._replace(
        lower=frame.lower / (1 + widening * wider),
        confidence=frame.confidence * (1 - weakening * weaker),
    )
    robot, costmap = Robot(), Costmap()
    view = robot.observe(frame)
    costmap.update(view.obstacles, view.free_space)
    view = robot.observe(uncertain, count=10)
    costmap.update(view.obstacles[:0], view.free_space)
    assert all(robot.is_marked(box) and costmap.is_marked(box) for box in (BOX, POLE))


@with_and_without_odometry
def test_untrusted_frame_neither_marks_nor_clears(pose):
    robot = Robot()
    before = robot.observe(render_scene(BOX), pose, count=3).obstacles
    view = robot.observe(render_scene((0.6, -1, 1, 2)), pose, count=20, is_trusted=False)
    assert clears_nothing(view)
    assert np.array_equal(view.obstacles, before if pose else before[:0])


def test_without_extrinsics_it_marks_and_clears_nothing():
    view = Robot(extrinsics=None).observe(render_scene(BOX))
    assert clears_nothing(view) and get_nearest_mark(view) == pytest.approx(BOX[0], rel=1e-3)


@pytest.mark.parametrize("speed", [0, 1.5])
@pytest.mark.parametrize("interval_factor", [1.1, 1.8])
def test_person_who_steps_onto_free_floor_is_marked_within_three_frames(speed, interval_factor):
    robot = Robot()
    robot.observe(render_scene(), count=30)
    for index in range(3):
        person = (2.0 - speed * index / 10, -0.2, 0.2, 1.7)
        frame = render_scene(person, interval_factor=interval_factor)
        view = robot.observe(frame._replace(confidence=np.where(frame.labels == 2, 0.3, 0.9)))
    assert robot.is_marked(person) and 0.85 < view.scan[AHEAD] / person[0] <= 1


@with_and_without_odometry
def test_flickering_thin_obstacle_stays_marked_until_it_is_gone(pose):
    robot, costmap = Robot(), Costmap()

    def replay(frames, is_trusted=True):
        states = []
        for frame in frames:
            view = robot.observe(frame, pose, is_trusted=is_trusted)
            costmap.update(view.obstacles, view.free_space)
            states.append(costmap.is_marked(POLE))
        return states

    empty = render_scene()
    assert all(replay([render_scene(POLE), empty, empty, empty] * 3))
    assert all(replay([empty] * 8, is_trusted=False))
    assert not replay([empty] * 5)[-1]


def test_scan_does_not_clear_through_an_obstacle_that_one_frame_missed():
    robot = Robot()
    robot.observe(render_scene(BOX), None)
    assert np.isnan(robot.observe(render_scene(), None).scan[AHEAD])


@pytest.mark.parametrize("obstacle", [(1.5, -0.2, 0.2, 0.1), (1.5, -0.2, 0.2, 1.0, 0.8)])
def test_mark_stays_in_the_blind_zones_below_and_above_the_view(obstacle):
    robot = Robot()
    for x in np.arange(-2, 1.3, 0.1):
        view = robot.observe(render_scene(obstacle, x=x, interval_factor=1.02), Pose2D(x), count=2)
    view = robot.observe(render_scene(obstacle, x=x, interval_factor=1.02), Pose2D(x), count=30)
    assert 2 not in view.frame.labels and robot.is_marked(obstacle)
    assert view.scan[AHEAD] == pytest.approx(obstacle[0] - x, abs=TOLERANCE_M)
    robot.observe(render_scene(), Pose2D(x, 0, math.pi / 2), count=30)
    assert robot.is_marked(obstacle)


@pytest.mark.parametrize("distance", [0.3, 1.0, 2.0])
@pytest.mark.parametrize("frame_count", [1, 3, 20])
def test_obstacle_that_has_gone_leaves_no_mark(distance, frame_count):
    robot = Robot()
    robot.observe(render_scene(), count=10)
    robot.observe(render_scene((distance, -1, 1, 2)), count=frame_count)
    view = robot.observe(render_scene(), count=12)
    assert get_nearest_mark(view) > WALL_DISTANCE - 0.3


def test_grid_follows_the_robot_far_from_the_origin():
    robot, start = Robot(), Pose2D(5e5, -4e6, 2.0)
    robot.observe(render_scene(BOX), start, count=2)
    box_position = start.transform_points(BOX[0], 0)
    for x in np.arange(0, -5, -0.4):
        robot.observe(render_scene(BOX, x=x), Pose2D(*start.transform_points(x, 0), start.yaw))
        assert robot.get_percent(*box_position) >= 65
    robot.observe(render_scene(), ORIGIN, is_trusted=False)
    assert robot.get_percent(-3, 0, radius=20) == -1


def test_rear_camera_marks_behind_the_base():
    extrinsics = CameraExtrinsics.from_angles(CAMERA_HEIGHT, CAMERA_PITCH, yaw=math.pi, x=-0.3)
    robot = Robot(extrinsics=extrinsics)
    view = robot.observe(render_scene(BOX))
    assert robot.get_percent(-0.3 - BOX[0], 0) >= 65 and np.isnan(view.scan[AHEAD])
    assert view.scan[[0, -1]] == pytest.approx([0.95 * (BOX[0] + 0.3)] * 2, abs=TOLERANCE_M)


def test_low_obstacle_is_not_cleared_by_the_rays_above_it():
    low = (1.5, -0.2, 0.2, 0.05)
    view, costmap = Robot().observe(render_scene(low), count=3), Costmap()
    costmap.update(view.obstacles, view.free_space)
    costmap.update(view.obstacles[:0], view.free_space)
    assert costmap.is_marked(low)


def test_raised_surface_labeled_floor_is_an_obstacle():
    frame = render_scene(BOX)
    mislabeled = frame._replace(labels=np.where(frame.labels == 2, np.uint8(1), frame.labels))
    assert Robot().observe(mislabeled, count=2).scan[AHEAD] <= BOX[0]


def test_ramp_is_not_an_obstacle():
    frame = render_scene(ramp_slope=0.1, interval_factor=1.03, wall=6)
    assert get_nearest_mark(Robot().observe(frame, count=5)) > 5.5


def test_model_without_depth_uses_the_ground_plane_or_a_depth_camera():
    scene = render_scene(BOX, POLE)
    labels = scene._replace(depth=None, lower=None)
    assert 0.8 * BOX[0] < Robot().observe(labels).scan[AHEAD] <= BOX[0]
    depth_mm = np.kron(1000 * scene.depth, np.ones((4, 4))).astype(np.uint16)
    scan = Robot().observe(labels._replace(sensor_depth_mm=depth_mm)).scan
    assert scan[AHEAD] == pytest.approx(BOX[0], abs=TOLERANCE_M)
    assert np.nanmin(scan) == pytest.approx(POLE[0], abs=TOLERANCE_M)
    depth_mm[np.kron(scene.labels == 2, np.ones((4, 4), bool))] = 0  # glass, or black cloth
    assert Robot().observe(labels._replace(sensor_depth_mm=depth_mm)).scan[AHEAD] <= BOX[0]
    with pytest.raises(PerceptionError, match="needs a mounting or aligned_depth"):
        Robot(extrinsics=None).observe(labels)


def test_model_without_labels_finds_the_floor_by_its_depth():
    view = Robot(classes=[]).observe(render_scene(BOX)._replace(labels=None, confidence=None))
    assert get_nearest_mark(view) == pytest.approx(BOX[0], abs=TOLERANCE_M)
    assert len(view.free_space)


def test_long_max_range_enlarges_the_cells_and_not_the_grid():
    near, far = Robot(), Robot(max_range=80)
    views = [robot.observe(render_scene(wall=30)) for robot in (near, far)]
    assert far.map.grid.size == near.map.grid.size
    assert views[0].scan[AHEAD] == np.inf and views[1].scan[AHEAD] == pytest.approx(30, abs=2.5)


def test_mask_has_a_class_for_uncertain_pixels():
    local_map, frame = Robot().map, render_scene(BOX)
    frame.confidence[:10] = 0.3
    mask, uncertain = local_map.create_mask(frame, True), local_map.mask_classes.index("uncertain")
    assert mask.dtype == np.uint8 and (mask[:10] == uncertain).all()
    assert (mask[10:] == frame.labels[10:]).all()
    assert (local_map.create_mask(frame, False) == uncertain).all()


def test_aligned_points_put_the_floor_on_the_ground_and_drop_what_is_overhead():
    view = Robot().observe(render_scene(wall=9))
    heights = transform_to_base_frame(view.aligned_points)[2]
    assert np.abs(heights[70:]).max() < 1e-4
    assert np.isnan(heights[0]).all() and np.nanmax(heights) <= view.config.robot_height


@pytest.mark.parametrize("has_depth", [True, False])
def test_nothing_is_cleared_or_marked_where_the_image_is_missing(has_depth):
    frame = render_scene()
    frame.confidence[96:, :80], frame.lower[96:, :80] = 0, frame.depth[96:, :80] / 100
    view = Robot().observe(frame if has_depth else frame._replace(depth=None, lower=None), count=3)
    _, free_y, _ = transform_to_base_frame(view.free_space)
    assert len(free_y) > 30 and free_y.max() < 0
    assert np.isnan(view.scan[AHEAD + 2 :]).all() and np.isfinite(view.scan[AHEAD - 10])
    assert transform_to_base_frame(view.obstacles)[0].min() > WALL_DISTANCE - 0.6


@pytest.mark.parametrize("has_depth", [True, False])
def test_measured_drop_is_marked_at_its_edge(has_depth):
    frame, edge = render_scene(interval_factor=1.05), 1.5
    x = transform_to_base_frame(Robot().observe(frame).aligned_points)[0]
    depth = frame.depth * np.where((frame.labels == 1) & (x > edge), np.float32(2.5), np.float32(1))
    frame = frame._replace(depth=depth, lower=depth / 1.05)
    if not has_depth:
        frame = frame._replace(depth=None, lower=None, sensor_depth_mm=(1000 * depth).astype("u2"))
    view = Robot().observe(frame, count=3)
    assert transform_to_base_frame(view.obstacles)[0].min() == pytest.approx(edge, abs=0.25)
    assert transform_to_base_frame(view.free_space)[0].max() < edge + 0.1


@pytest.mark.parametrize(
    ("distance", "interval_factor", "is_remembered"),
    [(3.0, 1.5, False), (3.0, 1.05, True), (1.5, 1.5, True)],
)
def test_only_distant_uncertain_mark_is_provisional(distance, interval_factor, is_remembered):
    robot, box = Robot(), (distance, -0.3, 0.3, 1.0)
    robot.observe(render_scene(box, interval_factor=interval_factor), count=5)
    assert robot.is_marked(box)
    robot.observe(render_scene(), Pose2D(yaw=math.pi), count=10)
    assert robot.is_marked(box) == is_remembered


def test_blurred_pole_does_not_mark_the_ground_that_it_hides():
    frame = render_scene((1.2, -0.04, 0.04, 1.0), interval_factor=1.2)
    # A network gives a thin obstacle a depth between its own and the background's.
    depth = np.sqrt(frame.depth * render_scene().depth)
    view = Robot().observe(frame._replace(depth=depth, lower=depth / 1.2), count=5)
    ahead = transform_to_base_frame(view.obstacles)[0]
    assert ahead.min() < 1.4
    assert not np.any((ahead > 1.6) & (ahead < 3))


@pytest.mark.parametrize(("confidence", "is_marked"), [(0.3, True), (0.6, False)])
def test_leg_that_only_the_floor_confidence_shows_is_marked_where_it_stands(confidence, is_marked):
    """The leg's lower part is labeled floor, and all of it has the depth of what is behind it."""
    frame, is_leg = render_scene(), render_scene(POLE).labels == 2
    is_upper = is_leg & (np.arange(len(is_leg))[:, None] < np.nonzero(is_leg)[0].max() - 8)
    frame.confidence[is_leg], frame.confidence[is_upper] = 0.7, confidence
    robot = Robot()
    view = robot.observe(frame, count=3)
    assert (get_nearest_mark(view) < POLE[0] + 0.05) == is_marked
    assert get_nearest_mark(view) > POLE[0] - 0.25
