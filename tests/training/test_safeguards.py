"""Caveats of training, builders that cannot learn, and failures in scoring."""

import json
from pathlib import Path

import pytest
import torch
from support import TINY, have_same_weights, load_weights

import relvqa
from relvqa.training import trainer
from relvqa.utils.errors import InputError

BUILDER = """
import torch

class Builder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.zeros(()))

    def forward(self, data):
        data.edge_index = torch.ones(len(data.x), len(data.x)).nonzero().T
        score = (self.gain * data.pos[data.edge_index[1], 0] / 640 + data.pos[data.edge_index[0], 0] / 640).sigmoid()
        {}
        return data
"""


def train_builder(demo, statement, **settings):
    Path("builder.py").write_text(BUILDER.format(statement))
    return relvqa.train(data=demo, graph="builder.py", max_steps=3, out="run", **TINY | {"batch_size": 4} | settings)


@pytest.mark.parametrize("statement", ["pass", "data.edge_weight = score.detach()", "data.edge_weight = score.round()"])
def test_a_builder_without_a_gradient_is_refused(demo, statement, monkeypatch):
    monkeypatch.setattr("relvqa.training.preflight._PROBE_QUESTION_COUNT", 4)
    with pytest.raises(InputError, match=r"builder.py: no gradient reaches"):
        train_builder(demo, statement)
    assert not Path("run/checkpoint.pt").exists()


def test_a_builder_learns_behind_a_zero_initialized_layer(demo):
    Path("model.py").write_text(
        "import torch\nfrom relvqa.models.regat import ReGAT\n"
        "class Gated(ReGAT):\n"
        "    def initialise(self, data):\n"
        "        super().initialise(data)\n"
        "        last = [layer for layer in self.classifier.modules() if isinstance(layer, torch.nn.Linear)][-1]\n"
        "        torch.nn.init.zeros_(last.weight)\n"
    )
    train_builder(demo, "data.edge_weight = score", model="model.py")
    [gain] = [weight for name, weight in load_weights("run").items() if name.endswith("networks.0.gain")]
    assert gain != 0


def test_a_run_that_was_cut_short_or_collapsed_has_caveats(demo):
    result = relvqa.train(data=demo, model="butd", out="run", max_steps=1, lr=1e-9, **TINY | {"batch_size": 1000})
    cut, collapsed = json.loads(Path("run/result.json").read_text())["caveats"][-2:]
    assert cut == "Training was cut short by --max-steps, at 1 of 2 steps."
    assert collapsed.startswith("The run's answers have collapsed to a constant")
    assert relvqa.train(out="run", resume=True)["caveats"] == result["caveats"]
    assert {cut, collapsed} <= set(relvqa.evaluate("run")["caveats"])


def test_max_steps_that_cuts_nothing_is_no_caveat(demo):
    result = relvqa.train(data=demo, model="butd", max_steps=2, **TINY | {"batch_size": 1000})
    assert not any("--max-steps" in caveat for caveat in result["caveats"])


@pytest.mark.parametrize("keep", ["last", "best"])
def test_a_failure_in_scoring_loses_no_training(demo, monkeypatch, keep):
    settings = TINY | {"data": demo, "model": "butd", "batch_size": 128, "keep": keep}
    relvqa.train(out="uninterrupted", **settings)

    def raise_error(*_):
        raise InputError("no memory")

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"no memory. Epoch 1 is saved in"):
        patch.setattr(trainer, "score_split", raise_error)
        relvqa.train(out="interrupted", **settings)
    assert torch.load("interrupted/checkpoint.pt")["metrics"][-1]["epoch"] == 1
    relvqa.train(out="interrupted", resume=True, device="cpu")
    assert have_same_weights("interrupted", "uninterrupted")

    def read_scores(run):
        return [json.loads(line)["val_accuracy"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]

    assert read_scores("interrupted") == read_scores("uninterrupted")
