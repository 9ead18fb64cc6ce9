"""A run records and copies the local files that a plug-in imports by any route."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
from support import TINY

import relvqa
from relvqa.utils.errors import InputError

HEADER = """
import importlib, importlib.util, pathlib, runpy, sys
from torch_geometric.nn import GATv2Conv
HELPER = pathlib.Path(__file__).parent / "sub" / "scale_helper.py"
"""
LAYER = """
class Scaled(GATv2Conv):
    def forward(self, x, edge_index, edge_attr=None):
        return get_scale() * super().forward(x, edge_index, edge_attr)
"""
EXTEND_PATH = "sys.path.insert(0, str(HELPER.parent))\n"
ROUTES = {
    "sys.path": EXTEND_PATH + "from scale_helper import SCALE\nget_scale = lambda: SCALE",
    "in forward": EXTEND_PATH + "get_scale = lambda: importlib.import_module('scale_' + 'helper').SCALE",
    "spec": "spec = importlib.util.spec_from_file_location('helper', HELPER)\n"
    "module = importlib.util.module_from_spec(spec)\nspec.loader.exec_module(module)\nget_scale = lambda: module.SCALE",
    "runpy": "SCALE = runpy.run_path(str(HELPER))['SCALE']\nget_scale = lambda: SCALE",
    "exec": "exec(HELPER.read_text())\nget_scale = lambda: SCALE",
}
HELPER = Path("code/sub/scale_helper.py")


@pytest.fixture(autouse=True)
def _restore_import_state(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    HELPER.parent.mkdir(parents=True)
    HELPER.write_text("SCALE = 1")
    yield
    sys.modules.pop("scale_helper", None)


def train_layer(demo, route, **settings):
    Path("code/layer.py").write_text(HEADER + route + LAYER)
    return relvqa.train(data=demo, graph="spatial", conv="code/layer.py", max_steps=1, out="run", **TINY | settings)


def ask_run(**options):
    return relvqa.load("run", **options).ask(3, "What is the man riding?")


@pytest.mark.parametrize("route", ROUTES)
def test_an_edited_helper_is_refused_and_the_copy_gives_the_same_answers(demo, route):
    train_layer(demo, ROUTES[route])
    copies = {path.relative_to("run/plugins/conv").as_posix() for path in Path("run/plugins").rglob("*.py")}
    assert copies == {"layer.py", "sub/scale_helper.py"}
    expected = ask_run()
    HELPER.write_text("SCALE = -30")
    with pytest.raises(InputError, match="or a module that it imports has"):
        ask_run()
    assert ask_run(trust=True) == expected
    Path("run/plugins/conv/sub/scale_helper.py").write_text("SCALE = 2")
    with pytest.raises(InputError, match="it has changed, and so has"):
        ask_run(trust=True)


def test_a_helper_that_the_program_imported_first_is_recorded(demo):
    sys.path.insert(0, str(HELPER.parent.resolve()))
    importlib.import_module("scale_helper")
    train_layer(demo, "SCALE = importlib.import_module('scale_helper').SCALE\nget_scale = lambda: SCALE")
    assert list(json.loads(Path("run/plugins/conv/imports.json").read_text())) == ["sub/scale_helper.py"]


def test_a_helper_at_an_absolute_path_is_never_run_in_another_version(demo):
    directory = Path(shutil.move(HELPER.parent, "elsewhere")).resolve()
    train_layer(demo, ROUTES["sys.path"].replace("str(HELPER.parent)", repr(str(directory))))
    expected = ask_run()
    (directory / HELPER.name).write_text("SCALE = -30")
    with pytest.raises(InputError, match=r"scale_helper.py, which has changed since training; restore it from"):
        ask_run(trust=True)
    shutil.rmtree(directory)
    assert ask_run(trust=True) == expected


def test_an_edited_helper_makes_the_run_stale_and_a_new_run_uses_the_edit(demo):
    result = train_layer(demo, ROUTES["sys.path"])
    assert train_layer(demo, ROUTES["sys.path"], resume=True) == result
    HELPER.write_text("SCALE = -30")
    with pytest.raises(InputError, match=r"source files of --conv differ in .*scale_helper.py"):
        train_layer(demo, ROUTES["sys.path"], resume=True)
    shutil.rmtree("run")
    train_layer(demo, ROUTES["sys.path"])
    assert Path("run/plugins/conv/sub/scale_helper.py").read_text() == "SCALE = -30"
