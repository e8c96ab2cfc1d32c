"""Resolves the launch arguments to absolute names for each camera."""

from collections.abc import Mapping
from pathlib import PurePosixPath

SENSOR_ARGUMENTS = ("depth", "scan", "points")
PER_CAMERA_ARGUMENTS = ("image", "camera_info", *SENSOR_ARGUMENTS, "model", "namespace")
SHAREABLE_ARGUMENTS = ("scan", "points", "model", "namespace")


def resolve_name(name: str, arguments: Mapping[str, str]) -> PurePosixPath:
    """Resolve a relative `name` in the namespace that a parent launch file has pushed."""
    path = PurePosixPath(arguments.get("ros_namespace") or "/", name)
    return PurePosixPath("/", str(path).lstrip("/"))


def get_camera_namespace(image: str) -> PurePosixPath:
    return PurePosixPath(image.removesuffix("/compressed")).parent


def parse_cameras(arguments: Mapping[str, str]) -> list[dict[str, str]]:
    """Split the comma-separated launch arguments into one dictionary per camera.

    Its `namespace` and topics are absolute. The topic of an absent sensor is empty.
    """
    camera_count = arguments["image"].count(",") + 1
    cameras: list[dict[str, str]] = [{} for _ in range(camera_count)]
    for name in PER_CAMERA_ARGUMENTS:
        values = arguments[name].split(",") if camera_count > 1 else [arguments[name]]
        is_shareable = name in SHAREABLE_ARGUMENTS or not arguments[name]
        if len(values) != camera_count and not (is_shareable and len(values) == 1):
            raise ValueError(
                f"{name} has {len(values)} values, expected {camera_count} as in image"
            )
        for index, camera in enumerate(cameras):
            camera[name] = values[index % len(values)].strip()
    for camera in cameras:
        camera_namespace = get_camera_namespace(camera["image"])
        camera["camera_info"] = camera["camera_info"] or str(camera_namespace / "camera_info")
        if camera_count > 1 and "," not in arguments["namespace"]:
            camera["namespace"] = str(
                PurePosixPath(camera["namespace"], str(camera_namespace).lstrip("/"))
            )
        for name in ("namespace", "image", "camera_info", *filter(camera.get, SENSOR_ARGUMENTS)):
            camera[name] = str(resolve_name(camera[name], arguments))
    if len({camera["namespace"] for camera in cameras}) < camera_count:
        raise ValueError("two cameras would share a namespace: set one namespace per camera")
    return cameras


def get_robot_namespace(arguments: Mapping[str, str]) -> PurePosixPath:
    """Return `robot_namespace`, or else the parent of `uncertainty` or of the first namespace."""
    if arguments["robot_namespace"]:
        return resolve_name(arguments["robot_namespace"], arguments)
    name = arguments["namespace"].partition(",")[0].strip()
    namespace = resolve_name(name, arguments)
    if not name:
        return namespace
    paths = (namespace, *namespace.parents)
    return next((path for path in paths if path.name == "uncertainty"), namespace).parent
