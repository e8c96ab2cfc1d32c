"""What differs between the ROS 2 distributions."""

import os


def get_distribution() -> str:
    """Return `ROS_DISTRO`. The rclpy wheels, which are Jazzy's, do not set it."""
    return os.environ.get("ROS_DISTRO") or "jazzy"


def is_kilted_or_later() -> bool:
    """Kilted introduced Fast DDS 3, and made TwistStamped the default of Nav2."""
    return get_distribution() >= "kilted"  # the names are in alphabetical order, rolling too
