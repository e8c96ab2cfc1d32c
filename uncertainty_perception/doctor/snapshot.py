"""What a few seconds of listening showed of a ROS graph."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from uncertainty_perception.core.transform_buffer import TransformBuffer

IMAGE_TYPES = ("Image", "CompressedImage")


class Endpoint(NamedTuple):
    """A publisher or a subscription. `node` has its namespace, and `type_name` has no package."""

    node: str
    topic: str
    type_name: str


class CameraTopics(NamedTuple):
    """`node` is the perception_node that subscribes to them, if one does."""

    image: str
    info: str
    node: str = ""


class Reception(NamedTuple):
    """A topic's last message, and each message's stamp and its age on arrival in seconds."""

    message: Any
    stamps: list[float]
    ages: list[float]


class NodeStatus(NamedTuple):
    """A status of /diagnostics. `level` is 0 for OK, 1 for WARN and 2 for ERROR."""

    level: int
    message: str
    unknown_parameters: str = ""


@dataclass
class GraphSnapshot:
    """`clock_times` are the seconds that /clock published. Ages count from it, if it did."""

    nodes: list[str] = field(default_factory=list)
    publishers: list[Endpoint] = field(default_factory=list)
    subscriptions: list[Endpoint] = field(default_factory=list)
    cameras: list[CameraTopics] = field(default_factory=list)
    receptions: dict[str, Reception] = field(default_factory=dict)
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    statuses: dict[str, NodeStatus] = field(default_factory=dict)
    transforms: TransformBuffer = field(default_factory=TransformBuffer)
    clock_times: list[float] = field(default_factory=list)

    def find_nodes(self, *names: str) -> list[str]:
        """Return the nodes of these names, in any namespace."""
        return sorted({node for node in self.nodes if get_base_name(node) in names})


def get_base_name(name: str) -> str:
    return PurePosixPath(name).name


def get_sibling(name: str, base_name: str) -> str:
    """Return `base_name` in the namespace of a node or topic."""
    return str(PurePosixPath(name).parent / base_name)


def select_endpoints(
    endpoints: list[Endpoint], node: str = "", topic: str = "", types: Collection[str] = ()
) -> list[Endpoint]:
    """Return the endpoints that match every filter that is given."""
    return [
        entry
        for entry in endpoints
        if node in ("", entry.node)
        and topic in ("", entry.topic)
        and (not types or entry.type_name in types)
    ]
