"""RUBi: Reducing Unimodal Biases for Visual Question Answering (Cadène et al., NeurIPS 2019)."""

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Labels
from relvqa.models import Output, Recipe, VQAModel
from relvqa.nn import MLP, Linear
from relvqa.tasks.losses import Objective


class RUBi(Objective):
    """In training, a branch that reads only the question embedding q masks the logits z.

    m = MLP(stop_gradient(q))          loss = CE( z * sigmoid(m) ) + CE( Lin(m) )
    """

    def __init__(self, recipe: Recipe, model: VQAModel, answers: int, types: int) -> None:
        super().__init__(recipe, model, answers, types)
        if self.loss == "bce":
            self.loss = "softmax"
        hidden = min(1024, 2 * model.question_channels)
        self.mask = nn.Sequential(Linear(model.question_channels, hidden), nn.ReLU(), MLP(hidden, hidden, answers))
        self.question_head = Linear(answers, answers)

    @torch.no_grad()
    def start_at_prior(self, model: VQAModel, mean_targets: Tensor) -> None:
        """Shift the biases to be nonnegative, since the mask would increase a negative logit."""
        prior = mean_targets.clamp(min=1e-6)
        self.question_head.bias.copy_(prior.log())
        model.set_output_bias((prior / prior.min()).log())

    def compute_losses(self, output: Output, labels: Labels) -> tuple[Tensor, Tensor]:
        """The losses of the masked model and of the question-only branch, each [B]."""
        mask = self.mask(output.question.detach())
        return self.plain(output.logits * mask.sigmoid(), labels), self.plain(self.question_head(mask), labels)

    def forward(self, output: Output, labels: Labels) -> Tensor:
        masked_loss, question_loss = self.compute_losses(output, labels)
        return masked_loss + question_loss
