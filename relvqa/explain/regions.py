"""The image of a figure: the photo, the attention overlay, the regions' boxes and tags, and the arrows."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.patheffects import withStroke
from PIL import Image, ImageEnhance, ImageFilter

from relvqa.explain.canvas import Area, Canvas, measure_tag, truncate_tag
from relvqa.explain.layout import compute_centers, layout_tags, project_to_outline, route_arrows, separate_boxes
from relvqa.explain.scene import Edge, Scene
from relvqa.explain.style import ACCENT_COLOR, BACKGROUND_COLOR, COLUMN_WIDTH, MUTED_COLOR, PALETTE, TAG_HEIGHT

MAX_TAGGED = 14  # up to this count, every region can have a tag
MAX_BOXES = 8  # colored boxes per panel
_MAX_TAG_WIDTH = 145.0
_MIN_GRID_PEAK = 6  # of the mean weight, for a full tint; uniform attention would otherwise hide the photo
_MAX_IMAGE_HEIGHT = 410.0
_BLANK_PIXELS = 400


def assign_colors(scene: Scene, regions: Sequence[int]) -> dict[int, str]:
    """Return the colors of `regions`. They depend only on `scene.boxes`, so all figures of an image agree.

    In index order, each box gets the color whose nearest earlier box is farthest away. Neighbors thus differ.
    """
    distances = np.full((len(PALETTE), len(scene.boxes)), np.inf)
    colors = []
    for region, box in enumerate(scene.boxes):
        color = distances[:, region].argmax()
        distances[color] = np.minimum(distances[color], np.abs(scene.boxes - box).sum(1))
        colors.append(PALETTE[color])
    return {region: colors[region] for region in regions}


def compute_image_area(scene: Scene, left: float, top: float, width: float) -> Area:
    """Return an area of `width` with the image's aspect ratio, clipped to a range in which the tags fit."""
    height = width * float(np.clip(scene.size[1] / scene.size[0], 0.45, 1.2))
    return Area.from_size(left, top, width, min(height, _MAX_IMAGE_HEIGHT))


def transform_boxes(scene: Scene, frame: Area) -> np.ndarray:
    """Return the boxes [N, 4] in figure coordinates, for an image that fills `frame`."""
    fractions = (scene.boxes / np.tile(scene.size, 2)).clip(0, 1)
    return np.tile([frame.left, frame.top], 2) + fractions * np.tile([frame.width, frame.height], 2)


def _render_attention_mask(scene: Scene, weights: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Each pixel gets the maximum weight of the boxes that cover it. A sum would saturate on overlaps."""
    pixels = np.zeros(size[::-1], np.uint8)
    min_peak = _MIN_GRID_PEAK * weights.mean() if scene.is_grid else 0
    levels = 255 * weights / max(weights.max(), min_peak, 1e-12)
    boxes = scene.scale_boxes(size)
    for region in np.argsort(levels):
        left, top, right, bottom = boxes[region]
        pixels[top:bottom, left:right] = levels[region]
    mask = Image.fromarray(pixels)
    if not scene.is_grid:
        return mask
    cell_side = min(size) / len(weights) ** 0.5
    return mask.filter(ImageFilter.GaussianBlur(cell_side / 4))


def _blend_color(image: Image.Image, color: str, alpha: float) -> Image.Image:
    return Image.blend(image, Image.new("RGB", image.size, color), alpha)


def is_tinted(scene: Scene) -> bool:
    """Return whether attention is drawn as a tint, instead of by fading the unattended parts of the photo."""
    return scene.photo is None or scene.is_grid


def _render_background(scene: Scene, weights: np.ndarray | None) -> Image.Image:
    image = scene.image or Image.new("RGB", (_BLANK_PIXELS, _BLANK_PIXELS), BACKGROUND_COLOR)
    if weights is None:
        return _blend_color(image, BACKGROUND_COLOR, 0.2)
    mask = _render_attention_mask(scene, weights, image.size)
    if is_tinted(scene):
        pale = _blend_color(ImageEnhance.Color(image).enhance(0.6), BACKGROUND_COLOR, 0.25)  # contrasts with the tint
        return Image.composite(_blend_color(pale, ACCENT_COLOR, 0.75 if scene.is_grid else 0.35), pale, mask)
    faded = _blend_color(ImageEnhance.Color(image).enhance(0.5), BACKGROUND_COLOR, 0.5)
    return Image.composite(image, faded, mask)


def _draw_outlines(canvas: Canvas, boxes: np.ndarray) -> None:
    """Outline all `boxes`, with an opacity that decreases with their count."""
    alpha = float(np.clip(2.5 / len(boxes) ** 0.5, 0.2, 0.8))
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    outlines = PolyCollection(list(corners), facecolors="none", edgecolors=to_rgba(MUTED_COLOR, alpha), linewidths=0.7)
    canvas.axes.add_collection(outlines, autolim=False)


def draw_regions(
    canvas: Canvas,
    bounds: Area,
    scene: Scene,
    tags: Mapping[int, str],
    colors: Mapping[int, str],
    edges: Sequence[Edge] = (),
    weights: np.ndarray | None = None,
) -> None:
    """Draw the image within `bounds`. On a photo, only regions in `tags` get a box: gray unless in `colors`."""
    frame = bounds.fit_aspect_ratio(scene.size)
    boxes = transform_boxes(scene, frame)
    canvas.draw_image(np.asarray(_render_background(scene, weights)), frame)
    canvas.draw_frame(frame)
    scale = 1.0 if bounds.width > COLUMN_WIDTH + 1 else 0.7
    boxes[list(colors)] = separate_boxes(boxes[list(colors)], 2.6 * scale)
    if scene.photo is None and not scene.is_grid:
        _draw_outlines(canvas, boxes)

    regions = list(tags)
    texts = [truncate_tag(text, _MAX_TAG_WIDTH) for text in tags.values()]
    sizes = np.array([(measure_tag(text), TAG_HEIGHT) for text in texts])
    pairs = [(regions.index(edge.subject), regions.index(edge.target)) for edge in edges]
    tag_areas = layout_tags(boxes[regions], sizes, pairs, np.array(bounds))
    for region, text, tag_area in zip(regions, texts, tag_areas, strict=True):
        color = colors.get(region, MUTED_COLOR)
        width = 2 * scale if region in colors else 0.8
        halo = [withStroke(linewidth=width + scale, foreground="white")]
        zorder = 5 if region in colors else 4
        canvas.draw_rectangle(boxes[region], edgecolor=color, linewidth=width, zorder=zorder, path_effects=halo)
        # The leader line from the tag to its box. A tag that touches its box covers it.
        center = compute_centers(tag_area[None])
        leader = np.vstack([center, project_to_outline(boxes[region], center)])
        canvas.axes.plot(*leader.T, color=color, linewidth=width, zorder=3, solid_capstyle="butt", path_effects=halo)
        canvas.draw_tag(tag_area[0], tag_area[1], text, color)
    for edge, route in zip(edges, route_arrows(tag_areas, pairs, np.array(bounds)), strict=True):
        if route is not None:
            canvas.draw_arrow(route, edge.strength, scale)
