"""The `train` command."""

from pathlib import Path
from typing import Any

import click

from uncertainty_perception.cli import options
from uncertainty_perception.cli.metrics_table import print_metrics
from uncertainty_perception.core.errors import require_dependency

DEFAULT_DROPOUT, TRUNK_DROPOUT = 0.25, 0.02
ARCHITECTURE_OPTIONS = (
    "backbone",
    "stride",
    "channels",
    "token_width",
    "depth_width",
    "upsampler_width",
    "adapter_rank",
)


@click.command()
@click.argument(
    "datasets",
    metavar="DATASET...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@options.create_output_option("The new model's directory.")
@click.option("--model", help="A model to start from. It sets the network's and method's defaults.")
@click.option("--backbone", help="Or a timm backbone.  [default: MobileNetV4-small]")
@click.option("--teacher", help="A larger model, whose predictions and features are also targets.")
@click.option(
    "--unlabeled",
    "unlabeled_sources",
    metavar="SOURCE",
    multiple=True,
    help="Clean images of other scenes and cameras, which the alarm must accept and which "
    "--teacher labels. Repeatable.",
)
@click.option(
    "--unlabeled-fraction",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="The fraction of each batch that is unlabeled, with --teacher.  [default: 0.75]",
)
@click.option(
    "--freeze/--no-freeze",
    default=None,
    help="Train only the heads and their decoder.  [default: for a vision transformer]",
)
@click.option(
    "--adapter-rank",
    type=click.IntRange(0, 256),
    help="Tune a vision transformer with low-rank adapters of this rank. 0 for none.",
)
@click.option(
    "--epochs",
    type=click.IntRange(min=0),
    help="Passes over the labeled images. With 0, --model keeps its network, and only its "
    "degradation head, calibration and baseline are refitted.  [default: 150; frozen, 25]",
)
@click.option(
    "--minutes",
    type=click.FloatRange(min=0, min_open=True),
    help="Or fit the learning rate schedule into this much time.",
)
@click.option("--batch-size", type=click.IntRange(2, 4096), help="Images per step.  [default: 8]")
@click.option(
    "--learning-rate",
    type=click.FloatRange(0, 1, min_open=True),
    help="The peak for the decoder and the heads.  [default: 0.002]",
)
@click.option(
    "--sky-class",
    metavar="NAME",
    help="A class that gets a depth of 100 m, since range sensors do not measure it.",
)
@click.option(
    "--weights-only",
    is_flag=True,
    help="Skip the graph, the calibration and the alarm, which a teacher does not need.",
)
@click.option(
    "--crop",
    type=click.FloatRange(0.25, 1),
    help="Train on crops with this fraction of an image's sides.  [default: 1]",
)
@click.option(
    "--size",
    type=click.IntRange(64, 2048),
    nargs=2,
    metavar="WIDTH HEIGHT",
    help="Images are resized to this many pixels.  [default: 320 240; a transformer, 448 336]",
)
@click.option(
    "--stride",
    type=click.Choice(["4", "8", "16"]),
    help="Pixels per side of a grid cell of the heads.  [default: 8]",
)
@click.option(
    "--channels",
    type=click.IntRange(8, 1024),
    help="Features per grid cell.  [default: 128; a transformer, 96]",
)
@click.option(
    "--token-width",
    type=click.IntRange(8, 1024),
    help="Features per token in a transformer's decoder.  [default: 192]",
)
@click.option(
    "--depth-width",
    type=click.IntRange(4, 1024),
    help="Hidden units of the depth head.  [default: 32]",
)
@click.option(
    "--upsampler-width",
    type=click.IntRange(0, 1024),
    help="Hidden units of the edge-aware upsampler. 0 upsamples bilinearly.  [default: 48]",
)
@click.option(
    "--uncertainty",
    type=click.Choice(["both", "aleatoric", "epistemic", "none"]),
    help="The types of uncertainty that the network outputs.  [default: both]",
)
@click.option(
    "--aleatoric",
    type=click.Choice(["heteroscedastic", "homoscedastic"]),
    help="A variance for each pixel, or one for each task.  [default: heteroscedastic]",
)
@click.option(
    "--likelihood",
    type=click.Choice(["laplace", "gaussian"]),
    help="Of the error in log depth.  [default: gaussian]",
)
@click.option(
    "--dropout",
    type=click.FloatRange(0, 0.9),
    help=f"The fraction of channels that a head drops.  [default: {DEFAULT_DROPOUT}]",
)
@click.option(
    "--dropout-in",
    type=click.Choice(["heads", "network"]),
    help="Through the network, every sample is a full pass.  [default: heads]",
)
@click.option(
    "--members",
    type=click.IntRange(1, 16),
    help="The ensemble's size. Add --dropout 0 for members without dropout.  [default: 1]",
)
@click.option(
    "--ensemble",
    type=click.Choice(["heads", "networks"]),
    help="Heads on one trunk, or separate networks.  [default: heads]",
)
@click.option(
    "--adversarial",
    type=click.FloatRange(0, 64),
    help="Also train on images perturbed by this many of 255 levels along the gradient's sign.",
)
@click.option(
    "--unfamiliar",
    metavar="SOURCE",
    help="Out-of-distribution images, which the alarm must flag.",
)
@options.label_calibration
@options.depth_calibration
@click.option(
    "--views",
    "augmentation_count",
    type=click.IntRange(1, 100),
    help="Augmentations per image that a frozen transformer caches on a CPU.  [default: 4]",
)
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep decoded images, pseudo-labels and features in this directory, for later runs.",
)
@options.seed
def train(
    datasets: tuple[Path, ...],
    out: Path,
    model: str | None,
    teacher: str | None,
    unlabeled_sources: tuple[str, ...],
    unfamiliar: str | None,
    cache: Path | None,
    weights_only: bool,
    **other_options: Any,
) -> None:
    """Train, calibrate, fit the shift baseline and export.

    Each DATASET holds dataset.yaml, train/ and optionally val/, with depth, labels or both. The
    same command resumes an interrupted run.
    """
    values = {name: value for name, value in other_options.items() if value is not None}
    method = parse_method_options(values)
    architecture = _pop_options(values, *ARCHITECTURE_OPTIONS)
    size = values.pop("size", None)
    if "unlabeled_fraction" in values and not (teacher and unlabeled_sources):
        raise click.UsageError("--unlabeled-fraction needs --teacher and --unlabeled")
    if weights_only and (unfamiliar or (unlabeled_sources and not teacher)):
        option = "--unfamiliar" if unfamiliar else "--unlabeled without --teacher"
        raise click.UsageError(f"{option} only fits the alarm, which --weights-only skips")
    with require_dependency("training", "install the extra [train]"):
        from uncertainty_perception.training.pipeline import train_model

    manifest = train_model(
        datasets,
        out,
        model,
        teacher=teacher,
        unlabeled_sources=unlabeled_sources,
        ood_source=unfamiliar,
        cache_directory=cache,
        weights_only=weights_only,
        method=method,
        architecture=architecture,
        preprocessing={"pixel_count": size[0] * size[1]} if size else {},
        training_config=values,
    )
    calibration_note = "without calibration" if weights_only else "which also calibrated it"
    click.echo(f"Wrote {out}. On val, {calibration_note}:")
    print_metrics(val=manifest.metrics["val"])


def _pop_options(values: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: values.pop(name) for name in names if name in values}


def parse_method_options(values: dict[str, Any]) -> dict[str, Any]:
    """Remove the method's options from `values`, and return them as overrides of `Method`."""
    uncertainty = values.pop("uncertainty", None)
    aleatoric = _pop_options(values, "aleatoric")
    epistemic = _pop_options(values, "dropout", "dropout_in", "members", "ensemble")
    for required, overrides in (("aleatoric", aleatoric), ("epistemic", epistemic)):
        if uncertainty not in (None, "both", required) and overrides:
            option = next(iter(overrides)).replace("_", "-")
            raise click.UsageError(
                f"--{option} is for {required} uncertainty, but --uncertainty is '{uncertainty}'"
            )
    member_count = epistemic.get("members", 1)
    if "ensemble" in epistemic and member_count == 1:
        raise click.UsageError("--ensemble needs --members 2 or more")
    if "dropout_in" in epistemic:
        epistemic["trunk_dropout"] = TRUNK_DROPOUT * (epistemic.pop("dropout_in") == "network")
    if uncertainty in ("both", "epistemic"):
        epistemic.setdefault("dropout", DEFAULT_DROPOUT)
        if not (epistemic["dropout"] or epistemic.get("trunk_dropout") or member_count > 1):
            raise click.UsageError("epistemic uncertainty needs --dropout above 0, or --members")
    elif uncertainty:
        epistemic = {"dropout": 0, "trunk_dropout": 0, "members": 1}
    if uncertainty:
        has_aleatoric = uncertainty in ("both", "aleatoric")
        aleatoric.setdefault("aleatoric", "heteroscedastic" if has_aleatoric else "none")
    if "members" in epistemic:
        epistemic["member_count"] = epistemic.pop("members")
    return aleatoric | epistemic | _pop_options(values, "likelihood")
