"""Declares and validates a node's parameters from a `Config` class."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Generic

from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter

from uncertainty_perception.core.config import ConfigT
from uncertainty_perception.core.errors import PerceptionError

MIDDLEWARE_PARAMETER_PREFIXES = ("qos_overrides.", "start_type_description_service")


def describe_unknown_parameters(node: Node) -> str:
    """Name each parameter that `node` was given and has not declared, with the nearest name."""
    declared = list(node.get_parameters_by_prefix(""))
    return ", ".join(
        f"{name} (nearest: {get_close_matches(name.lower(), declared, 1, cutoff=0)[0]})"
        for name in node._parameter_overrides  # rclpy has no public accessor
        if name not in declared and not name.startswith(MIDDLEWARE_PARAMETER_PREFIXES)
    )


class NodeParameters(Generic[ConfigT]):
    """Keeps `config` equal to the node's parameters.

    `on_change` receives the new configuration before it takes effect, and rejects it by raising
    `PerceptionError`.
    """

    def __init__(
        self, node: Node, config_class: type[ConfigT], on_change: Callable[[ConfigT], None]
    ) -> None:
        self._origin = f"parameter of {node.get_name()}"
        self._on_change = on_change
        descriptions = config_class.get_descriptions()
        values = {}
        for name, default in config_class():
            # Dynamic typing, so that `timeout: 1` is accepted like `timeout: 1.0`.
            descriptor = ParameterDescriptor(description=descriptions[name], dynamic_typing=True)
            values[name] = node.declare_parameter(name, default, descriptor).value
        self.config = config_class.from_mapping(values, self._origin)
        node.add_on_set_parameters_callback(self._on_set_parameters)

    def _on_set_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        values = dict(self.config)
        overrides = {
            parameter.name: parameter.value for parameter in parameters if parameter.name in values
        }
        if overrides:
            try:
                config = self.config.from_mapping({**values, **overrides}, self._origin)
                self._on_change(config)
            except PerceptionError as error:
                return SetParametersResult(successful=False, reason=str(error))
            self.config = config
        return SetParametersResult(successful=True)
