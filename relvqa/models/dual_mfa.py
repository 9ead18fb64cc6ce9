"""Dual-MFA: Co-attending Free-form Regions and Detections (Lu, Li, Zhang, Wang and Wang, AAAI 2018)."""

from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.base import Output, Sizes, VQAModel
from relvqa.models.recipe import LOW_RANK
from relvqa.nn import Dropout, GlimpseProjections, Linear, QuestionEncoder, Segments, pool


class _Source(NamedTuple):
    x: Tensor
    segments: Segments


class _Branch(nn.Module):
    """Attends over one source x, given the other, o.

    c_i = l2( tanh(W x_i) * tanh(W' q) * mean_j tanh(W'' o_j) )          a_gi = softmax_i( p_g . c_i )
    out = concat_g tanh( W_g sum_i a_gi x_i ) * tanh(W''' q)
    """

    def __init__(
        self, in_channels: int, other_channels: int, question_channels: int, hidden: int, glimpses: int, normalize: bool
    ) -> None:
        super().__init__()
        self.normalize = normalize
        self.source = Linear(in_channels, hidden)
        self.other = Linear(other_channels, hidden)
        self.question = Linear(question_channels, hidden)
        self.score = Linear(hidden, glimpses)
        self.glimpses = GlimpseProjections(in_channels, hidden, glimpses)
        self.gate = Linear(question_channels, glimpses * hidden)

    def forward(self, source: _Source, other: _Source, question: Tensor) -> tuple[Tensor, Tensor]:
        guide = self.question(question).tanh() * other.segments.mean(self.other(other.x).tanh())
        joint = self.source(source.x).tanh() * source.segments.spread(guide)
        if self.normalize:
            joint = nn.functional.normalize(joint)
        attended, weight = pool(source.x, self.score(joint), source.segments)
        return self.glimpses(attended) * self.gate(question).tanh(), weight


class DualMFA(VQAModel):
    """z = W ( branch(detections, grid) + branch'(grid, detections) ). Without a grid, both read the regions.

    Args:
        channels: The GRU's width.
        hidden: The width of a branch's attention, and of each of its glimpses.
        glimpses: The number of maps in a branch.
        branches: Which sources are attended over.
        joint: How two branches are joined.
        normalise: Apply l2 normalization before a branch's scores.
        dropout: On the question and before the classifier.
    """

    recipe = replace(LOW_RANK, steps=350_000)
    small = {"channels": 128, "hidden": 64, "word_channels": 64, "normalise": False, "dropout": 0.1}
    unused_when = {("branches", "detections"): ("joint",), ("branches", "grid"): ("joint",)}

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 2400,
        hidden: int = 1200,
        glimpses: int = 2,
        branches: Literal["both", "detections", "grid"] = "both",
        joint: Literal["sum", "product", "concat"] = "sum",
        normalise: bool = True,
        word_channels: int = 620,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.joint = joint
        self.reads_grid = sizes.grid_channels > 0
        self.encoder = QuestionEncoder(sizes.words, word_channels, channels)
        self.dropout = Dropout(dropout)
        grid_channels = sizes.grid_channels or sizes.region_channels
        widths = {"detections": (sizes.region_channels, grid_channels), "grid": (grid_channels, sizes.region_channels)}
        self.branches = nn.ModuleDict()
        for name in widths if branches == "both" else [branches]:
            self.branches[name] = _Branch(*widths[name], channels, hidden, glimpses, normalise)
        self.question_channels = channels
        self.joint_channels = glimpses * hidden * (len(self.branches) if joint == "concat" else 1)
        self.classifier = Linear(self.joint_channels, sizes.answers)

    def run_branches(self, batch: Batch, question: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Each branch's output and attention."""
        grid = regions = _Source(batch.x, batch.regions)
        if self.reads_grid:
            assert batch.grid is not None and batch.cells is not None
            grid = _Source(batch.grid, batch.cells)
        sources = {"detections": (regions, grid), "grid": (grid, regions)}
        return {name: branch(*sources[name], self.dropout(question)) for name, branch in self.branches.items()}

    def _join_branches(self, outputs: Tensor) -> Tensor:
        """[B, branches, C] -> [B, joint_channels]"""
        if self.joint == "concat":
            return outputs.flatten(1)
        return outputs.sum(1) if self.joint == "sum" else outputs.prod(1)

    def forward(self, batch: Batch) -> Output:
        question = batch.words.last(self.encoder(batch.tokens, batch.sequences))
        outputs = self.run_branches(batch, question)
        joint = self._join_branches(torch.stack([output for output, _ in outputs.values()], dim=1))
        attention = outputs["detections"][1] if "detections" in outputs else None
        return Output(self.classifier(self.dropout(joint)), question, joint, attention)
