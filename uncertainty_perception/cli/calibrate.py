"""The `calibrate` command."""

from pathlib import Path

import click

from uncertainty_perception.cli import options
from uncertainty_perception.cli.metrics_table import print_metrics


@click.command()
@options.dataset
@options.create_output_option("Output directory for the new model.")
@options.model
@options.label_calibration
@options.depth_calibration
@options.camera_pose
@options.device
def calibrate(
    dataset: Path,
    out: Path,
    model: str,
    label_calibration: str,
    depth_calibration: str,
    device: str,
    **camera_pose: float | None,
) -> None:
    """Copy a model, with its calibration refitted on DATASET's val split.

    A task without ground truth in DATASET keeps its calibration. With extrinsics, the intervals
    of depth that the ground plane anchors are calibrated too.
    """
    from uncertainty_perception.calibration.recalibration import recalibrate_model
    from uncertainty_perception.io.config import CameraPoseOverrides

    overrides = CameraPoseOverrides.from_mapping(camera_pose, "invalid option")
    unanchored, anchored = recalibrate_model(
        model, dataset, out, label_calibration, depth_calibration, device, overrides
    )
    click.echo(f"Wrote {out}. On val, the calibration split:")
    print_metrics(**unanchored._asdict())
    if anchored:
        click.echo("Anchored to the ground plane:")
        print_metrics(**anchored._asdict())
