"""The `predict` command."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from uncertainty_perception.cli import options
from uncertainty_perception.core.errors import PerceptionError

ASSUMED_CAMERA_NOTICE = (
    "Depth assumes the training camera's field of view, with wider intervals. "
    "Give --fx for your own."
)


@click.command()
@click.argument("source")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="Output directory for scores.csv, maps/ and dashboards/.",
)
@click.option("--maps/--no-maps", default=True, help="Write each frame's arrays.")
@click.option("--dashboards/--no-dashboards", default=True, help="Write each frame's dashboard.")
@click.option("--frames", type=click.IntRange(min=1), help="Stop after this many frames.")
@click.option(
    "--stride", type=click.IntRange(1, 10**9), default=1, help="Take one of every this many frames."
)
@options.model
@options.samples
@options.device
@options.thread_count
@options.seed
@options.topic
@options.bit_depth
@options.fx
@options.camera_pose
@options.robot_frames
@click.option("--depth-topic", default="", help="A bag's aligned depth image topic to fuse.")
@click.option("--scan-topic", default="", help="A bag's LaserScan topic to fuse.")
@click.option("--points-topic", default="", help="A bag's PointCloud2 topic to fuse.")
@click.option(
    "--measurements",
    type=click.Choice(["depth", "grid", "points", "scan"]),
    help="Fuse a dataset split's ground truth: all of it (depth), or a simulated sensor.",
)
def predict(
    source: str,
    out: Path,
    maps: bool,
    dashboards: bool,
    frames: int | None,
    stride: int,
    model: str,
    samples: int,
    device: str,
    thread_count: int,
    seed: int,
    fx: float | None,
    **source_options: Any,
) -> None:
    """Write maps, dashboards and a table of scores, without ROS.

    SOURCE is an image, a directory of images, a dataset's split directory, a video, a camera
    index or a bag.
    """
    from itertools import islice

    from tqdm import tqdm

    from uncertainty_perception.cli.result_writer import ResultWriter
    from uncertainty_perception.data.sources import open_source_with_context
    from uncertainty_perception.inference.arguments import validate_focal_lengths
    from uncertainty_perception.inference.estimator import Estimator
    from uncertainty_perception.io.config import SourceConfig
    from uncertainty_perception.io.sources import validate_source

    if not source:
        raise PerceptionError("SOURCE is empty")
    validate_focal_lengths(fx, None)
    values = {name: value for name, value in source_options.items() if value is not None}
    config = SourceConfig.from_mapping(values, "invalid option")
    frame_source = open_source_with_context(source, config, seed)
    validate_source(frame_source, source, fx)
    estimator = Estimator(model, samples, device, seed, thread_count=thread_count)
    frame_count = frame_source.frame_count and -(-frame_source.frame_count // stride)
    total = min(filter(None, (frame_count, frames)), default=None)
    error_messages, camera_notice = [], ""
    with closing(ResultWriter(out, estimator.manifest, maps, dashboards)) as writer:
        selected_frames = islice(islice(frame_source.frames(), None, None, stride), frames)
        for frame in tqdm(selected_frames, total=total, unit="frame", disable=None):
            if not frame_source.is_sequence:
                estimator.reset()
            try:
                rgb, camera, intrinsics_error = frame.read().with_focal_length(fx)
                context = frame.read_context()._replace(timestamp=frame.timestamp)
                prediction = estimator.predict(rgb, camera, context)
            except PerceptionError as error:
                error_messages.append(str(error))
                writer.add_failure(frame, str(error))
                continue
            if camera is None and prediction.depth:
                reason = intrinsics_error and f"Ignoring the CameraInfo: {intrinsics_error}. "
                camera_notice = reason + ASSUMED_CAMERA_NOTICE
            writer.add(frame, rgb, prediction)
    click.echo(
        f"{writer.frame_count} frames on {estimator.device}, "
        f"{writer.not_sure_count} not sure: {out}"
    )
    if camera_notice:
        click.echo(camera_notice)
    if error_messages:
        raise PerceptionError(f"{len(error_messages)} of them failed, first: {error_messages[0]}")
