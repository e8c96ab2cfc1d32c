"""Range fusion and the occupancy grid, on a robot's recording and on rooms with true depth."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click
import cv2
import map_metrics
import numpy as np
from tqdm import tqdm

from uncertainty_perception import Estimator
from uncertainty_perception.cli import options
from uncertainty_perception.core.camera import compute_pixel_rays
from uncertainty_perception.core.extrinsics import CameraExtrinsics, GroundConfig
from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.data.dataset import Example, open_split
from uncertainty_perception.data.simulated_sensors import add_measurements
from uncertainty_perception.evaluation.depth_metrics import DepthMetrics
from uncertainty_perception.evaluation.evaluator import compute_off_floor_mask, predict_example
from uncertainty_perception.inference.prediction import Prediction
from uncertainty_perception.monitoring.config import MonitorConfig
from uncertainty_perception.monitoring.monitor import Monitor
from uncertainty_perception.monitoring.scores import FrameScores
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.local_map import LocalMap
from uncertainty_perception.navigation.observation import PerceptionFrame

DEPTH_METRICS = (
    "delta1",
    "off_floor_delta1",
    "coverage90",
    "off_floor_coverage90",
    "interval_ratio",
)
ROOM_COUNT, ROOM_FRAME_COUNT, ROOM_RANGE_M = 24, 3, 3.0
MAP_SNAPSHOT_COUNT, PANEL_SIZE = 5, 240
split_option = click.option("--split", default="test", help="The split to evaluate.")


def print_metrics(title: str, metrics: dict[str, float]) -> None:
    click.echo(f"{title}\n" + "".join(f"  {k:<48}{v:7.3f}\n" for k, v in metrics.items()), nl=False)


def evaluate_depth(estimator: Estimator, examples: Iterable[Example], has_extrinsics: bool) -> dict:
    """Pool over unflagged frames. Without `has_extrinsics`, they only define what is floor."""
    metrics, flags = DepthMetrics(estimator.manifest.spec.method.likelihood), []
    estimator.reset()
    for example in tqdm(examples, leave=False, disable=None):
        context = example.context if has_extrinsics else example.context._replace(extrinsics=None)
        prediction = predict_example(estimator, replace(example, context=context))
        flags.append(prediction.not_sure)
        if not prediction.not_sure or has_extrinsics or prediction.depth.anchors:
            masks = example.valid_depth_mask, compute_off_floor_mask(example)
            metrics.update(prediction.depth, example.depth, *masks)
    results = metrics.compute()
    return {name: results[name] for name in DEPTH_METRICS if name in results} | {
        "flagged": float(np.mean(flags))
    }


def simulate(examples: Iterable[Example], sensor_type: str) -> Iterator[Example]:
    return (add_measurements(it, sensor_type, 0, index) for index, it in enumerate(examples))


def to_frame(prediction: Prediction, example: Example) -> PerceptionFrame:
    depth, segmentation = prediction.depth, prediction.segmentation
    camera = example.camera_model.resize(*prediction.size)
    labels = (segmentation.labels, segmentation.confidence) if segmentation else ()
    return PerceptionFrame(camera, depth.mean, depth.lower, *labels)


def draw_snapshot(rgb: np.ndarray, percent: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the image above the fused map above the depth camera's, in BGR."""
    panels = [cv2.resize(rgb[..., ::-1], (PANEL_SIZE, PANEL_SIZE * 3 // 4))]
    for title, is_marked, is_free in (
        ("one camera", percent >= 65, (percent >= 0) & (percent < 50)),
        ("depth camera", reference > 0.5, reference < 0),
    ):
        gray = np.where(is_marked, 0, np.where(is_free, 255, 170)).astype(np.uint8)[::-1]
        panel = cv2.resize(np.dstack([gray] * 3), (PANEL_SIZE,) * 2, interpolation=0)
        cv2.circle(panel, (PANEL_SIZE // 2,) * 2, 6, (0, 120, 255), cv2.FILLED)
        cv2.putText(panel, title, (6, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (160, 60, 0), 1)
        panels.append(panel)
    return np.vstack([np.pad(panel, ((2, 2), (2, 2), (0, 0))) for panel in panels])


def evaluate_map(estimator: Estimator, examples: list[Example], image_path: Path | None) -> dict:
    """Run the estimator, the monitor and the map as the three nodes do."""
    estimator.reset()
    monitor, reference = Monitor(MonitorConfig()), map_metrics.ReferenceGrid()
    local_map, base_map = (LocalMap(NavigationConfig(), estimator.classes) for _ in range(2))
    rates, base_rates, snapshots = map_metrics.Rates(), map_metrics.Rates(), []
    poses = [example.context.pose for example in examples]
    for index, example in enumerate(tqdm(examples, leave=False, disable=None)):
        extrinsics, _, _, pose, timestamp, _ = example.context
        prediction = predict_example(estimator, example)
        scores = FrameScores.from_prediction(prediction, example.rgb, estimator.manifest.baseline)
        monitor.observe(scores, timestamp)
        is_trusted = not (monitor.not_sure or prediction.not_sure)
        frame = to_frame(prediction, example)
        scan = local_map.update(frame, extrinsics, pose, timestamp, is_trusted).scan
        base_scan = base_map.update(frame, extrinsics, None, timestamp, is_trusted).scan
        points = map_metrics.get_true_points(example)
        reference.update(*points, pose)

        rates.update("frames with a usable scan", not np.isnan(scan).all())
        if is_trusted:
            map_metrics.score_scan(rates, scan, *points)
            map_metrics.score_scan(base_rates, base_scan, *points)
        percent = map_metrics.crop_to_window(local_map.grid, pose)
        region = map_metrics.get_region_ahead(pose, extrinsics.x, 0.8, 2.2)
        map_metrics.score_cells(rates, percent, reference.log_odds, region)
        rates.update("driven path open", map_metrics.is_path_open(percent, poses[index:]))
        if (index + 1) % (len(examples) // MAP_SNAPSHOT_COUNT or 1) == 0:
            snapshots.append(draw_snapshot(example.rgb, percent, reference.log_odds))
    if image_path and not cv2.imwrite(str(image_path), np.hstack(snapshots)):
        raise click.ClickException(f"cannot write {image_path}")
    without_odometry = {f"{name}, no odometry": it for name, it in base_rates.compute().items()}
    return dict(sorted(rates.compute().items())) | without_odometry


def evaluate_nodes(source: Path, model: str, pose_parameters: dict[str, float]) -> dict:
    """Play the recording through the real nodes, at its own rate."""
    from rclpy.node import Node
    from sensor_msgs.msg import CameraInfo, LaserScan
    from std_msgs.msg import Bool

    from uncertainty_perception.ros.common.dds import isolate_ros_domain
    from uncertainty_perception.ros.common.runtime import initialize_node, spin_node
    from uncertainty_perception.ros.demo.processes import run_node_process

    isolate_ros_domain()
    frame_times, flags, usable = [], [True], []
    with ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        node = stack.enter_context(initialize_node(lambda: Node("probe", namespace="/robot"), []))
        node.create_subscription(Bool, "not_sure", lambda flag: flags.append(flag.data), 10)
        node.create_subscription(
            CameraInfo, "camera_info", lambda _: frame_times.append(time.monotonic()), 10
        )
        node.create_subscription(
            LaserScan,
            "scan",
            lambda it: usable.append(not (flags[-1] or np.isnan(it.ranges).all())),
            10,
        )
        for name, parameters in {
            "monitor_node": {},
            "navigation_node": {},
            "perception_node": {"model": model},
            "replay_node": {"source": str(source), "loop": False, **pose_parameters},
        }.items():
            stack.enter_context(run_node_process(name, "/robot", parameters, logs))
        spin_node(node, lambda: bool(frame_times) and time.monotonic() > frame_times[-1] + 3)
    return {"frames with a usable scan": sum(usable) / len(frame_times)}


def fit_extrinsics(example: Example, is_floor: np.ndarray) -> CameraExtrinsics:
    """Fit a plane to the true floor, without the worst fifth of its points."""
    rays = np.pad(
        compute_pixel_rays(example.camera_model), ((0, 0), (0, 0), (0, 1)), constant_values=1
    )
    kept = points = (rays * example.depth[..., None])[is_floor][::7]
    for _ in range(4):
        normal = np.linalg.lstsq(kept, np.ones(len(kept)), rcond=None)[0]
        errors = np.abs(points @ normal - 1)
        kept = points[errors <= np.quantile(errors, 0.8)]
    height = 1 / np.linalg.norm(normal)
    pitch, roll = np.arcsin(normal[2] * height), np.arctan2(normal[0], normal[1])
    return CameraExtrinsics.from_angles(height, pitch, roll)


@click.group()
def main() -> None:
    """Evaluate depth with anchors, and the map that follows from it."""


@main.command()
@options.dataset
@split_option
@options.model
@options.device
@click.option("--camera-height", type=float, required=True, help="Meters above the floor.")
@click.option("--camera-pitch", default=0.0, help="Radians down from level.")
@click.option("--camera-x", default=0.0, help="Meters ahead of the base.")
@click.option("--map", "image_path", type=Path, help="An image file for the maps side by side.")
@click.option("--nodes", is_flag=True, help="Also play the recording through the real nodes.")
def recording(
    dataset: Path, split: str, model: str, device: str, image_path: Path, nodes: bool, **pose: float
) -> None:
    """A robot's RGB-D recording with poses.csv."""
    estimator, extrinsics = Estimator(model, device=device), GroundConfig(**pose).to_extrinsics()
    examples = [
        replace(example, context=example.context._replace(extrinsics=extrinsics))
        for example in open_split(dataset, split)
    ]
    if examples[0].context.pose is None:
        raise click.UsageError(f"{dataset / split} has no poses.csv")
    print_metrics("No anchors", evaluate_depth(estimator, examples, False))
    print_metrics("Ground plane", evaluate_depth(estimator, examples, True))
    print_metrics("With a scan", evaluate_depth(estimator, simulate(examples, "scan"), True))
    print_metrics("Map", evaluate_map(estimator, examples, image_path))
    if nodes:
        print_metrics("Through the nodes", evaluate_nodes(dataset / split, model, pose))


@main.command()
@options.dataset
@split_option
@options.model
@options.device
def rooms(dataset: Path, split: str, model: str, device: str) -> None:
    """Unrelated images with depth and labels."""
    estimator, examples = Estimator(model, device=device), open_split(dataset, split)
    for sensor_type in ("grid", "points"):
        print_metrics(
            sensor_type, evaluate_depth(estimator, simulate(examples, sensor_type), False)
        )

    floor_table = GroundConfig().get_floor_lookup_table(examples.classes)
    floor_counts = [floor_table[example.labels].sum() for example in examples]
    rates, origin = map_metrics.Rates(), Pose2D()
    region = map_metrics.get_region_ahead(origin, 0, 0, ROOM_RANGE_M)
    for index in np.argsort(floor_counts)[-ROOM_COUNT:]:
        example = examples[index]
        is_floor = floor_table[example.labels] & example.valid_depth_mask
        extrinsics = fit_extrinsics(example, is_floor)
        example = replace(example, context=example.context._replace(extrinsics=extrinsics))
        local_map, reference = (
            LocalMap(NavigationConfig(), estimator.classes),
            map_metrics.ReferenceGrid(),
        )
        reference.update(*map_metrics.get_true_points(example, is_floor), origin)
        for frame_index in range(ROOM_FRAME_COUNT):
            prediction = predict_example(estimator, example)
            frame = to_frame(prediction, example)
            local_map.update(frame, extrinsics, origin, frame_index / 10, not prediction.not_sure)
        percent = map_metrics.crop_to_window(local_map.grid, origin)
        map_metrics.score_cells(rates, percent, reference.log_odds, region)
    print_metrics(f"The {ROOM_COUNT} images with the most floor", rates.compute())


if __name__ == "__main__":
    main()
