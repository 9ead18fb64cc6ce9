"""Box geometry. Boxes are (x1, y1, x2, y2) in pixels, with y growing downwards.

As in the detectors that made the usual features, a box covers `x2 - x1 + 1` pixels, so none is empty.
Functions of two boxes broadcast over all but the last dimension.
"""

import torch
from torch import Tensor

MIN_OFFSET = 1e-3  # in box widths; it keeps the logarithm finite where two centers line up
SIGNED_GEOMETRY_CHANNELS = 25
_FREQUENCIES = 8


def box_size(box: Tensor) -> Tensor:
    """[..., 2] width and height."""
    return box[..., 2:] - box[..., :2] + 1


def box_center(box: Tensor) -> Tensor:
    return (box[..., :2] + box[..., 2:]) / 2


def cell_centers(position: Tensor, cells: Tensor) -> Tensor:
    """[..., 2] in [0, 1]: the center of cell `position`, in row-major order, of a square grid of `cells` cells."""
    side = cells.float().sqrt().ceil()
    return torch.stack([position % side + 0.5, position // side + 0.5], dim=-1) / side.unsqueeze(-1)


def cell_boxes(side: int) -> Tensor:
    """[side * side, 4] in [0, 1]: the cells of a square grid, in row-major order."""
    center = cell_centers(torch.arange(side**2), torch.tensor(side**2))
    return torch.cat([center - 0.5 / side, center + 0.5 / side], dim=1)


def box_union(a: Tensor, b: Tensor) -> Tensor:
    """The smallest box that encloses `a` and `b`."""
    return torch.cat([torch.minimum(a[..., :2], b[..., :2]), torch.maximum(a[..., 2:], b[..., 2:])], dim=-1)


def cell_area_fractions(box: Tensor, side: int) -> Tensor:
    """The fraction of each box's area in each cell of a grid: box [P, 4] in [0, 1] -> [P, side * side]"""
    edges = torch.arange(side + 1, device=box.device) / side
    low = box[:, :2, None].clamp(0, 1 - 1e-4)
    high = torch.maximum(box[:, 2:, None], low + 1e-4)  # an empty box selects the cell that contains it
    width, height = (torch.minimum(high, edges[1:]) - torch.maximum(low, edges[:-1])).clamp(min=0).unbind(1)
    weight = (height.unsqueeze(2) * width.unsqueeze(1)).flatten(1)
    return weight / weight.sum(1, keepdim=True)


def average_in_boxes(maps: Tensor, image: Tensor, box: Tensor) -> Tensor:
    """The mean of a feature map within each box, weighting each cell by its overlap with the box.

    Shapes: maps [I, side, side, C], image [P], box [P, 4] in [0, 1] -> [P, C]
    """
    side = maps.shape[1]
    cells = image.unsqueeze(1) * side**2 + torch.arange(side**2, device=box.device)
    fractions = cell_area_fractions(box, side).to(maps.dtype)
    return torch.nn.functional.embedding_bag(cells, maps.flatten(0, 2), mode="sum", per_sample_weights=fractions)


def _concat_channels(parts: list[Tensor]) -> Tensor:
    """Concatenate along the last dimension, keeping each channel contiguous, so that later operations vectorize."""
    return torch.cat([part.movedim(-1, 0) for part in parts]).movedim(0, -1)


def _compute_asinh(x: Tensor) -> Tensor:
    """On a CPU, torch's own is not vectorized, and is several times slower."""
    return (x.abs() + (x * x + 1).sqrt()).log().copysign(x)


def _box_area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def box_intersection(a: Tensor, b: Tensor) -> Tensor:
    """The area of the intersection of `a` and `b`."""
    return _box_area((torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2]) + 1).clamp(min=0))


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    intersection = box_intersection(a, b)
    return intersection / (_box_area(box_size(a)) + _box_area(box_size(b)) - intersection)


def relative_geometry(a: Tensor, b: Tensor) -> Tensor:
    """ReGAT's g = (log |dx| / w_a, log |dy| / h_a, log w_b / w_a, log h_b / h_a). It is unsigned."""
    size = box_size(a)
    offset = ((box_center(a) - box_center(b)).abs() / size).clamp(min=MIN_OFFSET)
    return torch.cat([offset, box_size(b) / size], dim=-1).log()


def sinusoid_frequencies(like: Tensor) -> Tensor:
    """100 / 1000^(k/8) for k = 0..7"""
    exponent = torch.arange(_FREQUENCIES, dtype=like.dtype, device=like.device) / _FREQUENCIES
    return 100 / 1000**exponent


def embed_sinusoids(geometry: Tensor) -> Tensor:
    """ReGAT's embedding of g: all the sines, then all the cosines. [P, 4] -> [P, 64]"""
    angle = (geometry.unsqueeze(2) * sinusoid_frequencies(geometry)).flatten(1)
    return torch.cat([angle.sin(), angle.cos()], dim=1)


def normalize_boxes(box: Tensor, image_size: Tensor) -> Tensor:
    """[..., 5] in about [0, 1]: the corners and the square root of the area, relative to `image_size`."""
    corners = box / _concat_channels([image_size, image_size])
    return _concat_channels([corners, _box_area(box_size(box) / image_size).sqrt().unsqueeze(-1)])


def signed_geometry(a: Tensor, b: Tensor, image_size: Tensor) -> Tensor:
    """[..., 25] features of `b` relative to `a`. They are signed, so that above differs from below."""
    size_a = box_size(a)
    size_b = box_size(b)
    offset = box_center(b) - box_center(a)
    intersection = box_intersection(a, b)
    overlaps = [box_iou(a, b), intersection / _box_area(size_a), intersection / _box_area(size_b)]
    normalized_a = normalize_boxes(a, image_size)
    normalized_b = normalize_boxes(b, image_size)
    relative = [_compute_asinh(offset / size_a), _compute_asinh(offset / size_b), (size_b / size_a).log()]
    aspect_ratios = torch.stack([size[..., 0] / size[..., 1] for size in (size_a, size_b)]).log().movedim(0, -1)
    corner_offsets = _compute_asinh((normalized_b - normalized_a)[..., :4] * 10)
    absolute = [2 * normalized_a - 1, 2 * normalized_b - 1]
    features = [*relative, 2 * torch.stack(overlaps).movedim(0, -1), aspect_ratios, corner_offsets, *absolute]
    return _concat_channels(features)
