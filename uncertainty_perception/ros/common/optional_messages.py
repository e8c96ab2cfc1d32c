"""Optional message types. Each is None if its package is not installed."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any


def _import_message_type(package: str, name: str) -> Any:
    return getattr(import_module(f"{package}.msg"), name) if find_spec(package) else None


SpeedLimit = _import_message_type("nav2_msgs", "SpeedLimit")
TFMessage = _import_message_type("tf2_msgs", "TFMessage")
LabelInfo = _import_message_type("vision_msgs", "LabelInfo")
VisionClass = _import_message_type("vision_msgs", "VisionClass")
