"""The schema of a dataset's dataset.yaml."""

from pathlib import Path
from typing import Optional

import yaml
from pydantic import Field

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.config import Config
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.extrinsics import MIN_CAMERA_HEIGHT_M, CameraPoseConfig
from uncertainty_perception.io.config import create_bit_depth_field

DATASET_CONFIG_FILENAME = "dataset.yaml"


class DatasetIntrinsics(Config, frozen=True):
    """Intrinsics in pixels, border included. The principal point defaults to the image center."""

    fx: float = Field(gt=0, lt=1e6)
    fy: float = Field(gt=0, lt=1e6)
    cx: Optional[float] = Field(default=None, gt=-1e6, lt=1e6)
    cy: Optional[float] = Field(default=None, gt=-1e6, lt=1e6)
    distortion_model: str = CameraModel.distortion_model
    distortion: tuple[float, ...] = CameraModel.distortion


class DatasetConfig(Config, frozen=True):
    """docs/datasets.md describes each key. `depth_scale` is in meters per stored unit."""

    classes: list[str] = []
    depth_scale: Optional[float] = Field(default=None, gt=0, lt=1e6)
    camera: Optional[DatasetIntrinsics] = None
    bit_depth: int = create_bit_depth_field()
    border: int = Field(default=0, ge=0)
    depth_region: Optional[tuple[int, int, int, int]] = None
    extrinsics: Optional[CameraPoseConfig] = None


def read_dataset_config(root: Path) -> DatasetConfig:
    """Read `root`/dataset.yaml, and raise `PerceptionError` if it is missing or invalid."""
    path = root / DATASET_CONFIG_FILENAME
    if not path.is_file():
        raise PerceptionError(f"{root} is not a dataset: it has no {DATASET_CONFIG_FILENAME}")
    content = path.read_bytes()
    try:
        values = yaml.safe_load(content)
        if isinstance(values, dict) and values.get("classes"):
            # Class names stay strings: YAML would parse `on` as a boolean and `1` as a number.
            values["classes"] = yaml.load(content, yaml.BaseLoader)["classes"]
    except yaml.YAMLError as error:
        raise PerceptionError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    config = DatasetConfig.from_mapping(values, path)
    if config.extrinsics:
        height = values["extrinsics"].get("camera_height")
        if height is None or 0 < config.extrinsics.camera_height < MIN_CAMERA_HEIGHT_M:
            raise PerceptionError(
                f"{path}: extrinsics.camera_height is {'missing' if height is None else height}, "
                f"expected 0 or at least {MIN_CAMERA_HEIGHT_M} m"
            )
    return config
