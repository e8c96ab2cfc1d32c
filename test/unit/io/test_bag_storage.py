"""Bags in each storage format, and as a crash leaves them."""

import shutil
import sqlite3

import numpy as np
import pytest
from rosbags import rosbag1
from rosbags.typesys import Stores, get_typestore

from support.synthetic_bag import build_camera_info, build_image, build_sensor_message, write_bag
from uncertainty_perception import PerceptionError
from uncertainty_perception.io.bag import STANDARD_TYPES
from uncertainty_perception.io.sources import open_source

FRAME_COUNT = 10
RECORDS = [
    (0.5, "/camera/camera_info", build_camera_info(320, 240, 300.0)),
    *(
        (
            1 + index,
            "/camera/image",
            build_image(1 + index, "rgb8", np.full((240, 320, 3), index, "u1")),
        )
        for index in range(FRAME_COUNT)
    ),
]


def count_frames(path):
    """Also check that the frames are the first ones, in order, with their intrinsics."""
    source = open_source(str(path))
    images = [frame.read() for frame in source.frames()]
    assert [image.rgb[0, 0, 0] for image in images] == list(range(source.frame_count))
    assert {image.camera_model.fx for image in images} == {300}
    return len(images)


@pytest.mark.parametrize("storage", ["MCAP", "SQLITE3"])
@pytest.mark.parametrize("compression_mode", [None, "FILE", "MESSAGE"])
def test_bag_is_read_with_or_without_metadata(tmp_path, storage, compression_mode):
    path = write_bag(tmp_path / "bag", RECORDS, storage, compression_mode)
    metadata = path / "metadata.yaml"
    metadata.write_text(
        metadata.read_text().replace(f"identifier: {storage.lower()}", "identifier: ''")
    )
    assert count_frames(path) == FRAME_COUNT
    metadata.unlink()
    (file,) = path.iterdir()
    assert count_frames(path) == count_frames(file) == FRAME_COUNT


def test_truncated_mcap_gives_its_complete_chunks(tmp_path, caplog):
    (file,) = write_bag(tmp_path / "bag", RECORDS).glob("*.mcap")
    content = file.read_bytes()
    file.write_bytes(content[: len(content) * 3 // 4])
    assert count_frames(file.parent) == 5 and "is truncated" in caplog.text
    file.write_bytes(content[:1000])
    with pytest.raises(PerceptionError, match="run: mcap recover"):
        open_source(str(file))


def test_unknown_schema_encoding_is_ignored(tmp_path):
    (mcap,) = write_bag(tmp_path / "mcap", RECORDS).glob("*.mcap")
    # The summary's copy of the last schema, which no checksum covers.
    mcap.write_bytes(b"unknown".join(mcap.read_bytes().rsplit(b"ros2msg", 1)))
    (db3,) = write_bag(tmp_path / "db3", RECORDS, "SQLITE3").glob("*.db3")
    database = sqlite3.connect(db3, isolation_level=None)
    database.execute("UPDATE message_definitions SET encoding = 'unknown'")
    database.close()
    assert count_frames(mcap) == count_frames(db3) == FRAME_COUNT


def test_missing_file_of_a_split_bag_is_named(tmp_path):
    (file,) = write_bag(tmp_path / "bag", RECORDS).glob("*.mcap")
    shutil.move(file, tmp_path)
    with pytest.raises(PerceptionError, match=f"lacks {file.name}"):
        open_source(str(file.parent))


def test_ros1_bag_is_read(tmp_path):
    ros1_types, connections = get_typestore(Stores.ROS1_NOETIC), {}
    with rosbag1.Writer(tmp_path / "old.bag") as writer:
        for seconds, topic, message in RECORDS:
            name = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, name, typestore=ros1_types)
            data = STANDARD_TYPES.cdr_to_ros1(STANDARD_TYPES.serialize_cdr(message, name), name)
            writer.write(connections[topic], round(seconds * 1e9), data)
    assert count_frames(tmp_path / "old.bag") == FRAME_COUNT


def test_depth_topic_is_no_candidate_for_the_image(tmp_path):
    depth = build_sensor_message(
        "CompressedImage", 1, format="16UC1; compressedDepth png", data=np.zeros(20, np.uint8)
    )
    records = [*RECORDS, (1, "/camera/depth/compressedDepth", depth)]
    assert count_frames(write_bag(tmp_path / "bag", records)) == FRAME_COUNT
