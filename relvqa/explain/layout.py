"""The positions of tags and the routes of arrows in a figure. A rectangle is (left, top, right, bottom)."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.spatial.distance import cdist

_MIN_TAG_GAP = 2.0  # between two tags
_ARROW_GAP = 45.0  # between two tags that an arrow connects
_MIN_ARROW_LENGTH = 12.0
_SMALL_BOX_SIDE = 60.0  # an arrow across a smaller box would hide its content
_CORE_MARGIN = 6.5  # just under half a tag's height
_RING_DISTANCES = 16, 36, 64  # distances from the box
# The cost of a tag that blocks an arrow, in each iteration. The last outweighs moving a tag far from its box.
_BLOCKING_COSTS = 4.0, 9.0, 9.0, 40.0
_BENDS = 0.08, -0.08, 0.2, -0.2, 0.35, -0.35, 0.5, -0.5, 0.75, -0.75, 1.1, -1.1, 1.8, -1.8, 3.0, -3.0


def compute_centers(rectangles: np.ndarray) -> np.ndarray:
    return (rectangles[..., :2] + rectangles[..., 2:]) / 2


def _add_margin(rectangles: np.ndarray, margin: float) -> np.ndarray:
    return rectangles + margin * np.array([-1, -1, 1, 1])


def _compute_overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the width and height [A, B, 2] of each pair's intersection, negative where there is a gap."""
    return np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])


def _compute_gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the distance [A, B] between each pair of rectangles."""
    return np.linalg.norm(_compute_overlaps(a, b).clip(max=0), axis=2)


def _is_inside(points: np.ndarray, rectangles: np.ndarray) -> np.ndarray:
    """Shapes: points [..., 2], rectangles [R, 4] -> [..., R]"""
    points = points[..., None, :]
    return np.asarray(((points >= rectangles[:, :2]) & (points <= rectangles[:, 2:])).all(-1))


def _intersect_lines(starts: np.ndarray, ends: np.ndarray, rectangles: np.ndarray) -> np.ndarray:
    """Return whether each line segment intersects each rectangle, [L, R]."""
    steps = (ends - starts + 1e-9)[:, None]
    at_low = (rectangles[:, :2] - starts[:, None]) / steps
    at_high = (rectangles[:, 2:] - starts[:, None]) / steps
    enters = np.minimum(at_low, at_high).max(2)
    leaves = np.maximum(at_low, at_high).min(2)
    return enters.clip(min=0) <= leaves.clip(max=1)


def _compute_anchors(tags: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the point of each tag that is the target of an arrow from `others`. A wide tag's center is too oblique."""
    cores = _add_margin(tags, -_CORE_MARGIN)
    return compute_centers(others).clip(cores[..., :2], cores[..., 2:])


def project_to_outline(box: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the nearest point on the outline of `box` for each of `points` [P, 2]."""
    on_sides = np.repeat(points.clip(box[:2], box[2:])[:, None], 4, axis=1)
    on_sides[:, range(4), [0, 1, 0, 1]] = box
    nearest = np.linalg.norm(on_sides - points[:, None], axis=2).argmin(1)
    return on_sides[range(len(points)), nearest]


def separate_boxes(boxes: np.ndarray, line_width: float) -> np.ndarray:
    """Return `boxes`, with each side that would cover a larger box's side moved inward by `line_width`."""
    boxes = boxes.copy()
    order = np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(1), kind="stable")
    for rank, index in enumerate(order):
        box = boxes[index]
        larger = boxes[order[:rank]]
        larger = larger[_compute_gaps(box[None], larger)[0] == 0]
        for side, inward in enumerate((1, 1, -1, -1)):
            for other_side in inward * np.sort(inward * larger[:, side]):
                is_large = box[side % 2 + 2] - box[side % 2] > 10 * line_width  # a small box would be distorted
                if is_large and abs(box[side] - other_side) < line_width:
                    box[side] = other_side + inward * line_width
    return boxes


def _touches_outline(tags: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Shapes: tags [T, 4], boxes [B, 4] -> [T, B]"""
    inner = _add_margin(boxes, -_MIN_TAG_GAP)
    is_inside = _is_inside(tags[:, :2], inner) & _is_inside(tags[:, 2:], inner)
    return (_compute_gaps(tags, boxes) < _MIN_TAG_GAP) & ~is_inside


def _list_candidates(box: np.ndarray, size: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return rectangles for a tag and their costs: lowest on the outline, then on rings, then anywhere."""
    left, top, right, bottom = box
    width, height = size
    rows = []
    for fraction in (0.5, 0.25, 0.75, 0.0, 1.0):
        x = left + fraction * (right - left - width)
        y = top + fraction * (bottom - top - height)
        off_center = abs(fraction - 0.5)
        for tag_y, cost in ((top - height, 0), (top, 0.3), (bottom, 0.4), (bottom - height, 0.5)):
            rows.append((x, tag_y, cost + off_center))
        for tag_x, cost in ((left - width, 0.8), (right, 0.8), (left, 1), (right - width, 1)):
            rows.append((tag_x, y, cost + off_center))
    reach = (box[2:] - box[:2] + size) / 2
    for distance, angle in product(_RING_DISTANCES, np.linspace(0, 2 * np.pi, 16, endpoint=False)):
        x, y = compute_centers(box) - size / 2 + (reach + distance) * [np.cos(angle), np.sin(angle)]
        rows.append((x, y, 4 + distance / 20))
    for x, y in product(np.linspace(bounds[0], bounds[2] - width, 5), np.linspace(bounds[1], bounds[3] - height, 10)):
        rows.append((x, y, 8 + np.hypot(*(compute_centers(box) - size / 2 - [x, y])) / 20))
    table = np.array(rows)
    corners = table[:, :2].clip(bounds[:2], bounds[2:] - size)
    return np.hstack([corners, corners + size]), table[:, 2]


class _TagLayout:
    """The current tag rectangles, and the cost of each candidate rectangle for one region given the others."""

    def __init__(self, boxes: np.ndarray, pairs: Sequence[tuple[int, int]]) -> None:
        self.boxes = boxes
        self.small_boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).max(1) < _SMALL_BOX_SIDE]
        self.pairs = pairs
        self.tags: dict[int, np.ndarray] = {}

    def _get_other_tags(self, *regions: int) -> np.ndarray:
        return np.array([tag for region, tag in self.tags.items() if region not in regions]).reshape(-1, 4)

    def compute_tag_costs(self, region: int, candidates: np.ndarray) -> np.ndarray:
        """Penalize overlapping or approaching another tag, and a leader line that passes under one."""
        others = self._get_other_tags(region)
        gaps = _compute_gaps(candidates, others)
        centers = compute_centers(candidates)
        covers_leader = _intersect_lines(centers, project_to_outline(self.boxes[region], centers), others)
        return (1000 * (gaps < _MIN_TAG_GAP) + (1 - gaps / 14).clip(min=0) + 8 * covers_leader).sum(1)

    def compute_box_costs(self, region: int, candidates: np.ndarray) -> np.ndarray:
        """Penalize covering a small box, and touching another region's outline."""
        areas = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(1)
        hidden = _compute_overlaps(candidates, self.boxes).clip(min=0).prod(2) / np.maximum(areas, 1)
        return 8 * hidden.sum(1) + 0.8 * _touches_outline(candidates, np.delete(self.boxes, region, axis=0)).sum(1)

    def compute_arrow_costs(self, region: int, candidates: np.ndarray, blocking: float) -> np.ndarray:
        """Penalize arrows that are short, point unlike their boxes, or cross a third tag or a small box."""
        costs = np.zeros(len(candidates))
        for pair in self.pairs:
            placed = [end for end in pair if end != region and end in self.tags]
            if len(placed) == 2:
                first, second = (self.tags[end][None] for end in pair)
                line = _compute_anchors(first, second), _compute_anchors(second, first)
                costs += blocking * _intersect_lines(*line, _add_margin(candidates, 5))[0]
            elif placed and region in pair:
                other = self.tags[placed[0]][None]
                gaps = _compute_gaps(candidates, other)[:, 0]
                costs += 6 * (1 - gaps / _ARROW_GAP).clip(min=0) + 5 * blocking * (gaps < _MIN_ARROW_LENGTH + 4)
                steps = compute_centers(other) - compute_centers(candidates)
                true_step = compute_centers(self.boxes[placed[0]]) - compute_centers(self.boxes[region])
                costs -= 2 * (steps @ true_step) / (np.linalg.norm(steps, axis=1) * np.linalg.norm(true_step) + 500)
                line = _compute_anchors(candidates, other), _compute_anchors(other, candidates)
                costs += blocking * _intersect_lines(*line, _add_margin(self._get_other_tags(*pair), 5)).sum(1)
                costs += 1.5 * _intersect_lines(*line, self.small_boxes).sum(1)
        return costs


def layout_tags(
    boxes: np.ndarray, sizes: np.ndarray, pairs: Sequence[tuple[int, int]], bounds: np.ndarray
) -> np.ndarray:
    """Return a tag rectangle [N, 4] of each of `sizes` [N, 2], near its box, within `bounds` and without overlaps.

    Uses coordinate descent on the costs of `_TagLayout`. `pairs` are the regions that arrows will connect.
    """
    layout = _TagLayout(boxes, pairs)
    proposals = [_list_candidates(box, size, bounds) for box, size in zip(boxes, sizes, strict=True)]
    for blocking in _BLOCKING_COSTS:
        for region, (candidates, costs) in enumerate(proposals):
            costs = costs + layout.compute_tag_costs(region, candidates) + layout.compute_box_costs(region, candidates)
            costs += layout.compute_arrow_costs(region, candidates, blocking)
            layout.tags[region] = candidates[costs.argmin()]
    return np.array(list(layout.tags.values())).reshape(-1, 4)


def route_arrows(tags: np.ndarray, pairs: Sequence[tuple[int, int]], bounds: np.ndarray) -> list[np.ndarray | None]:
    """Return a quadratic Bezier curve between the tags of each pair, or None if every curve touches a third tag."""
    t = np.linspace(0, 1, 200)[:, None]
    routes: list[np.ndarray | None] = []
    for pair in pairs:
        ends = tags[list(pair)]
        anchors = zip(_compute_anchors(ends, ends[::-1]), compute_centers(ends), strict=True)  # centers are fallbacks
        obstacles = _add_margin(np.delete(tags, pair, axis=0), 3)
        drawn = [route for route in routes if route is not None]
        options = []
        for (start, end), bend in product(product(*anchors), _BENDS):
            control = (start + end) / 2 + bend * (end - start)[::-1] * [-1, 1]
            curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
            curve = curve[~_is_inside(curve, _add_margin(ends, 1)).any(1)]
            is_visible = len(curve) > 1 and np.linalg.norm(curve[-1] - curve[0]) > _MIN_ARROW_LENGTH
            if is_visible and _is_inside(curve, bounds[None]).all() and not _is_inside(curve, obstacles).any():
                options.append((abs(bend) + _compute_crowding_cost(curve, drawn), curve))
        routes.append(min(options, key=lambda option: option[0])[1] if options else None)
    return routes


def _compute_crowding_cost(curve: np.ndarray, others: list[np.ndarray]) -> float:
    """Penalize a `curve` that runs along `others`, and an endpoint that lies on another curve."""
    if not others:
        return 0.0
    distances = cdist(curve[::4], np.vstack(others)[::4]).min(1)
    end_distances = cdist(curve[[0, -1]], np.vstack(others)).min(1)
    other_end_distances = cdist(np.vstack([other[[0, -1]] for other in others]), curve).min(1)
    return 2 * (distances < 6).mean() + 0.3 * (end_distances < 8).sum() + 0.3 * (other_end_distances < 8).sum()
