"""Every method, from its loss to the exported graph, against a loop over full passes."""

import copy
import functools
from types import SimpleNamespace

import numpy as np
import pytest

from support.synthetic_dataset import write_synthetic_dataset
from uncertainty_perception.backends.inputs import draw_dropout_masks
from uncertainty_perception.backends.onnx_cpu import OnnxCpuBackend
from uncertainty_perception.backends.onnx_gpu import OnnxGpuBackend
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.evaluation.evaluator import evaluate_examples
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.calibration import Calibration
from uncertainty_perception.model_format.directory import write_manifest
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.preprocessing import resize_to_input
from uncertainty_perception.model_format.spec import Architecture, Method, ModelSpec, Preprocessing

torch = pytest.importorskip("torch", reason="needs the extra [train]")

from uncertainty_perception.backends.pytorch import TorchBackend
from uncertainty_perception.export.float16 import convert_trunk_to_float16
from uncertainty_perception.export.onnx_export import export_graph
from uncertainty_perception.networks.adapters import merge_adapters
from uncertainty_perception.networks.decoders import resize_bilinear
from uncertainty_perception.networks.degradation_head import DegradationHead
from uncertainty_perception.networks.network import Network
from uncertainty_perception.networks.random_crops import RandomCrops
from uncertainty_perception.networks.sampler import compute_class_logits
from uncertainty_perception.networks.weights import get_stored_weights, save_weights
from uncertainty_perception.training import trainer
from uncertainty_perception.training.augmented_dataset import AugmentedDataset, SampleKey
from uncertainty_perception.training.config import TrainingConfig
from uncertainty_perception.training.distillation import Teacher, attach_distillation_heads
from uncertainty_perception.training.image_store import ImageStore, load_labeled_store
from uncertainty_perception.training.train_step import TrainStep

TINY = Architecture(backbone="test_resnet", channels=16, segmentation_width=16, depth_width=16)
TINY_TRANSFORMER = TINY.replace(backbone="test_vit", token_width=16)
METHODS = {
    "both": Method(),
    "neither": Method(aleatoric="none", dropout=0, likelihood="gaussian"),
    "aleatoric": Method(dropout=0, likelihood="gaussian"),
    "epistemic": Method(aleatoric="none"),
    "homoscedastic heads": Method(aleatoric="homoscedastic", dropout=0, member_count=3),
    "networks with dropout": Method(member_count=2, ensemble="networks"),
    "trunk dropout": Method(trunk_dropout=0.05),
}
EXPORTED = ("neither", "homoscedastic heads", "networks with dropout", "trunk dropout")
CALIBRATION = Calibration(temperature=1.3, class_scales=[1.0, 0.8], class_biases=[0.2, -0.1])


@pytest.fixture(scope="module")
def balls(tmp_path_factory):
    return write_synthetic_dataset(tmp_path_factory.mktemp("methods"))


def create_tiny_network(balls, method, architecture=TINY, augmentation_count=None):
    split = DatasetSplit(balls, "train")
    spec = ModelSpec(
        classes=split.classes,
        training_camera=split.camera,
        preprocessing=Preprocessing(pixel_count=96 * 128),
        architecture=architecture,
        method=method,
    )
    torch.manual_seed(0)
    store = load_labeled_store(split, spec, balls / "cache")
    return Network(spec), AugmentedDataset([store], spec, augmentation_count)


def run_main_phase(network, dataset, checkpoint_path=None, **options):
    config = TrainingConfig(**options)
    trainer.train_network(
        network, dataset, torch.ones(2), config, trainer.MAIN_PHASE, checkpoint_path
    )


def build_sample(dataset, row, augmentation_index):
    batch = dataset.build_batch([SampleKey(0, row, augmentation_index)], dataset.input_sizes[0])
    return {name: tensor.cpu() for name, tensor in batch.items()}


@pytest.fixture(scope="module")
def train_method(balls):
    @functools.cache
    def train(name):
        network, dataset = create_tiny_network(balls, METHODS[name])
        run_main_phase(network, dataset, epochs=40, learning_rate=1e-2)
        return network.cpu()

    return train


@pytest.fixture(scope="module", params=METHODS)
def trained(request, train_method):
    return request.param, train_method(request.param)


def test_each_method_trains_and_outputs_its_uncertainty_types(trained, balls):
    _, network = trained
    method, test = network.spec.method, DatasetSplit(balls, "test")
    predictor = Predictor(
        Manifest.create_uncalibrated(network.spec), TorchBackend(network), samples=6
    )
    metrics = evaluate_examples(predictor, test)
    assert metrics["miou"] > 0.75 and metrics["rel"] < 0.6

    prediction = predictor(test[0].rgb)
    is_sampled = method.dropout > 0 or method.member_count > 1
    assert predictor.samples == (6 if method.dropout else method.member_count)
    assert (prediction.depth.epistemic_std.max() > 1e-3) == is_sampled
    assert (prediction.segmentation.epistemic.max() > 1e-4) == is_sampled
    variance = prediction.depth.raw_aleatoric_variance
    assert (variance.min() > 0) == (method.aleatoric != "none")
    assert (np.ptp(variance) > 1e-4) == (method.aleatoric == "heteroscedastic")


def run_reference_head(head, cells):
    values, rest = head.output(head.hidden(cells).relu()).tensor_split([head.values], 1)
    return values, rest if rest.numel() else head.log_variance


@torch.no_grad()
def compute_reference_maps(network, inputs):
    """Run one full pass for each sample of each member, with the masks applied to the features."""
    image, probabilities, log_depths, variances = torch.tensor(inputs["image"]), [], [], []
    rows = zip(
        torch.tensor(inputs["head_dropout_masks"]),
        torch.tensor(inputs["trunk_dropout_masks"]),
        strict=True,
    )
    for row, trunk_row in rows:
        for branch, masks, trunk_masks in network.split_masks(row, trunk_row):
            features = branch.run_trunk(image[None], trunk_masks[None])[0]
            for member, mask in enumerate(masks.chunk(branch.member_count)):
                cells = features[0].flatten(1).T * mask
                logits = compute_class_logits(
                    *run_reference_head(branch.heads["segmentation"][member], cells)
                )
                calibrated = logits.double() * torch.tensor(inputs["logit_scales"])
                probabilities.append(
                    (calibrated + torch.tensor(inputs["logit_biases"])).softmax(-1)
                )
                mean, log_variance = run_reference_head(branch.heads["depth"][member], cells)
                log_depths.append(mean.double())
                variances.append(0 * mean + (0 if log_variance is None else log_variance.exp()))
    probabilities, log_depths = torch.stack(probabilities), torch.stack(log_depths)
    expected_entropy = torch.special.entr(probabilities).sum(-1, keepdim=True).mean(0)
    mean = probabilities.mean(0)

    def upsample(cells):
        size = (image.shape[0] // 2, image.shape[1] // 2)
        return resize_bilinear(cells.T.reshape(1, -1, *features.shape[2:]), size)[0].amax(0)

    return {
        "label_confidence": upsample(mean),
        "label_aleatoric": upsample(expected_entropy),
        "label_epistemic": upsample(torch.special.entr(mean).sum(-1, True) - expected_entropy),
        "depth": upsample(log_depths.mean(0)).exp(),
        "log_depth_aleatoric_variance": upsample(torch.stack(variances).mean(0)),
        "log_depth_epistemic_variance": upsample(log_depths.var(0, unbiased=False)),
    }


def test_batched_samples_match_reference_loop(trained, sample_image):
    name, network = trained[0], copy.deepcopy(trained[1])
    network.degradation_head = DegradationHead(network.branches[-1].backbone, 8)
    tolerances = {TorchBackend(network): 1e-4}
    if name in EXPORTED:
        graph = export_graph(network)  # its kernels are stored in float16
        tolerances |= {
            OnnxCpuBackend(graph): 2e-2,
            OnnxGpuBackend(convert_trunk_to_float16(graph), "cpu"): 2e-2,
        }
    for rgb, samples in ((sample_image, 6), (sample_image[:, :270], 1)):
        samples_per_member = network.spec.method.get_samples_per_member(samples)
        inputs = {
            "image": resize_to_input(rgb, network.spec.preprocessing),
            **draw_dropout_masks(
                np.random.default_rng(1), samples_per_member, network.spec, network.trunk_channels
            ),
            **CALIBRATION.get_logit_scaling(2),
        }
        expected = compute_reference_maps(network, inputs)
        expected["degradation"] = torch.tensor(TorchBackend(network)(inputs)["degradation"])
        for backend, tolerance in tolerances.items():
            maps = backend(inputs)
            for field, values in expected.items():
                bound = tolerance * values.max().item() + 1e-5
                np.testing.assert_allclose(maps[field], values, atol=bound, err_msg=field)


def test_adversarial_training_adds_gradient_of_perturbed_image(balls):
    network, dataset = create_tiny_network(balls, METHODS["neither"])
    branch, batch = network.eval().branches[0], build_sample(dataset, 0, 0)
    standard_step, adversarial_step = (
        TrainStep(network.spec, TrainingConfig(adversarial=step), torch.ones(2)) for step in (0, 2)
    )

    def compute_gradient(train_step, images):
        network.zero_grad()
        loss = train_step.backward(branch, {**batch, "images": images}, torch.ones(1, 0))
        return loss, branch.heads["depth"][0].output.weight.grad.clone()

    images = batch["images"].float().requires_grad_()
    clean_loss, clean_gradient = compute_gradient(standard_step, images)
    perturbed = (images + 2 * images.grad.sign()).clamp(0, 255).detach()
    perturbed_loss, perturbed_gradient = compute_gradient(standard_step, perturbed)
    assert perturbed_loss > clean_loss
    _, gradient = compute_gradient(adversarial_step, batch["images"])
    torch.testing.assert_close(gradient, clean_gradient + perturbed_gradient)


def test_frozen_transformer_computes_each_augmentation_once(balls, tmp_path):
    network, dataset = create_tiny_network(balls, Method(), TINY_TRANSFORMER, augmentation_count=2)
    backbone, calls = network.branches[0].backbone, []
    initial_weights = copy.deepcopy(backbone.state_dict())
    backbone.layers.register_forward_hook(lambda *_: calls.append(1))
    with network.use_feature_cache(tmp_path):
        run_main_phase(network, dataset, epochs=12, freeze=True)
        images = build_sample(dataset, 3, 1)["images"]
        cached_maps = network.cpu().branches[0].backbone(images)
    assert len(calls) == 2 * len(dataset.stores[0])
    # Training runs in bfloat16 where the processor has it.
    torch.testing.assert_close(cached_maps, backbone(images), atol=0.05, rtol=0)
    torch.testing.assert_close(backbone.state_dict(), initial_weights)


def test_adapters_alone_are_trained_and_stored_and_merge_exactly(balls):
    network, dataset = create_tiny_network(
        balls, Method(), TINY_TRANSFORMER.replace(adapter_rank=2)
    )
    backbone, images = network.branches[0].backbone, build_sample(dataset, 0, 0)["images"]
    initial_weights, initial_maps = copy.deepcopy(backbone.state_dict()), backbone(images)
    run_main_phase(network, dataset, epochs=4, learning_rate=3e-2)
    changed = {
        name
        for name, tensor in backbone.cpu().state_dict().items()
        if not torch.equal(tensor, initial_weights[name])
    }
    hub_architecture = network.spec.architecture.replace(use_hub_weights=True)
    network.spec = network.spec.replace(architecture=hub_architecture)
    stored = {name.partition(".backbone.")[2] for name in get_stored_weights(network)} - {""}
    assert changed == stored == {name for name in initial_weights if "adapter" in name}

    adapted_maps = backbone(images)
    assert (adapted_maps[-1] - initial_maps[-1]).abs().mean() > 0.01
    merge_adapters(network)
    assert not any("adapter" in name for name in network.state_dict())
    torch.testing.assert_close(backbone(images), adapted_maps)


def test_random_crops_align_across_resolutions_and_reach_every_cell():
    torch.manual_seed(0)
    cells = torch.arange(6 * 8).view(1, 6, 8).expand(200, -1, -1)
    crops = RandomCrops.sample(200, (6, 8), 0.5)
    pixels = cells.repeat_interleave(3, 1).repeat_interleave(3, 2)
    assert crops(cells).shape == (200, 3, 4) and len(crops(cells).unique()) == 48
    assert torch.equal(crops(pixels)[:, 1::3, 1::3], crops(cells))


def test_augmented_targets_follow_image_and_depth_follows_apparent_size(balls):
    _, dataset = create_tiny_network(balls, Method())
    distances, apparent_sizes = [], []
    for augmentation_index in range(40):
        sample = build_sample(dataset, 0, augmentation_index)
        is_ball = sample["class_targets"][0, 1] > 0
        pixels = sample["images"][0, 2::4, 2::4].float()
        redness = pixels[..., 0] - pixels[..., 1]
        if redness.max() > 30:  # not a grayscale augmentation
            assert (redness[is_ball] > redness.max() / 2).float().mean() > 0.85
        if is_ball.sum() == is_ball[2:-2, 2:-2].sum():
            distances.append(sample["depth"][0, 0][is_ball].median())
            apparent_sizes.append(is_ball.sum().sqrt())
    products = np.multiply(distances, apparent_sizes)
    assert max(distances) / min(distances) > 1.3
    assert np.median(np.abs(products / np.median(products) - 1)) < 0.03
    assert build_sample(dataset, 0, 0)["depth"].max() == pytest.approx(3.3, rel=0.02)


def test_ground_truth_overrides_sky_depth_which_overrides_teacher(balls):
    network, dataset = create_tiny_network(balls, Method())
    tensors = {name: rows[:1].cpu().clone() for name, rows in dataset.stores[0].tensors.items()}
    tensors["labels"][:], tensors["depth"][:] = 255, 0
    tensors["labels"][..., :80], tensors["depth"][..., :40] = 0, 2 * 500 / 60
    tensors["teacher_probabilities"] = torch.tensor([51, 204]).byte().view(1, 2, 1, 1)
    tensors["teacher_depth"] = torch.full((1, 1, 1, 1), 5 * 500 / 60)
    dataset = AugmentedDataset([ImageStore("", tensors)], network.spec, sky_class="wall")
    sample, columns = build_sample(dataset, 0, 0), [2, 12, 25]
    assert sample["depth"][0, 0, 10, columns].tolist() == pytest.approx([2, 100, 5], rel=0.01)
    assert sample["class_targets"][0, 1, 10, columns].tolist() == pytest.approx([0, 0, 0.8])


def test_student_learns_from_cached_pseudo_labels_alone(balls, train_method, tmp_path, monkeypatch):
    teacher = copy.deepcopy(train_method("both"))
    save_weights(teacher, tmp_path)
    write_manifest(tmp_path, Manifest.create_uncalibrated(teacher.spec))
    student, dataset = create_tiny_network(balls, Method())
    images = dataset.stores[0].tensors["images"].cpu()
    names = ["teacher_probabilities", "teacher_depth", "teacher_features"]

    def label_images():
        labeler = Teacher(tmp_path, DatasetSplit(balls, "train"), tmp_path / "cache")
        return labeler.add_pseudo_labels(ImageStore("unlabeled", {"images": images}), names)

    unlabeled = label_images()
    monkeypatch.setattr("uncertainty_perception.training.distillation.load_network", None)
    torch.testing.assert_close(label_images().tensors, unlabeled.tensors)

    ignored_labels = torch.full((8, 1, 1, 1), 255, dtype=torch.uint8)
    labeled = ImageStore("ignored", unlabeled.tensors | {"labels": ignored_labels})
    dataset = AugmentedDataset([labeled, unlabeled], student.spec)
    weight_names, branch = set(student.state_dict()), student.branches[0]
    with attach_distillation_heads(student, dataset):
        run_main_phase(student, dataset, epochs=10, crop=0.75, learning_rate=1e-2)
        sample, _ = build_sample(dataset, 1, 0), student.cpu()
        features, feature_maps = branch.run_trunk(sample["images"], torch.ones(1, 0))
        feature_loss = branch.distillation_head(features, feature_maps, sample["teacher_features"])
    assert feature_loss < 0.7  # 1 without training
    assert set(student.state_dict()) == weight_names
    predictor = Predictor(Manifest.create_uncalibrated(student.spec), TorchBackend(student), 6)
    metrics = evaluate_examples(predictor, DatasetSplit(balls, "test"))
    assert metrics["miou"] > 0.75 and metrics["rel"] < 0.35


@pytest.mark.parametrize(("augmentation_count", "cached_count"), [(1, 2), (2, 2), (3, 3)])
def test_each_cached_augmentation_has_one_size(balls, augmentation_count, cached_count):
    network, dataset = create_tiny_network(balls, Method())
    tensors = dataset.stores[0].select_rows(slice(1)).tensors
    wide = {
        name: rows.repeat_interleave(2, 2 if name == "images" else 3)
        for name, rows in tensors.items()
    }
    stores = [ImageStore("", tensors), ImageStore("", wide)]
    dataset, rng = (
        AugmentedDataset(stores, network.spec, augmentation_count),
        np.random.default_rng(0),
    )
    config, zoom_range = TrainingConfig(batch_size=2), trainer.MAIN_PHASE.zoom_range
    first_images = {
        batch["images"][0].cpu().numpy().tobytes()
        for _ in range(60)
        for batch in dataset.generate_epoch(config, zoom_range, rng)
    }
    assert len(first_images) == cached_count


def test_time_limit_replaces_epoch_count(monkeypatch):
    timestamps = iter(range(100, 1000, 15))
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: next(timestamps)))
    schedule = trainer.Schedule(TrainingConfig(epochs=1, minutes=1), trainer.MAIN_PHASE, 2)
    factors = []
    while schedule.progress < 1:
        factors.append(schedule.learning_rate_factor)
        schedule.step()
    assert factors == pytest.approx([0.02, 0.02, 0.75, 0.5, 0.25])


def test_resumed_run_equals_uninterrupted_run(balls, tmp_path, monkeypatch):
    def train(checkpoint_name):
        network, dataset = create_tiny_network(balls, Method())
        run_main_phase(network, dataset, tmp_path / checkpoint_name, epochs=3)
        return network.state_dict()

    calls, backward = [], TrainStep.backward

    def interrupt_second_call(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return backward(*arguments)

    monkeypatch.setattr(TrainStep, "backward", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        train("interrupted.pt")
    resumed = train("interrupted.pt")
    assert len(calls) == 4
    if not torch.cuda.is_available():  # whose kernels are not deterministic
        torch.testing.assert_close(resumed, train("uninterrupted.pt"))
