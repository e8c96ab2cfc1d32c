"""Starts the nodes for one or more cameras."""

from pathlib import Path

import yaml
from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, GroupAction, OpaqueFunction
from launch.conditions import evaluate_condition_expression
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node

from uncertainty_perception.ros.bringup.arguments import PERCEPTION_ARGUMENTS, find_file
from uncertainty_perception.ros.bringup.cameras import (
    get_robot_namespace,
    parse_cameras,
    resolve_name,
)
from uncertainty_perception.ros.bringup.parameter_files import PARAMETERS, write_temporary_yaml

CONFIG_DIRECTORY = Path(__file__).parent.parent / "config"
SENSOR_TOPICS = {"depth": "aligned_depth", "scan": "range_scan", "points": "range_points"}
NODE_OPTIONS = {
    "package": "uncertainty_perception",
    "output": "screen",
    "respawn": True,
    "respawn_delay": 2.0,
}
# rcl groups the parameters of all files by node pattern, and the pattern that appears last for
# the first time wins. This one matches every node, and is in no other file.
OVERRIDING_PATTERN = "/**/**"


def write_rviz_layout(namespace: str) -> str:
    """Set the fixed frame in a copy of the layout, since the Map display ignores RViz's -f."""
    layout = yaml.safe_load((CONFIG_DIRECTORY / "perception.rviz").read_bytes())
    layout["Visualization Manager"]["Global Options"]["Fixed Frame"] = f"{namespace}/view".lstrip(
        "/"
    )
    return write_temporary_yaml(layout, ".rviz")


def create_nodes(context: LaunchContext) -> list[Node]:
    arguments = context.launch_configurations
    flags = {
        name: evaluate_condition_expression(context, [LaunchConfiguration(name)])
        for name in ("navigation", "rviz", "use_sim_time")
        if arguments[name]
    }
    params_file = find_file("params_file", arguments)
    cameras, robot_namespace = parse_cameras(arguments), get_robot_namespace(arguments)
    clock_parameters = {name: flags[name] for name in flags.keys() & {"use_sim_time"}}
    tf_remappings = [
        (f"/tf{suffix}", f"{resolve_name(arguments['tf'], arguments)}{suffix}")
        for suffix in ("", "_static")
    ]

    def create_node(name: str, camera: dict[str, str], parameters: dict, topics: dict) -> Node:
        files = [params_file] if params_file else []
        if overrides := clock_parameters | parameters:
            files.append(write_temporary_yaml({OVERRIDING_PATTERN: {PARAMETERS: overrides}}))
        return Node(
            executable=name,
            namespace=camera["namespace"],
            parameters=files,
            remappings=[
                *tf_remappings,
                *((topic, str(target)) for topic, target in topics.items()),
            ],
            **NODE_OPTIONS,
        )

    nodes = []
    for camera in cameras:
        parameters: dict = {"model": camera["model"]} if camera["model"] else {}
        if directory := arguments["record_directory"]:
            subdirectory = camera["namespace"].strip("/").replace("/", "_") * (len(cameras) > 1)
            parameters["record_directory"] = str(
                Path(directory, subdirectory).expanduser().absolute()
            )
        if camera["image"].endswith("/compressed"):
            parameters["image_transport"] = "compressed"
        sensors = {topic: camera[name] for name, topic in SENSOR_TOPICS.items() if camera[name]}
        topics = sensors | {name: camera[name] for name in ("image", "camera_info")}
        nodes += [
            create_node("perception_node", camera, parameters, topics),
            create_node("monitor_node", camera, {}, {}),
        ]
        if flags.get("navigation"):
            topics = {name: robot_namespace / name for name in ("speed_limit", "speed_limit_in")}
            topics |= {name: sensors[name] for name in sensors.keys() & {"aligned_depth"}}
            parameters = {"cameras": len(cameras)} if len(cameras) > 1 else {}
            nodes.append(create_node("navigation_node", camera, parameters, topics))
    if flags.get("rviz"):
        namespace = cameras[0]["namespace"]  # the layout's topics are relative
        nodes.append(
            Node(
                package="rviz2",
                executable="rviz2",
                namespace=namespace,
                arguments=["-d", write_rviz_layout(namespace)],
                parameters=[clock_parameters] if clock_parameters else [],
                remappings=tf_remappings,
            )
        )
    return nodes


def generate_launch_description() -> LaunchDescription:
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in PERCEPTION_ARGUMENTS.items()
    ]
    # The group keeps defaults such as `namespace` from reaching the parent's next include.
    return LaunchDescription([GroupAction([*declarations, OpaqueFunction(function=create_nodes)])])
