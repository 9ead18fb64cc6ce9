"""Several processes, accumulation and static shapes all take the same step as one plain process."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from support import TINY, have_same_weights, load_weights

import relvqa

# Plain SGD without dropout, so that equal weights mean equal gradients. The last batch holds one question.
EXACT = {
    "graph": "spatial",
    "size": "small",
    "epochs": 2,
    "batch_size": 239,
    "lr": 0.05,
    "device": "cpu",
    "precision": "32",
    "options": {"channels": 16, "word_channels": 8, "classifier_dropout": 0, "name_dropout": 0},
    "recipe": {"optimizer": "sgd", "clip": None, "schedule": "epochs"},
}


def start_training(demo, out, settings, *flags):
    Path("config.yaml").write_text(json.dumps(settings))
    arguments = ["train", "--data", str(demo), "--config", "config.yaml", "--out", out, "--devices", "2", "--json"]
    return subprocess.Popen([sys.executable, "-m", "relvqa", *arguments, *flags], stdout=subprocess.PIPE, text=True)


def wait_for_result(process):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0
    return json.loads(output)  # one object: only one process prints


def test_two_processes_and_accumulation_match_one_process(demo):
    process = start_training(demo, "two", EXACT, "--accumulate", "2")
    single_process = relvqa.train(data=demo, out="one", **EXACT)
    relvqa.train(data=demo, out="accumulated", accumulate=3, **EXACT)
    assert wait_for_result(process)["scores"] == single_process["scores"]
    for run in ("two", "accumulated"):
        torch.testing.assert_close(load_weights(run), load_weights("one"), atol=1e-5, rtol=1e-4)
    assert len(Path("two/metrics.jsonl").read_text().splitlines()) == 2


def test_two_processes_resume_exactly(demo):
    settings = TINY | {"epochs": 5}
    wait_for_result(start_training(demo, "uninterrupted", settings))
    process = start_training(demo, "interrupted", settings)
    while not Path("interrupted/checkpoint.pt").exists() and process.poll() is None:
        time.sleep(0.01)
    os.kill(process.pid, signal.SIGTERM)
    process.communicate(timeout=120)
    assert process.returncode == 130 and not Path("interrupted/result.json").exists()
    wait_for_result(start_training(demo, "interrupted", settings, "--resume"))
    assert have_same_weights("interrupted", "uninterrupted")


def test_a_compiled_run_matches_an_eager_one(demo, monkeypatch):
    graphs, compile_ = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # traces the backward pass too

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, backend=record_graph, **options)
    )
    for name, compiled in (("eager", False), ("compiled", True)):
        relvqa.train(data=demo, out=name, compile=compiled, **EXACT | {"graph": "implicit", "batch_size": 32})
    assert len(graphs) == 1
    torch.testing.assert_close(load_weights("compiled"), load_weights("eager"), atol=1e-4, rtol=1e-3)
