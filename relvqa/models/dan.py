"""Dual Attention Networks for Multimodal Reasoning and Matching (Nam, Ha and Kim, CVPR 2017)."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.base import AttentionStep, Matcher, Output, Sizes, VQAModel
from relvqa.models.recipe import SMALL, Recipe
from relvqa.nn import Dropout, GuidedAttention, Linear, RecurrentStack, Segments, WordEmbedding, pool
from relvqa.utils.packing import Sequences, promote_to_float32


class _Pool(nn.Module):
    """sum_i softmax_i( w . (tanh(W x_i) * tanh(W' m)) ) x_i, or the mean. With `project`, tanh(P .) follows."""

    def __init__(self, in_channels: int, channels: int, *, attend: bool, project: bool, dropout: float) -> None:
        super().__init__()
        self.attention = GuidedAttention(in_channels, channels, channels, product=True) if attend else None
        self.out = nn.Sequential(Dropout(dropout), Linear(in_channels, channels), nn.Tanh()) if project else None

    def forward(self, x: Tensor, memory: Tensor | None, segments: Segments) -> tuple[Tensor, Tensor]:
        if self.attention is None:
            attended, weight = pool(x, x.new_zeros(len(x), 1), segments)
        else:
            attended, weight = self.attention(x, memory, segments)
        return attended if self.out is None else self.out(attended), weight


class _DAN(VQAModel):
    """Step 0 takes means. Each of the K steps after it attends over the image, v^k, and over the words, u^k.

    Args:
        channels: The width of the LSTM, the attentions and the memory.
        steps: K.
        visual_attention: False takes the mean of the regions.
        textual_attention: False takes the mean of the words.
        dropout: On the embeddings, the attended regions and the classifier's input.
    """

    recipe = Recipe(
        optimizer="sgd",
        lr=0.1,
        weight_decay=5e-4,
        clip=0.1,
        clip_by="value",
        batch_size=128,
        epochs=60,
        milestones=(30,),
        decay=0.1,
        loss="ce",
    )
    small = {"channels": 128, "word_channels": 64, "dropout": 0.0}
    made_for_grids = True

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 512,
        steps: int = 2,
        visual_attention: bool = True,
        textual_attention: bool = True,
        word_channels: int = 512,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.embedding = WordEmbedding(sizes.words, word_channels)
        self.dropout = Dropout(dropout)
        self.recurrent = RecurrentStack(word_channels, channels, "lstm", bidirectional=True)
        self.visual = nn.ModuleList(
            _Pool(sizes.region_channels, channels, attend=step > 0 and visual_attention, project=True, dropout=dropout)
            for step in range(steps + 1)
        )
        self.textual = nn.ModuleList(
            _Pool(channels, channels, attend=step > 0 and textual_attention, project=False, dropout=dropout)
            for step in range(steps + 1)
        )
        self.question_channels = self.joint_channels = channels if sizes.task == "open" else (steps + 1) * channels
        if sizes.task == "open":
            self.classifier = Linear(channels, sizes.answers)

    def encode_words(self, tokens: Tensor, sequences: Sequences) -> Tensor:
        """[W, channels]: the mean of the LSTM's two directions."""
        (states,) = self.recurrent(self.dropout(self.embedding(tokens, sequences)), sequences)
        return states.unflatten(1, (2, -1)).mean(1)


class ReasoningDAN(_DAN):
    """One memory guides both attentions:  m^0 = v^0 * u^0        m^k = m^{k-1} + v^k * u^k        z = W m^K"""

    def forward(self, batch: Batch) -> Output:
        x = batch.x
        states = self.encode_words(batch.tokens, batch.sequences)
        memory = states.new_zeros(())
        region_maps = []
        word_maps = []
        for visual, textual in zip(self.visual, self.textual, strict=True):
            image, region_map = visual(x, memory, batch.regions)
            text, word_map = textual(states, memory, batch.words)
            memory = memory + image * text
            region_maps.append(region_map)
            word_maps.append(word_map)
        logits = self.classifier(self.dropout(memory))
        attention = torch.cat(region_maps[1:], dim=1)
        word_attention = torch.cat(word_maps[1:], dim=1)
        steps = tuple(AttentionStep(f"Step {column + 1}", column, column) for column in range(len(word_maps) - 1))
        return Output(logits, batch.words.mean(states), memory, attention, word_attention, steps=steps)


class MatchingDAN(_DAN, Matcher):
    """Each side has its own memory, the sum of its attended vectors:  S = [v^0; ..; v^K] . [u^0; ..; u^K]"""

    recipe = replace(_DAN.recipe, loss="ranking", margin=100.0)
    small_recipe = replace(SMALL, lr=1e-3, epochs=18, loss="ranking", margin=10.0, negatives="all")
    small = _DAN.small | {"dropout": 0.2}

    @staticmethod
    def _run_steps(layers: nn.ModuleList, x: Tensor, segments: Segments) -> Tensor:
        vectors: list[Tensor] = []
        for layer in layers:
            memory = sum(vectors) if vectors else None
            attended, _ = layer(x, memory, segments)
            vectors.append(promote_to_float32(attended))
        return torch.cat(vectors, dim=1)

    def embed_images(self, batch: Batch) -> Tensor:
        return self._run_steps(self.visual, batch.x, batch.regions)

    def embed_sentences(self, tokens: Tensor, sequences: Sequences) -> Tensor:
        return self._run_steps(self.textual, self.encode_words(tokens, sequences), sequences.segments)
