"""The experiments of Kendall and Gal, Lakshminarayanan et al. and Guo et al., as tables."""

import multiprocessing
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import torch
from experiments import MOBILENET, Experiment, ExperimentRunner, TrainingRun
from tqdm import tqdm

from uncertainty_perception.training.config import TrainingConfig

NYU, CAMVID = TrainingRun("nyuv2"), TrainingRun("camvid")
DATASETS = {"NYUv2": NYU, "CamVid": CAMVID}
METHODS = {
    "Baseline": {"aleatoric": "none", "dropout": 0},
    "Aleatoric": {"dropout": 0},
    "Epistemic": {"aleatoric": "none"},
    "Both": {},
    "Both, homoscedastic": {"aleatoric": "homoscedastic"},
}
ALEATORIC = NYU.with_overrides(method=METHODS["Aleatoric"])
GAUSSIAN = ALEATORIC.with_overrides(method={"likelihood": "gaussian"})
SQUARED_ERROR = GAUSSIAN.with_overrides(method={"aleatoric": "none"})
SMALL = TrainingRun("camvid", architecture=MOBILENET, training_config=TrainingConfig(epochs=20))
ADVERSARIAL = SMALL.with_overrides(training_config={"adversarial": 2.55})
PLAIN = replace(
    NYU.with_overrides(method=METHODS["Baseline"], training_config={"soft_iou_weight": 0}),
    is_plain_classifier=True,
)

TITLES = {
    "miou": "mIoU",
    "ece": "ECE",
    "mce": "MCE",
    "nll": "NLL",
    "brier": "Brier",
    "ause": "AUSE",
    "rmse": "RMSE",
    "delta1": "δ1",
    "coverage90": "90 % coverage",
    "pixel_accuracy": "accuracy",
}
PERCENTAGE_METRICS = ("miou", "ece", "mce", "coverage90", "pixel_accuracy")


class Table(NamedTuple):
    heading: str
    columns: str
    rows: dict[str, Experiment]


def list_miscalibration_experiments() -> dict[str, Experiment]:
    rows = {"As above: 1 block, 96 wide, 10 epochs": PLAIN}
    for label, part, name, values in (
        ("{} blocks", "architecture", "token_blocks", (0, 4)),
        ("{} wide", "architecture", "token_width", (24, 288)),
        ("Batch normalization", "architecture", "batch_norm", (True,)),
        ("Weight decay {}", "training_config", "weight_decay", (0, 2)),
        ("{} epochs", "training_config", "epochs", (3, 30)),
    ):
        rows |= {
            label.format(value): PLAIN.with_overrides(**{part: {name: value}}) for value in values
        }
    return {label: Experiment(run) for label, run in rows.items()}


def create_tables() -> dict[str, Table]:
    both = "miou nll uncalibrated_ece ece rel depth_nll depth_ause"
    return {
        "kinds": Table(
            "Method",
            "miou nll ause rel rmse depth_nll depth_ause val_nll val_depth_nll",
            {
                f"{name}: {kind}": Experiment(run.with_overrides(method=method))
                for name, run in DATASETS.items()
                for kind, method in METHODS.items()
            }
            | {"NYUv2: Both, another seed": Experiment(NYU, first_seed=1)},
        ),
        "data": Table(
            "Trained on",
            "aleatoric epistemic other_aleatoric other_epistemic depth_aleatoric depth_epistemic "
            "other_depth_aleatoric other_depth_epistemic",
            {
                f"{name}: {part}": Experiment(
                    replace(run, step=step), label_calibration="none", shifted=True
                )
                for name, run in DATASETS.items()
                for part, step in (("a quarter", 4), ("a half", 2), ("all", 1))
            },
        ),
        "ensembles": Table(
            "Networks", both, {str(size): Experiment(ALEATORIC, size) for size in range(1, 6)}
        ),
        "losses": Table(
            "Loss",
            "rel rmse uncalibrated_depth_nll uncalibrated_coverage90 depth_nll depth_ause "
            "val_rel val_depth_nll",
            {
                "Squared error, 3 networks": Experiment(SQUARED_ERROR, 3),
                "Gaussian likelihood, 3 networks": Experiment(GAUSSIAN, 3),
                "Laplace likelihood, 3 networks": Experiment(ALEATORIC, 3),
            },
        ),
        "time": Table(
            "Method",
            f"ms {both} val_nll",
            {
                "5 heads": Experiment(ALEATORIC.with_overrides(method={"member_count": 5})),
                "Dropout, 5 samples": Experiment(NYU, samples=5),
                "5 networks": Experiment(ALEATORIC, 5),
                "Dropout, 35 samples": Experiment(NYU, samples=35),
                "5 networks, 2 dropout samples each": Experiment(NYU, 5),
            },
        ),
        "adversarial": Table(
            "Training",
            "miou uncalibrated_nll uncalibrated_ece nll brier other_aleatoric other_epistemic "
            "val_miou val_nll",
            {
                label: Experiment(run, shifted=True)
                for label, run in {
                    "Unaugmented": replace(SMALL, augmented=False),
                    "Adversarial": replace(ADVERSARIAL, augmented=False),
                    "Augmented": SMALL,
                    "Augmented and adversarial": ADVERSARIAL,
                    "Augmented, dropout through the network": SMALL.with_overrides(
                        method={"trunk_dropout": 0.02}
                    ),
                }.items()
            },
        ),
        "label_calibration": Table(
            "Calibration",
            "miou ece mce nll brier val_ece val_nll",
            {
                f"{name}: {method}": Experiment(run, label_calibration=method, cross_validated=True)
                for name, run in DATASETS.items()
                for method in ("none", "temperature", "vector", "histogram", "isotonic")
            },
        ),
        "depth_calibration": Table(
            "Calibration",
            "coverage90 depth_nll depth_ece val_coverage90 val_depth_ece",
            {
                method: Experiment(
                    NYU, label_calibration="none", depth_calibration=method, cross_validated=True
                )
                for method in ("none", "scaling", "conformal")
            },
        ),
        "causes": Table(
            "Head",
            "pixel_accuracy uncalibrated_ece uncalibrated_nll ece val_miou",
            list_miscalibration_experiments(),
        ),
    }


def format_title(column: str) -> str:
    words = re.findall("pixel_accuracy|[^_]+", column.replace("uncalibrated", "raw"))
    text = " ".join(TITLES.get(word, word) for word in words)
    return text.replace("val ", "`val` ").replace("other ", "other set: ")


def format_number(column: str, value: float | None) -> str:
    if value is None:
        return ""
    if column.endswith(("depth_aleatoric", "depth_epistemic")):
        return f"{1000 * value:.1f}"
    if column.endswith(PERCENTAGE_METRICS):
        return f"{100 * value:.1f}"
    return f"{value:.1f}" if column == "ms" else f"{value:.3f}"


def format_markdown(table: Table, runner: ExperimentRunner) -> str:
    columns = table.columns.split()
    lines = [[table.heading, *map(format_title, columns)], ["---"] * (len(columns) + 1)]
    for label, experiment in table.rows.items():
        metrics = runner.compute_metrics(experiment)
        if "ms" in columns:
            metrics["ms"] = runner.measure_latency(experiment)
        lines.append([label, *(format_number(column, metrics.get(column)) for column in columns)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--cache", type=click.Path(path_type=Path), required=True)
@click.option("--jobs", default=os.cpu_count(), show_default=True)
@click.option(
    "--page",
    type=click.Path(exists=True, path_type=Path),
    help="Also replace the table under each <!-- name --> line of this Markdown file.",
)
def main(data: Path, cache: Path, jobs: int, page: Path | None) -> None:
    """DATA holds nyuv2/ and camvid/. An interrupted run resumes from CACHE."""
    runner, tables = ExperimentRunner(data, cache), create_tables()
    experiments = {repr(row): row for table in tables.values() for row in table.rows.values()}
    runs = {repr(run): run for experiment in experiments.values() for run in experiment.member_runs}
    os.environ["TQDM_DISABLE"] = "1"  # for the workers
    with multiprocessing.get_context("spawn").Pool(jobs, torch.set_num_threads, [1]) as pool:
        for function, items in ((runner.train, runs), (runner.compute_metrics, experiments)):
            list(tqdm(pool.imap_unordered(function, items.values()), function.__name__, len(items)))
    torch.set_num_threads(1)
    for name, table in tables.items():
        marker, rows = f"<!-- {name} -->\n", format_markdown(table, runner)
        click.echo(marker + rows)
        if page:
            before, _, after = page.read_text("utf-8").partition(marker)
            page.write_text(before + marker + rows + re.sub(r"\A(\|.*\n)*", "", after), "utf-8")


if __name__ == "__main__":
    main()
