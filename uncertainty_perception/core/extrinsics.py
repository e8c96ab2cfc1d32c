"""The camera's pose over the ground plane."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from pydantic import Field

from uncertainty_perception.core.config import Config
from uncertainty_perception.core.errors import ExtrinsicsError

# An optical frame has z forward and y down. A body frame has x forward and z up.
OPTICAL_TO_BODY = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
MIN_CAMERA_HEIGHT_M, MAX_OFFSET_M = 0.02, 100.0
MAX_PITCH = 1.571  # straight down, rounded up; most angles in degrees exceed it
MIN_ROLL_TILT = 0.2  # radians from the vertical, below which an image has no upright orientation


class CameraExtrinsics(NamedTuple):
    """The optical frame in the base's footprint frame, whose z = 0 is the ground plane.

    `x`, `y` and `height` are in meters. `rotation` holds a 3×3 matrix in row-major order.
    """

    x: float
    y: float
    height: float
    rotation: tuple[float, ...]

    @classmethod
    def from_angles(
        cls,
        height: float,
        pitch: float = 0.0,
        roll: float = 0.0,
        yaw: float = 0.0,
        x: float = 0.0,
        y: float = 0.0,
    ) -> "CameraExtrinsics":
        """Build extrinsics from REP 103 angles in radians: a positive pitch looks down."""
        reject_degrees(roll, yaw)
        about_x, about_y, about_z = (
            cv2.Rodrigues(axis)[0] for axis in np.diag(np.array([roll, pitch, yaw], float))
        )
        rotation = about_z @ about_y @ about_x @ OPTICAL_TO_BODY
        return cls(float(x), float(y), float(height), tuple(rotation.ravel().tolist()))

    @property
    def matrix(self) -> np.ndarray:
        """(4, 4) transform from the optical frame to the footprint frame."""
        matrix = np.eye(4)
        matrix[:3] = np.column_stack([np.reshape(self.rotation, (3, 3)), self[:3]])
        return matrix

    @property
    def roll(self) -> float:
        """Radians clockwise as seen from behind, and 0 for a camera that looks up or down."""
        up_x, up_y = self.rotation[6:8]
        return math.atan2(-up_x, -up_y) if math.hypot(up_x, up_y) > MIN_ROLL_TILT else 0.0

    def rotate(self, quarter_turns: int) -> "CameraExtrinsics":
        """Return the extrinsics of `np.rot90(image, quarter_turns)`."""
        turn = np.linalg.matrix_power(
            np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]]), quarter_turns % 4
        )
        rotation = np.reshape(self.rotation, (3, 3)) @ turn
        return self._replace(rotation=tuple(rotation.ravel().tolist()))


def get_upright_turns(roll: float) -> int:
    """Return the `k` for which `np.rot90` makes the image of a rolled camera most upright."""
    return -round(roll / (math.pi / 2)) % 4


def reject_degrees(roll: float, yaw: float = 0.0) -> None:
    """Raise `ExtrinsicsError` for a large integer angle, which no mount has in radians."""
    for name, angle, maximum in (("camera_roll", roll, 1), ("camera_yaw", yaw, 3)):
        if abs(angle) > maximum and angle == round(angle):
            raise ExtrinsicsError(
                f"{name} is {angle:g}, expected radians: {angle:g}° is {math.radians(angle):.4f}"
            )


def _create_offset_field(description: str) -> Any:
    return Field(default=0.0, ge=-MAX_OFFSET_M, le=MAX_OFFSET_M, description=description)


def _create_angle_field(description: str, max_angle: float = math.tau) -> Any:
    return Field(default=0.0, ge=-max_angle, le=max_angle, description=description)


class CameraPoseConfig(Config, frozen=True):
    """The camera's pose as users write it, in parameters and in `dataset.yaml`."""

    camera_height: float = Field(
        default=0.0,
        ge=0,
        le=MAX_OFFSET_M,
        description="Height of the camera above the floor, in meters. 0 reads its pose from TF.",
    )
    camera_x: float = _create_offset_field("Offset of the camera ahead of base_frame, in meters.")
    camera_y: float = _create_offset_field("Offset of the camera left of base_frame, in meters.")
    camera_roll: float = _create_angle_field(
        "Roll of the camera in radians, clockwise as seen from behind."
    )
    camera_pitch: float = _create_angle_field(
        "Pitch of the camera in radians, down from level.", MAX_PITCH
    )
    camera_yaw: float = _create_angle_field("Yaw of the camera in radians, to the left.")

    def to_extrinsics(self) -> CameraExtrinsics | None:
        """Return None if `camera_height` is 0."""
        reject_degrees(self.camera_roll)  # which applies without a height too
        if not self.camera_height:
            return None
        angles = self.camera_pitch, self.camera_roll, self.camera_yaw
        return CameraExtrinsics.from_angles(
            self.camera_height, *angles, self.camera_x, self.camera_y
        )


class GroundConfig(CameraPoseConfig, frozen=True):
    """The parameters that perception_node and navigation_node share."""

    base_frame: str = Field(
        default="base_link", min_length=1, description="The robot's level, x-forward TF frame."
    )
    base_height: float = _create_offset_field("Height of base_frame above the floor, in meters.")
    odom_frame: str = Field(
        default="odom", min_length=1, description="The TF frame of the robot's odometry."
    )
    floor_classes: list[str] = Field(
        default=["floor", "floor_mat", "road", "pavement"],
        description="Names of the classes that the robot can drive on.",
    )
    max_scale: float = Field(
        default=1.8,
        gt=1,
        le=100,
        description="Largest unexplained factor between the network's depth and an anchor's.",
    )
    floor_time: float = Field(
        default=2.0,
        gt=0,
        le=600,
        description="Seconds of disagreement with the floor or a sensor that raise not_sure.",
    )

    def get_floor_lookup_table(self, classes: list[str]) -> np.ndarray:
        """Return (256,) bool, true at the index of each floor class."""
        names = {name.lower() for name in self.floor_classes}
        table = np.zeros(256, bool)
        table[: len(classes)] = [name.lower() in names for name in classes]
        return table


def get_overrides(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return those of a node's ground parameters that differ from their defaults."""
    return {
        name: parameters[name]
        for name, default in GroundConfig()
        if parameters.get(name, default) != default
    }
