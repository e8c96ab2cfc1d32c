"""Measures the nodes at 30 Hz: latency, startup time, memory, idle load and time to `not_sure`."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path

import click
import cv2
import numpy as np
import psutil
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import TransformStamped
from nav_msgs.msg import OccupancyGrid
from rclpy.node import Node
from sensor_msgs.msg import Image, LaserScan
from skimage.data import stereo_motorcycle
from std_msgs.msg import Bool, Float32, Header

from uncertainty_perception import Estimator
from uncertainty_perception.cli import options
from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.evaluation.latency import (
    format_latency,
    predict_all_maps,
    time_interleaved,
)
from uncertainty_perception.io.camera_info import get_stamp_seconds
from uncertainty_perception.ros.common.conversions import (
    build_camera_info_message,
    build_image_message,
)
from uncertainty_perception.ros.common.dds import configure_shared_memory, isolate_ros_domain
from uncertainty_perception.ros.common.executor import EventPollingExecutor
from uncertainty_perception.ros.common.optional_messages import TFMessage
from uncertainty_perception.ros.common.runtime import initialize_node
from uncertainty_perception.ros.demo.processes import run_node_process
from uncertainty_perception.ros.perception.outputs import select_outputs

NAMESPACE = "/benchmark"
DURATION_SECONDS, TRIAL_COUNT, TIMEOUT_SECONDS = 6, 5, 30
SAMPLE_IMAGE, LARGE_IMAGE = (
    cv2.resize(stereo_motorcycle()[0], size) for size in ((640, 480), (1920, 1080))
)
# The sample image's camera, over a base at the height of a scan.
GROUND_PARAMETERS = {"camera_height": 1.087, "camera_pitch": 0.264, "base_height": 0.2}
SUBSCRIBED_TOPICS = ("depth/image", "segmentation/mask", "view/aleatoric", "view/epistemic")


class BenchmarkNode(Node):
    """Publishes a simulated camera, and times the nodes' outputs."""

    def __init__(self) -> None:
        super().__init__("bench", namespace=NAMESPACE)
        self.not_sure = True
        self._image_publisher = self.create_publisher(Image, "image", 1)
        info = build_camera_info_message(
            CameraModel.from_focal_lengths(640, 480, 859.0, 955.0), Header()
        )
        info_publisher = self.create_publisher(type(info), "camera_info", 1)
        self.create_timer(0.5, lambda: info_publisher.publish(info))
        self.set_image(SAMPLE_IMAGE)
        self.create_timer(1 / 30, self._publish)
        self.create_subscription(Bool, "not_sure", self._on_not_sure, 1)
        self._benchmark_executor = EventPollingExecutor()
        self._benchmark_executor.add_node(self)

    def set_image(self, image: np.ndarray | None) -> None:
        self._frame = (
            None if image is None else build_image_message(image, Header(frame_id="camera"))
        )

    def start_robot_inputs(self) -> None:
        """Publish odometry, and a scan at 10 Hz of a wall at 3 m."""
        tf_publisher = self.create_publisher(TFMessage, "/tf", 10)
        scan_publisher = self.create_publisher(LaserScan, "range_scan", 1)
        scan = LaserScan(angle_min=-0.5, angle_increment=0.005, range_max=10.0, ranges=[3.0] * 200)

        def publish_odometry() -> None:
            header = Header(stamp=self.get_clock().now().to_msg(), frame_id="odom")
            transform = TransformStamped(header=header, child_frame_id="base_link")
            tf_publisher.publish(TFMessage(transforms=[transform]))

        def publish_scan() -> None:
            scan.header = Header(stamp=self.get_clock().now().to_msg(), frame_id="base_link")
            scan_publisher.publish(scan)

        self.create_timer(1 / 30, publish_odometry)
        self.create_timer(0.1, publish_scan)

    def wait_until(self, condition: Callable[[], object]) -> float:
        """Spin until `condition` is true, and return the elapsed seconds."""
        start_time = time.monotonic()
        while not condition():
            if time.monotonic() - start_time > TIMEOUT_SECONDS:
                raise click.ClickException(
                    f"timed out after {TIMEOUT_SECONDS} s waiting for the nodes"
                )
            self._benchmark_executor.spin_once(timeout_sec=0.05)
        return time.monotonic() - start_time

    def spin_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > end)

    def record_arrivals(self, topics: dict[str, type], seconds: float) -> dict[str, list[tuple]]:
        """Return (arrival time, stamp) per message, starting once every topic has published."""
        arrivals: dict[str, list[tuple]] = {topic: [] for topic in topics}

        def record(topic: str, message: Image) -> None:
            arrivals[topic].append(
                (time.time(), hasattr(message, "header") and get_stamp_seconds(message))
            )

        subscriptions = [
            self.create_subscription(message_type, topic, partial(record, topic), 1)
            for topic, message_type in topics.items()
        ]
        self.wait_until(lambda: all(arrivals.values()))
        for records in arrivals.values():
            records.clear()
        self.spin_for(seconds)
        for subscription in subscriptions:
            self.destroy_subscription(subscription)
        return arrivals

    def measure_latency(
        self, topic: str, message_type: type, other_topics: tuple[str, ...] = ()
    ) -> str:
        """Return the formatted latency and rate of `topic`, with `other_topics` subscribed too.

        A Float32 has no stamp, so it takes that of the nearest `scores` message.
        """
        topics = {topic: message_type, "scores": DiagnosticArray} | dict.fromkeys(
            other_topics, Image
        )
        arrivals = self.record_arrivals(topics, DURATION_SECONDS)
        (times, stamps), scores = np.transpose(arrivals[topic]), np.array(arrivals["scores"])
        if not stamps.any():
            stamps = scores[np.abs(times[:, None] - scores[:, 0]).argmin(1), 1]
        return (
            f"{format_latency(1000 * (times - stamps))} at {len(times) / DURATION_SECONDS:.0f} Hz"
        )

    def measure_reaction_time(self, image: np.ndarray | None) -> float:
        """Return the seconds from switching to `image` until `not_sure`. None stops the camera."""
        self.set_image(SAMPLE_IMAGE)
        self.wait_until(lambda: not self.not_sure)
        self.set_image(image)
        return self.wait_until(lambda: self.not_sure)

    def _on_not_sure(self, message: Bool) -> None:
        self.not_sure = message.data

    def _publish(self) -> None:
        if self._frame:
            self._frame.header.stamp = self.get_clock().now().to_msg()
            # A frame that equals a recent one would count as frozen.
            self._frame.data[0] = (self._frame.data[0] + 1) % 256
            self._image_publisher.publish(self._frame)


@click.command()
@options.model
@options.device
def main(model: str, device: str) -> None:
    isolate_ros_domain()
    configure_shared_memory()
    estimator = Estimator(model, device=device)
    subscribed_topics = tuple(
        topic for topic in SUBSCRIBED_TOPICS if topic in select_outputs(estimator.manifest.spec)
    )
    (estimator_latencies,) = time_interleaved(
        {"": partial(predict_all_maps, estimator, SAMPLE_IMAGE)}, 2
    ).values()
    click.echo(f"the estimator alone: {format_latency(estimator_latencies)}")
    with ExitStack() as stack:
        log_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        node = stack.enter_context(initialize_node(BenchmarkNode, []))

        def start_node(name: str, **parameters: object) -> psutil.Process:
            process = stack.enter_context(
                run_node_process(name, NAMESPACE, parameters, log_directory)
            )
            return psutil.Process(process.pid)

        start_time = time.monotonic()
        perception = start_node("perception_node", model=model, device=device)
        node.record_arrivals({"confidence": Float32}, 0)
        click.echo(f"start to first result: {time.monotonic() - start_time:.2f} s")
        latency = node.measure_latency("confidence", Float32, subscribed_topics)
        click.echo(f"confidence, 640×480: {latency}")
        click.echo(f"view/dashboard: {node.measure_latency('view/dashboard', Image)}")
        click.echo(f"resident memory: {perception.memory_info().rss / 1e6:.0f} MB")
        node.set_image(LARGE_IMAGE)
        latency = node.measure_latency("confidence", Float32, subscribed_topics)
        click.echo(f"confidence, 1920×1080: {latency}")
        click.echo(f"resident memory: {perception.memory_info().rss / 1e6:.0f} MB")
        node.set_image(None)
        node.spin_for(0.5)
        perception.cpu_percent()
        node.spin_for(DURATION_SECONDS)
        click.echo(f"without frames: {perception.cpu_percent():.1f} % of a core")

        start_node("monitor_node")
        if not estimator(SAMPLE_IMAGE).not_sure:
            for fault, image in (
                ("covered", CAMERA_FAULTS["covered"](SAMPLE_IMAGE)),
                ("stopped", None),
            ):
                max_seconds = max(node.measure_reaction_time(image) for _ in range(TRIAL_COUNT))
                click.echo(f"{fault}: not sure within {max_seconds:.2f} s in {TRIAL_COUNT} trials")
        node.set_image(SAMPLE_IMAGE)
        node.start_robot_inputs()
        navigation = start_node("navigation_node", **GROUND_PARAMETERS)
        node.spin_for(3)
        latency = node.measure_latency("occupancy", OccupancyGrid)
        click.echo(f"occupancy, with the ground plane and a scan: {latency}")
        click.echo(f"not_sure meanwhile: {node.not_sure}")

        navigation.terminate()
        for parameters in ({}, {"record_directory": str(log_directory / "recording")}):
            perception.terminate()
            perception = start_node("perception_node", model=model, device=device, **parameters)
            node.spin_for(1)
            # Alerts follow each other closely, so that the recorder is always saving.
            images = cycle([SAMPLE_IMAGE, SAMPLE_IMAGE // 30])
            timer = node.create_timer(2.2, lambda images=images: node.set_image(next(images)))
            latency = node.measure_latency("confidence", Float32)
            node.destroy_timer(timer)
            click.echo(f"confidence, {'with' if parameters else 'without'} the recorder: {latency}")


if __name__ == "__main__":
    main()
