"""How a model is trained: optimizer, schedule and loss."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

Loss = Literal["bce", "softmax", "ce", "kl", "margin", "likelihood", "ranking"]
_Positive = Annotated[int, Meta(gt=0)]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model is trained. `--recipe.NAME` changes any field.

    Schedules, as factors of `lr`:
        epochs  `warmup` in the first epochs, then 1, times `decay` after each epoch in `milestones`
        steps   from `warmup[0]` to 1 over `warmup_steps`, times `decay` after each step in `milestones`,
                and times `step_decay` at every step
        cosine  up to 1 over the first twentieth of the run, then half a cosine down to 0

    Losses, each summed over answers:
        bce      sigmoid outputs against the soft scores
        softmax  cross-entropy weighted by the soft scores
        ce       cross-entropy against the majority answer
        kl       divergence from the annotators' distribution

    Over a question's choices, of which p is correct:
        margin      max_n ( score_n - score_p + f_p - f_n ), where f is the fraction of annotators who gave an answer
        likelihood  -score_p, for scores that are log-likelihoods

    Over a batch of images and their sentences:
        ranking  max(0, margin - S(matching pair) + S(other pair)), in both directions, for the chosen `negatives`
    """

    optimizer: Literal["adamax", "adamw", "muon", "adadelta", "rmsprop", "sgd"] = "adamax"
    lr: Annotated[float, Meta(gt=0)] = 2e-3
    betas: tuple[float, float] = (0.9, 0.999)  # the first is also SGD's momentum
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip: float | None = 0.25
    # What `clip` bounds: the norm of the whole gradient, the norm of each parameter's, or each entry.
    clip_by: Literal["norm", "tensor", "value"] = "norm"
    batch_size: _Positive = 512
    epochs: _Positive = 15
    steps: _Positive | None = None  # where the recipe counts steps instead of epochs
    schedule: Literal["epochs", "steps", "cosine"] = "epochs"
    warmup: tuple[float, ...] = ()
    warmup_steps: int = 0
    milestones: tuple[int, ...] = ()
    decay: float = 0.5
    step_decay: float = 1.0
    loss: Loss = "bce"
    margin: float | None = None  # by default 1; for the margin loss, f_p - f_n
    negatives: Literal["random", "hardest", "all"] = "random"
    soft_targets: bool = True  # False: only answers with full credit count
    start_at_prior: bool = False  # the output bias starts at the answers' frequencies
    balanced_pairs: bool = False  # keep VQA v2's complementary pairs in one batch
    glove: bool = False  # the paper initializes its word embeddings from GloVe

    def compute_lr(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        """The learning rate at the zero-based `step`."""
        if self.schedule == "cosine":
            warmup_factor = (step + 1) / max(1, total_steps // 20)
            return self.lr * min(warmup_factor, (1 + math.cos(math.pi * step / total_steps)) / 2)
        if self.schedule == "steps":
            start = self.warmup[0] if self.warmup else 1.0
            factor = start + (1 - start) * min(1, step / max(1, self.warmup_steps))
            factor *= self.step_decay**step
            return self.lr * factor * self.decay ** sum(step >= milestone for milestone in self.milestones)
        epoch = step // steps_per_epoch
        factor = self.warmup[epoch] if epoch < len(self.warmup) else 1.0
        return self.lr * factor * self.decay ** sum(epoch >= milestone for milestone in self.milestones)


# One recipe for every model at `--size small`, tuned on tens of thousands of questions.
SMALL = Recipe(
    optimizer="adamw",
    lr=3e-3,
    betas=(0.9, 0.98),
    weight_decay=0.2,
    clip=1.0,
    batch_size=128,
    epochs=24,  # the most; a large dataset gets fewer
    schedule="cosine",
    loss="softmax",
    start_at_prior=True,
)

# What MCAN and MFB share in OpenVQA. That code sums the loss over the batch, and Adam is invariant to the scale.
OPENVQA = Recipe(optimizer="adamw", eps=1e-9, clip=None, batch_size=64, epochs=13, warmup=(0.25, 0.5, 0.75), glove=True)

# MLB's, which Dual-MFA and MLAN also follow. The decaying learning rate is doubled twice.
LOW_RANK = Recipe(
    optimizer="rmsprop",
    lr=3e-4,
    clip=10,
    clip_by="value",
    batch_size=100,
    steps=250_000,
    schedule="steps",
    milestones=(50_000, 100_000),
    decay=2.0,
    step_decay=0.99997592,
    loss="ce",
    start_at_prior=True,  # otherwise RMSprop's first steps saturate the tanh layers to fit the priors
)
