"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from uncertainty_perception.core.constants import DEVICE_NAMES

Decorator = Callable[[Any], Any]


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the options in this order."""
    return lambda command: reduce(lambda result, add: add(result), reversed(decorators), command)


def create_output_option(help_text: str, required: bool = True) -> Decorator:
    """Return the `--out` option."""
    return click.option("--out", type=click.Path(path_type=Path), required=required, help=help_text)


model = click.option(
    "--model",
    default="indoor",
    show_default=True,
    help="A bundled model's name, or a model directory.",
)
samples = click.option(
    "--samples", default=10, show_default=True, help="MC-dropout samples per frame."
)
device = click.option(
    "--device",
    type=click.Choice(DEVICE_NAMES),
    default="auto",
    show_default=True,
    help="The backend that runs the model.",
)
thread_count = click.option(
    "--thread-count",
    default=0,
    help="The most CPU threads to use.  [default: one for each core, up to 4]",
)
seed = click.option(
    "--seed", type=click.IntRange(0, 2**32), default=0, show_default=True, help="Random seed."
)
size = click.option(
    "--size",
    type=click.IntRange(1, 8000),
    nargs=2,
    metavar="WIDTH HEIGHT",
    default=(640, 480),
    help="The camera's image size in pixels.  [default: 640 480]",
)
topic = click.option("--topic", default="", help="The image topic of a bag that has several.")
bit_depth = click.option(
    "--bit-depth",
    type=click.IntRange(0, 16),
    default=0,
    help="Bits that the sensor fills in a 16-bit image, such as 12.  [default: all 16]",
)
fx = click.option(
    "--fx",
    type=click.FloatRange(0, 1e6, min_open=True),
    help="Focal length in pixels. It replaces the source's intrinsics.",
)
dataset = click.argument("dataset", type=click.Path(exists=True, file_okay=False, path_type=Path))
label_calibration = click.option(
    "--label-calibration",
    type=click.Choice(["temperature", "vector", "histogram", "isotonic", "none"]),
    default="temperature",
    show_default=True,
    help="Calibration method for the segmentation confidence.",
)
depth_calibration = click.option(
    "--depth-calibration",
    type=click.Choice(["conformal", "scaling", "none"]),
    default="conformal",
    show_default=True,
    help="Calibration method for the depth intervals.",
)
# These options are named after fields of `io.config.SourceConfig`, which validates them.
camera_roll = click.option(
    "--camera-roll",
    type=float,
    help="Camera roll in radians, clockwise from behind.  [default: the source's, or 0]",
)
camera_pose = combine_options(
    click.option(
        "--camera-height",
        type=float,
        help="Camera height above the floor in meters; 0 turns the ground plane off.  "
        "[default: the source's]",
    ),
    click.option(
        "--camera-pitch",
        type=float,
        help="Camera pitch in radians, down from level.  [default: the source's, or 0]",
    ),
    camera_roll,
)
robot_frames = combine_options(
    click.option(
        "--base-frame",
        default="base_link",
        show_default=True,
        help="The robot's level frame in a bag's TF.",
    ),
    click.option(
        "--base-height",
        default=0.0,
        show_default=True,
        help="Height of that frame above the floor, in meters.",
    ),
    click.option(
        "--odom-frame", default="odom", show_default=True, help="The odometry frame in a bag's TF."
    ),
)
