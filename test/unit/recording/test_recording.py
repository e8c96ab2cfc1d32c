"""The recorder, and the way of its labels through CVAT's mask format."""

import json
import shutil
import threading

import cv2
import numpy as np
import pytest

from uncertainty_perception import PerceptionError
from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.data.label_import import import_labels
from uncertainty_perception.monitoring.scores import FrameScores
from uncertainty_perception.recording.frame_selection import FrameSelector, RecordedFrame
from uncertainty_perception.recording.recorder import Recorder
from uncertainty_perception.recording.recording import Recording

CLASSES = ["wall", "floor: wet", "tür"]
CAMERA = CameraModel(160, 120, 130.0, 130.0, 80.0, 60.0)
LABELS = np.repeat(np.arange(3, dtype=np.uint8), 400).reshape(30, 40)
NO_CONTEXT = FrameContext()


def create_frame(seconds=0.0, view=0, is_alert=False, ratio=1.0, context=NO_CONTEXT, camera=CAMERA):
    rgb = cv2.resize(np.random.default_rng(view).integers(0, 256, (6, 8, 3), np.uint8), (160, 120))
    scores = FrameScores(0.7, 2.0 if is_alert else 0.5, ratio, 2.5, 0.5, 0.2, 0.2)
    context = context._replace(timestamp=seconds)
    return RecordedFrame(seconds, rgb, camera, context, LABELS, scores, is_alert)


def read_scores(root, key):
    return [json.loads(path.read_text())[key] for path in sorted(root.glob("train/scores/*.json"))]


def measure_disk_usage(root):
    return sum(512 * path.stat().st_blocks for path in root.rglob("*"))


def test_frames_around_an_alert_are_selected_and_a_lasting_one_adds_only_new_views():
    selector, selected = FrameSelector(), {}
    for seconds in np.arange(0, 30, 0.25).tolist():
        frame = create_frame(seconds, view=int(seconds >= 15), is_alert=10 <= seconds < 20)
        for chosen, reason in selector.select_frames(frame):
            selected.setdefault(reason, []).append(chosen.seconds)
    assert selected["before_alert"] == np.arange(8, 10, 0.25).tolist()
    assert selected["alert"] == [*np.arange(10, 12.1, 0.25), 15]
    assert selected["after_alert"] == np.arange(20, 22, 0.25).tolist()
    assert len({*np.concatenate([*selected.values()])}) == sum(map(len, selected.values()))


def test_of_similar_frames_only_the_most_uncertain_is_kept(tmp_path):
    recording = Recording(tmp_path, CLASSES, 10**7)
    for view, ratio in ((0, 1.0), (1, 0.5), (0, 2.0), (0, 1.5), (1, 0.51)):
        recording.add_frame(create_frame(view=view, ratio=ratio), "uncertain")
    assert read_scores(tmp_path, "epistemic_ratio") == [0.5, 2.0]


def test_quota_holds_across_a_restart_and_spares_other_files_and_labeled_frames(tmp_path):
    quota = 400_000
    for start in (0, 60):
        recording = Recording(tmp_path, CLASSES, quota)
        for index in range(start, start + 60):
            frame = create_frame(index, view=index, ratio=index % 17)
            recording.add_frame(frame, "uncertain" if index % 2 else "alert")
            if index == 0:
                (tmp_path / "train/labels").mkdir()
                (tmp_path / "train/labels/00000000.png").touch()
                (tmp_path / "train/images/notes.txt").touch()
            assert measure_disk_usage(tmp_path) <= quota
        recording.close()
    stamps, reasons = read_scores(tmp_path, "stamp"), read_scores(tmp_path, "reason")
    alert_stamps = [
        stamp for stamp, reason in zip(stamps, reasons, strict=True) if reason == "alert"
    ]
    assert alert_stamps[0] == 0 and alert_stamps[1:] == [*range(alert_stamps[1], 120, 2)]
    assert 0 < reasons.count("uncertain") < reasons.count("alert")
    assert (tmp_path / "train/images/notes.txt").exists()
    assert len(DatasetSplit(tmp_path, "train", ())) == len(stamps)


def test_recording_is_a_dataset_with_measured_depth_and_without_our_labels(tmp_path):
    extrinsics = CameraExtrinsics.from_angles(0.5, 0.2)
    recording = Recording(tmp_path, CLASSES, 10**7)
    for context in (
        FrameContext(),
        FrameContext(extrinsics, measured_depth=np.full((60, 80), 2.5, np.float32)),
        FrameContext(extrinsics, points=np.array([[0, 0, 3]], np.float32)),
    ):
        recording.add_frame(create_frame(is_alert=True, context=context), "alert")
    unmeasured, dense, sparse = split = DatasetSplit(tmp_path, "train")
    assert unmeasured.depth is None and dense.depth == pytest.approx(2.5) and not split.classes
    assert np.argwhere(sparse.depth).tolist() == [[60, 80]] and sparse.camera_model == CAMERA
    assert np.allclose(split.extrinsics.matrix, extrinsics.matrix, atol=1e-3)
    tilted = FrameContext(CameraExtrinsics.from_angles(0.5, 0.4))
    recording.add_frame(create_frame(context=tilted), "alert")
    assert DatasetSplit(tmp_path, "train").extrinsics is None


def test_other_directory_camera_model_or_recorder_is_refused(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(PerceptionError, match="neither empty nor a recording"):
        Recording(tmp_path, CLASSES, 10**7)
    recording = Recording(tmp_path / "new", CLASSES, 10**7)
    recording.add_frame(create_frame(), "alert")
    with pytest.raises(PerceptionError, match="another node is recording"):
        Recording(tmp_path / "new", CLASSES, 10**7)
    with pytest.raises(PerceptionError, match="has the intrinsics"):
        recording.add_frame(create_frame(camera=CAMERA.resize(320, 240)), "alert")
    recording.close()
    with pytest.raises(PerceptionError, match="classes of another model"):
        Recording(tmp_path / "new", ["road", "sky", "car"], 10**7).add_frame(
            create_frame(), "alert"
        )
    assert len(read_scores(tmp_path / "new", "reason")) == 1


def test_stalled_disk_drops_frames_instead_of_blocking(tmp_path, monkeypatch):
    is_released, get_disk_usage = threading.Event(), shutil.disk_usage
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: is_released.wait() and get_disk_usage(path)
    )
    recorder = Recorder(tmp_path, CLASSES, 10**7)
    for index in range(40):
        recorder.add_frame(create_frame(index, view=index, is_alert=True))
    is_released.set()
    recorder.close()
    assert recorder.dropped_count >= 23 and recorder.frame_count == 40 - recorder.dropped_count


def test_recorder_reports_a_directory_that_it_cannot_use(tmp_path):
    (tmp_path / "file").touch()
    recorder = Recorder(tmp_path / "file", CLASSES, 10**7)
    recorder.add_frame(create_frame())
    recorder.close()
    assert recorder.error_message.startswith("not recording") and "file" in recorder.error_message


@pytest.fixture
def export_directory(tmp_path):
    recording = Recording(tmp_path / "recording", CLASSES, 10**7)
    for index in range(12):
        recording.add_frame(create_frame(index, view=index), "alert")
    return shutil.copytree(tmp_path / "recording" / "model_labels", tmp_path / "export")


def test_corrected_masks_become_a_dataset(export_directory, tmp_path):
    """The export has a new class, a label map as Windows saves it, and two unlabeled images."""
    label_map = export_directory / "labelmap.txt"
    text = label_map.read_text("utf-8") + "cable:1,2,3::\nunused:4,5,6::\n"
    label_map.write_text(text, "utf-8-sig", newline="\r\n")
    first, second, third = sorted(export_directory.glob("*/*.png"))[:3]
    mask = cv2.imread(str(first))
    mask[:5], mask[5:10] = (3, 2, 1), 0
    cv2.imwrite(str(first), mask)
    cv2.imwrite(str(second), 0 * mask)
    third.unlink()
    archive = shutil.make_archive(tmp_path / "export", "zip", export_directory)
    counts = import_labels(tmp_path / "recording", tmp_path / archive, tmp_path / "dataset")
    split = DatasetSplit(tmp_path / "dataset", "train")
    assert sum(counts.values()) == 10 and split.classes == [*CLASSES, "cable"]
    assert split[0].labels[[2, 7, 20, 60, 100], 0].tolist() == [3, 255, 0, 1, 2]
    assert split[0].camera_model == CAMERA


def test_unknown_color_and_other_archive_are_refused(export_directory, tmp_path):
    arguments = tmp_path / "recording", export_directory, tmp_path / "dataset"
    cv2.imwrite(str(next(export_directory.glob("*/*.png"))), np.full((120, 160, 3), 9, np.uint8))
    with pytest.raises(PerceptionError, match="#090909, which no label has"):
        import_labels(*arguments)
    (export_directory / "labelmap.txt").unlink()
    with pytest.raises(PerceptionError, match=r"Segmentation mask 1\.1"):
        import_labels(*arguments)
    assert not (tmp_path / "dataset").exists()
