"""The figure of a graph without a model, for inspecting a builder's output."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from torch_geometric.data import Data

from relvqa.explain.canvas import Canvas, Picture, draw_grid
from relvqa.explain.edge_cards import draw_edge_card
from relvqa.explain.layout import compute_centers
from relvqa.explain.regions import (
    MAX_BOXES,
    MAX_TAGGED,
    assign_colors,
    compute_image_area,
    draw_regions,
    transform_boxes,
)
from relvqa.explain.scene import Edge, Scene, format_label, list_endpoints
from relvqa.explain.style import COLUMN_WIDTH, GAP, MARGIN, MUTED_COLOR, TEXT_COLOR, WIDTH
from relvqa.utils.errors import InputError

_MAX_ARROWS = 6
_MAX_LABELS = 12


def draw_graph(
    data: Data,
    path: str | Path | None = None,
    labels: Sequence[str] = (),
    names: Sequence[str] | None = None,
    photo: str | Path | None = None,
    region: int | None = None,
) -> Picture:
    """Draw one image's `box` and `edge_index`, and save the figure if `path` is set.

    Up to six edges are labeled arrows, and an overview shows all edges. `labels` names the edge types, and `names`
    the regions. `region` keeps only that region's edges.
    """
    width, height = data.image_size.flatten().tolist()
    scene = Scene(data.box.cpu().numpy(), (width, height), names, None if photo is None else Path(photo))
    edge_types = data.edge_type.tolist() if "edge_type" in data else [1] * data.num_edges
    picture = draw_edges(scene, select_edges(scene, data.edge_index.T.tolist(), edge_types, labels, region), region)
    if path is not None:
        picture.save(path)
    return picture


def select_edges(
    scene: Scene,
    pairs: Sequence[Sequence[int]],
    edge_types: Sequence[int],
    labels: Sequence[str],
    region: int | None = None,
) -> list[Edge]:
    """Return the labeled edges, without self-loops. `region` keeps only that region's edges."""
    if region is not None and not 0 <= region < len(scene.boxes):
        raise InputError(f"region: expected an index from 0 to {len(scene.boxes) - 1}, got {region}")
    return [
        Edge(i, j, format_label(labels[edge_type]) if edge_type < len(labels) else f"type {edge_type}", 0.4)
        for (i, j), edge_type in zip(pairs, edge_types, strict=True)
        if i != j and edge_type >= 0 and region in (None, i, j)
    ]


def draw_edges(scene: Scene, edges: list[Edge], region: int | None = None) -> Picture:
    """Return the figure of `edges`. `region` is the region that they were selected by."""
    arrows = _sample_edges(edges)
    colors = assign_colors(scene, list_endpoints(arrows))
    tagged = [*colors, *range(len(scene.boxes))] if len(scene.boxes) <= MAX_TAGGED else list(colors)

    canvas = Canvas()
    suffix = "" if region is None else f" at region {region}"
    canvas.draw_text(MARGIN, 26, f"{len(scene.boxes):,} regions, {len(edges):,} edges{suffix}", 16)
    area = compute_image_area(scene, MARGIN, 38, 2 * COLUMN_WIDTH + GAP)
    draw_regions(canvas, area, scene, {index: scene.format_name(index) for index in tagged}, colors, arrows)
    top = _draw_overview(canvas, area.right + GAP, area.top, scene, edges, colors)
    top = max(area.bottom, _draw_label_counts(canvas, area.right + GAP, top + 10, edges))
    if arrows:
        title = "Edges" if len(arrows) == len(edges) else f"A sample of {len(arrows)} edges"
        top = canvas.draw_title(MARGIN, top + 10, WIDTH, title) + 2
    top = draw_grid(top, [partial(draw_edge_card, canvas, scene, edge, colors) for edge in arrows])
    return canvas.finish_picture(top, "An arrow runs from subject to object. Self-loops are left out.")


def _draw_overview(
    canvas: Canvas, left: float, top: float, scene: Scene, edges: list[Edge], colors: Mapping[int, str]
) -> float:
    """Draw a dot at each region's center and a line for each connected pair, fainter for more pairs."""
    top = canvas.draw_title(left, top, COLUMN_WIDTH, "Map of the edges")
    frame = compute_image_area(scene, left, top, COLUMN_WIDTH).fit_aspect_ratio(scene.size)
    canvas.draw_frame(frame, is_filled=True)
    centers = compute_centers(transform_boxes(scene, frame))
    pairs = np.array(sorted({(min(edge[:2]), max(edge[:2])) for edge in edges}), int).reshape(-1, 2)
    alpha = float(np.clip(4 / (1 + len(pairs)) ** 0.55, 0.02, 0.6))
    canvas.axes.add_collection(LineCollection(list(centers[pairs]), colors=TEXT_COLOR, linewidths=0.6, alpha=alpha))
    canvas.axes.scatter(centers[:, 0], centers[:, 1], s=8, color=MUTED_COLOR, linewidths=0, zorder=3)
    colored = centers[list(colors)]
    canvas.axes.scatter(colored[:, 0], colored[:, 1], s=40, color=list(colors.values()), edgecolors="white", zorder=4)
    return frame.bottom


def _draw_label_counts(canvas: Canvas, left: float, top: float, edges: list[Edge]) -> float:
    counts = Counter(edge.label for edge in edges).most_common()
    if not counts:
        return top
    title = "Edges by label" if len(counts) <= _MAX_LABELS else f"{_MAX_LABELS} commonest of {len(counts):,} labels"
    rows = [(label, count / counts[0][1], f"{count:,}") for label, count in counts[:_MAX_LABELS]]
    return canvas.draw_bars(left, top, title, rows, MUTED_COLOR)


def _sample_edges(edges: list[Edge]) -> list[Edge]:
    """Return a seeded sample of `edges`, round-robin over the labels, spread evenly over a few regions."""
    by_label = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(edges)).tolist():
        by_label[edges[index].label].append(edges[index])
    sample: list[Edge] = []
    queue = list(by_label.values())
    while queue and len(sample) < _MAX_ARROWS:
        candidates = queue.pop(0)
        degree = Counter(region for edge in sample for region in edge[:2])
        joined = [set(edge[:2]) for edge in sample]
        fitting = [edge for edge in candidates if len({*degree, *edge[:2]}) <= MAX_BOXES]
        if fitting:
            best = min(fitting, key=lambda edge: (set(edge[:2]) in joined, degree[edge.subject] + degree[edge.target]))
            sample.append(best)
            candidates.remove(best)
            queue.append(candidates)
    return sample
