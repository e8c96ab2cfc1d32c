"""The properties of a model that are fixed before training."""

from typing import Literal, Optional

from pydantic import Field

from uncertainty_perception.core.camera import PinholeIntrinsics
from uncertainty_perception.core.config import Config

Likelihood = Literal["laplace", "gaussian"]
MAP_STRIDE = 2  # input pixels along each side of a map pixel


class Preprocessing(Config, frozen=True):
    """Images keep their aspect ratio and are resized to about `pixel_count` pixels.

    A backbone that takes one size only gets them stretched to `fixed_size`: width, height.
    """

    pixel_count: int = Field(default=320 * 240, ge=64 * 64)
    size_divisor: int = Field(default=16, gt=0)
    fixed_size: Optional[tuple[int, int]] = None
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)


class Architecture(Config, frozen=True):
    """With `use_hub_weights`, the weights file excludes the backbone, except for its adapters."""

    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    use_hub_weights: bool = False
    channels: int = Field(default=128, gt=0)
    stride: int = Field(default=8, gt=0)
    segmentation_width: int = Field(default=64, gt=0)
    depth_width: int = Field(default=32, gt=0)
    # The decoder of a vision transformer.
    token_width: int = Field(default=192, gt=0)
    token_blocks: int = Field(default=3, ge=0)
    batch_norm: bool = True
    adapter_rank: int = Field(default=0, ge=0)  # of the backbone's low-rank adapters; 0 for none
    degradation_head_width: int = Field(default=0, ge=0)  # 0 for no such head
    has_spectrum_inputs: bool = False  # whether the degradation head also reads the image
    has_row_inputs: bool = False  # whether the depth heads know each cell's row in the image
    upsampler_width: int = Field(default=0, ge=0)  # 0 for bilinear upsampling

    @property
    def upsampling_factor(self) -> int:
        """The number of map pixels along each side of a grid cell."""
        return max(self.stride // MAP_STRIDE, 1)


class Method(Config, frozen=True):
    """The sources of the model's uncertainty."""

    aleatoric: Literal["heteroscedastic", "homoscedastic", "none"] = "heteroscedastic"
    likelihood: Likelihood = "laplace"
    dropout: float = Field(default=0.25, ge=0, lt=1)
    trunk_dropout: float = Field(default=0.0, ge=0, lt=1)
    member_count: int = Field(default=1, ge=1, le=16)
    ensemble: Literal["heads", "networks"] = "heads"

    def get_samples_per_member(self, samples: int) -> int:
        """Return the mask count per member that gives at least `samples` samples in total."""
        return -(-samples // self.member_count) if self.dropout or self.trunk_dropout else 1


class ModelSpec(Config, frozen=True):
    """A model has labels if it has classes, and depth if it has a training camera.

    Attributes:
        is_imported: The graph holds a user's network, and there are no weights beside it.
        has_relative_depth: The depth has a guessed scale until range fusion anchors it.
    """

    classes: list[str]
    training_camera: Optional[PinholeIntrinsics] = None
    preprocessing: Preprocessing = Preprocessing()
    architecture: Architecture = Architecture()
    method: Method = Method()
    is_imported: bool = False
    has_relative_depth: bool = False

    @property
    def has_degradation_head(self) -> bool:
        return self.architecture.degradation_head_width > 0
