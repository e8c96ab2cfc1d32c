"""A single-threaded executor with a smaller wait set."""

from typing import Any

from rclpy.executors import SingleThreadedExecutor
from rclpy.waitable import Waitable

SPINS_PER_EVENT_POLL = 20


class EventPollingExecutor(SingleThreadedExecutor):
    """Waits for QoS events in only one of `SPINS_PER_EVENT_POLL` spins. An event stays pending.

    rclpy rebuilds the wait set in Python for every message, and most of its entities are the
    handlers that log an incompatible QoS. Do not use it with actions, which are waitables too.
    rclpy's `EventsExecutor` is cheaper, but nothing bounds its queue behind a slow callback.
    """

    _spin_count = 0

    def spin_once(self, timeout_sec: float | None = None) -> None:
        self._spin_count += 1
        super().spin_once(timeout_sec)

    def can_execute(self, entity: Any) -> bool:
        is_skipped = isinstance(entity, Waitable) and self._spin_count % SPINS_PER_EVENT_POLL
        return not is_skipped and super().can_execute(entity)
