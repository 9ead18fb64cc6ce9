"""A comparison's test columns and tables by type, against `evaluate` and against counting."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest
from custom_datasets import make_rows, write_dataset, write_rows
from lightning_fabric.loggers import CSVLogger
from support import ROOT, TINY, dump_json, random_images, read_report_content

import relvqa
from relvqa.config import CompareConfig, Config
from relvqa.data.demo import write_demo
from relvqa.data.store import write_store
from relvqa.experiments.compare.command import run_comparison
from relvqa.tasks import Objective
from relvqa.utils.errors import InputError

QUICK = TINY | {"max_steps": 2, "out": "t"}


def write_typed_split(name, images, on_answer="yes"):
    """Every image has a question of the type `on`, and every other image one of `under`, whose answer is no."""
    rows = [{"image_id": n, "question": "Is it on?", "answer": on_answer, "question_type": "on"} for n in images]
    rows += [{"image_id": n, "question": "Is it under?", "answer": "no", "question_type": "under"} for n in images[::2]]
    Path(f"d/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def config():
    Path("d").mkdir()
    write_store("d/regions.h5", random_images(40, regions=3, first_id=0))
    Path("d/dataset.yaml").write_text("train: train.jsonl\nval: val.jsonl\ntest: test.jsonl\n")
    write_typed_split("train", range(20))
    write_typed_split("val", range(20, 26))
    write_typed_split("test", range(30, 40), on_answer="no")
    return Config(data="d", **QUICK)


def get_type_cells(summary, model, split):
    rows = [row for row in summary["types"] if (row["model"], row["split"]) == (model, split)]
    return {row["type"]: (row["accuracy"], row["questions"]) for row in rows}


def test_test_split_and_type_scores_are_updated_when_the_data_changes(config):
    grid = CompareConfig(models=["type-prior", "regat"], graphs=[str(ROOT / "graphs/nearest.py")], seeds=[0])
    config.keep = "best"
    config.logger = ["CSVLogger"]
    summary = run_comparison(grid, config)
    prior, regat = summary["rows"]
    assert (prior["val"], prior["test"]) == (100, 33.33)
    assert get_type_cells(summary, "type-prior", "test") == {"on": (0, 10), "under": (100, 5)}
    assert "| on | 10 | 0.0 |" in Path("t/types.md").read_text()
    assert "in distribution" not in summary["caption"] and "on test, against" in summary["caption"]
    for name in ("table.md", "table.tex", "table.csv", "types.md", "types.tex", "types.csv"):
        assert "chosen on val" in Path("t", name).read_text()
    *_, final = csv.DictReader(next(Path("t").rglob("metrics.csv")).read_text().splitlines())
    assert float(final["final/test/accuracy"]) == regat["test"]

    previous_accuracy = regat["test"]
    for on_answer in ("no", "yes"):
        write_typed_split("test", range(30, 40), on_answer)
        summary = run_comparison(grid, config)
        evaluated = relvqa.evaluate("t/regat_nearest/seed-0", "test")
        assert summary["rows"][1]["test"] == evaluated["accuracy"]
        by_type = {name: accuracy for name, (accuracy, _) in get_type_cells(summary, "regat nearest", "test").items()}
        assert by_type == evaluated["by_question_type"]
    assert summary["rows"][1]["test"] != previous_accuracy


def test_training_caveats_reach_every_table(demo, monkeypatch):
    # The large bias makes the model predict one answer for every question.
    monkeypatch.setattr(Objective, "start_at_prior", lambda _, model, prior: model.set_output_bias(1e4 * prior))
    summary = run_comparison(CompareConfig(models=["type-prior", "butd"], seeds=[0]), Config(data=str(demo), **QUICK))
    caveats = "Training was cut short by --max-steps", "The run's answers have collapsed to a constant"
    text_tables = "table.md", "table.tex", "types.md", "types.tex", "plot.tex"
    for text in (summary["caption"], *(Path("t", name).read_text().replace("-{}-", "--") for name in text_tables)):
        assert all(f"butd: {caveat}" in text for caveat in caveats)
    for name in ("table.csv", "types.csv"):
        for row in csv.DictReader(Path("t", name).read_text().splitlines()):
            assert [caveat in row["caveats"] for caveat in caveats] == [row["model"] == "butd"] * 2


def test_unscorable_test_split_adds_a_caveat_and_fails_no_row(config):
    write_typed_split("test", range(50, 60))
    summary = run_comparison(CompareConfig(models=["type-prior", "butd"], seeds=[0]), config)
    assert not summary["problems"] and all("val" in row and "test" not in row for row in summary["rows"])
    for row in csv.DictReader(Path("t/table.csv").read_text().splitlines()):
        assert "test split was not scored" in row["caveats"] and "no regions" in row["caveats"]


def test_untyped_dataset_has_the_same_prefix_types_in_every_output():
    val = make_rows(range(30, 40)) + [(30, f"Is thing{number} there?", "red") for number in range(25)]
    write_dataset("d", make_rows(range(30)), val)
    write_rows("d/test.csv", [(31, "What size is it?", "")])
    Path("d/dataset.yaml").write_text("train: train.csv\nval: val.csv\ntest: test.csv\n")
    summary = run_comparison(CompareConfig(models=["butd"], seeds=[0]), Config(data="d", **QUICK))
    counts = {name: count for name, (_, count) in get_type_cells(summary, "butd", "val").items()}
    assert (counts["what colour"], counts["(others)"], len(counts)) == (10, 6, 21)
    assert "test" not in summary["rows"][0] and "not scored" not in summary["caption"]

    relvqa.evaluate("t/butd/seed-0", predictions="rows.csv")
    rows = csv.DictReader(Path("rows.csv").read_text().splitlines())
    assert Counter(row["question_type"] for row in rows) == counts
    relvqa.report("t/butd/seed-0", "report.html", pictures=0)
    (types_column,) = read_report_content()["types"]
    assert dict(zip(types_column["table"], types_column["counts"], strict=True)) == counts


def test_clevrs_families_get_a_table_and_make_no_run_stale():
    def write_splits(**extra):
        for split, images in (("train", range(20)), ("val", range(20, 26))):
            question = {"question": "Is it red?", "answer": "yes"} | extra
            rows = [question | {"question_index": n, "image_filename": f"{n}.png"} for n in images]
            dump_json(Path(f"d/CLEVR_{split}_questions.json"), {"questions": rows})

    write_splits()
    write_store("d/regions.h5", random_images(26, regions=3, first_id=0))
    grid = CompareConfig(models=["butd"], seeds=[0])
    run_comparison(grid, Config(data="d", **QUICK))
    write_splits(question_family_index=72)
    summary = run_comparison(grid, Config(data="d", **QUICK))
    assert not summary["problems"] and get_type_cells(summary, "butd", "val")["72"] == (100, 6)


def test_an_ensemble_is_scored_on_test_too():
    write_demo(Path("d"), {"train": 20, "val": 10})
    lines = Path("d/val.jsonl").read_text().splitlines()
    Path("d/val.jsonl").write_text("\n".join(lines[:20]))
    Path("d/test.jsonl").write_text("\n".join(lines[20:]))
    Path("d/dataset.yaml").write_text("train: train.jsonl\nval: val.jsonl\ntest: test.jsonl\n")
    summary = run_comparison(CompareConfig(models=["regat-ensemble"], seeds=[0]), Config(data="d", **QUICK))
    assert summary["rows"][0]["test"] == relvqa.evaluate("t/regat-ensemble/seed-0", "test")["accuracy"]


@pytest.mark.parametrize(
    ("grid", "settings", "message"),
    [
        ({"jobs": 0}, {}, "--jobs must be above 0"),
        ({"variants": {"wide": {"devices": 2}}}, {}, "takes --jobs and not --devices"),
        ({}, {"logger": CSVLogger("logs")}, "give its class instead"),
    ],
)
def test_single_run_options_are_rejected(grid, settings, message):
    with pytest.raises(InputError, match=message):
        run_comparison(CompareConfig(**grid), Config(**settings))
