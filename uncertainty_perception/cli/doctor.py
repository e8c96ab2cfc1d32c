"""The `doctor` command."""

import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import click

from uncertainty_perception.cli import options
from uncertainty_perception.doctor.findings import ERROR, OK, SKIPPED, WARNING, Finding
from uncertainty_perception.doctor.installation import check_device, check_packages

COLORS = {OK: "cyan", SKIPPED: None, WARNING: "yellow", ERROR: "red"}


@click.command()
@click.option("--image", default="", help="The image topic.  [default: every camera]")
@click.option(
    "--seconds",
    type=click.FloatRange(1, 600),
    default=3.0,
    show_default=True,
    help="How long to listen to the topics.",
)
@click.option("--ros/--no-ros", default=True, help="Check the running ROS graph.")
@options.robot_frames
@options.model
@options.samples
@options.device
def doctor(
    image: str,
    seconds: float,
    ros: bool,
    model: str,
    samples: int,
    device: str,
    **robot_frames: Any,
) -> None:
    """Check the installation, the device, the cameras, TF, the clocks and Nav2's wiring.

    Run it while the robot runs. The exit status is 1 if it finds an error.
    """
    findings = _print_section("Installation", check_packages())
    if not any(finding.severity is ERROR for finding in findings):
        findings += _print_section("Device", check_device(model, samples, device))
        if ros and find_spec("rclpy"):
            findings += _check_graph(image, seconds, robot_frames)
        elif ros:
            hint = "source a ROS 2 installation to check the cameras, TF, the clocks and Nav2"
            _print_section("ROS", [Finding(SKIPPED, "rclpy is not installed", hint)])
    severities = [finding.severity for finding in findings]
    click.echo(f"Errors: {severities.count(ERROR)}. Warnings: {severities.count(WARNING)}.")
    if ERROR in severities:
        sys.exit(1)


def _check_graph(image: str, seconds: float, robot_frames: dict) -> list[Finding]:
    from uncertainty_perception.core.extrinsics import GroundConfig
    from uncertainty_perception.doctor.camera import check_cameras
    from uncertainty_perception.doctor.nav2 import check_nav2
    from uncertainty_perception.doctor.nodes import check_nodes
    from uncertainty_perception.ros.graph_probe import take_snapshot

    ground = GroundConfig.from_mapping(robot_frames, "invalid option")
    graph = take_snapshot(image, seconds)
    return [
        *_print_section("Cameras and TF", check_cameras(graph, ground)),
        *_print_section("Nodes and clocks", check_nodes(graph)),
        *_print_section("Nav2", check_nav2(graph)),
    ]


def _print_section(title: str, findings: Iterable[Finding]) -> list[Finding]:
    click.secho(title, bold=True)
    unique_findings = list(dict.fromkeys(findings))
    for severity, message, hint in unique_findings:
        click.echo(f"  {click.style(f'{severity.value:8}', fg=COLORS[severity])}{message}")
        if hint:
            click.echo(f"{'':10}Fix: {hint}")
    return unique_findings
