"""The layers that update the region states between the grounding and the readout."""

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.custom_conv import ConvFactory, run_conv
from relvqa.models.sizes import Sizes
from relvqa.nn import MLP, CompleteGraph, ConvAdapter, Edges, GatedRelationConv, GraphHeads, Linear


class WordAttention(nn.Module):
    """Att(W x, W' h, W'' h): each region x attends over the word states h."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.query = Linear(channels, channels)
        self.key_value = Linear(channels, 2 * channels)
        self.heads = GraphHeads(heads)

    def forward(self, x: Tensor, states: Tensor, graph: CompleteGraph) -> Tensor:
        return self.heads(self.query(x), *self.key_value(states).chunk(2, dim=1), graph)


class Step(nn.Module):
    """u = LayerNorm(x) * (1 + A c) + B c          x <- x + MLP([u; conv(u, c)])

    Args:
        label_messages: As in `GatedRelationConv`.
        create_conv: Builds a replacement for the `GatedRelationConv`.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        sizes: Sizes,
        dropout: float,
        label_messages: bool,
        create_conv: ConvFactory | None,
    ) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.modulate = Linear(channels, 2 * channels)
        self.conv: ConvAdapter | GatedRelationConv
        if create_conv is not None:
            self.conv = create_conv(channels, channels, heads=heads)
        else:
            widths = channels, channels // heads, channels, max(1, sizes.num_relations), heads
            self.conv = GatedRelationConv(*widths, edge_dim=sizes.edge_channels, label_messages=label_messages)
        self.update = MLP(2 * channels, channels, channels, dropout)

    def get_edge_mask(self) -> Tensor | None:
        """The mask that an explainer set on the built-in layer."""
        return None if isinstance(self.conv, ConvAdapter) else self.conv.get_edge_mask()

    def forward(self, x: Tensor, instruction: Tensor, fits: Tensor, edges: Edges, batch: Batch) -> Tensor:
        regions = batch.regions
        scale, shift = regions.spread(self.modulate(instruction)).chunk(2, dim=1)
        modulated = shift + self.norm(x) * (1 + scale)
        if isinstance(self.conv, ConvAdapter):
            messages = run_conv(self.conv, modulated, instruction, batch)
        else:
            edge_index, edge_type, edge_attr, edge_weight = edges
            messages = self.conv(modulated, edge_index, edge_type, instruction, regions, fits, edge_attr, edge_weight)
        return x + self.update(torch.cat([modulated, messages], dim=1))
