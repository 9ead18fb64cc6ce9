"""The manual's examples, run in the order in which each page gives them."""

import csv
import json
import pkgutil
import re
import shlex
from importlib import import_module
from pathlib import Path
from statistics import mean

import pytest
from support import ROOT, dump_json, random_boxes, run_command, run_examples

import relvqa
from relvqa.cli.parser import build_parser


@pytest.mark.parametrize(
    "page",
    [
        "data",
        "regions",
        "graphs",
        "relations",
        "layers",
        "training",
        "comparing",
        "tasks",
        "pictures",
        "pyg",
        "pretrained",
        "report",
        "probes",
    ],
)
def test_the_examples_run(page, demo, capsys):
    Path("DATA").symlink_to(demo)
    run_examples(page)
    assert not re.search(r"\bnan\b|Traceback", capsys.readouterr().out)
    results = [json.loads(path.read_text()) | {"run": path.parent} for path in sorted(Path().rglob("result.json"))]
    result = next(result for result in results if "accuracy" in result["scores"].get("val", {}))
    relvqa.evaluate(relvqa.load(result["run"], trust=True), predictions="check.csv")
    rows = list(csv.DictReader(Path("check.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert result["scores"]["val"]["accuracy"] == pytest.approx(
        100 * mean(float(row["score"]) for row in rows), abs=0.01
    )


def write_vsr(directory):
    """A tiny set under the names and fields of VSR's and COCO's downloads. It has the image that the tutorial draws."""
    categories = [{"id": number, "name": name} for number, name in enumerate(["bowl", "cat", "person"])]
    splits = {"train": range(8), "dev": [186635, 8], "test": [9, 10]}
    for part, ids in (("train", [*splits["train"], 186635]), ("val", [8, 9, 10])):
        images = [{"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480} for n in ids]
        annotations = [
            {"image_id": n, "category_id": number, "bbox": [left, top, right - left, bottom - top]}
            for n in ids
            for number, (left, top, right, bottom) in enumerate(random_boxes(3).tolist())
        ]
        content = {"images": images, "annotations": annotations, "categories": categories}
        dump_json(directory / f"instances_{part}2017.json", content)
    for split, ids in splits.items():
        caption = {"caption": "The bowl is under the cat.", "relation": "under"}
        rows = [caption | {"image": f"{n:012}.jpg", "label": n % 2} for n in ids]
        (directory / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_the_tutorial_runs_and_then_adds_test_without_training(capsys):
    write_vsr(Path("vsr"))
    run_examples("tutorial")
    assert "3 regions and 2 edges" in capsys.readouterr().out
    assert all(Path(name).exists() for name in ("graph.png", "figure.pdf", "report.html"))

    written = {path: path.stat().st_mtime_ns for path in Path("runs").rglob("weights.safetensors")}
    with Path("vsr/dataset.yaml").open("a") as file:
        file.write("test: test.jsonl\n")
    (comparison,) = re.findall(r"^relvqa (compare .*)", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE)
    run_command(capsys, *shlex.split(comparison))
    rows = list(csv.DictReader(Path("runs/vsr/table.csv").read_text().splitlines()))
    assert [row["model"] for row in rows if row["test"]] == ["regat spatial", "regat named"]
    assert len(written) == 6 and all(path.stat().st_mtime_ns == time for path, time in written.items())


def listed_in_reference(heading):
    section = (ROOT / "docs/reference.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return sorted(re.findall(r"^\| \[`([^`]+)`\]", section, re.MULTILINE))


@pytest.mark.parametrize("module", ["relvqa", "relvqa.graphs", "relvqa.models", "relvqa.nn"])
def test_the_reference_lists_exactly_what_is_exported(module):
    assert listed_in_reference(f"`{module}`") == sorted(import_module(module).__all__)


def list_commands(parser):
    subcommands = parser._subcommands_action
    for name, child in ({} if subcommands is None else subcommands.choices).items():
        yield from [f"{name} {action}" for action in list_commands(child)] or [name]


def test_the_reference_lists_exactly_the_commands():
    assert listed_in_reference("Commands") == sorted(list_commands(build_parser()))


def test_the_references_other_names_can_be_imported():
    assert [pkgutil.resolve_name(name) for name in listed_in_reference("Other documented names")]


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.+)", linked.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], page.name
