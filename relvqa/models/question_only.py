"""The control that does not use the image."""

from relvqa.data.batching.batch import Batch
from relvqa.models.base import Output, Sizes, VQAModel
from relvqa.models.fusion_only import BUTD
from relvqa.nn import MLP, QuestionEncoder


class QuestionOnly(VQAModel):
    """z = MLP(last state of a GRU)

    Args:
        channels: The GRU's width. The MLP has twice that.
        dropout: In the MLP.
    """

    recipe = BUTD.recipe  # this is BUTD without the image
    small = {"channels": 128, "word_channels": 64, "dropout": 0.1}

    def __init__(self, sizes: Sizes, *, channels: int = 1024, word_channels: int = 300, dropout: float = 0.5) -> None:
        super().__init__()
        self.encoder = QuestionEncoder(sizes.words, word_channels, channels)
        self.classifier = MLP(channels, 2 * channels, sizes.answers, dropout)
        self.question_channels = self.joint_channels = channels

    def forward(self, batch: Batch) -> Output:
        question = batch.words.last(self.encoder(batch.tokens, batch.sequences))
        return Output(self.classifier(question), question, question)
