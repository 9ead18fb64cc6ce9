"""DCN: Dense Symmetric Co-Attention for Visual Question Answering (Nguyen and Okatani, CVPR 2018)."""

from typing import Literal

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.base import Output, Sizes, VQAModel
from relvqa.models.recipe import Recipe
from relvqa.nn import MLP, DenseCoAttention, Linear, RecurrentStack, Segments, WordEmbedding
from relvqa.utils.packing import promote_to_float32


class _Summary(nn.Module):
    """sum_i ( mean_g softmax_i(MLP(x_i))_g ) x_i, or with no glimpses the mean."""

    def __init__(self, channels: int, glimpses: int | None) -> None:
        super().__init__()
        self.score = MLP(channels, channels // 2, glimpses) if glimpses else None

    def forward(self, x: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        weight = segments.softmax(x.new_zeros(len(x), 1) if self.score is None else self.score(x))
        return segments.sum(weight.mean(1, keepdim=True) * x), weight


class DCN(VQAModel):
    """Every word attends to the regions and every region to the words, by one affinity matrix.

        Q = Lin([biLSTM(words); embedding])        V = l2(Lin(v))        then layers of `DenseCoAttention`
        z = MLP([summary(Q); summary'(V)]), or of their sum

    Args:
        channels: The width of Q and V.
        layers: The number of co-attention layers.
        heads: The number of affinity matrices in a layer, whose maps are averaged.
        nowhere: The number of learned "nowhere to attend" rows, which absorb attention weight; None for no such rows.
        updated: Which sides a layer changes.
        glimpses: The number of maps in a summary; None for a plain mean.
        head: How the two summaries are joined.
        recurrent_layers: The LSTM's depth.
        gain: The norm of each row of V before the first layer.
        dropout: In the layers and the classifier. The LSTM has a third of it.
    """

    recipe = Recipe(
        optimizer="adamw",
        lr=1e-3,
        weight_decay=1e-4,
        clip=None,
        batch_size=320,
        epochs=21,
        milestones=(7, 14),
        glove=True,
    )
    small = {"channels": 96, "layers": 2, "recurrent_layers": 1, "word_channels": 64, "gain": 8.0, "dropout": 0.1}
    made_for_grids = True

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 1024,
        layers: int = 3,
        heads: int = 4,
        nowhere: int | None = 3,
        updated: Literal["both", "image", "question"] = "both",
        glimpses: int | None = 4,
        head: Literal["concat", "sum"] = "concat",
        recurrent_layers: int = 2,
        word_channels: int = 300,
        gain: float = 1.0,
        dropout: float = 0.3,
    ) -> None:
        super().__init__()
        self.concatenates = head == "concat"
        self.gain = gain
        half = channels // 2
        self.embedding = WordEmbedding(sizes.words, word_channels)
        self.recurrent = RecurrentStack(
            word_channels, half, "lstm", recurrent_layers, bidirectional=True, dropout=dropout / 3
        )
        self.word = Linear(2 * half + word_channels, channels)
        self.region = Linear(sizes.region_channels, channels)
        sides = updated != "question", updated != "image"
        self.layers = nn.ModuleList(
            DenseCoAttention(channels, heads, nowhere or 0, dropout, sides) for _ in range(layers)
        )
        self.region_summary = _Summary(channels, glimpses)
        self.word_summary = _Summary(channels, glimpses)
        self.question_channels = channels
        self.joint_channels = 2 * channels if self.concatenates else channels
        self.classifier = MLP(self.joint_channels, 2 * channels, sizes.answers, dropout)

    def forward(self, batch: Batch) -> Output:
        embedded = self.embedding(batch.tokens, batch.sequences)
        states = self.recurrent(embedded, batch.sequences)[-1]
        q = words = promote_to_float32(self.word(torch.cat([states, embedded], dim=1)))
        v = batch.per_node(self.gain * nn.functional.normalize(promote_to_float32(self.region(batch.features))))
        for layer in self.layers:
            v, q = layer(v, q, batch.regions, batch.words)
        image, attention = self.region_summary(v, batch.regions)
        question, word_attention = self.word_summary(q, batch.words)
        joint = torch.cat([question, image], dim=1) if self.concatenates else question + image
        return Output(self.classifier(joint), batch.words.mean(words), joint, attention, word_attention)
