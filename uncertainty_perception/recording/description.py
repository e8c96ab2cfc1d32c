"""Keeps a recording's dataset.yaml true of all of its frames."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

from uncertainty_perception.core.camera import INTRINSICS_TOLERANCE
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import write_file_atomically
from uncertainty_perception.data.dataset_config import DATASET_CONFIG_FILENAME
from uncertainty_perception.data.dataset_writer import (
    EXTRINSICS_TOLERANCE,
    METERS_PER_UNIT,
    describe_camera,
    describe_extrinsics,
)
from uncertainty_perception.recording.frame_selection import RecordedFrame


def update_description(root: Path, classes: list[str], frame: RecordedFrame) -> None:
    """Add what `frame` tells about the camera. Other keys stay as a user may have edited them.

    Raises:
        PerceptionError: The earlier frames have other classes or other intrinsics.
    """
    path = root / DATASET_CONFIG_FILENAME
    stored: dict[str, Any] = yaml.safe_load(path.read_bytes()) if path.exists() else {}
    values: dict[str, Any] = {"classes": classes, "depth_scale": METERS_PER_UNIT} | stored
    if values["classes"] != classes:
        raise PerceptionError(f"{path} has the classes of another model")
    if frame.camera:
        camera = describe_camera(frame.camera)
        earlier = values.setdefault("camera", camera)
        difference = max(abs(earlier[name] - camera[name]) for name in ("fx", "fy", "cx", "cy"))
        if difference > INTRINSICS_TOLERANCE * frame.camera.fx:
            raise PerceptionError(f"{path} has the intrinsics {earlier}, and the camera {camera}")
    pose = {"camera_height": 0.0, "camera_roll": frame.context.roll}
    if frame.context.extrinsics:
        pose = describe_extrinsics(frame.context.extrinsics)
    if any(pose.values()):
        earlier = values.setdefault("extrinsics", pose)
        changes = [value - earlier.get(name, 0) for name, value in pose.items()]
        if frame.context.extrinsics and np.abs(changes).max() > EXTRINSICS_TOLERANCE:
            # The camera moves, so no ground plane holds for every frame.
            values["extrinsics"] = earlier | {"camera_height": 0.0}
    if values != stored:
        write_file_atomically(path, yaml.safe_dump(values).encode())
