"""Soak test: checks that the three nodes survive faulty input without growing in memory."""

import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
import cv2
import numpy as np
import psutil
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from sensor_msgs.msg import Image
from skimage.data import stereo_motorcycle
from std_msgs.msg import Header
from tqdm import trange

from uncertainty_perception.cli import options
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.io.color_messages import PIXEL_LAYOUTS
from uncertainty_perception.model_format.directory import find_model, read_manifest
from uncertainty_perception.ros.common.conversions import build_image_message
from uncertainty_perception.ros.common.dds import isolate_ros_domain
from uncertainty_perception.ros.common.runtime import initialize_node
from uncertainty_perception.ros.demo.processes import run_node_process
from uncertainty_perception.ros.navigation.outputs import OUTPUTS
from uncertainty_perception.ros.perception.outputs import select_outputs

NAMESPACE = "/soak"
SAMPLE_IMAGE = stereo_motorcycle()[0]
SIZES = [(640, 480)] * 4 + [(160, 120), (848, 480), (480, 640), (1280, 720)]
FRAMES_PER_EPISODE = 50
MALFORMED_PROBABILITY, PAUSE_PROBABILITY = 0.05, 0.02
MAX_ATTEMPT_COUNT = 30


class SoakNode(Node):
    """Sends each frame once the previous one has a result.

    Each episode has its own image size, camera fault and subscriptions.
    """

    def __init__(self, topics: dict[str, type]) -> None:
        super().__init__("soak", namespace=NAMESPACE)
        self.malformed_count = 0
        self._topics, self._output_subscriptions = topics, []
        self._rng, self._last_result_stamp = np.random.default_rng(0), None
        self._image_publisher = self.create_publisher(Image, "image", 1)
        self.create_subscription(DiagnosticArray, "scores", self._on_scores, 10)
        self._soak_executor = SingleThreadedExecutor()
        self._soak_executor.add_node(self)

    def begin_episode(self) -> None:
        rng = self._rng
        self._image = cv2.resize(SAMPLE_IMAGE, SIZES[rng.integers(len(SIZES))])
        if fault := CAMERA_FAULTS.get(
            rng.choice([*CAMERA_FAULTS, *["none"] * 2 * len(CAMERA_FAULTS)])
        ):
            self._image = fault(self._image)
        for subscription in self._output_subscriptions:
            self.destroy_subscription(subscription)
        self._output_subscriptions = [
            self.create_subscription(self._topics[topic], str(topic), lambda _: None, 1, raw=True)
            for topic in rng.choice(list(self._topics), 3)
        ]
        if rng.random() < PAUSE_PROBABILITY:
            time.sleep(1)

    def send_frame(self) -> None:
        rng, header = (
            self._rng,
            Header(stamp=self.get_clock().now().to_msg(), frame_id="camera_optical_frame"),
        )
        message = build_image_message(self._image, header)
        message.data[0], message.data[1], message.data[2] = rng.integers(256, size=3)
        if rng.random() < MALFORMED_PROBABILITY:
            self.malformed_count += 1
            field = rng.choice(["encoding", "step", "width", "height"])
            encoding = str(rng.choice([*PIXEL_LAYOUTS, "16UC1", "cmyk"]))
            number = int(rng.choice([0, 1, 333, 2**31]))
            setattr(message, field, encoding if field == "encoding" else number)
        for _ in range(MAX_ATTEMPT_COUNT):  # frames are lost until discovery completes
            self._image_publisher.publish(message)
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline:
                self._soak_executor.spin_once(timeout_sec=0.1)
                if self._last_result_stamp == header.stamp:
                    return
        raise click.ClickException(
            f"no result from perception_node after {MAX_ATTEMPT_COUNT} attempts"
        )

    def _on_scores(self, message: DiagnosticArray) -> None:
        self._last_result_stamp = message.header.stamp


@click.command()
@options.model
@options.device
@click.option("--frames", default=50_000, type=click.IntRange(1000), help="Frames to send.")
def main(model: str, device: str, frames: int) -> None:
    isolate_ros_domain()
    outputs = {**select_outputs(read_manifest(find_model(model)).spec), **OUTPUTS}
    nodes = {
        "perception_node": {"model": model, "device": device},
        "monitor_node": {},
        "navigation_node": {"camera_height": 1.0, "camera_pitch": 0.2},
    }
    with ExitStack() as stack:
        log_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        topics = {topic: message_type for topic, (message_type, _) in outputs.items()}
        node = stack.enter_context(initialize_node(lambda: SoakNode(topics), []))
        processes = {
            name: stack.enter_context(run_node_process(name, NAMESPACE, parameters, log_directory))
            for name, parameters in nodes.items()
        }
        rss_bytes = []
        for _ in trange(frames // FRAMES_PER_EPISODE, unit="episode"):
            node.begin_episode()
            for _ in range(FRAMES_PER_EPISODE):
                node.send_frame()
            for name, process in processes.items():
                if process.poll() is not None:
                    raise click.ClickException((log_directory / f"{name}.log").read_text())
            usages = (psutil.Process(process.pid).memory_info() for process in processes.values())
            rss_bytes.append([(usage.rss, usage.shared) for usage in usages])
    median_mb = [np.median(part, 0) / 1e6 for part in np.array_split(np.array(rss_bytes), 10)]
    click.echo(f"{frames} frames, {node.malformed_count} of them malformed")
    click.echo("Resident memory in the second and the last tenth of the run:")
    for name, early, late in zip(nodes, median_mb[1], median_mb[-1], strict=True):
        click.echo(
            f"{name:<16}{early[0]:6.0f} MB{late[0]:6.0f} MB{late[0] / early[0] - 1:+8.1%}, "
            f"of which {late[1] - early[1]:+.1f} MB are shared memory and files"
        )


if __name__ == "__main__":
    main()
