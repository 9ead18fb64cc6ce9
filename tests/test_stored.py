"""Directories of each format version, which every later release must open with the same results."""

import json
import shutil
from pathlib import Path

import pytest
from support import ROOT

import relvqa
from relvqa.data.store import open_store

STORED = ROOT / "tests/stored"
QUESTION = "What is the man riding?"


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def expected(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_runs_give_the_same_scores(expected):
    for name, scores in expected.items():
        run = relvqa.load(name, "cpu", "32")
        if name == "matching":
            assert run.search("man riding", 3) == pytest.approx(scores, abs=1e-4)
        else:
            assert run.ask(7, QUESTION) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("expected", [path.parent for path in sorted(STORED.glob("*/unfinished"))], indirect=True)
def test_an_unfinished_run_resumes(expected, capsys):
    assert relvqa.train(out="unfinished", resume=True)["scores"]["val"]["questions"] == 8
    assert "Resuming at step 4 of 6" in capsys.readouterr().err


def test_the_store_keeps_its_optional_parts(expected):
    image = list(open_store(Path("data/regions.h5")).iterate_images())[7]
    assert (image.id, image.photo, image.grid.shape, image.size) == ("7", "7.jpg", (2, 2, 3), (720, 480))
    assert len(image.names) == len(image.boxes) == len(image.features)
