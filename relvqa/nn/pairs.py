"""A feature vector for each pair of regions."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from relvqa.nn.attention import CompleteGraph, Edges
from relvqa.nn.attention.terms import look_up_rows
from relvqa.nn.axes import Axes, Axis
from relvqa.nn.conv.label_sums import get_bidirectional_pairs, get_edge_weights
from relvqa.nn.linear import linear
from relvqa.utils.boxes import SIGNED_GEOMETRY_CHANNELS, signed_geometry
from relvqa.utils.packing import Segments, promote_to_float32


def _gather_columns(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]` with each column contiguous, which makes arithmetic on single columns several times faster."""
    return torch.stack([column.index_select(0, index) for column in rows.T.contiguous()]).T


class PairSimilarity(nn.Module):
    """The per-channel terms of the cosine similarity of two regions, in a learned space.

        similarity_ij = 2 u_i * u_j          u = (I + U) x, scaled to unit length

    I adds feature f to channel f mod `channels`, and U is initialized to 0. A shared feature, such as a color, is thus
    visible before training. If u were fully learned, the easiest attributes could occupy every channel.

    Args:
        in_channels: The width of x.
        channels: The width of u.

    Shapes: x [N, in_channels] -> u [graphs, regions, channels] for each block of `nodes`
    """

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels, in_channels))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor, nodes: Segments) -> list[Tensor]:
        channel, feature = (torch.arange(size, device=x.device) for size in self.weight.shape)
        fixed_projection = feature % len(channel) == channel.unsqueeze(1)
        units = nn.functional.normalize(promote_to_float32(linear(x, fixed_projection + self.weight)), dim=1)
        return nodes.to_blocks(units)


class PairBlock(NamedTuple):
    """The features f of one block. Their second half is never materialized."""

    relations: Tensor  # [graphs, regions, regions, channels]
    units: Tensor  # [graphs, regions, channels] the u of `PairSimilarity`

    def compute_scores(self, weights: Tensor) -> Tensor:
        """w_t . [f_ij; 1]: weights [graphs, words, 2 * channels + 1] -> [graphs, words, regions, regions]"""
        channels = self.units.shape[2]
        relation_weights, similarity_weights, bias = weights.split([channels, channels, 1], dim=2)
        scores = torch.baddbmm(bias, relation_weights, self.relations.flatten(1, 2).mT)
        weighted_units = (similarity_weights.unsqueeze(2) * self.units.unsqueeze(1)).flatten(1, 2)
        scores = scores.view(*weighted_units.shape[:2], -1).baddbmm(weighted_units, self.units.mT, alpha=2)
        return scores.unflatten(1, (weights.shape[1], -1))


class PairFeatures(nn.Module):
    """The relative position of regions i and j, the edges between them, and their similarity.

        relation_ij = relu( G g_ij ) + [i = j] s + sum over the edges between i and j of w ( E_dir,label + B_dir a )
        f_ij        = [ relation_ij; PairSimilarity(x)_ij ]

    g is `relvqa.utils.boxes.signed_geometry`. `dir` is whether an edge leaves i or enters it, a is its
    `edge_attr` and w its `edge_weight`.

    Args:
        in_channels: The width of x.
        channels: The width of each half of f.
        num_relations: The number of edge types, or 0 if there are no edges.
        edge_dim: The width of `edge_attr`, if there is one.
        geometry: False drops G, and needs no boxes.

    Shapes:
        x [N, in_channels], box [N, 4], image_size [B, 2]
        -> a `PairBlock` for each block of `nodes`
    """

    def __init__(
        self, in_channels: int, channels: int, num_relations: int, edge_dim: int | None = None, geometry: bool = True
    ) -> None:
        super().__init__()
        self.out_channels = 2 * channels
        self.geometry = nn.Linear(SIGNED_GEOMETRY_CHANNELS, channels) if geometry else None
        self.self_embedding = nn.Parameter(torch.empty(channels))
        self.labels = nn.Parameter(torch.empty(num_relations, 2 * channels)) if num_relations else None
        self.attributes = nn.Linear(edge_dim, 2 * channels, bias=False) if edge_dim else None
        self.similarity = PairSimilarity(in_channels, channels)
        self.reset_parameters()

    def named_axes(self) -> Axes:
        return {"labels": Axis("labels")}

    def reset_parameters(self) -> None:
        for layer in (self.geometry, self.attributes, self.similarity):
            if layer is not None:
                layer.reset_parameters()
        nn.init.normal_(self.self_embedding, std=0.25)
        if self.labels is not None:
            nn.init.normal_(self.labels, std=0.15)

    def forward(
        self, x: Tensor, edges: Edges, box: Tensor | None, image_size: Tensor | None, nodes: Segments
    ) -> list[PairBlock]:
        graph = CompleteGraph(nodes, nodes)
        with torch.autocast(x.device.type, enabled=False):
            relations = graph.split_blocks(self._embed_relations(edges, box, image_size, graph))
        return [PairBlock(*halves) for halves in zip(relations, self.similarity(x, nodes), strict=True)]

    def _embed_relations(
        self, edges: Edges, box: Tensor | None, image_size: Tensor | None, graph: CompleteGraph
    ) -> Tensor:
        """[P, channels]"""
        first, second = graph.get_endpoints()
        if self.geometry is not None:
            if box is None or image_size is None:
                raise ValueError("the geometry needs `box` and `image_size`; without them, pass geometry=False")
            size = _gather_columns(graph.receivers.spread(image_size), first)
            geometry = signed_geometry(_gather_columns(box, second), _gather_columns(box, first), size)
            relation = self.geometry(geometry).relu()
        else:
            relation = self.self_embedding.new_zeros(graph.pairs, len(self.self_embedding))
        node = torch.arange(graph.receivers.batch.shape[0], device=first.device)
        relation = relation.index_add(
            0, graph.get_pair_index(node, node), self.self_embedding.expand(node.shape[0], -1)
        )
        if self.labels is None:
            return relation

        labels = nn.functional.pad(self.labels, (0, 0, 1, 0))  # a padding entry gets the row of zeros
        per_edge = look_up_rows(labels, (edges.edge_type + 1).clamp(min=0))
        if self.attributes is not None and edges.edge_attr is not None:
            per_edge = per_edge + self.attributes(edges.edge_attr.to(per_edge.dtype))
        if edges.edge_attr is not None or edges.edge_weight is not None:
            per_edge = per_edge * get_edge_weights(edges, per_edge.dtype).unsqueeze(1)
        return relation.index_add_(0, get_bidirectional_pairs(edges, graph), per_edge.view(-1, relation.shape[1]))
