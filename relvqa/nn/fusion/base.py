"""The interface of a fusion."""

from dataclasses import dataclass

from torch import Tensor, nn

from relvqa.nn.linear import MLP
from relvqa.utils.packing import Segments


@dataclass
class FusionInput:
    """A batch's regions and words, as packed rows, and a vector for each question."""

    x: Tensor  # [N, region_channels]
    box: Tensor | None  # [N, 4]
    regions: Segments
    states: Tensor  # [W, question_channels], one for each word
    words: Segments
    question: Tensor  # [B, question_channels]


class Fusion(nn.Module):
    """Combines the regions and the question into one vector.

    A subclass is built as `cls(region_channels, question_channels, channels, **options)` and sets
    `out_channels`. `forward` returns the joint vector [B, out_channels] and attention over regions [N, G].
    """

    out_channels: int
    paper: dict[str, object] = {}  # the paper's options, where they differ from a shared constructor's defaults
    small: dict[str, object] = {}  # options at `--size small`
    needs_boxes = False
    reads_question_vector = True  # False where only the word states are read

    def forward(self, inputs: FusionInput) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def classifier(self, answers: int, dropout: float) -> nn.Module:
        """z = WN(dropout(FC(J))), unless a subclass overrides it with its paper's classifier."""
        return MLP(self.out_channels, 2 * self.out_channels, answers, dropout, weight_norm=True)
