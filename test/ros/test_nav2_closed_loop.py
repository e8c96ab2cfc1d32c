"""nav2.launch.py drives a simulated robot that has one camera, no range sensor and no map.

UNCERTAINTY_TEST_SCENE sets the seed of the first scene. The published results use the default of
0, so tune on seeds from 100. UNCERTAINTY_TEST_MODEL selects another model than `indoor`.
"""

import math
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from support.launch_files import (
    describe_launch,
    include_launch_file,
    launch_pytest,
    require_package,
)

os.environ.setdefault("MUJOCO_GL", "osmesa")
pytest.importorskip("mujoco", reason="needs MuJoCo and OSMesa")
pytest.importorskip("nav2_msgs.action", reason="needs Nav2")

from ament_index_python.packages import get_package_share_path
from builtin_interfaces.msg import Duration
from geometry_msgs.msg import Point, PoseStamped, TransformStamped
from launch.actions import SetLaunchConfiguration
from launch_ros.actions import PushRosNamespace, SetParameter
from nav2_msgs.action import BackUp, DockRobot, Spin
from nav_msgs.msg import OccupancyGrid
from rcl_interfaces.msg import Log
from std_msgs.msg import Header

from support.simulated_robot import SimulatedRobot
from support.simulated_rooms import write_site_images
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.ros.bringup.parameter_files import (
    PARAMETERS,
    merge_parameters,
    read_parameter_file,
    write_temporary_yaml,
)
from uncertainty_perception.ros.common.optional_messages import TFMessage
from uncertainty_perception.ros.common.runtime import LATCHED_QOS

pytestmark = require_package("nav2_bringup")
FIRST_SEED, GOAL_COUNT = int(os.environ.get("UNCERTAINTY_TEST_SCENE", "0")), 10
UNCERTAIN_PERCENT = 85  # the published value of the cost 220
SITE_SEEDS = range(1000, 1030)
MAX_REACTION_SECONDS, CRUISE_SPEED, CRAWL_SPEED = 0.5, 0.3, 0.055


@pytest.fixture(scope="module")
def model(tmp_path_factory, run_cli):
    """The model with a baseline from other scenes than those that the robot drives in."""
    directory = tmp_path_factory.mktemp("site")
    write_site_images(directory / "images", SITE_SEEDS)
    options = (
        "--model",
        os.environ.get("UNCERTAINTY_TEST_MODEL", "indoor"),
        "--out",
        directory / "model",
    )
    run_cli("baseline", directory / "images", *options, check=True)
    return directory / "model"


@pytest.fixture
def arguments():
    return {}


def describe_simulation(ros_harness, *actions):
    # Nav2's bonds run on real time, which a slow simulation would exceed.
    no_bonds = SetParameter("bond_heartbeat_period", 0.0), SetParameter("bond_timeout", 0.0)
    clock = SetLaunchConfiguration("use_sim_time", "true")
    return describe_launch(PushRosNamespace(ros_harness.namespace), *no_bonds, clock, *actions)


@launch_pytest.fixture
def nav2(ros_harness, model, arguments):
    return describe_simulation(
        ros_harness, include_launch_file("nav2.launch.py", model=model, **arguments)
    )


@pytest.fixture
def robot(ros_harness):
    robot = SimulatedRobot(ros_harness, FIRST_SEED)
    yield robot
    robot.scene.close()


def drive_to_goals(robot, capsys):
    """Return the number of goals by outcome, with a new scene for each goal."""
    robot.wait_for_startup()
    robot.frame_rate, outcomes = 5, Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + GOAL_COUNT):
        robot.enter_scene(seed)
        robot.run_for(2)
        result = robot.wait_for_goal(robot.send_navigation_goal())
        outcomes[result.outcome] += 1
        with capsys.disabled():
            print(
                f"\nscene {seed}: {result.outcome} after {result.seconds:.0f} s, clearance "
                f"{result.min_clearance_m:.2f} m, not_sure {result.not_sure_fraction:.0%}",
                end="",
            )
    return outcomes


@pytest.mark.launch(fixture=nav2)
def test_robot_reaches_goals_through_door_without_collision(robot, capsys):
    outcomes = drive_to_goals(robot, capsys)
    assert outcomes["reached"] >= 9 and not outcomes["collision"], outcomes


def read_installed_parameters(package, path):
    return read_parameter_file(get_package_share_path(package) / path)


def write_mean_depth_parameters():
    """Mark and clear with the mean depth's points, as a node without uncertainty would."""
    stock = read_installed_parameters("nav2_bringup", "params/nav2_params.yaml")
    camera_only = read_installed_parameters(
        "uncertainty_perception", "config/nav2_camera_only.yaml"
    )
    del stock["collision_monitor"]
    points = {"topic": "$(var ros_namespace)/uncertainty/points"}
    sources = {"obstacles": points | {"min_obstacle_height": 0.15}, "free_space": points}
    overrides = {
        name: {name: {PARAMETERS: {"camera_layer": sources}}}
        for name in ("local_costmap", "global_costmap")
    }
    overrides["collision_monitor"] = {PARAMETERS: {"camera": points | {"min_height": 0.15}}}
    return write_temporary_yaml(merge_parameters(merge_parameters(stock, camera_only), overrides))


class TestMeanDepth:
    @pytest.fixture
    def arguments(self):
        """Without a transform from `base_frame`, the depth is not anchored to the ground."""
        network_alone = {"/**": {PARAMETERS: {"base_frame": "none", "crawl": 100.0}}}
        return {
            "nav2_params_file": write_mean_depth_parameters(),
            "params_file": write_temporary_yaml(network_alone),
        }

    @pytest.mark.launch(fixture=nav2)
    def test_marks_from_mean_depth_miss_target(self, robot, capsys):
        outcomes = drive_to_goals(robot, capsys)
        assert outcomes["reached"] < 9 or outcomes["collision"], outcomes


@pytest.mark.launch(fixture=nav2)
@pytest.mark.parametrize(
    ("arguments", "max_speed"),
    [({}, CRAWL_SPEED), pytest.param({"twist_mux": True}, 0, marks=require_package("twist_mux"))],
    ids=["default", "twist_mux"],
)
def test_covered_lens_slows_robot_which_then_finishes(robot, capsys, arguments, max_speed):
    robot.wait_for_startup()
    goal = robot.send_navigation_goal()
    for covered_seconds in (0.1, 2.5, 12):  # one frame, and longer than the progress checker waits
        robot.run_until(lambda: robot.velocity[0] > CRUISE_SPEED)
        initial_speed, start_time = robot.velocity[0], robot.seconds
        robot.camera_fault = CAMERA_FAULTS["covered"]
        if covered_seconds > MAX_REACTION_SECONDS:
            robot.run_until(lambda speed=initial_speed: robot.velocity[0] < 0.8 * speed)
            reaction_seconds = robot.seconds - start_time
            robot.run_until(lambda: robot.velocity[0] <= max_speed)
            with capsys.disabled():
                print(
                    f"\nfrom {initial_speed:.2f} m/s: slower after {reaction_seconds:.2f} s, at "
                    f"{max_speed} m/s after {robot.seconds - start_time:.2f} s",
                    end="",
                )
            assert reaction_seconds <= MAX_REACTION_SECONDS
            assert robot.measure_max_speeds(covered_seconds)[0] <= max_speed
        else:
            robot.run_for(covered_seconds)
        robot.camera_fault = None
        robot.run_for(0.5)
    assert robot.wait_for_goal(goal).outcome == "reached"


@pytest.mark.launch(fixture=nav2)
def test_stopped_camera_stops_robot_which_then_finishes(robot):
    robot.wait_for_startup()
    goal = robot.send_navigation_goal()
    robot.run_until(lambda: robot.velocity[0] > CRUISE_SPEED)
    robot.camera_fault = lambda _: None
    robot.run_for(1.5)
    assert not robot.measure_max_speeds(3).any()
    robot.camera_fault = None
    assert robot.wait_for_goal(goal).outcome == "reached"


@pytest.mark.launch(fixture=nav2)
@require_package("twist_mux")
@pytest.mark.parametrize("launch_file", ["navigation_launch.py", "bringup_launch.py"])
class TestLock:
    @pytest.fixture
    def arguments(self, launch_file):
        """bringup_launch.py loads Nav2 into one process."""
        path = get_package_share_path("nav2_bringup") / "launch" / launch_file
        return {"twist_mux": True, "nav2_launch_file": path, "use_localization": False}

    def test_lock_governs_behaviors_and_docking(self, robot, ros_harness):
        robot.wait_for_startup()
        dock_pose = PoseStamped(header=Header(frame_id="base_link"))
        dock_pose.pose.position.x = 0.7
        detector = ros_harness.node.create_publisher(PoseStamped, "detected_dock_pose", 1)

        def detect_dock():
            dock_pose.header.stamp = robot.stamp
            detector.publish(dock_pose)

        ros_harness.node.create_timer(0.2, detect_dock)
        docking_options = {"use_dock_id": False, "navigate_to_staging_pose": False}
        allowance = {"time_allowance": Duration(sec=30)}
        for action_type, name, goal in (
            (BackUp, "backup", BackUp.Goal(target=Point(x=0.15), speed=0.1, **allowance)),
            (Spin, "spin", Spin.Goal(target_yaw=0.8, **allowance)),
            (DockRobot, "dock_robot", DockRobot.Goal(dock_pose=dock_pose, **docking_options)),
        ):
            robot.camera_fault = CAMERA_FAULTS["covered"]
            robot.run_for(1)
            handle, result = robot.send_goal(action_type, name, goal)
            assert not robot.measure_max_speeds(1.5).any(), name
            robot.camera_fault = None
            robot.run_until(robot.velocity.any, 5)
            handle.cancel_goal_async()
            robot.run_until(result.done)
        for topic, expected in (("cmd_vel", "twist_mux"), ("speed_limit", "navigation_node")):
            publishers = ros_harness.node.get_publishers_info_by_topic(
                f"{ros_harness.namespace}/{topic}"
            )
            assert {publisher.node_name for publisher in publishers} == {expected}


@pytest.mark.launch(fixture=nav2)
@require_package("semantic_segmentation_layer")
@pytest.mark.parametrize("arguments", [{"semantic_layer": True}], ids=["semantic_layer"])
def test_semantic_layer_keeps_no_cost_after_fault(robot, ros_harness, arguments):
    logs = ros_harness.collect_messages("/rosout", Log, 1000)
    costmaps = ros_harness.collect_messages("local_costmap/costmap", OccupancyGrid, 1)

    def count_uncertain_cells():
        robot.run_for(3)
        return np.count_nonzero(np.asarray(costmaps[-1].data) == UNCERTAIN_PERCENT)

    robot.wait_for_startup()
    assert ros_harness.node.count_subscribers("uncertainty/navigation/points")
    initial_count = count_uncertain_cells()
    robot.camera_fault = CAMERA_FAULTS["dark"]
    robot.run_for(2.5)
    robot.camera_fault = None
    assert count_uncertain_cells() <= 1.2 * initial_count + 10  # sensor noise changes a few labels
    assert robot.wait_for_goal(robot.send_navigation_goal()).outcome == "reached"
    assert logs and not [log.msg for log in logs if "CRITICAL" in log.msg]


@launch_pytest.fixture
def hand_merged_nav2(ros_harness, model):
    namespace = ros_harness.namespace
    parameters = merge_parameters(
        read_installed_parameters("nav2_bringup", "params/nav2_params.yaml"),
        read_installed_parameters("uncertainty_perception", "config/nav2.yaml"),
    )
    parameters["bt_navigator"][PARAMETERS]["default_server_timeout"] = 500
    path = Path(write_temporary_yaml(parameters))
    path.write_text(path.read_text().replace(" /uncertainty/", f" {namespace}/uncertainty/"))
    return describe_simulation(
        ros_harness,
        include_launch_file("perception.launch.py", model=model, navigation=True, tf="tf"),
        include_launch_file(
            "navigation_launch.py", "nav2_bringup", params_file=path, namespace=namespace
        ),
    )


@pytest.mark.launch(fixture=hand_merged_nav2)
def test_template_merged_into_stock_parameters_moves_robot(robot, ros_harness):
    """Stock Nav2 needs a map, here an empty one, and drives with MPPI."""
    empty_map = OccupancyGrid(header=Header(frame_id="map"), data=[0] * 200**2)
    info = empty_map.info
    info.resolution, info.width, info.height = 0.05, 200, 200
    info.origin.position.x = info.origin.position.y = -5.0
    localization = TransformStamped(header=empty_map.header, child_frame_id="odom")
    for topic, message in (("map", empty_map), ("tf_static", TFMessage(transforms=[localization]))):
        ros_harness.node.create_publisher(type(message), topic, LATCHED_QOS).publish(message)
    robot.wait_for_startup()
    robot.send_navigation_goal()
    robot.run_until(lambda: math.dist(robot.pose[:2], robot.scene.start[:2]) > 1, 15)
    assert robot.scene.compute_clearance(robot.pose) > 0
