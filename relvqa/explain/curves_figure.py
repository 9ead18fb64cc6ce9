"""The figure of a run's training curves."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from relvqa.explain.canvas import save_figure
from relvqa.explain.style import ACCENT_COLOR, LOSS_COLOR


def draw_curves(path: Path, metrics: list[dict[str, Any]]) -> None:
    """Plot the loss and each validation score by step. `metrics` holds the rows of `metrics.jsonl`."""
    names = ["loss", *sorted({name for row in metrics for name in row if name.startswith("val_")})]
    figure = Figure(figsize=(4.5 * len(names), 3.2))
    figure.subplots_adjust(left=0.13 / len(names), right=0.98, bottom=0.16, top=0.88, wspace=0.18)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        steps, values = zip(*((row["step"], row[name]) for row in metrics if name in row), strict=True)
        color = LOSS_COLOR if name == "loss" else ACCENT_COLOR
        axes.plot(steps, values, marker="." if len(steps) < 60 else "", color=color)
        axes.set(xlabel="step", title="training loss" if name == "loss" else f"{name.replace('_', ' ')} (%)")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    save_figure(figure, path, dpi=100)
