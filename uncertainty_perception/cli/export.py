"""The `export` command."""

from pathlib import Path

import click

from uncertainty_perception.cli import options
from uncertainty_perception.cli.metrics_table import print_metrics
from uncertainty_perception.core.errors import PerceptionError, require_dependency


@click.command()
@click.argument("name", required=False)
@options.create_output_option(
    "Write the exported model here, to copy to a robot that is offline.", required=False
)
@click.option(
    "--int8",
    metavar="DATASET",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="With --out: use int8 on the CPU, if this dataset's val shows no loss.",
)
@click.option(
    "--without-backbone",
    is_flag=True,
    help="With --out: leave out a hub backbone, which the model's first use then downloads.",
)
@options.size
@options.model
@options.samples
@options.device
def export(
    name: str | None,
    out: Path | None,
    int8: Path | None,
    without_backbone: bool,
    size: tuple[int, int],
    model: str,
    samples: int,
    device: str,
) -> None:
    """Build a model's graph, and the TensorRT engine where there is one.

    NAME is a bundled model's name, or a directory. An engine is for one --size and one number of
    --samples.
    """
    import numpy as np

    from uncertainty_perception.core.filesystem import create_directory_atomically
    from uncertainty_perception.export.copy_model import copy_model
    from uncertainty_perception.inference.estimator import Estimator
    from uncertainty_perception.model_format.directory import (
        find_model,
        get_export_cache_directory,
        has_graph_template,
        read_manifest,
        resolve_exported_model,
    )

    if (int8 or without_backbone) and not out:
        option = "--int8" if int8 else "--without-backbone"
        raise PerceptionError(f"{option} makes a new model: give --out")
    if int8 and without_backbone:
        raise PerceptionError("give --int8 or --without-backbone, not both")
    source = find_model(name or model)
    manifest, has_template = read_manifest(source), has_graph_template(source)
    if manifest.spec.is_imported and (int8 or without_backbone):
        raise PerceptionError(
            f"{source} is an imported model, so neither --int8 nor --without-backbone applies"
        )
    is_runnable = has_template or manifest.graph_sha256
    target = out or (source if is_runnable else get_export_cache_directory(source))
    if out or not target.is_dir():
        with (
            create_directory_atomically(target) as directory,
            require_dependency("building a graph", "install the extra [train]"),
        ):
            if has_template or manifest.spec.is_imported:
                copy_model(resolve_exported_model(source), directory)
            else:
                click.echo("Building the graph. This can take a minute or two.", err=True)
                from uncertainty_perception.export.onnx_export import rebuild_model

                rebuild_model(source, directory)
            if int8:
                from uncertainty_perception.export.quantization import quantize_model

                before, after = quantize_model(directory, int8)
                print_metrics(float32=before, int8=after)
            if without_backbone:
                from uncertainty_perception.export.backbone_removal import remove_backbone

                remove_backbone(directory)
    estimator = Estimator(target, samples, device)
    estimator(np.zeros((size[1], size[0], 3), np.uint8))
    click.echo(f"Ready on {estimator.device}: {target}")
