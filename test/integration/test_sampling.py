"""The exported graphs and the losses, against reference implementations."""

import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import jaccard_score

from uncertainty_perception import Estimator, PerceptionError
from uncertainty_perception.backends.inputs import draw_dropout_masks
from uncertainty_perception.backends.onnx_cpu import OnnxCpuBackend
from uncertainty_perception.core.filesystem import compute_sha256
from uncertainty_perception.model_format.calibration import Calibration
from uncertainty_perception.model_format.directory import (
    BUNDLED_MODELS_DIRECTORY,
    FLOAT16_GRAPH_FILENAME,
    GRAPH_FILENAME,
    MANIFEST_FILENAME,
)
from uncertainty_perception.model_format.preprocessing import resize_to_input
from uncertainty_perception.model_format.spec import Method, ModelSpec

torch = pytest.importorskip("torch", reason="needs the extra [train]")

from uncertainty_perception.backends.pytorch import TorchBackend
from uncertainty_perception.networks import sampler
from uncertainty_perception.networks.weights import load_network
from uncertainty_perception.training import losses


@pytest.mark.parametrize(
    ("model", "rows", "columns", "samples"),
    [("indoor", 480, 640, 10), ("indoor", 360, 640, 1), ("road", 480, 270, 50)],
)
def test_bundled_graph_matches_its_weights(sample_image, model, rows, columns, samples):
    network = load_network(BUNDLED_MODELS_DIRECTORY / model)
    inputs = {
        "image": resize_to_input(sample_image[:rows, :columns], network.spec.preprocessing),
        **draw_dropout_masks(np.random.default_rng(1), samples, network.spec, 0),
        **Calibration(temperature=1.3).get_logit_scaling(len(network.spec.classes)),
    }
    expected_maps = TorchBackend(network)(inputs)
    for graph, tolerance in (
        (FLOAT16_GRAPH_FILENAME, 0.02),
        (GRAPH_FILENAME, 0.15),
    ):  # the second is quantized
        graph_maps = OnnxCpuBackend((BUNDLED_MODELS_DIRECTORY / model / graph).read_bytes())(inputs)
        assert set(graph_maps) == set(expected_maps)
        assert np.mean(graph_maps.pop("labels") == expected_maps["labels"]) > 1 - tolerance / 3
        for name, values in graph_maps.items():
            errors = np.abs(values - expected_maps[name]) / (np.abs(values).max() + 1e-3)
            assert errors.max() < tolerance and errors.mean() < tolerance / 10, name


def test_class_logits_approximate_sampled_logit_noise():
    torch.manual_seed(0)
    logits, log_variance = 2 * torch.randn(200, 10), torch.linspace(-3, 0.5, 200)[:, None]
    sampled = losses.compute_noisy_softmax(logits, log_variance, sample_count=4000)
    closed_form = sampler.compute_class_logits(logits, log_variance).softmax(-1)
    assert (closed_form - sampled).abs().mean() < 0.6 * (logits.softmax(-1) - sampled).abs().mean()
    assert (closed_form - sampled).abs().max() < 0.1


@pytest.mark.parametrize("likelihood", ["laplace", "gaussian"])
def test_depth_loss_equals_likelihood_of_measured_pixels(likelihood):
    torch.manual_seed(0)
    mean, log_variance, depth = torch.randn(3, 50)
    depth = depth.exp() * (torch.arange(50) >= 10)
    std = (log_variance[10:] / 2).exp()
    noise, constant = {
        "laplace": (torch.distributions.Laplace(mean[10:], std / 2**0.5), np.log(2) / 2),
        "gaussian": (torch.distributions.Normal(mean[10:], std), np.log(2 * np.pi) / 2),
    }[likelihood]
    expected = -noise.log_prob(depth[10:].log()).mean() - constant
    loss = losses.compute_depth_loss(mean, log_variance, depth, likelihood)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_segmentation_loss_equals_weighted_cross_entropy_plus_soft_iou():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 40, 40), torch.randint(0, 3, (2, 40, 40))
    labels[0, :9], weights = 255, torch.tensor([1.0, 2.0, 0.5])
    targets = (labels[:, None] == torch.arange(3).view(3, 1, 1)).float()
    expected = torch.nn.functional.cross_entropy(logits, labels, weights, ignore_index=255)
    loss = losses.compute_segmentation_loss(logits.softmax(1), targets, weights, 0)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)

    one_hot, is_labeled = (1000 * logits).softmax(1), labels != 255
    iou_loss = losses.compute_segmentation_loss(one_hot, targets, weights, 1)
    iou_loss -= losses.compute_segmentation_loss(one_hot, targets, weights, 0)
    miou = jaccard_score(labels[is_labeled], logits.argmax(1)[is_labeled], average="macro")
    assert iou_loss == pytest.approx(1 - miou, abs=2e-3)


def test_depth_structure_loss_ignores_scale_and_missing_pixels_but_not_blur():
    depth = torch.ones(2, 1, 16, 16)
    depth[..., 8:] = 3
    rescaled = depth.log() + torch.tensor([0.5, -1.0]).view(2, 1, 1, 1)
    blurred = torch.linspace(0, np.log(3), 16).expand_as(depth)
    depth[..., :3, :] = 0
    assert losses.compute_depth_structure_loss(rescaled, depth) == pytest.approx(0, abs=1e-5)
    assert losses.compute_depth_structure_loss(blurred, depth) > 0.5


def test_dropout_masks_are_independent_with_unit_mean():
    spec = ModelSpec(classes=[], method=Method(member_count=2))
    masks = draw_dropout_masks(np.random.default_rng(0), 128, spec, 0)[
        "head_dropout_masks"
    ].reshape(256, 128)
    assert masks.mean() == pytest.approx(1, abs=0.01)
    assert np.mean(masks == 0) == pytest.approx(0.25, abs=0.01)
    assert len(np.unique(masks, axis=0)) == 256


def test_estimator_rejects_graph_that_ignores_masks(tmp_path):
    import onnx

    directory = shutil.copytree(BUNDLED_MODELS_DIRECTORY / "indoor", tmp_path / "model")
    model = onnx.load(directory / FLOAT16_GRAPH_FILENAME)
    for node in model.graph.node:
        node.input[:] = ["ones" if name == "masks" else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Sub", ["masks", "masks"], ["zeros"]))
    model.graph.node.insert(1, onnx.helper.make_node("Exp", ["zeros"], ["ones"]))
    onnx.save(model, directory / GRAPH_FILENAME)
    manifest = json.loads((directory / MANIFEST_FILENAME).read_text())
    manifest["graph_sha256"] = compute_sha256((directory / GRAPH_FILENAME).read_bytes())
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    with pytest.raises(PerceptionError, match=r"samples do not differ"):
        Estimator(directory, device="cpu")
