"""The bundled configuration files and the reference page agree with the code."""

import re
from pathlib import Path

import pytest
import yaml

from uncertainty_perception.core.extrinsics import GroundConfig
from uncertainty_perception.monitoring.config import MonitorConfig
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.ros.config import PerceptionConfig, ReplayConfig

ROOT = Path(__file__).parents[2]
PARAMETERS = "ros__parameters"
OPTIONAL_TYPES = {"SpeedLimit", "LabelInfo", "TFMessage"}
VIEWS = ("picture", "segmentation", "depth", "aleatoric", "epistemic", "status")
ENABLED_TOPICS = {"points", "occupancy", *(f"view/{name}" for name in VIEWS)}


def test_params_yaml_holds_the_defaults():
    navigation_defaults = dict(NavigationConfig())
    for name, _ in GroundConfig():  # listed once, since either node passes them on
        del navigation_defaults[name]
    assert read_config("params.yaml") == {
        "/**/perception_node": {"ros__parameters": dict(PerceptionConfig())},
        "/**/monitor_node": {"ros__parameters": dict(MonitorConfig())},
        "/**/navigation_node": {"ros__parameters": navigation_defaults},
    }


@pytest.mark.parametrize(
    "config_class", [PerceptionConfig, MonitorConfig, NavigationConfig, ReplayConfig]
)
def test_reference_lists_every_parameter(config_class):
    page = (ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")
    for name, default in config_class():
        default_text = str(default).lower().replace("'", "") or '""'
        assert f"| `{name}` | `{default_text}` | {config_class.get_descriptions()[name]} |" in page


def read_config(name):
    return yaml.safe_load((ROOT / "config" / name).read_text())


def test_reference_rviz_layout_and_planner_config_match_running_nodes(ros_harness):
    for name in ("perception_node", "monitor_node", "navigation_node"):
        ros_harness.start_node(name, "-r", "/tf_static:=/unread")

    def get_topics():
        prefix = f"{ros_harness.namespace}/"
        return {
            name.removeprefix(prefix): types[0].rpartition("/")[2]
            for name, types in ros_harness.node.get_topic_names_and_types()
            if name.startswith(prefix) and not name.endswith("transition_event")
        }

    ros_harness.wait_until(lambda: {"image", "view/status", "obstacles"} <= set(get_topics()))
    ros_harness.spin_for(1)
    page = (ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")
    rows = [line.split("|")[1:3] for line in page.splitlines() if line.startswith("| `")]
    listed = {
        topic: type_name.split()[0]
        for topics, type_name in rows
        for topic in re.findall("`(.+?)`", topics)
        if type_name.split()[0] in {*get_topics().values(), *OPTIONAL_TYPES}
    }
    assert get_topics().items() <= listed.items()
    absent = {
        topic for topic in listed.keys() - get_topics() if listed[topic] not in OPTIONAL_TYPES
    }
    assert not absent

    displays = read_config("perception.rviz")["Visualization Manager"]["Displays"]
    assert {entry["Topic"]["Value"] for entry in displays if entry["Enabled"]} == ENABLED_TOPICS
    for display in displays:
        topic, display_type = display["Topic"], display["Class"].rpartition("/")[2]
        assert get_topics()[topic["Value"]] == display_type.replace("Map", "OccupancyGrid")
        (offer,) = ros_harness.node.get_publishers_info_by_topic(
            f"{ros_harness.namespace}/{topic['Value']}"
        )
        assert offer.qos_profile.reliability.name == topic["Reliability Policy"].upper()
        assert offer.qos_profile.durability.name == topic["Durability Policy"].upper()

    planner_config = str([yaml.safe_load(it.read_text()) for it in (ROOT / "config").iterdir()])
    assert set(re.findall(r"/uncertainty/([\w/]+)", planner_config)) <= listed.keys()
