"""A labeled, directed graph, as the pairs that attention runs over."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from relvqa.nn.attention.listed import EdgeGraph
from relvqa.nn.attention.packed import create_complete_graph
from relvqa.nn.attention.weights import Attention
from relvqa.utils.packing import Segments

# Dense blocks are faster until they hold about this many times more pairs than the edge list.
_MAX_DENSE_PAIR_RATIO = 48

Side = Literal["both", "outgoing", "incoming"]


class Edges(NamedTuple):
    """PyG's `edge_index`, `edge_type`, `edge_attr` and `edge_weight`."""

    edge_index: Tensor  # [2, E] subject, object
    edge_type: Tensor  # [E]
    edge_attr: Tensor | None = None  # [E, edge_dim]
    edge_weight: Tensor | None = None  # [E]

    @property
    def mask(self) -> Tensor:
        """[E], False for padding: an entry with a negative type or a weight of 0."""
        return self.edge_type >= 0 if self.edge_weight is None else (self.edge_type >= 0) & (self.edge_weight > 0)

    def scale_weights(self, mask: Tensor | None) -> "Edges":
        """Return a copy with each edge's weight multiplied by an explainer's `mask`."""
        if mask is None:
            return self
        if mask.shape != self.edge_type.shape:
            raise ValueError(f"the edge mask must have shape {list(self.edge_type.shape)}, not {list(mask.shape)}")
        return self._replace(edge_weight=mask if self.edge_weight is None else mask * self.edge_weight)

    def check_attributes(self, edge_dim: int | None) -> None:
        """Raise a `ValueError` unless `edge_attr` matches the `edge_dim` of a layer."""
        expected = [self.edge_type.shape[0], edge_dim]
        actual = None if self.edge_attr is None else list(self.edge_attr.shape)
        if actual is not None and not edge_dim:
            raise ValueError(f"`edge_attr` of shape {actual} was passed to a layer built without `edge_dim`")
        if edge_dim and actual != expected:
            raise ValueError(f"with edge_dim={edge_dim}, `edge_attr` must be {expected}, not {actual}")


class LabelledGraph(EdgeGraph):
    """Both endpoints of an edge attend to each other, and a self-loop counts once.

    The list has 2 E entries: first each subject attends to its object, then each object to its subject.

    Args:
        nodes: The segments of the nodes.
        edge_index: [2, E]
        edge_type: [E]. Edges of negative type are ignored, which lets a caller keep the shapes fixed.
        directed: A sender has three keys: for the receiver's outgoing edges, its incoming ones, and a self-loop.
        dense: Whether the fast path uses dense blocks or the edge list. By default it uses the cheaper one.
        edge_attr: [E, edge_dim]
        edge_weight: [E], non-negative.
        max_senders: Only the first `max_senders` nodes of each graph send messages to other nodes.
        side: The edges that a node attends along, in addition to its self-loop.
    """

    def __init__(
        self,
        nodes: Segments,
        edge_index: Tensor,
        edge_type: Tensor,
        directed: bool,
        dense: bool | None = None,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,
        max_senders: int | None = None,
        side: Side = "both",
    ) -> None:
        self.edges = Edges(edge_index, edge_type, edge_attr, edge_weight)
        self.dense = dense
        self.max_senders = max_senders
        self.side = side
        self.label = edge_type.clamp(min=0)
        self.label_counts: dict[tuple[int, int, torch.dtype], tuple[Tensor, Tensor]] = {}  # shared by the layers

        subject, target = edge_index.unbind(0)
        receiver = edge_index.flatten()
        sender = torch.cat([target, subject])
        loop = subject == target
        exists = self.edges.mask
        present = torch.cat([exists, exists & ~loop])
        if side != "both":
            none = torch.zeros_like(loop)
            present = present & torch.cat([~none, none] if side == "outgoing" else [loop, ~none])
        if max_senders is not None:
            present = present & ((nodes.position.index_select(0, sender) < max_senders) | (sender == receiver))
        kind = torch.cat([2 * loop, torch.ones_like(subject)]) if directed else None
        weight = None if edge_weight is None else edge_weight.repeat(2)
        complete = create_complete_graph(nodes, nodes, 3 if directed else 1)
        super().__init__(complete, receiver, sender, present, kind, weight)

    def apply_mask(self, mask: Tensor) -> "LabelledGraph":
        """Return a copy with each edge's weight multiplied by an explainer's `mask`."""
        options: dict[str, Any] = {"dense": self.dense, "max_senders": self.max_senders, "side": self.side}
        edges = self.edges.scale_weights(mask)._asdict()
        return LabelledGraph(self.complete.receivers, directed=self.kind is not None, **edges | options)

    def is_dense(self) -> bool:
        """Whether dense blocks were forced, or else cost less than gathering a row for each entry."""
        if self.dense is not None:
            return self.dense
        return self.cell_count <= _MAX_DENSE_PAIR_RATIO * self.receiver.shape[0]

    def get_table_rows(self, sides: int, labels: int) -> Tensor:
        """[2 E] each entry's row in a flattened table [sides, labels]. A second side is for incoming edges."""
        return torch.cat([self.label, self.label + labels if sides == 2 else self.label])

    def to_attention(self, weight: Tensor) -> Attention:
        attention = super().to_attention(weight)
        incoming = torch.arange(len(weight), device=weight.device) >= len(self.label)
        attention.edge_type = self.label.repeat(2)[self.present]
        attention.incoming = incoming[self.present]
        return attention

    def to_pyg_attention(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The E edges in their order, and then the reverse of each that is not a self-loop."""
        edge_index = self.edges.edge_index
        loop = edge_index[0] == edge_index[1]
        outgoing, incoming = weight.unflatten(0, (2, loop.shape[0]))
        weight = torch.cat([outgoing.where(loop.unsqueeze(1), incoming), outgoing[~loop]])
        return torch.cat([edge_index, edge_index.flip(0)[:, ~loop]], dim=1), weight
