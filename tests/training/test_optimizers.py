import copy

import pytest
import torch

import relvqa
from relvqa.models import Recipe, VQAModel
from relvqa.runs.migrations.weights import upgrade_checkpoint
from relvqa.tasks.losses import ModelWithLoss, Objective
from relvqa.training.optim.optimizer import ClippedOptimizer


class Stack(VQAModel):
    def __init__(self, answers=40):
        super().__init__()
        self.table = torch.nn.Embedding(50, 32)
        self.hidden = torch.nn.ModuleList(map(torch.nn.Linear, (32, 64, 64), (64, 48, 48)))
        self.narrow = torch.nn.Linear(48, 8)
        self.classifier = torch.nn.Linear(48, answers)


def create_optimizer(model, recipe, answers=40):
    return ClippedOptimizer(ModelWithLoss(model, Objective(recipe, model, answers, 2)), recipe)


def set_equal_gradients(model, reference_model, scale=1.0):
    for a, b in zip(model.parameters(), reference_model.parameters(), strict=True):
        a.grad = torch.randn_like(a) * scale
        b.grad = a.grad.clone()


CLIPS = {
    "norm": torch.nn.utils.clip_grad_norm_,
    "value": torch.nn.utils.clip_grad_value_,
    "tensor": lambda parameters, bound: [torch.nn.utils.clip_grad_norm_(item, bound) for item in parameters],
}


@pytest.mark.parametrize("clip_by", CLIPS)
@pytest.mark.parametrize(
    ("name", "reference"),
    [("adamax", torch.optim.Adamax), ("adamw", torch.optim.Adam), ("rmsprop", torch.optim.RMSprop)],
)
def test_a_clipped_update_equals_torchs(name, reference, clip_by):
    model = relvqa.create_model("question-only", words=500, answers=4, channels=16)  # one table of several chunks
    reference_model = copy.deepcopy(model)
    clipped = create_optimizer(model, Recipe(optimizer=name, clip_by=clip_by))
    optimizer = reference(reference_model.parameters(), lr=0.01)
    for step, scale in enumerate((1.0, 1e-5, 1.0)):
        set_equal_gradients(model, reference_model, scale)
        if step == 1:  # this parameter falls a step behind
            next(model.parameters()).grad = next(reference_model.parameters()).grad = None
        clipped.step(0.01)
        CLIPS[clip_by](reference_model.parameters(), 0.25)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


def test_the_model_says_which_parameters_do_not_decay():
    model = Stack()
    model.undecayed = lambda: {"table.weight"}
    start = copy.deepcopy(model.state_dict())
    set_equal_gradients(model, model, scale=0)
    create_optimizer(model, Recipe(optimizer="sgd", weight_decay=0.5)).step(1.0)
    for name, value in model.state_dict().items():
        torch.testing.assert_close(value, start[name] * (1 if name == "table.weight" else 0.5))


@pytest.mark.parametrize("answers", [40, 48])  # 48 is also the width of two hidden layers
def test_muon_moves_hidden_matrices_as_torchs_does_and_the_rest_as_adamw_across_a_resume(answers):
    model = Stack(answers)
    start = copy.deepcopy(model)
    reference_model = copy.deepcopy(model)
    recipe = Recipe(optimizer="muon", clip=None, weight_decay=0.3)
    references = [
        torch.optim.Muon([layer.weight for layer in reference_model.hidden], 0.01, 0.3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            [reference_model.table.weight, reference_model.narrow.weight, reference_model.classifier.weight],
            0.01,
            weight_decay=0.3,
        ),
        torch.optim.Adam([bias for bias in reference_model.parameters() if bias.dim() == 1], 0.01),
    ]
    clipped = create_optimizer(model, recipe, answers)
    for _ in range(3):
        state = clipped.optimizer.state_dict()
        clipped = create_optimizer(model, recipe, answers)
        clipped.load_state_dict(state)
        set_equal_gradients(model, reference_model)
        clipped.step(0.01)
        for reference in references:
            reference.step()
    for a, b, first in zip(model.parameters(), reference_model.parameters(), start.parameters(), strict=True):
        assert (a - b).norm() < 0.03 * (b - first).norm()  # torch's is in bf16


def test_a_state_of_format_1_keeps_its_groups():
    model = Stack(answers=48)
    model.hidden_matrices = lambda: {"hidden.0.weight"}  # as found by width, with 48 answers
    recipe = Recipe(optimizer="muon", weight_decay=0.3)
    old = create_optimizer(model, recipe, 48)
    set_equal_gradients(model, model)
    old.step(0.01)
    state = copy.deepcopy(old.optimizer.state_dict())
    for group in state["param_groups"]:
        del group["names"]

    del model.hidden_matrices
    resumed_model = copy.deepcopy(model)
    resumed = create_optimizer(resumed_model, recipe, 48)
    upgrade_checkpoint({"network": resumed.network.state_dict(), "optimizer": state}, resumed.network, recipe)
    resumed.load_state_dict(state)
    set_equal_gradients(model, resumed_model)
    old.step(0.01)
    resumed.step(0.01)
    torch.testing.assert_close(resumed_model.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["adamax", "adamw", "muon", "adadelta", "rmsprop", "sgd"])
def test_a_scaled_loss_gives_the_same_step_and_an_overflow_none(name):
    scaled_model = Stack()
    model = copy.deepcopy(scaled_model)
    scaled = create_optimizer(scaled_model, Recipe(optimizer=name))
    unscaled = create_optimizer(model, Recipe(optimizer=name))
    scaler = torch.amp.GradScaler("cpu")

    def compute_loss(network):
        return sum(parameter.sin().sum() for parameter in network.parameters()) / 1000

    for overflow in (False, True, False):
        scaler.scale(compute_loss(scaled_model) * (torch.inf if overflow else 1)).backward()
        scaled.step(0.01, scaler)
        if not overflow:
            compute_loss(model).backward()
            unscaled.step(0.01)
    torch.testing.assert_close(scaled_model.state_dict(), model.state_dict())
