"""BUTD, BAN, MUTAN and MLB as standalone models: a GRU, one fusion over the raw regions, and a classifier."""

from relvqa.data.batching.batch import Batch
from relvqa.models.base import FusionFactory, Output, Sizes, VQAModel
from relvqa.models.recipe import LOW_RANK, Recipe
from relvqa.nn import Dropout, FusionInput, QuestionEncoder
from relvqa.nn.linear import remove_weight_norm
from relvqa.nn.text.question import SecondEmbedding


class FusionOnly(VQAModel):
    """z = classifier( fusion(v, question) ), where q is the GRU's last state.

    Args:
        channels: The width of the GRU, and of a fusion without a width option.
        classifier_dropout: Before the classifier's last layer.
        weight_norm: Weight normalization in the fusions of BUTD and BAN, and in their classifier.
    """

    small = {
        "channels": 128,
        "word_channels": 64,
        "second_embedding": "none",
        "classifier_dropout": 0.1,
        "weight_norm": False,
    }
    unused_when = {("fusion", name): ("weight_norm",) for name in ("mutan", "mlb", "mcb", "mfb", "mfh")}
    word_switches = ("second_embedding",)

    def __init__(
        self,
        sizes: Sizes,
        fusion: FusionFactory,
        *,
        channels: int = 1024,
        word_channels: int = 300,
        second_embedding: SecondEmbedding = "none",
        classifier_dropout: float = 0.5,
        weight_norm: bool = True,
    ) -> None:
        super().__init__()
        self.encoder = QuestionEncoder(sizes.words, word_channels, channels, second=second_embedding)
        self.fusion = fusion(sizes.region_channels, channels, channels)
        self.classifier = self.fusion.classifier(sizes.answers, classifier_dropout)
        # Some fusions' classifiers are a bare linear layer.
        has_dropout = any(isinstance(module, Dropout) for module in self.classifier.modules())
        self.dropout = Dropout(0.0 if has_dropout else classifier_dropout)
        if not weight_norm:
            remove_weight_norm(self)
        self.question_channels = channels
        self.joint_channels = self.fusion.out_channels
        self.needs_boxes = self.fusion.needs_boxes

    def forward(self, batch: Batch) -> Output:
        states = self.encoder(batch.tokens, batch.sequences)
        question = batch.words.last(states)
        joint, attention = self.fusion(FusionInput(batch.x, batch.box, batch.regions, states, batch.words, question))
        return Output(self.classifier(self.dropout(joint)), question, joint, attention)


class BUTD(FusionOnly):
    """The usual VQA-CP baseline: Hu, Xiao and Huang's multiplicative variant of Up-Down."""

    default_fusion = "butd"
    recipe = Recipe(glove=True)


class BAN(FusionOnly):
    """Bilinear Attention Networks (Kim, Jun and Zhang, NeurIPS 2018)."""

    default_fusion = "ban"
    paper = {"channels": 1280, "second_embedding": "tfidf"}
    fusion_defaults = {"glimpses": 8}
    recipe = Recipe(batch_size=256, epochs=13, warmup=(0.25, 0.5, 0.75), milestones=(10, 12), decay=0.25, glove=True)


class MUTAN(FusionOnly):
    """MUTAN (Ben-younes, Cadène, Cord and Thome, ICCV 2017), with a GRU of skip-thought's size."""

    default_fusion = "mutan"
    made_for_grids = True
    paper = {"channels": 2400, "word_channels": 620}
    small = FusionOnly.small | {"classifier_dropout": 0.0}
    fusion_defaults = {
        "hidden": 310,
        "product": 510,
        "rank": 5,
        "glimpse_channels": 310,
        "head_channels": 0,
        "activation": "tanh",
        "dropout": 0.5,
    }
    recipe = Recipe(optimizer="adamw", lr=1e-4, clip=None, batch_size=128, epochs=100, loss="ce")


class MLB(FusionOnly):
    """Hadamard Product for Low-rank Bilinear Pooling (Kim et al., ICLR 2017), with a GRU of skip-thought's size."""

    default_fusion = "mlb"
    made_for_grids = True
    paper = MUTAN.paper
    recipe = LOW_RANK
