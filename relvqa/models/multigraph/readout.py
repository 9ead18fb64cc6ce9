"""From the region states to the joint vector and the answer logits."""

import torch
from torch import Tensor, nn

from relvqa.nn import MLP, Linear, Segments, pool
from relvqa.nn.axes import FROM_DATA, Axes, Axis
from relvqa.nn.counter import soft_one_hot
from relvqa.nn.word_grounding import GroundingOutput
from relvqa.utils.packing import promote_to_float32

QUERY_COUNT = 3  # one for each of the first two phrases, and one for regions that the question does not mention
_MAX_COUNT = 10


class Readout(nn.Module):
    """For each query, softmax attention to describe a region, and a sigmoid-gated sum to count regions.

    Shapes:
        x [N, C], queries: each [B, C], question [B, C], log_fits [N, phrases],
        bias [N, 2], added to the last query's attention and count scores -> [B, 2 C], attention [N, QUERY_COUNT]
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.queries = nn.ModuleList(Linear(channels, channels) for _ in range(QUERY_COUNT))
        self.scorers = nn.ModuleList(MLP(channels, channels // 2, 2) for _ in range(QUERY_COUNT))
        self.modulate = Linear(channels, 6 * channels)
        self.feature_projection = Linear(6 * channels, 2 * channels)
        self.count_projection = Linear(QUERY_COUNT * (_MAX_COUNT + 1), 2 * channels)
        nn.init.normal_(self.count_projection.weight, std=0.5)

    def forward(
        self,
        x: Tensor,
        queries: list[Tensor],
        question: Tensor,
        log_fits: Tensor,
        regions: Segments,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        x = self.norm(x)
        log_fits = nn.functional.pad(log_fits[:, : QUERY_COUNT - 1], (0, 1))  # every region fits the last query
        branches = zip(self.scorers, self.queries, queries, strict=True)
        scores = [scorer(x * (1 + regions.spread(project(query)))) for scorer, project, query in branches]
        if bias is not None:
            scores[-1] = scores[-1] + bias
        attention_scores, count_scores = promote_to_float32(torch.stack(scores, dim=2)).unbind(1)
        attended, attention = pool(x, attention_scores + log_fits, regions)
        first, second, _ = attended.chunk(QUERY_COUNT, dim=1)
        gates = count_scores.sigmoid() * log_fits.exp()
        sums = [regions.sum(gates[:, index : index + 1] * x).asinh() for index in (0, QUERY_COUNT - 1)]
        # The product compares the regions of the two phrases.
        features = torch.cat([attended, first * second, *sums], dim=1) * (1 + self.modulate(question))
        counts = soft_one_hot(regions.sum(gates), _MAX_COUNT).flatten(1)
        return self.feature_projection(features) + self.count_projection(counts), attention


class AnswerEmbeddingHead(nn.Module):
    """( W J + sigmoid(w . J) r ) . n_a / sqrt(C), for the attended region r and the embedding n_a of answer a's word.

    A word occurs in questions far more often than as an answer, so questions train n_a.
    """

    words: Tensor

    def __init__(self, joint_channels: int, channels: int, answers: int) -> None:
        super().__init__()
        self.query = Linear(joint_channels, channels)
        self.gate = Linear(joint_channels, 1)
        self.register_buffer("words", torch.zeros(answers, dtype=torch.long))

    def named_axes(self) -> Axes:
        return {"words": FROM_DATA}

    def forward(self, joint: Tensor, region: Tensor, embeddings: Tensor) -> Tensor:
        return (self.query(joint) + self.gate(joint).sigmoid() * region) @ embeddings.T * embeddings.shape[1] ** -0.5


class PhraseScoreHead(nn.Module):
    """Projects three statistics of each phrase: its relation score, its best region's fit, and its region count.

    The first phrase's relation score is initialized as evidence for "yes" and against "no", so that relations are
    learned before the model overfits.

    Shapes: `GroundingOutput` -> joint vector term [B, joint_channels], logit term [B, answers]
    """

    def __init__(self, phrases: int, joint_channels: int, answers: int) -> None:
        super().__init__()
        self.joint = Linear(3 * phrases, joint_channels)
        nn.init.normal_(self.joint.weight, std=0.2)
        self.answers = Linear(3 * phrases, answers, bias=False, init_scale=0)

    def named_axes(self) -> Axes:
        return {"answers.weight": Axis("answers")}

    @torch.no_grad()
    def init_boolean_answers(self, answers: list[str]) -> None:
        booleans = ("1", "0") if set(answers) == {"1", "0"} else ("yes", "no")  # among others, 1 and 0 are counts
        for answer, weight in zip(booleans, (0.5, -0.5), strict=True):
            if answer in answers:
                self.answers.weight[answers.index(answer), 0] = weight

    def forward(self, grounding: GroundingOutput, regions: Segments) -> tuple[Tensor, Tensor]:
        best_fit = regions.max(grounding.log_fits)
        count = regions.sum(grounding.log_fits.exp())
        statistics = torch.cat([grounding.support, best_fit + 1, count / 2], dim=1).asinh()
        return self.joint(statistics), self.answers(statistics)
