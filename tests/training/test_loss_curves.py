"""Short training runs must reproduce their recorded losses. Update a curve only for an intended change of behavior."""

import json
from pathlib import Path

import pytest

import relvqa

EXPECTED_LOSSES = {
    ("regat", "implicit"): [3.0242, 2.7193, 2.2974, 2.1121],
    ("regat", "spatial"): [3.4756, 3.0203, 2.3911, 2.1384],
    ("mcan", "none"): [3.2156, 2.3411, 1.986, 1.8731],
    ("multigraph", "spatial"): [3.342, 2.3714, 1.8912, 1.7445],
}


@pytest.mark.parametrize(("model", "graph"), EXPECTED_LOSSES)
def test_the_loss_curve_is_unchanged(demo, model, graph):
    settings = {"size": "small", "epochs": 4, "batch_size": 80, "device": "cpu", "precision": "32"}
    options = {"matcher": "none"} if graph == "implicit" else {}
    run = relvqa.train(data=demo, model=model, graph=graph, options=options, **settings)["run"]
    losses = [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(EXPECTED_LOSSES[model, graph], rel=1e-3)
