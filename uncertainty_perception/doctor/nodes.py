"""Checks of the running nodes: their statuses, their parameters and their clocks."""

from collections.abc import Iterator

from uncertainty_perception.doctor.findings import ERROR, OK, SKIPPED, WARNING, Finding
from uncertainty_perception.doctor.snapshot import GraphSnapshot, get_sibling

STATUS_HINT = "docs/troubleshooting.md lists this message with its cure"


def check_nodes(graph: GraphSnapshot) -> Iterator[Finding]:
    if not (perception_nodes := graph.find_nodes("perception_node")):
        hint = "ros2 launch uncertainty_perception perception.launch.py image:=TOPIC"
        yield Finding(SKIPPED, "perception_node is not running", hint)
    for node in perception_nodes:
        if (monitor := get_sibling(node, "monitor_node")) not in graph.nodes:
            hint = "start it in that namespace, as perception.launch.py does"
            yield Finding(WARNING, f"{monitor} is not running, so there is no not_sure", hint)
    for node in graph.find_nodes("perception_node", "monitor_node", "navigation_node"):
        if graph.nodes.count(node) > 1:
            hint = "stop one, or give each camera its own namespace"
            yield Finding(WARNING, f"{node} runs {graph.nodes.count(node)} times", hint)
    for node, (level, message, unknown_parameters) in sorted(graph.statuses.items()):
        severity = (OK, WARNING, ERROR)[min(level, 2)]
        yield Finding(severity, f"{node}: {message}", STATUS_HINT if level else "")
        if unknown_parameters:
            message = f"{node} ignores unknown parameters: {unknown_parameters}"
            yield Finding(WARNING, message, "correct or remove them in params_file")
    yield from _check_simulated_time(graph)


def _check_simulated_time(graph: GraphSnapshot) -> Iterator[Finding]:
    has_clock = bool(graph.clock_times)
    if len(graph.clock_times) > 1 and len(set(graph.clock_times)) == 1:
        yield Finding(ERROR, "/clock stands still", "unpause the simulator or the bag")
    nodes = [
        node
        for node, parameters in sorted(graph.parameters.items())
        if parameters.get("use_sim_time", has_clock) != has_clock
    ]
    if nodes and has_clock:
        message = f"/clock is published, and use_sim_time is false in {', '.join(nodes)}"
        yield Finding(ERROR, message, "launch with use_sim_time:=true")
    elif nodes:
        message = f"nothing arrives on /clock, and use_sim_time is true in {', '.join(nodes)}"
        hint = "launch with use_sim_time:=false, play the bag with --clock, or start the simulator"
        yield Finding(ERROR, message, hint)
