"""The card of an edge in a figure: the subject, a labeled arrow and the object."""

from collections.abc import Mapping

import numpy as np

from relvqa.explain.canvas import Area, Canvas, measure_tag, truncate_tag, truncate_text
from relvqa.explain.regions import transform_boxes
from relvqa.explain.scene import Edge, Scene
from relvqa.explain.style import COLUMN_WIDTH, MUTED_COLOR, TAG_HEIGHT

_THUMBNAIL_WIDTH = 44.0
_THUMBNAIL_HEIGHT = 30.0
_THUMBNAIL_PIXELS = 160
_PADDING = 4.0


def _draw_thumbnail(canvas: Canvas, cell: Area, scene: Scene, region: int, color: str) -> None:
    """Draw the crop of `region`, or without a photo its box within the image's frame."""
    if scene.image is None:
        frame = cell.fit_aspect_ratio(scene.size)
        canvas.draw_frame(frame, is_filled=True)
        canvas.draw_rectangle(transform_boxes(scene, frame)[region], facecolor=color, edgecolor=color, linewidth=0.8)
        return
    crop = scene.image.crop(tuple(scene.scale_boxes(scene.image.size)[region].tolist()))
    crop.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    frame = cell.fit_aspect_ratio(crop.size)
    canvas.draw_image(np.asarray(crop), frame)
    canvas.draw_rectangle(frame, edgecolor=color, linewidth=1.5)


def draw_edge_card(
    canvas: Canvas, scene: Scene, edge: Edge, colors: Mapping[int, str], left: float, top: float
) -> float:
    card = Area.from_size(left, top, COLUMN_WIDTH, _THUMBNAIL_HEIGHT + TAG_HEIGHT + 2 * _PADDING + 2)
    canvas.draw_frame(card)
    inner = Area(card.left + _PADDING, card.top + _PADDING, card.right - _PADDING, card.bottom - _PADDING)
    for region, cell_left in ((edge.subject, inner.left), (edge.target, inner.right - _THUMBNAIL_WIDTH)):
        cell = Area.from_size(cell_left, inner.top, _THUMBNAIL_WIDTH, _THUMBNAIL_HEIGHT)
        _draw_thumbnail(canvas, cell, scene, region, colors[region])
        text = truncate_tag(scene.format_name(region), inner.width / 2 - 2)
        width = measure_tag(text)
        tag_left = np.clip(cell_left + (cell.width - width) / 2, inner.left, inner.right - width)
        canvas.draw_tag(tag_left, inner.bottom - TAG_HEIGHT, text, colors[region])

    start = inner.left + _THUMBNAIL_WIDTH + 4
    end = inner.right - _THUMBNAIL_WIDTH - 3
    canvas.draw_arrow(np.array([[start, inner.top + 17], [end, inner.top + 17]]), edge.strength)
    canvas.draw_text((start + end) / 2, inner.top + 10, truncate_text(edge.label, 10, end - start), 10, ha="center")
    if edge.effect is not None:
        canvas.draw_text((start + end) / 2, inner.top + 29, f"{edge.effect:+.1f}", 8, color=MUTED_COLOR, ha="center")
    return card.bottom + _PADDING
