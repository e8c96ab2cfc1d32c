"""Runs the demo: the nodes as child processes, and a node that prints what they publish."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.srv import SetParameters
from rclpy.node import Node
from rclpy.parameter import Parameter
from sensor_msgs.msg import Image
from std_msgs.msg import Bool, String
from tqdm import tqdm

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.data.camera_faults import CLEAN, PHASE_SECONDS, STOPPED
from uncertainty_perception.io.color_messages import decode_color_message
from uncertainty_perception.io.image_files import write_image
from uncertainty_perception.ros.common.dds import isolate_ros_domain
from uncertainty_perception.ros.common.diagnostics import OK
from uncertainty_perception.ros.common.protocol import parse_scores
from uncertainty_perception.ros.common.runtime import LATCHED_QOS, initialize_node, spin_node
from uncertainty_perception.ros.demo.processes import run_node_process

STARTUP_TIMEOUT_SECONDS = 60.0


class Terminal(NamedTuple):
    """Callbacks that print a line, and that style an alert's message given whether it is OK."""

    echo: Callable[[str], None]
    style_alert: Callable[[str, bool], str]


class DemoNode(Node):
    """Prints phases and alerts, and keeps one dashboard image per phase."""

    def __init__(self, namespace: str, duration_seconds: float, terminal: Terminal) -> None:
        super().__init__("demo", namespace=namespace)
        self.dashboards: dict[str, Image] = {}
        self.frame_count = 0
        self._duration_seconds, self._terminal = duration_seconds, terminal
        self._creation_time = time.monotonic()
        self._start_time: float | None = None
        self._phase, self._phase_start_time = "", 0.0
        self._scores_text = self._alert_text = ""
        self._status_line = tqdm(
            bar_format="{desc}", leave=False, disable=None, desc="Starting the nodes"
        )
        self.create_subscription(String, "replay/phase", self._on_phase, LATCHED_QOS)
        self.create_subscription(DiagnosticArray, "alert", self._on_alert, LATCHED_QOS)
        self.create_subscription(Bool, "not_sure", self._on_not_sure, LATCHED_QOS)
        self.create_subscription(DiagnosticArray, "scores", self._on_scores, 1)
        self.create_subscription(Image, "view/dashboard", self._on_dashboard, 1)
        self._replay_client = self.create_client(SetParameters, "replay_node/set_parameters")

    @property
    def is_finished(self) -> bool:
        if self._start_time is None:
            return time.monotonic() - self._creation_time > STARTUP_TIMEOUT_SECONDS
        return time.monotonic() - self._start_time > self._duration_seconds

    def destroy_node(self) -> None:
        self._status_line.close()
        super().destroy_node()

    def _print_event(self, text: str) -> None:
        if self._start_time is not None and not self.is_finished:
            with tqdm.external_write_mode():
                self._terminal.echo(f"{time.monotonic() - self._start_time:5.1f} s  {text}")

    def _on_phase(self, message: String) -> None:
        self._phase, self._phase_start_time = message.data, time.monotonic()
        self._print_event(f"camera: {self._phase}")

    def _on_alert(self, message: DiagnosticArray) -> None:
        status, scores = message.status[0], parse_scores(message).scores
        text = self._terminal.style_alert(status.message, status.level == OK)
        scores_text = f"  (confidence {scores.confidence:.2f}, shift {scores.shift:.2f})"
        self._alert_text = f"  alert: {text}{scores_text if scores.is_finite else ''}"
        self._print_event(self._alert_text)

    def _on_not_sure(self, message: Bool) -> None:
        if self._start_time is not None:
            status_text = "NOT SURE" if message.data else "sure    "
            self._status_line.set_description_str(f"{status_text}  {self._scores_text}")

    def _on_scores(self, message: DiagnosticArray) -> None:
        scores = parse_scores(message).scores
        if scores.is_finite:
            self.frame_count += 1
            bar = "#" * round(20 * scores.confidence)
            self._scores_text = (
                f"confidence [{bar:.<20}] {scores.confidence:.2f}  shift {scores.shift:.2f}  "
                f"frame {self.frame_count}"
            )

    def _on_dashboard(self, message: Image) -> None:
        # Early in a phase, an image may still belong to the previous phase.
        is_settled = time.monotonic() - self._phase_start_time > PHASE_SECONDS / 3
        if self._phase and self._phase != STOPPED and is_settled:
            self.dashboards.setdefault(self._phase, message)
            if self._start_time is None and self._alert_text and self.frame_count:
                self._enable_faults()

    def _enable_faults(self) -> None:
        """Enable the faults. Called once every node has published, as discovery takes seconds."""
        if self._replay_client.service_is_ready():
            degrade = Parameter("degrade", value=True).to_parameter_msg()
            self._replay_client.call_async(SetParameters.Request(parameters=[degrade]))
            self._start_time = time.monotonic()
            self._print_event(f"camera: {self._phase}")
            self._print_event(self._alert_text)


def run_demo(
    replay_parameters: Mapping[str, object],
    perception_parameters: Mapping[str, object],
    duration_seconds: float,
    output_directory: Path,
    terminal: Terminal,
) -> list[Path]:
    """Run the demo for `duration_seconds`, and return the paths of the dashboards written.

    Raises:
        PerceptionError: A node failed, or no result arrived within `STARTUP_TIMEOUT_SECONDS`.
    """
    isolate_ros_domain()
    namespace = f"/demo_{os.getpid()}"
    nodes = {
        "monitor_node": {},
        "perception_node": perception_parameters,
        "replay_node": replay_parameters,
    }
    with ExitStack() as stack:
        log_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ros_arguments = ["--ros-args", "--disable-external-lib-logs"]
        demo_node = stack.enter_context(
            initialize_node(lambda: DemoNode(namespace, duration_seconds, terminal), ros_arguments)
        )
        processes = {
            name: stack.enter_context(run_node_process(name, namespace, parameters, log_directory))
            for name, parameters in nodes.items()
        }

        def list_failed_nodes() -> list[str]:
            # A negative return code means a signal such as Ctrl-C, which is not a failure.
            return [name for name, process in processes.items() if (process.poll() or 0) > 0]

        spin_node(demo_node, lambda: demo_node.is_finished or bool(list_failed_nodes()))
        if list_failed_nodes() or (demo_node.is_finished and not demo_node.dashboards):
            name = (list_failed_nodes() or ["perception_node"])[0]
            log_tail = (log_directory / f"{name}.log").read_text(errors="replace").splitlines()[-2:]
            raise PerceptionError(f"{name} gave no result: {' '.join(log_tail)}")
    paths = []
    for phase, message in demo_node.dashboards.items():
        file_name = "dashboard.png" if phase == CLEAN else f"dashboard_{phase}.png"
        paths.append(output_directory / file_name)
        write_image(paths[-1], decode_color_message(message))
    return paths
