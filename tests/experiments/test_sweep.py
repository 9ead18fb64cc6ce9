"""A comparison's `sweep`, and `relvqa.compare`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from support import TINY, TINY_FLAGS, run_command

import relvqa
from relvqa.config import CompareConfig, Config
from relvqa.experiments.compare.grid import expand_grid
from relvqa.graphs import SpatialGraph
from relvqa.utils.errors import InputError


def test_each_row_is_repeated_for_the_swept_options_that_it_reads():
    sweep = {"LR": ["1e-3", 0.01], "options": {"heads": [2, 4]}, "relations": ["bundled"]}
    grid = CompareConfig(models=["type-prior", "question-only", "regat"], graphs=["semantic"], sweep=sweep)
    rows = expand_grid(grid, Config(options={"channels": 8}))
    assert [row.name for row in rows] == [
        "type-prior",
        "question-only lr=0.001",
        "question-only lr=0.01",
        *(f"regat semantic lr={lr} options.heads={n} relations=bundled" for lr in (0.001, 0.01) for n in (2, 4)),
    ]
    assert (rows[-2].config.lr, rows[-2].config.options) == (0.01, {"channels": 8, "heads": 2})
    assert (rows[1].config.options, rows[1].config.relations) == ({"channels": 8}, None)


def test_swept_ensembles_share_their_members_with_the_rows():
    grid = CompareConfig(models=["regat-ensemble", "regat"], graphs=["implicit", "spatial", "semantic"])
    grid.sweep = {"lr": [0.1, 0.2], "relations": ["a", "b"]}
    rows = expand_grid(grid, Config())
    members = {member.name: member for row in rows[:4] for member in row.list_members()}
    assert members == {row.name: row for row in rows[4:]} and len(members) == 8


def test_a_variant_must_choose_among_swept_values():
    grid = CompareConfig(sweep={"options.heads": [2, 4], "epochs": [3]}, variants={"v": {"lr": 0.5}})
    with pytest.raises(InputError, match=r"'v' is ambiguous.*`options: {heads: 2}`"):
        expand_grid(grid, Config())
    grid.variants["v"]["options"] = {"heads": 8}
    row = expand_grid(grid, Config())[-1]
    assert (row.name, row.config.epochs, row.sweep_values) == ("v", 3, {"options.heads": 8, "epochs": 3})


def test_long_values_give_distinct_valid_directories():
    rows = expand_grid(CompareConfig(sweep={"answers": ["é" * 200 + "a", "é" * 200 + "b"]}), Config())
    for row in rows:
        row.get_directory(Path(), 0).mkdir(parents=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sweep": {"epoch": [1]}}, "'epoch' is not an option.*did you mean epochs"),
        ({"sweep": {"options.head": [1]}}, "none of the rows reads options.head"),
        ({"sweep": {"debias_options.weight": [1]}}, "none of the rows reads debias_options.weight"),
        ({"sweep": {"graph": ["spatial"]}}, "cannot set graph; list its values in --graphs"),
        ({"sweep": {"seeds": [1]}}, "cannot set seeds; list its values in --seeds"),
        ({"sweep": {"out": ["a"]}}, "cannot set out"),
        ({"sweep": {"options": [{"heads": 2}]}}, "options must name one entry"),
        ({"sweep": {"lr.x": [1]}}, "lr has no entries"),
        ({"sweep": {"lr": "0.1, 0.2"}}, "lr must be a list"),
        ({"sweep": {"lr": []}}, "lr must be a list"),
        ({"sweep": {"lr": [0.1, "fast"]}}, "lr: 'fast' is not valid"),
        ({"sweep": {"lr": [0.1, -1]}}, "--lr must be above 0"),
        ({"sweep": {"lr": [0.1, "1e-1"]}}, "lr lists 0.1 twice"),
        ({"sweep": {"batch-size": [1], "batch_size": [2]}}, "batch_size twice"),
        ({"sweep": {"lr": [0.1, 0.2], "recipe.lr": [0.1]}}, "--lr and --recipe.lr disagree"),
        ({"sweep": {"lr": [0.1]}, "lr": 0.2}, "lr is set both"),
        ({"sweep": {"options.heads": [2]}, "options": {"heads": 2}}, "options.heads is set both"),
        ({"sweep": {"epochs": range(1, 168)}}, "167 of epochs.*501 runs.*limit is 500"),
        ({"sweep": dict.fromkeys(["epochs", "lr", "max_steps", "batch_size"], range(1, 101))}, "100,000,000 runs"),
        ({"epoch": 1}, "compare has no option 'epoch'"),
        ({"model": "butd"}, "takes --models, not --model"),
        ({"seeds": ["a"]}, "seeds"),
        ({"baseline": ["regat implicit", "nobody"]}, "--baseline 'nobody'"),
        ({"config": {"models": ["butd"]}}, "path of a YAML file"),
    ],
)
def test_invalid_options_are_refused_by_name_before_the_data_is_read(settings, message):
    with pytest.raises(InputError, match=message):
        relvqa.compare(data="nowhere", **settings)


def test_python_and_the_command_train_the_same_sweep(demo, capsys):
    Path("grid.yaml").write_text("models: question-only\nseeds: [5, 6]\nmax-steps: 1\nbaseline:\n")
    result = relvqa.compare("grid.yaml", data=demo, out=Path("t"), seeds=0, sweep={"lr": np.array([0.1, 0.2])}, **TINY)
    assert [(row["model"], row["lr"]) for row in result["rows"]] == [(f"question-only lr={n}", n) for n in (0.1, 0.2)]
    assert json.loads(Path("t/question-only_lr_0.2/seed-0/run.json").read_text())["recipe"]["lr"] == 0.2
    assert [row["lr"] for row in csv.DictReader(Path("t/table.csv").read_text().splitlines())] == ["0.1", "0.2"]
    assert str(result).splitlines()[1].split()[:4] == ["question-only", "lr=0.1", "1", result["table"][1][2]]

    flags = "--data", demo, "--out", "t", "--seeds", 0, "--sweep.lr", "[1e-1, 0.2]", *TINY_FLAGS
    flags += "--options.word_channels", 8
    assert run_command(capsys, "compare", "--config", "grid.yaml", *flags) == result


def test_an_unknown_recipe_entry_is_refused_before_training(demo):
    with pytest.raises(InputError, match=r"nothing was trained(?s:.*)decai"):
        relvqa.compare(data=demo, models="question-only", sweep={"recipe.decai": [1]}, **TINY)


def test_graphs_may_be_builder_instances(demo):
    result = relvqa.compare(data=demo, graphs=[SpatialGraph()], seeds=[0], max_steps=1, **TINY)
    assert [(row["model"], row["seeds"]) for row in result["rows"]] == [("regat SpatialGraph", 1)]
