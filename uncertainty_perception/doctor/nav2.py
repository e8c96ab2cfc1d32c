"""Checks of the path from Nav2's controller to the base, and of what Nav2 takes from the camera."""

from collections.abc import Iterator

from uncertainty_perception.doctor.findings import ERROR, OK, SKIPPED, WARNING, Finding
from uncertainty_perception.doctor.snapshot import (
    Endpoint,
    GraphSnapshot,
    get_base_name,
    get_sibling,
    select_endpoints,
)

VELOCITY_TYPES = ("Twist", "TwistStamped")
# These pass velocity commands on. Any other subscriber is the base, unless it only observes.
RELAY_NAMES = ("velocity_smoother", "collision_monitor", "twist_mux", "twist_stamper")
OBSERVER_PREFIXES = ("_", "rosbag2", "rviz", "rqt", "foxglove", "plotjuggler", "twist_marker")
TYPE_HINT = (
    "make the types agree: use_stamped for twist_mux, and enable_stamped_cmd_vel for each Nav2 node"
)


def check_nav2(graph: GraphSnapshot) -> Iterator[Finding]:
    if not (controllers := graph.find_nodes("controller_server")):
        yield Finding(SKIPPED, "Nav2's controller_server is not running")
        return
    for controller in controllers:
        yield from _check_velocity_path(graph, [controller])
        yield from _check_speed_limit(graph, controller)
    for node in graph.find_nodes("navigation_node"):
        for name in ("obstacles", "free_space"):
            topic = get_sibling(node, name)
            costmaps = [
                entry.node for entry in _select_readers(graph, topic) if "costmap" in entry.node
            ]
            if costmaps:
                yield Finding(OK, f"{topic} → {', '.join(costmaps)}")
            else:
                hint = "add the camera's layer, as docs/navigation.md describes"
                yield Finding(WARNING, f"no costmap subscribes to {topic}", hint)


def _check_velocity_path(graph: GraphSnapshot, path: list[str]) -> Iterator[Finding]:
    """Follow the last node of `path`, which alternates between nodes and topics, to the base."""
    node = path[-1]
    if not (outputs := select_endpoints(graph.publishers, node, types=VELOCITY_TYPES)):
        hint = "it is not configured: see its log, and its lifecycle manager's node_names"
        yield Finding(ERROR, f"{node} publishes no velocity", hint)
    for output in outputs:
        route = [*path, output.topic]
        readers = _select_readers(graph, output.topic)
        if not readers:
            message = f"{' → '.join(route)} has no subscriber, so the robot does not move"
            yield Finding(ERROR, message, _get_dead_end_hint(output))
        if get_base_name(node) == "twist_mux":
            yield from _check_lock(graph, output)
        for reader in readers:
            if reader.type_name != output.type_name:
                message = (
                    f"{node} publishes {output.type_name} on {output.topic}, and {reader.node} "
                    f"expects {reader.type_name}"
                )
                yield Finding(ERROR, message, TYPE_HINT)
            elif reader.node in path:
                message = f"{' → '.join([*route, reader.node])} is a loop"
                yield Finding(
                    ERROR, message, f"give {node} an output topic that only the base reads"
                )
            elif get_base_name(reader.node) in RELAY_NAMES:
                yield from _check_velocity_path(graph, [*route, reader.node])
            else:
                yield Finding(OK, " → ".join([*route, reader.node]))


def _get_dead_end_hint(output: Endpoint) -> str:
    if get_base_name(output.topic) == "cmd_vel":
        return "start the base's driver, or remap its velocity topic to this one"
    if get_base_name(output.topic) == "cmd_vel_nav_checked":
        return "start twist_mux, or set collision_monitor's cmd_vel_out_topic to cmd_vel"
    return f"start the node that should read it, or remap {output.node}'s output to cmd_vel"


def _check_lock(graph: GraphSnapshot, output: Endpoint) -> Iterator[Finding]:
    for writer in select_endpoints(graph.publishers, topic=output.topic):
        if writer.node != output.node:
            message = f"{writer.node} publishes on {output.topic}, past twist_mux's lock"
            yield Finding(ERROR, message, "start Nav2 with nav2.launch.py twist_mux:=true")
    locks = [
        entry.topic for entry in select_endpoints(graph.subscriptions, output.node, types=["Bool"])
    ]
    for topic in (get_sibling(node, "not_sure") for node in graph.find_nodes("monitor_node")):
        if topic not in locks:
            hint = "add it to twist_mux's locks, as in config/twist_mux.yaml"
            yield Finding(WARNING, f"{output.node} has no lock on {topic}", hint)
    for topic in locks:
        if get_base_name(topic) == "not_sure" and not select_endpoints(
            graph.publishers, topic=topic
        ):
            message = f"nothing publishes {topic}, so {output.node} stays locked"
            yield Finding(ERROR, message, "start monitor_node, or correct the lock's topic")


def _check_speed_limit(graph: GraphSnapshot, controller: str) -> Iterator[Finding]:
    for _, topic, _ in select_endpoints(graph.subscriptions, controller, types=["SpeedLimit"]):
        writers = sorted({entry.node for entry in select_endpoints(graph.publishers, topic=topic)})
        others = [node for node in writers if get_base_name(node) != "navigation_node"]
        if others == writers:
            hint = (
                "launch with navigation:=true and Nav2's robot_namespace, with nav2_msgs installed"
            )
            yield Finding(ERROR, f"no navigation_node publishes {topic}", hint)
        elif others:
            message = f"{', '.join(others)} and navigation_node overwrite each other on {topic}"
            yield Finding(ERROR, message, "make the other publish on speed_limit_in")
        else:
            yield Finding(OK, f"{topic} → {controller}")


def _select_readers(graph: GraphSnapshot, topic: str) -> list[Endpoint]:
    return [
        entry
        for entry in sorted(set(select_endpoints(graph.subscriptions, topic=topic)))
        if not get_base_name(entry.node).startswith(OBSERVER_PREFIXES)
    ]
