"""Constants that several packages share."""

from typing import Literal, get_args

IGNORE_INDEX = 255  # the label of a pixel that has no class
MAX_SAMPLE_COUNT, MAX_THREAD_COUNT = 256, 256
SHIFT_THRESHOLD = 1.0  # a frame with a higher shift score is out of distribution
TOO_CLOSE_DEPTH_M = 0.2  # stands for a range sensor's -Inf (REP 117)
MAX_INTERVAL_FACTOR = 100.0  # to each side of a depth. A pixel that reaches it has no depth

OutputSize = Literal["native", "image"]
DeviceName = Literal["auto", "tensorrt", "cuda", "torch", "cpu"]
DEVICE_NAMES: tuple[str, ...] = get_args(DeviceName)
# An image is blank if its gray levels have a lower standard deviation, as a fraction of full scale.
MIN_CONTRAST = 0.04
