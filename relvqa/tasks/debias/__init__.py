"""Losses against language priors. Each works with any model, and none needs a question's type to predict."""

from relvqa.tasks.debias.learned_mixin import LearnedMixin, LearnedMixinH
from relvqa.tasks.debias.rmlvqa import RMLVQA
from relvqa.tasks.debias.rubi import RUBi
from relvqa.tasks.losses import Objective

OBJECTIVES: dict[str, type[Objective]] = {
    "none": Objective,
    "rubi": RUBi,
    "lm": LearnedMixin,
    "lmh": LearnedMixinH,
    "rmlvqa": RMLVQA,
}
