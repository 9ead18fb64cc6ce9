"""MCB: Multimodal Compact Bilinear Pooling (Fukui, Park, Yang, Rohrbach, Darrell and Rohrbach, EMNLP 2016)."""

import torch

from relvqa.data.batching.batch import Batch
from relvqa.models.base import FusionFactory, Output, Sizes, VQAModel
from relvqa.models.recipe import Recipe
from relvqa.nn import FusionInput, RecurrentStack, WordEmbedding
from relvqa.nn.text.question import SecondEmbedding


class MCB(VQAModel):
    """z = W fusion(v, q), where q is the last states of a stack of LSTMs, concatenated.

    Args:
        channels: The width of each LSTM.
        layers: Their number.
        dropout: On each LSTM's states.
    """

    recipe = Recipe(optimizer="adamw", lr=7e-4, clip=None, batch_size=64, loss="ce", glove=True)
    small = {"channels": 64, "word_channels": 64, "second_embedding": "none", "dropout": 0.0}
    default_fusion = "mcb"
    made_for_grids = True
    word_switches = ("second_embedding",)

    def __init__(
        self,
        sizes: Sizes,
        fusion: FusionFactory,
        *,
        channels: int = 1024,
        layers: int = 2,
        word_channels: int = 300,
        second_embedding: SecondEmbedding = "frozen",
        dropout: float = 0.3,
    ) -> None:
        super().__init__()
        self.embedding = WordEmbedding(sizes.words, word_channels, second_embedding)
        self.recurrent = RecurrentStack(self.embedding.out_channels, channels, "lstm", layers, dropout=dropout)
        self.fusion = fusion(sizes.region_channels, layers * channels, channels)
        self.classifier = self.fusion.classifier(sizes.answers, dropout)
        self.question_channels = layers * channels
        self.joint_channels = self.fusion.out_channels
        self.needs_boxes = self.fusion.needs_boxes

    def forward(self, batch: Batch) -> Output:
        states = torch.cat(self.recurrent(self.embedding(batch.tokens, batch.sequences).tanh(), batch.sequences), dim=1)
        question = batch.words.last(states)
        joint, attention = self.fusion(FusionInput(batch.x, batch.box, batch.regions, states, batch.words, question))
        return Output(self.classifier(joint), question, joint, attention)
