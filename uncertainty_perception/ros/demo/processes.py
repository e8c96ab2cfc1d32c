"""Runs nodes as child processes, for machines without `launch`."""

import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml

TERMINATE_TIMEOUT_SECONDS = 5


@contextmanager
def run_node_process(
    name: str,
    namespace: str,
    parameters: Mapping[str, object],
    log_directory: Path,
    arguments: Sequence[str] = (),
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run the node `name` for the duration of the block, logging to `log_directory`/`name`.log."""
    command = [sys.executable, "-m", f"uncertainty_perception.ros.{name}", "--ros-args"]
    command += ["--disable-external-lib-logs", "-r", f"__ns:={namespace}", *arguments]
    for key, value in parameters.items():
        # Quoted, so that a file named `true` or `1.5` stays a string.
        quoted = yaml.safe_dump(value, default_style='"', width=sys.maxsize).strip()
        command += ["-p", f"{key}:={quoted if isinstance(value, str) else value}"]
    with (log_directory / f"{name}.log").open("wb") as log_file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(TERMINATE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
