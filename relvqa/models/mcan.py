"""MCAN: Deep Modular Co-Attention Networks for VQA (Yu, Yu, Cui, Tao and Tian, CVPR 2019)."""

from dataclasses import replace
from typing import Literal

from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.base import GraphModel, Output, Sizes
from relvqa.models.recipe import OPENVQA, SMALL
from relvqa.models.regions import RegionEmbedding, build_region_graph
from relvqa.nn import MLP, AttentionPool, CompleteGraph, Dropout, GraphHeads, LabelledGraph, Linear, QuestionEncoder
from relvqa.nn.attention import create_complete_graph
from relvqa.nn.kernels.fused_linear import project_fused
from relvqa.nn.kernels.matmul import apply_on_padded_rows
from relvqa.nn.kernels.weight_casting import AutocastLayerNorm

Graph = CompleteGraph | LabelledGraph


class _Residual(nn.Module):
    """LayerNorm(x + dropout(update))"""

    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.norm = AutocastLayerNorm(channels, eps=1e-6)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:
        return self.norm(x + self.dropout(update))


class _Attend(nn.Module):
    """x <- residual(x, W_o Att(W_Q x, W_K y, W_V y))"""

    def __init__(self, channels: int, heads: GraphHeads, dropout: float) -> None:
        super().__init__()
        self.query = Linear(channels, channels)
        self.key = Linear(channels, channels)
        self.value = Linear(channels, channels)
        self.out = Linear(channels, channels)
        self.heads = heads
        self.residual = _Residual(channels, dropout)

    def forward(self, x: Tensor, y: Tensor, graph: Graph) -> Tensor:
        if y is x:
            query, key, value = project_fused(x, self.query, self.key, self.value)
        else:
            query = self.query(x)
            key, value = project_fused(y, self.key, self.value)
        return self.residual(x, self.out(self.heads(query, key, value, graph)))


class _Unit(nn.Module):
    """Self-attention, attention guided by the words, or both; then one feed-forward sublayer."""

    def __init__(
        self, channels: int, expansion: int, dropout: float, heads: GraphHeads | None, guided: GraphHeads | None = None
    ) -> None:
        super().__init__()
        self.self_attention = None if heads is None else _Attend(channels, heads, dropout)
        self.guided = None if guided is None else _Attend(channels, guided, dropout)
        self.feed_forward = MLP(channels, expansion * channels, channels, dropout)
        self.residual = _Residual(channels, dropout)

    def forward(
        self, x: Tensor, graph: Graph, y: Tensor | None = None, bipartite: CompleteGraph | None = None
    ) -> Tensor:
        if self.self_attention is not None:
            x = self.self_attention(x, x, graph)
        if self.guided is not None:
            x = self.guided(x, y, bipartite)
        return self.residual(x, apply_on_padded_rows(self.feed_forward, x))


class MCAN(GraphModel):
    """Stacked self-attention (SA) on the words, and self-attention with guided attention (SGA) on the regions.

    Y_l = SA(Y_{l-1})                                     Y_0 = LSTM(words)
    X_l = SGA(X_{l-1}, Y_L), or Y_l when stacking          X_0 = W v
    z = Lin( LayerNorm( pool(X_L) + pool'(Y_L) ) )

    With a labeled graph, the regions' self-attention follows its edges, as `GraphHeads` describes.

    Args:
        channels: The width of the words and regions.
        heads: The heads of each attention.
        layers: The depth L, which the paper varies from 2 to 8.
        cascade: Whether the regions attend over the last word layer, or the same one.
        question_attention: False leaves the words as the LSTM gives them: the paper's ablation ID(Y).
        region_attention: False drops the regions' self-attention: the paper's ablation GA(X, Y).
        expansion: How many times wider the feed-forward sublayers are.
        pool_channels: The hidden width of the two attention pools.
        dropout: The rate in every sublayer.
    """

    recipe = replace(OPENVQA, lr=1e-4, betas=(0.9, 0.98), milestones=(10, 12), decay=0.2)
    small_recipe = replace(SMALL, lr=1.2e-3, epochs=21)
    small = {
        "channels": 128,
        "heads": 4,
        "layers": 2,
        "expansion": 2,
        "pool_channels": 64,
        "word_channels": 64,
        "boxes": True,
        "dropout": 0.05,
    }

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 512,
        heads: int = 8,
        layers: int = 6,
        cascade: Literal["encoder-decoder", "stacking"] = "encoder-decoder",
        question_attention: bool = True,
        region_attention: bool = True,
        expansion: int = 4,
        pool_channels: int = 512,
        word_channels: int = 300,
        boxes: bool = False,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.stacking = cascade == "stacking"
        self.labeled = sizes.num_relations > 0
        self.needs_boxes = boxes
        if not region_attention:  # nothing else reads the edges
            self.takes_edges = False
        self.encoder = QuestionEncoder(sizes.words, word_channels, channels, "lstm")
        self.region = RegionEmbedding(sizes.region_channels, channels, boxes)

        def create_region_unit() -> _Unit:
            self_heads = GraphHeads(heads, dropout, sizes.num_relations, channels, sizes.edge_channels)
            return _Unit(
                channels, expansion, dropout, self_heads if region_attention else None, GraphHeads(heads, dropout)
            )

        depths = range(layers if question_attention else 0)
        self.word_units = nn.ModuleList(_Unit(channels, expansion, dropout, GraphHeads(heads, dropout)) for _ in depths)
        self.region_units = nn.ModuleList(create_region_unit() for _ in range(layers))
        self.word_pool = AttentionPool(MLP(channels, pool_channels, 1, dropout))
        self.region_pool = AttentionPool(MLP(channels, pool_channels, 1, dropout))
        self.word_out = Linear(channels, 2 * channels)
        self.region_out = Linear(channels, 2 * channels)
        self.norm = nn.LayerNorm(2 * channels, eps=1e-6)
        self.classifier = Linear(2 * channels, sizes.answers)
        self.question_channels = self.joint_channels = 2 * channels

    def co_attend(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The regions X_L and the words Y_L."""
        words = batch.words
        regions = batch.regions
        word_graph = create_complete_graph(words, words)
        states = [self.encoder(batch.tokens, batch.sequences)]
        for unit in self.word_units:
            states.append(unit(states[-1], word_graph))

        region_graph = build_region_graph(batch, self.labeled)
        bipartite = create_complete_graph(regions, words)
        x = self.region(batch)
        for depth, unit in enumerate(self.region_units, 1):
            guide = states[min(depth, len(states) - 1)] if self.stacking else states[-1]
            x = unit(x, region_graph, guide, bipartite)
        return x, states[-1]

    def forward(self, batch: Batch) -> Output:
        x, y = self.co_attend(batch)
        question, word_attention = self.word_pool(y, batch.words)
        image, attention = self.region_pool(x, batch.regions)
        question = self.word_out(question)
        joint = self.norm(question + self.region_out(image))
        return Output(self.classifier(joint), question, joint, attention, word_attention)


class MCANLarge(MCAN):
    """MCAN at twice the width. At `--size small` the two are one model."""

    paper = {"channels": 1024}
    recipe = replace(MCAN.recipe, lr=7e-5)
