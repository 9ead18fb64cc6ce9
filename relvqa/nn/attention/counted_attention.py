"""The fast path of attention over labeled edges, which uses only matrix products.

With A_ijl the number of edges of label l through which i attends to j, and c and b the labels' scores and messages:

    p_ij  = softmax over the neighbors j of i of ( query_i . key_j / sqrt(D) )
    m_il  = exp(c_l) sum_j p_ij A_ijl
    out_i = ( sum_j p_ij (sum_l A_ijl exp(c_l)) value_j + sum_l m_il b_l ) / sum_l m_il

A is built once for a graph and has no gradient. Nothing else is gathered or scattered by edge, and the gradients of
c and b are matrix products. `scaled_dot_product_attention` cannot be used, because m needs the weights.
"""

import torch
from torch import Tensor

from relvqa.nn.attention.complete import CompleteGraph, QueryKeyValue, get_matmul_dtype, to_additive_mask
from relvqa.nn.attention.labeled import LabelledGraph
from relvqa.nn.attention.packed import PackedGraph
from relvqa.nn.dropout import dropout

_MAX_LABELS_PER_HEAD = 8  # beyond this, A is much larger than the blocks of scores


def can_count_labels(qkv: QueryKeyValue, graph: LabelledGraph, label_score: Tensor | None) -> bool:
    """Whether the edges differ only in a few labels. Float16 lacks the range for exp(c)."""
    _, _, value = qkv
    if graph.edges.edge_attr is not None or graph.weight is not None or get_matmul_dtype(value) == torch.float16:
        return False
    return label_score is None or label_score.shape[:2].numel() <= _MAX_LABELS_PER_HEAD * value.shape[-2]


def _get_label_counts(graph: LabelledGraph, sides: int, labels: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A [sides * labels, P], and an additive mask [P] that excludes the pairs without an edge."""
    if (sides, labels, dtype) not in graph.label_counts:
        pairs = graph.complete.pairs
        index = graph.cell if sides * labels == 1 else graph.cell.add(graph.get_table_rows(sides, labels), alpha=pairs)
        counts = torch.zeros(sides * labels * pairs, dtype=dtype, device=index.device)
        counts = counts.scatter_add_(0, index, graph.present.to(dtype)).view(sides * labels, pairs)
        graph.label_counts[sides, labels, dtype] = counts, to_additive_mask(counts.sum(0) == 0, dtype)
    return graph.label_counts[sides, labels, dtype]


def counted_attention(
    qkv: QueryKeyValue, graph: LabelledGraph, label_score: Tensor | None, label_value: Tensor | None, drop: float
) -> Tensor:
    """Shapes: label_score (c) [sides, labels, H], label_value (b) [sides, labels, H, D] -> [N, H, D]"""
    query, key, value = qkv
    qkv = query.to(value.dtype), key.to(value.dtype), value
    dtype = get_matmul_dtype(value)
    if label_score is None:
        label_score = value.new_zeros(1, 1, value.shape[-2])
    sides, labels, _ = label_score.shape
    counts, mask = _get_label_counts(graph, sides, labels, dtype)
    with torch.autocast(value.device.type, enabled=False):
        # exp(c) [H, labels]. The softmax's denominator prevents overflow, and cancels in the output.
        factor = label_score.flatten(0, 1).T.softmax(1).to(dtype)
        if isinstance(graph.complete, PackedGraph):
            out, mass, dropped_mass = _sum_packed(qkv, graph.complete, counts, mask, factor, drop)
        else:
            out, mass, dropped_mass = _sum_blocks(qkv, graph.complete, counts, mask, factor, drop)
        if label_value is not None:
            vectors = label_value.flatten(0, 1).transpose(0, 1).to(dtype)
            out = out + (dropped_mass.transpose(0, 1) @ vectors).transpose(0, 1)
        total = mass.sum(2, keepdim=True)
        return (out * (total + (total == 0)).reciprocal()).to(value.dtype)


def _sum_blocks(
    qkv: QueryKeyValue, graph: CompleteGraph, counts: Tensor, mask: Tensor, factor: Tensor, drop: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum over j in out_i [N, H, D], and m [N, H, labels] before and after dropout."""
    query, key, value = qkv
    row_blocks = graph.to_receiver_blocks(query), graph.to_sender_blocks(key), graph.to_sender_blocks(value)
    pair_blocks = graph.split_blocks(counts, 1), graph.split_blocks(mask)
    outputs = []
    masses = []
    dropped_masses = []
    for queries, keys, values, block_counts, offset in zip(*row_blocks, *pair_blocks, strict=True):
        p = torch.add(offset, queries @ keys.mT, alpha=query.shape[-1] ** -0.5).softmax(-1)
        dropped_p = dropout(p, drop)
        outputs.append((dropped_p * (factor @ block_counts.flatten(1)).view_as(p)) @ values)
        masses.append(_sum_by_label(p, block_counts))
        if drop:
            dropped_masses.append(_sum_by_label(dropped_p, block_counts))
    mass = graph.receivers.from_blocks(torch.cat(masses)) * factor
    dropped_mass = graph.receivers.from_blocks(torch.cat(dropped_masses)) * factor if drop else mass
    return graph.from_receiver_blocks(outputs, counts.dtype), mass, dropped_mass


def _sum_packed(
    qkv: QueryKeyValue, graph: PackedGraph, counts: Tensor, mask: Tensor, factor: Tensor, drop: float
) -> tuple[Tensor, Tensor, Tensor]:
    """As `_sum_blocks`."""
    query, key, value = qkv
    p = graph.compute_softmax(query, key, mask.unsqueeze(1))
    dropped_p = dropout(p, drop)
    mass = graph.sum_pair_features(p, counts.T) * factor
    dropped_mass = graph.sum_pair_features(dropped_p, counts.T) * factor if drop else mass
    return graph.aggregate_values(dropped_p * (factor @ counts).T, value), mass, dropped_mass


def _sum_by_label(p: Tensor, counts: Tensor) -> Tensor:
    """sum_j p_ij A_ijl: [H, graphs, rows, columns] and [labels, graphs, rows, columns] -> [graphs * rows, H, labels]"""
    return torch.bmm(p.flatten(1, 2).transpose(0, 1), counts.flatten(1, 2).permute(1, 2, 0))
