"""SAN: Stacked Attention Networks for Image Question Answering (Yang, He, Gao, Deng and Smola, CVPR 2016)."""

from typing import Literal

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.base import AttentionStep, Output, Sizes, VQAModel
from relvqa.models.recipe import Recipe
from relvqa.nn import Dropout, GuidedAttention, Linear, Recurrent, WordConvolutions, WordEmbedding

_EMBEDDING = "embedding.tables.0.weight"


class SAN(VQAModel):
    """Each attention step refines the query of the next.

        x_i = tanh(W v_i)             u^0 = the LSTM's last state, or max_t tanh(convolutions of widths 1, 2 and 3)
        u^k = u^{k-1} + sum_i softmax_i( w_k . tanh(W_k x_i + W'_k u^{k-1}) ) x_i             z = W u^K

    Args:
        channels: The LSTM's width. The convolutions have a quarter, a half and a half as many filters.
        hidden: The attentions' width.
        steps: K, the number of attention steps.
        encoder: The question encoder.
        embedding_rate: The embeddings' learning rate, as a multiple of the recipe's.
        decay_embedding: Whether weight decay applies to the embeddings.
        dropout: Before the classifier.
    """

    # The authors add 5e-4 |w|^2 to the loss, whose gradient is twice that.
    recipe = Recipe(
        optimizer="sgd", lr=0.05, weight_decay=1e-3, clip=0.1, clip_by="tensor", batch_size=100, epochs=50, loss="ce"
    )
    small = {
        "channels": 128,
        "hidden": 64,
        "word_channels": 64,
        "embedding_rate": 1.0,
        "decay_embedding": True,
        "dropout": 0.0,
    }
    word_switches = "embedding_rate", "decay_embedding"
    made_for_grids = True

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 1024,
        hidden: int = 512,
        steps: int = 2,
        encoder: Literal["lstm", "cnn"] = "lstm",
        word_channels: int = 500,
        embedding_rate: float = 80.0,
        decay_embedding: bool = False,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.embedding_rate = embedding_rate
        self.decay_embedding = decay_embedding
        self.embedding = WordEmbedding(sizes.words, word_channels)
        self.encoder: Recurrent | WordConvolutions
        if encoder == "lstm":
            self.encoder = Recurrent(word_channels, channels, "lstm")
            width = channels
        else:
            filters = channels // 4, channels // 2, channels // 2
            self.encoder = WordConvolutions(word_channels, filters)
            width = sum(filters)
        self.region = Linear(sizes.region_channels, width)
        self.steps = nn.ModuleList(GuidedAttention(width, width, hidden) for _ in range(steps))
        self.classifier = nn.Sequential(Dropout(dropout), Linear(width, sizes.answers))
        self.question_channels = self.joint_channels = width

    def question_readers(self) -> list[nn.Module]:
        return [self.encoder]

    def rate_factors(self) -> dict[str, float]:
        return {_EMBEDDING: self.embedding_rate}

    def undecayed(self) -> set[str]:
        return super().undecayed() if self.decay_embedding else super().undecayed() | {_EMBEDDING}

    def encode_question(self, batch: Batch) -> Tensor:
        """u^0: [B, question_channels]"""
        embedded = self.embedding(batch.tokens, batch.sequences)
        if not isinstance(self.encoder, WordConvolutions):
            return batch.words.last(self.encoder(embedded, batch.sequences))
        return batch.words.max(torch.cat(self.encoder(embedded, batch.words), dim=1)).tanh()

    def forward(self, batch: Batch) -> Output:
        query = question = self.encode_question(batch)
        x = batch.per_node(self.region(batch.features).tanh())
        maps = []
        for step in self.steps:
            attended, weight = step(x, query, batch.regions)
            query = query + attended
            maps.append(weight)
        steps = tuple(AttentionStep(f"Step {column + 1}", column) for column in range(len(maps)))
        return Output(self.classifier(query), question, query, torch.cat(maps, dim=1), steps=steps)
