"""The `demo` command."""

from pathlib import Path

import click

from uncertainty_perception.cli import options


@click.command()
@click.argument("source", default="")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="demo_output",
    show_default=True,
    help="Output directory for the dashboard images.",
)
@click.option(
    "--seconds", type=click.FloatRange(min=2), help="Duration.  [default: one cycle of faults]"
)
@options.model
@options.samples
@options.device
@options.topic
@options.bit_depth
@options.fx
def demo(
    source: str,
    out: Path,
    seconds: float | None,
    model: str,
    samples: int,
    device: str,
    topic: str,
    bit_depth: int,
    fx: float | None,
) -> None:
    """Run the ROS nodes on a source while simulated camera faults come and go.

    SOURCE is an image, a directory of images, a video, a camera index, a bag or a dataset's split.
    It defaults to a sample image. ROS traffic stays on this machine.
    """
    from uncertainty_perception.data.camera_faults import CYCLE_SECONDS
    from uncertainty_perception.data.sources import open_source_with_context
    from uncertainty_perception.inference.estimator import Estimator
    from uncertainty_perception.io.config import SourceConfig
    from uncertainty_perception.io.sources import validate_source
    from uncertainty_perception.ros.demo.runner import Terminal, run_demo

    # Validate here, so that invalid input gives a one-line error instead of a node's log.
    config = SourceConfig(topic=topic, bit_depth=bit_depth)
    validate_source(open_source_with_context(source, config), source, fx)
    device = Estimator(model, samples, device).device
    out.mkdir(parents=True, exist_ok=True)
    click.echo(f"Playing {source or 'a sample image'} to model {model} on {device}. Ctrl-C stops.")
    replay_parameters = {"source": source, "topic": topic, "bit_depth": bit_depth, "fx": fx or 0.0}
    perception_parameters = {"model": model, "samples": samples, "device": device}
    for path in run_demo(
        replay_parameters,
        perception_parameters,
        seconds or CYCLE_SECONDS,
        out,
        Terminal(click.echo, _style_alert),
    ):
        click.echo(f"Wrote {path}")


def _style_alert(message: str, is_ok: bool) -> str:
    return click.style(message, fg="cyan" if is_ok else "yellow", bold=True)
