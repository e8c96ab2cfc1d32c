import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from skimage.data import stereo_motorcycle

from support.synthetic_dataset import write_synthetic_dataset
from uncertainty_perception import Estimator
from uncertainty_perception.ros.common.dds import isolate_ros_domain

isolate_ros_domain()
# The hub's client overflows on a timeout of over 24 days, which an environment may set for "never".
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    # Pin each worker to its own cores: torch and ONNX Runtime threads spin-wait on shared ones.
    cores, worker_count = (
        sorted(os.sched_getaffinity(0)),
        int(os.environ["PYTEST_XDIST_WORKER_COUNT"]),
    )
    os.sched_setaffinity(
        0, cores[int(worker.removeprefix("gw")) % worker_count :: worker_count] or cores
    )
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def sample_image():
    return np.ascontiguousarray(stereo_motorcycle()[0][10:490, 50:690])


@pytest.fixture(scope="session")
def estimator():
    return Estimator(device="cpu")


@pytest.fixture(scope="session")
def real_data_directory():
    if "UNCERTAINTY_TEST_DATA" not in os.environ:
        pytest.skip("needs NYUv2 and the recordings: set UNCERTAINTY_TEST_DATA to their directory")
    return Path(os.environ["UNCERTAINTY_TEST_DATA"])


@pytest.fixture(scope="session")
def run_cli():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "uncertainty_perception", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)

    return run


@pytest.fixture
def dataset(tmp_path):
    return write_synthetic_dataset(tmp_path / "balls")


@pytest.fixture
def ros_harness(tmp_path):
    """A private namespace on real DDS, with a node that publishes and subscribes."""
    pytest.importorskip("rclpy", reason="needs ROS 2: there are rclpy wheels for x86-64 only")
    from support.ros_harness import open_ros_harness

    with open_ros_harness(tmp_path) as harness:
        yield harness
