import json
import signal

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.synthetic_scene import (
    BOX,
    CAMERA_HEIGHT,
    CAMERA_PITCH,
    CLASSES,
    render_scene,
    transform_to_base_frame,
)

pytest.importorskip("rclpy", reason="needs ROS 2: there are rclpy wheels for x86-64 only")

from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Quaternion, Transform, TransformStamped, Vector3
from nav_msgs.msg import OccupancyGrid
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo, Image, LaserScan, PointCloud2
from std_msgs.msg import Bool, Header, String

from support.ros_harness import CameraPublisher, get_status_values
from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.monitoring.scores import FrameScores
from uncertainty_perception.ros.common.conversions import (
    build_camera_info_message,
    build_image_message,
    build_point_cloud_message,
)
from uncertainty_perception.ros.common.diagnostics import ERROR, OK, WARN, build_status_message
from uncertainty_perception.ros.common.optional_messages import LabelInfo, SpeedLimit, TFMessage
from uncertainty_perception.ros.common.protocol import build_scores_status
from uncertainty_perception.ros.common.runtime import LATCHED_QOS

CAMERA_FRAME = "camera_optical_frame"
EXTRINSICS_PARAMETERS = {"camera_height": CAMERA_HEIGHT, "camera_pitch": CAMERA_PITCH}
LOCAL_TF = ("-r", "/tf:=tf", "-r", "/tf_static:=tf_static")
needs_interfaces = pytest.mark.skipif(
    not (LabelInfo and SpeedLimit and TFMessage),
    reason="needs nav2_msgs, tf2_msgs and vision_msgs, which `make test` builds with gcc",
)


def build_transform(header, child_frame, translation, angles=(0, 0, 0)):
    rotation = dict(zip("xyzw", Rotation.from_euler("xyz", angles).as_quat(), strict=True))
    offset = dict(zip("xyz", map(float, translation), strict=True))
    transform = Transform(translation=Vector3(**offset), rotation=Quaternion(**rotation))
    return TransformStamped(header=header, child_frame_id=child_frame, transform=transform)


def build_camera_transform(x=0.0):
    angles = -np.pi / 2 - CAMERA_PITCH, 0, -np.pi / 2
    return build_transform(
        Header(frame_id="base_link"), CAMERA_FRAME, (x, 0, CAMERA_HEIGHT), angles
    )


class ScenePublisher:
    """Publishes a known scene on perception_node's topics, so that distances can be checked."""

    def __init__(self, ros_harness, prefix="", has_depth=True):
        self.frame, self.confidence, self.shift, self.not_sure = render_scene(BOX), 0.7, 0.3, False
        self.aligned_depth = self.odometry_x = None
        self.fusion_values = {}
        self._node, self._prefix, self._publishers = ros_harness.node, prefix, {}
        info = {"classes": CLASSES, "depth": has_depth, "typical_confidence": 0.7}
        self.publish("model_info", String(data=json.dumps(info)), LATCHED_QOS)
        ros_harness.node.create_timer(0.1, self._publish_frame)

    def publish(self, topic, message, qos=1):
        if topic not in self._publishers:
            name = self._prefix + topic
            self._publishers[topic] = self._node.create_publisher(type(message), name, qos)
        self._publishers[topic].publish(message)

    def _publish_frame(self):
        if self.not_sure is not None:
            self.publish("not_sure", Bool(data=self.not_sure))
        header = Header(stamp=self._node.get_clock().now().to_msg(), frame_id=CAMERA_FRAME)
        if self.odometry_x is not None:
            odom = Header(stamp=header.stamp, frame_id="odom")
            transform = build_transform(odom, "base_link", (self.odometry_x, 0, 0))
            self.publish("tf", TFMessage(transforms=[transform]))
        if self.aligned_depth is not None:
            self.publish("aligned_depth", build_image_message(self.aligned_depth, header))
        scores = FrameScores(self.confidence, self.shift, 1, 3, 0.5, 0.2, 0.2)
        status = build_scores_status(scores, False, self.fusion_values)
        self.publish("scores", build_status_message(self._node, status, header))
        for task in ("depth", "segmentation"):
            self.publish(
                f"{task}/camera_info", build_camera_info_message(self.frame.camera, header)
            )
        for topic, values in {
            "depth/image": self.frame.depth,
            "depth/lower": self.frame.lower,
            "segmentation/mask": self.frame.labels,
            "segmentation/confidence": (255 * self.frame.confidence).astype(np.uint8),
        }.items():
            self.publish(topic, build_image_message(values, header))


class Planner:
    """Subscribes as Nav2 does."""

    def __init__(self, ros_harness):
        self._harness = ros_harness
        self.statuses = ros_harness.collect_messages("navigation/status", DiagnosticArray)
        self.obstacles, self.free_space, self.scans = self._outputs = [
            ros_harness.collect_messages(topic, message_type, qos_profile_sensor_data)
            for topic, message_type in (
                ("obstacles", PointCloud2),
                ("free_space", PointCloud2),
                ("scan", LaserScan),
            )
        ]

    @property
    def nearest_range(self):
        return np.fmin.reduce(self.scans[-1].ranges)

    @property
    def nearest_mark(self):
        points = np.frombuffer(self.obstacles[-1].data, np.float32).reshape(-1, 3)
        return transform_to_base_frame(points)[0].min(initial=np.inf)

    def wait_for_status(self, level, text=""):
        self.statuses.clear()
        self._harness.wait_until(
            lambda: any(
                status.level == level and text in status.message
                for message in self.statuses
                for status in message.status
            )
        )

    def is_clearing(self):
        """Judge by frames that arrive after the call."""
        for messages in self._outputs:
            messages.clear()
        self._harness.wait_until(lambda: all(len(messages) > 3 for messages in self._outputs))
        is_clearing = self.free_space[-1].width > 0
        assert is_clearing == (~np.isnan(self.scans[-1].ranges)).any()
        return is_clearing


@pytest.fixture
def planner(ros_harness):
    return Planner(ros_harness)


def test_only_trusted_frames_mark_and_clear(ros_harness, planner):
    process = ros_harness.start_node("navigation_node", **EXTRINSICS_PARAMETERS)
    scene = ScenePublisher(ros_harness)
    planner.wait_for_status(OK)
    assert planner.is_clearing()
    frame_ids = planner.obstacles[-1].header.frame_id, planner.scans[-1].header.frame_id
    assert frame_ids == (CAMERA_FRAME, "base_link")
    assert [planner.nearest_mark, planner.nearest_range] == pytest.approx(
        [BOX[0], 0.95 * BOX[0]], abs=0.15
    )

    for scene.shift, scene.fusion_values in ((1.2, {}), (0.3, {"has_extrinsics": False})):
        assert not planner.is_clearing() and planner.nearest_mark == np.inf
        assert get_status_values(planner.statuses[-1].status[0])["speed_percent"] == "10.0"
    scene.fusion_values = {"sensor_error": "/depth is dead"}
    planner.wait_for_status(WARN, "nothing is cleared: /depth is dead")
    assert not planner.is_clearing()
    scene.shift, scene.fusion_values = 1.2, {}
    planner.wait_for_status(WARN, "shift is 1.20, above shift_limit 1")
    scene.shift = 0.3
    for scene.not_sure in (True, None):
        planner.wait_for_status(WARN, "not_sure is true or silent")
        assert not planner.is_clearing()
        scene.not_sure = False
        planner.wait_for_status(OK)

    scene.frame.lower[5, 5] = np.nan
    planner.wait_for_status(ERROR, "depth/lower holds depths that are not")
    ros_harness.spin_for(0.3)
    planner.obstacles.clear()
    ros_harness.spin_for(0.5)
    assert not planner.obstacles
    assert ros_harness.read_log("navigation_node").count("depth/lower") == 1
    process.send_signal(signal.SIGINT)
    assert process.wait(10) == 0


@needs_interfaces
def test_tf_gives_extrinsics_and_occupancy_in_the_odometry_frame(ros_harness, planner):
    ros_harness.start_node("navigation_node", *LOCAL_TF)
    ros_harness.start_node("monitor_node", shift_limit=2, shift_limt=3)
    alerts = ros_harness.collect_messages("alert", DiagnosticArray, LATCHED_QOS)
    grids = ros_harness.collect_messages("occupancy", OccupancyGrid)
    scene = ScenePublisher(ros_harness)
    scene.not_sure, scene.shift = None, 1.2  # which the monitor's shift_limit accepts
    planner.wait_for_status(WARN, f"TF has no path from 'base_link' to '{CAMERA_FRAME}'")
    assert not planner.is_clearing()

    body_frame = build_transform(Header(frame_id="base_link"), CAMERA_FRAME, (0, 0, 1))
    scene.publish("tf_static", TFMessage(transforms=[body_frame]), LATCHED_QOS)
    planner.wait_for_status(ERROR, f"'{CAMERA_FRAME}' looking 90° up")
    assert "shift_limt (nearest: shift_limit)" in ros_harness.read_log("monitor_node")

    scene.publish("tf_static", TFMessage(transforms=[build_camera_transform(0.25)]), LATCHED_QOS)
    planner.wait_for_status(OK)
    assert planner.is_clearing() and not grids
    assert planner.nearest_range == pytest.approx(0.95 * (0.25 + BOX[0]), abs=0.15)

    def get_occupancy(x):
        info = grids[-1].info
        origin = info.origin.position
        row, column = int(-origin.y / info.resolution), int((x - origin.x) / info.resolution)
        return grids[-1].data[row * info.width + column]

    scene.odometry_x = 10.0
    ros_harness.wait_until(lambda: grids and get_occupancy(12.27) == 100)
    assert grids[-1].header.frame_id == "odom"
    assert 0 <= get_occupancy(11.5) < 20 and get_occupancy(13) == -1

    scene.fusion_values, scene.frame = {"disagreement": "ground_plane"}, render_scene()
    ros_harness.wait_until(lambda: "the floor is not where" in alerts[-1].status[0].message)
    assert not planner.is_clearing()


def test_model_without_depth_follows_its_depth_camera(ros_harness, planner):
    ros_harness.start_node("navigation_node", **EXTRINSICS_PARAMETERS)
    scene = ScenePublisher(ros_harness, has_depth=False)
    planner.wait_for_status(OK)
    assert planner.is_clearing() and planner.nearest_range == pytest.approx(0.95 * BOX[0], abs=0.15)
    scene.aligned_depth = render_scene((1.0, *BOX[1:])).depth
    ros_harness.wait_until(lambda: 0.8 < planner.nearest_range <= 1)
    scene.aligned_depth[50:70, 70:90] = -np.inf
    ros_harness.wait_until(lambda: planner.nearest_range < 0.3)
    scene.aligned_depth = np.zeros_like(scene.aligned_depth)
    planner.wait_for_status(WARN, "aligned_depth: the depth image holds no measurement")
    assert not planner.is_clearing()
    scene.aligned_depth = None
    planner.wait_for_status(WARN, "aligned_depth has no message within 0.1 s")
    assert not planner.is_clearing()


@needs_interfaces
def test_perception_node_fuses_each_sensor_and_names_its_anchors(ros_harness, sample_image):
    ros_harness.start_node("perception_node", *LOCAL_TF)
    statuses = ros_harness.collect_diagnostics("perception_node")
    depths = ros_harness.collect_messages("depth/image", Image)
    scores = ros_harness.collect_messages("scores", DiagnosticArray)
    camera, node = CameraPublisher(ros_harness, sample_image), ros_harness.node
    ros_harness.publish_camera_info(CameraModel.from_focal_lengths(640, 480, 520.0, 520.0))
    laser = build_transform(Header(frame_id="base_link"), "laser", (0, 0, CAMERA_HEIGHT))
    static_publisher = node.create_publisher(TFMessage, "tf_static", LATCHED_QOS)
    messages = {}

    def publish_sensors():
        for publisher, message in messages.items():
            message.header.stamp = camera.stamps[-1]
            publisher.publish(message)

    def wait_for_depth(expected, topic, message):
        """Check the pixel at the camera's height, straight ahead."""
        for publisher in list(messages):
            node.destroy_publisher(publisher)
        messages.clear()
        messages[node.create_publisher(type(message), topic, qos_profile_sensor_data)] = message
        row = round(60 - 130 * np.tan(CAMERA_PITCH))
        ros_harness.wait_until(
            lambda: abs(np.frombuffer(depths[-1].data, "f4")[row * 160 + 80] / expected - 1) < 0.05
        )

    def wait_for_value(key, prefix):
        statuses.clear()
        ros_harness.wait_until(
            lambda: statuses and get_status_values(statuses[-1]).get(key, "").startswith(prefix)
        )

    wait_for_value("missing_anchor", "ground_plane: TF has no path")
    assert get_status_values(statuses[-1])["anchors"] == "none"
    static_publisher.publish(TFMessage(transforms=[build_camera_transform(), laser]))
    node.create_timer(0.05, publish_sensors)
    header = Header(frame_id="laser")
    wait_for_depth(1.5, "aligned_depth", build_image_message(np.full((60, 80), 1.5, "f4"), header))
    ros_harness.wait_until(  # the network alone can be that near, too
        lambda: "measured_depth" in get_status_values(statuses[-1])["anchors"]
    )
    scan = LaserScan(header=header, angle_min=-1.0, angle_increment=0.01, range_max=10.0)
    scan.ranges = [2.0] * 200
    wait_for_depth(2.0, "range_scan", scan)
    points = np.zeros((50, 50), [(name, "<f4") for name in "xyz"])
    points["x"], (points["y"], points["z"]) = 2.6, np.mgrid[-1:1:50j, -0.2:0.8:50j]
    wait_for_depth(2.6, "range_points", build_point_cloud_message(points, header))
    wait_for_value("coverage", "")
    assert "measured_depth" in get_status_values(statuses[-1])["anchors"]
    assert statuses[-1].level == WARN and "range_scan has no message" in statuses[-1].message
    ros_harness.wait_until(  # it takes a second without the sensor
        lambda: "aligned_depth" in get_status_values(scores[-1].status[0]).get("sensor_error", "")
    )


@needs_interfaces
def test_one_node_publishes_lowest_limit_of_cameras_and_speed_filter(
    ros_harness, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    namespace = ros_harness.namespace

    def start_node(camera):
        arguments = ["-r", f"speed_limit:={namespace}/speed_limit"]
        arguments += ["-r", f"speed_limit_in:={namespace}/speed_limit_in"]
        return ros_harness.start_node(
            "navigation_node", *arguments, sub_namespace=camera, cameras=2
        )

    def wait_for_limit(value, is_percentage=True):
        limits.clear()
        expected = [(pytest.approx(value, abs=0.1), is_percentage)] * 3
        ros_harness.wait_until(
            lambda: [(limit.speed_limit, limit.percentage) for limit in limits[-3:]] == expected
        )

    limits, all_limits = (ros_harness.collect_messages("speed_limit", SpeedLimit) for _ in range(2))
    speed_filter = ros_harness.node.create_publisher(SpeedLimit, "speed_limit_in", 10)
    front, rear = ScenePublisher(ros_harness, "front/"), ScenePublisher(ros_harness, "rear/")
    first = start_node("front")
    wait_for_limit(10)
    second = start_node("rear")
    wait_for_limit(100)
    assert ros_harness.node.count_publishers(f"{namespace}/speed_limit") == 1
    rear.confidence = 0.49
    wait_for_limit(55)
    for filter_limit, expected in ((30.0, 30), (80.0, 55), (0.0, 55)):
        speed_filter.publish(SpeedLimit(percentage=True, speed_limit=filter_limit))
        wait_for_limit(expected)
    speed_filter.publish(SpeedLimit(percentage=False, speed_limit=0.4))
    wait_for_limit(0.22, False)
    speed_filter.publish(SpeedLimit(percentage=True, speed_limit=40.0))
    front.not_sure = True
    wait_for_limit(10)
    front.not_sure = False
    wait_for_limit(40)

    first.kill()
    wait_for_limit(10)
    first = start_node("front")  # it never receives the speed filter's message
    wait_for_limit(40)
    second.kill()
    first.terminate()
    assert first.wait(10) == 0
    ros_harness.spin_for(0.3)
    assert all_limits[-1].speed_limit == 10
    assert all(0 < limit.speed_limit <= 100 for limit in all_limits)


@needs_interfaces
def test_bundled_model_feeds_semantic_layer_and_dead_node_raises_not_sure(
    ros_harness, estimator, sample_image
):
    navigation = ros_harness.start_node("navigation_node")
    ros_harness.start_node("perception_node", "-r", "/tf_static:=tf_static", output_size="image")
    ros_harness.start_node("monitor_node")
    camera = CameraPublisher(ros_harness, sample_image)
    flags = ros_harness.collect_messages("not_sure", Bool)
    masks = ros_harness.collect_messages("navigation/mask", Image, qos_profile_sensor_data)
    clouds = ros_harness.collect_messages("navigation/points", PointCloud2, qos_profile_sensor_data)
    labels = ros_harness.collect_messages("navigation/label_info", LabelInfo, LATCHED_QOS)
    infos = ros_harness.collect_messages("segmentation/camera_info", CameraInfo)
    transforms = ros_harness.collect_messages("tf_static", TFMessage, LATCHED_QOS)
    Planner(ros_harness).wait_for_status(WARN, "/camera_info (none has arrived)")
    assert ros_harness.wait_until(lambda: infos)[-1].k[0] == 0 and not clouds
    ros_harness.publish_camera_info(CameraModel.from_focal_lengths(640, 480, 995.0, 995.0))
    ros_harness.wait_until(
        lambda: labels and clouds and infos and masks and len(set(masks[-1].data)) > 1
    )
    names = {entry.class_id: entry.class_name for entry in labels[-1].class_map}
    assert names == dict(enumerate([*estimator.classes, "uncertain"]))
    assert masks[-1].encoding == "mono8" and masks[-1].header.stamp in camera.stamps
    sizes = [(topic[-1].width, topic[-1].height) for topic in (masks, clouds, infos)]
    assert sizes == [estimator(sample_image).size] * 2 + [(640, 480)]

    (view,) = ros_harness.wait_until(lambda: transforms)[0].transforms
    assert view.header.frame_id == CAMERA_FRAME
    assert view.child_frame_id == f"{ros_harness.namespace[1:]}/view"
    rotation = Rotation.from_quat([getattr(view.transform.rotation, axis) for axis in "xyzw"])
    assert np.allclose(rotation.apply([(1, 0, 0), (0, 0, 1)]), [(0, 0, 1), (0, -1, 0)])

    camera.image = CAMERA_FAULTS["covered"](sample_image)
    ros_harness.wait_until(lambda: set(masks[-1].data) == {len(estimator.classes)})
    camera.image = sample_image
    ros_harness.wait_until(lambda: len(set(masks[-1].data)) > 1 and not flags[-1].data)
    navigation.kill()
    ros_harness.wait_until(
        lambda: "navigation_node has stopped" in ros_harness.read_log("monitor_node")
    )
    ros_harness.wait_until(lambda: flags[-1].data)
