"""The words of a figure: the question shaded by attention, and heatmaps of each word's attention."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, to_rgba

from relvqa.data.questions.words import tokenize_text
from relvqa.explain.canvas import Area, Canvas, measure_text, truncate_text, wrap_lines
from relvqa.explain.scene import Scene
from relvqa.explain.style import ACCENT_COLOR, GAP, MARGIN, MUTED_COLOR, WIDTH

_MAX_WORDS = 24  # in a heatmap
_LABEL_SIZE = 9.0
_LABEL_WIDTH = 80.0
_COLORMAP = LinearSegmentedColormap.from_list("attention", ["white", ACCENT_COLOR])


@dataclass
class TokenizedQuestion:
    """A question, and the regular expression with which the run tokenizes it."""

    text: str
    pattern: str

    def compute_shades(self, weights: np.ndarray | None) -> list[float]:
        """Return a shade in [0, 1] per whitespace-separated word, from token `weights`. Uniform weights stay pale."""
        words = self.text.split()
        if weights is None:
            return [0.0] * len(words)
        ends = np.cumsum([len(tokenize_text(word, self.pattern)) for word in words])
        parts = np.split(weights / max(weights.max(), 0.5), ends[:-1])
        return [float(part.max(initial=0)) for part in parts]


def draw_question(
    canvas: Canvas,
    left: float,
    top: float,
    width: float,
    size: float,
    question: TokenizedQuestion,
    weights: np.ndarray | None,
) -> float:
    words = [truncate_text(word, size, width) for word in question.text.split()]
    widths = [measure_text(word, size) for word in words]
    positions = wrap_lines(widths, 0.42 * size, width)
    shades = question.compute_shades(weights)
    bottom = top
    for word, word_width, shade, (x, line) in zip(words, widths, shades, positions, strict=True):
        line_top = top + 1.5 * size * line
        highlight = Area.from_size(left + x - 0.15 * size, line_top, word_width + 0.3 * size, 1.35 * size)
        canvas.draw_rectangle(highlight, facecolor=to_rgba(ACCENT_COLOR, 0.7 * shade))
        canvas.draw_text(left + x, line_top + size, word, size)
        bottom = line_top + 1.5 * size
    return bottom + 0.3 * size


def _draw_heatmap(
    canvas: Canvas, left: float, top: float, cell_size: float, matrix: np.ndarray, columns: list[tuple[str, str]]
) -> float:
    """Draw `matrix`, with its maximum above and the (name, color) labels of `columns` below."""
    area = Area.from_size(left, top, cell_size * matrix.shape[1], cell_size * matrix.shape[0])
    canvas.draw_image(_COLORMAP(matrix / max(matrix.max(), 1e-12)), area, interpolation="nearest")
    canvas.draw_frame(area)
    names = [truncate_text(name, _LABEL_SIZE, _LABEL_WIDTH) for name, _ in columns]
    for column, (name, (_, color)) in enumerate(zip(names, columns, strict=True)):
        x = left + cell_size * (column + 0.5)
        canvas.draw_text(x, area.bottom + 4, name, _LABEL_SIZE, color=color, rotation=90, ha="center", va="top")
    canvas.draw_text(left, top - 4, f"darkest: {matrix.max():.0%}", 8.5, color=MUTED_COLOR)
    return area.bottom + 4 + max(measure_text(name, _LABEL_SIZE) for name in names)


def draw_word_heatmaps(
    canvas: Canvas,
    top: float,
    question: TokenizedQuestion,
    words_to_words: np.ndarray | None,
    words_to_regions: np.ndarray | None,
    scene: Scene,
    colors: Mapping[int, str],
) -> float:
    """Draw `words_to_words` [W, W], and the columns of `words_to_regions` [W, N] whose regions are in `colors`."""
    tokens = tokenize_text(question.text, question.pattern)
    heatmaps = []
    if words_to_words is not None:
        matrix = words_to_words[:_MAX_WORDS, :_MAX_WORDS]
        heatmaps.append((matrix, [(token, "black") for token in tokens[: len(matrix)]]))
    if words_to_regions is not None and colors:
        columns = [(scene.format_name(region), color) for region, color in colors.items()]
        heatmaps.append((words_to_regions[:_MAX_WORDS, list(colors)], columns))
    if not heatmaps:
        return top

    row_count = len(heatmaps[0][0])
    suffix = f", for the first {row_count} words" if row_count < len(tokens) else ""
    title = f"How much the word of each row attends to each column{suffix}"
    top = canvas.draw_title(MARGIN, top + GAP, WIDTH, title) + 13
    cell_size = 20.0 if row_count <= _MAX_WORDS / 2 else 14.0
    left = MARGIN + _LABEL_WIDTH + 4
    for row, token in enumerate(tokens[:row_count]):
        name = truncate_text(token, _LABEL_SIZE, _LABEL_WIDTH)
        canvas.draw_text(left - 4, top + cell_size * (row + 0.5) + 3, name, _LABEL_SIZE, ha="right")
    bottoms = []
    for matrix, columns in heatmaps:
        bottoms.append(_draw_heatmap(canvas, left, top, cell_size, matrix, columns))
        left += max(cell_size * len(columns), _LABEL_WIDTH) + GAP
    return max(bottoms)
