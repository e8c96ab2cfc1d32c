"""The public entry point for inference."""

import logging
from functools import cached_property
from pathlib import Path
from typing import get_args

import cv2
import numpy as np

from uncertainty_perception.backends.base import Backend, NamedArrays
from uncertainty_perception.backends.registry import create_backend, list_candidate_devices
from uncertainty_perception.core.constants import MAX_SAMPLE_COUNT, MAX_THREAD_COUNT, OutputSize
from uncertainty_perception.core.errors import NonFiniteOutputError, PerceptionError
from uncertainty_perception.inference.device_check import (
    check_outputs_match,
    check_samples_differ,
    create_check_image,
)
from uncertainty_perception.inference.model_suggestion import suggest_large_model
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.directory import (
    find_model,
    read_manifest,
    resolve_exported_model,
)
from uncertainty_perception.model_format.preprocessing import compute_input_size

START_IMAGE_SIZE = 640, 480
MAX_NON_FINITE_COUNT = 10  # frames in a row

logger = logging.getLogger(__name__)


class Estimator(Predictor):
    """Loads a model and predicts from images. `Predictor.__call__` documents the call.

    Args:
        model: A bundled model's name, or a model directory.
        samples: The number of MC dropout samples per frame.
        device: auto, tensorrt, cuda, torch or cpu. The `device` attribute gives the one in use.
            With auto, a device that fails on any frame is replaced by the next one.
        seed: The seed of the dropout masks, which are resampled for every frame.
        output_size: native gives maps at the network's resolution, and image at the image's.
        thread_count: The most CPU threads to use. It also sets OpenCV's, for the whole process.
            None or 0 is one for each core, up to four.

    Raises:
        PerceptionError: An argument is invalid, or the model does not run on `device`.
    """

    def __init__(
        self,
        model: str | Path = "indoor",
        samples: int = 10,
        device: str = "auto",
        seed: int = 0,
        output_size: OutputSize = "native",
        thread_count: int | None = None,
    ) -> None:
        if not isinstance(samples, int | np.integer) or not 1 <= samples <= MAX_SAMPLE_COUNT:
            raise PerceptionError(
                f"samples must be an integer from 1 to {MAX_SAMPLE_COUNT}, not {samples!r}"
            )
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise PerceptionError(f"seed must be a non-negative integer, not {seed!r}")
        if output_size not in get_args(OutputSize):
            raise PerceptionError(f"output_size must be 'native' or 'image', not {output_size!r}")
        self._thread_count = 0 if thread_count is None else thread_count
        if (
            not isinstance(self._thread_count, int | np.integer)
            or not 0 <= self._thread_count <= MAX_THREAD_COUNT
        ):
            raise PerceptionError(
                f"thread_count must be an integer from 0 to {MAX_THREAD_COUNT}, "
                f"not {thread_count!r}"
            )
        if thread_count:
            cv2.setNumThreads(min(int(thread_count), cv2.getNumberOfCPUs()))
        self._model_directory = resolve_exported_model(find_model(model))
        self.manifest = read_manifest(self._model_directory)
        self._samples, self._devices = samples, list_candidate_devices(device)
        super().__init__(self.manifest, self._open_backend(), samples, seed)
        if not self.device.endswith("cpu"):
            suggest_large_model(self._model_directory)
        if not self.manifest.is_calibrated:
            logger.warning("The confidence of %s is uncalibrated: see `calibrate`.", model)
        self.output_size = output_size

    def run_backend(self, rgb: np.ndarray, rng: np.random.Generator) -> NamedArrays:
        size = compute_input_size(rgb.shape[1], rgb.shape[0], self.manifest.spec.preprocessing)
        while True:
            try:
                self._check_against_cpu(self.backend, size)
                maps = super().run_backend(rgb, rng)
                self._non_finite_count = 0
                return maps
            except NonFiniteOutputError as error:
                if len(self._devices) == 1:
                    raise
                # One image can overflow float16, which is no reason to give up the GPU.
                self._non_finite_count += 1
                if self._non_finite_count < MAX_NON_FINITE_COUNT:
                    return self._cpu_predictor.run_backend(rgb, rng)
                self._skip_device(error)
            except Exception as error:  # the runtimes' errors share no base class
                self._skip_device(error)
            self.backend = self._open_backend()
            self.device = self.backend.device

    @cached_property
    def _cpu_predictor(self) -> Predictor:
        backend = create_backend(self._model_directory, self.manifest, "cpu", self._thread_count)
        return Predictor(self.manifest, backend, self._samples)

    def _open_backend(self) -> Backend:
        """Return the first of the remaining devices that starts and passes its checks."""
        size = compute_input_size(*START_IMAGE_SIZE, self.manifest.spec.preprocessing)
        while True:
            self._checked_sizes, self._non_finite_count = set[tuple[int, int]](), 0
            try:
                backend = create_backend(
                    self._model_directory, self.manifest, self._devices[0], self._thread_count
                )
                predictor = Predictor(self.manifest, backend, self._samples)
                maps = _run_check_image(predictor, size)
                if predictor.samples > 1:
                    check_samples_differ(maps)
                self._check_against_cpu(backend, size, maps)
                return backend
            except Exception as error:
                self._skip_device(error)

    def _check_against_cpu(
        self, backend: Backend, size: tuple[int, int], maps: NamedArrays | None = None
    ) -> None:
        """A GPU has kernels of its own for each input size, so each size is checked once.

        Args:
            maps: The check image's outputs on `backend`, if they are already computed.
        """
        if size not in self._checked_sizes and not backend.device.endswith("cpu"):
            maps = maps or _run_check_image(Predictor(self.manifest, backend, self._samples), size)
            check_outputs_match(maps, _run_check_image(self._cpu_predictor, size))
            self._checked_sizes.add(size)

    def _skip_device(self, error: Exception) -> None:
        """Go on to the next device, or raise `PerceptionError` if this one is the last."""
        device, cause = self._devices[0], str(error).strip().partition("\n")[0]
        if len(self._devices) == 1:
            raise PerceptionError(
                f"{self._model_directory} does not run on {device}: {cause}"
            ) from error
        logger.warning("Skipping device '%s': %s", device, cause)
        del self._devices[0]


def _run_check_image(predictor: Predictor, size: tuple[int, int]) -> NamedArrays:
    return predictor.run_backend(create_check_image(size), np.random.default_rng(0))
