"""The `uncertainty-perception` entry point. Commands import lazily, so `--help` is fast."""

import os
import signal
import sys

import click

from uncertainty_perception.cli.baseline import baseline
from uncertainty_perception.cli.benchmark import benchmark
from uncertainty_perception.cli.calibrate import calibrate
from uncertainty_perception.cli.dataset import dataset
from uncertainty_perception.cli.demo import demo
from uncertainty_perception.cli.doctor import doctor
from uncertainty_perception.cli.evaluate import evaluate
from uncertainty_perception.cli.export import export
from uncertainty_perception.cli.import_model import import_model
from uncertainty_perception.cli.predict import predict
from uncertainty_perception.cli.train import train
from uncertainty_perception.core.errors import PerceptionError, require_dependency


@click.group(
    commands=[
        baseline,
        benchmark,
        calibrate,
        dataset,
        demo,
        doctor,
        evaluate,
        export,
        import_model,
        predict,
        train,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="uncertainty_perception")
def commands() -> None:
    """Monocular depth and semantic segmentation with calibrated uncertainty."""


def main() -> None:
    # OpenCV and FFmpeg would otherwise add their own log lines to one-line errors.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    # An exception, so that staging directories and child processes are cleaned up.
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) != signal.SIG_IGN:  # nohup
            signal.signal(signum, lambda signum, _: sys.exit(128 + signum))
    try:
        with require_dependency(
            "this command", "see docs/install.md, or install the extra [standalone]"
        ):
            commands.main(sys.argv[1:] or ["--help"], standalone_mode=False)
    except click.ClickException as error:
        sys.exit(f"Error: {error.format_message()}")
    except (PerceptionError, OSError) as error:
        sys.exit(f"Error: {error}")
    except click.Abort:
        sys.exit(130)
