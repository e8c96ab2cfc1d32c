"""The float16 graph and the GPU backends. All but the last test run on a CPU."""

from functools import partial

import numpy as np
import onnxruntime
import pytest

from uncertainty_perception import Estimator, PerceptionError
from uncertainty_perception.backends import registry
from uncertainty_perception.backends.onnx_cpu import create_session_options
from uncertainty_perception.backends.onnx_gpu import PROVIDERS, OnnxGpuBackend
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.directory import (
    BUNDLED_MODELS_DIRECTORY,
    FLOAT16_GRAPH_FILENAME,
    read_manifest,
)

onnx = pytest.importorskip("onnx", reason="needs the extra [train]")

from uncertainty_perception.backends.pytorch import TorchBackend
from uncertainty_perception.networks.weights import load_network


def assert_predictions_close(actual, expected):
    assert np.mean(actual.segmentation.labels == expected.segmentation.labels) > 0.97
    assert actual.confidence == pytest.approx(expected.confidence, abs=0.01)
    assert actual.shift == pytest.approx(expected.shift, rel=0.03, abs=0.02)
    assert actual.unadjusted.epistemic == pytest.approx(expected.unadjusted.epistemic, rel=0.03)
    if actual.depth:
        assert np.median(np.abs(actual.depth.mean / expected.depth.mean - 1)) < 0.005
        actual_std = actual.unadjusted.depth.epistemic_std.mean()
        assert actual_std == pytest.approx(expected.unadjusted.depth.epistemic_std.mean(), rel=0.03)


def build_static_graph(content, directory):
    """Return the graph as a GPU provider receives it, after its dimensions are made static."""
    options = create_session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(directory / "fixed.onnx")
    for dimension, size in {"height": 240, "width": 320, "samples": 10}.items():
        options.add_free_dimension_override_by_name(dimension, size)
    onnxruntime.InferenceSession(content, options, [PROVIDERS["cpu"]])
    return onnx.load(options.optimized_model_filepath).graph


@pytest.mark.parametrize("model", ["indoor", "road"])
def test_float16_graph_has_a_float16_trunk_and_float32_reductions(model, tmp_path):
    content = (BUNDLED_MODELS_DIRECTORY / model / FLOAT16_GRAPH_FILENAME).read_bytes()
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(content), True, True).graph
    dtypes = {
        tensor.name: tensor.type.tensor_type.elem_type
        for tensor in (*graph.value_info, *graph.output)
    }
    assert {node.op_type for node in graph.node if "picture" in node.input} <= {"Cast", "Shape"}
    for node in graph.node:
        if node.op_type == "Conv":
            is_spectrum = "spectrum" in node.input[1]  # part of the degradation head
            expected = onnx.TensorProto.FLOAT if is_spectrum else onnx.TensorProto.FLOAT16
            assert dtypes[node.output[0]] == expected
        if node.op_type in ("Exp", "Log", "AveragePool", "ReduceSum"):
            assert dtypes[node.output[0]] == onnx.TensorProto.FLOAT
    assert "Shape" not in {node.op_type for node in build_static_graph(content, tmp_path).node}


@pytest.mark.parametrize("model", ["indoor", "road"])
def test_float16_matches_float32(model, sample_image):
    directory = BUNDLED_MODELS_DIRECTORY / model
    network = load_network(directory)
    backends = [
        TorchBackend(network),
        # Unlike ONNX Runtime on a CPU, torch rounds to float16 after each layer.
        TorchBackend(network, float16=True),
        OnnxGpuBackend((directory / FLOAT16_GRAPH_FILENAME).read_bytes(), "cpu"),
    ]
    for rgb in (sample_image, CAMERA_FAULTS["dark"](sample_image)):
        expected, *float16_predictions = (
            Predictor(read_manifest(directory), backend, 10)(rgb) for backend in backends
        )
        for prediction in float16_predictions:
            assert_predictions_close(prediction, expected)


def assert_replays_are_independent(predictor, sample_image):
    reference = Estimator(device="torch" if predictor.device == "cpu" else "cpu")
    images = [sample_image, sample_image, sample_image[:, :270], 255 - sample_image, sample_image]
    results = [predictor(rgb) for rgb in images]
    for result, rgb in zip(results, images, strict=True):
        assert_predictions_close(result, reference(rgb))
    distinct_std_maps = {result.unadjusted.depth.epistemic_std.tobytes() for result in results}
    assert len(distinct_std_maps) == len(images)


def test_bound_buffers_accept_new_masks_and_sizes_and_keep_earlier_results(sample_image):
    backend = OnnxGpuBackend(
        (BUNDLED_MODELS_DIRECTORY / "indoor" / FLOAT16_GRAPH_FILENAME).read_bytes(), "cpu"
    )
    assert_replays_are_independent(
        Predictor(read_manifest(BUNDLED_MODELS_DIRECTORY / "indoor"), backend, 10), sample_image
    )


@pytest.mark.parametrize("backend_name", ["onnx", "torch"])
def test_maps_return_in_one_buffer_and_logits_on_request(backend_name, sample_image):
    directory = BUNDLED_MODELS_DIRECTORY / "indoor"
    graph = (directory / FLOAT16_GRAPH_FILENAME).read_bytes()
    backend = (
        OnnxGpuBackend(graph, "cpu")
        if backend_name == "onnx"
        else TorchBackend(load_network(directory))
    )
    predictor = Predictor(read_manifest(directory), backend, 10)
    maps = predictor.run_backend(sample_image, np.random.default_rng(0))
    addresses = [values.ctypes.data for values in maps.values()]
    assert np.ptp(addresses) < sum(values.nbytes for values in maps.values())
    predictor.keep_logits = True
    outputs = predictor.run_backend(sample_image, np.random.default_rng(0))
    assert outputs["class_logits"].shape == (10, 40, 30, 40)
    for name, values in maps.items():
        assert np.array_equal(values, outputs[name]), name


def test_auto_skips_gpu_that_fails_to_start(monkeypatch, caplog, tmp_path):
    if registry.has_gpu():
        pytest.skip("needs a machine without a GPU")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(registry, "has_gpu", lambda: True)
    monkeypatch.setattr(registry, "_has_provider", lambda device: True)
    with pytest.warns(UserWarning, match="not in available provider"):
        assert Estimator().device == "cpu"
    for expected_message in (
        "Building a TensorRT engine",
        "'cuda' did not start",
        "cannot use the GPU",
    ):
        assert expected_message in caplog.text


def test_truncated_engine_is_deleted_and_a_failed_build_is_not_repeated(
    monkeypatch, caplog, tmp_path, sample_image
):
    if registry.has_gpu():
        pytest.skip("needs a machine without a GPU")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    directory = BUNDLED_MODELS_DIRECTORY / "road"

    def run_twice():
        backend = OnnxGpuBackend((directory / FLOAT16_GRAPH_FILENAME).read_bytes(), "tensorrt")
        for _ in range(2):
            with pytest.raises(PerceptionError, match="did not start"):
                Predictor(read_manifest(directory), backend, 10)(sample_image)

    with pytest.warns(UserWarning, match="not in available provider"):
        run_twice()
        assert caplog.text.count("Building a TensorRT engine") == 1
        (engine_directory,) = tmp_path.glob("*/*")
        (engine_directory / "cut.engine").write_bytes(b"ftrt")
        run_twice()
    assert not list(engine_directory.iterdir())


class FaultyGpu:
    """A CPU backend that poses as a GPU, with one input size and a factor on its depth.

    Its depth overflows on a white image.
    """

    def __init__(self, model_directory, manifest, thread_count, depth_factor):
        self._backend = registry.create_backend(model_directory, manifest, "cpu")
        self.device, self.trunk_channels, self._depth_factor = "cuda", 0, depth_factor

    def __call__(self, inputs, include_logits=False):
        if inputs["image"].shape != (240, 320, 3):
            raise RuntimeError("out of memory\nat line 1")
        maps = self._backend(inputs, include_logits)
        overflow = np.inf if inputs["image"].min() == 255 else 1
        return maps | {"depth": maps["depth"] * self._depth_factor * overflow}


def register_faulty_gpu(monkeypatch, depth_factor):
    entry = registry.BackendEntry(partial(FaultyGpu, depth_factor=depth_factor), lambda: True)
    monkeypatch.setattr(registry, "BACKENDS", {"cuda": entry, "cpu": registry.BACKENDS["cpu"]})


def test_gpu_that_differs_from_the_cpu_is_refused(monkeypatch):
    register_faulty_gpu(monkeypatch, depth_factor=1.5)
    assert Estimator().device == "cpu"
    with pytest.raises(PerceptionError, match="'depth' differs from the CPU's by 50%"):
        Estimator(device="cuda")


def test_gpu_that_fails_on_a_later_frame_falls_back_or_is_reported(monkeypatch, sample_image):
    register_faulty_gpu(monkeypatch, depth_factor=1)
    automatic, explicit = Estimator(), Estimator(device="cuda")
    assert automatic.device == "cuda"
    assert automatic(sample_image[:360]).depth and automatic.device == "cpu"
    with pytest.raises(PerceptionError, match=r"does not run on cuda: out of memory$"):
        explicit(sample_image[:360])
    assert explicit(sample_image).depth


def test_image_that_overflows_the_gpu_runs_on_the_cpu_and_keeps_the_gpu(monkeypatch, sample_image):
    register_faulty_gpu(monkeypatch, depth_factor=1)
    estimator, white = Estimator(), np.full_like(sample_image, 255)
    for rgb in [white] * 9 + [sample_image, white]:
        assert np.isfinite(estimator(rgb).depth.mean).all() and estimator.device == "cuda"
    for _ in range(9):
        estimator(white)
    assert estimator.device == "cpu"
    with pytest.raises(PerceptionError, match="'depth' is not finite"):
        Estimator(device="cuda")(white)


@pytest.mark.parametrize("device", ["tensorrt", "cuda", "torch-cuda"])
def test_gpu_replays_use_resampled_masks(device, sample_image):
    if device not in registry.list_candidate_devices("auto"):
        pytest.skip(f"needs a GPU, and {device}")
    estimator = Estimator(device=device.removesuffix("-cuda"))
    assert estimator.device == device
    assert_replays_are_independent(estimator, sample_image)
