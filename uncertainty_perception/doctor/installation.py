"""Checks of the Python packages and of the device. This module imports neither at load."""

import os
import platform
import time
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.doctor.findings import ERROR, OK, SKIPPED, WARNING, Finding

# Each module, with its package for pip.
REQUIRED_MODULES = {
    "numpy": "numpy",
    "cv2": "opencv-python-headless",
    "onnxruntime": "onnxruntime",
    "pydantic": "pydantic",
    "PIL": "pillow",
    "yaml": "pyyaml",
    "threadpoolctl": "threadpoolctl",
    "tqdm": "tqdm",
}
MESSAGE_PACKAGES = {"tf2_msgs": "TF", "nav2_msgs": "speed_limit"}
TIMED_FRAME_COUNT = 5


def check_packages() -> Iterator[Finding]:
    versions = [f"Python {platform.python_version()}"]
    for name, package in REQUIRED_MODULES.items():
        try:
            module = import_module(name)
            versions.append(f"{name} {getattr(module, 'VERSION', None) or module.__version__}")
        except ModuleNotFoundError as error:
            yield Finding(
                ERROR,
                f"{error.name} is not installed",
                f"pip install {package}, or with ROS follow docs/install.md",
            )
        except Exception as error:  # a binary module can fail in any way
            hint = f'pip install "numpy<2" if it is built for NumPy 1, else reinstall {package}'
            yield Finding(ERROR, f"{name} does not load: {error}", hint)
    yield Finding(OK, ", ".join(versions))

    installed = {entry.metadata["Name"] or "" for entry in metadata.distributions()}
    for packages in (
        ("onnxruntime-gpu", "onnxruntime"),
        ("opencv-python-headless", "opencv-python"),
    ):
        if installed >= set(packages):
            yield Finding(
                WARNING,
                f"{' and '.join(packages)} overwrite each other's files",
                f"pip uninstall {' '.join(packages)}, then install one of them",
            )
    distribution = os.environ.get("ROS_DISTRO")
    if distribution and Path("/opt/ros", distribution).is_dir() and "ros-rclpy" in installed:
        hint = "use a virtual environment without the extras [standalone] and [gpu]"
        yield Finding(ERROR, f"the rclpy wheels shadow ROS {distribution}", hint)
    if not find_spec("rosbags"):
        yield Finding(SKIPPED, "rosbags is not installed", "to read bags: pip install rosbags")
    for name, purpose in MESSAGE_PACKAGES.items():
        if find_spec("rclpy") and not find_spec(name):
            hint = f"apt install ros-{distribution or '$ROS_DISTRO'}-{name.replace('_', '-')}"
            yield Finding(WARNING, f"{purpose} needs {name}", hint)


def check_device(model: str, samples: int, device: str) -> Iterator[Finding]:
    """Load the model, and time it on a 640×480 image."""
    import numpy as np

    from uncertainty_perception.backends.cuda_driver import has_gpu
    from uncertainty_perception.inference.estimator import Estimator
    from uncertainty_perception.monitoring.config import MonitorConfig

    try:
        estimator = Estimator(model, samples, device)
    except PerceptionError as error:
        yield Finding(ERROR, str(error), "correct --model or --device, or reinstall the model")
        return
    rgb, durations = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8), []
    for _ in range(TIMED_FRAME_COUNT):
        start_time = time.perf_counter()
        estimator(rgb)
        durations.append(time.perf_counter() - start_time)
    seconds, max_age = float(np.median(durations)), MonitorConfig().max_age
    message = f"{model} takes {1000 * seconds:.0f} ms a frame on {estimator.device}"
    # A frame may wait for one inference before its own starts.
    if 2 * seconds > max_age:
        hint = f"use a smaller model or a GPU, or raise max_age and timeout from {max_age} s"
        yield Finding(WARNING, message, hint)
    else:
        yield Finding(OK, message)
    if device == "auto" and estimator.device == "cpu" and has_gpu():
        hint = "install onnxruntime-gpu in place of onnxruntime: see docs/jetson.md"
        yield Finding(WARNING, "this machine has an NVIDIA GPU, and no GPU device starts", hint)
