"""HieCoAtt: Hierarchical Question-Image Co-Attention (Lu, Yang, Batra and Parikh, NeurIPS 2016)."""

from typing import Literal

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.base import Output, Sizes, VQAModel
from relvqa.models.recipe import Recipe
from relvqa.nn import Dropout, Linear, RecurrentStack, WordConvolutions, WordEmbedding, pool
from relvqa.nn.co_attention import AlternatingCoAttention, ParallelCoAttention

_LEVELS = "word", "phrase", "sentence"


class HieCoAtt(VQAModel):
    """Co-attention on the question's words, its phrases and the whole sentence.

        word = tanh(embedding)        phrase = tanh(max over n of conv_n(word))        sentence = LSTM(phrase)
        At each level, co-attention gives q^ and v^, and f <- tanh( W [q^ + v^; f] )         z = W f

    Args:
        channels: The width of every level.
        form: Whether the two sides attend alternately or in parallel.
        uniform: The level or the side whose attention is replaced by a mean, as in the paper's ablations.
        convolutions: False uses the words as the phrases.
        layers: The LSTM's depth.
        dropout: On words and phrases, in the attentions, and before each join and the classifier.
    """

    recipe = Recipe(
        optimizer="rmsprop",
        lr=4e-4,
        clip=None,
        batch_size=300,
        epochs=30,
        schedule="steps",
        step_decay=0.1 ** (1 / 360_000),
        loss="ce",
    )
    small = {"channels": 96, "layers": 1, "word_channels": 96, "dropout": 0.0}
    made_for_grids = True

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 512,
        form: Literal["alternating", "parallel"] = "alternating",
        uniform: Literal["nothing", "word", "phrase", "sentence", "image", "question"] = "nothing",
        convolutions: bool = True,
        layers: int = 2,
        word_channels: int = 512,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.uniform = uniform
        self.dropout = Dropout(dropout)
        self.embedding = WordEmbedding(sizes.words, word_channels)
        self.word = nn.Identity() if word_channels == channels else Linear(word_channels, channels)
        self.convolutions = WordConvolutions(channels, [channels] * 3) if convolutions else None
        self.recurrent = RecurrentStack(channels, channels, "lstm", layers)
        self.region = Linear(sizes.region_channels, channels)
        layer_class = AlternatingCoAttention if form == "alternating" else ParallelCoAttention
        self.co_attentions = nn.ModuleList(layer_class(channels, dropout) for _ in _LEVELS)
        self.joins = nn.ModuleList(
            [Linear(channels, channels), Linear(2 * channels, channels), Linear(2 * channels, 2 * channels)]
        )
        self.classifier = Linear(2 * channels, sizes.answers)
        self.question_channels = channels
        self.joint_channels = 2 * channels

    def encode_levels(self, batch: Batch) -> list[Tensor]:
        """Words, phrases and the sentence, each [W, channels]."""
        phrase = word = self.dropout(self.word(self.embedding(batch.tokens, batch.sequences)).tanh())
        if self.convolutions is not None:
            phrase = self.dropout(torch.stack(self.convolutions(word, batch.words)).amax(0).tanh())
        return [word, phrase, self.recurrent(phrase, batch.sequences)[-1]]

    def _ablate_scores(self, scores: Tensor, level: str, side: str) -> Tensor:
        """The scores are multiplied by zero and not replaced, so that every parameter still gets a gradient."""
        return 0 * scores if self.uniform in (level, side) else scores

    def forward(self, batch: Batch) -> Output:
        x = batch.per_node(self.region(batch.features).tanh())
        levels = self.encode_levels(batch)
        joint = x.new_zeros(batch.regions.size, 0)
        region_maps = []
        word_maps = []
        for name, level, co_attention, join in zip(_LEVELS, levels, self.co_attentions, self.joins, strict=True):
            region_scores, word_scores = co_attention(x, level, batch.regions, batch.words)
            image, region_map = pool(x, self._ablate_scores(region_scores, name, "image"), batch.regions)
            question, word_map = pool(level, self._ablate_scores(word_scores, name, "question"), batch.words)
            joint = join(self.dropout(torch.cat([question + image, joint], dim=1))).tanh()
            region_maps.append(region_map)
            word_maps.append(word_map)
        logits = self.classifier(self.dropout(joint))
        question = batch.words.last(levels[-1])
        return Output(logits, question, joint, torch.cat(region_maps, dim=1), torch.cat(word_maps, dim=1))
