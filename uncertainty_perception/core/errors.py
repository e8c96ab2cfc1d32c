"""The exception for user errors, and the reporting of missing optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


class PerceptionError(ValueError):
    """Invalid input or configuration. The message states the cause in one line."""


class ExtrinsicsError(PerceptionError):
    """The camera's pose is given, but cannot be right."""


class NonFiniteOutputError(PerceptionError):
    """A backend has run, but its result for this image is unusable."""


@contextmanager
def require_dependency(purpose: str, hint: str) -> Iterator[None]:
    """Convert a failed import in the block to a `PerceptionError` with `purpose` and `hint`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PerceptionError(f"{purpose} needs the module '{error.name}': {hint}") from None
