"""Co-attention, which runs in both directions between an image's regions V and a question's words Q."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn.inits import reset

from relvqa.nn.attention import CompleteGraph
from relvqa.nn.dropout import Dropout
from relvqa.nn.kernels.matmul import multiply_blocks
from relvqa.nn.linear import Linear
from relvqa.nn.pooling import AttentionPool, GuidedAttention, pool
from relvqa.utils.packing import Segments, promote_to_float32


class ParallelCoAttention(nn.Module):
    """HieCoAtt's parallel form, as scores for `pool`.

        C = tanh(Q W_b V^T)      regions: tanh(V W_v + C^T Q W_q) w_v      words: tanh(Q W_q + C V W_v) w_q

    Args:
        dropout: The dropout probability before w_v and w_q.

    Shapes: v [N, channels], q [W, channels] -> [N, 1], [W, 1]
    """

    def __init__(self, channels: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.affinity = Linear(channels, channels, bias=False)
        self.region = Linear(channels, channels, bias=False)
        self.word = Linear(channels, channels, bias=False)
        self.region_score = nn.Sequential(Dropout(dropout), Linear(channels, 1))
        self.word_score = nn.Sequential(Dropout(dropout), Linear(channels, 1))

    def forward(self, v: Tensor, q: Tensor, regions: Segments, words: Segments) -> tuple[Tensor, Tensor]:
        word_keys = self.affinity(q)
        projected_v = self.region(v)
        projected_q = self.word(q)
        word_context = _sum_by_affinity(CompleteGraph(regions, words), v, word_keys, projected_q)
        region_context = _sum_by_affinity(CompleteGraph(words, regions), word_keys, v, projected_v)
        region_scores = self.region_score((projected_v + word_context).tanh())
        return region_scores, self.word_score((projected_q + region_context).tanh())


def _sum_by_affinity(graph: CompleteGraph, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    affinity = graph.compute_dot_products(
        query.unsqueeze(1), key.unsqueeze(1)
    ).tanh() * graph.get_pair_mask().unsqueeze(1)
    return graph.aggregate_values(affinity, value.unsqueeze(1)).squeeze(1)


class AlternatingCoAttention(nn.Module):
    """HieCoAtt's alternating form, as scores for `pool`. With A an additive `GuidedAttention`:

        s = A(Q, 0)          the regions' scores are those of v^ = A(V, s), and the words' those of A(Q, v^)

    Args:
        dropout: The dropout probability before the last two sets of scores.

    Shapes: v [N, channels], q [W, channels] -> [N, 1], [W, 1]
    """

    def __init__(self, channels: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.summary = AttentionPool(nn.Sequential(Linear(channels, channels), nn.Tanh(), Linear(channels, 1)))
        self.region = GuidedAttention(channels, channels, channels, dropout=dropout)
        self.word = GuidedAttention(channels, channels, channels, dropout=dropout)

    def forward(self, v: Tensor, q: Tensor, regions: Segments, words: Segments) -> tuple[Tensor, Tensor]:
        question, _ = self.summary(q, words)
        region_scores = self.region.compute_scores(v, question, regions)
        image, _ = pool(v, region_scores, regions)
        return region_scores, self.word.compute_scores(q, image, words)


class _Block(NamedTuple):
    """Graphs of similar size, each padded to R rows, of which the last are the "nowhere" rows."""

    keys: Tensor  # [graphs, heads, R, channels / heads]
    values: Tensor  # [graphs, R, channels]
    padding: Tensor  # [graphs, R], an additive mask that excludes the padding


class _DenseSide(nn.Module):
    """The regions' or the words' half of `DenseCoAttention`."""

    def __init__(self, channels: int, heads: int, nowhere: int, dropout: float, updated: bool) -> None:
        super().__init__()
        self.heads = heads
        self.key = Linear(channels, channels, bias=False)
        self.nowhere = nn.Parameter(torch.randn(nowhere, channels) * channels**-0.5)
        self.update = nn.Sequential(Linear(2 * channels, channels), nn.ReLU(), Dropout(dropout)) if updated else None

    def reset_parameters(self) -> None:
        nn.init.normal_(self.nowhere, std=self.nowhere.shape[1] ** -0.5)
        reset(self.key)
        reset(self.update)

    def build_blocks(self, x: Tensor, segments: Segments) -> list[_Block]:
        def append_rows(rows: Tensor, extra: Tensor) -> list[Tensor]:
            blocks = segments.to_blocks(rows)
            return [torch.cat([block, extra.to(rows.dtype).expand(len(block), -1, -1)], dim=1) for block in blocks]

        keys = append_rows(self.key(x), self.key(self.nowhere))
        values = append_rows(x, self.nowhere)
        masks = segments.split_slots(~segments.mask * torch.finfo(torch.float32).min)
        keys = [key.unflatten(2, (self.heads, -1)).transpose(1, 2) for key in keys]
        masks = [nn.functional.pad(mask, (0, len(self.nowhere))) for mask in masks]
        return list(map(_Block, keys, values, masks))

    def forward(self, x: Tensor, summary: Tensor) -> Tensor:
        return x if self.update is None else x + self.update(torch.cat([x, summary], dim=1))


class DenseCoAttention(nn.Module):
    """One layer of DCN. V~ and Q~ have `nowhere` learned rows appended, which absorb attention when no row is relevant.

        S_h = (V~ W_h) (Q~ W'_h)^T / sqrt(channels / heads)
        V <- V + relu(Lin([V; (mean_h softmax over words of S_h) Q~]))
        Q <- Q + relu(Lin([Q; (mean_h softmax over regions of S_h)^T V~]))

    Args:
        heads: The number of maps S_h.
        nowhere: The number of appended rows.
        dropout: The dropout probability of each update.
        updated: Whether V, and whether Q, is updated.

    Shapes: v [N, channels], q [W, channels] -> the same
    """

    def __init__(
        self, channels: int, heads: int, nowhere: int, dropout: float = 0.0, updated: tuple[bool, bool] = (True, True)
    ) -> None:
        super().__init__()
        self.region = _DenseSide(channels, heads, nowhere, dropout, updated[0])
        self.word = _DenseSide(channels, heads, nowhere, dropout, updated[1])

    def compute_contexts(self, v: Tensor, q: Tensor, regions: Segments, words: Segments) -> tuple[Tensor, Tensor]:
        """Return the attended words for each region, and the attended regions for each word."""

        def attend_block(scores: Tensor, block: _Block) -> Tensor:
            query_count = scores.shape[2] - len(self.word.nowhere)  # the "nowhere" rows are not queries
            weight = (scores[:, :, :query_count] + block.padding[:, None, None]).softmax(3)
            return multiply_blocks(weight.mean(1), block.values).flatten(0, 1)

        word_context = []
        region_context = []
        for image, question in zip(self.region.build_blocks(v, regions), self.word.build_blocks(q, words), strict=True):
            scores = promote_to_float32(multiply_blocks(image.keys, question.keys.mT)) * image.keys.shape[-1] ** -0.5
            word_context.append(attend_block(scores, question))
            region_context.append(attend_block(scores.mT, image))
        return regions.from_blocks(torch.cat(word_context)), words.from_blocks(torch.cat(region_context))

    def forward(self, v: Tensor, q: Tensor, regions: Segments, words: Segments) -> tuple[Tensor, Tensor]:
        word_context, region_context = self.compute_contexts(v, q, regions, words)
        return self.region(v, word_context), self.word(q, region_context)
