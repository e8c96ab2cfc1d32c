"""The `baseline` command."""

from pathlib import Path
from typing import Any

import click

from uncertainty_perception.cli import options


@click.command()
@click.argument("source")
@options.create_output_option("Output directory for the new model.")
@click.option(
    "--frames",
    type=click.IntRange(1, 100_000),
    default=1000,
    show_default=True,
    help="Maximum number of frames, sampled evenly. From a live camera, the first ones.",
)
@options.model
@options.device
@options.topic
@options.bit_depth
@options.camera_roll
def baseline(
    source: str, out: Path, frames: int, model: str, device: str, **source_options: Any
) -> None:
    """Copy a model and add a site to its shift baseline, without labels.

    SOURCE is an image, a directory of images, a video, a camera index or a bag.
    """
    from uncertainty_perception.calibration.sites import add_site_baseline
    from uncertainty_perception.io.config import SourceConfig

    config = SourceConfig.from_mapping(source_options, "invalid option")
    summary = add_site_baseline(model, source, config, frames, out, device)
    click.echo(
        f"Wrote {out}. Flagged frames: {summary.not_sure_before} of {summary.frame_count} "
        f"before, and {summary.not_sure_after} now."
    )
    for reason, count in summary.excluded_counts.items():
        click.echo(f"Excluded {count}: {reason}.")
    click.echo("Confidence and intervals are unchanged. With labels, `calibrate` refits those.")
