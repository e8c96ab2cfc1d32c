"""The `dataset` command."""

from pathlib import Path
from typing import Any

import click

from uncertainty_perception.cli import options
from uncertainty_perception.core.errors import PerceptionError, require_dependency


@click.command()
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@options.create_output_option("Output directory for the new dataset.")
@options.topic
@click.option("--depth-topic", default="", help="The depth topic of a bag that has several.")
@click.option("--scan-topic", default="", help="A bag's LaserScan topic, as sparse depth.")
@click.option("--points-topic", default="", help="A bag's PointCloud2 topic, as sparse depth.")
@click.option(
    "--interval",
    type=click.FloatRange(0, 3600),
    default=0.2,
    show_default=True,
    help="Seconds between the images that are kept.",
)
@options.bit_depth
@options.fx
@click.option(
    "--intrinsics",
    type=click.FloatRange(0, 1e6, min_open=True),
    nargs=4,
    metavar="FX FY CX CY",
    help="For a directory: its color camera, in pixels.",
)
@click.option(
    "--depth-scale",
    type=click.FloatRange(0, 1e6, min_open=True),
    help="For a directory: meters per unit of depth.  [default: 0.0002 for TUM's, else 0.001]",
)
@click.option("--aligned", is_flag=True, help="Skip the check that depth is aligned with color.")
@click.option(
    "--labels",
    type=click.Path(exists=True, path_type=Path),
    help="For a recording: its masks, as CVAT exports them.",
)
@options.camera_pose
@options.robot_frames
@click.option("--model", hidden=True, expose_value=False)  # every command accepts it
def dataset(
    source: Path,
    out: Path,
    topic: str,
    depth_topic: str,
    interval: float,
    fx: float | None,
    intrinsics: tuple[float, ...] | None,
    depth_scale: float | None,
    aligned: bool,
    labels: Path | None,
    **source_options: Any,
) -> None:
    """Convert a bag, a directory of RGB-D images, or a labeled recording to a dataset.

    A bag's depth is an aligned depth image, a scan or a point cloud. Extrinsics and poses are
    written if its TF has them.
    """
    from uncertainty_perception.data.dataset_config import DATASET_CONFIG_FILENAME
    from uncertainty_perception.data.directory_conversion import convert_directory_to_dataset
    from uncertainty_perception.data.label_import import import_labels
    from uncertainty_perception.io.bag_files import list_storage_files
    from uncertainty_perception.io.config import SourceConfig
    from uncertainty_perception.io.sources import reject_bag_options

    config = SourceConfig.from_mapping(source_options, "invalid option")
    is_bag = not labels and (source.is_file() or list_storage_files(source))
    if (is_bag or labels) and (intrinsics or depth_scale):
        raise PerceptionError("--intrinsics and --depth-scale are for a directory of RGB-D images")
    if not is_bag:
        reject_bag_options(str(source), topic, config.replace(depth_topic=depth_topic))
    if is_bag:
        with require_dependency("reading a bag", "pip install rosbags"):
            from uncertainty_perception.data.bag_conversion import convert_bag_to_dataset
        counts = convert_bag_to_dataset(
            source, out, topic, depth_topic, interval, fx, aligned, config
        )
    elif labels:
        counts = import_labels(source, labels, out)
    elif (source / DATASET_CONFIG_FILENAME).is_file():
        raise PerceptionError(f"{source} is a dataset already: to add masks, give --labels")
    else:
        intrinsics = intrinsics or ((fx, fx) if fx else ())
        counts = convert_directory_to_dataset(
            source, out, intrinsics, depth_scale, interval, config
        )
    click.echo(f"Wrote {out}: " + ", ".join(f"{count} {name}" for name, count in counts.items()))
