"""Checks of each camera's images, intrinsics, stamps and TF."""

import math
from collections.abc import Iterator

import numpy as np

from uncertainty_perception.core.errors import ExtrinsicsError, PerceptionError
from uncertainty_perception.core.extrinsics import GroundConfig, get_overrides
from uncertainty_perception.core.robot_frames import RobotFrames
from uncertainty_perception.doctor.findings import ERROR, OK, WARNING, Finding
from uncertainty_perception.doctor.snapshot import (
    IMAGE_TYPES,
    CameraTopics,
    GraphSnapshot,
    Reception,
    get_sibling,
    select_endpoints,
)
from uncertainty_perception.io.color_messages import decode_color_message
from uncertainty_perception.io.config import convert_to_pose_config
from uncertainty_perception.io.frames import CameraImage
from uncertainty_perception.monitoring.config import MonitorConfig

CALIBRATION_HINT = (
    "calibrate the camera at this resolution (ros2 run camera_calibration cameracalibrator), and "
    "give the file to its driver, or pass the right topic as camera_info:="
)


def check_cameras(graph: GraphSnapshot, ground: GroundConfig) -> Iterator[Finding]:
    """`ground` names the robot's frames where no running node does."""
    if not graph.cameras:
        yield Finding(
            WARNING,
            f"no color image topic among {len(graph.nodes)} nodes",
            "start the camera's driver, and use its ROS_DOMAIN_ID and RMW_IMPLEMENTATION",
        )
    for camera in graph.cameras:
        if reception := graph.receptions.get(camera.image):
            parameters = graph.parameters.get(get_sibling(camera.node, "monitor_node"), {})
            monitor = MonitorConfig().replace(
                **{name: parameters.get(name, default) for name, default in MonitorConfig()}
            )
            yield from _check_image(graph, camera, reception)
            yield from _check_stamps(camera, reception, monitor, bool(graph.clock_times))
            yield from _check_transforms(graph, camera, reception, ground)
        else:
            yield _explain_silence(graph, camera)


def _explain_silence(graph: GraphSnapshot, camera: CameraTopics) -> Finding:
    if select_endpoints(graph.publishers, topic=camera.image, types=IMAGE_TYPES):
        return Finding(
            ERROR,
            f"{camera.image} is advertised, and no image arrives",
            "check that the camera streams. Fast DDS drops large best-effort images: make the "
            "driver reliable, or give it the profile in docs/nodes.md",
        )
    topics = {entry.topic for entry in graph.publishers if entry.type_name in IMAGE_TYPES}
    topics -= {entry.topic for entry in graph.publishers if entry.node == camera.node}
    hint = f"pass one of these as image:= {', '.join(sorted(topics))}"
    return Finding(
        ERROR, f"nothing publishes {camera.image}", hint if topics else "start the camera's driver"
    )


def _check_image(
    graph: GraphSnapshot, camera: CameraTopics, reception: Reception
) -> Iterator[Finding]:
    try:
        bit_depth = graph.parameters.get(camera.node, {}).get("bit_depth", 0)
        rgb = decode_color_message(reception.message, bit_depth)
    except PerceptionError as error:
        hint = "see the encodings and bit depths under Cameras in docs/nodes.md"
        yield Finding(ERROR, f"{camera.image}: {error}", hint)
        return
    yield Finding(OK, f"{camera.image}: {rgb.shape[1]}×{rgb.shape[0]}")
    if (info := graph.receptions.get(camera.info)) is None:
        topics = {entry.topic for entry in graph.publishers if entry.type_name == "CameraInfo"}
        topics -= {entry.topic for entry in graph.publishers if entry.node == camera.node}
        others = f". Other topics: {', '.join(sorted(topics))}" if topics - {camera.info} else ""
        yield Finding(ERROR, f"no CameraInfo arrives on {camera.info}", CALIBRATION_HINT + others)
        return
    _, model, reason = CameraImage.from_camera_info(rgb, info.message, camera.image)
    if model:
        degrees = math.degrees(model.width / model.fx)
        if not model.is_fisheye:
            degrees = math.degrees(2 * math.atan(model.width / 2 / model.fx))
        yield Finding(OK, f"{camera.info}: fx {model.fx:.1f}, a field of view of {degrees:.0f}°")
    else:
        yield Finding(ERROR, f"{camera.info}: {reason or 'K is 0'}", CALIBRATION_HINT)


def _check_stamps(
    camera: CameraTopics, reception: Reception, monitor: MonitorConfig, has_clock: bool
) -> Iterator[Finding]:
    _, stamps, ages = reception
    if not stamps[-1] or (len(stamps) > 1 and stamps[0] == stamps[-1]):
        message = f"every stamp of {camera.image} is {stamps[-1]:.3f}"
        yield Finding(ERROR, message, "make the driver stamp each image with its capture time")
        return
    age = min(ages, key=abs)
    message = f"{camera.image} is stamped {age:.3f} s before {'/clock' if has_clock else 'now'}"
    if monitor.max_age and abs(age) > monitor.max_age:
        hint = (
            "synchronize the camera's host with chrony or PTP. For a bag, play it with --clock and "
            "launch with use_sim_time:=true"
        )
        yield Finding(ERROR, f"{message}, expected within max_age {monitor.max_age} s", hint)
    else:
        yield Finding(OK, message)
    period = float(np.median(np.diff(stamps))) if len(stamps) > 1 else math.inf
    if period > monitor.timeout:
        message = (
            f"{camera.image} has under one image in monitor_node's timeout, {monitor.timeout} s"
        )
        yield Finding(WARNING, message, "raise the frame rate, or timeout")


def _check_transforms(
    graph: GraphSnapshot, camera: CameraTopics, reception: Reception, ground: GroundConfig
) -> Iterator[Finding]:
    for node in (get_sibling(camera.node, "navigation_node"), camera.node):
        ground = ground.replace(**get_overrides(graph.parameters.get(node, {})))
    frames = RobotFrames(graph.transforms, ground)
    camera_frame, timestamp = reception.message.header.frame_id, reception.stamps[-1]
    try:
        pose = convert_to_pose_config(frames.lookup_extrinsics(camera_frame, timestamp))
        yield Finding(
            OK,
            f"{camera_frame!r} is {pose.camera_height:.2f} m above the floor, pitched "
            f"{math.degrees(pose.camera_pitch):.0f}° down and rolled "
            f"{math.degrees(pose.camera_roll):.0f}°",
        )
    except ExtrinsicsError as error:
        yield Finding(ERROR, str(error), "correct that transform or parameter")
    except PerceptionError as error:
        hint = (
            f"publish the camera's pose in {ground.base_frame!r} on TF (robot_state_publisher), "
            "correct base_frame and base_height, or set camera_height and camera_pitch"
        )
        yield Finding(ERROR, str(error), hint)
    try:
        frames.lookup_pose(timestamp)
        yield Finding(OK, f"TF has odometry from {ground.odom_frame!r} to {ground.base_frame!r}")
    except PerceptionError as error:
        hint = "publish odometry on TF with the camera's clock, or correct odom_frame"
        yield Finding(WARNING, f"no occupancy grid: {error}", hint)
