"""The figure of an answer: the attention of a model, or of each ensemble member, and its supporting edges."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from relvqa.explain.canvas import Canvas, Picture, draw_grid, measure_tag, truncate_tag, truncate_text, wrap_lines
from relvqa.explain.edge_cards import draw_edge_card
from relvqa.explain.regions import MAX_BOXES, MAX_TAGGED, assign_colors, compute_image_area, draw_regions, is_tinted
from relvqa.explain.scene import Edge, Scene, list_endpoints
from relvqa.explain.style import ACCENT_COLOR, COLUMN_WIDTH, GAP, MARGIN, TAG_HEIGHT, WIDTH
from relvqa.explain.words import TokenizedQuestion, draw_question, draw_word_heatmaps

_MAX_ATTENDED_REGIONS = 3
_MIN_RELATIVE_WEIGHT = 0.15  # of the largest weight
_MAX_SMALL_PANEL_BOXES = 7
_MAX_SMALL_PANEL_EDGES = 3
_MAX_ANSWERS = 10


@dataclass
class AttentionMaps:
    """A model's attention over N regions and W words, for one question or one step."""

    regions: np.ndarray | None  # [N], summing to 1
    words: np.ndarray | None  # [W], summing to 1
    steps: list[tuple[str, "AttentionMaps"]] = field(default_factory=list)  # with their titles
    words_to_words: np.ndarray | None = None  # [W, W], with a row for each query
    words_to_regions: np.ndarray | None = None  # [W, N]


@dataclass
class Panel:
    """The data of one panel of a figure: a model's attention, or that of one of its steps."""

    title: str
    scene: Scene
    question: TokenizedQuestion
    attention: AttentionMaps
    edges: list[Edge] | None = None  # those that support the answer, by descending effect; None without a graph
    caption: str = ""


def _format_attended_tags(scene: Scene, weights: np.ndarray | None) -> dict[int, str]:
    """Return the tag text, with name and weight, of the most attended regions. Grid cells get no tags."""
    if weights is None or scene.is_grid:
        return {}
    strongest = np.argsort(-weights, kind="stable")[:_MAX_ATTENDED_REGIONS].tolist()
    selected = [region for region in strongest if weights[region] >= _MIN_RELATIVE_WEIGHT * weights.max()]
    return {region: f"{truncate_tag(scene.format_name(region), 105)}: {weights[region]:.0%}" for region in selected}


def _truncate_edges(edges: list[Edge], attended: Sequence[int], max_boxes: int) -> list[Edge]:
    """Return the longest prefix of `edges` whose endpoints, with `attended`, are at most `max_boxes` regions."""
    while len({*attended, *list_endpoints(edges)}) > max_boxes:
        edges = edges[:-1]
    return edges


class _AnswerFigure:
    def __init__(self, answers: dict[str, float]) -> None:
        self.canvas = Canvas()
        self.answers = answers

    def draw_answers(self, left: float, top: float) -> float:
        rows = [(name, score, f"{score:.0%}") for name, score in self.answers.items()][:_MAX_ANSWERS]
        return self.canvas.draw_bars(left, top, "Answers", rows, ACCENT_COLOR)

    def draw_main_panel(self, panel: Panel, top: float) -> float:
        """Draw the image in two columns, the answers and edges in the third, and the word heatmaps below."""
        scene = panel.scene
        attention = panel.attention
        attended = _format_attended_tags(scene, attention.regions)
        edges = _truncate_edges(panel.edges or [], list(attended), MAX_BOXES)
        colors = assign_colors(scene, [*attended, *list_endpoints(edges)])
        tagged = list(colors)
        if scene.photo is None and scene.names and len(scene.boxes) <= MAX_TAGGED:
            tagged += range(len(scene.boxes))
        tags = {region: scene.format_name(region) for region in tagged} | attended
        area = compute_image_area(scene, MARGIN, top, 2 * COLUMN_WIDTH + GAP)
        draw_regions(self.canvas, area, scene, tags, colors, edges, attention.regions)

        left = area.right + GAP
        top = self.draw_answers(left, top)
        if edges:
            top = self.canvas.draw_title(left, top + 10, COLUMN_WIDTH, "Edges that support the answer") + 2
        for edge in edges:
            top = draw_edge_card(self.canvas, scene, edge, colors, left, top)
        matrices = attention.words_to_words, attention.words_to_regions
        return draw_word_heatmaps(self.canvas, max(top, area.bottom), panel.question, *matrices, scene, colors)

    def draw_small_panel(self, panel: Panel, left: float, top: float) -> float:
        """Draw `panel` one column wide. Tags on the image show only indices, and the names follow below."""
        canvas = self.canvas
        scene = panel.scene
        attention = panel.attention
        top = canvas.draw_title(left, top, COLUMN_WIDTH, panel.title)
        if panel.caption:
            canvas.draw_text(left, top + 9, truncate_text(panel.caption, 10, COLUMN_WIDTH), 10)
            top += 16
        attended = _format_attended_tags(scene, attention.regions)
        edges = _truncate_edges(panel.edges or [], list(attended), _MAX_SMALL_PANEL_BOXES)[:_MAX_SMALL_PANEL_EDGES]
        colors = assign_colors(scene, [*attended, *list_endpoints(edges)])
        if attention.regions is not None or edges:
            area = compute_image_area(scene, left, top, COLUMN_WIDTH)
            index_tags = {region: f"#{region}" for region in colors}
            draw_regions(canvas, area, scene, index_tags, colors, edges, attention.regions)
            top = area.bottom + 5
        if attention.words is not None:
            top = draw_question(canvas, left, top, COLUMN_WIDTH, 10, panel.question, attention.words)

        bottom = top
        positions = wrap_lines([measure_tag(text) for text in attended.values()], 3, COLUMN_WIDTH)
        for (region, text), (x, line) in zip(attended.items(), positions, strict=True):
            tag_top = top + line * (TAG_HEIGHT + 2)
            canvas.draw_tag(left + x, tag_top, text, colors[region])
            bottom = tag_top + TAG_HEIGHT
        if edges:
            bottom = max(bottom, top + 2 * TAG_HEIGHT + 2) + 10  # so that the panels' cards are aligned
        for edge in edges:
            bottom = draw_edge_card(canvas, scene, edge, colors, left, bottom)
        return bottom


def _list_legend_notes(panels: Sequence[Panel]) -> list[str]:
    scene = panels[0].scene
    if all(panel.attention.regions is None for panel in panels):
        notes = ["It has no attention over the image."]
    elif is_tinted(scene):
        notes = ["The orange tint shows attention."]
    else:
        notes = ["The photo fades where attention is low."]
    if any(_format_attended_tags(scene, panel.attention.regions) for panel in panels):
        notes.append("Tags give shares of attention.")
    if any(panel.edges for panel in panels):
        notes.append("An edge's number is its effect on the answer's logit margin.")
    elif any(panel.edges is not None for panel in panels):
        notes.append("No edge supports the answer noticeably.")
    return notes


def draw_answer(panel: Panel, answers: dict[str, float], caveats: Sequence[str] = ()) -> Picture:
    """Return the figure of one model: the question, the main panel, and a small panel for each attention step."""
    figure = _AnswerFigure(answers)
    attention = panel.attention
    top = draw_question(figure.canvas, MARGIN, 10, WIDTH, 16, panel.question, attention.words)
    steps = [Panel(name, panel.scene, panel.question, step) for name, step in attention.steps]
    cells = [partial(figure.draw_small_panel, step) for step in steps]
    has_pairs = panel.edges or attention.words_to_words is not None or attention.words_to_regions is not None
    if cells and not has_pairs and all(step.regions is not None for _, step in attention.steps):
        cells.append(partial(figure.draw_answers))  # the main panel would only repeat the steps
    else:
        top = figure.draw_main_panel(panel, top) + GAP
    bottom = draw_grid(top, cells, GAP) - GAP
    notes = [f"Model: {panel.title}.", *_list_legend_notes([panel]), *caveats]
    return figure.canvas.finish_picture(bottom, " ".join(notes))


def draw_ensemble(members: Sequence[Panel], answers: dict[str, float], caveats: Sequence[str] = ()) -> Picture:
    """Return the figure of an ensemble: the question, the combined `answers`, and a small panel for each member."""
    figure = _AnswerFigure(answers)
    top = draw_question(figure.canvas, MARGIN, 10, WIDTH, 16, members[0].question, None)
    answer_list = ", ".join(f"{name} ({score:.0%})" for name, score in answers.items())
    figure.canvas.draw_text(MARGIN, top + 10, truncate_text(f"Together they answer: {answer_list}", 11, WIDTH), 11)
    bottom = draw_grid(top + 24, [partial(figure.draw_small_panel, member) for member in members], GAP) - GAP
    notes = [f"An ensemble of {len(members)} runs.", *_list_legend_notes(members), *caveats]
    return figure.canvas.finish_picture(bottom, " ".join(notes))
