"""Pythia v0.1 (Jiang, Natarajan, Chen, Rohrbach, Batra and Parikh, 2018)."""

import torch
from torch import nn

from relvqa.data.batching.batch import Batch
from relvqa.data.initialization import InitializationData
from relvqa.models.base import Output, Sizes, VQAModel
from relvqa.models.recipe import Recipe
from relvqa.nn import FC, MLP, AttentionPool, Linear, QuestionEncoder, TopDownAttention
from relvqa.nn.text.recurrent import Cell


class Pythia(VQAModel):
    """Up-Down, made wider, with attention on the words and on a grid.

        q   = two glimpses of attention over the RNN's states
        v_i = relu(W_7 v_i)                          the detector's last layer, fine-tuned at 0.1 of the learning rate
        J   = FC([attended regions; attended grid]) * FC(q)
        z   = Lin(FC_300(J)) + Lin(FC_5000(J))

    Args:
        channels: The width of the attentions, the joint vector and the second head.
        question_channels: The RNN's width.
        pool_channels: The width of the MLP that scores the words.
        word_channels: The width of a word's embedding, and of the first head.
        cell: The paper has a GRU, and its released code an LSTM.
        weight_norm: Weight normalization in every FC.
        tune_detector: False drops W_7.
        grid: Also attend over the grid, where the data has one.
    """

    recipe = Recipe(
        lr=0.01,
        steps=12_000,
        schedule="steps",
        warmup=(0.2,),
        warmup_steps=1000,
        milestones=(5000, 7000, 9000, 11_000),
        decay=0.1,
        glove=True,
    )
    small = {"channels": 128, "question_channels": 128, "pool_channels": 64, "word_channels": 64, "weight_norm": False}
    word_switches = ("cell",)

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 5000,
        question_channels: int = 1024,
        pool_channels: int = 512,
        word_channels: int = 300,
        cell: Cell = "gru",
        weight_norm: bool = True,
        tune_detector: bool = True,
        grid: bool = True,
    ) -> None:
        super().__init__()
        self.encoder = QuestionEncoder(sizes.words, word_channels, question_channels, cell)
        self.pool = AttentionPool(MLP(question_channels, pool_channels, 2))
        self.question_channels = 2 * question_channels
        self.joint_channels = channels
        self.detector = Linear(sizes.region_channels, sizes.region_channels) if tune_detector else None
        if self.detector is not None:
            self.starting_files = ("detector_layer",)
            nn.init.eye_(self.detector.weight)
            nn.init.zeros_(self.detector.bias)

        self.reads_grid = grid and sizes.grid_channels > 0
        sources = [sizes.region_channels, sizes.grid_channels] if self.reads_grid else [sizes.region_channels]
        self.attentions = nn.ModuleList(
            TopDownAttention(width, self.question_channels, channels, 0.0, weight_norm) for width in sources
        )
        self.image = FC(sum(sources), channels, weight_norm=weight_norm)
        self.question = FC(self.question_channels, channels, weight_norm=weight_norm)

        def create_head(width: int) -> nn.Module:
            return nn.Sequential(FC(channels, width, weight_norm=weight_norm), Linear(width, sizes.answers))

        self.text_head = create_head(word_channels)
        self.image_head = create_head(channels)

    def initialise(self, pretrained: InitializationData) -> None:
        super().initialise(pretrained)
        if self.detector is not None:
            pretrained.load_detector_layer(self.detector)

    def get_classifier(self) -> nn.Module:
        return nn.ModuleList([self.text_head, self.image_head])

    def rate_factors(self) -> dict[str, float]:
        return {"detector.weight": 0.1, "detector.bias": 0.1}

    def forward(self, batch: Batch) -> Output:
        question, word_attention = self.pool(self.encoder(batch.tokens, batch.sequences), batch.words)
        x = batch.x if self.detector is None else batch.per_node(self.detector(batch.features).relu())
        attended, attention = self.attentions[0](x, question, batch.regions)
        if self.reads_grid:
            attended_grid, _ = self.attentions[1](batch.grid, question, batch.cells)
            attended = torch.cat([attended, attended_grid], dim=1)
        joint = self.image(attended) * self.question(question)
        return Output(self.text_head(joint) + self.image_head(joint), question, joint, attention, word_attention)
