"""Takes the snapshot of the ROS graph that `doctor` checks. It publishes and changes nothing."""

import time
from functools import partial
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.srv import GetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.parameter import parameter_value_to_python
from rclpy.qos import qos_profile_sensor_data
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from uncertainty_perception.core.extrinsics import GroundConfig
from uncertainty_perception.doctor.snapshot import (
    IMAGE_TYPES,
    CameraTopics,
    Endpoint,
    GraphSnapshot,
    NodeStatus,
    Reception,
    get_base_name,
    select_endpoints,
)
from uncertainty_perception.io.camera_info import get_camera_info_topic, get_stamp_seconds
from uncertainty_perception.ros.common.adaptive_subscription import AdaptiveQosSubscription
from uncertainty_perception.ros.common.dds import configure_shared_memory
from uncertainty_perception.ros.common.diagnostics import HARDWARE_ID, UNKNOWN_KEY
from uncertainty_perception.ros.common.robot_geometry import subscribe_to_transforms
from uncertainty_perception.ros.common.runtime import initialize_node

# A busy participant may answer only with its next announcement, of which Fast DDS sends one in 3 s.
STABLE_GRAPH_SECONDS, MAX_DISCOVERY_SECONDS, POLL_PERIOD_SECONDS = 3.0, 30.0, 0.5
GROUND_NAMES = list(dict(GroundConfig()))
# The parameters to read besides use_sim_time, by the node's name.
PARAMETER_NAMES = {
    "perception_node": ["bit_depth", *GROUND_NAMES],
    "navigation_node": GROUND_NAMES,
    "monitor_node": ["max_age", "timeout"],
    "controller_server": [],
    "collision_monitor": [],
    "twist_mux": [],
}
DERIVED_IMAGE_WORDS = ("depth", "infra", "/ir/", "theora", "mask", "disparity")


def take_snapshot(image_topic: str, seconds: float) -> GraphSnapshot:
    """Listen for `seconds`, to `image_topic` or else to the cameras that the graph shows."""
    configure_shared_memory()
    with initialize_node(GraphProbe, []) as probe:
        probe.discover_graph()
        probe.request_parameters()
        probe.subscribe_to_cameras(image_topic)
        probe.spin_for(seconds)
        return probe.graph


class GraphProbe(Node):
    def __init__(self) -> None:
        super().__init__("_doctor", enable_rosout=False, start_parameter_services=False)
        self.graph = GraphSnapshot()
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self)
        self.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 100)
        self.create_subscription(Clock, "/clock", self._on_clock, qos_profile_sensor_data)

    def spin_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._executor.spin_once(timeout_sec=0.05)

    def discover_graph(self) -> None:
        """Read the nodes and endpoints until they stop changing."""
        deadline = time.monotonic() + MAX_DISCOVERY_SECONDS
        previous_counts, stable_time = None, deadline
        while time.monotonic() < min(stable_time, deadline):
            self.spin_for(POLL_PERIOD_SECONDS)
            self._read_endpoints()
            counts = (
                len(self.graph.nodes),
                len(self.graph.publishers),
                len(self.graph.subscriptions),
            )
            if counts != previous_counts:
                previous_counts, stable_time = counts, time.monotonic() + STABLE_GRAPH_SECONDS

    def _read_endpoints(self) -> None:
        graph = self.graph
        graph.publishers, graph.subscriptions = [], []
        nodes = [_join_name(*entry) for entry in self.get_node_names_and_namespaces()]
        graph.nodes = [node for node in nodes if not get_base_name(node).startswith("_")]
        for topic, _ in self.get_topic_names_and_types():
            for endpoints, entries in (
                (graph.publishers, self.get_publishers_info_by_topic(topic)),
                (graph.subscriptions, self.get_subscriptions_info_by_topic(topic)),
            ):
                for entry in entries:
                    node = _join_name(entry.node_name, entry.node_namespace)
                    endpoints.append(Endpoint(node, topic, get_base_name(entry.topic_type)))

    def request_parameters(self) -> None:
        for node in self.graph.find_nodes(*PARAMETER_NAMES):
            names = ["use_sim_time", *PARAMETER_NAMES[get_base_name(node)]]
            client = self.create_client(GetParameters, f"{node}/get_parameters")
            if client.wait_for_service(timeout_sec=1):
                future = client.call_async(GetParameters.Request(names=names))
                future.add_done_callback(partial(self._on_parameters, node, names))

    def subscribe_to_cameras(self, image_topic: str) -> None:
        graph = self.graph
        graph.cameras = _find_cameras(graph, image_topic and self.resolve_topic_name(image_topic))
        # A namespaced robot has its own TF topics, which its nodes subscribe to.
        tf_topics = {
            entry.topic.removesuffix("_static")
            for camera in graph.cameras
            for entry in select_endpoints(graph.subscriptions, camera.node, types=["TFMessage"])
        }
        for topic in tf_topics or ["/tf"]:
            subscribe_to_transforms(self, graph.transforms, topic)
        for image, info, _ in graph.cameras:
            is_compressed = select_endpoints(
                graph.publishers, topic=image, types=["CompressedImage"]
            )
            message_type = CompressedImage if is_compressed else Image
            AdaptiveQosSubscription(self, message_type, image, partial(self._on_message, image))
            on_info = partial(self._on_message, info)
            AdaptiveQosSubscription(self, CameraInfo, info, on_info, accept_latched=True)

    def _on_message(self, topic: str, message: Any) -> None:
        _, stamps, ages = self.graph.receptions.get(topic) or (None, [], [])
        now = self.graph.clock_times[-1] if self.graph.clock_times else time.time()
        stamp = get_stamp_seconds(message)
        self.graph.receptions[topic] = Reception(message, [*stamps, stamp], [*ages, now - stamp])

    def _on_clock(self, message: Clock) -> None:
        self.graph.clock_times.append(message.clock.sec + message.clock.nanosec / 1e9)

    def _on_parameters(self, node: str, names: list[str], future: Any) -> None:
        # A node returns no values if it lacks one of the names.
        values = map(parameter_value_to_python, future.result().values)
        self.graph.parameters[node] = dict(zip(names, values, strict=False))

    def _on_diagnostics(self, message: DiagnosticArray) -> None:
        for status in message.status:
            if status.hardware_id == HARDWARE_ID:
                unknown = next(
                    (entry.value for entry in status.values if entry.key == UNKNOWN_KEY), ""
                )
                self.graph.statuses[status.name] = NodeStatus(
                    ord(status.level), status.message, unknown
                )


def _find_cameras(graph: GraphSnapshot, image_topic: str) -> list[CameraTopics]:
    """Return the running nodes' cameras, or else every color camera, or only `image_topic`."""
    cameras = []
    for node in graph.find_nodes("perception_node"):
        infos = select_endpoints(graph.subscriptions, node, types=["CameraInfo"])
        images = select_endpoints(graph.subscriptions, node, types=IMAGE_TYPES)
        # The other image subscription is aligned_depth.
        images.sort(key=lambda entry: (entry.type_name == "Image", "depth" in entry.topic))
        if infos and images:
            cameras.append(CameraTopics(images[0].topic, infos[0].topic, node))
    if image_topic:
        cameras = [camera for camera in cameras if camera.image == image_topic]
        return cameras or [CameraTopics(image_topic, get_camera_info_topic(image_topic))]
    topics = {
        entry.topic
        for entry in select_endpoints(graph.publishers, types=IMAGE_TYPES)
        if not any(word in entry.topic.lower() for word in DERIVED_IMAGE_WORDS)
        and get_base_name(entry.node) not in PARAMETER_NAMES
    }
    # The shortest name of each camera is its raw image.
    images_by_info = {
        get_camera_info_topic(topic): topic for topic in sorted(topics, key=len)[::-1]
    }
    return cameras or [CameraTopics(image, info) for info, image in sorted(images_by_info.items())]


def _join_name(name: str, namespace: str) -> str:
    return f"{namespace.rstrip('/')}/{name}"
