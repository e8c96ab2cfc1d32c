import struct

import cv2
import numpy as np
import pytest

from uncertainty_perception import PerceptionError
from uncertainty_perception.io.video import open_video

FRAME_COUNT = 60


def write_video(path):
    codec = cv2.VideoWriter_fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer, rng = cv2.VideoWriter(str(path), codec, 30, (160, 120)), np.random.default_rng(0)
    for _ in range(FRAME_COUNT):
        writer.write(cv2.resize(rng.integers(0, 256, (30, 40, 3), np.uint8), (160, 120)))
    writer.release()
    return bytearray(path.read_bytes())


def read_video(path):
    """Return the number of readable frames, and the errors."""
    frames, errors = list(open_video(path).frames()), []
    for frame in frames:
        try:
            frame.read()
        except PerceptionError as error:
            errors.append(str(error))
    return len(frames) - len(errors), errors


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_damage_is_reported_and_later_frames_are_read(tmp_path, suffix):
    content = write_video(path := tmp_path / f"video{suffix}")
    assert read_video(path) == (FRAME_COUNT, [])
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(32768) + content[middle + 32768 :])
    frame_count, errors = read_video(path)
    assert 40 < frame_count < FRAME_COUNT and "is damaged" in errors[0]
    if suffix != ".mp4":  # whose index is at the end
        path.write_bytes(content[:middle])
        assert f"of its {FRAME_COUNT} frames are readable" in read_video(path)[1][-1]


def test_frames_that_an_edit_list_hides_are_no_loss(tmp_path):
    content = write_video(path := tmp_path / "trimmed.mp4")
    struct.pack_into(">Ii", content, content.rfind(b"elst") + 12, 1700, 9 * 512)
    path.write_bytes(content)
    assert read_video(path) == (FRAME_COUNT - 9, [])


def test_pause_in_a_variable_rate_video_is_no_loss(tmp_path):
    content = write_video(path := tmp_path / "paused.mkv")
    # Delay the last cluster by a second: its ID, size and CRC precede its timestamp in ms.
    start = content.index(b"\xe7\x82", content.rindex(b"\x1f\x43\xb6\x75")) + 2
    struct.pack_into(">H", content, start, struct.unpack_from(">H", content, start)[0] + 1000)
    struct.pack_into(">d", content, content.index(b"\x44\x89\x88") + 3, 3000)  # the duration
    path.write_bytes(content)
    assert open_video(path).frame_count == 90 and read_video(path) == (FRAME_COUNT, [])
