"""What to read from a source apart from its images, and overrides of its extrinsics."""

import math
from typing import Any, Literal, Optional

import numpy as np
from pydantic import Field

from uncertainty_perception.core.config import Config
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.extrinsics import (
    MAX_OFFSET_M,
    MAX_PITCH,
    MIN_CAMERA_HEIGHT_M,
    OPTICAL_TO_BODY,
    CameraExtrinsics,
    CameraPoseConfig,
    reject_degrees,
)


def _create_override_field(quantity: str, minimum: float, maximum: float) -> Optional[float]:
    description = f"{quantity} If unset, the source's value is used."
    return Field(default=None, ge=minimum, le=maximum, description=description)


def create_bit_depth_field() -> Any:
    description = "Bits that the sensor fills in a 16-bit image, such as 12. 0 expects all 16."
    return Field(default=0, ge=0, le=16, description=description)


class CameraPoseOverrides(Config, frozen=True):
    """Each field that is not None replaces the same field of a source's `CameraPoseConfig`."""

    camera_height: Optional[float] = _create_override_field(
        "Height of the camera above the floor, in meters; 0 turns the ground plane off.",
        0,
        MAX_OFFSET_M,
    )
    camera_pitch: Optional[float] = _create_override_field(
        "Pitch of the camera in radians, down from level.", -MAX_PITCH, MAX_PITCH
    )
    camera_roll: Optional[float] = _create_override_field(
        "Roll of the camera in radians, clockwise as seen from behind.", -math.tau, math.tau
    )
    camera_yaw: Optional[float] = _create_override_field(
        "Yaw of the camera in radians, to the left.", -math.tau, math.tau
    )
    camera_x: Optional[float] = _create_override_field(
        "Offset of the camera ahead of the robot's base, in meters.", -MAX_OFFSET_M, MAX_OFFSET_M
    )
    camera_y: Optional[float] = _create_override_field(
        "Offset of the camera left of the robot's base, in meters.", -MAX_OFFSET_M, MAX_OFFSET_M
    )

    def apply(self, extrinsics: CameraExtrinsics | None) -> CameraExtrinsics | None:
        """Return a source's extrinsics with the overrides, or None if the height is 0 or unknown.

        Raises:
            PerceptionError: The height is too small, or is unknown for a field that needs it.
        """
        values = {name: getattr(self, name) for name in CameraPoseOverrides.get_descriptions()}
        overrides = {name: value for name, value in values.items() if value is not None}
        if not overrides:
            return extrinsics
        names = [name for name in overrides if name != "camera_roll"]
        if names and extrinsics is None and self.camera_height is None:
            raise PerceptionError(
                f"{names[0]} needs camera_height, since the source has no extrinsics"
            )
        pose = convert_to_pose_config(extrinsics) if extrinsics else CameraPoseConfig()
        return convert_to_extrinsics(pose.replace(**overrides))

    def get_roll(self, source_roll: float = 0.0) -> float:
        """Return the roll in radians, which applies even if the height is 0 or unknown."""
        reject_degrees(self.camera_roll or 0)
        return source_roll if self.camera_roll is None else self.camera_roll


class SourceConfig(CameraPoseOverrides, frozen=True):
    """The options that `predict` and replay_node share."""

    topic: str = Field(default="", description="The image topic of a bag that has several.")
    bit_depth: int = create_bit_depth_field()
    depth_topic: str = Field(
        default="", description="A bag's aligned depth image topic, to use as measurements."
    )
    scan_topic: str = Field(
        default="", description="A bag's LaserScan topic, to use as measurements."
    )
    points_topic: str = Field(
        default="", description="A bag's PointCloud2 topic, to use as measurements."
    )
    measurements: Literal["", "depth", "grid", "points", "scan"] = Field(
        default="",
        description="Measurements from a dataset split's ground truth: all of it (depth), or a "
        "simulated sensor (grid, points or scan). Empty for none.",
    )
    base_frame: str = Field(
        default="base_link", min_length=1, description="The robot's level frame in a bag's TF."
    )
    base_height: float = Field(
        default=0.0,
        ge=-MAX_OFFSET_M,
        le=MAX_OFFSET_M,
        description="Height of a bag's base_frame above the floor, in meters.",
    )
    odom_frame: str = Field(
        default="odom", min_length=1, description="The odometry frame in a bag's TF."
    )


def convert_to_extrinsics(pose: CameraPoseConfig) -> CameraExtrinsics | None:
    """Return None for a height of 0, and raise `PerceptionError` for an implausibly small one."""
    if 0 < pose.camera_height < MIN_CAMERA_HEIGHT_M:
        raise PerceptionError(
            f"camera_height is {pose.camera_height:g} m, "
            f"expected 0 or at least {MIN_CAMERA_HEIGHT_M} m"
        )
    return pose.to_extrinsics()


def convert_to_pose_config(extrinsics: CameraExtrinsics) -> CameraPoseConfig:
    """Decompose the rotation into REP 103 angles. This inverts `to_extrinsics`."""
    rotation = np.reshape(extrinsics.rotation, (3, 3)) @ OPTICAL_TO_BODY.T
    cos_pitch = math.hypot(rotation[0, 0], rotation[1, 0])
    if cos_pitch > 1e-3:
        roll = math.atan2(rotation[2, 1], rotation[2, 2])
        yaw = math.atan2(rotation[1, 0], rotation[0, 0])
    else:  # gimbal lock: roll and yaw share one axis
        roll, yaw = 0.0, math.atan2(-rotation[0, 1], rotation[1, 1])
    return CameraPoseConfig(
        camera_height=extrinsics.height,
        camera_x=extrinsics.x,
        camera_y=extrinsics.y,
        camera_roll=roll,
        camera_pitch=math.atan2(-rotation[2, 0], cos_pitch),
        camera_yaw=yaw,
    )
