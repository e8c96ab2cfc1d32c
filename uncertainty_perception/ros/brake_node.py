"""Commands zero velocity while a twist_mux lock is engaged.

A lock only withholds commands, and a base without a command timeout would keep its last one.
"""

import math
import time
from functools import partial

from geometry_msgs.msg import Twist, TwistStamped
from rclpy.node import Node
from std_msgs.msg import Bool, Header

from uncertainty_perception.ros.common.runtime import (
    HEARTBEAT_TIMEOUT_SECONDS,
    create_steady_timer,
    run_node,
)

COMMAND_PERIOD_SECONDS = 0.05


class BrakeNode(Node):
    def __init__(self) -> None:
        super().__init__("brake_node")
        topics = self.declare_parameter("lock_topics", ["/uncertainty/not_sure"]).value
        self._is_stamped = self.declare_parameter("use_stamped", False).value
        self._sure_deadlines = dict.fromkeys(topics, -math.inf)
        self._publisher = self.create_publisher(
            TwistStamped if self._is_stamped else Twist, "cmd_vel_brake", 1
        )
        for topic in topics:
            self.create_subscription(Bool, topic, partial(self._on_not_sure, topic), 1)
        create_steady_timer(self, COMMAND_PERIOD_SECONDS, self._publish_if_locked)

    def _on_not_sure(self, topic: str, message: Bool) -> None:
        deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
        self._sure_deadlines[topic] = -math.inf if message.data else deadline
        self._publish_if_locked()

    def _publish_if_locked(self) -> None:
        if time.monotonic() > min(self._sure_deadlines.values()):
            header = Header(stamp=self.get_clock().now().to_msg())
            self._publisher.publish(TwistStamped(header=header) if self._is_stamped else Twist())


def main() -> None:
    run_node(BrakeNode)


if __name__ == "__main__":
    main()
