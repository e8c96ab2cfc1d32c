"""The parameters of perception_node and replay_node."""

from typing import Literal, Union

from pydantic import Field

from uncertainty_perception.core.constants import (
    MAX_SAMPLE_COUNT,
    MAX_THREAD_COUNT,
    DeviceName,
    OutputSize,
)
from uncertainty_perception.core.extrinsics import GroundConfig
from uncertainty_perception.io.config import SourceConfig, create_bit_depth_field


class PerceptionConfig(GroundConfig, frozen=True):
    model: str = Field(
        default="indoor",
        description="The model to run: a bundled model's name, or a model directory.",
    )
    samples: int = Field(
        default=10, ge=1, le=MAX_SAMPLE_COUNT, description="MC-dropout samples per frame."
    )
    device: DeviceName = Field(
        default="auto",
        description="Backend: tensorrt, cuda, torch or cpu. auto takes the first that starts.",
    )
    seed: int = Field(default=0, ge=0, description="Random seed of the dropout masks.")
    image_transport: Literal["raw", "compressed"] = Field(
        default="raw",
        description="Image transport: raw subscribes to image, compressed to image/compressed.",
    )
    bit_depth: int = create_bit_depth_field()
    output_size: OutputSize = Field(
        default="native",
        description="Size of the maps: native is the network's, and image the camera's.",
    )
    thread_count: int = Field(
        default=0,
        ge=0,
        le=MAX_THREAD_COUNT,
        description="The most CPU threads to use. 0 is one for each core, up to four.",
    )
    max_rate: float = Field(
        default=0.0,
        ge=0,
        le=1000,
        description="The most frames to process per second. 0 is no limit.",
    )
    record_directory: str = Field(
        default="",
        description="Where to save frames around alerts and uncertain ones. Empty saves none.",
    )
    record_quota_mb: float = Field(
        default=1000.0,
        ge=0.2,
        le=1e7,
        description="Megabytes that the recording may take. Its oldest frames then make room.",
    )
    autostart: bool = Field(
        default=True, description="Configure and activate the node without a lifecycle manager."
    )


class ReplayConfig(SourceConfig, frozen=True):
    source: Union[str, int] = Field(
        default="",
        description="What to replay: an image, a directory of images, a dataset's split "
        "directory, a video, a camera index or a bag. Empty is a sample image.",
    )
    rate: float = Field(
        default=0.0,
        ge=0,
        le=1000,
        description="Frames published per second. 0 is the source's own rate.",
    )
    loop: bool = Field(default=True, description="Restart the source when it ends.")
    degrade: bool = Field(
        default=False,
        description="Cycle through simulated camera faults. It can change while the node runs.",
    )
    fx: float = Field(
        default=0.0,
        ge=0,
        le=1e6,
        description="Focal length in pixels, which replaces the source's intrinsics. 0 keeps them.",
    )
    frame_id: str = Field(
        default="camera_optical_frame", description="The optical TF frame of the published images."
    )
