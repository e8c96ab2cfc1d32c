"""Every name that users depend on still exists. New names may be added freely."""

import ast
import csv
import inspect
import json
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import uncertainty_perception
from uncertainty_perception import Estimator
from uncertainty_perception.cli.main import commands
from uncertainty_perception.data.dataset_config import DatasetConfig
from uncertainty_perception.evaluation.ood_metrics import OodScores
from uncertainty_perception.monitoring.config import MonitorConfig
from uncertainty_perception.monitoring.scores import FrameScores
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.ros.config import PerceptionConfig, ReplayConfig

ROOT = Path(__file__).parents[2]
PACKAGE_DIRECTORY = ROOT / "uncertainty_perception"
MODEL_DIRECTORY = ROOT / "test" / "models" / "version4"
PUBLIC_NAMES = json.loads(Path(__file__).with_name("public_names.json").read_text())


def assert_names_exist(group, actual_names):
    assert not set(PUBLIC_NAMES[group]) - set(actual_names), f"missing from {group}"


def collect_string_literals(*paths):
    return {
        node.value
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }


def collect_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in collect_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return {prefix}
    return {path for key in value for path in collect_key_paths(value[key], f"{prefix}/{key}")}


def run_command(*arguments):
    arguments = [*arguments, "--model", MODEL_DIRECTORY, "--device", "cpu"]
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("group", "config_class"),
    [
        ("perception_node parameters", PerceptionConfig),
        ("monitor_node parameters", MonitorConfig),
        ("navigation_node parameters", NavigationConfig),
        ("replay_node parameters", ReplayConfig),
        ("dataset.yaml keys", DatasetConfig),
    ],
)
def test_configuration_fields_exist(group, config_class):
    assert_names_exist(group, dict(config_class()))


@pytest.mark.parametrize("command", commands.commands)
def test_command_options_exist(command):
    parameters = commands.commands[command].params
    if f"{command} options" in PUBLIC_NAMES:
        flags = [flag for option in parameters for flag in (*option.opts, *option.secondary_opts)]
        assert_names_exist(f"{command} options", flags)


def test_commands_exist():
    assert_names_exist("commands", commands.commands)


@pytest.mark.parametrize("file_name", ["perception.launch.py", "demo.launch.py"])
def test_launch_arguments_exist(file_name):
    paths = ROOT / "launch" / file_name, *(PACKAGE_DIRECTORY / "ros" / "bringup").glob("*.py")
    assert_names_exist(file_name, collect_string_literals(*paths))


def test_topics_and_message_keys_exist():
    """Checks the source, so that it needs no DDS. The ROS tests check the running nodes."""
    literals = collect_string_literals(*(PACKAGE_DIRECTORY / "ros").rglob("*.py"))
    assert_names_exist("topics", literals)
    assert_names_exist("diagnostics keys", literals)
    assert_names_exist("scores keys", FrameScores._fields)


def test_model_info_keys_exist():
    pytest.importorskip("rclpy", reason="needs ROS 2: there are rclpy wheels for x86-64 only")
    from uncertainty_perception.ros.common.protocol import build_model_info_message

    message = build_model_info_message(Estimator(MODEL_DIRECTORY, device="cpu").manifest)
    assert_names_exist("model_info keys", json.loads(message.data))


def test_alert_and_status_texts_exist():
    source_text = "\n".join(collect_string_literals(*PACKAGE_DIRECTORY.rglob("*.py")))
    assert not [text for text in PUBLIC_NAMES["status texts"] if text not in source_text]


def test_python_interface_exists(sample_image):
    assert {"Estimator", "PerceptionError"} <= set(uncertainty_perception.__all__)
    parameters = list(inspect.signature(Estimator).parameters)
    assert parameters[:4] == ["model", "samples", "device", "seed"]
    estimator = Estimator(MODEL_DIRECTORY, device="cpu")
    assert (estimator.classes, estimator.samples, estimator.device) == (["wall", "ball"], 10, "cpu")
    prediction = estimator(sample_image, fx=500.0, fy=500.0)
    for field in PUBLIC_NAMES["prediction fields"]:
        assert attrgetter(field)(prediction) is not None


def test_predict_output_keys_exist(dataset, tmp_path):
    output_directory = tmp_path / "output"
    run_command("predict", dataset / "test" / "images" / "0.jpg", "--out", output_directory)
    with (output_directory / "scores.csv").open() as table:
        assert_names_exist("scores.csv columns", next(csv.reader(table)))
    assert_names_exist("npz keys", np.load(output_directory / "maps" / "000000_0.npz"))
    assert (output_directory / "dashboards" / "000000_0.jpg").is_file()


def test_evaluate_output_keys_exist(dataset, tmp_path):
    output_directory = tmp_path / "output"
    run_command("evaluate", dataset, "--out", output_directory)
    metrics = json.loads((output_directory / "metrics.json").read_text())
    assert_names_exist("metrics.json keys", collect_key_paths(metrics))
    assert (output_directory / "report.html").is_file()


def test_shift_metric_keys_exist():
    """Checks the source, because `evaluate --shift` first compiles its corruptions."""
    assert_names_exist("auroc scores", OodScores._fields)
    assert_names_exist("shift keys", collect_string_literals(*PACKAGE_DIRECTORY.rglob("*.py")))
