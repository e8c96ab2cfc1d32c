"""The keys of `scores`, `model_info` and the speed votes, and their encoding."""

import json
import math
from typing import NamedTuple

from diagnostic_msgs.msg import DiagnosticArray
from pydantic import Field
from std_msgs.msg import String

from uncertainty_perception.core.config import Config
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.inference.prediction import Prediction
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.monitoring.scores import NUMBER_NAMES, FrameScores
from uncertainty_perception.ros.common.diagnostics import ERROR, OK, WARN, Status


class ModelInfo(Config, extra="ignore", frozen=True):
    classes: list[str]
    depth: bool
    typical_confidence: float = Field(ge=0, le=1)
    calibrated: bool = True


class InputReport(NamedTuple):
    """What perception_node tells navigation_node about a frame's inputs. The names are keys.

    Attributes:
        intrinsics_error, sensor_error: Why the CameraInfo, or a range sensor, is unusable.
        missing_fraction: The fraction of the image that holds fill instead of the scene.
        native_size: WIDTHxHEIGHT of the network's maps, if the published ones were resized.
    """

    intrinsics_error: str = ""
    sensor_error: str = ""
    missing_fraction: str = ""
    native_size: str = ""


class ScoresMessage(NamedTuple):
    """`has_extrinsics` is false where perception_node could not anchor depth to the ground."""

    scores: FrameScores
    is_repeated: bool
    has_extrinsics: bool
    floor_ratio: str | None
    inputs: InputReport


def build_model_info_message(manifest: Manifest) -> String:
    info = ModelInfo(
        classes=manifest.spec.classes,
        depth=manifest.spec.training_camera is not None,
        typical_confidence=manifest.baseline.median_confidence,
        calibrated=manifest.is_calibrated,
    )
    return String(data=json.dumps(dict(info)))


def parse_model_info(message: String) -> ModelInfo:
    try:
        values = json.loads(message.data)
    except json.JSONDecodeError as error:
        raise PerceptionError(f"model_info is not JSON: {error}") from None
    return ModelInfo.from_mapping(values, "model_info")


def build_fusion_values(prediction: Prediction, has_extrinsics: bool) -> dict[str, object]:
    """Return range fusion's keys for `scores` and diagnostics, without those that are unknown."""
    if prediction.depth is None:
        return {}
    report = prediction.fusion
    values = {
        "anchors": ",".join(prediction.depth.anchors) or "none",
        "has_extrinsics": has_extrinsics,
        "coverage": report.coverage and round(report.coverage, 3),
        "interval_scale": round(report.interval_scale, 3),
        "floor_ratio": report.floor_ratio and round(report.floor_ratio, 2),
        "disagreement": report.disagreement,
    }
    return {key: value for key, value in values.items() if value is not None}


def build_input_values(report: InputReport) -> dict[str, object]:
    return {key: value for key, value in report._asdict().items() if value}


def build_scores_status(
    scores: FrameScores, is_repeated: bool, frame_values: dict[str, object]
) -> Status:
    cause = scores.diagnose()
    values = {**scores.numbers, "repeated": is_repeated, **frame_values}
    return Status(WARN, cause.message, values) if cause else Status(OK, "familiar scene", values)


def parse_scores(message: DiagnosticArray) -> ScoresMessage:
    """If a number is missing or unreadable, all are NaN, which the monitor does not trust."""
    values = parse_status_values(message)
    try:
        numbers = {name: float(values[name]) for name in NUMBER_NAMES}
    except (KeyError, ValueError):
        numbers = dict.fromkeys(NUMBER_NAMES, math.nan)
    return ScoresMessage(
        FrameScores(**numbers, disagreement=values.get("disagreement")),
        _parse_bool(values.get("repeated"), default=False),
        _parse_bool(values.get("has_extrinsics"), default=True),
        values.get("floor_ratio"),
        InputReport(*(values.get(key, "") for key in InputReport._fields)),
    )


def build_vote_status(percent: float, can_publish: bool) -> Status:
    return Status(OK, "speed", {"percent": percent, "able": can_publish})


def parse_vote(message: DiagnosticArray) -> tuple[float, bool] | None:
    """Return the percentage and whether its node can publish a limit, or None if invalid."""
    values = parse_status_values(message)
    try:
        percent = float(values["percent"])
    except (KeyError, ValueError):
        return None
    return (
        (percent, _parse_bool(values.get("able"), default=False)) if 1 <= percent <= 100 else None
    )


def parse_status_values(message: DiagnosticArray) -> dict[str, str]:
    return {entry.key: entry.value for status in message.status for entry in status.values}


def parse_fault(message: DiagnosticArray) -> str | None:
    return next((status.message for status in message.status if status.level == ERROR), None)


def _parse_bool(text: str | None, default: bool) -> bool:
    return default if text is None else text == str(True)
