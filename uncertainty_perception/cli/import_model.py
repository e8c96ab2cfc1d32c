"""The `import` command."""

from pathlib import Path
from typing import Any

import click

from uncertainty_perception.cli import options
from uncertainty_perception.cli.metrics_table import print_metrics
from uncertainty_perception.core.errors import require_dependency


@click.command("import")
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("dataset")
@options.create_output_option("Output directory for the new model.")
@click.option(
    "--task",
    type=click.Choice(["segmentation", "depth"]),
    help="What the network predicts.  [default: from its output]",
)
@click.option(
    "--mean",
    type=float,
    nargs=3,
    metavar="R G B",
    help="Subtracted from the image, on the 0 to 1 scale.  [default: 0.485 0.456 0.406]",
)
@click.option(
    "--std",
    type=float,
    nargs=3,
    metavar="R G B",
    help="Divides the image after that.  [default: 0.229 0.224 0.225]",
)
@click.option("--bgr", is_flag=True, help="The network takes blue as its first channel.")
@click.option(
    "--size",
    type=int,
    nargs=2,
    metavar="WIDTH HEIGHT",
    help="The input size, if the graph leaves it open.  [default: the images']",
)
@click.option(
    "--layout",
    type=click.Choice(["nchw", "nhwc"]),
    help="The input's axes, if the graph leaves them open.",
)
@click.option("--output", help="The name of the output, in a graph that has several.")
@click.option(
    "--classes",
    callback=lambda _, __, text: text and [name.strip() for name in text.split(",")],
    help="Comma-separated class names, in the network's order.  [default: the dataset's]",
)
@click.option(
    "--depth-type",
    type=click.Choice(["metric", "relative", "inverse"]),
    help="The last two have no scale, and inverse grows toward the camera.  "
    "[default: from the measured depth]",
)
@click.option("--depth-scale", type=float, help="Meters per unit of metric depth.  [default: 1]")
@options.fx
@click.option(
    "--check/--no-check",
    default=True,
    help="Refuse a normalization or a class order that the ground truth contradicts.",
)
def import_model(model: Path, dataset: str, out: Path, **import_options: Any) -> None:
    """Add calibrated uncertainty and the shift alarm to your own ONNX network.

    DATASET is a dataset. For the alarm alone, it can be a directory of images, a video or a bag.
    """
    with require_dependency("importing a network", "install the extra [train]"):
        from uncertainty_perception.importing import pipeline

    given = {name: value for name, value in import_options.items() if value not in (None, "")}
    manifest = pipeline.import_model(model, dataset, out, **given)
    spec = manifest.spec
    assert spec.preprocessing.fixed_size
    width, height = spec.preprocessing.fixed_size
    depth = "relative depth" if spec.has_relative_depth else "metric depth"
    click.echo(
        f"Wrote {out}: {f'{len(spec.classes)} classes' if spec.classes else depth}, "
        f"from an input of {width}×{height}."
    )
    if spec.has_relative_depth:
        click.echo("It is metric only with the camera's height or a range sensor, else not sure.")
    if manifest.is_calibrated:
        click.echo("On the calibration images:")
        print_metrics(**manifest.metrics)
    else:
        click.echo("Its confidence is uncalibrated: with ground truth, run `calibrate`.")
