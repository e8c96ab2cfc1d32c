"""Node initialization, spinning, shutdown and clocks."""

import ctypes
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import rclpy
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.ros.common.executor import EventPollingExecutor

LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
HEARTBEAT_PERIOD_SECONDS, HEARTBEAT_TIMEOUT_SECONDS = 0.1, 0.5  # on the steady clock
MALLOC_TRIM_PERIOD_SECONDS = 10.0
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
MAX_HEAP_ALLOCATION_BYTES = 2**25  # the most that glibc accepts; it holds a 4K image


def is_using_sim_time(node: Node) -> bool:
    return bool(node.get_parameter("use_sim_time").value)


def get_time_seconds(node: Node) -> float:
    """Return simulated time if in use, and otherwise steady time: NTP can step system time."""
    return node.get_clock().now().nanoseconds / 1e9 if is_using_sim_time(node) else time.monotonic()


def create_steady_timer(node: Node, period_seconds: float, callback: Callable[[], None]) -> Any:
    """Create a timer that keeps firing while simulated time is paused."""
    return node.create_timer(
        period_seconds, callback, clock=Clock(clock_type=ClockType.STEADY_TIME)
    )


@contextmanager
def initialize_node(
    create_node: Callable[[], Node], arguments: list[str] | None = None
) -> Iterator[Any]:
    """Initialize rclpy, yield the node from `create_node`, and shut both down afterwards."""
    try:
        # rclpy's own signal handler would close the context before a node's last message.
        rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:  # such as a parameter file that is not YAML
        raise PerceptionError(str(error).partition(", at ")[0]) from None
    try:
        node = create_node()
        try:
            yield node
        finally:
            node.destroy_node()
    finally:
        rclpy.shutdown()


def spin_node(node: Node, is_done: Callable[[], bool] = lambda: False) -> None:
    """Spin until `is_done` returns true, or until SIGINT, SIGTERM or SIGHUP."""
    received_signals: list[int] = []
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # nohup
            signal.signal(signum, lambda signum, _: received_signals.append(signum))
    executor = EventPollingExecutor()
    executor.add_node(node)
    while not received_signals and not is_done():
        executor.spin_once(timeout_sec=0.2)


def _configure_heap(node: Node) -> None:
    """Make glibc reuse the buffers of large images, and release unused memory periodically.

    By default it returns them after each frame, and the page faults cost 12 ms at 1080p.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.mallopt(M_MMAP_THRESHOLD, MAX_HEAP_ALLOCATION_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, 8 * MAX_HEAP_ALLOCATION_BYTES)
        create_steady_timer(
            node, MALLOC_TRIM_PERIOD_SECONDS, lambda: libc.malloc_trim(ctypes.c_size_t(0))
        )


def run_node(create_node: Callable[[], Node]) -> None:
    """Run a node until a signal arrives. A `PerceptionError` exits with a one-line message."""
    try:
        with initialize_node(create_node) as node:
            _configure_heap(node)
            spin_node(node)
    except PerceptionError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        pass  # before the node was ready
