"""The output directory of `predict`."""

import csv
from pathlib import Path

import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.inference.prediction import MAP_FIELDS, Prediction
from uncertainty_perception.io.frames import LazyFrame
from uncertainty_perception.io.image_files import write_image
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.monitoring.scores import FrameScores
from uncertainty_perception.visualization.dashboard import FrameViews

SCORES_FILENAME, MAPS_DIRECTORY, DASHBOARDS_DIRECTORY = "scores.csv", "maps", "dashboards"
SCORE_COLUMNS = ("confidence", "epistemic_ratio", "shift")
COLUMNS = ("frame", "seconds", *SCORE_COLUMNS, "not_sure", "cause", "anchors", "coverage")
MAX_STEM_LENGTH = 60


class ResultWriter:
    """Writes each frame's row of scores.csv, and optionally its maps and dashboard.

    Raises:
        PerceptionError: `output_directory` contains earlier results.
    """

    def __init__(
        self, output_directory: Path, manifest: Manifest, write_maps: bool, write_dashboards: bool
    ) -> None:
        scores_path, maps_path, dashboards_path = paths = [
            output_directory / name
            for name in (SCORES_FILENAME, MAPS_DIRECTORY, DASHBOARDS_DIRECTORY)
        ]
        for path in paths:
            if path.exists():
                raise PerceptionError(f"{path} exists: choose another --out, or remove it")
        self.frame_count = self.not_sure_count = 0
        self._manifest = manifest
        self._maps_directory = maps_path if write_maps else None
        self._dashboards_directory = dashboards_path if write_dashboards else None
        for path in filter(
            None, (output_directory, self._maps_directory, self._dashboards_directory)
        ):
            path.mkdir(parents=True, exist_ok=True)
        self._file = scores_path.open("w", 1, "utf-8", errors="backslashreplace", newline="")
        self._csv_writer = csv.DictWriter(self._file, COLUMNS)
        self._csv_writer.writeheader()

    def add(self, frame: LazyFrame, rgb: np.ndarray, prediction: Prediction) -> None:
        """Write the results for `rgb`, the frame's (H, W, 3) uint8 image."""
        name, classes = self._format_name(frame), self._manifest.spec.classes
        scores = FrameScores.from_prediction(prediction, rgb, self._manifest.baseline)
        if self._maps_directory:
            arrays = {
                f"{task}_{field}": getattr(getattr(prediction, task), field)
                for task, fields in MAP_FIELDS.items()
                for field in fields
                if getattr(prediction, task)
            }
            np.savez(self._maps_directory / f"{name}.npz", classes=np.array(classes, str), **arrays)
        if self._dashboards_directory:
            dashboard = FrameViews(rgb, prediction, scores, classes).dashboard
            write_image(self._dashboards_directory / f"{name}.jpg", dashboard)
        cells = {column: f"{getattr(scores, column):.4f}" for column in SCORE_COLUMNS}
        if prediction.depth:
            cells["anchors"] = ",".join(prediction.depth.anchors) or "none"
        if prediction.fusion.coverage is not None:
            cells["coverage"] = f"{prediction.fusion.coverage:.4f}"
        cause = scores.diagnose()
        self._write_row(frame, cause.message if cause else None, cells)

    def add_failure(self, frame: LazyFrame, error_message: str) -> None:
        """Write the row of a frame that has no prediction."""
        self._write_row(frame, f"bad frame: {error_message}", {})

    def close(self) -> None:
        self._file.close()

    def _format_name(self, frame: LazyFrame) -> str:
        """The index separates a.png from a.jpg, and stops a spreadsheet from parsing a formula."""
        return f"{self.frame_count:06d}_{Path(frame.name).stem[:MAX_STEM_LENGTH]}"

    def _write_row(self, frame: LazyFrame, cause: str | None, cells: dict[str, str]) -> None:
        self._csv_writer.writerow(
            {
                "frame": self._format_name(frame),
                "seconds": "" if frame.timestamp is None else f"{frame.timestamp:.6f}",
                "not_sure": str(cause is not None).lower(),
                "cause": cause,
                **cells,
            }
        )
        self.frame_count += 1
        self.not_sure_count += cause is not None
