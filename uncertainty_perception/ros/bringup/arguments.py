"""The arguments of perception.launch.py, which nav2.launch.py shares."""

from collections.abc import Mapping
from pathlib import Path

# The default and the description of each argument.
PERCEPTION_ARGUMENTS = {
    "image": ("camera/image_raw", "Image topic, or a comma-separated list, one per camera."),
    "camera_info": ("", "CameraInfo topic. Defaults to the image topic's sibling."),
    "depth": ("", "A depth image topic that is aligned with the image, to fuse."),
    "scan": ("", "A LaserScan topic to fuse."),
    "points": ("", "A PointCloud2 topic to fuse."),
    "model": ("", "Bundled model name or model directory. Defaults to that of params_file."),
    "namespace": ("uncertainty", "The namespace of the nodes and their topics."),
    "params_file": ("", "YAML file with the nodes' parameters, such as a copy of params.yaml."),
    "record_directory": ("", "Where to save the frames around alerts, as a dataset."),
    "navigation": ("false", "Also start navigation_node."),
    "robot_namespace": ("", "Namespace of speed_limit. Defaults to the parent of namespace."),
    "tf": ("/tf", "The robot's TF topic. The static topic is this name plus _static."),
    "rviz": ("false", "Open RViz with the bundled layout, for the first camera."),
    "use_sim_time": ("", "Use simulated time from /clock. Defaults to the parameter files."),
}


def find_file(name: str, arguments: Mapping[str, str]) -> Path | None:
    """Return the file that the argument `name` gives, or None if the argument is empty."""
    if not arguments[name]:
        return None
    path = Path(arguments[name]).expanduser()
    if not path.is_file():  # launch_ros would only warn, and run on the defaults
        raise FileNotFoundError(f"{name} {path} does not exist")
    return path
