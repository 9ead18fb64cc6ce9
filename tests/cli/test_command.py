import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import TINY_FLAGS, random_images, run_command, write_ban, write_vqa

from relvqa.cli.main import run
from relvqa.data.store import write_store
from relvqa.utils.errors import InputError


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("imported", "absent"),
    [
        ("relvqa.cli.main", ["torch", "numpy"]),
        ("relvqa.nn, relvqa.graphs", ["lightning_fabric", "h5py", "relvqa.data", "jsonargparse"]),
        ("relvqa.training.train", ["scipy.optimize", "scipy.special", "scipy.stats", "matplotlib"]),
    ],
)
def test_an_import_is_silent_and_loads_no_unneeded_package(imported, absent):
    process = run_python("-c", f"import sys, {imported}; print([m for m in {absent} if m in sys.modules])")
    assert (process.stdout, process.stderr) == ("[]\n", "")


def test_an_input_error_exits_nonzero_without_a_traceback():
    for arguments, message in (
        (["score", "gone.json", "x"], "gone.json: cannot be read"),
        (["train", "--size", "huge"], "huge"),
    ):
        process = run_python("-m", "relvqa", *arguments)
        assert process.returncode != 0 and message in process.stderr and "Traceback" not in process.stderr


def test_flags_override_the_config_file(demo, capsys):
    Path("c.yaml").write_bytes(
        b"\xef\xbb\xbfseed: 3\r\nmax-steps: 9\r\nlr: 1e-3\r\nprecision: 32\r\noptions: {heads: 2, channels: 64}\r\n"
    )
    run_directory = run_command(capsys, "train", "--data", demo, "--config", "c.yaml", "--max-steps=2", *TINY_FLAGS)[
        "run"
    ]
    config = json.loads(Path(run_directory, "run.json").read_text())["config"]
    assert [config[key] for key in ("seed", "max_steps", "lr")] == [3, 2, 0.001]
    assert (config["options"]["heads"], config["options"]["channels"]) == (2, 16)
    Path("c.yaml").write_text("epoch: 3")
    with pytest.raises(InputError, match=r"c.yaml: unknown option 'epoch'"):
        run(["train", "--config", "c.yaml"])


def test_evaluate_prints_the_scores_and_the_edge_source(graph_runs, capsys):
    run(["evaluate", str(graph_runs["semantic"])])
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("synthetic", "accuracy", "colour", "predicted by the relation classifier"))


def test_list(capsys):
    listing = run_command(capsys, "list")
    assert {"regat", "mcan"} <= set(listing["models"]) and {"none", "semantic"} <= set(listing["graphs"])


def test_check_counts_joined_questions_and_lists_every_problem(tmp_path, capsys):
    write_store(write_vqa(tmp_path / "good") / "regions.h5", random_images())
    report = run_command(capsys, "check", "good")
    assert report["problems"] == [] and report["vqa2"]["train"]["ceiling"] == 100
    assert report["regions"]["images"] == 12 and report["graphs"]["spatial"]["labels"] == 11

    images = random_images(11)
    images[2].features[0, 0] = float("inf")
    write_ban(write_vqa(tmp_path / "bad") / "train.hdf5", images)
    with pytest.raises(SystemExit):
        run(["check", "bad"])
    printed = capsys.readouterr().out
    assert "train.hdf5, image 3: features hold NaN" in printed and "Images: 12" in printed and "joined: 9" in printed
