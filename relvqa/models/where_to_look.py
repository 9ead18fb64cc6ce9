"""Where To Look: Focus Regions for Visual Question Answering (Shih, Singh and Hoiem, CVPR 2016)."""

from typing import Literal

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.data.initialization import InitializationData
from relvqa.models.base import NO_CHOICE, Output, Sizes, VQAModel
from relvqa.models.recipe import Recipe
from relvqa.models.word_vectors import copy_nonzero_rows
from relvqa.nn import MLP, Linear, Segments, WordEmbedding
from relvqa.nn.axes import Axes, Axis
from relvqa.utils.packing import promote_to_float32

_SHORTLIST = 18  # as many as VQA's multiple-choice questions have


class WhereToLook(VQAModel):
    """Scores each candidate answer with its own attention over the regions.

        t = MLP([the mean embedding of each bin of question words; the candidate's])
        a_i = softmax_i( (W v_i) . (W' t) )          score = MLP( relu(BatchNorm( W'' [sum_i a_i v_i; t] )) )

    Open-ended questions have no candidates. There a question-only classifier selects a shortlist, and
    the scores are added to its logits.

    Args:
        channels: The width of the text's first layer and of the joint vector.
        text_channels: The width of t.
        hidden: The width of the attention's keys and queries.
        attention: `uniform` takes the mean of the regions, and `text-only` leaves them out.
        bins: The number of groups that the question's words are averaged in.
        shortlist: The number of answers that are scored, for open-ended questions.
    """

    recipe = Recipe(
        optimizer="sgd",
        lr=1e-3,
        weight_decay=5e-4,
        clip=None,
        batch_size=50,
        epochs=41,
        warmup=(0.1,),
        milestones=tuple(range(2, 41)),
        decay=0.01 ** (1 / 39),
        loss="softmax",
    )
    small = {"channels": 96, "text_channels": 96, "hidden": 64, "word_channels": 64}
    unused_when = {("attention", "uniform"): ("hidden",), ("attention", "text-only"): ("hidden",)}
    tasks = "open", "choice"
    choice_loss = "margin"
    capturable = False  # padding examples would change the batch statistics

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 2048,
        text_channels: int = 1024,
        hidden: int = 900,
        attention: Literal["learned", "uniform", "text-only"] = "learned",
        bins: int = 2,
        shortlist: int = _SHORTLIST,
        word_channels: int = 300,
    ) -> None:
        super().__init__()
        if sizes.task == "choice" and shortlist != _SHORTLIST:
            raise ValueError("shortlist does nothing when the questions have choices")
        self.bins = bins
        self.uses_image = attention != "text-only"
        self.shortlist = min(shortlist, sizes.answers)
        self.question_channels = bins * word_channels
        self.joint_channels = channels
        hidden_channels = channels * 3 // 4
        self.embedding = WordEmbedding(sizes.words, word_channels)
        self.question = Linear(self.question_channels, channels)
        self.candidate = Linear(word_channels, channels)
        self.text = nn.Sequential(nn.ReLU(), MLP(channels, hidden_channels, text_channels), nn.ReLU())
        self.key = Linear(sizes.region_channels, hidden, bias=False) if attention == "learned" else None
        if self.key is not None:
            self.query = Linear(text_channels, hidden)
        image_channels = sizes.region_channels if self.uses_image else 0
        self.join = Linear(image_channels + text_channels, channels, bias=False)
        self.norm = nn.BatchNorm1d(channels)
        self.score = MLP(channels, hidden_channels, 1)
        self.answers = nn.Embedding(sizes.answers, word_channels) if sizes.task == "open" else None
        if self.answers is not None:
            self.question_classifier = MLP(self.question_channels, channels, sizes.answers)

    def initialise(self, pretrained: InitializationData) -> None:
        super().initialise(pretrained)
        vectors = pretrained.compute_answer_vectors()
        if self.answers is not None and vectors is not None:
            copy_nonzero_rows(self.answers.weight, vectors)

    def get_classifier(self) -> nn.Module:
        return self.score if self.answers is None else nn.ModuleList([self.score, self.question_classifier])

    def named_axes(self) -> Axes:
        return {**super().named_axes(), "answers.weight": Axis("answers")}

    def rate_factors(self) -> dict[str, float]:
        return dict.fromkeys(("key.weight", "query.weight", "query.bias"), 0.5)

    def _embed_bins(self, batch: Batch, bins: Tensor | None) -> Tensor:
        """[B, bins * word_channels]: the mean embedding of each bin's words."""
        if bins is None:
            bins = (batch.words.position >= 2).long().clamp(max=self.bins - 1)
        membership = nn.functional.one_hot(bins, self.bins).unsqueeze(2)
        sums = batch.words.sum(membership * self.embedding(batch.tokens, batch.sequences).unsqueeze(1))
        return (sums / batch.words.sum(membership).clamp(min=1)).flatten(1)

    def score_candidates(
        self, batch: Batch, question: Tensor, candidates: Tensor, segments: Segments
    ) -> tuple[Tensor, ...]:
        """Each candidate's score [K] and joint vector [K, channels], and the maps [N, max candidates]."""
        regions = batch.regions
        text = self.text(segments.spread(self.question(question)) + self.candidate(candidates))
        scores = text.new_zeros(len(regions.batch), segments.width)
        if self.key is not None:
            keys = regions.to_dense(batch.per_node(self.key(batch.features)))
            scores = regions.from_dense(keys @ segments.to_dense(self.query(text)).mT)
        maps = regions.softmax(scores)
        if self.uses_image:
            attended = segments.from_dense(regions.to_dense(maps).mT @ regions.to_dense(batch.x))
            text = torch.cat([attended, text], dim=1)
        joint = self.norm(promote_to_float32(self.join(text))).relu()
        return promote_to_float32(self.score(joint)).squeeze(1), joint, maps

    def forward(self, batch: Batch, bins: Tensor | None = None) -> Output:
        """`bins` [W] is each word's bin, such as from a parser. By default: the first two words, and the rest."""
        question = self._embed_bins(batch, bins)
        if self.answers is None:
            assert batch.choices is not None
            segments = batch.choices.segments
            sequences = batch.choices.sequences
            candidates = sequences.segments.mean(self.embedding(batch.choices.tokens, sequences))
            scores, joint, maps = self.score_candidates(batch, question, candidates, segments)
            logits = ranked = segments.to_dense(scores, NO_CHOICE)
        else:
            prior_logits = promote_to_float32(self.question_classifier(question))
            top_answers = prior_logits.topk(self.shortlist).indices
            segments = Segments.from_uniform_count(len(prior_logits), self.shortlist, prior_logits.device)
            scores, joint, maps = self.score_candidates(batch, question, self.answers(top_answers.flatten()), segments)
            logits = prior_logits.scatter_add(1, top_answers, scores.view_as(top_answers))
            ranked = logits.gather(1, top_answers)
        best = batch.regions.spread(ranked.argmax(1, keepdim=True))
        return Output(logits, question, segments.mean(joint), maps.gather(1, best) if self.uses_image else None)
