"""The plot of a comparison: each row's accuracy for each seed, and its mean and confidence interval."""

import textwrap
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from relvqa.experiments.compare.markup import normalize_text
from relvqa.experiments.compare.seed_statistics import compute_confidence_interval, get_accuracies
from relvqa.experiments.compare.table import Comparison
from relvqa.explain.canvas import save_figure

_WIDTH = 6.5  # inches: the text width of a one-column paper
_LABEL_CHARACTERS = 36  # in a line of a row's label
_CAPTION_CHARACTERS = 104
_MARKERS = "osD"  # by split, so that a grayscale print distinguishes them


def format_caption(comparison: Comparison) -> str:
    has_ticks = any(len(runs) > 1 for runs in comparison.results.values())
    tick_sentences = ["Each tick is one seed."] if has_ticks else []
    return " ".join([*comparison.describe_scores(), *tick_sentences, *comparison.list_caveats()])


def save_plots(comparison: Comparison, directory: Path) -> None:
    """Only `plot.png` contains the caption. A paper typesets its own below `plot.pdf` or `plot.svg`."""
    figure = draw_accuracies(comparison)
    for name in ("plot.pdf", "plot.svg"):
        save_figure(figure, directory / name)
    lines = textwrap.wrap(normalize_text(format_caption(comparison)), _CAPTION_CHARACTERS)
    figure.set_figheight(figure.get_figheight() + 0.135 * len(lines))
    figure.supxlabel("\n".join(lines), x=0.01, ha="left", size=8, parse_math=False)
    save_figure(figure, directory / "plot.png", dpi=160)


def draw_accuracies(comparison: Comparison) -> Figure:
    splits = comparison.splits
    labels = [textwrap.fill(normalize_text(name), _LABEL_CHARACTERS) for name in comparison.results]
    row_height = 0.14 + 0.16 * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(_WIDTH, 0.9 + row_height * len(labels)), layout="constrained")
    axes = figure.subplots()
    handles = {}
    for split_index, split in enumerate(splits):
        color = f"C{split_index}"
        marker = _MARKERS[split_index % len(_MARKERS)]
        for row_index, runs in enumerate(comparison.results.values()):
            if values := list(get_accuracies(runs, split).values()):
                mean, half_width = compute_confidence_interval(values)
                y = row_index + 0.3 * (split_index - (len(splits) - 1) / 2)
                handles[split] = axes.errorbar(mean, y, xerr=half_width, fmt=marker, color=color, ms=4.5, capsize=2.5)
                if len(values) > 1:
                    axes.plot(values, [y] * len(values), "|", color=color, alpha=0.5)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel="accuracy (%)")
    axes.grid(alpha=0.3)
    if handles:
        location: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
        axes.legend(list(handles.values()), list(handles), ncols=len(handles), frameon=False, **location)
    return figure
