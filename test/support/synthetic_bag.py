"""ROS 2 messages and bags, written with rosbags."""

import math

import numpy as np
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer

from uncertainty_perception.io.bag import STANDARD_TYPES

# The robot of `write_robot_bag`. It drives along x, toward a wall at x = WALL_X in `odom`.
CAMERA_X, CAMERA_HEIGHT, LASER_HEIGHT = 0.25, 0.5, 0.2
SPEED, WALL_X = 0.5, 4.0
START_SECONDS, FRAME_PERIOD = 100.0, 0.2
OPTICAL_QUATERNION = (-0.5, 0.5, -0.5, 0.5)


def build_message(message_type, **fields):
    return STANDARD_TYPES.types[message_type.replace("/", "/msg/")](**fields)


def build_header(timestamp, frame):
    seconds, nanoseconds = divmod(round(timestamp * 1e9), 10**9)
    stamp = build_message("builtin_interfaces/Time", sec=seconds, nanosec=nanoseconds)
    return build_message("std_msgs/Header", stamp=stamp, frame_id=frame)


def build_sensor_message(name, timestamp, frame="camera", **fields):
    return build_message(f"sensor_msgs/{name}", header=build_header(timestamp, frame), **fields)


def build_image(timestamp, encoding, pixels, frame="camera"):
    return build_sensor_message(
        "Image",
        timestamp,
        frame,
        height=pixels.shape[0],
        width=pixels.shape[1],
        encoding=encoding,
        is_bigendian=pixels.dtype.byteorder == ">",
        step=pixels[0].nbytes,
        data=np.frombuffer(pixels.tobytes(), np.uint8),
    )


def build_camera_info(width, height, fx):
    roi = {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0, "do_rectify": False}
    return build_sensor_message(
        "CameraInfo",
        START_SECONDS,
        height=height,
        width=width,
        distortion_model="plumb_bob",
        d=np.zeros(5),
        k=np.array([fx, 0, width / 2, 0, fx, height / 2, 0, 0, 1]),
        r=np.eye(3).ravel(),
        p=np.zeros(12),
        binning_x=0,
        binning_y=0,
        roi=build_message("sensor_msgs/RegionOfInterest", **roi),
    )


def build_tf_message(timestamp, parent, child, translation, quaternion=(0, 0, 0, 1)):
    translation = dict(zip("xyz", map(float, translation), strict=True))
    rotation = dict(zip("xyzw", map(float, quaternion), strict=True))
    transform = build_message(
        "geometry_msgs/Transform",
        translation=build_message("geometry_msgs/Vector3", **translation),
        rotation=build_message("geometry_msgs/Quaternion", **rotation),
    )
    stamped = build_message(
        "geometry_msgs/TransformStamped",
        header=build_header(timestamp, parent),
        child_frame_id=child,
        transform=transform,
    )
    return build_message("tf2_msgs/TFMessage", transforms=[stamped])


def write_bag(path, records, storage="MCAP", compression_mode=None):
    """Write (seconds of recording, topic, message) tuples in the order of their times."""
    writer = Writer(path, version=9, storage_plugin=StoragePlugin[storage])
    if compression_mode:
        writer.set_compression(CompressionMode[compression_mode], CompressionFormat.ZSTD)
    with writer:
        connections = {}
        for record_time, topic, message in sorted(records, key=lambda record: record[0]):
            message_type = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(
                    topic, message_type, typestore=STANDARD_TYPES
                )
            data = STANDARD_TYPES.serialize_cdr(message, message_type)
            writer.write(connections[topic], round(record_time * 1e9), data)
    return path


def get_base_x(timestamp):
    return SPEED * (timestamp - START_SECONDS)


def get_wall_depth(timestamp):
    return WALL_X - CAMERA_X - get_base_x(timestamp)


def write_robot_bag(path, rgb, frame_count=3, keep=lambda timestamp, topic: True):
    """Write a robot's camera, range sensors and TF, except the messages that `keep` rejects.

    The depth image is recorded 0.5 s late, and the scan and cloud are stamped 0.06 s early.
    """
    height, width = rgb.shape[:2]
    camera = (CAMERA_X, 0, CAMERA_HEIGHT), OPTICAL_QUATERNION
    records = [
        (START_SECONDS, "/camera/camera_info", build_camera_info(width, height, 0.8 * width)),
        (
            START_SECONDS,
            "/tf_static",
            build_tf_message(0, "base_link", "laser", (0, 0, LASER_HEIGHT)),
        ),
        (START_SECONDS + 1, "/tf_static", build_tf_message(0, "base_link", "camera", *camera)),
    ]
    for timestamp in START_SECONDS - 0.13 + np.arange(4 * frame_count + 4) * FRAME_PERIOD / 4:
        pose = build_tf_message(timestamp, "odom", "base_link", (get_base_x(timestamp), 0, 0))
        records.append((timestamp + 0.1, "/tf", pose))
    for timestamp in START_SECONDS + np.arange(frame_count) * FRAME_PERIOD:
        depth = np.full((height, width), get_wall_depth(timestamp), np.float32)
        scan, cloud = _build_wall_messages(timestamp - 0.06)
        records += [
            (timestamp, "/camera/image", build_image(timestamp, "rgb8", rgb)),
            (timestamp + 0.5, "/camera/depth", build_image(timestamp, "32FC1", depth)),
            (timestamp, "/scan", scan),
            (timestamp, "/cloud", cloud),
        ]
    return write_bag(path, [record for record in records if keep(*record[:2])])


def _build_wall_messages(timestamp):
    """Return the wall's 41 points in the laser's frame, as a LaserScan and a PointCloud2."""
    angles = np.linspace(-0.4, 0.4, 41)
    ranges = ((WALL_X - get_base_x(timestamp)) / np.cos(angles)).astype(np.float32)
    scan = build_sensor_message(
        "LaserScan",
        timestamp,
        "laser",
        angle_min=-0.4,
        angle_max=0.4,
        angle_increment=0.02,
        time_increment=0.0,
        scan_time=FRAME_PERIOD,
        range_min=0.1,
        range_max=math.inf,
        ranges=ranges,
        intensities=np.zeros(0, np.float32),
    )
    points = np.column_stack([ranges * np.cos(angles), ranges * np.sin(angles), 0 * ranges])
    fields = [
        build_message("sensor_msgs/PointField", name=name, offset=4 * axis, datatype=7, count=1)
        for axis, name in enumerate("xyz")
    ]
    cloud = build_sensor_message(
        "PointCloud2",
        timestamp,
        "laser",
        height=1,
        width=len(points),
        fields=fields,
        is_bigendian=False,
        point_step=12,
        row_step=12 * len(points),
        data=np.frombuffer(points.astype("<f4").tobytes(), np.uint8),
        is_dense=True,
    )
    return scan, cloud
