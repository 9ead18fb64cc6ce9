"""Drawing primitives, text measurement and saving. Coordinates are in points from the top left of the figure."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.path import Path as Curve
from matplotlib.patheffects import withStroke
from matplotlib.textpath import text_to_path

from relvqa.explain.style import (
    BACKGROUND_COLOR,
    BORDER_COLOR,
    COLUMN_WIDTH,
    GAP,
    MARGIN,
    MUTED_COLOR,
    TAG_HEIGHT,
    TEXT_COLOR,
    WIDTH,
)
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError
from relvqa.utils.files import write_bytes

_TAG_FONT_SIZE = 9.5
_TAG_PADDING = 3.0
_MAX_TEXT_CHARACTERS = 300  # more never fit on a line
_POINTS_PER_INCH = 72
_MISSING_GLYPH = "Glyph .* missing from|Matplotlib currently does not support .* natively"
_FORMATS = ".png", ".jpg", ".jpeg", ".pdf", ".svg"
_SCREEN_DPI = 130
_PRINT_DPI = 220  # of the raster images in a PDF or an SVG
# Unhinted text has its measured width in every format. Many publishers reject Matplotlib's Type 3 fonts.
_SAVE_RC_PARAMS: dict[Any, Any] = {"text.hinting": "no_hinting", "pdf.fonttype": 42}


class Area(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_size(cls, left: float, top: float, width: float, height: float) -> "Area":
        return cls(left, top, left + width, top + height)

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def fit_aspect_ratio(self, size: Sequence[float]) -> "Area":
        """Return the largest centered area with the aspect ratio of `size`."""
        width, height = np.multiply(size, min(self.width / size[0], self.height / size[1]))
        left = self.left + (self.width - width) / 2
        return self.from_size(left, self.top + (self.height - height) / 2, width, height)


def require_format(path: str | Path) -> Path:
    if (path := Path(path)).suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: a figure's file name must end in {', '.join(_FORMATS)}")
    return path


@contextmanager
def _collect_missing_glyphs() -> Iterator[list[str]]:
    """Capture Matplotlib's missing-glyph warnings, and re-emit all others."""
    missing: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _MISSING_GLYPH)
        yield missing
    for warning in caught:
        if re.match(_MISSING_GLYPH, str(warning.message)):
            missing.append(str(warning.message))
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def _encode_figure(figure: Figure, file_format: str, dpi: int, name: str | Path) -> bytes:
    content = io.BytesIO()
    with _collect_missing_glyphs() as missing, rc_context(_SAVE_RC_PARAMS):
        figure.savefig(content, format=file_format, dpi=_PRINT_DPI if file_format in ("pdf", "svg") else dpi)
    if missing:
        log_message(f"{name} shows some characters as boxes; set font.family in matplotlibrc to a font that has them")
    return content.getvalue()


def save_figure(figure: Figure, path: str | Path, dpi: int = _SCREEN_DPI) -> None:
    path = require_format(path)
    write_bytes(path, _encode_figure(figure, path.suffix[1:].lower(), dpi, path))


@dataclass
class Picture:
    """A finished figure, which a notebook displays. Changes to its Matplotlib `figure` are displayed and saved."""

    figure: Figure

    def save(self, path: str | Path, dpi: int = _SCREEN_DPI) -> None:
        """Write a PNG, JPEG, PDF or SVG file, by the suffix of `path`. `dpi` applies to the first two."""
        save_figure(self.figure, path, dpi)

    def _repr_png_(self) -> bytes:
        return _encode_figure(self.figure, "png", _SCREEN_DPI, "The figure")


def measure_text(text: str, size: float, weight: str = "normal") -> float:
    font = FontProperties(size=size, weight=weight)
    with _collect_missing_glyphs():  # `_encode_figure` reports them once
        return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def truncate_text(text: str, size: float, width: float, weight: str = "normal") -> str:
    """Return `text` as one line of at most `width`, without control characters, which are invalid in SVG."""
    text = re.sub(r"[\x00-\x1f]", "\ufffd", " ".join(text.split()))[:_MAX_TEXT_CHARACTERS]
    while (text_width := measure_text(text, size, weight)) > width and len(text) > 1:
        length = min(len(text) - 2, int(len(text) * width / text_width))
        text = text[:length] + "…"
    return text


def truncate_tag(text: str, width: float) -> str:
    return truncate_text(text, _TAG_FONT_SIZE, width - 2 * _TAG_PADDING)


def measure_tag(text: str) -> float:
    return max(TAG_HEIGHT, measure_text(text, _TAG_FONT_SIZE) + 2 * _TAG_PADDING)


def wrap_lines(widths: Sequence[float], space: float, width: float) -> Iterator[tuple[float, int]]:
    """Yield the x offset and the line index of each item of `widths`, wrapped at `width`."""
    x = 0.0
    line = 0
    for item_width in widths:
        if x > 0 and x + item_width > width:
            x = 0.0
            line += 1
        yield x, line
        x += item_width + space


def draw_grid(top: float, cells: Sequence[Callable[[float, float], float]], row_gap: float = 0) -> float:
    """Call each `cell(left, top)`, three per row. Return the top of the next row."""
    for row in batched(cells, 3):
        top = max(cell(MARGIN + column * (COLUMN_WIDTH + GAP), top) for column, cell in enumerate(row)) + row_gap
    return top


class Canvas:
    """A figure of fixed width, filled from top to bottom. A function that draws a block returns its bottom y."""

    def __init__(self) -> None:
        self.figure = Figure(facecolor="white")
        self.axes = self.figure.add_axes((0, 0, 1, 1), autoscale_on=False)
        self.axes.set_axis_off()

    def draw_text(self, x: float, y: float, text: str, size: float, **style: Any) -> None:
        """`y` is the baseline. `text` is never parsed as math or TeX."""
        self.axes.text(x, y, text, size=size, color=TEXT_COLOR, zorder=9, parse_math=False, usetex=False).set(**style)

    def draw_title(self, left: float, top: float, width: float, text: str) -> float:
        self.draw_text(left, top + 10, truncate_text(text, 11, width, "bold"), 11, weight="bold")
        return top + 17

    def draw_rectangle(self, area: Sequence[float], **style: Any) -> None:
        left, top, right, bottom = area
        style = {"facecolor": "none", "edgecolor": "none"} | style
        self.axes.add_artist(Rectangle((left, top), right - left, bottom - top, **style))

    def draw_frame(self, area: Area, is_filled: bool = False) -> None:
        fill = BACKGROUND_COLOR if is_filled else "none"
        self.draw_rectangle(area, facecolor=fill, edgecolor=BORDER_COLOR, linewidth=0.8)

    def draw_image(self, pixels: np.ndarray, area: Area, **style: Any) -> None:
        style = {"interpolation_stage": "rgba"} | style
        extent = area.left, area.right, area.bottom, area.top
        self.axes.imshow(pixels, extent=extent, origin="upper", aspect="auto", **style)

    def draw_tag(self, left: float, top: float, text: str, color: str) -> None:
        area = Area.from_size(left, top, measure_tag(text), TAG_HEIGHT)
        self.draw_rectangle(area, facecolor=color, edgecolor="white", linewidth=0.6, zorder=8, gid="tag")
        self.draw_text(left + area.width / 2, top + 10.4, text, _TAG_FONT_SIZE, color="white", ha="center")

    def draw_arrow(self, points: np.ndarray, strength: float, scale: float = 1.0) -> None:
        """Draw an arrow along `points` [P, 2], with a white halo for contrast on any photo."""
        width = scale * (1 + 1.2 * strength)
        halo = withStroke(linewidth=width + 1.8 * scale, foreground="white")
        # Matplotlib shortens only the last segment of a path to fit the arrowhead, so that segment must be long.
        is_clear_of_head = np.linalg.norm(points - points[-1], axis=1) > 8
        path = Curve(np.vstack([points[is_clear_of_head], points[-1]]))
        arrow = FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=13 * scale, gid="arrow")
        arrow.set(color=TEXT_COLOR, linewidth=width, zorder=7, path_effects=[halo])
        self.axes.add_artist(arrow)

    def draw_bars(self, left: float, top: float, title: str, rows: list[tuple[str, float, str]], color: str) -> float:
        """Draw a bar chart one column wide. Each row has a name, a length in [0, 1] and a formatted value."""
        width = COLUMN_WIDTH
        top = self.draw_title(left, top, width, title)
        for name, length, value_text in rows:
            self.draw_text(left, top + 10, truncate_text(name, 10, 0.6 * width - 4), 10)
            self.draw_text(left + width, top + 10, value_text, 10, ha="right")
            for fraction, fill in ((1, "#e9ecef"), (length, color)):
                bar = Area.from_size(left + 0.6 * width, top + 3, 0.22 * width * fraction, 7)
                self.draw_rectangle(bar, facecolor=fill)
            top += 15
        return top

    def finish_picture(self, top: float, footnote: str) -> Picture:
        """Draw `footnote` below `top`, and crop the figure after it."""
        words = [truncate_text(word, 8.5, WIDTH) for word in footnote.split()]
        space = measure_text("n n", 8.5) - measure_text("nn", 8.5)
        positions = wrap_lines([measure_text(word, 8.5) for word in words], space, WIDTH - 10)
        lines: dict[int, list[str]] = {}
        for word, (_, line) in zip(words, positions, strict=True):
            lines.setdefault(line, []).append(word)
        for line, line_words in lines.items():
            self.draw_text(MARGIN, top + 18 + 12 * line, " ".join(line_words), 8.5, color=MUTED_COLOR)
        width = WIDTH + 2 * MARGIN
        height = top + 16 + 12 * len(lines)
        self.figure.set_size_inches(width / _POINTS_PER_INCH, height / _POINTS_PER_INCH)
        self.axes.set(xlim=(0, width), ylim=(height, 0))
        return Picture(self.figure)
