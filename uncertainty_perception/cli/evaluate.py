"""The `evaluate` command."""

from functools import partial
from pathlib import Path

import click

from uncertainty_perception.cli import options
from uncertainty_perception.cli.metrics_table import print_metrics
from uncertainty_perception.core.errors import require_dependency

DEFAULT_SHIFT_IMAGE_COUNT = 40
# The library depends on a second build of OpenCV, which would replace the one in use.
SHIFT_INSTALL_HINT = "pip install numba && pip install --no-deps imagecorruptions-imaug"


@click.command()
@options.dataset
@options.create_output_option("Output directory for metrics.json and report.html.")
@click.option(
    "--split",
    type=click.Choice(["test", "val", "train"]),
    help="The split to evaluate.  [default: test, or val if there is no test]",
)
@options.camera_pose
@click.option(
    "--measurements",
    type=click.Choice(["grid", "points", "scan"]),
    help="Fuse a sensor simulated from ground truth with 2 % noise: an 8×8 grid, 200 random "
    "points, or a planar scan 0.2 m above the floor.",
)
@click.option(
    "--shift",
    is_flag=True,
    help="Also evaluate under corruptions and benign perturbations, without anchors.",
)
@click.option(
    "--pictures",
    type=click.IntRange(min=1),
    help=f"With --shift: the number of images to corrupt.  [default: {DEFAULT_SHIFT_IMAGE_COUNT}]",
)
@click.option(
    "--severity",
    type=click.IntRange(1, 5),
    multiple=True,
    help="With --shift: a corruption severity. Repeat it for several.  [default: 1 to 5]",
)
@options.model
@options.samples
@options.device
@options.seed
def evaluate(
    dataset: Path,
    out: Path,
    split: str | None,
    measurements: str | None,
    shift: bool,
    pictures: int | None,
    severity: tuple[int, ...],
    model: str,
    samples: int,
    device: str,
    seed: int,
    **camera_pose: float | None,
) -> None:
    """Write accuracy and calibration metrics, and an HTML report."""
    from uncertainty_perception.core.filesystem import create_directory_atomically
    from uncertainty_perception.data.dataset import open_split
    from uncertainty_perception.data.simulated_sensors import validate_sensor
    from uncertainty_perception.inference.estimator import Estimator
    from uncertainty_perception.io.config import CameraPoseOverrides

    with require_dependency("the report", "pip install matplotlib jinja2"):
        from uncertainty_perception.evaluation.report import write_report
    if shift:
        with require_dependency("--shift", SHIFT_INSTALL_HINT):
            from uncertainty_perception.evaluation.robustness import evaluate_robustness
    elif pictures or severity:
        raise click.UsageError("--pictures and --severity are for --shift")
    overrides = CameraPoseOverrides.from_mapping(camera_pose, "invalid option")

    with create_directory_atomically(out) as directory:
        estimator = Estimator(model, samples, device, seed)
        split = split or ("test" if (dataset / "test").is_dir() else "val")
        examples = open_split(dataset, split).override_extrinsics(overrides)
        if measurements:
            validate_sensor(measurements, examples)
        examples = examples.filter_tasks(estimator.manifest.spec)
        examples.validate_and_count_classes()
        evaluate_shift = None
        if shift:
            image_count = pictures or DEFAULT_SHIFT_IMAGE_COUNT
            severities = sorted(set(severity or range(1, 6)))
            evaluate_shift = partial(
                evaluate_robustness, estimator, examples, image_count, severities, seed
            )
        results = write_report(
            estimator, Path(model).name, examples, directory, evaluate_shift, measurements, seed
        )
    click.echo(f"Wrote {out / 'report.html'} and metrics.json, from {len(examples)} images:")
    print_metrics(**{split: results})
    for anchor, fraction in results.get("anchors", {}).items():
        if fraction:
            click.echo(f"Anchored by {anchor} on {100 * fraction:.0f} % of the images.")
    if shift:
        click.echo(f"Under shift, on {results['shift']['pictures']} images:")
        print_metrics(**results["shift"]["summary"])
