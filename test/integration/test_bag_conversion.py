"""The `dataset` command, on bags that rosbags writes."""

import struct

import cv2
import numpy as np
import pytest

from support import synthetic_bag
from support.synthetic_bag import build_camera_info, build_image, build_sensor_message
from uncertainty_perception import PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.data.bag_conversion import convert_bag_to_dataset
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.io.config import SourceConfig

COLOR_TOPIC, DEPTH_TOPIC = "/camera/color/image_raw", "/camera/aligned_depth_to_color/image_raw"
HEIGHT, WIDTH, FX = 48, 64, 52.0


def build_compressed_depth(timestamp, encoding, header, values):
    data = np.frombuffer(header + cv2.imencode(".png", values.astype("u2"))[1].tobytes(), np.uint8)
    format_text = f"{encoding}; compressedDepth png"
    return build_sensor_message("CompressedImage", timestamp, format=format_text, data=data)


DEPTH_BUILDERS = {
    "16UC1": lambda stamp, depth: build_image(stamp, "16UC1", (1000 * depth).round().astype("<u2")),
    "big-endian": lambda stamp, depth: build_image(
        stamp, "16UC1", (1000 * depth).round().astype(">u2")
    ),
    "32FC1": lambda stamp, depth: build_image(
        stamp, "32FC1", np.where(depth, depth, np.nan).astype("f4")
    ),
    "compressed": lambda stamp, depth: build_compressed_depth(
        stamp, "16UC1", bytes(12), (1000 * depth).round()
    ),
    "compressed floats": lambda stamp, depth: build_compressed_depth(
        stamp,
        "32FC1",
        struct.pack("<iff", 0, 10100, -1009),
        np.where(depth, 10100 / depth.clip(0.1) - 1009, 0).round(),
    ),
}


def write_rgbd_bag(
    path, build_depth=DEPTH_BUILDERS["16UC1"], frame_count=200, lag=0.004, focal_lengths=None
):
    """Frame n has gray level n and depth 1 + n/100 m. Depth is 3 frames late, and 20 is lost."""
    records = [
        (0.1, topic.replace("image_raw", "camera_info"), build_camera_info(WIDTH, HEIGHT, fx))
        for topic, fx in ({COLOR_TOPIC: FX} if focal_lengths is None else focal_lengths).items()
    ]
    for index in range(frame_count):
        timestamp, depth = 100 + index / 10, np.full((HEIGHT, WIDTH), 1 + index / 100)
        depth[:4] = 0
        gray = np.full((HEIGHT, WIDTH, 3), index, np.uint8)
        records.append(((index + 1) / 10, COLOR_TOPIC, build_image(timestamp, "rgb8", gray)))
        if build_depth and index != 20:
            records.append(((index + 4) / 10, DEPTH_TOPIC, build_depth(timestamp + lag, depth)))
    return synthetic_bag.write_bag(path, records)


@pytest.mark.parametrize("encoding", DEPTH_BUILDERS)
def test_images_are_paired_by_stamp_and_split_by_time(tmp_path, encoding):
    path = write_rgbd_bag(tmp_path / "bag", DEPTH_BUILDERS[encoding])
    counts = convert_bag_to_dataset(path, tmp_path / "dataset")
    assert list(counts) == ["train", "val", "test"] and 95 <= sum(counts.values()) <= 100
    last_frame = -10
    for name, count in counts.items():
        split = DatasetSplit(tmp_path / "dataset", name)
        assert not split.extrinsics and not split.poses
        frames = [int(example.rgb[9, 9, 0]) for example in split]
        assert len(frames) == count and frames[0] >= last_frame + 4 and 20 not in frames
        for frame, example in zip(frames, split, strict=True):
            assert example.depth[4:] == pytest.approx(1 + frame / 100, abs=0.002)
            assert not example.depth[:4].any() and example.camera.fx == FX
        last_frame = frames[-1]


@pytest.mark.parametrize(
    ("odometry_delay", "image_count", "has_poses"), [(0, 30, True), (0.7, 29, True), (3, 30, False)]
)
def test_extrinsics_and_poses_come_from_tf(tmp_path, odometry_delay, image_count, has_poses):
    def keep(record_time, topic):
        return topic != "/tf" or record_time > synthetic_bag.START_SECONDS + odometry_delay - 0.01

    rgb = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    path = synthetic_bag.write_robot_bag(tmp_path / "bag", rgb, 30, keep)
    counts = convert_bag_to_dataset(path, tmp_path / "dataset")
    assert sum(counts.values()) == image_count
    expected = CameraExtrinsics.from_angles(synthetic_bag.CAMERA_HEIGHT, x=synthetic_bag.CAMERA_X)
    for name in ("val", "test"):
        for example in DatasetSplit(tmp_path / "dataset", name):
            extrinsics, _, _, pose, timestamp, _ = example.context
            assert extrinsics == expected and (pose is not None) == has_poses
            if has_poses:
                assert pose == pytest.approx((synthetic_bag.get_base_x(timestamp), 0, 0), abs=1e-5)
                wall_depth = synthetic_bag.get_wall_depth(timestamp)
                assert example.depth == pytest.approx(wall_depth, abs=1e-3)


def test_command_skips_a_corrupt_frame(run_cli, tmp_path):
    def build_depth(timestamp, depth):
        message = DEPTH_BUILDERS["16UC1"](timestamp, depth)
        message.data = message.data[: 10 if int(10 * timestamp) == 1004 else None]
        return message

    path, root = write_rgbd_bag(tmp_path / "bag", build_depth), tmp_path / "dataset"
    result = run_cli("dataset", path, "--out", root)
    assert result.returncode == 0 and "Skipped 1 pairs" in result.stderr
    assert 4 not in [example.rgb[9, 9, 0] for example in DatasetSplit(root, "train")]


def build_unaligned_depth(timestamp, depth):
    return build_image(timestamp, "32FC1", depth.astype("f4"), frame="depth")


def build_empty_depth(timestamp, depth):
    return build_image(timestamp, "32FC1", np.zeros_like(depth, "f4"))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"build_depth": None}, "no depth topic"),
        ({"focal_lengths": {}}, "give --fx"),
        ({"focal_lengths": {COLOR_TOPIC: FX, DEPTH_TOPIC: 38.0}}, "intrinsics differ by 14.0"),
        ({"build_depth": build_unaligned_depth}, "frames differ"),
        ({"lag": 1000}, "0 usable pairs"),
        ({"build_depth": build_empty_depth}, "0 usable pairs"),
        ({"frame_count": 6}, "3 usable pairs"),
    ],
)
def test_unusable_bag_raises_and_writes_nothing(tmp_path, options, expected_message):
    with pytest.raises(PerceptionError, match=expected_message):
        convert_bag_to_dataset(write_rgbd_bag(tmp_path / "bag", **options), tmp_path / "dataset")
    assert [path.name for path in tmp_path.iterdir()] == ["bag"]


@pytest.mark.parametrize("options", [{"scan_topic": "/scan"}, {"points_topic": "/cloud"}, {}])
def test_scan_or_cloud_becomes_sparse_depth_through_tf(options, tmp_path, sample_image):
    bag = synthetic_bag.write_robot_bag(
        tmp_path / "bag", sample_image, 10, lambda _, topic: options or topic != "/camera/depth"
    )
    counts = convert_bag_to_dataset(bag, tmp_path / "out", source_config=SourceConfig(**options))
    assert counts == {"train": 7, "val": 1, "test": 2}
    split = DatasetSplit(tmp_path / "out", "train")
    assert split.extrinsics.height == synthetic_bag.CAMERA_HEIGHT
    for example in split:
        distance = synthetic_bag.get_wall_depth(example.context.timestamp)
        rows, _ = np.nonzero(example.depth)
        assert example.depth[example.depth > 0] == pytest.approx(distance, abs=0.002)
        drop = synthetic_bag.CAMERA_HEIGHT - synthetic_bag.LASER_HEIGHT
        assert rows == pytest.approx(240 + example.camera.fy * drop / distance, abs=2.5)


def test_scan_without_a_transform_names_the_cause(tmp_path, sample_image):
    bag = synthetic_bag.write_robot_bag(
        tmp_path / "bag", sample_image, 10, lambda _, topic: topic != "/tf_static"
    )
    with pytest.raises(PerceptionError, match=r"0 usable images.*/scan: .*laser"):
        convert_bag_to_dataset(
            bag, tmp_path / "out", source_config=SourceConfig(scan_topic="/scan")
        )
    assert not (tmp_path / "out").exists()
