"""The large models, whose backbone comes from the model hub."""

import os
import subprocess
import sys

import pytest

from uncertainty_perception import Estimator, PerceptionError
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.evaluation.evaluator import evaluate_examples
from uncertainty_perception.model_format import graph_template


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    constants = pytest.importorskip("huggingface_hub.constants", reason="needs the extra [train]")
    monkeypatch.setenv("HF_HOME", constants.HF_HOME)  # downloads stay where they are
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_first_use_without_the_hub_fails_in_one_line_and_leaves_nothing(run_cli, tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = run_cli("export", "road_large", env=offline)
    assert result.returncode == 1 and "from the model hub" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr and not list(tmp_path.glob("uncertainty_perception/*"))


def test_backbone_with_another_checksum_is_refused(monkeypatch, tmp_path):
    (tmp_path / "other.safetensors").write_bytes(b"other weights")
    monkeypatch.setattr(
        graph_template, "download_backbone", lambda *_: tmp_path / "other.safetensors"
    )
    with pytest.raises(PerceptionError, match=r"SHA-256 of .*other\.safetensors starts with"):
        Estimator("indoor_large")


def test_export_needs_no_torch_and_its_result_runs_offline(run_cli, tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, timm=None, onnx=None);"
        "from uncertainty_perception.cli.main import main; main()"
    )
    arguments = ["export", "indoor_large", "--device", "cpu", "--out", tmp_path / "robot"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = run_cli("export", tmp_path / "robot", env=offline | {"XDG_CACHE_HOME": "/nonexistent"})
    assert result.returncode == 0, result.stderr


def test_filled_template_matches_the_weights(sample_image):
    filled, reference = (
        Estimator("indoor_large", device=device)(sample_image) for device in ("cpu", "torch")
    )
    assert (filled.segmentation.labels == reference.segmentation.labels).mean() > 0.99
    assert filled.depth.mean == pytest.approx(reference.depth.mean, rel=0.03)


@pytest.mark.parametrize(
    ("model", "data", "step", "least"),
    [
        ("indoor_large", "nyuv2", 8, {"pixel_accuracy": 0.7, "delta1": 0.8, "coverage90": 0.82}),
        ("road_large", "camvid", 20, {"pixel_accuracy": 0.93, "miou": 0.72}),
    ],
)
def test_large_model_is_accurate(real_data_directory, sample_image, model, data, step, least):
    estimator = Estimator(model, device="cpu")
    figures = evaluate_examples(
        estimator,
        DatasetSplit(real_data_directory / data, "val").select_subset("val", slice(0, None, step)),
    )
    assert all(figures[name] >= bound for name, bound in least.items()), figures
    width, height = estimator(sample_image[:, :270]).size
    assert width / height == pytest.approx(270 / 480, rel=0.05)
    assert estimator(0 * sample_image).not_sure
