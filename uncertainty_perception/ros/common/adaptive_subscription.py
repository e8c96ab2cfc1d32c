"""A subscription that matches its publishers' QoS, since no fixed QoS suits every driver."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription

from uncertainty_perception.ros.common.runtime import create_steady_timer

QOS_CHECK_PERIOD_SECONDS = 0.5


def drain_subscription(subscription: Subscription) -> None:
    """Run the callback for every queued message now.

    An executor takes one message from each subscription in turn, so a fast topic would fall
    behind a slow image callback.
    """
    for _ in range(subscription.qos_profile.depth):
        with subscription.handle:
            taken = subscription.handle.take_message(subscription.msg_type, subscription.raw)
        if taken is None:
            return
        subscription.callback(taken[0])


class AdaptiveQosSubscription:
    """Reliable unless a publisher is best effort. The default depth of 1 keeps the newest message.

    With `accept_latched`, it also requests the last message of transient-local publishers.
    """

    def __init__(
        self,
        node: Node,
        message_type: type,
        topic: str,
        callback: Callable[[Any], None],
        accept_latched: bool = False,
        depth: int = 1,
    ) -> None:
        self._node = node
        self._accept_latched = accept_latched
        package = message_type.__module__.partition(".")[0]
        self._type_name = f"{package}/msg/{message_type.__name__}"
        self._subscribe = partial(node.create_subscription, message_type, topic, callback)
        self._qos = QoSProfile(depth=depth)
        self._subscription = self._subscribe(self._qos)
        self.topic: str = node.resolve_topic_name(topic)
        self.is_advertised = False
        self._timer = create_steady_timer(node, QOS_CHECK_PERIOD_SECONDS, self._match_publishers)

    def drain(self) -> None:
        drain_subscription(self._subscription)

    def destroy(self) -> None:
        self._node.destroy_timer(self._timer)
        self._node.destroy_subscription(self._subscription)

    def _match_publishers(self) -> None:
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        offers = [info.qos_profile for info in publishers if info.topic_type == self._type_name]
        self.is_advertised = bool(offers)
        if not offers:
            return
        qos = QoSProfile(depth=self._qos.depth)
        if any(offer.reliability == ReliabilityPolicy.BEST_EFFORT for offer in offers):
            qos.reliability = ReliabilityPolicy.BEST_EFFORT
        is_latched = all(offer.durability == DurabilityPolicy.TRANSIENT_LOCAL for offer in offers)
        if self._accept_latched and is_latched:
            qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
        if qos != self._qos:
            self._qos = qos
            self._node.destroy_subscription(self._subscription)
            self._subscription = self._subscribe(qos)
