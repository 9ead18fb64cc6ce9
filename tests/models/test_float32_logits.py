"""Under bf16 autocast, evaluation computes no term of the logits in bf16."""

import pytest
import torch
from support import collate_samples, random_samples
from torch.utils._python_dispatch import TorchDispatchMode

from relvqa.data.text_side import TextSide, TextSpace
from relvqa.models import MODELS, Sizes
from relvqa.models.float32_logits import forward_with_float32_logits
from relvqa.models.registry import ModelSpec
from relvqa.nn import hash_terms

ANSWER_COUNT = 131  # no other dimension has this size
BATCH_SIZE = 3
TEXT_SIDE = TextSide(TextSpace("detector", "", 0, 4), TextSpace("backbone", "", 6, 4))
CASES = [(name, {}) for name, model in MODELS.items() if "open" in model.tasks]
CASES += [("multigraph", {"named": True}), ("multigraph", {"text_side": TEXT_SIDE})]


class LogitTypeRecorder(TorchDispatchMode):
    """Collects the dtype of each tensor that has the logits' shape."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if is_float and result.shape == (BATCH_SIZE, ANSWER_COUNT):
            self.dtypes.add(result.dtype)
        return result


@pytest.mark.parametrize(("name", "sizes"), CASES)
@torch.no_grad()
def test_every_term_of_the_logits_is_float32(name, sizes):
    model = (
        ModelSpec.from_options(name, "small", None, None, {}, {})
        .build_model(Sizes(20, ANSWER_COUNT, 12, **sizes))
        .eval()
    )
    batch = collate_samples(random_samples([5, 2, 4], [3, 4, 1]))
    batch.terms = hash_terms(["dog", "red"]).expand(11, -1, -1)
    with torch.autocast("cpu", torch.bfloat16), LogitTypeRecorder() as recorder:
        forward_with_float32_logits(model, batch)
    assert recorder.dtypes == {torch.float32}
