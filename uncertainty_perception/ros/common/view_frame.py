"""The static `view` frame, which RViz uses as its fixed frame."""

from geometry_msgs.msg import Quaternion, Transform, TransformStamped
from rclpy.node import Node
from std_msgs.msg import Header

from uncertainty_perception.ros.common.optional_messages import TFMessage
from uncertainty_perception.ros.common.runtime import LATCHED_QOS

BODY_IN_OPTICAL = Quaternion(x=0.5, y=-0.5, z=0.5, w=0.5)


def get_view_frame_id(node: Node) -> str:
    return f"{node.get_namespace()}/view".lstrip("/")


class ViewFramePublisher:
    """An upright frame at the camera. As a leaf, it cannot disturb the robot's TF tree."""

    def __init__(self, node: Node) -> None:
        self._frame_id, self._camera_frame_id = get_view_frame_id(node), ""
        self._publisher = TFMessage and node.create_publisher(TFMessage, "/tf_static", LATCHED_QOS)

    def publish_if_changed(self, header: Header) -> None:
        if self._publisher and header.frame_id not in ("", self._camera_frame_id):
            self._camera_frame_id = header.frame_id
            transform = TransformStamped(
                header=header,
                child_frame_id=self._frame_id,
                transform=Transform(rotation=BODY_IN_OPTICAL),
            )
            self._publisher.publish(TFMessage(transforms=[transform]))
