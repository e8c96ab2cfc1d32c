import re

import numpy as np
import psutil
import pytest

from uncertainty_perception.io.color_messages import decode_color_message
from uncertainty_perception.io.image_files import read_image, write_image

pytest.importorskip("rclpy", reason="needs ROS 2: there are rclpy wheels for x86-64 only")

from sensor_msgs.msg import CameraInfo, Image


def test_demo_reports_each_fault_and_exits_cleanly(run_cli, tmp_path):
    result = run_cli("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    expected_causes = ["too dark", "blurred", "covered", "no frames"]
    pattern = ".*".join(
        f"alert: sure.*alert: not sure: [a-z ]*{cause}" for cause in expected_causes
    )
    assert re.search(pattern + ".*alert: sure", result.stdout, re.DOTALL), result.stdout
    assert read_image(tmp_path / "demo_output" / "dashboard.png").shape[1] > 1000
    assert len(list((tmp_path / "demo_output").iterdir())) == 4
    assert not [
        process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(tmp_path)
    ]


def test_demo_accepts_special_characters_in_file_name(run_cli, sample_image, tmp_path):
    path = tmp_path / 'Küche: "1" [a] #2 $HOME.png'
    write_image(path, sample_image)
    result = run_cli("demo", path, "--seconds", 3, "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out" / "dashboard.png").exists()


def test_replay_plays_directory_once_in_natural_order(ros_harness, tmp_path):
    for number in (1, 2, 10):
        write_image(tmp_path / f"{number}.png", np.full((6, 8, 3), number, np.uint8))
    (tmp_path / "3.png").write_text("not an image")
    ros_harness.start_node("replay_node", source=str(tmp_path), loop=False, rate=2, fx=7)
    images = ros_harness.collect_messages("image", Image)
    infos = ros_harness.collect_messages("camera_info", CameraInfo)
    statuses = ros_harness.collect_diagnostics("replay_node")
    ros_harness.wait_until(lambda: statuses and "ended" in statuses[-1].message)
    assert [decode_color_message(image)[0, 0, 0] for image in images] == [1, 2, 10]
    assert infos[-1].header == images[-1].header and infos[-1].k[0] == 7
    assert "3.png" in ros_harness.read_log("replay_node")
