"""The scripts in `examples/`, run as a user runs them."""

import re
import runpy
import sys

import pytest
from support import ROOT, TINY_FLAGS


def run_script(name, monkeypatch, *arguments):
    path = ROOT / "examples" / name
    assert len(path.read_text().splitlines()) < 60
    monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
    return runpy.run_path(str(path), run_name="__main__")


def test_the_plain_loop_learns(demo, monkeypatch):
    script = run_script("pyg_loop.py", monkeypatch, demo, 3)
    train = script["train"]
    uniform = script["torch"].tensor(len(train.answers)).log()
    assert script["loss"] < 0.8 * uniform and script["score_sum"] > 0


@pytest.mark.curves
def test_the_new_layer_is_compared_with_regat(demo, monkeypatch, tmp_path):
    with pytest.raises(SystemExit) as exit_:
        run_script("new_layer.py", monkeypatch, "--data", demo, "--seeds", 0, "--max-steps", 2, *TINY_FLAGS)
    table = (tmp_path / "runs/new-layer/table.csv").read_text().splitlines()
    assert exit_.value.code == 0
    assert [line.split(",")[0] for line in table[1:]] == ["regat semantic", "regat new_layer semantic"]


def test_the_explainer_ranks_a_trained_runs_edges(graph_runs, monkeypatch, capsys):
    mask = run_script("gnn_explainer.py", monkeypatch, graph_runs["semantic"])["explanation"].edge_mask
    assert mask.std() > 0 and len(re.findall(r"--\w+-->", capsys.readouterr().out)) == 5
