"""The `predict` command."""

import csv
import re

import cv2
import numpy as np
import pytest

from support.encoded_images import encode_image
from support.synthetic_dataset import GARAGE_EXTRINSICS, write_garage_dataset
from uncertainty_perception import Estimator
from uncertainty_perception.io.image_files import read_image, write_image

NEEDS_QUIET_FFMPEG = pytest.mark.xfail(
    cv2.__version__.startswith("4.5."), reason="this OpenCV lets FFmpeg write to stderr"
)


def read_scores(output_directory):
    with (output_directory / "scores.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def assert_one_line_error(result, expected_message):
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1 and expected_message in result.stderr, result.stderr


def test_directory_source_writes_maps_dashboards_and_scores(run_cli, sample_image, tmp_path):
    write_image(tmp_path / "=1+1.PNG", sample_image)
    write_image(tmp_path / "dark.png", sample_image // 40)
    (tmp_path / "notes.txt").write_text("a stray file")
    output_directory = tmp_path / "out"
    assert (
        run_cli(
            "predict", tmp_path, "--out", output_directory, "--fx", 900, "--device", "cpu"
        ).returncode
        == 0
    )
    clean, dark = read_scores(output_directory)
    assert (clean["frame"], clean["not_sure"], dark["not_sure"]) == ("000000_=1+1", "false", "true")
    assert "too dark" in dark["cause"] and (clean["anchors"], clean["coverage"]) == ("none", "")
    expected = Estimator(device="cpu")(sample_image, fx=900)
    with np.load(output_directory / "maps" / "000000_=1+1.npz") as maps:
        assert np.array_equal(maps["depth_mean"], expected.depth.mean)
        assert np.array_equal(maps["segmentation_labels"], expected.segmentation.labels)
        assert maps["classes"][1] == "floor"
    assert read_image(output_directory / "dashboards" / "000001_dark.jpg").shape[1] > 1000

    assert_one_line_error(
        run_cli("predict", tmp_path, "--out", output_directory), "scores.csv exists"
    )
    assert read_scores(output_directory) == [clean, dark]


def test_corrupt_frame_is_not_sure_and_later_frames_continue(run_cli, sample_image, tmp_path):
    (tmp_path / "1.jpg").write_bytes(b"")
    write_image(tmp_path / "2.jpg", sample_image)
    assert_one_line_error(run_cli("predict", tmp_path, "--out", tmp_path / "out"), "1.jpg")
    assert [row["not_sure"] for row in read_scores(tmp_path / "out")] == ["true", "false"]


def test_video_source_has_timestamps_and_honors_the_frame_limit(run_cli, sample_image, tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (640, 480)
    )
    for _ in range(5):
        writer.write(cv2.cvtColor(sample_image, cv2.COLOR_RGB2BGR))
    writer.release()
    output_directory = tmp_path / "out"
    result = run_cli(
        "predict", tmp_path / "clip.avi", "--out", output_directory, "--frames", 3, "--no-maps"
    )
    assert "assumes the training camera" in result.stdout
    assert [float(row["seconds"]) for row in read_scores(output_directory)] == [0, 0.1, 0.2]
    assert not (output_directory / "maps").exists()


def write_bag(path, storage, sample_image, definitions):
    rosbag2 = pytest.importorskip("rosbags.rosbag2", reason="needs rosbags")
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.ROS2_HUMBLE)

    def build_message(message_type, *fields, **keyword_fields):
        return store.types[message_type.replace("/", "/msg/")](*fields, **keyword_fields)

    header = build_message(
        "std_msgs/Header", build_message("builtin_interfaces/Time", 7, 0), "camera_optical_frame"
    )
    raw = encode_image(sample_image, "bgr8")
    raw.data = np.frombuffer(raw.data, np.uint8)
    png = cv2.imencode(".png", sample_image[..., ::-1])[1].ravel()
    k = np.array([900.0, 0, 320, 0, 900, 240, 0, 0, 1])
    roi = build_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    calibration = (480, 640, "", np.zeros(5), k, np.zeros(9), np.zeros(12), 0, 0, roi)
    messages = {
        "/camera/image": build_message("sensor_msgs/Image", header, **vars(raw)),
        "/camera/image/compressed": build_message(
            "sensor_msgs/CompressedImage", header, "png", png
        ),
        "/camera/camera_info": build_message("sensor_msgs/CameraInfo", header, *calibration),
    }
    with rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage]) as bag:
        for record_time, (topic, message) in enumerate(messages.items()):
            message_type = message.__msgtype__
            text = store.generate_msgdef(message_type, ros_version=2)[0]
            if definitions == "converted from ROS 1":
                text = re.sub(r"\] [dkrp]$", lambda field: field[0].upper(), text, flags=re.M)
            recorded = get_typestore(Stores.EMPTY)
            recorded.register(get_types_from_msg(text, message_type))
            connection = bag.add_connection(topic, message_type, typestore=recorded)
            bag.write(connection, record_time, store.serialize_cdr(message, message_type))


@pytest.mark.parametrize(
    ("storage", "topic", "definitions"),
    [
        ("SQLITE3", "/camera/image", "converted from ROS 1"),
        ("MCAP", "camera/image/compressed", "ROS 2"),
    ],
)
def test_bag_source_uses_its_camera_info(
    run_cli, sample_image, tmp_path, storage, topic, definitions
):
    bag, output_directory = tmp_path / "bag", tmp_path / "out"
    write_bag(bag, storage, sample_image, definitions)
    assert_one_line_error(
        run_cli("predict", bag, "--out", output_directory),
        "/camera/image, /camera/image/compressed",
    )
    source = next(bag.glob("*.mcap"), bag)
    assert run_cli("predict", source, "--topic", topic, "--out", output_directory).returncode == 0
    with np.load(output_directory / "maps" / "000000_frame.npz") as maps:
        assert np.allclose(maps["depth_mean"], Estimator()(sample_image, fx=900).depth.mean)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["missing.png"], "missing.png does not exist"),
        (["empty"], "neither images"),
        pytest.param(["junk.mp4"], "not a readable video", marks=NEEDS_QUIET_FFMPEG),
        (["junk.db3"], "bag"),
        (["junk.txt"], "extension '.txt'"),
        (["junk.png"], "junk.png is not an image"),
        (["97"], "camera 97"),
        (["good.png", "--topic", "image"], "for bags"),
        (["good.png", "--scan-topic", "scan"], "--scan-topic is for bags"),
        (["good.png", "--measurements", "depth"], "is for a dataset's split"),
        (["good.png", "--camera-pitch", "0.3"], "camera_pitch needs camera_height"),
        (["good.png", "--model", "nope"], "'nope'"),
        (["good.png", "--samples", "many"], "--samples"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    run_cli, sample_image, tmp_path, arguments, expected_message
):
    (tmp_path / "empty").mkdir()
    write_image(tmp_path / "good.png", sample_image[:48, :64])
    for suffix in ("mp4", "db3", "txt", "png"):
        (tmp_path / f"junk.{suffix}").write_text("junk")
    assert_one_line_error(
        run_cli("predict", *arguments, "--out", "out", cwd=tmp_path), expected_message
    )
    assert not (tmp_path / "out").exists()


def test_split_source_uses_its_intrinsics_extrinsics_and_timestamps(run_cli, tmp_path):
    split = write_garage_dataset(tmp_path / "garage", image_count=2) / "val"
    output_directory = tmp_path / "out"
    result = run_cli("predict", split, "--out", output_directory, "--device", "cpu")
    assert result.returncode == 0 and "assumes" not in result.stdout
    rows = [(float(row["seconds"]), row["anchors"]) for row in read_scores(output_directory)]
    assert rows == [(10, "ground_plane"), (10.25, "ground_plane")]
    rgb = read_image(split / "images/0.jpg")
    expected = Estimator(device="cpu")(rgb, 994.978, cx=311.193, cy=254.877, **GARAGE_EXTRINSICS)
    with np.load(output_directory / "maps/000000_0.npz") as maps:
        assert np.allclose(maps["depth_mean"], expected.depth.mean)

    options = ["--measurements", "depth", "--camera-height", 0, "--no-dashboards"]
    assert run_cli("predict", split, "--out", tmp_path / "fused", *options).returncode == 0
    for row in read_scores(tmp_path / "fused"):
        assert row["anchors"] == "measured_depth" and 0.5 < float(row["coverage"]) <= 1


def test_focal_length_in_millimeters_is_refused(run_cli, sample_image, tmp_path):
    write_image(tmp_path / "a.png", sample_image)
    result = run_cli("predict", tmp_path / "a.png", "--out", tmp_path / "out", "--fx", 3.6)
    assert_one_line_error(result, "fx 3.6 implies a field of view of 179°")
    assert not (tmp_path / "out").exists()
