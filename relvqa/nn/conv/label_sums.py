"""Scores for node pairs, summed from a per-question table of edge label scores."""

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from relvqa.nn.attention.complete import CompleteGraph
from relvqa.nn.attention.labeled import Edges
from relvqa.nn.attention.listed import PairList
from relvqa.utils.packing import Segments, promote_to_float32


def sum_label_scores(table: Tensor, edges: Edges, nodes: Segments, graph: CompleteGraph | PairList) -> Tensor:
    """For each pair (i, j), the first direction's entries for the edges i -> j, plus the second's for j -> i.

    An edge's entry is w (table_label + sum_d a_d table_d), with weight w and attributes a. The table has a row for
    each label, and then one for each attribute.

    Shapes: table [B, labels + edge_dim, 2 directions, H] -> [P, H]
    """
    table = promote_to_float32(table)
    edge_batch = nodes.batch.index_select(0, edges.edge_index[0])
    per_edge = table.flatten(0, 1).index_select(0, edge_batch * table.shape[1] + edges.edge_type.clamp(min=0))
    if edges.edge_attr is not None:
        attributes = edges.edge_attr.to(table.dtype).unbind(1)  # one at a time, to keep the tensors small
        for attribute, rows in zip(attributes, table[:, -len(attributes) :].unbind(1), strict=True):
            per_edge = per_edge + attribute.view(-1, 1, 1) * rows.index_select(0, edge_batch)
    per_edge = per_edge * get_edge_weights(edges, table.dtype).view(-1, 1, 1)
    return scatter(per_edge.flatten(0, 1), get_bidirectional_pairs(edges, graph), dim_size=graph.pairs)


def get_edge_weights(edges: Edges, dtype: torch.dtype) -> Tensor:
    """[E] w, or 0 for a padding entry."""
    weight = edges.mask if edges.edge_weight is None else edges.edge_weight * edges.mask
    return weight.to(dtype)


def get_bidirectional_pairs(edges: Edges, graph: CompleteGraph | PairList) -> Tensor:
    """[2 E] for each edge in turn, its pair and the reversed pair."""
    subject, target = edges.edge_index.unbind(0)
    return torch.stack([graph.get_pair_index(subject, target), graph.get_pair_index(target, subject)], dim=1).flatten()
