"""The limit that Nav2's speed filter last requested."""

import json
import math
from contextlib import suppress
from typing import Any

from rclpy.node import Node

from uncertainty_perception.core.filesystem import compute_sha256, get_cache_directory
from uncertainty_perception.navigation.speed_limit import Limit
from uncertainty_perception.ros.common.adaptive_subscription import AdaptiveQosSubscription
from uncertainty_perception.ros.common.optional_messages import SpeedLimit
from uncertainty_perception.ros.common.throttled_logger import ThrottledLogger


class SpeedFilterSubscriber:
    """The filter publishes only at a zone's edge, so its limit is stored to survive a restart."""

    def __init__(self, node: Node, logger: ThrottledLogger) -> None:
        self._node, self._logger = node, logger
        self._limit: Limit | None = None
        self._topic = AdaptiveQosSubscription(
            node, SpeedLimit, "speed_limit_in", self._on_limit, accept_latched=True
        ).topic
        key = f"{node.context.get_domain_id()} {self._topic} {node.get_namespace()}"
        self._path = get_cache_directory() / f"zone-{compute_sha256(key.encode())[:16]}.json"
        self._stored_limits: dict[str, Limit] = {}
        with suppress(OSError, ValueError):
            stored = json.loads(self._path.read_bytes())
            self._stored_limits = {gid: Limit(*fields) for gid, fields in stored.items()}

    @property
    def limit(self) -> Limit:
        if self._limit is None and self._stored_limits:  # valid only for the same publisher
            limits = map(self._stored_limits.get, self._get_publisher_ids())
            self._limit = next(filter(None, limits), None)
        return self._limit or Limit()

    def _get_publisher_ids(self) -> list[str]:
        publishers = self._node.get_publishers_info_by_topic(self._topic)
        return [bytes(info.endpoint_gid).hex() for info in publishers]

    def _on_limit(self, message: Any) -> None:
        if not 0 <= message.speed_limit < math.inf:
            self._logger.warning(
                f"{self._topic} has speed_limit {message.speed_limit}, expected a finite value "
                "of at least 0"
            )
            return
        limit = Limit(message.speed_limit, message.percentage) if message.speed_limit else Limit()
        self._limit, limits = limit, dict.fromkeys(self._get_publisher_ids(), limit)
        if limits == self._stored_limits:
            return
        self._stored_limits = limits
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(limits))
        except OSError as error:
            self._logger.warning(f"cannot store the speed filter's limit for a restart: {error}")
