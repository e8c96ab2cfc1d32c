"""`train`, `calibrate` and `export`, as a user calls them."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pytest

from uncertainty_perception import Estimator, PerceptionError
from uncertainty_perception.cli.train import parse_method_options, train
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.evaluation.evaluator import evaluate_examples
from uncertainty_perception.io.image_files import write_image
from uncertainty_perception.model_format.directory import (
    BUNDLED_MODELS_DIRECTORY,
    GRAPH_FILENAME,
    MANIFEST_FILENAME,
    WEIGHTS_FILENAME,
    read_graph,
    read_manifest,
    write_manifest,
)
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.spec import Method, ModelSpec
from uncertainty_perception.monitoring.scores import FrameScores
from uncertainty_perception.visualization.dashboard import FrameViews

torch = pytest.importorskip("torch", reason="needs the extra [train]")

from uncertainty_perception.backends.onnx_cpu import OnnxCpuBackend
from uncertainty_perception.backends.pytorch import TorchBackend
from uncertainty_perception.export import quantization
from uncertainty_perception.export.onnx_export import rebuild_model
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.networks.weights import load_network, save_weights
from uncertainty_perception.training.config import FROZEN_BACKBONE_CONFIG
from uncertainty_perception.training.distillation import select_teacher_targets
from uncertainty_perception.training.initialization import initialize_network
from uncertainty_perception.training.pipeline import train_model

VERSION_1 = Path(__file__).parents[1] / "models" / "version1"
VERSION_2 = VERSION_1.with_name("version2")
VERSION_3 = VERSION_1.with_name("version3")
VERSION_4 = VERSION_1.with_name("version4")
ONE_EPOCH = {"epochs": 1}


def test_killed_run_resumes_and_writes_calibrated_model(run_cli, dataset, tmp_path, sample_image):
    out = tmp_path / "model"
    arguments = ["train", dataset, "--out", out, "--model", "indoor", "--freeze", "--epochs", 60]
    command = [sys.executable, "-m", "uncertainty_perception", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        while first.poll() is None and not list(tmp_path.glob(".model.training/*.pt")):
            time.sleep(0.05)
        with pytest.raises(PerceptionError, match="another run is training"):
            train_model([dataset], out, str(VERSION_1), training_config=ONE_EPOCH)
        first.kill()
    assert not out.exists()

    result = run_cli(*arguments)
    assert result.returncode == 0, result.stderr
    assert "Resuming after epoch" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["balls", "model"]
    estimator = Estimator(out)
    assert estimator.classes == ["wall", "ball"]
    metrics = evaluate_examples(estimator, DatasetSplit(dataset, "test"))
    assert metrics["miou"] > 0.85 and metrics["rel"] < 0.4
    assert metrics["ece"] < 0.05 and 0.8 < metrics["coverage90"] < 0.97
    assert estimator(np.zeros((120, 160, 3), np.uint8)).not_sure
    assert estimator(sample_image).not_sure  # it has only ever seen balls


@pytest.mark.parametrize(
    ("missing", "task", "method"),
    [
        ("labels", "segmentation", {"member_count": 2, "ensemble": "networks"}),
        ("depth", "depth", {"aleatoric": "none", "dropout": 0}),
    ],
)
def test_train_with_one_task_and_no_val_split(
    dataset, tmp_path, sample_image, missing, task, method
):
    for directory in (*dataset.glob(f"*/{missing}"), dataset / "val"):
        shutil.rmtree(directory)
    out = tmp_path / "model"
    manifest = train_model([dataset], out, str(VERSION_1), training_config=ONE_EPOCH, method=method)
    assert load_network(out).spec.method == Method(**method)
    prediction = Estimator(out)(sample_image)
    assert getattr(prediction, task) is None
    remaining = prediction.depth or prediction.segmentation
    assert prediction.confidence == pytest.approx(remaining.confidence.mean())
    assert 0 < prediction.shift < np.inf
    scores = FrameScores.from_prediction(prediction, sample_image, manifest.baseline)
    assert (
        FrameViews(sample_image, prediction, scores, manifest.spec.classes).dashboard.shape[1]
        > 1000
    )


@pytest.mark.parametrize(
    ("missing", "freeze", "metric", "tolerance"),
    [
        ("labels", True, "miou", 1e-3),
        ("labels", False, "miou", 0.05),
        ("depth", True, "rel", 0.1),
    ],
)
def test_fine_tuning_keeps_the_task_that_the_data_lacks(
    dataset, tmp_path, missing, freeze, metric, tolerance
):
    partial_dataset = shutil.copytree(dataset, tmp_path / "partial")
    for directory in partial_dataset.glob(f"*/{missing}"):
        shutil.rmtree(directory)
    out, config = tmp_path / "model", {"epochs": 10, "freeze": freeze}
    train_model([partial_dataset], out, str(VERSION_4), weights_only=True, training_config=config)
    before, after = (
        evaluate_examples(
            Predictor(read_manifest(model), TorchBackend(load_network(model)), 10),
            DatasetSplit(dataset, "val"),
        )
        for model in (VERSION_4, out)
    )
    assert after[metric] == pytest.approx(before[metric], abs=tolerance)
    assert read_manifest(out).calibration == read_manifest(VERSION_4).calibration


@pytest.mark.parametrize(
    ("options", "overrides"),
    [
        ({}, {}),
        ({"uncertainty": "both"}, {}),
        ({"uncertainty": "none"}, {"aleatoric": "none", "dropout": 0}),
        ({"uncertainty": "aleatoric"}, {"dropout": 0}),
        ({"uncertainty": "epistemic", "members": 3}, {"aleatoric": "none", "member_count": 3}),
        ({"dropout_in": "network"}, {"trunk_dropout": 0.02}),
        ({"likelihood": "gaussian"}, {"likelihood": "gaussian"}),
    ],
)
def test_options_select_method(options, overrides):
    assert Method(**parse_method_options(options)) == Method(**overrides)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--uncertainty aleatoric --members 3", "--members is for epistemic"),
        ("--uncertainty none --aleatoric homoscedastic", "--aleatoric is for aleatoric"),
        ("--uncertainty epistemic --dropout 0", "needs --dropout above 0"),
        ("--epochs 0 --model indoor", "--epochs 0 needs --model, with its own"),
        ("--unfamiliar nowhere", "nowhere does not exist"),
        ("--ensemble networks", "needs --members"),
        ("--backbone resnet19", "'resnet19' is not a timm backbone"),
        ("--backbone resnet18 --model indoor", "not both"),
        ("--model indoor --epochs 3 --minutes 1", "--epochs or --minutes"),
        ("--model indoor --adapter-rank 4", "needs a vision transformer"),
        ("--model indoor --unlabeled nowhere", "--unlabeled is 'nowhere'"),
        ("--model indoor --sky-class sky", "--sky-class is 'sky', expected one of"),
        ("--unlabeled-fraction 0.5", "needs --teacher and --unlabeled"),
        ("--weights-only --unfamiliar .", "which --weights-only skips"),
    ],
)
def test_train_rejects_invalid_options(dataset, tmp_path, options, message):
    arguments = [str(dataset), "--out", str(tmp_path / "model"), *options.split()]
    with pytest.raises((PerceptionError, click.UsageError), match=message) as raised:
        train.main(arguments, standalone_mode=False)
    assert "\n" not in str(raised.value) and list(tmp_path.iterdir()) == [dataset]


def test_train_rejects_teacher_without_usable_targets():
    student, teacher = ModelSpec(classes=["wall", "ball"]), ModelSpec(classes=["road", "car"])
    assert select_teacher_targets(teacher, student, freeze=False) == ["teacher_features"]
    with pytest.raises(PerceptionError, match="--teacher shares neither"):
        select_teacher_targets(teacher, student, freeze=True)


def test_weights_only_model_combines_datasets_and_is_not_exported(dataset, tmp_path):
    depth_dataset = shutil.copytree(dataset, tmp_path / "depth_only")
    for directory in (*dataset.glob("*/depth"), *depth_dataset.glob("*/labels")):
        shutil.rmtree(directory)
    options = ["--model", VERSION_4, "--teacher", VERSION_4, "--unlabeled", dataset / "test/images"]
    arguments = [dataset, depth_dataset, "--out", tmp_path / "model", "--weights-only", *options]
    train.main([*map(str, arguments), "--epochs", "2"], standalone_mode=False)
    metrics = read_manifest(tmp_path / "model").metrics["val"]
    assert metrics["miou"] > 0.8 and metrics["rel"] < 0.4
    with pytest.raises(PerceptionError, match=r"--weights-only.*--epochs 0"):
        rebuild_model(tmp_path / "model", tmp_path / "exported")


def test_added_task_starts_with_the_degradation_of_the_initial_task(tmp_path):
    both = load_network(VERSION_4)
    labels_only = initialize_network(
        both.spec.replace(training_camera=None), VERSION_4, FROZEN_BACKBONE_CONFIG
    )
    save_weights(labels_only, tmp_path)
    write_manifest(tmp_path, Manifest.create_uncalibrated(labels_only.spec))
    head = initialize_network(both.spec, tmp_path, FROZEN_BACKBONE_CONFIG).degradation_head
    cells = head.mean + head.std * torch.randn(20, head.input_count)
    expected = both.degradation_head(cells)[:, :1].expand(-1, 2)
    torch.testing.assert_close(head(cells), expected, atol=0.02, rtol=0.01)


def test_invalid_dataset_leaves_no_output(dataset, tmp_path):
    (dataset / "train/images/5.jpg").write_text("?")
    with pytest.raises(PerceptionError, match=r"5\.jpg is not a"):
        train_model([dataset], tmp_path / "model", "indoor")
    assert list(tmp_path.iterdir()) == [dataset]


@pytest.mark.parametrize("command", ["train", "calibrate", "baseline", "evaluate", "export"])
def test_commands_reject_existing_output(run_cli, dataset, command):
    before = sorted(dataset.rglob("*"))
    result = run_cli(
        command, "indoor" if command == "export" else dataset, "--out", dataset / "val"
    )
    assert result.returncode == 1 and "exists" in result.stderr
    assert sorted(dataset.rglob("*")) == before


def test_format_1_metrics_are_unchanged(dataset):
    metrics = evaluate_examples(Estimator(VERSION_1, device="cpu"), DatasetSplit(dataset, "test"))
    expected = {"miou": 0.926, "ece": 0.0255, "rel": 0.1574, "coverage90": 0.8977, "not_sure": 0}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=2e-3)


def test_format_2_metrics_are_unchanged_from_graph_and_weights(dataset):
    stored = Estimator(VERSION_2, device="cpu")
    from_weights = Predictor(stored.manifest, TorchBackend(load_network(VERSION_2)), samples=10)
    expected = {"miou": 0.9232, "ece": 0.0168, "rel": 0.1728, "coverage90": 0.8857, "not_sure": 0}
    for predictor in (stored, from_weights):
        metrics = evaluate_examples(predictor, DatasetSplit(dataset, "test"))
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=2e-3)


def test_format_3_metrics_are_unchanged_from_graph_and_weights(dataset, sample_image):
    stored = Estimator(VERSION_3, device="cpu")
    from_weights = Predictor(stored.manifest, TorchBackend(load_network(VERSION_3)), samples=10)
    dark = [replace(example, rgb=example.rgb // 6) for example in DatasetSplit(dataset, "test")]
    expected = {"miou": 0.2734, "ece": 0.2034, "rel": 0.3265, "coverage90": 1.0, "not_sure": 1.0}
    for predictor in (stored, from_weights):
        metrics = evaluate_examples(predictor, dark)
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=5e-3)
        assert not predictor(sample_image).not_sure  # its site


def test_format_4_metrics_are_unchanged_from_graphs_and_weights(dataset):
    stored = Estimator(VERSION_4, device="cpu")
    float16_backend = OnnxCpuBackend(read_graph(VERSION_4, stored.manifest, float16=True))
    expected = {"miou": 0.908, "ece": 0.0098, "rel": 0.1726, "coverage90": 0.888, "not_sure": 0}
    for predictor in (
        stored,
        Predictor(stored.manifest, float16_backend, 10),
        Estimator(VERSION_4, device="torch"),
    ):
        metrics = evaluate_examples(predictor, DatasetSplit(dataset, "test"))
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=5e-3)


def test_quantization_is_rejected_if_val_metrics_drop(dataset, tmp_path):
    directory = shutil.copytree(VERSION_3, tmp_path / "model")
    before, after = quantization.quantize_model(directory, dataset)
    assert before != after and after == pytest.approx(before, abs=0.02)
    assert b"QuantizeLinear" in (directory / GRAPH_FILENAME).read_bytes()
    for image in (dataset / "train/images").iterdir():  # for ranges that are too small
        write_image(image, np.zeros((120, 160, 3), np.uint8))
    with pytest.raises(PerceptionError, match=r"int8 changes \w+ on val from"):
        quantization.quantize_model(shutil.copytree(VERSION_3, tmp_path / "other"), dataset)


def test_calibrate_migrates_format_1_and_refits_only_calibration(run_cli, dataset, tmp_path):
    miscalibrated = shutil.copytree(VERSION_1, tmp_path / "miscalibrated")
    manifest = json.loads((miscalibrated / MANIFEST_FILENAME).read_text())
    manifest["calibration"]["temperature"] = 8
    manifest["calibration"]["depth"]["variance_scale"] = 100
    (miscalibrated / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    result = run_cli(
        "calibrate", dataset, "--model", miscalibrated, "--out", tmp_path / "recalibrated"
    )
    assert result.returncode == 0, result.stderr

    models = [
        Estimator(directory, device="cpu")
        for directory in (miscalibrated, tmp_path / "recalibrated")
    ]
    before, after = (evaluate_examples(model, DatasetSplit(dataset, "test")) for model in models)
    assert before["ece"] > 0.15 and before["coverage90"] > 0.99
    assert after["ece"] < 0.04 and 0.85 < after["coverage90"] < 0.95
    rgb, scale = DatasetSplit(dataset, "test")[0].rgb, models[1].manifest.calibration.depth.scale
    original_depth, depth = (model(rgb).depth.mean for model in models)
    assert depth == pytest.approx(scale * original_depth, rel=2e-3) and after["rel"] < before["rel"]
    assert (
        json.loads((tmp_path / "recalibrated" / MANIFEST_FILENAME).read_text())["format_version"]
        == 8
    )
    assert models[1].manifest.baseline.features == models[0].manifest.baseline.features
    weights = (
        load_network(directory).state_dict()
        for directory in (miscalibrated, tmp_path / "recalibrated")
    )
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_zero_epochs_keep_network_and_fit_alarm_with_unlabeled_images(
    dataset, tmp_path, sample_image
):
    write_image(tmp_path / "garage.png", sample_image)
    (tmp_path / "other_scenes").mkdir()
    other_scenes = [example.rgb[..., ::-1] for example in DatasetSplit(dataset, "train")]  # blue
    for index, image in enumerate(2 * other_scenes):
        write_image(tmp_path / "other_scenes" / f"{index}.png", image)
    train_model(
        [dataset],
        tmp_path / "new",
        str(VERSION_2),
        unlabeled_sources=[str(tmp_path / "other_scenes")],
        ood_source=str(tmp_path / "garage.png"),
        training_config={"epochs": 0},
    )
    old, new = Estimator(VERSION_2, device="cpu"), Estimator(tmp_path / "new", device="cpu")
    rgb = DatasetSplit(dataset, "test")[0].rgb
    clean = new(rgb)
    np.testing.assert_allclose(clean.depth.mean, old(rgb).depth.mean, rtol=5e-3)
    assert not clean.not_sure and clean.confidence > 0.9
    assert not new(rgb[..., ::-1]).not_sure
    assert 0 < new.manifest.baseline.max_sampled_epistemic < new.manifest.baseline.median_epistemic
    for image in (rgb // 20, sample_image):
        assert new(image).epistemic_ratio > 3 and new(image).not_sure


def test_load_network_rejects_mismatched_weight_shapes(tmp_path):
    directory = shutil.copytree(VERSION_1, tmp_path / "mixed")
    shutil.copyfile(
        BUNDLED_MODELS_DIRECTORY / "indoor" / WEIGHTS_FILENAME, directory / WEIGHTS_FILENAME
    )
    with pytest.raises(PerceptionError, match=r"tensor .* has shape .*, expected"):
        load_network(directory)
