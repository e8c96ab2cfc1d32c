"""A recording on disk: a dataset that stays within its quota, also across restarts."""

import fcntl
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import write_file_atomically
from uncertainty_perception.data import cvat_masks
from uncertainty_perception.data.dataset_writer import (
    describe_camera,
    encode_depth,
    rasterize_measurements,
)
from uncertainty_perception.io.image_files import encode_image, read_image
from uncertainty_perception.recording.description import update_description
from uncertainty_perception.recording.frame_selection import (
    Reason,
    RecordedFrame,
    create_thumbnail,
    is_similar,
)

LOCK_FILENAME, DRAFT_DIRECTORY = ".recording", "model_labels"
NAME_FORMAT = "{:08}"
BLOCK_SIZE, RESERVED_BYTE_COUNT = 4096, 64_000  # the reserve holds directories and dataset.yaml
MIN_FREE_BYTE_COUNT = 200_000_000
MAX_UNCERTAIN_COUNT, UNCERTAIN_QUOTA_FRACTION = 200, 0.25
MIN_REPLACEMENT_RATIO = 1.1  # of the epistemic ratio, so that noise does not rewrite files


class Entry(NamedTuple):
    """`thumbnail` is None for a frame around an alert, which is not compared."""

    byte_count: int
    epistemic_ratio: float
    thumbnail: np.ndarray | None


class Recording:
    """It deletes only frames that it has written, and none that has a file in `train/labels`.

    Raises:
        PerceptionError: `root` holds other files, or another recorder is using it.
    """

    def __init__(self, root: Path, classes: list[str], quota_bytes: int) -> None:
        self._root, self._classes = root, classes
        self._quota_bytes = quota_bytes - RESERVED_BYTE_COUNT
        root.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in root.iterdir()} - {"lost+found"}
        if names and LOCK_FILENAME not in names:
            raise PerceptionError(f"{root} is neither empty nor a recording")
        self._lock = (root / LOCK_FILENAME).open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise PerceptionError(f"another node is recording to {root}") from None
        self._entries: dict[int, Entry] = {}
        paths = (root / "train" / "scores").glob("[0-9]" * 8 + ".json")
        for index in sorted(int(path.stem) for path in paths):
            self._entries[index] = self._read_entry(index)
        self._next_index = max(self._entries, default=-1) + 1

    @property
    def frame_count(self) -> int:
        return len(self._entries)

    def add_frame(self, frame: RecordedFrame, reason: Reason) -> bool:
        """Save `frame` and return True, unless it is an "uncertain" one that adds nothing.

        Raises:
            PerceptionError: The frame does not fit the dataset, the quota or the disk.
        """
        thumbnail, replaced = None, []
        if reason == "uncertain":
            thumbnail = create_thumbnail(frame.rgb)
            replaced = self._find_rivals(thumbnail)
            ratios = (self._entries[index].epistemic_ratio for index in replaced)
            if frame.scores.epistemic_ratio < MIN_REPLACEMENT_RATIO * max(ratios, default=0):
                return False
        contents = self._encode_frame(frame, reason)
        byte_count = sum(_round_up_to_block(len(content)) for content in contents.values())
        entry = Entry(byte_count, frame.scores.epistemic_ratio, thumbnail)
        if (evicted := self._select_evicted(entry, replaced)) is None:
            if thumbnail is None:
                raise PerceptionError(f"the quota has no room for a frame of {byte_count:,} bytes")
            return False
        if (free_byte_count := shutil.disk_usage(self._root).free) < MIN_FREE_BYTE_COUNT:
            raise PerceptionError(f"the disk of {self._root} has {free_byte_count:,} bytes left")
        update_description(self._root, self._classes, frame)
        for index in evicted:
            for path in reversed(self._get_paths(index).values()):
                path.unlink(missing_ok=True)
            del self._entries[index]
        index, self._next_index = self._next_index, self._next_index + 1
        self._entries[index] = entry
        for name, path in self._get_paths(index).items():
            if name in contents:
                write_file_atomically(path, contents[name])
        if self._classes:
            names = [*map(NAME_FORMAT.format, self._entries)]
            cvat_masks.write_index(self._root / DRAFT_DIRECTORY, self._classes, names)
        return True

    def close(self) -> None:
        self._lock.close()

    def _get_paths(self, index: int) -> dict[str, Path]:
        """In the order of writing: the scores claim the index, and the image completes a frame."""
        split, name = self._root / "train", NAME_FORMAT.format(index)
        return {
            "scores": split / "scores" / f"{name}.json",
            "depth": split / "depth" / f"{name}.png",
            "draft": self._root / DRAFT_DIRECTORY / cvat_masks.MASK_DIRECTORY / f"{name}.png",
            "image": split / "images" / f"{name}.jpg",
        }

    def _read_entry(self, index: int) -> Entry:
        paths = self._get_paths(index)
        sizes = (path.stat().st_size for path in paths.values() if path.exists())
        entry = Entry(sum(map(_round_up_to_block, sizes)), 0.0, None)
        try:
            values = json.loads(paths["scores"].read_bytes())
            if values["reason"] == "uncertain":
                thumbnail = create_thumbnail(read_image(paths["image"]))
                return Entry(entry.byte_count, values["epistemic_ratio"], thumbnail)
        except (KeyError, TypeError, ValueError):
            pass  # a frame that a power loss cut short counts as an old one around an alert
        return entry

    def _encode_frame(self, frame: RecordedFrame, reason: Reason) -> dict[str, bytes]:
        cause, camera = frame.scores.diagnose(), frame.camera
        scores = {
            "reason": reason,
            "stamp": frame.context.timestamp,
            "not_sure": frame.is_alert,
            "cause": cause and cause.message,
            **frame.scores.numbers,
            "camera": camera and describe_camera(camera),
        }
        contents = {"scores": json.dumps(scores).encode(), "image": encode_image(frame.rgb, ".jpg")}
        if camera and (depth := rasterize_measurements(frame.context, camera)) is not None:
            contents["depth"] = encode_depth(depth)
        if frame.labels is not None:
            size = frame.rgb.shape[1], frame.rgb.shape[0]
            contents["draft"] = cvat_masks.encode_mask(frame.labels, self._classes, size)
        return contents

    def _find_rivals(self, thumbnail: np.ndarray) -> list[int]:
        """Return the "uncertain" frames that a new one must exceed, and would then replace."""
        thumbnails = {
            index: entry.thumbnail
            for index, entry in self._entries.items()
            if entry.thumbnail is not None
        }
        similar = [index for index, other in thumbnails.items() if is_similar(thumbnail, other)]
        if similar or len(thumbnails) < MAX_UNCERTAIN_COUNT:
            return similar
        return [min(thumbnails, key=lambda index: self._entries[index].epistemic_ratio)]

    def _select_evicted(self, new_entry: Entry, replaced: list[int]) -> list[int] | None:
        """Return the frames to delete so that `new_entry` fits, or None if it cannot.

        "uncertain" frames keep a share of the quota, and lose their least uncertain ones. Frames
        around alerts take the rest, and lose their oldest ones.
        """
        stems = (path.stem for path in (self._root / "train" / "labels").glob("*"))
        labeled = {int(stem) for stem in stems if stem.isdecimal()}
        entries = {index: entry for index, entry in self._entries.items() if index not in labeled}
        evicted = [index for index in replaced if entries.pop(index, None)]
        uncertain = sorted(
            (index for index, entry in entries.items() if entry.thumbnail is not None),
            key=lambda index: entries[index].epistemic_ratio,
        )
        around_alerts = [index for index, entry in entries.items() if entry.thumbnail is None]
        is_uncertain = new_entry.thumbnail is not None
        total = new_entry.byte_count + sum(
            entry.byte_count for index, entry in self._entries.items() if index not in evicted
        )
        share = is_uncertain * new_entry.byte_count + sum(
            entries[it].byte_count for it in uncertain
        )
        while total > self._quota_bytes:
            if around_alerts and share <= UNCERTAIN_QUOTA_FRACTION * self._quota_bytes:
                evicted.append(around_alerts.pop(0))
            elif uncertain and not (
                is_uncertain and entries[uncertain[0]].epistemic_ratio >= new_entry.epistemic_ratio
            ):
                evicted.append(uncertain.pop(0))
                share -= entries[evicted[-1]].byte_count
            else:
                return None
            total -= entries[evicted[-1]].byte_count
        return evicted


def _round_up_to_block(byte_count: int) -> int:
    return -(-byte_count // BLOCK_SIZE) * BLOCK_SIZE
