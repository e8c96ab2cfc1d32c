"""Each released model format produces the outputs that were recorded for it."""

import json
from pathlib import Path

import numpy as np
import pytest

from uncertainty_perception import Estimator

MODELS_DIRECTORY = Path(__file__).parents[1] / "models"
MAP_NAMES = {
    "depth": ("mean", "aleatoric_std", "epistemic_std", "lower", "upper", "confidence"),
    "segmentation": ("labels", "confidence", "aleatoric", "epistemic"),
}


def compute_outputs(model_name):
    """Return the frame scores, and the mean of each quadrant of each map, for a fixed image."""
    rows, columns = np.indices((120, 160))
    image = np.dstack([90 + rows // 2, 90 + columns // 3, 100 + (rows * columns) % 40])
    image[np.hypot(rows - 50, columns - 65) < 35] = (220, 30, 30)
    estimator = Estimator(MODELS_DIRECTORY / model_name, samples=10, device="cpu", seed=0)
    prediction = estimator(image.astype(np.uint8), fx=70.0)
    outputs = {"scores": [prediction.confidence, prediction.epistemic_ratio, prediction.shift]}
    width, height = prediction.size
    for task, names in MAP_NAMES.items():
        for name in names if getattr(prediction, task) else ():
            values = getattr(getattr(prediction, task), name).astype(np.float64)
            quadrants = values.reshape(2, height // 2, 2, width // 2)
            outputs[f"{task}.{name}"] = quadrants.mean((1, 3)).ravel().tolist()
    return outputs


def predict_from_weights_and_graph(model_name):
    pytest.importorskip("torch", reason="loading the weights needs torch")
    image = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)
    return [
        Estimator(MODELS_DIRECTORY / model_name, device=device)(image)
        for device in ("torch", "cpu")
    ]


@pytest.mark.parametrize(
    "model_name", [*(f"version{number}" for number in range(1, 9)), "version7_imported"]
)
def test_stored_format_produces_recorded_outputs(model_name):
    expected = json.loads((MODELS_DIRECTORY / "expected_outputs.json").read_text())[model_name]
    actual = compute_outputs(model_name)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name] == pytest.approx(values, rel=1e-3, abs=1e-6), name


def test_format_5_keeps_viewpoints_and_adapters():
    estimator = Estimator(MODELS_DIRECTORY / "version5", device="cpu")
    assert estimator.manifest.calibration.depth.viewpoints.center == (0.3, 0.25, 0.1)
    assert estimator.manifest.spec.architecture.adapter_rank == 2
    from_weights, from_graph = predict_from_weights_and_graph("version5")
    assert np.allclose(from_weights.depth.mean, from_graph.depth.mean, rtol=0.02)


def test_format_6_keeps_its_upsampler_and_speckle_filter():
    estimator = Estimator(MODELS_DIRECTORY / "version6", device="cpu")
    assert estimator.manifest.spec.architecture.upsampler_width == 8
    assert estimator.manifest.calibration.degradation_filter_size == 5
    from_weights, from_graph = predict_from_weights_and_graph("version6")
    assert np.allclose(from_weights.depth.mean, from_graph.depth.mean, rtol=0.02)


def test_format_7_keeps_its_row_inputs_and_depth_scale():
    estimator = Estimator(MODELS_DIRECTORY / "version7", device="cpu")
    assert estimator.manifest.spec.architecture.has_row_inputs
    assert estimator.manifest.calibration.depth.scale != 1
    from_weights, from_graph = predict_from_weights_and_graph("version7")
    assert np.allclose(from_weights.depth.mean, from_graph.depth.mean, rtol=0.02)


def test_format_8_keeps_its_spectrum_inputs():
    estimator = Estimator(MODELS_DIRECTORY / "version8", device="cpu")
    assert estimator.manifest.spec.architecture.has_spectrum_inputs
    from_weights, from_graph = predict_from_weights_and_graph("version8")
    assert np.allclose(from_weights.degradation, from_graph.degradation, atol=0.01)
