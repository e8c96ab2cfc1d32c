"""Adds the cameras to a robot's Nav2 parameters, and routes its commands through twist_mux."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from uncertainty_perception.model_format.directory import find_model, read_manifest
from uncertainty_perception.ros.bringup.parameter_files import (
    PARAMETERS,
    iterate_sections,
    merge_parameters,
    read_parameter_file,
)
from uncertainty_perception.ros.common.distribution import get_distribution, is_kilted_or_later

Section = dict[str, Any]
TEMPLATE_NAMESPACE = "/uncertainty/"
COSTMAPS = ("local_costmap", "global_costmap")
SPEED_LIMIT_PLUGINS = ("SpeedFilter", "AdjustSpeedLimit")


class TwistMuxWiring(NamedTuple):
    """`remappings` are node-specific rules for Nav2. `output_topic` is the base's."""

    parameters: Section
    remappings: dict[str, str]
    output_topic: str


class Nav2Configuration:
    """`parameters` starts as the robot's own. Their values take precedence over the templates'.

    Args:
        config_directory: The directory of the templates, which describe one camera.
        camera_namespaces: The absolute namespace of each camera's nodes.
    """

    def __init__(
        self,
        parameters: Section,
        config_directory: Path,
        camera_namespaces: Sequence[str],
        robot_namespace: PurePosixPath,
    ) -> None:
        for part in (*robot_namespace.parts[1:], "**"):  # nav2_bringup adds the namespace again
            if "controller_server" in parameters.get(part, {}):
                parameters = merge_parameters(parameters.pop(part), parameters)
        if PARAMETERS in parameters:  # those of every node
            parameters["**"] = {PARAMETERS: parameters.pop(PARAMETERS)}
        self.parameters = parameters
        self._config_directory = config_directory
        self._camera_namespaces = camera_namespaces
        self._robot_namespace = robot_namespace
        if missing := [name for name in ("controller_server", *COSTMAPS) if name not in parameters]:
            raise ValueError(
                f"nav2_params_file has no section for {', '.join(missing)}, expected the robot's "
                "complete Nav2 parameters"
            )

    def use_camera_only_defaults(self) -> None:
        """Adapt nav2_bringup's parameters to a robot without a map or a range sensor."""
        template = self._read_template("nav2_camera_only.yaml")
        self.parameters = merge_parameters(self.parameters, template)
        self.parameters.pop("collision_monitor", None)  # it would stop for want of a scan

    def add_cameras(self) -> None:
        """Apply `nav2.yaml`."""
        template = self._read_template("nav2.yaml")
        monitor = _get_node(template, "collision_monitor")
        if not _has_collision_monitor():
            source = _get_node(template, "local_costmap")["camera_layer"]["obstacles"]
            source["expected_update_rate"] = monitor["source_timeout"]
        for name in COSTMAPS:
            self._add_layer(name, "camera_layer", _get_node(template, name))
        self._add_collision_sources(monitor)
        controller = _get_node(template, "controller_server")
        self._get_node("controller_server")["speed_limit_topic"] = controller["speed_limit_topic"]
        for section in iterate_sections(self.parameters):
            plugin = str(section.get("plugin"))
            if plugin.endswith(SPEED_LIMIT_PLUGINS):
                section["speed_limit_topic"] = str(self._robot_namespace / "speed_limit_in")
            elif plugin.endswith("ProgressChecker"):
                for name, maximum in controller["progress_checker"].items():
                    section[name] = min(section.get(name, maximum), maximum)

    def add_semantic_layer(self, models: Sequence[str]) -> None:
        """Apply `nav2_semantic_layer.yaml`, and name the classes of `models` that it lacks."""
        template = _get_node(self._read_template("nav2_semantic_layer.yaml"), "local_costmap")
        source = template["semantic_layer"]["camera"]
        named = {name for group in source["class_types"] for name in source[group]["classes"]}
        classes = {name for it in models for name in read_manifest(find_model(it)).spec.classes}
        source["other"]["classes"] += sorted(classes - named)
        self._add_layer("local_costmap", "semantic_layer", template)

    def add_twist_mux(self) -> TwistMuxWiring:
        """Route every command of Nav2 to the `navigation` input of `twist_mux.yaml`."""
        mux = _get_node(self._read_template("twist_mux.yaml"), "twist_mux")
        mux["locks"] = self._copy_per_camera("not_sure", mux["locks"])
        controller = self._get_node("controller_server")
        wildcard = self.parameters.get("**", {}).get(PARAMETERS, {})
        mux["use_stamped"] = (wildcard | controller).get(
            "enable_stamped_cmd_vel", is_kilted_or_later()
        )
        input_topic, output_topic = mux["topics"]["navigation"]["topic"], "cmd_vel"
        if not _has_collision_monitor():
            outputs = ["velocity_smoother:cmd_vel_smoothed", "behavior_server:cmd_vel"]
        else:
            outputs = ["docking_server:cmd_vel", "following_server:cmd_vel"]
            monitor = self._get_node("collision_monitor")
            if monitor["cmd_vel_out_topic"] != input_topic:
                output_topic = monitor["cmd_vel_out_topic"]
            monitor["cmd_vel_out_topic"] = input_topic
        return TwistMuxWiring(mux, dict.fromkeys(outputs, input_topic), output_topic)

    def export_parameters(self) -> Section:
        """Return the content of a parameter file for nav2_bringup."""
        return {"/**" if name == "**" else name: it for name, it in self.parameters.items()}

    def _add_layer(self, costmap_name: str, layer_name: str, template: Section) -> None:
        """Insert a layer per camera before the first inflation layer."""
        costmap = self._get_node(costmap_name)
        layers = self._copy_per_camera(layer_name, template)
        costmap.update(merge_parameters(layers, costmap))
        if "plugins" not in costmap:
            raise ValueError(f"nav2_params_file has no plugins for {costmap_name}, expected a list")
        plugins = [name for name in costmap["plugins"] if name not in layers]
        is_inflation = ["Inflation" in costmap.get(it, {}).get("plugin", "") for it in plugins]
        index = [*is_inflation, True].index(True)
        costmap["plugins"] = [*plugins[:index], *layers, *plugins[index:]]

    def _add_collision_sources(self, template: Section) -> None:
        monitor = self._get_node("collision_monitor")
        sources = self._copy_per_camera("camera", template)
        names = dict.fromkeys([*monitor.get("observation_sources", []), *sources])
        polygons = monitor.get("polygons") or template["polygons"]
        monitor.update(merge_parameters(template | sources, monitor))
        monitor.update(observation_sources=list(names), polygons=polygons)

    def _copy_per_camera(self, name: str, template: Section) -> Section:
        """Return `template[name]` for each camera, as `name`, `name_2` and so on."""
        return {
            f"{name}_{number}" if number > 1 else name: _move_topics(template[name], namespace)
            for number, namespace in enumerate(self._camera_namespaces, 1)
        }

    def _get_node(self, name: str) -> Section:
        return _get_node(self.parameters, name)

    def _read_template(self, name: str) -> Section:
        return read_parameter_file(self._config_directory / name)


def _has_collision_monitor() -> bool:
    """Return whether nav2_bringup starts one."""
    return get_distribution() != "humble"


def _get_node(parameters: Section, name: str) -> Section:
    """Return a node's parameters. A costmap is in a namespace of its own name."""
    section = parameters.setdefault(name, {})
    return section.get(name, section).setdefault(PARAMETERS, {})


def _move_topics(value: Any, namespace: str) -> Any:
    if isinstance(value, dict):
        return {name: _move_topics(item, namespace) for name, item in value.items()}
    if isinstance(value, str) and value.startswith(TEMPLATE_NAMESPACE):
        return str(PurePosixPath(namespace, value.removeprefix(TEMPLATE_NAMESPACE)))
    return value
