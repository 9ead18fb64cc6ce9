"""MFB and MFH with co-attention (Yu, Yu, Fan and Tao, ICCV 2017; Yu, Yu, Xiang, Fan and Tao, TNNLS 2018)."""

from dataclasses import replace

from relvqa.data.batching.batch import Batch
from relvqa.models.base import FusionFactory, Output, Sizes, VQAModel
from relvqa.models.recipe import OPENVQA
from relvqa.nn import MLP, AttentionPool, Dropout, FusionInput, QuestionEncoder


class MFB(VQAModel):
    """Factorized bilinear pooling, with attention on the words and on the regions.

        q = concat_g sum_t softmax_t( MLP(h_t)_g ) h_t,  with h = LSTM(words)           z = W fusion(v, q)

    Args:
        channels: The LSTM's width.
        question_attention: False makes q the last state.
        glimpses: The number of maps over the words.
        pool_channels: The width of the MLP that scores the words.
        input_dropout: On the word embeddings and the regions' features.
        pool_dropout: In that MLP.
        dropout: On the LSTM's states.
    """

    recipe = replace(OPENVQA, lr=7e-4, betas=(0.9, 0.99), milestones=(6, 12), loss="kl")
    small = {"channels": 128, "pool_channels": 64, "word_channels": 64, "input_dropout": 0.0, "pool_dropout": 0.0}
    unused_when = {("question_attention", False): ("glimpses", "pool_channels", "pool_dropout")}
    default_fusion = "mfb"
    fusion_defaults = {"score_dropout": 0.1}

    def __init__(
        self,
        sizes: Sizes,
        fusion: FusionFactory,
        *,
        channels: int = 1024,
        question_attention: bool = True,
        glimpses: int = 2,
        pool_channels: int = 512,
        word_channels: int = 300,
        input_dropout: float = 0.1,
        pool_dropout: float = 0.1,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.encoder = QuestionEncoder(sizes.words, word_channels, channels, "lstm", input_dropout)
        self.region_dropout = Dropout(input_dropout)
        self.dropout = Dropout(dropout)
        self.pool = AttentionPool(MLP(channels, pool_channels, glimpses, pool_dropout)) if question_attention else None
        self.question_channels = channels * (glimpses if question_attention else 1)
        self.fusion = fusion(sizes.region_channels, self.question_channels, channels)
        if question_attention and not self.fusion.reads_question_vector:
            raise ValueError("this fusion reads the word states and not q; pass --options.question_attention false")
        self.classifier = self.fusion.classifier(sizes.answers, dropout)
        self.joint_channels = self.fusion.out_channels
        self.needs_boxes = self.fusion.needs_boxes

    def forward(self, batch: Batch) -> Output:
        words = batch.words
        states = self.dropout(self.encoder(batch.tokens, batch.sequences))
        question, word_attention = (words.last(states), None) if self.pool is None else self.pool(states, words)
        x = self.region_dropout(batch.x)
        joint, attention = self.fusion(FusionInput(x, batch.box, batch.regions, states, words, question))
        return Output(self.classifier(joint), question, joint, attention, word_attention)


class MFH(MFB):
    """MFB with a last pooling of second order."""

    recipe = replace(MFB.recipe, milestones=(10, 12), decay=0.25)
    default_fusion = "mfh"
