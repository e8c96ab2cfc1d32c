"""Starts perception.launch.py, and Nav2 with the cameras added to its parameters."""

from pathlib import Path

from ament_index_python.packages import get_package_share_path
from launch import Action, LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    GroupAction,
    IncludeLaunchDescription,
    OpaqueFunction,
)
from launch.conditions import evaluate_condition_expression
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node, PushRosNamespace, SetRemap

from uncertainty_perception.ros.bringup.arguments import PERCEPTION_ARGUMENTS, find_file
from uncertainty_perception.ros.bringup.cameras import get_robot_namespace, parse_cameras
from uncertainty_perception.ros.bringup.nav2 import Nav2Configuration, TwistMuxWiring
from uncertainty_perception.ros.bringup.parameter_files import (
    iterate_sections,
    read_parameter_file,
    write_temporary_yaml,
)

CONFIG_DIRECTORY = Path(__file__).parent.parent / "config"
ARGUMENTS = {
    **{name: it for name, it in PERCEPTION_ARGUMENTS.items() if name not in ("navigation", "tf")},
    "nav2_params_file": ("", "The robot's Nav2 parameters. Defaults to a robot without a map."),
    "nav2_launch_file": ("", "Starts Nav2. Defaults to nav2_bringup's navigation_launch.py."),
    "semantic_layer": ("false", "Add the semantic segmentation layer to the local costmap."),
    "twist_mux": ("false", "Stop the robot through twist_mux while not_sure is true."),
}


def include_launch_file(path: Path, **arguments: str) -> IncludeLaunchDescription:
    source = PythonLaunchDescriptionSource(str(path))
    return IncludeLaunchDescription(source, launch_arguments=arguments.items())


def list_models(cameras: list[dict[str, str]], arguments: dict[str, str]) -> list[str]:
    """Return the models that the arguments or else `params_file` name."""
    models = [camera["model"] for camera in cameras]
    if not all(models) and (path := find_file("params_file", arguments)):
        models += [it.get("model") for it in iterate_sections(read_parameter_file(path))]
    return [str(model) for model in models if model]


def create_twist_mux_nodes(wiring: TwistMuxWiring, use_sim_time: bool) -> list[Node]:
    options = {"output": "screen", "respawn": True, "respawn_delay": 2.0}
    clock_parameters = {"use_sim_time": use_sim_time}
    brake_parameters = {
        "lock_topics": [lock["topic"] for lock in wiring.parameters["locks"].values()],
        "use_stamped": wiring.parameters["use_stamped"],
    }
    return [
        Node(
            package="twist_mux",
            executable="twist_mux",
            parameters=[wiring.parameters, clock_parameters],
            remappings=[("cmd_vel_out", wiring.output_topic)],
            **options,
        ),
        Node(
            package="uncertainty_perception",
            executable="brake_node",
            parameters=[brake_parameters, clock_parameters],
            **options,
        ),
    ]


def create_actions(context: LaunchContext) -> list[Action]:
    arguments = context.launch_configurations
    has_semantic_layer, has_twist_mux, use_sim_time = (
        bool(arguments[name])
        and evaluate_condition_expression(context, [LaunchConfiguration(name)])
        for name in ("semantic_layer", "twist_mux", "use_sim_time")
    )
    cameras, robot_namespace = parse_cameras(arguments), get_robot_namespace(arguments)
    bringup_directory = get_package_share_path("nav2_bringup")
    params_file = find_file("nav2_params_file", arguments)
    configuration = Nav2Configuration(
        read_parameter_file(params_file or bringup_directory / "params" / "nav2_params.yaml"),
        CONFIG_DIRECTORY,
        [camera["namespace"] for camera in cameras],
        robot_namespace,
    )
    if not params_file:
        configuration.use_camera_only_defaults()
    configuration.add_cameras()
    if has_semantic_layer:
        get_package_share_path("semantic_segmentation_layer")  # raises if it is not installed
        configuration.add_semantic_layer(list_models(cameras, arguments))
    nav2_actions: list[Action] = [PushRosNamespace(str(robot_namespace))]
    if has_twist_mux:
        wiring = configuration.add_twist_mux()
        nav2_actions += create_twist_mux_nodes(wiring, use_sim_time)
        nav2_actions += [SetRemap(*rule) for rule in wiring.remappings.items()]
    nav2 = include_launch_file(
        find_file("nav2_launch_file", arguments)
        or bringup_directory / "launch" / "navigation_launch.py",
        params_file=write_temporary_yaml(configuration.export_parameters()),
        namespace=str(robot_namespace).rstrip("/"),
        use_sim_time=str(use_sim_time),
    )
    perception = include_launch_file(
        Path(__file__).with_name("perception.launch.py"),
        navigation="true",
        tf=str(robot_namespace / "tf"),  # as nav2_bringup remaps it
    )
    return [perception, GroupAction([*nav2_actions, nav2])]


def generate_launch_description() -> LaunchDescription:
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in ARGUMENTS.items()
    ]
    return LaunchDescription(
        [GroupAction([*declarations, OpaqueFunction(function=create_actions)])]
    )
