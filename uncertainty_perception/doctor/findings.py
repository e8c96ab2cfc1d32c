"""The result of one check."""

from enum import Enum
from typing import NamedTuple


class Severity(Enum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    ERROR = "error"


OK, SKIPPED, WARNING, ERROR = Severity


class Finding(NamedTuple):
    """`hint` says how to remove a warning or an error."""

    severity: Severity
    message: str
    hint: str = ""
