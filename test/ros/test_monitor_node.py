from types import SimpleNamespace

import pytest
from skimage.data import stereo_motorcycle

from uncertainty_perception.data.camera_faults import CAMERA_FAULTS

pytest.importorskip("rclpy", reason="needs ROS 2: there are rclpy wheels for x86-64 only")

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.srv import SetParameters
from rclpy.duration import Duration
from rclpy.parameter import Parameter
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image
from std_msgs.msg import Bool
from visualization_msgs.msg import MarkerArray

from support.ros_harness import CameraPublisher, get_status_values
from uncertainty_perception.ros.common.diagnostics import ERROR, OK, WARN
from uncertainty_perception.ros.common.runtime import LATCHED_QOS


@pytest.fixture(scope="module")
def sample_image():
    """The shared crop's shift is near the limit, from where the alarm is slow to clear."""
    return stereo_motorcycle()[0]


@pytest.fixture
def wait_for_alert(ros_harness):
    """Return a function that waits for a matching alert, and for `not_sure` to agree with it."""
    flags = ros_harness.collect_messages("not_sure", Bool, LATCHED_QOS)
    alerts = ros_harness.collect_messages("alert", DiagnosticArray, LATCHED_QOS)

    def wait(level, expected_message):
        def get_matching_status():
            status = alerts[-1].status[0]
            return status.level == level and expected_message in status.message and status

        return ros_harness.wait_until(
            lambda: flags and alerts and flags[-1].data == (level != OK) and get_matching_status()
        )

    return wait


def test_each_fault_raises_not_sure_with_its_cause(ros_harness, wait_for_alert, sample_image):
    monitor = ros_harness.start_node("monitor_node")
    markers = ros_harness.collect_messages("view/status", MarkerArray)
    wait_for_alert(ERROR, "no frames yet")
    perception = ros_harness.start_node("perception_node")
    camera = CameraPublisher(ros_harness, sample_image)
    wait_for_alert(OK, "sure")

    camera.image = CAMERA_FAULTS["covered"](sample_image)
    assert float(get_status_values(wait_for_alert(WARN, "covered"))["shift"]) > 1
    ros_harness.wait_until(lambda: markers and "covered" in markers[-1].markers[0].text)
    for image, expected_message in (
        (None, "no frames"),
        (Image(encoding="cmyk"), "'cmyk' is not known"),
    ):
        camera.image = sample_image
        wait_for_alert(OK, "sure")
        camera.image = image
        wait_for_alert(ERROR, expected_message)

    camera.image = sample_image
    wait_for_alert(OK, "sure")
    camera.frozen = True
    wait_for_alert(ERROR, "frozen")
    depths = ros_harness.collect_messages("depth/image", Image)
    ros_harness.wait_until(lambda: len(depths) > 2)
    camera.frozen = False
    wait_for_alert(OK, "sure")
    get_current_time = camera.clock
    camera.clock = lambda: get_current_time() - Duration(seconds=3)
    assert float(get_status_values(wait_for_alert(ERROR, "max_age"))["age"]) > 3
    camera.clock = get_current_time
    wait_for_alert(OK, "sure")
    monitor.terminate()
    wait_for_alert(ERROR, "monitor_node has stopped")
    assert monitor.wait(10) == 0
    ros_harness.start_node("monitor_node")
    wait_for_alert(OK, "sure")
    perception.kill()
    wait_for_alert(ERROR, "no frames")


def test_heartbeat_continues_without_simulated_clock(ros_harness):
    ros_harness.start_node("monitor_node", use_sim_time=True)
    flags = ros_harness.collect_messages("not_sure", Bool)
    statuses = ros_harness.collect_diagnostics("monitor_node")
    ros_harness.wait_until(lambda: len(statuses) > 2)
    assert len(flags) >= 10 and all(flag.data for flag in flags)


def test_monitor_follows_slow_looping_and_stopped_simulated_time(
    ros_harness, wait_for_alert, sample_image
):
    ros_harness.start_node("monitor_node", "-r", "/clock:=clock", use_sim_time=True)
    ros_harness.start_node("perception_node")
    publisher = ros_harness.node.create_publisher(Clock, "clock", 1)
    now = SimpleNamespace(seconds=50.0)
    camera = CameraPublisher(ros_harness, sample_image)
    camera.frozen, camera.clock = True, lambda: Time(seconds=now.seconds)

    def advance_clock():
        now.seconds += 0.01
        publisher.publish(Clock(clock=camera.clock().to_msg()))

    clock_timer = ros_harness.node.create_timer(0.05, advance_clock)
    wait_for_alert(OK, "sure")
    flags, camera.image = ros_harness.collect_messages("not_sure", Bool), None
    ros_harness.spin_for(1)  # 0.2 s of simulated time
    assert flags and not any(flag.data for flag in flags)

    now.seconds = 10.0
    wait_for_alert(ERROR, "the camera or perception_node has stopped")
    camera.image = sample_image
    wait_for_alert(OK, "sure")
    clock_timer.cancel()
    wait_for_alert(ERROR, "/clock stands still")


def test_unparsable_scores_raise_not_sure(ros_harness, wait_for_alert):
    ros_harness.start_node("monitor_node")
    CameraPublisher(ros_harness, DiagnosticArray(), topic="scores", message_type=DiagnosticArray)
    assert wait_for_alert(ERROR, "not finite")


def test_thresholds_update_at_runtime_and_invalid_values_are_rejected(
    ros_harness, wait_for_alert, sample_image
):
    ros_harness.start_node("monitor_node")
    ros_harness.start_node("perception_node")
    CameraPublisher(ros_harness, sample_image)
    wait_for_alert(OK, "sure")
    overrides = [Parameter("timeout", value=-1), Parameter("shift_limit", value=0.01)]
    parameters = [override.to_parameter_msg() for override in overrides]
    response = ros_harness.call_service(
        "monitor_node/set_parameters", SetParameters, parameters=parameters
    )
    rejected, accepted = response.results
    assert not rejected.successful and accepted.successful
    assert "timeout" in rejected.reason and "got -1" in rejected.reason
    wait_for_alert(WARN, "unfamiliar scene")
