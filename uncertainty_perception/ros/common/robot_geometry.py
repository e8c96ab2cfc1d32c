"""TF and the ground parameters, which perception_node and navigation_node share."""

import json
from functools import partial
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import String

from uncertainty_perception.core.extrinsics import GroundConfig, get_overrides
from uncertainty_perception.core.robot_frames import RobotFrames
from uncertainty_perception.core.transform_buffer import TransformBuffer
from uncertainty_perception.ros.common.adaptive_subscription import drain_subscription
from uncertainty_perception.ros.common.optional_messages import TFMessage
from uncertainty_perception.ros.common.runtime import LATCHED_QOS
from uncertainty_perception.ros.common.throttled_logger import ThrottledLogger

TF_QUEUE_DEPTH = 100
EVERY_LATCHED_QOS = QoSProfile(depth=TF_QUEUE_DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)
ROLES_BY_PRIORITY = ("navigation", "perception")  # the last one wins


def subscribe_to_transforms(
    node: Node, transforms: TransformBuffer, tf_topic: str = "/tf"
) -> list[Any]:
    """Return the subscriptions that fill `transforms`: none without tf2_msgs."""
    return [
        node.create_subscription(
            TFMessage, topic, partial(transforms.add_message, is_static=is_static), qos
        )
        for topic, is_static, qos in (
            (tf_topic, False, TF_QUEUE_DEPTH),
            (f"{tf_topic}_static", True, EVERY_LATCHED_QOS),
        )
        if TFMessage
    ]


class RobotGeometry:
    """A ground parameter that either node was given takes effect in both.

    Each node publishes those that differ from their defaults, as JSON on `ground_parameters`.
    """

    def __init__(
        self, node: Node, role: str, config: GroundConfig, logger: ThrottledLogger
    ) -> None:
        self.config = GroundConfig()
        self._role, self._logger = role, logger
        self._overrides: dict[str, dict[str, Any]] = {}
        self._transforms = TransformBuffer()
        self._tf_subscriptions = subscribe_to_transforms(node, self._transforms)
        self._publisher = node.create_publisher(String, "ground_parameters", LATCHED_QOS)
        node.create_subscription(String, "ground_parameters", self._on_message, EVERY_LATCHED_QOS)
        self.set_own_config(config)

    def set_own_config(self, config: GroundConfig) -> None:
        overrides = get_overrides(dict(config))
        self._set_overrides(self._role, overrides)
        self._publisher.publish(String(data=json.dumps({self._role: overrides})))

    def get_frames(self) -> RobotFrames:
        """Return a view of TF that includes every message received so far."""
        for subscription in self._tf_subscriptions:
            drain_subscription(subscription)
        return RobotFrames(self._transforms, self.config)

    def _on_message(self, message: String) -> None:
        try:
            for role, overrides in json.loads(message.data).items():
                if role != self._role:
                    self._set_overrides(role, overrides)
        except (ValueError, TypeError, AttributeError) as error:
            self._logger.warning(f"ignoring a message on ground_parameters: {error}")

    def _set_overrides(self, role: str, overrides: dict[str, Any]) -> None:
        by_role = self._overrides | {role: dict(overrides)}
        merged = {k: v for name in ROLES_BY_PRIORITY for k, v in by_role.get(name, {}).items()}
        self.config = GroundConfig.from_mapping(merged, "ground_parameters")
        self._overrides = by_role
