"""The TF messages of a base with one camera."""

import math

from geometry_msgs.msg import Quaternion, Transform, TransformStamped, Vector3
from scipy.spatial.transform import Rotation
from std_msgs.msg import Header

CAMERA_FRAME = "camera_optical_frame"


def build_odometry_transform(pose, stamp):
    rotation = Quaternion(z=math.sin(pose.yaw / 2), w=math.cos(pose.yaw / 2))
    return TransformStamped(
        header=Header(stamp=stamp, frame_id="odom"),
        child_frame_id="base_link",
        transform=Transform(translation=Vector3(x=pose.x, y=pose.y), rotation=rotation),
    )


def build_camera_transform(extrinsics):
    quaternion = Rotation.from_matrix(extrinsics.matrix[:3, :3]).as_quat()
    return TransformStamped(
        header=Header(frame_id="base_link"),
        child_frame_id=CAMERA_FRAME,
        transform=Transform(
            translation=Vector3(x=extrinsics.x, z=extrinsics.height),
            rotation=Quaternion(**dict(zip("xyzw", quaternion, strict=True))),
        ),
    )
