"""The report's charts, as SVG."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

BLUE, ORANGE, GREEN, GRAY = "#0072b2", "#d55e00", "#009e73", "#777777"
MIN_CONNECTED_FRACTION = 1e-3  # a smaller bin is mostly noise, so no line connects it
STAGE_STYLES = {"uncalibrated": ("before calibration", ORANGE), "calibrated": ("calibrated", BLUE)}
RANKING_STYLES = {
    "total": ("total uncertainty", BLUE, "-"),
    "aleatoric": ("aleatoric alone", GREEN, "-."),
    "epistemic": ("epistemic alone", ORANGE, "--"),
    "oracle": ("oracle (true error)", GRAY, ":"),
}


def plot_reliability(diagrams: dict[str, dict[str, list[float]]], y_label: str) -> bytes:
    """Plot each stage's reliability diagram. A marker's area is its bin's fraction of pixels."""
    axes = _create_axes("Confidence", y_label, has_diagonal=True)
    for stage, (label, color) in STAGE_STYLES.items():
        if bins := diagrams.get(stage):
            points = bins["confidence"], bins["accuracy"]
            fractions = np.array(bins["share"])
            connected = np.compress(fractions >= MIN_CONNECTED_FRACTION, points, axis=1)
            axes.plot(*connected, color=color, label=label)
            axes.scatter(*points, 6 + 500 * fractions, color, alpha=0.6)
    return _render_svg(axes)


def plot_coverage(coverage: dict[str, list[float]]) -> bytes:
    """Plot the intervals' empirical coverage against their nominal level."""
    axes = _create_axes("Nominal coverage", "Empirical coverage", has_diagonal=True)
    for stage, (label, color) in STAGE_STYLES.items():
        axes.plot(coverage["level"], coverage[stage], color=color, label=label)
    return _render_svg(axes)


def plot_sparsification(curves: dict[str, list[float]], y_label: str) -> bytes:
    """Plot the error of the retained pixels, for each ranking by uncertainty."""
    axes = _create_axes("Fraction of pixels retained", y_label, has_diagonal=False)
    for name, (label, color, style) in RANKING_STYLES.items():
        axes.plot(curves["kept"], curves[name], style, color=color, label=label)
    axes.set_ylim(0, 1.45 * max(max(curves[name]) for name in RANKING_STYLES) or 1)
    return _render_svg(axes)


def plot_against_accuracy_loss(rows: list[dict[str, Any]], metric: str, y_label: str) -> bytes:
    """Plot one metric of each perturbation against its relative loss of accuracy."""
    axes = _create_axes("Relative accuracy loss", y_label, has_diagonal=False)
    losses, max_value = [max(row["lost"], 0) for row in rows], 0.0
    for name, label, color in (
        (f"plain_{metric}", "unadjusted", ORANGE),
        (metric, "adjusted", BLUE),
    ):
        if name in rows[0]:
            values = [row[name] for row in rows]
            axes.scatter(losses, values, 14, color, alpha=0.7, label=label, clip_on=False)
            max_value = max(max_value, *values)
    axes.axvline(0.25, color=GRAY, linestyle=":")
    axes.set_ylim(0, min(1.2 * max_value, 1) or 1)
    return _render_svg(axes, "best")


def _create_axes(x_label: str, y_label: str, has_diagonal: bool) -> Axes:
    axes: Any = Figure((4.2, 3.8), constrained_layout=True).subplots()
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    if has_diagonal:
        axes.plot([0, 1], [0, 1], ":", color=GRAY, label="ideal")
        axes.set_ylim(0, 1)
    return axes


def _render_svg(axes: Any, legend_location: str = "upper left") -> bytes:
    axes.legend(loc=legend_location, frameon=False, fontsize=9)
    stream = io.BytesIO()
    axes.figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()
