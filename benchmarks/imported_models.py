"""Imports the networks of `user_networks.py`, and compares each with its original on `test`.

Usage: python benchmarks/imported_models.py DATA_DIRECTORY NETWORK_DIRECTORY [NAME...]

Each is imported with 100 images, evenly spaced over its dataset's `train` and `val`.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from uncertainty_perception import Estimator
from uncertainty_perception.backends.onnx_cpu import create_session_options
from uncertainty_perception.data.dataset import open_split
from uncertainty_perception.evaluation.latency import predict_all_maps, time_interleaved

DATASETS = {"lraspp": "camvid", "segformer": "camvid", "dpt": "nyuv2"}
IMAGENET = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], np.float32)
IMAGE_COUNT = 100
SHIFT_OPTIONS = ("--shift", "--pictures", "8", "--severity", "3", "--severity", "5")


def run_command(*arguments: object) -> float:
    """Return the command's duration in seconds."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "uncertainty_perception", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return time.perf_counter() - start_time


class OriginalNetwork:
    """The pipeline that a user had before: resize, normalize, run, and take the labels."""

    def __init__(self, path: Path) -> None:
        self._session = onnxruntime.InferenceSession(path, create_session_options())
        self._input = self._session.get_inputs()[0]

    def run_graph(self, rgb: np.ndarray) -> np.ndarray:
        resized = cv2.resize(rgb, self._input.shape[:1:-1], interpolation=cv2.INTER_AREA)
        image = (
            resized.transpose(2, 0, 1) / np.float32(255) - IMAGENET[0, :, None, None]
        ) / IMAGENET[1, :, None, None]
        return self._session.run(None, {self._input.name: image[None]})[0][0]

    def predict(self, rgb: np.ndarray) -> np.ndarray:
        output = self.run_graph(rgb)
        return output.argmax(0) if output.ndim == 3 else output


def compare_with_original(network: Path, model: Path, dataset: Path) -> dict[str, float]:
    """Depth agrees within 1 %, on images that are stretched back over the dataset's border."""
    original, estimator = OriginalNetwork(network), Estimator(model, device="cpu")
    split, agreements = open_split(dataset, "test"), []
    for index in range(0, len(split), 10):
        rgb = cv2.resize(split[index].rgb, split.size)
        prediction, expected = estimator(rgb), original.predict(rgb)
        if prediction.segmentation:
            agreements.append(np.mean(prediction.segmentation.labels == expected))
        else:
            agreements.append(np.isclose(prediction.depth.mean, expected, rtol=0.01).mean())
    cases = {
        "imported_ms": lambda: predict_all_maps(estimator, rgb),
        "original_ms": lambda: original.predict(rgb),
        "original_graph_ms": lambda: original.run_graph(rgb),
    }
    latencies = {name: np.median(values) for name, values in time_interleaved(cases, 2).items()}
    return {"agreement": np.mean(agreements), **latencies}


def write_subset(dataset: Path, directory: Path) -> None:
    files = [it for name in ("train", "val") for it in open_split(dataset, name).files]
    for index in np.linspace(0, len(files) - 1, IMAGE_COUNT).astype(int):
        for path in filter(None, files[index]):
            destination = directory / "val" / path.parent.name / f"{index}{path.suffix}"
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, destination)
    shutil.copy(dataset / "dataset.yaml", directory)


def measure_network(network: Path, dataset: Path, directory: Path) -> dict[str, float]:
    subset, model, report = (directory / name for name in ("subset", "model", "report"))
    write_subset(dataset, subset)
    results = {"import_seconds": run_command("import", network, subset, "--out", model)}
    results |= compare_with_original(network, model, dataset)
    run_command("evaluate", dataset, "--model", model, "--out", report, *SHIFT_OPTIONS)
    metrics = json.loads((report / "metrics.json").read_text())
    names = ("miou", "ece", "delta1", "coverage90", "not_sure")
    results |= {name: metrics[name] for name in names if name in metrics}
    summary = metrics["shift"]["summary"]
    return results | {f"{name}_flagged": group["not_sure"] for name, group in summary.items()}


def main() -> None:
    data_directory, network_directory = map(Path, sys.argv[1:3])
    for name in sys.argv[3:] or DATASETS:
        with tempfile.TemporaryDirectory() as directory:
            results = measure_network(
                network_directory / f"{name}.onnx", data_directory / DATASETS[name], Path(directory)
            )
        print(name, *(f"{key}={value:.4g}" for key, value in results.items()), flush=True)


if __name__ == "__main__":
    main()
