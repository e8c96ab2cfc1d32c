"""Measures the monitor's response to a camera fault in the middle fifth of a video."""

from functools import partial

import click
import numpy as np
from imagecorruptions import corrupt

from uncertainty_perception import Estimator
from uncertainty_perception.cli import options
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.io.sources import open_source
from uncertainty_perception.monitoring.config import MonitorConfig
from uncertainty_perception.monitoring.monitor import Monitor
from uncertainty_perception.monitoring.scores import FrameScores

CORRUPTIONS = ("shot_noise", "defocus_blur", "motion_blur", "snow", "frost", "fog", "spatter")
SEVERITY = 4


def replay_monitor(scores: list[FrameScores], frame_rate: float) -> list[str | None]:
    """Return the alert message after each frame, or None where the monitor is sure."""
    monitor, messages = Monitor(MonitorConfig()), []
    for index, frame_scores in enumerate(scores):
        monitor.observe(frame_scores, index / frame_rate)
        messages.append(monitor.alert.message if monitor.alert else None)
    return messages


@click.command()
@click.argument("video")
@options.model
@options.device
def main(video: str, model: str, device: str) -> None:
    np.random.seed(0)  # noqa: NPY002
    estimator, source = Estimator(model, device=device), open_source(video)

    def compute_scores(rgb: np.ndarray) -> FrameScores:
        return FrameScores.from_prediction(estimator(rgb), rgb, estimator.manifest.baseline)

    images = [frame.read().rgb for frame in source.frames()]
    clean_scores = [compute_scores(rgb) for rgb in images]
    start, end = 2 * len(clean_scores) // 5, 3 * len(clean_scores) // 5
    messages = replay_monitor(clean_scores, source.rate)
    first_sure_index = messages.index(None)
    false_alarm_count = sum(map(bool, messages[first_sure_index:]))
    frame_count = len(messages) - first_sure_index
    click.echo(f"Without a fault: {false_alarm_count} of {frame_count} not sure")
    corruptions = {
        name: partial(corrupt, severity=SEVERITY, corruption_name=name) for name in CORRUPTIONS
    }
    for name, fault in (CAMERA_FAULTS | corruptions).items():
        faulty_scores = [compute_scores(fault(rgb)) for rgb in images[start:end]]
        messages = replay_monitor(
            clean_scores[:start] + faulty_scores + clean_scores[end:], source.rate
        )
        pairs = zip(messages[first_sure_index:], messages[first_sure_index + 1 :], strict=False)
        alert_count = sum(
            current is not None and current != previous for previous, current in pairs
        )
        if not any(messages[start:end]):
            click.echo(f"{name:<14}missed")
            continue
        raised_index = next(index for index in range(start, end) if messages[index])
        cleared_index = [*messages, None].index(None, end)
        click.echo(
            f"{name:<14}raised on frame {raised_index - start + 1}, cleared after "
            f"{(cleared_index - end + 1) / source.rate:.2f} s, "
            f"alerts: {alert_count} ({messages[raised_index]})"
        )


if __name__ == "__main__":
    main()
