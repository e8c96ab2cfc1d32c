"""A differential-drive base with a camera in `SimulatedRooms`, and the simulated clock."""

import math
import time
from typing import NamedTuple

import numpy as np
from action_msgs.msg import GoalStatus
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Twist
from lifecycle_msgs.msg import State
from lifecycle_msgs.srv import GetState
from nav2_msgs.action import NavigateToPose
from nav_msgs.msg import Odometry
from rclpy.action import ActionClient
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Bool, Header

from support.simulated_rooms import CAMERA, CAMERA_POSE, SimulatedRooms
from support.transforms import CAMERA_FRAME, build_camera_transform, build_odometry_transform
from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.data.camera_faults import add_sensor_noise
from uncertainty_perception.io.camera_info import get_stamp_seconds
from uncertainty_perception.ros.common.conversions import (
    build_camera_info_message,
    build_image_message,
)
from uncertainty_perception.ros.common.optional_messages import TFMessage
from uncertainty_perception.ros.common.runtime import LATCHED_QOS

STEP_SECONDS = 0.05
MAX_FRAME_WAIT_SECONDS, MAX_MESSAGES_PER_STEP = 0.4, 6
MAX_ACCELERATION = np.array([2.5, 3.2])  # m/s² and rad/s²
GOAL_TIMEOUT_SECONDS, GOAL_TOLERANCE_M = 120, 0.35
SCENE_SPACING_M = 50.0  # in `odom`, so that no map remembers the last scene


class GoalResult(NamedTuple):
    """`outcome` is reached, collision, aborted or timeout. Times are simulated."""

    outcome: str
    seconds: float
    min_clearance_m: float
    not_sure_fraction: float


class SimulatedRobot:
    """It keeps its last command, as a base without a command timeout does.

    The clock runs no faster than real time, and waits for each frame's result, so that the
    perception latency is one frame on a slow machine too.

    Attributes:
        camera_fault: A function of the image, or None. If it returns None, no image is published.
    """

    def __init__(self, ros_harness, seed):
        self._ros_harness, node = ros_harness, ros_harness.node
        self.camera_fault = self.scene = None
        self.frame_rate = 10
        self.velocity, self._command = np.zeros(2), np.zeros(2)
        self._step_count, self._origin_x, self._step_deadline = 20, 0.0, 0.0
        self._image_time = 0.0
        self._rng = np.random.default_rng(0)
        self.enter_scene(seed)
        self._publishers = {
            topic: node.create_publisher(message_type, topic, 10)
            for topic, message_type in {
                "/clock": Clock,
                "tf": TFMessage,
                "odom": Odometry,
                "camera/camera_info": CameraInfo,
                "camera/image_raw": Image,
            }.items()
        }
        camera_transform = build_camera_transform(CAMERA_POSE.to_extrinsics())
        node.create_publisher(TFMessage, "tf_static", LATCHED_QOS).publish(
            TFMessage(transforms=[camera_transform])
        )
        node.create_subscription(Twist, "cmd_vel", self._on_command, 1)
        self._scores = ros_harness.collect_messages("uncertainty/scores", DiagnosticArray)
        self._flags = ros_harness.collect_messages("uncertainty/not_sure", Bool)

    @property
    def seconds(self):
        return self._step_count * STEP_SECONDS

    @property
    def stamp(self):
        return Time(seconds=self.seconds).to_msg()

    @property
    def is_sure(self):
        return bool(self._flags) and not self._flags[-1].data

    def enter_scene(self, seed):
        if self.scene:
            self.scene.close()
            self._origin_x += SCENE_SPACING_M
        self.scene = SimulatedRooms(seed)
        self.pose = self.scene.start
        self.velocity, self._command = np.zeros(2), np.zeros(2)

    def run_until(self, condition, timeout_seconds=60):
        """Simulate until `condition` returns a true value, and return that value."""
        deadline = self.seconds + timeout_seconds
        while not (value := condition()):
            assert self.seconds < deadline, f"timed out after {timeout_seconds} simulated seconds"
            self._step()
        return value

    def run_for(self, seconds):
        deadline = self.seconds + seconds
        self.run_until(lambda: self.seconds >= deadline, seconds + 1)

    def measure_max_speeds(self, seconds):
        """Simulate for `seconds`, and return the highest linear and angular speed."""
        speeds = []
        for _ in range(round(seconds / STEP_SECONDS)):
            self._step()
            speeds.append(np.abs(self.velocity))
        return np.max(speeds, axis=0)

    def wait_for_startup(self):
        """Simulate until the camera is trusted and Nav2 has activated its last motion server."""
        client = self._ros_harness.node.create_client(GetState, "bt_navigator/get_state")
        self.run_until(client.service_is_ready)
        while True:
            future = client.call_async(GetState.Request())
            self.run_for(0.5)
            if future.done() and future.result().current_state.id == State.PRIMARY_STATE_ACTIVE:
                break
            assert self.seconds < 120, "Nav2 did not become active"
        self.run_until(lambda: self.is_sure)

    def send_goal(self, action_type, name, goal):
        """Return the goal's handle, and the future of its result."""
        client = ActionClient(self._ros_harness.node, action_type, name)
        self.run_until(client.server_is_ready)
        self.run_for(0.5)  # for the server to discover the client
        future = client.send_goal_async(goal)
        self.run_until(future.done)
        assert future.result().accepted
        return future.result(), future.result().get_result_async()

    def send_navigation_goal(self):
        goal = NavigateToPose.Goal()
        goal.pose.header.frame_id = "odom"
        position = goal.pose.pose.position
        position.x, position.y = self.scene.goal.x + self._origin_x, self.scene.goal.y
        return self.send_goal(NavigateToPose, "navigate_to_pose", goal)

    def wait_for_goal(self, goal, on_step=lambda: None):
        """Simulate until the goal from `send_navigation_goal` ends, and return a `GoalResult`."""
        handle, result = goal
        start_time, clearances, flags = self.seconds, [], []
        outcome = None
        while not outcome:
            self._step()
            on_step()
            clearances.append(self.scene.compute_clearance(self.pose))
            flags.append(not self.is_sure)
            if clearances[-1] <= 0:
                outcome = "collision"
            elif result.done():
                is_near = math.dist(self.pose[:2], self.scene.goal[:2]) < GOAL_TOLERANCE_M
                has_succeeded = result.result().status == GoalStatus.STATUS_SUCCEEDED
                outcome = "reached" if has_succeeded and is_near else "aborted"
            elif self.seconds - start_time > GOAL_TIMEOUT_SECONDS:
                outcome = "timeout"
        summary = GoalResult(outcome, self.seconds - start_time, min(clearances), np.mean(flags))
        handle.cancel_goal_async()
        self.run_until(result.done)
        self.run_for(1.5)  # for the velocity smoother to finish
        return summary

    def _on_command(self, message):
        self._command = np.array([message.linear.x, message.angular.z])

    def _step(self):
        self._step_count += 1
        max_change = MAX_ACCELERATION * STEP_SECONDS
        self.velocity += (self._command - self.velocity).clip(-max_change, max_change)
        distance, angle = self.velocity * STEP_SECONDS
        self.pose = Pose2D(*self.pose.transform_points(distance, 0), self.pose.yaw + angle)
        is_frame_due = self._step_count % round(1 / self.frame_rate / STEP_SECONDS) == 0
        if is_frame_due:
            deadline = time.monotonic() + MAX_FRAME_WAIT_SECONDS
            self._ros_harness.wait_until(lambda: self._has_result() or time.monotonic() > deadline)
        while (remaining_seconds := self._step_deadline - time.monotonic()) > 0:
            self._ros_harness.spin_once(remaining_seconds)
        self._step_deadline = time.monotonic() + STEP_SECONDS
        stamp = self.stamp
        self._publish_odometry(stamp)
        self._publishers["/clock"].publish(Clock(clock=stamp))
        if is_frame_due:
            self._publish_image(Header(stamp=stamp, frame_id=CAMERA_FRAME))
        for _ in range(MAX_MESSAGES_PER_STEP):  # also when the step has no time left
            self._ros_harness.spin_once(0)

    def _has_result(self):
        return not self._scores or get_stamp_seconds(self._scores[-1]) >= self._image_time - 1e-3

    def _publish_odometry(self, stamp):
        transform = build_odometry_transform(
            self.pose._replace(x=self.pose.x + self._origin_x), stamp
        )
        self._publishers["tf"].publish(TFMessage(transforms=[transform]))
        odometry = Odometry(header=transform.header, child_frame_id=transform.child_frame_id)
        twist = odometry.twist.twist
        twist.linear.x, twist.angular.z = self.velocity
        self._publishers["odom"].publish(odometry)

    def _publish_image(self, header):
        rgb = self.scene.render_image(self.pose)
        if self.camera_fault and (rgb := self.camera_fault(rgb)) is None:
            return
        self._image_time = self.seconds
        self._publishers["camera/camera_info"].publish(build_camera_info_message(CAMERA, header))
        image = build_image_message(add_sensor_noise(rgb, self._rng), header)
        self._publishers["camera/image_raw"].publish(image)
