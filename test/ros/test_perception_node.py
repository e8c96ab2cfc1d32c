import signal

import cv2
import numpy as np
import psutil
import pytest

from support.reference_bridge import decode_with_cv_bridge
from uncertainty_perception import Estimator
from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.data.dataset import DatasetSplit

pytest.importorskip("rclpy", reason="needs ROS 2: there are rclpy wheels for x86-64 only")

from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Float32, Header

from support.ros_harness import CameraPublisher, get_status_values
from uncertainty_perception.ros.common.diagnostics import ERROR, OK, WARN
from uncertainty_perception.ros.perception.outputs import select_outputs

CAMERA_MODEL = CameraModel(640, 480, 900.0, 900.0, 300.0, 250.0)


@pytest.fixture
def first_frame(ros_harness, estimator, sample_image):
    """Each topic's message for the node's first frame, and that frame's stamp."""
    ros_harness.publish_camera_info(CAMERA_MODEL)
    ros_harness.start_node("perception_node", device="cpu")
    outputs = select_outputs(estimator.manifest.spec)
    received = {
        topic: ros_harness.collect_messages(topic, output.message_type)
        for topic, output in outputs.items()
    }
    camera = CameraPublisher(ros_harness, sample_image)
    camera.timer.cancel()
    ros_harness.wait_until(camera.publisher.get_subscription_count)
    ros_harness.spin_for(2)
    camera.publish()
    ros_harness.wait_until(lambda: all(received.values()))
    return {topic: messages[0] for topic, messages in received.items()}, camera.stamps[0]


def test_outputs_have_input_header_and_scaled_intrinsics(first_frame):
    messages, stamp = first_frame
    assert 0 < messages.pop("confidence").data < 1
    for topic, message in messages.items():
        assert message.header == Header(stamp=stamp, frame_id="camera_optical_frame"), topic
        assert topic.startswith("view/") or (message.width, message.height) == (160, 120)
    k = messages["depth/camera_info"].k
    assert list(k) == [225, 0, 74.625, 0, 225, 62.125, 0, 0, 1]

    cloud = messages["points"]
    points = np.frombuffer(cloud.data, np.float32).reshape(120, 160, -1)
    x, y, z, _, _, label = points.transpose(2, 0, 1)
    assert [field.name for field in cloud.fields] == ["x", "y", "z", "std", "confidence", "label"]
    assert z.tobytes() == bytes(messages["depth/image"].data)
    assert list(label.view(np.uint32).ravel()) == list(messages["segmentation/mask"].data)
    assert np.allclose(k[0] * x / z + k[2], np.arange(160), atol=1e-3)
    assert np.allclose(k[4] * y / z + k[5], np.arange(120)[:, None], atol=1e-3)


def test_cv_bridge_decodes_every_image_to_estimator_maps(first_frame, sample_image):
    messages, _ = first_frame
    images = {topic: message for topic, message in messages.items() if isinstance(message, Image)}
    decoded = decode_with_cv_bridge(list(images.values()), "passthrough")
    decoded = dict(zip(images, decoded, strict=True))
    prediction = Estimator(device="cpu")(
        sample_image, CAMERA_MODEL.fx, CAMERA_MODEL.fy, CAMERA_MODEL.cx, CAMERA_MODEL.cy
    )
    depth, labels = prediction.depth, prediction.segmentation
    expected = {
        "depth/image": depth.mean,
        "depth/aleatoric_std": depth.aleatoric_std,
        "depth/epistemic_std": depth.epistemic_std,
        "depth/lower": depth.lower,
        "depth/upper": depth.upper,
        "depth/confidence": (255 * depth.confidence).round().astype(np.uint8),
        "segmentation/mask": labels.labels,
        "segmentation/confidence": (255 * labels.confidence).round().astype(np.uint8),
        "segmentation/aleatoric": labels.aleatoric,
        "segmentation/epistemic": labels.epistemic,
    }
    for topic, expected_map in expected.items():
        actual_map = decoded.pop(topic)
        assert actual_map.dtype == expected_map.dtype, topic
        assert np.allclose(actual_map, expected_map, atol=1 if "confidence" in topic else 1e-5), (
            topic
        )
    assert len(decoded) == 6
    for topic, view in decoded.items():
        assert images[topic].encoding == "rgb8" and view.shape[2] == 3 and view.std() > 10


def test_subscription_adapts_to_camera_reliability(ros_harness, sample_image):
    ros_harness.start_node("perception_node")
    confidence = ros_harness.collect_messages("confidence", Float32)
    for qos, image in ((qos_profile_sensor_data, sample_image[::2, ::2]), (1, sample_image)):
        camera = CameraPublisher(ros_harness, image, qos)
        confidence.clear()
        ros_harness.wait_until(lambda: len(confidence) > 10)
        ros_harness.node.destroy_timer(camera.timer)
        ros_harness.node.destroy_publisher(camera.publisher)


def test_large_output_reaches_best_effort_subscriber(ros_harness, sample_image):
    ros_harness.start_node("perception_node")
    dashboards = ros_harness.collect_messages("view/dashboard", Image, qos_profile_sensor_data)
    CameraPublisher(ros_harness, sample_image)
    assert len(ros_harness.wait_until(lambda: dashboards[4:])[0].data) > 2e6


def test_compressed_transport_follows_remapped_topic(ros_harness, sample_image):
    ros_harness.start_node(
        "perception_node", "-r", "image:=camera/image", image_transport="compressed"
    )
    scores = ros_harness.collect_messages("scores", DiagnosticArray)
    jpeg = cv2.imencode(".jpg", sample_image[..., ::-1])[1].tobytes()
    CameraPublisher(
        ros_harness,
        CompressedImage(data=jpeg),
        topic="camera/image/compressed",
        message_type=CompressedImage,
    )
    assert ros_harness.wait_until(lambda: scores)[0].status[0].level == OK


def test_backlog_is_dropped_for_newest_frame(ros_harness, sample_image):
    process = ros_harness.start_node("perception_node")
    scores = ros_harness.collect_messages("scores", DiagnosticArray, 100)
    camera = CameraPublisher(ros_harness, sample_image[::8, ::8].copy(), qos=100)
    ros_harness.wait_until(lambda: scores)
    camera.timer.cancel()
    ros_harness.spin_for(0.5)
    scores.clear()
    process.send_signal(signal.SIGSTOP)
    for _ in range(30):
        camera.publish()
    process.send_signal(signal.SIGCONT)
    ros_harness.wait_until(lambda: scores and scores[-1].header.stamp == camera.stamps[-1])
    assert len(scores) < 6


def test_no_frame_is_processed_without_subscriber(ros_harness, sample_image):
    process = ros_harness.start_node("perception_node")
    statuses = ros_harness.collect_diagnostics("perception_node")
    camera = CameraPublisher(ros_harness, sample_image)
    ros_harness.wait_until(lambda: len(statuses) > 2 and camera.publisher.get_subscription_count())
    assert get_status_values(statuses[-1])["frames"] == "0"
    ros_harness.collect_messages("view/dashboard", Image)
    ros_harness.wait_until(lambda: int(get_status_values(statuses[-1])["frames"]) > 10)
    node = psutil.Process(process.pid)
    assert not any("libtorch" in part.path for part in node.memory_maps())
    assert get_status_values(statuses[-1])["device"] != "cpu" or node.memory_info().rss < 400e6


def test_diagnostics_report_missing_inputs(ros_harness, sample_image):
    process = ros_harness.start_node("perception_node")
    statuses = ros_harness.collect_diagnostics("perception_node")
    depths = ros_harness.collect_messages("depth/image", Image)

    def wait_for_status(level, expected_message):
        ros_harness.wait_until(
            lambda: (
                statuses
                and statuses[-1].level == level
                and expected_message in statuses[-1].message
            )
        )

    CameraPublisher(ros_harness, sample_image[::8, ::8].copy(), topic="elsewhere")
    wait_for_status(ERROR, f"no frames on {ros_harness.namespace}/image")
    assert f"{ros_harness.namespace}/elsewhere" in statuses[-1].message
    camera = CameraPublisher(ros_harness, Image(width=4, height=4, encoding="16UC1"))
    wait_for_status(ERROR, "looks like depth")
    assert not depths
    camera.image = sample_image
    wait_for_status(WARN, "depth assumes the training camera")
    ros_harness.publish_camera_info(CAMERA_MODEL)
    wait_for_status(OK, "running on")
    assert process.poll() is None
    assert ros_harness.read_log("perception_node").count("looks like depth") == 1


def test_lifecycle_transitions_are_repeatable(ros_harness, sample_image):
    process = ros_harness.start_node("perception_node", autostart=False)
    confidence = ros_harness.collect_messages("confidence", Float32)
    CameraPublisher(ros_harness, sample_image)

    def request_transition(name):
        transition = Transition(id=getattr(Transition, f"TRANSITION_{name}"))
        return ros_harness.call_service(
            "perception_node/change_state", ChangeState, transition=transition
        ).success

    def set_samples(count):
        parameters = [Parameter("samples", value=count).to_parameter_msg()]
        response = ros_harness.call_service(
            "perception_node/set_parameters", SetParameters, parameters=parameters
        )
        return response.results[0].successful

    for _ in range(2):
        assert not request_transition("ACTIVATE")
        assert set_samples(5) and not set_samples(0)
        assert request_transition("CONFIGURE") and request_transition("ACTIVATE")
        assert not set_samples(7)
        ros_harness.wait_until(lambda: confidence)
        assert request_transition("DEACTIVATE")
        ros_harness.spin_for(0.3)
        confidence.clear()
        ros_harness.spin_for(0.5)
        assert not confidence
        assert request_transition("CLEANUP")
    assert request_transition("UNCONFIGURED_SHUTDOWN")
    assert (
        ros_harness.call_service("perception_node/get_state", GetState).current_state.label
        == "finalized"
    )
    process.send_signal(signal.SIGINT)
    assert process.wait(10) == 0
    assert "with 5 samples" in ros_harness.read_log("perception_node")


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [({"model": "no such: model"}, "'no such: model'"), ({"samples": 0}, "samples")],
)
def test_invalid_parameter_exits_without_traceback(ros_harness, parameters, expected_message):
    assert ros_harness.start_node("perception_node", **parameters).wait(30) == 1
    log = ros_harness.read_log("perception_node")
    assert expected_message in log and "Traceback" not in log


def test_max_rate_and_thread_count_bound_the_load(ros_harness, sample_image):
    ros_harness.start_node("perception_node", max_rate=4.0, thread_count=1)
    scores = ros_harness.collect_messages("scores", DiagnosticArray)
    camera = CameraPublisher(ros_harness, sample_image)
    ros_harness.wait_until(lambda: len(scores) >= 13)
    first, last = (camera.stamps.index(scores[index].header.stamp) for index in (2, 12))
    assert last - first >= 20  # frames at 10 Hz, for 10 results at 4 Hz


def test_alert_is_recorded_as_a_dataset(ros_harness, sample_image, tmp_path):
    ros_harness.publish_camera_info(CAMERA_MODEL)
    directory = tmp_path / "recording"
    node = ros_harness.start_node("perception_node", record_directory=str(directory))
    statuses = ros_harness.collect_diagnostics("perception_node")
    camera = CameraPublisher(ros_harness, sample_image)
    ros_harness.wait_until(
        lambda: statuses and int(get_status_values(statuses[-1]).get("frames", 0)) > 5
    )
    camera.image = sample_image // 30
    ros_harness.wait_until(lambda: len([*directory.glob("train/images/*.jpg")]) > 5)
    ros_harness.wait_until(
        lambda: '"alert"' in max(directory.glob("train/scores/*.json")).read_text()
    )
    node.terminate()
    node.wait()
    split = DatasetSplit(directory, "train", needs_annotations=False)
    assert split[0].camera_model == CAMERA_MODEL and "floor" in split.config.classes
    assert split[0].rgb.mean() > 50 and split[len(split) - 1].rgb.mean() < 10
