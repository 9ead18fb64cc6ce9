"""A run with plug-ins can be moved, and opening it runs no code without `trust`."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import TINY

import relvqa
from relvqa.utils.errors import InputError

FILES = {
    "code/near.py": """
import torch
from torch_geometric.transforms import BaseTransform
open("ran", "w").close()

class Near(BaseTransform):
    def forward(self, data):
        from parts.reach import reach
        data.edge_index = (torch.cdist(data.pos, data.pos) < reach).nonzero().T
        return data
""",
    "code/parts/__init__.py": "",
    "code/parts/reach.py": "from .value import reach\n",
    "code/parts/value.py": "reach = 200\n",
    "code/unrelated.py": "secret = 1\n",
    "code/model.py": "from relvqa.models.regat import ReGAT\nclass CustomModel(ReGAT): ...\n",
    "code/loss.py": """
from relvqa.tasks import Objective

class Scaled(Objective):
    def __init__(self, recipe, model, answers, types, *, factor: float = 1.0):
        super().__init__(recipe, model, answers, types)
        self.factor = factor

    def forward(self, output, labels):
        return self.factor * super().forward(output, labels)
""",
}
PLUGINS = {"graph": "code/near.py", "model": "code/model.py", "debias": "code/loss.py", "debias_options": {"factor": 2}}


@pytest.fixture
def accuracy(demo):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    result = relvqa.train(data=demo, out="run", **PLUGINS, **TINY)
    Path("ran").unlink()
    return result["scores"]["val"]["accuracy"]


def test_a_moved_run_executes_its_copy_only_with_trust(accuracy, monkeypatch, tmp_path):
    copied = {path.relative_to("run/plugins/graph").as_posix() for path in Path("run/plugins/graph").rglob("*.py")}
    assert copied == {"near.py", "parts/__init__.py", "parts/reach.py", "parts/value.py"}
    shutil.rmtree("code")
    shutil.move("run", "theirs")
    monkeypatch.setenv("RELVQA_CACHE", str(tmp_path / "their-cache"))
    for _ in range(2):  # trust in the copy is not remembered
        with pytest.raises(InputError, match=r"theirs/plugins/model, then pass --trust"):
            relvqa.load("theirs")
        assert not Path("ran").exists()
        assert relvqa.evaluate(relvqa.load("theirs", trust=True))["accuracy"] == accuracy
        Path("ran").unlink(missing_ok=True)

    Path("theirs/result.json").unlink()
    assert relvqa.train(out="theirs", resume=True, trust=True)["scores"]["val"]["accuracy"] == accuracy


def test_an_edited_helper_is_refused_and_the_copy_still_gives_the_runs_score(accuracy):
    Path("code/parts/value.py").write_text("reach = 900\n")
    with pytest.raises(InputError, match="has changed since training, or a module that it imports has"):
        relvqa.evaluate("run")
    report = relvqa.evaluate(relvqa.load("run", trust=True))
    assert (report["accuracy"], report["caveats"]) == (
        accuracy,
        json.loads(Path("run/result.json").read_text())["caveats"],
    )
    Path("run/plugins/graph/parts/value.py").write_text("reach = 900\n")
    with pytest.raises(InputError, match="it has changed, and so has"):
        relvqa.load("run", trust=True)


def test_no_option_in_an_untrusted_run_imports_its_code(demo):
    Path("layer.py").write_text("open('ran', 'w').close()")
    relvqa.train(data=demo, out="run", max_steps=1, **TINY)
    Path("run/result.json").unlink()
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"pinned": {"options": {"conv": "layer.py"}}}))
    relvqa.train(data=demo, out="run", max_steps=1, resume=True, **TINY)

    record["config"]["options"]["conv"] = "layer.py"
    Path("run/run.json").write_text(json.dumps(record))
    for open_run in (lambda: relvqa.load("run"), lambda: relvqa.train(out="run", resume=True)):
        with pytest.raises(InputError, match="--trust"):
            open_run()
    assert not Path("ran").exists()


def test_a_loaded_run_can_be_pickled(accuracy):
    model = relvqa.load("run")
    answers = model.ask(3, "Who is riding?")
    assert pickle.loads(pickle.dumps(model)).ask(3, "Who is riding?") == answers


def test_a_run_of_a_builder_from_a_script_opens_in_another_process(demo):
    script = f"""
import relvqa, torch, torch_geometric.transforms as T
reach = 200
def near(data):
    data.edge_index = (torch.cdist(data.pos, data.pos) < reach).nonzero().T
    return data
graph = T.Compose([near, T.Cartesian()])
print(relvqa.train(data={str(demo)!r}, graph=graph, out="run", **{TINY})["scores"]["val"]["accuracy"])
"""
    accuracy = float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert relvqa.evaluate("run")["accuracy"] == accuracy

    exec(script.replace('out="run"', 'out="run", resume=True'), {"__name__": "__main__"})  # it is the same builder
    with pytest.raises(InputError, match="source files of --graph differ"):
        exec(script.replace('out="run"', 'out="run", resume=True').replace("200", "201"), {"__name__": "__main__"})
