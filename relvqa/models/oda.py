"""ODA: Object-Difference Attention (Wu, Liu, Wang and Dong, ACM Multimedia 2018)."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.base import Output, Sizes, VQAModel
from relvqa.models.recipe import Recipe
from relvqa.models.regions import sort_by_position
from relvqa.nn import FC, Dropout, GlimpseProjections, Linear, QuestionEncoder, pool

_OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "difference": torch.sub,
    "sum": torch.add,
    "product": torch.mul,
}


class ODA(VQAModel):
    """Scores a region by its differences from the others.

        x_i = relu(W v_i)        D_i = concat_j (x_i - x_j) * relu(W' q)         a_gi = softmax_i( w_g . dropout(D_i) )
        z = W sum_r (M_r concat_g relu(W_g sum_i a_gi v_i)) * (N_r relu(W'' q))

    j runs over `slots` regions in reading order, cyclically if there are fewer. Without dropout the x_j
    add the same to every score, so the softmax removes them: in evaluation this is a multiplicative attention,
    and is computed as one. Only `relu`, which is not in the paper, gives the comparison an effect there.

    Args:
        channels: The GRU's width.
        hidden: The width of x_i. A glimpse has half of it.
        slots: The number of regions x_j.
        operator: The operation that compares x_i with x_j.
        relu: Rectify the comparison.
        glimpses: The number of maps.
        product: The width of the joint vector.
        rank: The number of products that are summed in it.
        dropout: Before the projections of regions and question, the scores and the classifier.
    """

    recipe = Recipe(
        optimizer="adamw",
        lr=1e-4,
        batch_size=256,
        epochs=100,
        schedule="steps",
        step_decay=0.5 ** (1 / 50_000),
        loss="kl",
        start_at_prior=True,
    )
    small = {"channels": 128, "hidden": 64, "slots": 8, "product": 128, "rank": 2, "word_channels": 64, "dropout": 0.1}

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 2400,
        hidden: int = 310,
        slots: int = 36,
        operator: Literal["difference", "sum", "product"] = "difference",
        relu: bool = False,
        glimpses: int = 4,
        product: int = 510,
        rank: int = 5,
        word_channels: int = 620,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.slots = slots
        self.operator = operator
        self.relu = relu
        self.rank = rank
        self.encoder = QuestionEncoder(sizes.words, word_channels, channels)
        self.dropout = Dropout(dropout)
        self.region = FC(sizes.region_channels, hidden, dropout, weight_norm=False)
        self.guide = FC(channels, hidden, dropout, weight_norm=False)
        self.question = FC(channels, hidden, dropout, weight_norm=False)
        self.score = Linear(slots * hidden, glimpses, bias=False)
        self.glimpses = GlimpseProjections(sizes.region_channels, hidden // 2, glimpses, nn.ReLU)
        self.left = Linear(glimpses * (hidden // 2), rank * product)
        self.right = Linear(hidden, rank * product)
        self.classifier = Linear(product, sizes.answers)
        self.question_channels = channels
        self.joint_channels = product

    def gather_slots(self, x: Tensor, batch: Batch) -> Tensor:
        """The x_j of each image: [B, slots, hidden]."""
        counts = batch.regions.counts.unsqueeze(1)
        first_rows = counts.cumsum(0) - counts
        indices = first_rows + torch.arange(self.slots, device=x.device) % counts
        return nn.functional.embedding(sort_by_position(batch)[indices], x)

    def compare_regions(self, x: Tensor, others: Tensor) -> Tensor:
        compared = _OPERATORS[self.operator](x.unsqueeze(1), others)
        return compared.relu() if self.relu else compared

    def _score_pairs(self, x: Tensor, others: Tensor) -> Tensor:
        return self.score(self.dropout(self.compare_regions(x, others).flatten(1)))

    def compute_scores(self, x: Tensor, guide: Tensor, batch: Batch) -> Tensor:
        """[N, glimpses]"""
        # Multiply x by the guide before forming pairs, which is cheaper.
        guided = x * batch.regions.spread(guide)
        others_cancel = self.operator != "product" and not self.relu and not self.dropout.rate
        if others_cancel:
            return guided @ self.score.weight.unflatten(1, (self.slots, -1)).sum(1).T
        others = self.gather_slots(x if self.operator == "product" else guided, batch)  # a product takes the guide once
        return batch.regions.map_rows(self._score_pairs, self.score.in_features, guided, others)

    def forward(self, batch: Batch) -> Output:
        question = batch.words.last(self.encoder(batch.tokens, batch.sequences))
        scores = self.compute_scores(batch.per_node(self.region(batch.features)), self.guide(question), batch)
        attended, attention = pool(batch.x, scores, batch.regions)
        joint = self.left(self.glimpses(self.dropout(attended))) * self.right(self.question(question))
        joint = joint.unflatten(1, (self.rank, -1)).sum(1)
        return Output(self.classifier(self.dropout(joint)), question, joint, attention)
