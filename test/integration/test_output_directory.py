import signal
import subprocess
import sys
import time

import pytest

from uncertainty_perception import PerceptionError
from uncertainty_perception.core.filesystem import create_directory_atomically


def test_existing_directory_is_filled_and_not_replaced(tmp_path):
    """A mount point cannot be replaced, and its parent may be read-only or another device."""
    volume = tmp_path / "volume"
    (volume / "lost+found").mkdir(parents=True)
    inode = volume.stat().st_ino
    with create_directory_atomically(volume, tmp_path) as directory:
        (directory / "result").write_text("finished")
        assert list(tmp_path.iterdir()) == [volume]
    assert volume.stat().st_ino == inode
    assert sorted(path.name for path in volume.iterdir()) == ["lost+found", "result"]


def test_finished_result_survives_an_occupied_destination(tmp_path):
    output_directory, working_directory = tmp_path / "out", tmp_path / "work"
    working_directory.mkdir()
    with (
        pytest.raises(PerceptionError, match="finished result is in") as error,
        create_directory_atomically(output_directory, working_directory) as directory,
    ):
        (directory / "result").write_text("finished")
        output_directory.write_text("another program's")
    (result,) = tmp_path.glob("*/result")
    assert str(result.parent) in str(error.value) and not any(working_directory.iterdir())


def test_terminated_command_removes_its_staging_directory(dataset, tmp_path):
    parent = tmp_path / "models"
    command = [sys.executable, "-m", "uncertainty_perception", "baseline", dataset / "val/images"]
    with subprocess.Popen([*command, "--out", parent / "site"]) as process:
        while process.poll() is None and not any(parent.glob("*/*")):
            time.sleep(0.005)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM and not any(parent.iterdir())
