"""MLAN: Multi-level Attention Networks for Visual Question Answering (Yu, Fu, Mei and Rui, CVPR 2017)."""

from typing import Literal

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.data.initialization import InitializationData
from relvqa.models.base import Output, Sizes, VQAModel
from relvqa.models.recipe import LOW_RANK
from relvqa.models.regions import sort_by_position
from relvqa.nn import Dropout, GuidedAttention, Linear, QuestionEncoder, RecurrentStack
from relvqa.nn.axes import FROM_DATA, Axes
from relvqa.utils.packing import Sequences


class ConceptDetector(nn.Module):
    """p_c = sigmoid(w_c . mean_i v_i + b_c) for some frequent words. It is fitted before training, then fixed."""

    words: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int, concepts: int) -> None:
        super().__init__()
        self.register_buffer("words", torch.arange(concepts))
        self.register_buffer("weight", torch.zeros(concepts, channels))
        self.register_buffer("bias", torch.zeros(concepts))

    def named_axes(self) -> Axes:
        return dict.fromkeys(("words", "weight", "bias"), FROM_DATA)

    def fit(self, words: Tensor, features: Tensor, labels: Tensor, epochs: int = 10) -> None:
        """Logistic regression from `features` [I, C] to `labels` [I, concepts], on standardized features."""
        scale = features.std(correction=0).clamp(min=1e-6)
        mean = features.mean(0)
        weight = nn.Parameter(torch.zeros_like(self.weight))
        bias = nn.Parameter(labels.mean(0).logit(1e-4))
        optimizer = torch.optim.Adam([weight, bias], lr=0.1 * weight.shape[1] ** -0.5)
        for _ in range(epochs):
            for rows in torch.randperm(len(features)).split(256):
                logits = nn.functional.linear((features[rows] - mean) / scale, weight, bias)
                optimizer.zero_grad()
                nn.functional.binary_cross_entropy_with_logits(logits, labels[rows], reduction="sum").backward()
                optimizer.step()
        self.words = words
        self.weight = weight.detach() / scale
        self.bias = bias.detach() - self.weight @ mean

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight, self.bias).sigmoid()


class MLAN(VQAModel):
    """Attention on the concepts that the image shows, and on its regions in context.

        s^ = sum_c p_c sigmoid(q . s_c) s_c              s_c = Lin(the embedding of concept c)
        v^ = sum_i softmax_i( w . (tanh(W q) * tanh(W' x_i)) ) x_i       x = a bidirectional GRU over the cells, summed
        z  = W ( (q + s^) * (q + v^) )

    Args:
        channels: The width of both GRUs and of the joint vector.
        hidden: The visual attention's width.
        concepts: The number of frequent words that are detected.
        branches: Which of s^ and v^ are computed.
        context: False makes x_i a projection of region i alone.
        dropout: Before the classifier.
    """

    recipe = LOW_RANK
    small = {"channels": 128, "hidden": 64, "word_channels": 64, "dropout": 0.1}
    unused_when = {("branches", "visual"): ("concepts",), ("branches", "semantic"): ("hidden", "context")}
    made_for_grids = True

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 1200,
        hidden: int = 512,
        concepts: int = 256,
        branches: Literal["both", "semantic", "visual"] = "both",
        context: bool = True,
        word_channels: int = 620,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        in_channels = sizes.region_channels
        self.branches = branches
        self.embeds_lone_words = branches != "visual"
        self.question_channels = self.joint_channels = channels
        self.encoder = QuestionEncoder(sizes.words, word_channels, channels)
        if branches != "visual":
            self.detector = ConceptDetector(in_channels, min(concepts, sizes.words))
            self.concept = Linear(word_channels, channels)
        if branches != "semantic":
            self.context = RecurrentStack(in_channels, channels, "gru", bidirectional=True) if context else None
            self.region = None if context else Linear(in_channels, channels)
            self.attention = GuidedAttention(channels, channels, hidden, product=True)
        self.classifier = nn.Sequential(Dropout(dropout), Linear(channels, sizes.answers))

    def initialise(self, pretrained: InitializationData) -> None:
        super().initialise(pretrained)
        if self.branches != "visual":
            self.detector.fit(*pretrained.sample_concepts(len(self.detector.words)))

    def encode_regions(self, batch: Batch) -> Tensor:
        """x: [N, channels]"""
        if self.context is None:
            assert self.region is not None
            return batch.per_node(self.region(batch.features).tanh())
        order = sort_by_position(batch)
        (states,) = self.context(batch.x.index_select(0, order), Sequences.from_device_segments(batch.regions))
        return states.unflatten(1, (2, -1)).sum(1).index_select(0, order.argsort())

    def forward(self, batch: Batch, present: Tensor | None = None) -> Output:
        """`present` [B, concepts] replaces the built-in detector's p_c."""
        question = batch.words.last(self.encoder(batch.tokens, batch.sequences))
        semantic = visual = question
        attention = None
        if self.branches != "visual":
            present = self.detector(batch.regions.mean(batch.x)) if present is None else present
            concepts = self.concept(self.encoder.embedding.alone(self.detector.words))
            semantic = question + (present * (question @ concepts.T).sigmoid()) @ concepts
        if self.branches != "semantic":
            attended, attention = self.attention(self.encode_regions(batch), question, batch.regions)
            visual = question + attended
        joint = semantic * visual
        return Output(self.classifier(joint), question, joint, attention)
