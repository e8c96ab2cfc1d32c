"""Finding a bag's storage files, without the library that reads them."""

from contextlib import suppress
from pathlib import Path

import yaml

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.io.image_files import list_images, sort_naturally

STORAGE_SUFFIXES = (".mcap", ".db3", ".bag", ".mcap.zstd", ".db3.zstd")
METADATA_FILENAME = "metadata.yaml"


def list_storage_files(path: Path) -> list[Path]:
    """Return the files of a bag or its directory in their order, and none if it is no bag.

    A crashed recorder writes no metadata.yaml, so the directory's content counts instead.

    Raises:
        PerceptionError: A file that metadata.yaml lists is missing.
    """
    if not path.is_dir():
        return [path] if _is_storage_file(path) else []
    if names := _read_listed_names(path / METADATA_FILENAME):
        if missing_names := [name for name in names if not (path / name).exists()]:
            raise PerceptionError(
                f"{path} lacks {missing_names[0]}: restore it, or remove {METADATA_FILENAME} to "
                "read the other files"
            )
        return [path / name for name in names]
    if list_images(path):
        return []
    files = [file for file in path.iterdir() if _is_storage_file(file) and file.name[0] != "."]
    # A crash during compression leaves both forms of a file.
    return sort_naturally([file for file in files if file.with_suffix("") not in files])


def _is_storage_file(path: Path) -> bool:
    return path.name.lower().endswith(STORAGE_SUFFIXES)


def _read_listed_names(metadata_path: Path) -> list[str]:
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
        metadata = yaml.safe_load(metadata_path.read_bytes())["rosbag2_bagfile_information"]
        paths = map(Path, metadata["relative_file_paths"])
        return [path.name for path in paths if _is_storage_file(path)]
    return []
