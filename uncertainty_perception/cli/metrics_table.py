"""Printing the main metrics as a table."""

import click

PRINTED_METRICS = (
    *("miou", "pixel_accuracy", "boundary_iou", "thin_obstacle_recall", "ece", "worst_ece"),
    *("rel", "rmse", "delta1", "coverage90"),
    *("interval_ratio", "off_floor_delta1", "off_floor_coverage90"),
    *("not_sure", "epistemic_ratio", "auroc_shift"),
)
NAME_WIDTH = max(map(len, PRINTED_METRICS))


def print_metrics(**columns: dict[str, float]) -> None:
    """Print one column for each keyword, and one row for each metric that they have."""
    width = max([6, *map(len, columns)]) + 2
    click.echo(f"  {'':<{NAME_WIDTH}}" + "".join(f"{title:>{width}}" for title in columns))
    for name in PRINTED_METRICS:
        if values := [metrics[name] for metrics in columns.values() if name in metrics]:
            cells = "".join(f"{value:{width}.3f}" for value in values)
            click.echo(f"  {name:<{NAME_WIDTH}}{cells}")
