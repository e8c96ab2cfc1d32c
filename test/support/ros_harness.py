"""Runs the nodes as child processes, and observes them from a node in the test process."""

import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from uncertainty_perception.ros.common.conversions import (
    build_camera_info_message,
    build_image_message,
)
from uncertainty_perception.ros.common.runtime import LATCHED_QOS, initialize_node
from uncertainty_perception.ros.demo.processes import run_node_process

TIMEOUT_SECONDS = 30
_namespace_counter = itertools.count()


@contextmanager
def open_ros_harness(log_directory):
    namespace = f"/test_{os.getpid()}_{next(_namespace_counter)}"
    with ExitStack() as stack:
        node = stack.enter_context(initialize_node(lambda: Node("probe", namespace=namespace), []))
        yield RosHarness(node, stack, log_directory)


class RosHarness:
    def __init__(self, node, stack, log_directory):
        self.node = node
        self.namespace = node.get_namespace()
        self._stack = stack
        self._log_directory = log_directory
        self._info_publisher = None
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(node)

    def start_node(self, name, *arguments, sub_namespace="", **parameters):
        namespace = f"{self.namespace}/{sub_namespace}".rstrip("/")
        log_directory = self._log_directory / sub_namespace
        log_directory.mkdir(exist_ok=True)
        process = run_node_process(name, namespace, parameters, log_directory, arguments)
        return self._stack.enter_context(process)

    def start_script(self, name, *arguments):
        command = [sys.executable, Path(__file__).with_name(name), self.namespace]
        process = self._stack.enter_context(subprocess.Popen([*command, *map(str, arguments)]))
        self._stack.callback(process.send_signal, signal.SIGCONT)
        self._stack.callback(process.terminate)
        return process

    def read_log(self, name):
        return (self._log_directory / f"{name}.log").read_text()

    def collect_messages(self, topic, message_type, qos=10):
        """Return a list to which each message on `topic` is appended while the harness spins."""
        messages = []
        self.node.create_subscription(message_type, topic, messages.append, qos)
        return messages

    def collect_diagnostics(self, name):
        """Return a list to which each /diagnostics status of the node `name` is appended."""
        statuses = []

        def on_diagnostics(message):
            statuses.extend(
                status for status in message.status if status.name == f"{self.namespace}/{name}"
            )

        self.node.create_subscription(DiagnosticArray, "/diagnostics", on_diagnostics, 10)
        return statuses

    def publish_camera_info(self, camera):
        """Publish once with transient local durability, as some drivers do."""
        self._info_publisher = self._info_publisher or self.node.create_publisher(
            CameraInfo, "camera_info", LATCHED_QOS
        )
        self._info_publisher.publish(build_camera_info_message(camera, Header()))

    def wait_until(self, condition):
        """Spin until `condition` returns a true value, and return that value."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (value := condition()):
            assert time.monotonic() < deadline, "timed out; node logs:\n" + "".join(
                path.read_text() for path in self._log_directory.rglob("*.log")
            )
            self.spin_once(0.02)
        return value

    def spin_once(self, timeout_seconds):
        self._executor.spin_once(timeout_sec=timeout_seconds)

    def spin_for(self, seconds):
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > deadline)

    def call_service(self, service_name, service_type, **fields):
        client = self.node.create_client(service_type, service_name)
        self.wait_until(client.service_is_ready)
        future = client.call_async(service_type.Request(**fields))
        self.wait_until(future.done)
        return future.result()


class CameraPublisher:
    """Publishes `image`, an array or a message, at 10 Hz, and nothing while it is None.

    Unless `frozen` is set, the low bits of eight bytes count the frames, as sensor noise.
    """

    def __init__(self, ros_harness, image, qos=1, topic="image", message_type=Image):
        self.image = image
        self.frozen = False
        self.clock = lambda: ros_harness.node.get_clock().now()
        self.stamps = []
        self.publisher = ros_harness.node.create_publisher(message_type, topic, qos)
        self.timer = ros_harness.node.create_timer(0.1, self.publish)

    def publish(self):
        if self.image is None:
            return
        header = Header(stamp=self.clock().to_msg(), frame_id="camera_optical_frame")
        message = self.image
        if not hasattr(message, "header"):
            message = build_image_message(message, header)
            for bit in range(0 if self.frozen else 8):
                message.data[bit] ^= len(self.stamps) >> bit & 1
        message.header = header
        self.stamps.append(header.stamp)
        self.publisher.publish(message)


def get_status_values(status):
    return {entry.key: entry.value for entry in status.values}
