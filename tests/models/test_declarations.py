"""The hooks that a model declares, and their effects."""

from dataclasses import replace

import pytest
import torch
from support import collate_samples, random_samples
from torch import nn

import relvqa
from relvqa.data.batching.batch import Choices
from relvqa.models import MODELS, Output, Recipe, Sizes, VQAModel
from relvqa.models.float32_logits import forward_with_float32_logits
from relvqa.tasks.losses import ModelWithLoss, Objective
from relvqa.utils.packing import Segments, Sequences

OPEN_ENDED_MODELS = [name for name, model in MODELS.items() if "open" in model.tasks]
TASKS = [(name, task) for name in OPEN_ENDED_MODELS for task in MODELS[name].tasks]


def build_model(name, answers=7, **options):
    return relvqa.create_model(name, size="small", words=20, answers=answers, region_channels=12, **options).eval()


def create_choice_batch():
    batch = collate_samples(random_samples([5, 2, 3], [3, 4, 1]))
    segments, words = (
        Segments.from_uniform_count(size, count, torch.device("cpu")) for size, count in ((3, 4), (12, 2))
    )
    tokens, boxes = torch.randint(20, (24,)), batch.box[torch.arange(12) % 10]
    choices = Choices(
        segments=segments,
        answer=torch.arange(12) % 7,
        tokens=tokens,
        sequences=Sequences.from_segments(words),
        box=boxes,
    )
    return replace(batch, choices=choices)


def compute_bf16_fraction(logits):
    return (logits.bfloat16().float() == logits).float().mean()


class UnnamedHead(VQAModel):
    def __init__(self, sizes):
        super().__init__()
        self.head = nn.Linear(sizes.region_channels, sizes.answers)

    def forward(self, batch):
        logits = self.head(batch.x)[: batch.regions.size]
        return Output(logits, logits, logits)


@pytest.mark.parametrize(("name", "task"), TASKS)
@torch.no_grad()
def test_logits_are_not_rounded_to_bf16_in_evaluation(name, task):
    model, batch = build_model(name, task=task), create_choice_batch()
    exact = model(batch).logits
    with torch.autocast("cpu", torch.bfloat16):
        before = model(batch).logits
        logits = forward_with_float32_logits(model, batch).logits
        assert torch.equal(model(batch).logits, before)
        model.float32_logits = False
        assert torch.equal(forward_with_float32_logits(model, batch).logits, before)
    assert logits.dtype == torch.float32 and compute_bf16_fraction(logits) < 0.2
    assert not torch.equal(logits, before.float())
    assert (logits - exact).norm() < 0.1 * exact.norm()


def test_answers_that_tie_in_bf16_are_distinguished():
    model = build_model("question-only")
    nn.init.zeros_(model.get_output_layers()[0].weight)
    model.get_output_bias().data.copy_(8 + torch.arange(7) / 1000)
    network = ModelWithLoss(model, Objective(Recipe(), model, 7, 1))
    with torch.autocast("cpu", torch.bfloat16):
        assert network.predict_probabilities(collate_samples(random_samples([2], [3]))).argmax() == 6


def test_a_model_that_names_no_classifier_is_evaluated_in_float32():
    model, batch = UnnamedHead(Sizes(20, 7, 12)), collate_samples(random_samples([2, 3], [3, 1]))
    bf16_batch = replace(batch, features=batch.features.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        logits = forward_with_float32_logits(model, bf16_batch).logits
    assert torch.equal(logits, model(replace(batch, features=bf16_batch.features.float())).logits)


@pytest.mark.parametrize("name", OPEN_ENDED_MODELS)
@torch.no_grad()
def test_the_output_bias_shifts_the_logits_whatever_other_layer_is_as_wide(name):
    model, batch = build_model(name, answers=128), collate_samples(random_samples([5, 2], [3, 4]))
    before = model(batch).logits
    model.get_output_bias().add_(1)
    torch.testing.assert_close(model(batch).logits, before + 1)


@pytest.mark.parametrize("name", OPEN_ENDED_MODELS)
def test_hidden_matrices_do_not_depend_on_the_number_of_answers(name):
    first, *others = (build_model(name, answers).hidden_matrices() for answers in (2, 80, 128))
    assert first and all(other == first for other in others)
