"""DiagnosticArray messages, for /diagnostics, `scores` and `alert`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node
from std_msgs.msg import Header

from uncertainty_perception.ros.common.parameters import describe_unknown_parameters
from uncertainty_perception.ros.common.runtime import create_steady_timer

OK, WARN, ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR
HARDWARE_ID, UNKNOWN_KEY = "uncertainty_perception", "unknown_parameters"


class Status(NamedTuple):
    level: bytes
    message: str
    values: Mapping[str, object] = {}


def build_status_message(
    node: Node, status: Status, header: Header | None = None
) -> DiagnosticArray:
    """Return an array with one status, named after `node`. `header` defaults to the time now."""
    entry = DiagnosticStatus(
        level=status.level,
        name=f"{node.get_namespace().rstrip('/')}/{node.get_name()}",
        hardware_id=HARDWARE_ID,
        message=status.message,
        values=[KeyValue(key=key, value=str(value)) for key, value in status.values.items()],
    )
    header = header or Header(stamp=node.get_clock().now().to_msg())
    return DiagnosticArray(header=header, status=[entry])


def start_diagnostics(node: Node, get_status: Callable[[], Status]) -> None:
    """Publish the result of `get_status` on /diagnostics once per second.

    Parameters that the node has not declared by now are logged, and added to each status.
    """
    publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
    if unknown_parameters := describe_unknown_parameters(node):
        node.get_logger().warning(f"ignoring unknown parameters: {unknown_parameters}")

    def publish_status() -> None:
        status = get_status()
        if unknown_parameters:
            status = status._replace(values={**status.values, UNKNOWN_KEY: unknown_parameters})
        publisher.publish(build_status_message(node, status))

    create_steady_timer(node, 1.0, publish_status)
