"""Reading and writing of ROS 2 parameter files."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import yaml

PARAMETERS = "ros__parameters"


def read_parameter_file(path: Path) -> dict[str, Any]:
    """Return the file as nested dictionaries, with names such as `a.b` and `/a/b` expanded."""
    try:
        with path.open("rb") as file:
            content = yaml.safe_load(file)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} contains {content!r:.40}, expected a mapping of node names")
    return _expand_names(content, "/")


def write_temporary_yaml(content: dict[str, Any], suffix: str = ".yaml") -> str:
    """Write a temporary file, which must outlive this call for nodes that respawn.

    It has no aliases, which rcl rejects.
    """
    dumper = type("Dumper", (yaml.SafeDumper,), {"ignore_aliases": lambda *_: True})
    with NamedTemporaryFile("w", prefix="launch_params_", suffix=suffix, delete=False) as file:
        yaml.dump(content, file, dumper, sort_keys=False)
    return file.name


def merge_parameters(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge nested dictionaries. Any other value in `overrides` replaces that in `base`."""
    merged = dict(base)
    for name, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = merge_parameters(base[name], value) if is_nested else value
    return merged


def iterate_sections(section: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `section` and every dictionary below it."""
    yield section
    for value in section.values():
        if isinstance(value, dict):
            yield from iterate_sections(value)


def _expand_names(section: dict[str, Any], separator: str) -> dict[str, Any]:
    expanded: dict[str, Any] = {}
    for name, value in section.items():
        if isinstance(value, dict):
            value = _expand_names(value, "." if name == PARAMETERS else separator)
        for part in reversed(str(name).strip("/").split(separator)):
            value = {part: value}
        expanded = merge_parameters(expanded, value)
    return expanded
