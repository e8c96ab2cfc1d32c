"""DDS configuration through environment variables, which rclpy reads at initialization."""

import os
from pathlib import Path

from uncertainty_perception.ros.common.distribution import get_distribution, is_kilted_or_later

SHARED_MEMORY_PROFILE_PATH = Path(__file__).parents[1] / "large_pictures.xml"
PRIVATE_DOMAIN_IDS = range(215, 233)  # valid, and above those in common use
_PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")
_DISCOVERY_VARIABLES = (
    *_PROFILE_VARIABLES,
    "CYCLONEDDS_URI",
    "FASTDDS_ENVIRONMENT_FILE",
    "ROS_DISCOVERY_SERVER",
    "ROS_LOCALHOST_ONLY",
    "ROS_STATIC_PEERS",
    "ROS_SUPER_CLIENT",
    "ROS2_EASY_MODE",
)


def get_profile_variable() -> str:
    """Return the name under which this distribution's Fast DDS reads a profile's path."""
    return _PROFILE_VARIABLES[is_kilted_or_later()]


def configure_shared_memory() -> None:
    """Enlarge Fast DDS's shared memory segment, unless the user has configured transports."""
    if not (
        any(map(os.environ.get, (*_PROFILE_VARIABLES, "FASTDDS_BUILTIN_TRANSPORTS")))
        or any(Path().glob("DEFAULT_FAST*_PROFILES.xml"))
    ):
        os.environ[get_profile_variable()] = str(SHARED_MEMORY_PROFILE_PATH)


def configure_publisher_memory() -> None:
    """Apply the profile's QoS, unless the user has another profile or a publication mode.

    Otherwise each topic keeps several buffers of its largest message for the process's lifetime.
    """
    is_own_profile = os.environ.get(get_profile_variable()) == str(SHARED_MEMORY_PROFILE_PATH)
    if is_own_profile and not os.environ.get("RMW_FASTRTPS_PUBLICATION_MODE"):
        os.environ.setdefault("RMW_FASTRTPS_USE_QOS_FROM_XML", "1")


def isolate_ros_domain() -> None:
    """Confine this process and its children to a private domain on this machine."""
    for name in _DISCOVERY_VARIABLES:
        os.environ.pop(name, None)
    if os.environ.get("RMW_IMPLEMENTATION") == "rmw_zenoh_cpp":  # its router may be remote
        del os.environ["RMW_IMPLEMENTATION"]
    os.environ["ROS_DOMAIN_ID"] = str(PRIVATE_DOMAIN_IDS[os.getpid() % len(PRIVATE_DOMAIN_IDS)])
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if get_distribution() == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
