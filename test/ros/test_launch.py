"""perception.launch.py and demo.launch.py: run these after `colcon build`."""

import pytest

from support.launch_files import describe_launch, include_launch_file, launch_pytest

# isort: split
import psutil
from launch.actions import GroupAction, OpaqueFunction
from launch_ros.actions import PushRosNamespace, SetParameter
from rcl_interfaces.srv import GetParameters
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Bool, Header

from support.ros_harness import CameraPublisher
from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.ros.common.conversions import build_camera_info_message


def start_camera(ros_harness, image, namespace):
    camera = CameraModel.from_focal_lengths(640, 480, 800.0, 800.0)
    info = build_camera_info_message(camera, Header())
    CameraPublisher(ros_harness, info, topic=f"{namespace}/camera_info", message_type=CameraInfo)
    CameraPublisher(ros_harness, image, topic=f"{namespace}/image_raw")


def wait_for_states(ros_harness, flags, *states):
    for state in states:
        flags.clear()
        ros_harness.wait_until(lambda state=state: flags and flags[-1].data == state)


@launch_pytest.fixture
def perception():
    return describe_launch(
        include_launch_file("perception.launch.py", image="/camera/image_raw", namespace="front")
    )


@launch_pytest.fixture
def demo():
    return describe_launch(include_launch_file("demo.launch.py"))


@pytest.mark.launch(fixture=perception)
def test_perception_node_reads_camera_and_respawns_after_crash(ros_harness, sample_image):
    start_camera(ros_harness, sample_image, "/camera")
    infos = ros_harness.collect_messages("/front/depth/camera_info", CameraInfo)
    flags = ros_harness.collect_messages("/front/not_sure", Bool)
    ros_harness.wait_until(lambda: infos and infos[-1].k[0] == 200)
    wait_for_states(ros_harness, flags, False)
    (node,) = (
        child
        for child in psutil.Process().children()
        if any(part.endswith("/perception_node") for part in child.cmdline())
    )
    node.kill()
    wait_for_states(ros_harness, flags, True, False)


@pytest.mark.launch(fixture=demo)
def test_demo_raises_and_clears_not_sure(ros_harness):
    wait_for_states(
        ros_harness, ros_harness.collect_messages("/uncertainty/not_sure", Bool), False, True, False
    )


@launch_pytest.fixture
def two_cameras():
    arguments = {"image": "/front/image,rear/color/image", "namespace": "robot/uncertainty"}
    return describe_launch(
        include_launch_file(
            "perception.launch.py", **arguments, model="indoor,road", navigation="true"
        )
    )


@pytest.mark.launch(fixture=two_cameras)
def test_two_cameras_share_one_speed_limit_in_robot_namespace(ros_harness, sample_image):
    limits = ros_harness.collect_messages(
        "/robot/speed_limit", pytest.importorskip("nav2_msgs.msg").SpeedLimit
    )
    front = ros_harness.collect_messages("/robot/uncertainty/front/not_sure", Bool)
    masks = ros_harness.collect_messages("/robot/uncertainty/rear/color/navigation/mask", Image)
    CameraPublisher(ros_harness, sample_image, topic="/front/image")
    CameraPublisher(ros_harness, sample_image, topic="/rear/color/image")
    wait_for_states(ros_harness, front, False)
    ros_harness.wait_until(lambda: masks and limits)
    assert max(masks[-1].data) == 11  # the uncertain class: a workshop is OOD for `road`
    ros_harness.wait_until(lambda: ros_harness.node.count_publishers("/robot/speed_limit") == 1)
    assert {limit.speed_limit for limit in limits} == {10}


@launch_pytest.fixture
def recorders(tmp_path):
    arguments = {"image": "/left/image,/right/image", "record_directory": tmp_path / "alerts"}
    return describe_launch(include_launch_file("perception.launch.py", **arguments))


@pytest.mark.launch(fixture=recorders)
def test_each_camera_records_to_its_own_directory(ros_harness, sample_image, tmp_path):
    for side in ("left", "right"):
        CameraPublisher(ros_harness, sample_image // 30, topic=f"/{side}/image")
        directory = tmp_path / "alerts" / f"uncertainty_{side}" / "train" / "images"
        ros_harness.wait_until(lambda directory=directory: any(directory.glob("*.jpg")))


@launch_pytest.fixture
def range_sensors():
    arguments = {"image": "/front/image,/rear/image", "scan": "scan", "points": "/lidar/points"}
    return describe_launch(
        include_launch_file(
            "perception.launch.py", **arguments, namespace="fusion", navigation="true"
        )
    )


@pytest.mark.launch(fixture=range_sensors)
@pytest.mark.parametrize("topic", ["/scan", "/lidar/points"])
def test_every_camera_subscribes_to_shared_range_sensor(ros_harness, topic):
    def list_subscribers():
        endpoints = ros_harness.node.get_subscriptions_info_by_topic(topic)
        return {f"{endpoint.node_namespace}/{endpoint.node_name}" for endpoint in endpoints}

    expected = {"/fusion/front/perception_node", "/fusion/rear/perception_node"}
    ros_harness.wait_until(lambda: list_subscribers() >= expected)


@launch_pytest.fixture
def overridden_model(tmp_path, patterns):
    path = tmp_path / "params.yaml"
    path.write_text("".join(f"{it}: {{ros__parameters: {{model: indoor}}}}\n" for it in patterns))
    include = include_launch_file(
        "perception.launch.py", model="road", namespace="override", params_file=path
    )
    return describe_launch(
        SetParameter("model", "indoor"), SetParameter("use_sim_time", True), include
    )


@pytest.mark.launch(fixture=overridden_model)
@pytest.mark.parametrize(
    "patterns",
    [("/**", "/**/perception_node"), ("/override/perception_node", "/**", "/override/*")],
)
def test_argument_overrides_parameter_files_and_parent(ros_harness, patterns):
    model, use_sim_time = ros_harness.call_service(
        "/override/perception_node/get_parameters", GetParameters, names=["model", "use_sim_time"]
    ).values
    assert model.string_value == "road"
    assert use_sim_time.bool_value, "the default of an argument has overridden the parent"


@launch_pytest.fixture
def two_robots():
    def check_scope(context):
        assert "namespace" not in context.launch_configurations

    groups = [
        GroupAction(
            [
                PushRosNamespace(name),
                include_launch_file("perception.launch.py", navigation="true"),
                OpaqueFunction(function=check_scope),
            ]
        )
        for name in ("robot1", "robot2")
    ]
    return describe_launch(*groups)


@pytest.mark.launch(fixture=two_robots)
def test_pushed_namespaces_separate_robots(ros_harness, sample_image):
    speed_limit_type = pytest.importorskip("nav2_msgs.msg").SpeedLimit
    first, second = (
        ros_harness.collect_messages(f"/robot{number}/speed_limit", speed_limit_type)
        for number in (1, 2)
    )
    flags = ros_harness.collect_messages("/robot2/uncertainty/not_sure", Bool)
    start_camera(ros_harness, sample_image, "/robot1/camera")
    ros_harness.wait_until(lambda: first and first[-1].speed_limit > 10 and second and flags)
    assert {limit.speed_limit for limit in second} == {10}
    assert all(flag.data for flag in flags)
