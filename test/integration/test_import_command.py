"""`import`, and the commands that run its result."""

import csv
import json
import shutil

import cv2
import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

onnx = pytest.importorskip("onnx", reason="needs the extra [train]")
torch = pytest.importorskip("torch", reason="needs the extra [train]")

from support.synthetic_dataset import write_synthetic_dataset
from support.user_networks import HEIGHT, IMAGE, MEAN, STD, WIDTH, build_network, save_network
from uncertainty_perception import Estimator, PerceptionError, import_model
from uncertainty_perception.backends.onnx_gpu import OnnxGpuBackend
from uncertainty_perception.cli.main import commands
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.data.dataset import open_split
from uncertainty_perception.importing.config import ImportConfig
from uncertainty_perception.importing.network_source import read_onnx_file
from uncertainty_perception.importing.scoring import Scorer
from uncertainty_perception.importing.tensor_selection import select_output
from uncertainty_perception.importing.user_network import wrap_network
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.monitoring.causes import Cause
from uncertainty_perception.monitoring.scores import FrameScores


def run_command(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def run_original(path, rgb):
    resized = cv2.resize(rgb, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA).transpose(2, 0, 1)
    image = (resized / np.float32(255) - MEAN) / STD
    return onnxruntime.InferenceSession(path).run(None, {"image": image[None]})[0][0]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("import")
    write_synthetic_dataset(root / "balls")
    return root


@pytest.fixture(scope="module")
def example(root):
    return open_split(root / "balls", "test")[0]


@pytest.fixture(scope="module")
def model(root):
    """Its weights are external data, which the model directory must not depend on."""
    (root / "network").mkdir()
    path = root / "network" / "network.onnx"
    onnx.save(build_network(), path, save_as_external_data=True, size_threshold=0)
    output = run_command("import", path, root / "balls", "--out", root / "model")
    assert "2 classes" in output and "ece" in output
    shutil.rmtree(path.parent)
    return root / "model"


def test_labels_are_the_originals_with_calibrated_confidence(model, example, tmp_path):
    estimator = Estimator(model)
    first, second = (estimator(example.rgb) for _ in range(2))
    expected = run_original(save_network(tmp_path / "network.onnx"), example.rgb).argmax(0)
    assert np.array_equal(first.segmentation.labels, expected) and expected.any()
    assert estimator.classes == ["wall", "ball"] and first.depth is None
    assert estimator.manifest.is_calibrated and estimator.manifest.metrics["val"]["ece"] < 0.02
    assert not np.array_equal(
        first.unadjusted.segmentation.epistemic, second.unadjusted.segmentation.epistemic
    )
    assert not first.not_sure and estimator(CAMERA_FAULTS["dark"](example.rgb)).not_sure
    assert estimator(np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)).not_sure


def test_gpu_backend_binds_the_graph(model, example):
    estimator, backend = (
        Estimator(model),
        OnnxGpuBackend((model / "graph.onnx").read_bytes(), "cpu"),
    )
    prediction = Predictor(estimator.manifest, backend, 10)(example.rgb)
    assert prediction.confidence == pytest.approx(estimator(example.rgb).confidence)


def test_every_command_runs_or_refuses_an_imported_model(model, root, tmp_path):
    dataset = root / "balls"
    for name, source in {
        "predict": dataset / "test",
        "evaluate": dataset,
        "calibrate": dataset,
        "baseline": dataset / "test" / "images",
        "export": model,
    }.items():
        run_command(name, source, "--model", model, "--out", tmp_path / name)
    assert json.loads((tmp_path / "evaluate" / "metrics.json").read_text())["miou"] > 0.8
    with (tmp_path / "predict" / "scores.csv").open() as table:
        assert len(list(csv.DictReader(table))) == 6
    for name in ("calibrate", "baseline", "export"):
        assert Estimator(tmp_path / name).classes == ["wall", "ball"]
    for arguments in (
        ("train", dataset, "--model", model),
        ("train", dataset, "--teacher", model),
        ("export", model, "--int8", dataset),
        ("predict", dataset / "test", "--model", model, "--device", "torch"),
    ):
        with pytest.raises(PerceptionError, match="is an imported model"):
            run_command(*arguments, "--out", tmp_path / "refused")


def test_metric_depth_is_the_originals_with_calibrated_intervals(root, example, tmp_path):
    path = save_network(tmp_path / "depth.onnx", head="metric")
    manifest = import_model(path, root / "balls", tmp_path / "model", task="depth")
    assert 0.87 < manifest.metrics["val"]["coverage90"] < 0.93
    prediction = Estimator(tmp_path / "model")(example.rgb, fx=60.0)
    assert np.allclose(prediction.depth.mean, run_original(path, example.rgb)[0], rtol=1e-4)
    assert prediction.depth.is_metric and prediction.depth.epistemic_std.min() > 0


def test_relative_depth_is_metric_only_with_an_anchor(root, example, tmp_path):
    path = save_network(tmp_path / "inverse.onnx", head="inverse")
    output = run_command(
        "import", path, root / "balls", "--task", "depth", "--out", tmp_path / "model"
    )
    assert "relative depth" in output
    estimator = Estimator(tmp_path / "model")
    alone = estimator(example.rgb, fx=60.0)
    scores = FrameScores.from_prediction(alone, example.rgb, estimator.manifest.baseline)
    assert alone.not_sure and not alone.depth.is_metric and scores.diagnose() is Cause.NO_ANCHOR
    # The same image, of a scene that is four times as large as those of the dataset.
    truth, measured = 4 * example.depth, np.zeros_like(example.depth)
    measured[7::15, 10::20] = truth[7::15, 10::20]
    for _ in range(30):
        anchored = estimator(example.rgb, fx=60.0, measured_depth=measured)
    assert anchored.depth.is_metric and not anchored.not_sure
    assert np.median(anchored.depth.mean) == pytest.approx(np.median(truth), rel=0.1)


def test_torch_module_with_unlabeled_images_gives_an_uncalibrated_alarm(
    root, example, tmp_path, caplog
):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU(), torch.nn.Conv2d(8, 3, 1)
    module = torch.nn.Sequential(*layers)
    manifest = import_model(module, root / "balls" / "train" / "images", tmp_path / "model")
    assert module.training and not manifest.is_calibrated and not manifest.metrics
    estimator = Estimator(tmp_path / "model")
    assert "uncalibrated" in caplog.text and estimator.classes == ["class_0", "class_1", "class_2"]
    image = torch.from_numpy((example.rgb.transpose(2, 0, 1) / np.float32(255) - MEAN) / STD)
    labels = estimator(example.rgb).segmentation.labels
    assert np.mean(labels == module(image).argmax(0).numpy()) > 0.99
    assert estimator(np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)).not_sure


def score_network(path, root, **options):
    """Run the steps of `import` that come before the fitting, and return the accuracy."""
    config = ImportConfig(**options)
    network = wrap_network(read_onnx_file(path), config, (160, 120))
    scorer = Scorer(select_output(network, config), ["wall", "ball"], (), config)
    examples = list(open_split(root / "balls", "val"))
    scorer.find_output_format(network, examples)
    return scorer.compute_scores(network, examples).accuracies.mean()


@pytest.mark.parametrize(
    "form",
    [
        {"opset": 9},
        {"opset": 21},
        {"image": "float[batch, 3, height, width] image"},
        {"head": "binary"},
        {"after": "result = Softmax<axis=1>(scores)"},
        {"after": "result = ArgMax<axis=1>(scores)", "outputs": "int64[] result"},
        {
            "image": f"float[1, {HEIGHT}, {WIDTH}, 3] image",
            "before": "x = Transpose<perm=[0, 3, 1, 2]>(image)",
            "after": "result = Transpose<perm=[0, 2, 3, 1]>(scores)",
        },
        {
            "image": IMAGE.replace("float", "float16"),
            "before": "x = Cast<to=1>(image)",
            "after": "result = Cast<to=10>(scores)\n mean = ReduceMean(scores)",
            "outputs": "float[] mean, float16[] result",
        },
    ],
    ids=str,
)
def test_layouts_and_types_are_read_from_the_graph(form, root, tmp_path):
    assert score_network(save_network(tmp_path / "network.onnx", **form), root) > 0.95


TWO_OUTPUTS = {
    "after": "out = Identity(scores)\n aux = Neg(scores)",
    "outputs": "float[] out, float[] aux",
}


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ({}, {"mean": (0, 0, 0), "std": (1, 1, 1)}, "normalization seems wrong.*--mean 0.485"),
        ({}, {"bgr": True}, "normalization seems wrong"),
        ({}, {"mean": (124, 116, 104)}, "expected values from 0 to 1"),
        ({"head": "swapped"}, {}, "class order seems wrong.*--classes"),
        ({}, {"classes": ["wall", "floor"]}, r"differ in \['ball', 'floor'\]"),
        ({}, {"classes": ["a", "b", "c"]}, "has 2 classes.*--classes names 3"),
        ({"head": "binary"}, {}, "--task depth or --task segmentation"),
        ({}, {"task": "depth"}, "expected a map of one channel"),
        (TWO_OUTPUTS, {}, r"--output, one of \['out', 'aux'\]"),
        (TWO_OUTPUTS, {"output": "logits"}, "--output is 'logits'"),
        ({"image": "float[n, c, h, w] image"}, {}, "--layout"),
        ({"image": f"{IMAGE}, float[1] fx"}, {}, r"inputs \['image', 'fx'\]"),
        ({"image": "float[4, 3, 72, 96] image"}, {}, "expected one image with 3 channels"),
        ({}, {"size": (320, 240)}, "--size is 320 240"),
        ({"image": "float[1, 3, 9000, 9000] image"}, {}, "at most 2,228,224 pixels"),
        ({"head": "metric"}, {"depth_type": "metric", "depth_scale": 1000}, "--depth-scale"),
        ({"head": "inverse"}, {"depth_type": "relative"}, "rank correlation"),
        ({}, {"means": (0, 0, 0)}, "invalid option: means"),
    ],
)
def test_wrong_or_missing_option_is_named(form, options, message, root, tmp_path):
    path = save_network(tmp_path / "network.onnx", **form)
    with pytest.raises(PerceptionError, match=message):
        import_model(path, root / "balls", tmp_path / "model", **options)
    assert [*tmp_path.iterdir()] == [path]


def test_class_names_reorder_the_channels(root, example, tmp_path):
    path = save_network(tmp_path / "network.onnx", head="swapped")
    run_command(
        "import", path, root / "balls", "--classes", "ball, wall", "--out", tmp_path / "model"
    )
    labels = Estimator(tmp_path / "model")(example.rgb).segmentation.labels
    assert np.array_equal(labels, 1 - run_original(path, example.rgb).argmax(0))


@pytest.mark.parametrize("location", ["../outside.bin", "{tmp_path}/outside.bin", "link.bin"])
def test_external_data_outside_the_directory_is_refused(location, tmp_path):
    model, directory = build_network(), tmp_path / "network"
    tensor = model.graph.initializer[0]
    (tmp_path / "outside.bin").write_bytes(tensor.raw_data)
    directory.mkdir()
    (directory / "link.bin").symlink_to(tmp_path / "outside.bin")
    onnx.external_data_helper.set_external_data(tensor, location.format(tmp_path=tmp_path))
    tensor.ClearField("raw_data")
    (directory / "network.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(PerceptionError, match="expected a file inside"):
        read_onnx_file(directory / "network.onnx")


@pytest.mark.parametrize(
    ("domain", "op_type"), [("ai.onnx.contrib", "PyOp"), ("com.microsoft", "EPContext")]
)
def test_operator_that_loads_code_is_refused(domain, op_type, tmp_path):
    model = build_network()
    model.graph.node[0].domain, model.graph.node[0].op_type = domain, op_type
    onnx.save(model, tmp_path / "network.onnx")
    with pytest.raises(PerceptionError, match=f"operator '{op_type}'"):
        read_onnx_file(tmp_path / "network.onnx")


@pytest.mark.parametrize("name", ["truncated.onnx", "empty.onnx", "pickled.pt"])
def test_other_files_are_refused_unread(name, tmp_path):
    (tmp_path / name).write_bytes(
        build_network().SerializeToString()[: 0 if "empty" in name else 300]
    )
    with pytest.raises(PerceptionError, match="is not an ONNX file"):
        read_onnx_file(tmp_path / name)
