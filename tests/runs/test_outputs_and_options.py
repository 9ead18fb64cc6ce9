"""No output overwrites an input, and no option is accepted and then ignored."""

import os
import shutil
from pathlib import Path

import pytest
from custom_datasets import make_rows, write_dataset, write_rows
from support import TINY, TINY_FLAGS, random_images, run_command

import relvqa
from relvqa.data.store import write_store
from relvqa.utils.errors import InputError

QUICK = TINY | {"max_steps": 1}


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def run():
    write_dataset("d", make_rows(range(30)), make_rows(range(30, 40)))
    write_rows("elsewhere/table.csv", make_rows(range(30, 40)))
    Path("d/dataset.yaml").write_text("train: train.csv\nval: ../elsewhere/table.csv\n")
    Path("d/photo.png").write_bytes(b"a photo")
    Path("glove.txt").write_text("what 1 0 0\n")
    Path("link.json").symlink_to("d/train.csv")
    os.link("d/train.csv", "hardlink.json")
    relvqa.train(data="d", glove="glove.txt", out="run", **QUICK)
    shutil.copytree("run", "other")


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"evaluate run --results {name}" for name in ("d/val.csv", "d/regions.h5", "d/dataset.yaml", "glove.txt")),
        *(f"evaluate run --results {name}" for name in ("elsewhere/table.csv", "link.json", "hardlink.json", "d")),
        *(f"evaluate run --results {name}" for name in ("run/result.json", "other/run.json", "run/checkpoint.pt")),
        "ask run 1 what --picture d/photo.png",
        "ask run 1 what --picture run/curves.png",
        "draw 1 --data d --picture d/photo.png",
        "ensemble run other --out run/both",
        "train --data d --out run/relations",
        "compare --data d --out elsewhere",
        "compare --data d --out run",
    ],
)
def test_an_output_never_replaces_an_input_or_a_runs_file(run, capsys, arguments):
    before = read_all_files()
    with pytest.raises(InputError, match=r"choose another|name a file"):
        run_command(capsys, *arguments.split())
    assert read_all_files() == before


def test_a_previous_output_may_be_overwritten_in_the_data_directory(run):
    for split, count in (("val", 10), ("train", 30)):
        for path in ("d/answers.json", "run/answers.json"):
            relvqa.evaluate("run", split, results=path)
            assert Path(path).read_text().count("question_id") == count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --detector-layer gone.safetensors", "does not read --detector-layer"),
        ("train --model pythia --answer-images gone.npy", "does not read --answer-images"),
        ("train --graph spatial --relations gone", "--graph spatial has none"),
        ("train --answers a.txt --min-answer-count 2", "does not go with --min-answer-count"),
        ("train --recipe.epochs 3", "--epochs and --recipe.epochs disagree"),
        ("train --recipe.steps 3", "both set the run's length"),
        ("train --recipe.milestones [1]", "no effect with the schedule cosine"),
        ("train --recipe.margin 2", "no effect with the loss"),
        ("train --recipe.balanced_pairs true", "has no complementary pairs"),
        ("train --model mcan --conv GATv2Conv", "has no layer to replace"),
        ("train --model mcan --graph spatial --options.region_attention false", "reads no graph"),
        ("train --debias lmh --recipe.loss kl", "has its own loss"),
        ("train --recipe.loss kl --recipe.soft_targets false", "no effect with the loss kl"),
        ("train --trust", "goes with --resume"),
        ("compare --models butd --graphs spatial", "none of the rows can take spatial"),
        ("compare --controls no-edges", "none of the rows can take no-edges"),
        ("compare --models mcan --fusion ban", "none of the rows reads --fusion"),
        ("compare --relations gone", "none of the rows reads --relations"),
        ("compare --models mcan --convs GATv2Conv", "none of the rows can take GATv2Conv"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused_by_name(demo, capsys, arguments, message):
    with pytest.raises(InputError, match=message):
        run_command(capsys, *arguments.split(), "--data", demo, *TINY_FLAGS)


def test_ask_takes_a_bare_store_and_refuses_what_it_would_not_use(run, capsys):
    expected = run_command(capsys, "ask", "run", 3, "what")
    assert run_command(capsys, "ask", "run", 3, "what", "--data", "d/regions.h5") == expected
    with pytest.raises(InputError, match="are for reading a photo"):
        run_command(capsys, "ask", "run", 3, "what", "--detector", "x")
    with pytest.raises(InputError, match="knows none of the choices zebra, yak"):
        run_command(capsys, "ask", "run", 3, "what", "--choices", "zebra", "yak")


def test_a_result_from_annotated_objects_says_so_wherever_it_is_shown(capsys):
    write_dataset("d", make_rows(range(30)), make_rows(range(30, 40)))
    write_store("d/regions.h5", random_images(40, first_id=0), annotated=True)
    run_command(capsys, "compare", "--data", "d", "--seeds", 0, 1, "--max-steps", 1, "--out", "t", *TINY_FLAGS)
    for name in ("table.md", "table.tex", "table.csv", "regat_implicit/seed-0/result.json"):
        assert "annotated objects" in Path("t", name).read_text()
    first, second = "t/regat_implicit/seed-0", "t/regat_implicit/seed-1"
    for arguments in (["evaluate", first], ["ask", first, 3, "what"], ["ensemble", first, second]):
        assert "annotated objects" in run_command(capsys, *arguments)["caveats"][0]
