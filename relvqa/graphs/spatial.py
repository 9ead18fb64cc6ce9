"""ReGAT's spatial graph."""

from functools import cache
from itertools import product

import torch
from torch import Tensor
from torch_geometric.data import Data

from relvqa.graphs.base import NO_EDGE, SELF_LOOP, GraphBuilder, get_node_image_sizes
from relvqa.utils.boxes import box_size

_SECTORS = tuple(f"toward {start}-{start + 45}°" for start in range(0, 360, 45))
_CPU_CHUNK_SIZE = 2**14  # pairs whose intermediate values fit in the CPU cache
_SIGN_COUNT = 7  # the arguments of `_classify_signs`


class SpatialGraph(GraphBuilder):
    """Labels the edge i -> j by the first rule that applies.

        1       box j lies strictly inside box i
        2       box i lies strictly inside box j
        3       IoU >= 0.5, or the centers coincide
        4..11   3 + ceil(theta / 45°), if the centers are less than half the image's diagonal apart

    theta, in (0°, 360°], is the direction from center i to center j, with y downwards: 90° is straight down.
    """

    labels = (SELF_LOOP, "contains", "inside", "overlaps", *_SECTORS)

    def label_pairs(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        image_size = get_node_image_sizes(data)
        return compute_spatial_labels(data.box, image_size, subject, target)


def _classify_signs(min_margin: int, max_margin: int, apart: int, near: int, dx: int, dy: int, flat: int) -> int:
    """Apply the rules to the sign (-1, 0 or 1) of each quantity that `_label_pairs` computes."""
    if min_margin > 0:
        return 1
    if max_margin < 0:
        return 2
    if apart <= 0 or dx == dy == 0:
        return 3
    if near <= 0:
        return NO_EDGE
    # Comparisons rather than angles: a reversed edge then differs by exactly four sectors.
    quarter_turns = 0
    while not (dx >= 0 and dy > 0):  # until theta is in (0°, 90°]
        dx, dy, flat = dy, -dx, -flat
        quarter_turns += 1
    return 4 + 2 * quarter_turns + (flat < 0)


@cache
def _build_label_table(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the label for each combination of signs, indexed as a balanced ternary number, and the digit weights."""
    labels = torch.tensor([_classify_signs(*signs) for signs in product((-1, 0, 1), repeat=_SIGN_COUNT)])
    digit_weights = 3.0 ** torch.arange(_SIGN_COUNT).flip(0).unsqueeze(1)
    table = labels.roll(-(len(labels) // 2))  # negative indices count from the end
    return table.to(device, non_blocking=True), digit_weights.float().to(device, non_blocking=True)


def compute_spatial_labels(box: Tensor, image_size: Tensor, subject: Tensor, target: Tensor) -> Tensor:
    """Return each pair's label: 0 for a self-loop, -1 for no edge. `box` and `image_size` have a row per node."""
    box = box.detach().float()
    low, high = box.T.chunk(2)
    # Each quantity is a contiguous row, so that every kernel vectorizes. Centers and distances are doubled.
    nodes = torch.cat([low, -high, low + high, box_size(box).prod(1).unsqueeze(0)])
    squared_diagonal = image_size.square().sum(1)
    if not box.is_cpu:
        return _label_pairs(nodes, squared_diagonal, subject, target)
    chunks = zip(subject.split(_CPU_CHUNK_SIZE), target.split(_CPU_CHUNK_SIZE), strict=True)
    return torch.cat([_label_pairs(nodes, squared_diagonal, *chunk) for chunk in chunks])


def _label_pairs(nodes: Tensor, squared_diagonal: Tensor, subject: Tensor, target: Tensor) -> Tensor:
    a, b = (nodes.gather(1, index.expand(len(nodes), -1)) for index in (subject, target))
    margins, offset = (b[:6] - a[:6]).split([4, 2])  # how far b's sides lie within a's, and its center from a's

    overlap_low, negated_overlap_high = torch.maximum(a[:4], b[:4]).chunk(2)
    overlap_width, overlap_height = (1 - (negated_overlap_high + overlap_low)).relu_()
    apart = torch.addcmul(a[6] + b[6], overlap_width, overlap_height, value=-3)  # above 0 where IoU < 0.5
    dx_squared, dy_squared = offset.square()
    near = squared_diagonal.index_select(0, subject) - (dx_squared + dy_squared)

    signs = torch.stack([margins.amin(0), margins.amax(0), apart, near, *offset, dx_squared - dy_squared]).sign_()
    table, digit_weights = _build_label_table(nodes.device)
    return table[signs.mul_(digit_weights).sum(0).long()] * (subject != target)
