"""Reading a split's poses.csv."""

from pathlib import Path

import pytest

from uncertainty_perception import PerceptionError
from uncertainty_perception.data.poses import read_poses

IMAGE_PATHS = [Path("images/001.jpg"), Path("images/tür.png")]
CONTENT = "name,seconds,x,y,yaw\n001,0.5,1.5,-2,0.25\ntür,1,0,0,0\n"
VARIANTS = {
    "plain": CONTENT.encode(),
    "Excel, UTF-8": (CONTENT + ",,,,\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel, German": CONTENT.replace(",", ";").replace(".", ",").encode("cp1252"),
    "Excel, Unicode text": CONTENT.replace(",", "\t").encode("utf-16"),
    "delimiter hint": ("sep=;\n" + CONTENT.replace(",", ";")).encode(),
    "no leading zeros": CONTENT.replace("001", "1").encode(),
    "quoted decimal commas": CONTENT.replace("1.5", '"1,5"').encode(),
    "file names and other rows": (CONTENT.replace("tür", "tür.png") + "9,9,9,9,9").encode(),
    "other columns": "Yaw, note, Name, Seconds, X, Y\n0.25,,001,.5,1.5,-2\n0,a,tür,1,0,0".encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_spreadsheet_variants_load_identically(tmp_path, variant):
    (tmp_path / "poses.csv").write_bytes(VARIANTS[variant])
    poses = read_poses(tmp_path / "poses.csv", IMAGE_PATHS)
    assert [poses[path] for path in IMAGE_PATHS] == [(0.5, (1.5, -2, 0.25)), (1, (0, 0, 0))]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "has the header '', expected 'name,seconds,x,y,yaw'"),
        (CONTENT.replace("yaw", "theta"), "header 'name,seconds,x,y,theta'"),
        (CONTENT.replace("tür", "door"), "no row named 'tür'"),
        (CONTENT.replace("tür", "001"), "line 3: name '001' is repeated"),
        (CONTENT.replace("1.5", "nan"), "line 2: x is 'nan', expected a finite number"),
        (CONTENT.replace(",0.25", ""), "line 2: yaw is ''"),
        (CONTENT.replace(".", ","), "line 2 has 8 cells, expected 5"),
    ],
)
def test_invalid_file_raises(tmp_path, content, expected_message):
    (tmp_path / "poses.csv").write_text(content, "utf-8")
    with pytest.raises(PerceptionError, match=expected_message):
        read_poses(tmp_path / "poses.csv", IMAGE_PATHS)
