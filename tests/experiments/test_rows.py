"""A comparison's rows: how variants are completed, validated and described, and which statistics are shown."""

from pathlib import Path

import pytest
import torch
import yaml
from custom_datasets import make_rows, write_dataset
from scipy import stats
from support import ROOT, TINY, random_images, write_vqacp

import relvqa
from relvqa.cli.main import run
from relvqa.config import CompareConfig, Config
from relvqa.data.store import write_store
from relvqa.experiments.compare.command import run_comparison
from relvqa.experiments.compare.grid import expand_grid
from relvqa.experiments.compare.table import Comparison
from relvqa.experiments.ensemble import create_ensemble
from relvqa.experiments.setups import get_prior_setup
from relvqa.utils.errors import InputError


def build_variant(settings, **axes):
    return expand_grid(CompareConfig(**axes, variants={"v": settings}), Config())[-1].config


def test_a_variant_takes_each_axis_that_has_one_value():
    config = build_variant({"lr": 0.5}, graphs=["spatial"], losses=["lm"], controls=["no-edges"], convs=["GATv2Conv"])
    assert (config.graph, config.debias, config.control, config.conv) == ("spatial", "lm", "no-edges", "GATv2Conv")
    assert build_variant({"lr": 0.5}, models=["butd"]).model == "butd"
    assert build_variant({"model": "butd"}, graphs=["spatial", "semantic"]).graph == "none"


@pytest.mark.parametrize(
    "axes",
    [
        {"models": ["butd", "regat"]},
        {"graphs": ["spatial", "semantic"]},
        {"losses": ["none", "lm"]},
        {"controls": ["none", "no-boxes"]},
        {"convs": ["none", "GATv2Conv"]},
        {"models": ["butd", "regat"], "graphs": ["spatial", "semantic"]},
    ],
)
def test_ambiguous_variant_error_suggests_valid_options(axes):
    with pytest.raises(InputError, match="variant 'v' is ambiguous") as error:
        build_variant({"lr": 0.5}, **axes)
    suggestion = yaml.safe_load("{" + str(error.value).split("`")[1] + "}")
    assert build_variant({"lr": 0.5} | suggestion, **axes).lr == 0.5


def test_variant_option_that_its_model_ignores_is_rejected():
    with pytest.raises(InputError, match="graph: spatial, which type-prior does not read"):
        build_variant({"model": "type-prior", "graph": "spatial"})


def test_box_controls_apply_to_every_model_and_edge_controls_to_labeled_graphs():
    grid = CompareConfig(models=["butd", "regat", "regat-ensemble"], graphs=["spatial"])
    grid.controls = ["no-edges", "no-boxes"]
    assert [row.name for row in expand_grid(grid, Config())] == [
        "butd no-boxes",
        "regat spatial no-edges",
        "regat spatial no-boxes",
        "regat-ensemble no-boxes",
    ]


@pytest.fixture
def data_without_relations():
    write_store(write_vqacp(Path("data"), range(1, 31)) / "regions.h5", random_images(30))
    return "data"


def test_invalid_rows_are_all_named_before_any_row_trains(data_without_relations):
    config_file = str(ROOT / "benchmarks/configs/vqacp2.yaml")
    flags = ["--data", data_without_relations, "--size", "small", "--losses", "none", "--out", "t"]
    with pytest.raises(InputError, match=r"nothing was trained.*\n  regat semantic.*relation"):
        run(["compare", "--config", config_file, *flags])
    assert not list(Path("t").rglob("run.json"))


def test_a_row_names_its_edges_and_val_gives_no_gain_after_choosing_the_epoch(data_without_relations):
    grid = CompareConfig(models=["butd", "regat"], graphs=["all"], seeds=[0])
    report = run_comparison(grid, Config(data=data_without_relations, out="t", max_steps=1, keep="best", **TINY))
    assert [(row["architecture"], row["graph"], row["edges"]) for row in report["rows"]] == [
        ("butd", "none", "none"),
        ("regat", "all", "spatial"),
    ]
    assert "| all (spatial) |" in Path("t/table.md").read_text()
    assert report["rows"][1]["gain"] is not None  # on test

    runs = ["t/butd/seed-0", "t/regat_all/seed-0"]
    val_report = relvqa.report(runs, "report.html", pictures=0)
    assert [val_report["differences"][0][key] for key in ("difference", "ci95", "p")] == [None] * 3
    assert any("because val chose the epoch" in caveat for caveat in val_report["caveats"])
    assert relvqa.report(runs, "report.html", "test", pictures=0)["differences"][0]["difference"] is not None
    with pytest.raises(InputError, match="none of these runs was trained with a text encoder"):
        relvqa.report(runs, "report.html", text_encoder="encoder")


def build_runs(accuracies, **changes):
    result = {"dataset": "d", "parameters": 1, "train_seconds": 1, "types": {}, "selected_on": None}
    result |= {"setup": get_prior_setup("type-prior"), "question_digests": {"val": "a"}} | changes
    scores = ({"val": {"accuracy": accuracy, "by_answer_type": {}}} for accuracy in accuracies)
    return {seed: result | {"scores": score} for seed, score in enumerate(scores)}


def test_gain_and_p_are_those_of_a_paired_t_test():
    report = Comparison({"a": build_runs([4.9, 6, 5]), "b": build_runs([5, 7, 6.5, 0])}, ["a"]).summarize_results()
    expected = 2.6 / 3, stats.ttest_rel([5, 7, 6.5], [4.9, 6, 5]).pvalue
    assert (report["rows"][1]["gain"], report["rows"][1]["p"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("baseline", "row", "columns", "reason"),
    [
        (build_runs([1]), build_runs([2]), ["gain"], "at least two seeds"),
        (build_runs([1, 2]), build_runs([2, 3]), ["gain"], "equal for every seed"),
        (build_runs([1, 2], selected_on="val"), build_runs([2, 5]), [], "val chose the epoch"),
        (build_runs([1, 2]), build_runs([2, 5], question_digests={"val": "b"}), [], "other val questions"),
    ],
)
def test_a_misleading_statistic_is_omitted_and_the_caption_says_why(baseline, row, columns, reason):
    report = Comparison({"a": baseline, "b": row}, ["a"]).summarize_results()
    assert [column for column in report["table"][0] if column in ("gain", "p")] == columns
    assert reason in report["caption"]
    assert ("95%" in report["caption"]) == (len(row) > 1)


def test_loaded_run_in_place_of_a_path_is_rejected():
    for command in (relvqa.report, create_ensemble):
        with pytest.raises(InputError, match="paths of run directories, not a Identity"):
            command([torch.nn.Identity()] * 2, "out.html")


def test_a_row_with_other_answers_gets_no_gain_and_names_its_dataset():
    train, val = make_rows(range(30)), make_rows(range(30, 40))
    relabeled = write_dataset("relabeled", train, [(image, text, "red") for image, text, _ in val])
    grid = CompareConfig(models=["type-prior"], seeds=[0], variants={"other": {"data": relabeled}})
    summary = run_comparison(grid, Config(data=write_dataset("original", train, val), out="table"))
    assert summary["rows"][1]["gain"] is None
    assert "other: Scored on relabeled." in summary["caption"]
