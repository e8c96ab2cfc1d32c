"""Compares MC dropout in other libraries with ours, on the same network, image and outputs.

Requires `pip install baal torch-uncertainty`.
"""

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import click
import cv2
import numpy as np
from skimage.data import stereo_motorcycle

from uncertainty_perception.cli import options
from uncertainty_perception.evaluation.latency import (
    format_latency,
    predict_all_maps,
    time_interleaved,
)
from uncertainty_perception.inference.estimator import Estimator
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.directory import (
    find_model,
    read_manifest,
    resolve_exported_model,
)

OURS, SINGLE_PASS = "ours", ("single pass", 1)
SAMPLE_COUNTS = (10, 50)
SAMPLE_IMAGE = cv2.resize(stereo_motorcycle()[0], (640, 480))


def create_predictor(name: str, samples: int, model_directory: Path, device: str) -> Predictor:
    if name == OURS:
        return Estimator(model_directory, samples, device)
    # Imported here, so that the memory measured for our estimator excludes torch.
    from reference_implementations import ReferenceImplementation

    backend = ReferenceImplementation(
        name, model_directory, samples, "cpu" if device == "cpu" else "cuda"
    )
    return Predictor(read_manifest(model_directory), backend, samples)


def measure_peak_megabytes(factory: Callable[[], Predictor]) -> float:
    predictor = factory()
    for _ in range(2):
        predict_all_maps(predictor, SAMPLE_IMAGE)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1.024e-3


@click.command()
@options.model
@options.device
@click.option("--memory/--no-memory", default=True, help="Also measure each case's peak memory.")
def main(model: str, device: str, memory: bool) -> None:
    from reference_implementations import LIBRARIES, create_single_pass

    model_directory = resolve_exported_model(find_model(model))
    device = Estimator(model_directory, device=device).device.replace("torch-cuda", "torch")
    factories = {
        (name, samples): partial(create_predictor, name, samples, model_directory, device)
        for samples in SAMPLE_COUNTS
        for name in (OURS, *LIBRARIES)
    }
    predictors = {case: factory() for case, factory in factories.items()}
    cases = {
        case: partial(predict_all_maps, predictor, SAMPLE_IMAGE)
        for case, predictor in predictors.items()
    }
    if device != "torch":
        cases[SINGLE_PASS] = create_single_pass(model_directory, SAMPLE_IMAGE, device)
    latencies = time_interleaved(cases, seconds=3)
    click.echo(f"{model} on {device}: median (5th to 95th percentile), confidence, peak memory")
    for (name, samples), values in latencies.items():
        line = f"{name:<18}{samples:>3}  {format_latency(values):<30}"
        if predictor := predictors.get((name, samples)):
            line += f"{predictor(SAMPLE_IMAGE).confidence:6.2f}"
        if predictor and memory:
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                peak_mb = executor.submit(measure_peak_megabytes, factories[name, samples]).result()
            line += f"{peak_mb:8.0f} MB"
        click.echo(line)
    medians = {case: np.median(values) for case, values in latencies.items()}
    for samples in SAMPLE_COUNTS:
        our_median, best_median = (
            medians[OURS, samples],
            min(medians[name, samples] for name in LIBRARIES),
        )
        passes = (
            f", and {our_median / medians[SINGLE_PASS]:.2f} single passes"
            if SINGLE_PASS in medians
            else ""
        )
        click.echo(
            f"{samples} samples: {best_median / our_median:.1f} times "
            f"the fastest other library's speed{passes}"
        )


if __name__ == "__main__":
    main()
