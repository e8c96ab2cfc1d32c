"""One `speed_limit` for the robot. Nav2 obeys the last message, so only one node may send it."""

import time
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from std_msgs.msg import Header

from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.speed_limit import SpeedLimitArbiter, Vote
from uncertainty_perception.ros.common.diagnostics import build_status_message
from uncertainty_perception.ros.common.optional_messages import SpeedLimit
from uncertainty_perception.ros.common.protocol import build_vote_status, parse_vote
from uncertainty_perception.ros.common.throttled_logger import ThrottledLogger
from uncertainty_perception.ros.navigation.speed_filter_subscriber import SpeedFilterSubscriber


class SpeedLimitPublisher:
    """`percent` is the lowest vote of any camera."""

    def __init__(self, node: Node, logger: ThrottledLogger) -> None:
        self.percent = 0.0
        self.missing_votes_message: str | None = None
        self._node = node
        self._arbiter = SpeedLimitArbiter()
        self._speed_filter = SpeedFilterSubscriber(node, logger) if SpeedLimit else None
        self._limit_publisher: Any = None
        vote_topic = f"{node.resolve_topic_name('speed_limit')}/cameras"
        self._vote_publisher = node.create_publisher(DiagnosticArray, vote_topic, 1)
        node.create_subscription(DiagnosticArray, vote_topic, self._on_vote, 100)

    def publish_vote(self, percent: float, config: NavigationConfig, base_frame: str) -> None:
        """Publish this camera's vote, and the robot's limit if this node is the leader."""
        node, now = self._node, time.monotonic()
        vote = build_status_message(node, build_vote_status(percent, bool(self._speed_filter)))
        self._vote_publisher.publish(vote)
        self._on_vote(vote)
        self.percent = self._arbiter.update_percent(now, config.cameras, config.crawl)
        self.missing_votes_message = self._arbiter.describe_missing_votes(now, config.cameras)
        if self._speed_filter and self._arbiter.get_leader(now) == vote.status[0].name:
            if not self._limit_publisher:
                self._limit_publisher = node.create_publisher(SpeedLimit, "speed_limit", 1)
            value, is_percentage = self._speed_filter.limit.reduce_to(self.percent)
            header = Header(stamp=vote.header.stamp, frame_id=base_frame)
            limit = SpeedLimit(header=header, percentage=is_percentage, speed_limit=float(value))
            self._limit_publisher.publish(limit)
        elif self._limit_publisher:
            node.destroy_publisher(self._limit_publisher)
            self._limit_publisher = None

    def _on_vote(self, message: DiagnosticArray) -> None:
        if parsed := parse_vote(message):  # an invalid one counts as missing
            self._arbiter.add_vote(message.status[0].name, Vote(*parsed, time.monotonic()))
