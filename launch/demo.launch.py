"""perception.launch.py on a replayed source that degrades and recovers."""

from pathlib import Path

from launch import LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    GroupAction,
    IncludeLaunchDescription,
    OpaqueFunction,
    Shutdown,
)
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from uncertainty_perception.ros.bringup.cameras import resolve_name

# Each argument sets the replay_node parameter of its name, unless it is empty.
ARGUMENTS = {
    "source": (
        str,
        "An image, directory, dataset split, video, camera index or bag. Empty is a sample image.",
    ),
    "topic": (str, "The image topic of a bag that has several."),
    "bit_depth": (int, "Significant bits of 16-bit images. Empty is the node's default."),
    "degrade": (bool, "Cycle through the camera faults."),
    "depth_topic": (str, "A bag's aligned depth image topic to fuse."),
    "scan_topic": (str, "A bag's LaserScan topic to fuse."),
    "points_topic": (str, "A bag's PointCloud2 topic to fuse."),
    "measurements": (str, "Fuse a dataset split's ground truth: depth, grid, points or scan."),
    "camera_height": (float, "Camera height in meters. Empty is the source's."),
    "camera_pitch": (float, "Camera pitch in radians, down from level. Empty is the source's."),
    "camera_roll": (float, "Camera roll in radians. Empty is the source's."),
    "camera_x": (float, "Camera offset ahead of the base, in meters. Empty is the source's."),
}
DEFAULTS = {"degrade": "true"}
CAMERA_NAMESPACE = "uncertainty_demo/camera"


def create_actions(context: LaunchContext) -> list:
    values = {name: LaunchConfiguration(name).perform(context) for name in ARGUMENTS}
    topics = {"image": f"{CAMERA_NAMESPACE}/image"}
    if values["depth_topic"] or values["measurements"]:
        topics["depth"] = f"{CAMERA_NAMESPACE}/aligned_depth"
    if values["scan_topic"] or values["points_topic"]:
        topics["points"] = f"{CAMERA_NAMESPACE}/range_points"
    perception = IncludeLaunchDescription(
        PythonLaunchDescriptionSource(str(Path(__file__).with_name("perception.launch.py"))),
        launch_arguments=topics.items(),
    )
    arguments = context.launch_configurations
    tf_topic = str(resolve_name(arguments.get("tf", "/tf"), arguments))
    replay = Node(
        package="uncertainty_perception",
        executable="replay_node",
        namespace=CAMERA_NAMESPACE,
        output="screen",
        parameters=[
            {
                name: ParameterValue(LaunchConfiguration(name), value_type=value_type)
                for name, (value_type, _) in ARGUMENTS.items()
                if values[name]
            }
        ],
        remappings=[("/tf", tf_topic), ("/tf_static", f"{tf_topic}_static")],
        on_exit=Shutdown(),
    )
    return [perception, replay]


def generate_launch_description() -> LaunchDescription:
    declarations = [
        DeclareLaunchArgument(name, default_value=DEFAULTS.get(name, ""), description=description)
        for name, (_, description) in ARGUMENTS.items()
    ]
    return LaunchDescription(
        [GroupAction([*declarations, OpaqueFunction(function=create_actions)])]
    )
