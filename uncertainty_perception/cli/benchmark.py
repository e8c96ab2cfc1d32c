"""The `benchmark` command."""

import click

from uncertainty_perception.cli import options


@click.command()
@options.model
@click.option(
    "--samples",
    type=int,
    multiple=True,
    default=(1, 10, 50),
    help="Dropout samples per frame. Repeatable.  [default: 1, 10 and 50]",
)
@options.size
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=2.0,
    show_default=True,
    help="Measurement duration for each sample count.",
)
@options.device
@options.thread_count
def benchmark(
    model: str,
    samples: tuple[int, ...],
    size: tuple[int, int],
    seconds: float,
    device: str,
    thread_count: int,
) -> None:
    """Measure latency and memory on this machine, with all maps computed."""
    import resource
    import time
    from functools import partial

    import numpy as np

    from uncertainty_perception.evaluation.latency import (
        format_latency,
        predict_all_maps,
        time_interleaved,
    )
    from uncertainty_perception.inference.estimator import Estimator

    rgb = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    start_time = time.perf_counter()
    estimators = {
        count: Estimator(model, count, device, thread_count=thread_count) for count in samples
    }
    load_seconds = (time.perf_counter() - start_time) / len(estimators)
    first_estimator = estimators[samples[0]]
    click.echo(
        f"{model} on {first_estimator.device}, {size[0]}×{size[1]}: median (5th to 95th percentile)"
    )
    cases = {
        count: partial(predict_all_maps, estimator, rgb) for count, estimator in estimators.items()
    }
    for count, latencies_ms in time_interleaved(cases, seconds).items():
        frame_rate = 1000 / np.median(latencies_ms)
        click.echo(
            f"  {count:>3} samples  {format_latency(latencies_ms)}, {frame_rate:.1f} frames/s"
        )
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    click.echo(
        f"Load time: {load_seconds:.2f} s. Peak memory, all runs combined: {peak_mb:.0f} MB."
    )
