"""Measures each command's duration and peak memory, on a small input and on a 10× larger one."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import click
import cv2
import numpy as np
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore

from uncertainty_perception.cli import options
from uncertainty_perception.io.image_files import list_images

FRAME_COUNT, IMAGE_COUNT = 150, 20
COMMANDS = {
    "help": "--help",
    "predict-video": "predict video.avi --out out",
    "predict-bag": "predict bag --out out",
    "baseline": "baseline video.avi --out out",
    "evaluate": "evaluate set --out out",
    "train": "train set --model indoor --freeze --out out",
}


def write_inputs(dataset: Path, directory: Path, scale: int) -> None:
    """Write a dataset, a video and a bag to `directory`, from the training images only."""
    image_paths = list_images(dataset / "train/images")
    for split, step, count in (
        ("train", 1, scale * IMAGE_COUNT),
        ("val", -1, scale * IMAGE_COUNT // 4),
    ):
        for image_path in image_paths[::step][:count]:
            for path in (dataset / "train").glob(f"*/{image_path.stem}.*"):
                (directory / "set" / split / path.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, directory / "set" / split / path.parent.name)
    shutil.copytree(directory / "set/train", directory / "set/test")
    shutil.copy(dataset / "dataset.yaml", directory / "set")

    store, message_type = get_typestore(Stores.ROS2_JAZZY), "sensor_msgs/msg/CompressedImage"
    header = store.types["std_msgs/msg/Header"](None, "camera")
    size = cv2.imread(str(image_paths[0])).shape[1::-1]
    video = cv2.VideoWriter(str(directory / "video.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 30, size)
    with Writer(directory / "bag", version=8) as bag:
        connection = bag.add_connection("/image/compressed", message_type, typestore=store)
        for index, path in enumerate(islice(cycle(image_paths), scale * FRAME_COUNT)):
            stamped = replace(header, stamp=store.types["builtin_interfaces/msg/Time"](index, 0))
            message = store.types[message_type](stamped, "", np.fromfile(path, np.uint8))
            bag.write(connection, index * 10**9, store.serialize_cdr(message, message_type))
            video.write(cv2.imread(str(path)))
    video.release()


def measure_command(arguments: str, directory: Path) -> str:
    """Run the command line tool in `directory`, and return its formatted duration and peak RSS."""
    command, start_time = [sys.executable, "-m", "uncertainty_perception"], time.monotonic()
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(
            command + arguments.split(), cwd=directory, stdout=log, stderr=log
        )
    _, exit_status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - start_time
    if exit_status:
        raise click.ClickException((directory / "log").read_text()[-500:])
    shutil.rmtree(directory / "out", ignore_errors=True)
    return f"{seconds:9.2f} s{usage.ru_maxrss * 1.024e-3:6.0f} MB"


@click.command()
@options.dataset
@click.argument("names", nargs=-1, type=click.Choice(list(COMMANDS)))
def main(dataset: Path, names: tuple[str, ...]) -> None:
    """DATASET is NYUv2. Without NAMES, every command is run."""
    with tempfile.TemporaryDirectory() as working_directory:
        directories = {scale: Path(working_directory) / str(scale) for scale in (1, 10)}
        for scale, directory in directories.items():
            write_inputs(dataset, directory, scale)
        click.echo(f"{FRAME_COUNT} frames or {IMAGE_COUNT} images, and ten times that")
        for name in names or COMMANDS:
            results = (
                measure_command(COMMANDS[name], directory) for directory in directories.values()
            )
            click.echo(f"{name:<14}" + "".join(results))


if __name__ == "__main__":
    main()
