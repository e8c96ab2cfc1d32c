"""The reasons for `not_sure`. Users match the messages as text, so their wording is fixed."""

from enum import Enum
from typing import NamedTuple


class Level(Enum):
    WARN = "the result is uncertain"
    ERROR = "there is no usable result"


class Cause(Enum):
    """Each member has a `level` and a `message`."""

    TOO_DARK = Level.WARN, "too dark, or the lens is covered"
    OVEREXPOSED = Level.WARN, "overexposed"
    LENS_COVERED = Level.WARN, "the lens is covered, or faces a blank surface"
    BLURRED = Level.WARN, "blurred"
    DEGRADED = Level.WARN, "unfamiliar scene, or a dirty, partly covered or noisy picture"
    UNFAMILIAR_SCENE = Level.WARN, "unfamiliar scene"

    FLOOR_DISAGREES = (
        Level.ERROR,
        "the floor is not where the mounting puts it: check the camera's height and tilt, "
        "and the classes in floor_classes",
    )
    SENSOR_DISAGREES = (
        Level.ERROR,
        "the camera and the range sensor disagree: check the sensor's units, alignment and TF",
    )
    NO_ANCHOR = (
        Level.ERROR,
        "the model's depth is relative and has no anchor: it needs the camera's height and "
        "visible floor, or a range sensor",
    )
    NO_FRAMES_YET = Level.ERROR, "no frames yet"
    NO_FRAMES = Level.ERROR, "no frames: the camera or perception_node has stopped"
    CLOCK_STOPPED = Level.ERROR, "no frames: use_sim_time is set, and /clock stands still"
    BAD_FRAME = Level.ERROR, "bad frame"
    SCORES_NOT_FINITE = Level.ERROR, "the scores are not finite"
    FROZEN = Level.ERROR, "the picture is frozen: the camera's driver repeats one frame"
    STALE_RESULT = (
        Level.ERROR,
        "results are further than max_age from now: the model is too slow, "
        "the camera keeps another clock, or a bag plays without use_sim_time",
    )
    NAVIGATION_FAULT = Level.ERROR, "navigation_node reports an error"
    NAVIGATION_STOPPED = Level.ERROR, "navigation_node has stopped"
    MONITOR_STOPPED = Level.ERROR, "monitor_node has stopped"

    def __init__(self, level: Level, message: str) -> None:
        self.level, self.message = level, message


VISIBILITY_FAULTS = (Cause.TOO_DARK, Cause.OVEREXPOSED, Cause.LENS_COVERED)


class Alert(NamedTuple):
    cause: Cause
    detail: str = ""  # another node's message

    @property
    def message(self) -> str:
        return self.detail or self.cause.message
