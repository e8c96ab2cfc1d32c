"""What nav2.launch.py computes for each distribution. These tests need neither Nav2 nor launch."""

import os
from pathlib import Path, PurePosixPath

import pytest
import yaml

from uncertainty_perception.model_format.directory import (
    BUNDLED_MODELS_DIRECTORY,
    read_manifest,
    write_manifest,
)
from uncertainty_perception.ros.bringup.arguments import PERCEPTION_ARGUMENTS
from uncertainty_perception.ros.bringup.cameras import get_robot_namespace, parse_cameras
from uncertainty_perception.ros.bringup.nav2 import Nav2Configuration
from uncertainty_perception.ros.bringup.parameter_files import (
    PARAMETERS,
    read_parameter_file,
    write_temporary_yaml,
)
from uncertainty_perception.ros.common.dds import (
    configure_publisher_memory,
    configure_shared_memory,
)

CONFIG_DIRECTORY = Path(__file__).parents[2] / "config"
ROBOT_PARAMETERS = """
controller_server:
  ros__parameters:
    progress_checker: {plugin: "nav2_controller::PoseProgressChecker"}
local_costmap:
  local_costmap:
    ros__parameters:
      plugins: [lidar, margin]
      lidar: {plugin: "nav2_costmap_2d::VoxelLayer"}
      margin: {plugin: "nav2_costmap_2d::InflationLayer"}
      camera_layer.obstacles.max_obstacle_height: 0.7
/global_costmap/global_costmap:
  ros__parameters:
    plugins: [static_layer]
    zones: {plugin: "nav2_costmap_2d::SpeedFilter", speed_limit_topic: /speed_limit}
route_server:
  ros__parameters:
    slow_edges: {plugin: "nav2_route::AdjustSpeedLimit"}
collision_monitor:
  ros__parameters:
    base_frame_id: chassis
    cmd_vel_out_topic: base/cmd_vel
    observation_sources: [scan]
    polygons: [stop]
"""


@pytest.fixture
def configure(tmp_path):
    def configure(text=ROBOT_PARAMETERS, cameras=("/robot/uncertainty",), encoding="utf-8"):
        path = tmp_path / "nav2.yaml"
        path.write_text(text, encoding=encoding)
        configuration = Nav2Configuration(
            read_parameter_file(path), CONFIG_DIRECTORY, cameras, PurePosixPath("/robot")
        )
        configuration.add_cameras()
        return configuration

    return configure


def get_node(configuration, name):
    section = configuration.export_parameters()[name]
    return section.get(name, section)[PARAMETERS]


def test_default_template_needs_only_stock_nav2_and_commands_base():
    template = read_parameter_file(CONFIG_DIRECTORY / "nav2.yaml")
    assert template["collision_monitor"][PARAMETERS]["cmd_vel_out_topic"] == "cmd_vel"
    for name in ("local_costmap", "global_costmap"):
        costmap = template[name][name][PARAMETERS]
        layers = [costmap[it] for it in costmap["plugins"] if it != "static_layer"]
        assert all(layer["plugin"].startswith("nav2_costmap_2d::") for layer in layers)
        camera = costmap["camera_layer"]
        assert camera["combination_method"] == 1  # cannot clear another sensor's marks
        sources = [camera[it] for it in camera["observation_sources"].split()]
        assert [(it["marking"], it["clearing"]) for it in sources] == [(1, 0), (0, 1)]


def test_cameras_are_added_to_sensors_of_robot(configure):
    configuration = configure(cameras=("/front", "/rear"))
    local, monitor = (get_node(configuration, it) for it in ("local_costmap", "collision_monitor"))
    assert local["plugins"] == ["lidar", "camera_layer", "camera_layer_2", "margin"]
    assert local["camera_layer"]["obstacles"]["max_obstacle_height"] == 0.7
    assert local["camera_layer_2"]["free_space"]["topic"] == "/rear/free_space"
    assert get_node(configuration, "global_costmap")["plugins"][1:] == local["plugins"][1:3]
    assert monitor["observation_sources"] == ["scan", "camera", "camera_2"]
    assert (monitor["base_frame_id"], monitor["polygons"]) == ("chassis", ["stop"])
    locks = configuration.add_twist_mux().parameters["locks"]
    assert [lock["topic"] for lock in locks.values()] == ["/front/not_sure", "/rear/not_sure"]


def test_other_speed_limits_are_routed_through_navigation_node(configure):
    configuration = configure()
    for node, plugin in (("global_costmap", "zones"), ("route_server", "slow_edges")):
        topic = get_node(configuration, node)[plugin]["speed_limit_topic"]
        assert topic == "/robot/speed_limit_in"


def test_crawl_passes_progress_checker(configure):
    checker = get_node(configure(), "controller_server")["progress_checker"]
    assert checker["required_movement_radius"] < 0.026 * 10  # Humble's crawl, for the allowance


@pytest.mark.parametrize(
    ("encoding", "root_key"), [("utf-8", "robot"), ("utf-8-sig", "/robot"), ("utf-16", "/**")]
)
def test_merging_again_changes_nothing(configure, encoding, root_key):
    expected = configure().export_parameters()
    text = Path(write_temporary_yaml({root_key: expected})).read_text()
    assert not any(isinstance(token, yaml.AnchorToken) for token in yaml.scan(text))
    assert configure(text, encoding=encoding).export_parameters() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a mapping"),
        ("a: [", "not valid YAML"),
        ("amcl: {}", "no section for controller_server"),
        (ROBOT_PARAMETERS.replace("plugins: [static_layer]", ""), "no plugins for global_costmap"),
    ],
)
def test_invalid_parameter_file_is_rejected(configure, text, message):
    with pytest.raises(ValueError, match=message):
        configure(text)


@pytest.mark.parametrize(
    ("distribution", "is_stamped", "remapped_output", "output_topic"),
    [
        ("humble", False, "velocity_smoother:cmd_vel_smoothed", "cmd_vel"),
        ("humble", False, "behavior_server:cmd_vel", "cmd_vel"),
        ("jazzy", False, "docking_server:cmd_vel", "base/cmd_vel"),
        ("kilted", True, "docking_server:cmd_vel", "base/cmd_vel"),
        ("rolling", True, "following_server:cmd_vel", "base/cmd_vel"),
    ],
)
def test_twist_mux_wiring_follows_distribution(
    configure, monkeypatch, distribution, is_stamped, remapped_output, output_topic
):
    monkeypatch.setenv("ROS_DISTRO", distribution)
    wiring = configure().add_twist_mux()
    inputs, (lock,) = wiring.parameters["topics"], wiring.parameters["locks"].values()
    assert (wiring.parameters["use_stamped"], wiring.output_topic) == (is_stamped, output_topic)
    assert wiring.remappings[remapped_output] == inputs["navigation"]["topic"]
    priorities = [inputs[name]["priority"] for name in ("navigation", "brake", "keyboard")]
    assert priorities[0] < lock["priority"] < priorities[1] < priorities[2]


@pytest.mark.parametrize(("distribution", "timeout"), [("humble", 1.0), ("jazzy", None)])
def test_costmap_stops_for_dead_camera_only_without_collision_monitor(
    configure, monkeypatch, distribution, timeout
):
    monkeypatch.setenv("ROS_DISTRO", distribution)
    source = get_node(configure(), "local_costmap")["camera_layer"]["obstacles"]
    assert source.get("expected_update_rate") == timeout


def test_twist_mux_follows_stamped_commands_of_robot(configure, monkeypatch):
    monkeypatch.setenv("ROS_DISTRO", "jazzy")
    configuration = configure(
        ROBOT_PARAMETERS + "/**: {ros__parameters: {enable_stamped_cmd_vel: true}}"
    )
    assert configuration.add_twist_mux().parameters["use_stamped"]
    assert "/**" in configuration.export_parameters()


def test_semantic_layer_names_every_class(configure, tmp_path):
    def list_named_classes(*models):
        configuration = configure()
        configuration.add_semantic_layer(models)
        source = get_node(configuration, "local_costmap")["semantic_layer"]["camera"]
        return {name for group in source["class_types"] for name in source[group]["classes"]}

    manifests = [read_manifest(it.parent) for it in BUNDLED_MODELS_DIRECTORY.glob("*/*.json")]
    assert list_named_classes() == {"uncertain"}.union(*(it.spec.classes for it in manifests))
    spec = manifests[0].spec.replace(classes=["pallet", *manifests[0].spec.classes[1:]])
    write_manifest(tmp_path, manifests[0].replace(spec=spec))
    assert "pallet" in list_named_classes(str(tmp_path))


@pytest.mark.parametrize(
    ("overrides", "namespace", "image", "robot_namespace"),
    [
        ({}, "/uncertainty", "/camera/image_raw", "/"),
        ({"ros_namespace": "/r1"}, "/r1/uncertainty", "/r1/camera/image_raw", "/r1"),
        ({"ros_namespace": "/r1", "namespace": ""}, "/r1", "/r1/camera/image_raw", "/r1"),
        ({"ros_namespace": "/r1", "namespace": "/a/b", "image": "/rgb"}, "/a/b", "/rgb", "/a"),
        ({"ros_namespace": "/r1", "image": "a/i,b/i"}, "/r1/uncertainty/a", "/r1/a/i", "/r1"),
    ],
)
def test_relative_names_resolve_in_pushed_namespace(overrides, namespace, image, robot_namespace):
    arguments = {name: default for name, (default, _) in PERCEPTION_ARGUMENTS.items()} | overrides
    camera = parse_cameras(arguments)[0]
    assert (camera["namespace"], camera["image"]) == (namespace, image)
    assert str(get_robot_namespace(arguments)) == robot_namespace


@pytest.mark.parametrize(
    ("distribution", "prefix"),
    [("humble", "FASTRTPS"), ("jazzy", "FASTRTPS"), ("kilted", "FASTDDS"), ("rolling", "FASTDDS")],
)
def test_dds_profile_is_set_in_variable_of_distribution(monkeypatch, distribution, prefix):
    monkeypatch.setattr(os, "environ", {"ROS_DISTRO": distribution})
    configure_shared_memory()
    assert set(os.environ) == {"ROS_DISTRO", f"{prefix}_DEFAULT_PROFILES_FILE"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "1"),
        ({"RMW_FASTRTPS_USE_QOS_FROM_XML": "0"}, "0"),
        ({"FASTRTPS_DEFAULT_PROFILES_FILE": "robot.xml"}, None),
        ({"RMW_FASTRTPS_PUBLICATION_MODE": "ASYNCHRONOUS"}, None),
    ],
)
def test_qos_comes_from_profile_unless_user_configured_dds(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", {"ROS_DISTRO": "jazzy", **environment})
    configure_shared_memory()
    configure_publisher_memory()
    assert os.environ.get("RMW_FASTRTPS_USE_QOS_FROM_XML") == expected


@pytest.mark.parametrize("type_name", ["Twist", "TwistStamped"])
def test_brake_node_commands_zero_unless_camera_is_sure(ros_harness, type_name):
    from geometry_msgs import msg
    from std_msgs.msg import Bool

    commands = ros_harness.collect_messages("cmd_vel_brake", getattr(msg, type_name))
    publisher, flag = ros_harness.node.create_publisher(Bool, "not_sure", 1), Bool(data=False)
    ros_harness.start_node("brake_node", lock_topics=["not_sure"], use_stamped=type_name != "Twist")
    ros_harness.wait_until(lambda: commands)  # without a message, as the lock's timeout
    assert getattr(commands[0], "twist", commands[0]) == msg.Twist()
    ros_harness.node.create_timer(0.05, lambda: publisher.publish(flag))

    def is_silent():
        commands.clear()
        ros_harness.spin_for(0.4)
        return not commands

    ros_harness.wait_until(is_silent)
    flag.data = True
    ros_harness.wait_until(lambda: commands)
