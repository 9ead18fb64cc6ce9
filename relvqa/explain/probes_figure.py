"""The figure of `relvqa probe`: a row of three plots for each run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from relvqa.explain.style import ACCENT_COLOR, LOSS_COLOR, MUTED_COLOR, TEXT_COLOR

_ROW_HEIGHT = 0.23  # in inches
_PANEL_MARGIN = 1.4
_MAX_LABEL_CHARACTERS = 32


class ProbePanel(NamedTuple):
    """One run. Each list has a value for each of `names`, in percent or percentage points."""

    title: str
    names: list[str]
    differences: list[float]
    half_widths: list[float]  # of the 95% intervals
    changed: list[float]
    differences_by_type: dict[str, list[float]]


def draw_probes(panels: Sequence[ProbePanel], footnote: str) -> Figure:
    """All panels share their scales."""
    heights = [_PANEL_MARGIN + _ROW_HEIGHT * len(panel.names) for panel in panels]
    figure = Figure(figsize=(11, sum(heights) + 0.3), layout="constrained")
    grid = figure.subplots(len(panels), 3, squeeze=False, width_ratios=[3, 2, 4], height_ratios=heights)
    type_differences = [abs(value) for panel in panels for row in panel.differences_by_type.values() for value in row]
    for panel, (difference_axes, changed_axes, type_axes) in zip(panels, grid, strict=True):
        difference_axes.sharex(grid[0, 0])
        changed_axes.sharex(grid[0, 1])
        difference_axes.set_title(panel.title, loc="left", weight="bold", size=11, parse_math=False)
        _draw_differences(difference_axes, panel)
        _draw_changed(changed_axes, panel)
        _draw_types(type_axes, panel, color_limit=max([1.0, *type_differences]))
        for axes in (difference_axes, changed_axes, type_axes):
            axes.set_ylim(max(len(panel.names), 1) - 0.5, -0.5)
            axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(footnote, size=8.5, color=MUTED_COLOR)
    return figure


def _shorten_labels(labels: Sequence[str]) -> list[str]:
    return [
        label if len(label) <= _MAX_LABEL_CHARACTERS else label[: _MAX_LABEL_CHARACTERS - 1] + "…" for label in labels
    ]


def _draw_differences(axes: Axes, panel: ProbePanel) -> None:
    rows = range(len(panel.names))
    axes.axvline(0, color=MUTED_COLOR, linewidth=0.8)
    axes.errorbar(panel.differences, rows, xerr=panel.half_widths, fmt="o", color=ACCENT_COLOR, markersize=4, capsize=2)
    axes.set_yticks(rows, _shorten_labels(panel.names), parse_math=False)
    axes.set_xlabel("accuracy difference (points, 95% interval)")
    axes.grid(alpha=0.3)


def _draw_changed(axes: Axes, panel: ProbePanel) -> None:
    bars = axes.barh(range(len(panel.names)), panel.changed, height=0.6, color=LOSS_COLOR)
    axes.bar_label(bars, fmt="%.1f", padding=2, size=8)
    axes.margins(x=0.18)
    axes.set(xlabel="answers changed (%)", yticks=[])


def _draw_types(axes: Axes, panel: ProbePanel, color_limit: float) -> None:
    values = np.array(list(panel.differences_by_type.values())).T
    if not values.size:
        axes.set_axis_off()
        return
    axes.imshow(values, cmap="RdBu", vmin=-color_limit, vmax=color_limit, aspect="auto", interpolation="none")
    for (row, column), value in np.ndenumerate(values):
        color = "white" if abs(value) > 0.6 * color_limit else TEXT_COLOR
        axes.text(column, row, f"{value:+.1f}" if value else "0", ha="center", va="center", size=8, color=color)
    labels = _shorten_labels(list(panel.differences_by_type))
    axes.set_xticks(
        range(len(labels)), labels, size=8, rotation=30, ha="right", rotation_mode="anchor", parse_math=False
    )
    axes.set_yticks([])
    axes.set_title("accuracy difference by question type (count)", size=10)
