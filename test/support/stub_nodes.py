"""Stand-ins for third-party nodes, for tests that need them in a separate process.

Usage: stub_nodes.py NAMESPACE subscriber, or stub_nodes.py NAMESPACE camera WIDTH HEIGHT.
"""

import sys

import cv2
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from skimage.data import stereo_motorcycle
from std_msgs.msg import Header

from uncertainty_perception.ros.common.conversions import build_image_message
from uncertainty_perception.ros.common.runtime import run_node


def create_stub_node():
    namespace, role, *size = sys.argv[1:]
    node = Node(role, namespace=namespace)
    if role == "subscriber":
        node.create_subscription(Image, "view/dashboard", lambda message: None, 1)
    else:
        image = cv2.resize(stereo_motorcycle()[0], tuple(map(int, size)))
        message = build_image_message(image, Header())
        publisher = node.create_publisher(Image, "image", qos_profile_sensor_data)
        node.create_timer(0.2, lambda: publisher.publish(message))
    return node


run_node(create_stub_node)
