"""The log message that a GPU could run a bundled model's large counterpart."""

import logging
from functools import cache
from pathlib import Path

from uncertainty_perception.backends.cuda_driver import get_gpu_clock_sum_ghz
from uncertainty_perception.model_format.directory import BUNDLED_MODELS_DIRECTORY

# The estimated `get_gpu_clock_sum_ghz` for 30 Hz, from each model's arithmetic. A Jetson Orin NX
# has 7 and an AGX Orin 21.
MIN_CLOCK_SUMS_GHZ = {"indoor_large": 12, "road_large": 36}

logger = logging.getLogger(__name__)


@cache  # so that a process logs it once
def suggest_large_model(model_directory: Path) -> None:
    """Log the large counterpart of a small bundled model, if the GPU should run it at 30 Hz."""
    name = f"{model_directory.name}_large"
    if model_directory.parent != BUNDLED_MODELS_DIRECTORY or name not in MIN_CLOCK_SUMS_GHZ:
        return
    if get_gpu_clock_sum_ghz() >= MIN_CLOCK_SUMS_GHZ[name]:
        logger.warning("This GPU should run the more accurate model '%s' in real time.", name)
