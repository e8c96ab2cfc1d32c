"""The options of `import`."""

from typing import Literal, NamedTuple, Optional

from pydantic import Field

from uncertainty_perception.core.config import Config
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.model_format.spec import Preprocessing

Task = Literal["segmentation", "depth"]
DepthType = Literal["metric", "relative", "inverse"]


class Normalization(NamedTuple):
    """The network gets (RGB / 255 - `mean`) / `std`, reversed if `is_bgr`."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    is_bgr: bool = False

    def format_options(self) -> str:
        mean, std = (" ".join(f"{value:.4g}" for value in values) for values in self[:2])
        return f"--mean {mean} --std {std}" + " --bgr" * self.is_bgr


class ImportConfig(Config, frozen=True):
    """docs/own_model.md describes each option. None is read from the graph or from the data."""

    task: Optional[Task] = None
    mean: tuple[float, float, float] = Preprocessing().mean
    std: tuple[float, float, float] = Preprocessing().std
    bgr: bool = False
    size: Optional[tuple[int, int]] = None
    layout: Optional[Literal["nchw", "nhwc"]] = None
    output: Optional[str] = None
    classes: list[str] = []
    depth_type: Optional[DepthType] = None
    depth_scale: float = Field(default=1.0, gt=0, lt=1e6)
    fx: Optional[float] = Field(default=None, gt=0, lt=1e6)
    check: bool = True

    def get_normalization(self) -> Normalization:
        """Raise `PerceptionError` for values that are not on the 0 to 1 scale."""
        if not all(0 <= value <= 1 for value in (*self.mean, *self.std)) or 0 in self.std:
            raise PerceptionError(
                f"--mean is {self.mean} and --std is {self.std}, expected values from 0 to 1 "
                "and no --std of 0: divide values on the 0 to 255 scale by 255"
            )
        return Normalization(self.mean, self.std, self.bgr)
