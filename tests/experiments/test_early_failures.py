"""A failure is reported before any training, and leaves nothing that blocks the corrected command."""

from pathlib import Path

import pytest
from custom_datasets import make_rows, write_dataset
from support import TINY

import relvqa
from relvqa.config import CompareConfig, Config
from relvqa.experiments.compare.command import run_comparison
from relvqa.utils.errors import InputError

TRAIN = make_rows(range(30))
VAL = make_rows(range(30, 40))
BUILDER_WITHOUT_GRADIENT = """
import torch


class Thresholded(torch.nn.Module):
    def __init__(self, in_channels: int):
        super().__init__()
        self.embed = torch.nn.Linear(in_channels, 4)

    def forward(self, data):
        data.edge_index = (self.embed(data.x) @ self.embed(data.x).T > 0).nonzero().T
        return data
"""


def test_a_run_that_fails_before_its_first_step_leaves_no_directory():
    Path("builder.py").write_text(BUILDER_WITHOUT_GRADIENT)
    options = TINY | {"data": write_dataset("d", TRAIN, VAL), "out": "run", "logger": ["CSVLogger"]}
    with pytest.raises(InputError, match="no gradient reaches"):
        relvqa.train(graph="builder.py", **options)
    assert not Path("run").exists()
    relvqa.train(graph="spatial", **options)


def test_a_builder_without_gradient_is_an_invalid_row():
    Path("builder.py").write_text(BUILDER_WITHOUT_GRADIENT)
    base = Config(data=write_dataset("d", TRAIN, VAL), out="table", **TINY)
    with pytest.raises(InputError, match=r"(?s)nothing was trained.*no gradient reaches"):
        run_comparison(CompareConfig(graphs=["spatial", "builder.py"], seeds=[0]), base)


def test_an_out_of_date_run_is_reported_before_a_new_run_trains(capsys):
    options = TINY | {"data": write_dataset("d", TRAIN, VAL), "out": "table"}
    run_comparison(CompareConfig(seeds=[0]), Config(**options))
    capsys.readouterr()
    run_comparison(CompareConfig(models=["butd", "regat"], seeds=[0]), Config(lr=0.1, **options))
    log = capsys.readouterr().err
    assert log.index("is out of date") < log.index("Epoch 1/")
