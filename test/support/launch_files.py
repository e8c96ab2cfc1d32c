"""Launch descriptions around the installed launch files. Importing it skips without launch."""

import pytest

launch_pytest = pytest.importorskip(
    "launch_pytest", reason="launch_pytest comes with ROS 2; no package registry has it"
)

from ament_index_python.packages import get_package_share_path, get_packages_with_prefixes
from launch import LaunchDescription
from launch.actions import IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch_pytest.actions import ReadyToTest


def include_launch_file(name, package="uncertainty_perception", **arguments):
    path = get_package_share_path(package) / "launch" / name
    source = PythonLaunchDescriptionSource(str(path))
    arguments = [(argument, str(value)) for argument, value in arguments.items()]
    return IncludeLaunchDescription(source, launch_arguments=arguments)


def describe_launch(*actions):
    return LaunchDescription([*actions, ReadyToTest()])


def require_package(name):
    """Return a mark that skips a test unless the ROS package `name` is installed."""
    is_missing = name not in get_packages_with_prefixes()
    return pytest.mark.skipif(is_missing, reason=f"needs the ROS package {name}")
