"""Atomic creation of output directories, the cache directory, and checksums."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uncertainty_perception.core.errors import PerceptionError

STAGING_PREFIX = ".staging-"


def check_directory_empty(directory: Path) -> None:
    """Raise `PerceptionError` unless `directory` is absent, or empty as a new volume is."""
    if directory.exists() and (
        directory.is_file()
        or any(
            path.name != "lost+found" and not path.name.startswith(STAGING_PREFIX)
            for path in directory.iterdir()
        )
    ):
        raise PerceptionError(
            f"{directory} exists and is not an empty directory: choose another --out, or remove it"
        )


@contextmanager
def create_directory_atomically(
    output_directory: Path, staging_root: Path | None = None
) -> Iterator[Path]:
    """Yield a staging directory, which becomes `output_directory` if the block succeeds.

    An existing directory may be a mount point or a shell's working directory, so it is not
    replaced: the staging directory is inside it, and the entries move up.

    Args:
        output_directory: Must be absent or empty. Nothing is ever overwritten.
        staging_root: Where to stage for an absent directory. It defaults to the parent.

    Raises:
        PerceptionError: The finished result cannot be moved. The message says where it is.
    """
    check_directory_empty(output_directory)
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    is_existing = output_directory.exists()
    root = output_directory if is_existing else output_directory.parent
    name = f"{STAGING_PREFIX}{secrets.token_hex(4)}"
    staging_directory = (staging_root if staging_root and not is_existing else root) / name
    staging_directory.mkdir()
    try:
        yield staging_directory
    except BaseException:
        shutil.rmtree(staging_directory, ignore_errors=True)
        raise
    try:
        staging_directory = staging_directory.replace(root / name)
        check_directory_empty(output_directory)
        if output_directory.exists():
            for path in list(staging_directory.iterdir()):
                path.rename(output_directory / path.name)
            staging_directory.rmdir()
        else:
            staging_directory.rename(output_directory)
    except (OSError, PerceptionError) as error:
        raise PerceptionError(f"{error}. The finished result is in {staging_directory}") from None


def write_file_atomically(path: Path, content: bytes) -> None:
    """Write through a hidden file, so that no reader and no crash meets a part of `content`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging_path = path.with_name(f"{STAGING_PREFIX}file")
    staging_path.write_bytes(content)
    staging_path.replace(path)


def get_cache_directory() -> Path:
    """Return this package's directory under `XDG_CACHE_HOME`, without creating it."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "uncertainty_perception"


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
