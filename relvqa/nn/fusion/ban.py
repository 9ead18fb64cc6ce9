"""Bilinear attention (Kim, Jun and Zhang, NeurIPS 2018)."""

import torch
from torch import Tensor, nn
from torch_geometric.nn.inits import reset
from torch_geometric.utils import scatter, softmax

from relvqa.nn.attention import CompleteGraph
from relvqa.nn.counter import Counter
from relvqa.nn.dropout import Dropout
from relvqa.nn.fusion.base import Fusion, FusionInput
from relvqa.nn.kernels.matmul import multiply_blocks
from relvqa.nn.linear import FC, Linear
from relvqa.utils.packing import promote_to_float32


class _Glimpse(nn.Module):
    """The layers of one glimpse g."""

    def __init__(self, region_channels: int, channels: int, dropout: float, counter: bool) -> None:
        super().__init__()
        self.region = FC(region_channels, channels)
        self.word = FC(channels, channels, dropout)
        self.update = nn.Sequential(Dropout(dropout), Linear(channels, channels, weight_norm=True))
        self.count = FC(Counter.out_channels, channels) if counter else None


class BANFusion(Fusion):
    """Attention over all (word, region) pairs at once, in several glimpses.

        L_g[t, i] = p_g . ( FC(h_t) * FC(v_i) ) + b_g            B_g = softmax of L_g over all (t, i)
        for each g:   f   = sum_ti B_g[t, i] FC_g(v_i) * FC'_g(h_t)
                      h_t = h_t + WN_g(f) + FC''_g( counter(boxes, max_t L_g[t, i]) )
        J = sum_t h_t

    The glimpses share one dropout mask on the regions.

    Args:
        glimpses: The number of attention maps.
        counter: Add the counting module's term. It needs boxes.
        expansion: The product inside L is this many times `channels` wide.
        dropout: The dropout probability of the regions, the words and f.
        attention_dropout: The dropout probability of FC(v_i) inside L.
    """

    small = {"glimpses": 2, "expansion": 1, "dropout": 0.0, "attention_dropout": 0.0}
    reads_question_vector = False

    def __init__(
        self,
        region_channels: int,
        question_channels: int,
        channels: int,
        *,
        glimpses: int = 4,
        counter: bool = True,
        expansion: int = 3,
        dropout: float = 0.2,
        attention_dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.out_channels = question_channels
        self.needs_boxes = counter
        self.dropout = Dropout(dropout)
        self.region = nn.Sequential(FC(region_channels, expansion * channels), Dropout(attention_dropout))
        self.word = FC(question_channels, expansion * channels, dropout)
        self.projection = nn.Parameter(torch.empty(glimpses, expansion * channels))
        self.offset = nn.Parameter(torch.empty(glimpses))
        self._reset_attention()
        self.counter = Counter() if counter else None
        self.glimpses = nn.ModuleList(
            _Glimpse(region_channels, question_channels, dropout, counter) for _ in range(glimpses)
        )

    def _reset_attention(self) -> None:
        nn.init.normal_(self.projection, std=self.projection.shape[1] ** -0.5)
        nn.init.zeros_(self.offset)

    def reset_parameters(self) -> None:
        self._reset_attention()
        for child in self.children():
            reset(child)

    def compute_attention(self, x: Tensor, inputs: FusionInput, graph: CompleteGraph) -> tuple[Tensor, Tensor]:
        """L and B, each [P, G] over the pairs of `graph`."""
        words = inputs.words.to_blocks(self.word(inputs.states))
        regions = inputs.regions.to_blocks(self.region(x))
        blocks = []
        for h, v in zip(words, regions, strict=True):
            weighted = h.unsqueeze(2) * self.projection  # there are fewer words than regions to multiply by p_g
            block = multiply_blocks(weighted.flatten(1, 2), v.mT).unflatten(1, weighted.shape[1:3])
            blocks.append(block.transpose(2, 3).flatten(0, 2))
        logits = promote_to_float32(torch.cat(blocks)) + self.offset
        logits = logits.masked_fill(~graph.get_pair_mask().unsqueeze(1), torch.finfo(logits.dtype).min)
        pair_batch = inputs.words.batch.index_select(0, graph.get_endpoints()[0])
        return logits, softmax(logits, pair_batch, num_nodes=inputs.words.size)

    def forward(self, inputs: FusionInput) -> tuple[Tensor, Tensor]:
        words = inputs.words
        regions = inputs.regions
        graph = CompleteGraph(words, regions)
        x = self.dropout(inputs.x)
        logits, weight = self.compute_attention(x, inputs, graph)
        if self.counter is not None:
            max_logits = torch.cat([block.amax(1).flatten(0, 1) for block in graph.split_blocks(logits)])
            counts = self.counter(regions.from_blocks(max_logits), inputs.box, regions)

        states = inputs.states
        for index, glimpse in enumerate(self.glimpses.children()):
            assert isinstance(glimpse, _Glimpse)
            attended = graph.aggregate_values(weight[:, index : index + 1], glimpse.region(x).unsqueeze(1)).squeeze(1)
            update = glimpse.update(words.sum(attended * glimpse.word(states)))
            if glimpse.count is not None:
                update = update + glimpse.count(counts[:, index])
            states = states + words.spread(update)
        region_weight = scatter(weight.detach(), graph.get_endpoints()[1], dim_size=x.shape[0])
        return words.sum(states), region_weight
