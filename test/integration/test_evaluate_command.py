"""The `evaluate` command."""

import base64
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from support.synthetic_dataset import write_garage_dataset
from uncertainty_perception import Estimator
from uncertainty_perception.cli.main import commands
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.evaluation.evaluator import evaluate_examples, predict_example
from uncertainty_perception.model_format.directory import (
    BUNDLED_MODELS_DIRECTORY,
    MANIFEST_FILENAME,
)

MARKUP = "<script>alert(1)</script> {{ 7*7 }} $x$"


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def test_report_is_self_contained_and_escapes_class_names(run_cli, dataset, tmp_path):
    model = shutil.copytree(BUNDLED_MODELS_DIRECTORY / "indoor", tmp_path / "model")
    manifest = json.loads((model / MANIFEST_FILENAME).read_text())
    manifest["spec"]["classes"][1] = MARKUP
    (model / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    config = yaml.safe_load((dataset / "dataset.yaml").read_text())
    config["classes"] = manifest["spec"]["classes"]
    (dataset / "dataset.yaml").write_text(yaml.safe_dump(config))

    result = run_cli(
        "evaluate", dataset, "--model", model, "--out", tmp_path / "out", "--device", "cpu"
    )
    assert result.returncode == 0, result.stderr
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    expected = evaluate_examples(Estimator(model, device="cpu"), DatasetSplit(dataset, "test"))
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert {"nll", "brier", "uncalibrated_ece"} < set(metrics) and metrics["pictures"] == 6

    page = ReportParser(tmp_path / "out/report.html")
    assert MARKUP in page.text and "script" not in page.tags
    assert f"{100 * metrics['rel']:.1f}" in page.text
    signatures = [base64.b64decode(url.partition(";base64,")[2])[:2] for url in page.urls]
    assert (signatures.count(b"<?"), signatures.count(b"\xff\xd8"), len(signatures)) == (5, 8, 13)


@pytest.mark.parametrize(
    ("model", "tasks", "warning"),
    [
        ("indoor", {"depth"}, "Using depth alone"),
        (Path(__file__).parents[1] / "models/version1", {"depth", "segmentation"}, ""),
    ],
)
def test_only_tasks_common_to_model_and_dataset_are_evaluated(
    run_cli, dataset, tmp_path, model, tasks, warning
):
    shutil.rmtree(dataset / "test")
    result = run_cli("evaluate", dataset, "--model", model, "--out", tmp_path / "out")
    assert result.returncode == 0 and warning in result.stderr
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert {"depth", "segmentation"} & set(metrics) == tasks and metrics["split"] == "val"
    assert "has optimistic metrics here" in ReportParser(tmp_path / "out/report.html").text


def test_shift_reports_each_perturbation_and_the_baselines(run_cli, dataset, tmp_path):
    model = Path(__file__).parents[1] / "models/version2"
    arguments = ["evaluate", dataset, "--model", model, "--pictures", 2, "--severity", 5, "--out"]
    assert "are for --shift" in run_cli(*arguments, tmp_path / "rejected").stderr
    result = run_cli(*arguments, tmp_path / "out", "--shift")
    assert result.returncode == 0, result.stderr
    shift = json.loads((tmp_path / "out/metrics.json").read_text())["shift"]
    rows = {row["name"]: row for row in shift["changes"]}
    assert len(rows) == 29 and shift["pictures"] == 2
    assert rows["clean"]["lost"] == 0 and rows["fog"]["group"] == "held_out"
    # The ground truth and the focal length are transformed with the image.
    for name in ("mirrored", "upside_down", "double_size"):
        assert rows[name]["lost"] < 0.1 and rows[name]["delta1"] > rows["clean"]["delta1"] - 0.3
    covered = rows["covered"]
    assert covered["harmful"] and covered["not_sure"] == covered["auroc_shift"] == 1
    assert covered["coverage90"] > covered["plain_coverage90"]
    assert {"auroc_softmax", "auroc_mc_dropout", "plain_ece"} < set(covered)
    harmful = [row["ece"] for row in rows.values() if row["harmful"] and row["group"] == "fitted"]
    assert shift["summary"]["harmful_fitted"]["worst_ece"] == max(harmful)
    page = ReportParser(tmp_path / "out/report.html")
    assert "defocus blur 5" in page.text and len(page.urls) == 16


def test_extrinsics_and_measurements_anchor_depth(tmp_path):
    dataset = write_garage_dataset(tmp_path / "garage", image_count=1)

    def evaluate(name, *options):
        arguments = ["evaluate", dataset, "--device", "cpu", "--out", tmp_path / name, *options]
        CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
        return json.loads((tmp_path / name / "metrics.json").read_text())

    unanchored, ground = evaluate("none", "--camera-height", 0), evaluate("ground")
    points = evaluate("points", "--measurements", "points")
    anchors = [list(metrics["anchors"].values()) for metrics in (unanchored, ground, points)]
    assert anchors == [[0, 0], [1, 0], [1, 1]]
    assert "off_floor_delta1" not in unanchored
    assert points["rel"] < ground["rel"] < unanchored["rel"]
    assert points["interval_ratio"] < ground["interval_ratio"] < unanchored["interval_ratio"]
    coverage = f"Coverage off the floor{100 * ground['off_floor_coverage90']:.1f}"
    assert coverage in ReportParser(tmp_path / "ground/report.html").text
    with pytest.raises(ValueError, match="scan needs extrinsics"):
        evaluate("scan", "--measurements", "scan", "--camera-height", 0)


def test_state_passes_only_between_images_with_poses(tmp_path):
    dataset, estimator = write_garage_dataset(tmp_path), Estimator(device="cpu")

    def retains_coverage():
        first, second, _ = DatasetSplit(dataset, "val")
        context = first.context._replace(measured_depth=first.depth)
        estimator.predict(first.rgb, first.camera_model, context)
        return predict_example(estimator, second).fusion.coverage is not None

    assert retains_coverage()
    (dataset / "val/poses.csv").unlink()
    assert not retains_coverage()
