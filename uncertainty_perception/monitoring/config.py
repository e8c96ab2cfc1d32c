"""The parameters of monitor_node."""

from pydantic import Field

from uncertainty_perception.core.config import Config
from uncertainty_perception.core.constants import SHIFT_THRESHOLD

MAX_SECONDS = 600


class MonitorConfig(Config, frozen=True):
    shift_limit: float = Field(
        default=SHIFT_THRESHOLD,
        gt=0,
        le=100,
        description="Shift score above which a frame is out of distribution.",
    )
    trigger_frames: int = Field(
        default=2,
        ge=1,
        le=100,
        description="N: not_sure rises when N of the last 2N-1 frames exceed shift_limit.",
    )
    drift_time: float = Field(
        default=2.0,
        gt=0,
        le=MAX_SECONDS,
        description="Seconds with a shift score at shift_limit that raise not_sure.",
    )
    release_time: float = Field(
        default=0.5,
        ge=0,
        le=MAX_SECONDS,
        description="Seconds of in-distribution frames that clear not_sure.",
    )
    timeout: float = Field(
        default=0.6,
        gt=0,
        le=MAX_SECONDS,
        description="Seconds without a frame that raise not_sure.",
    )
    max_age: float = Field(
        default=0.6,
        ge=0,
        le=MAX_SECONDS,
        description="Seconds between a result's stamp and now that raise not_sure. 0 disables it.",
    )
    freeze_time: float = Field(
        default=0.6,
        ge=0,
        le=MAX_SECONDS,
        description="Seconds of identical images that raise not_sure. 0 disables it.",
    )
