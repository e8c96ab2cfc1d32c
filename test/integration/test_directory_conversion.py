"""The `dataset` command, on directories of RGB-D images."""

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from uncertainty_perception import PerceptionError
from uncertainty_perception.cli.main import commands
from uncertainty_perception.data.dataset import DatasetSplit

FRAME_COUNT = 20
# The names of frame n's color and depth images, and the depth's units per meter.
LAYOUTS = {
    "tum": (lambda n: (f"rgb/{100 + n / 5:.6f}.png", f"depth/{100.012 + n / 5:.6f}.png"), 5000),
    "stamps": (
        lambda n: (f"rgb/{10**18 + n * 2 * 10**8}.png", f"depth/{10**18 + n * 2 * 10**8 + 5}.png"),
        1000,
    ),
    "numbers": (lambda n: (f"Color/rgb_{n}.png", f"Depth/depth_{n}.png"), 1000),
    "flat": (lambda n: (f"frame-{n:06}.color.png", f"frame-{n:06}.depth.png"), 1000),
}


def write_directory(root, layout):
    """Frame n has gray level 10 n and depth 1 + n/10 m. Frame 3 has no depth image."""
    get_names, units_per_meter = LAYOUTS[layout]
    lists = {"rgb.txt": ["# timestamp filename"], "depth.txt": [""]}
    for index in range(FRAME_COUNT):
        depth = np.full((48, 64), round((1 + index / 10) * units_per_meter), np.uint16)
        images = np.full((48, 64, 3), 10 * index, np.uint8), depth
        for name, image, lines in zip(get_names(index), images, lists.values(), strict=True):
            if index != 3 or image is not depth:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(root / name), image)
                lines.append(f"{(root / name).stem} {name}")
    for name, lines in lists.items() if layout == "tum" else ():
        (root / name).write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    return root


def convert_directory(directory, *options):
    arguments = ["dataset", directory, "--out", directory.with_name("out"), *options]
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [DatasetSplit(directory.with_name("out"), name) for name in ("train", "val", "test")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_image_gets_its_own_depth_in_meters(layout, tmp_path):
    directory = write_directory(tmp_path / "in", layout)
    splits = convert_directory(directory, "--intrinsics", 50, 51, 30, 25, "--camera-height", 0.4)
    examples = [example for split in splits for example in split]
    indices = [round(example.rgb.mean() / 10) for example in examples]
    assert indices == [index for index in range(FRAME_COUNT) if index != 3]
    for index, example in zip(indices, examples, strict=True):
        assert example.depth == pytest.approx(1 + index / 10, abs=1e-3)
    camera = examples[0].camera_model
    assert (camera.fx, camera.fy, camera.cx, camera.cy) == (50, 51, 30, 25)
    assert splits[0].extrinsics.height == 0.4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "give --fx or --intrinsics"),
        (("--fx", 50, "--depth-scale", 1), "median depth.*0.001 for millimeters"),
        (("--fx", 50, "--scan-topic", "/scan"), "is for bags"),
    ],
)
def test_wrong_option_is_named(options, message, tmp_path):
    with pytest.raises(PerceptionError, match=message):
        convert_directory(write_directory(tmp_path / "in", "numbers"), *options)
    assert not (tmp_path / "out").exists()


def test_corrupt_image_is_skipped(tmp_path, caplog):
    directory = write_directory(tmp_path / "in", "numbers")
    (directory / "Color" / "rgb_0.png").write_bytes(b"\x89PNG")
    assert sum(map(len, convert_directory(directory, "--fx", 50))) == FRAME_COUNT - 2
    assert "Skipped 1 pairs" in caplog.text and "rgb_0.png" in caplog.text
