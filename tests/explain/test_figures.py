import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest
import torch
from matplotlib import rc_context
from support import ROOT, TINY, build_model, collate_samples, random_samples, run_command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch_geometric.data import Data

import relvqa
from relvqa import InputError
from relvqa.data.questions.words import WORD_PATTERN
from relvqa.evaluation.ask_inputs import resolve_photo
from relvqa.evaluation.attention_maps import AttentionMaps, collect_attention
from relvqa.explain import draw_graph
from relvqa.explain.answer_figure import Panel, draw_answer
from relvqa.explain.regions import assign_colors
from relvqa.explain.scene import Scene
from relvqa.explain.words import TokenizedQuestion
from relvqa.graphs import SpatialGraph
from relvqa.models import MODELS
from relvqa.vision.photos import open_photo


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("question-only", "mdan")])
def test_every_model_with_attention_gives_attention_maps(name):
    batch = collate_samples(random_samples([6], [4]))
    batch = replace(batch, edge_index=batch.edge_index[:, :0], edge_type=batch.edge_type[:0])
    attention = collect_attention(build_model(name), batch)
    assert (
        attention.regions.shape == (6,) and attention.regions.sum() == pytest.approx(1) and attention.regions.std() > 0
    )
    assert attention.words is None or attention.words.shape == (4,)


def test_the_attended_region_is_the_one_that_does_not_fade():
    PIL.Image.new("RGB", (720, 480), "#00ff00").save("photo.png")
    scene = Scene(np.array([[0, 0, 360, 480], [360, 0, 720, 480]]), (720, 480), photo=Path("photo.png"))
    attention = AttentionMaps(np.array([0.0, 1.0]), None)
    panel = Panel("a model", scene, TokenizedQuestion("Why?", WORD_PATTERN), attention)
    draw_answer(panel, {"yes": 1.0}).save("why.png")
    red = np.asarray(PIL.Image.open("why.png"))[400, :, 0]
    assert red[250] > 100 and red[750] == 0


def test_ask_agrees_with_evaluate_and_draws_markup_literally(graph_runs, demo, capsys):
    relvqa.evaluate(run := graph_runs["semantic"], results="results.json")
    answers = {row["question_id"]: row["answer"] for row in json.loads(Path("results.json").read_text())}
    model = relvqa.load(run)
    for row in map(json.loads, (demo / "val.jsonl").read_text().splitlines()[::6]):
        assert next(iter(model.ask(row["image_id"], row["question"]))) == answers[row["question_id"]]
    with rc_context({"svg.fonttype": "none"}):
        result = run_command(
            capsys, "ask", run, 61, r"Is $\frac{$ [red]<b>it[/red] $x^2$?", "--picture", "a.svg", "--top", 2
        )
    assert next(iter(result["answers"])) == result["answer"] and len(result["answers"]) == 2
    assert all(word in Path("a.svg").read_text() for word in (r">$\frac{$<", ">[red]&lt;b&gt;it[/red]<", ">$x^2$?<"))


@pytest.mark.parametrize(
    ("image", "question", "settings", "message"),
    [
        (9999, "Who?", {}, "holds no image 9999"),
        ("photos/61.jpg", "Who?", {}, "no such photo"),
        ("absent.jpg", "Who?", {}, "no such photo, and no such image"),
        (61, " ? ", {}, "has no words"),
        (61, "Who? " * 999, {}, "the limit is 1,000"),
        (61, "Who?", {"top": 0}, "--top must be"),
        (61, "Who?", {"picture": "a.txt"}, "must end in .png"),
        ("photo.png", "Who?", {}, "trained on features from synthetic demo"),
        ("photo.png", "Who?", {"picture": "./photo.png"}, "is the photo itself"),
    ],
)
def test_an_invalid_request_is_refused(graph_runs, image, question, settings, message):
    PIL.Image.new("RGB", (9, 9)).save("photo.png")
    with pytest.raises(InputError, match=message):
        relvqa.load(graph_runs["implicit"]).ask(image, question, **settings)


def test_a_graph_is_drawn_with_its_labels(demo, capsys, monkeypatch):
    box = torch.tensor([[0.0, 0, 300, 300], [50, 50, 90, 90]])
    graph = SpatialGraph()(Data(x=torch.zeros(2, 1), box=box, image_size=torch.tensor([[400, 400]])))
    with rc_context({"svg.fonttype": "none"}):
        draw_graph(graph, "graph.svg", SpatialGraph.labels, names=["$a$", "b"])
    text = Path("graph.svg").read_text()
    assert ">2 regions, 2 edges<" in text and ">#0 $a$<" in text
    assert all(f">{SpatialGraph.labels[kind]}<" in text for kind in graph.edge_type.tolist() if kind)

    # The remaining assertions are about the counts, which do not depend on the rendering.
    monkeypatch.setattr("relvqa.explain.canvas.save_figure", lambda figure, path, dpi: Path(path).touch())

    def run_draw(graph, *flags):
        return run_command(capsys, "draw", 61, "--data", demo, "--graph", graph, "--picture", "graph.png", *flags)

    nodes = run_draw("none")["regions"]
    assert (
        run_draw("implicit")["edges"] == nodes * (nodes - 1)
        and run_draw("implicit", "--region", 0)["edges"] == 2 * nodes - 2
    )
    assert run_draw("all")["edges"] == run_draw("spatial")["edges"] + run_draw("semantic")["edges"]
    assert run_draw(ROOT / "graphs/nearest.py", "--graph-options.k", 2)["edges"] == 2 * nodes


@pytest.mark.curves
def test_a_run_has_its_curves_and_tensorboard_gets_its_metrics(demo):
    relvqa.train(data=demo, tensorboard=True, out="run", **TINY)
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert PIL.Image.open("run/curves.png").width == 900  # the loss, and the accuracy
    events = EventAccumulator("run/tensorboard").Reload().Scalars("val_accuracy")
    assert [(event.step, event.value) for event in events] == [
        (r["step"], pytest.approx(r["val_accuracy"])) for r in rows
    ]


def test_a_picture_displays_the_png_that_it_saves():
    data = Data(box=torch.tensor([[0.0, 0, 9, 9]]), image_size=torch.tensor([[9, 9]]), edge_index=torch.zeros(2, 0))
    picture = draw_graph(data)
    picture.save("graph.png")
    assert picture._repr_png_() == Path("graph.png").read_bytes()


def test_a_color_is_independent_of_the_other_drawn_regions_and_differs_between_neighbors():
    scene = Scene(np.random.default_rng(0).permutation(40)[:, None] * [10.0, 0, 10, 0] + [0, 0, 10, 10], (400, 10))
    colors = assign_colors(scene, range(40))
    assert assign_colors(scene, [31, 7]) == {31: colors[31], 7: colors[7]}
    assert len({colors[region] for region in range(10)}) == 10
    assert all(colors[left] != colors[right] for left, right in pairwise(scene.boxes[:, 0].argsort()))


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "png"), ("P", "png"), ("I;16", "png"), ("CMYK", "tiff")])
def test_a_pil_image_is_decoded_as_its_file(mode, suffix):
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    options = {"transparency": 0} if mode == "P" else {}
    PIL.Image.linear_gradient("L").resize((8, 4)).convert(mode).save(path := Path(f"a.{suffix}"), exif=exif, **options)
    with path.open("rb") as stream, PIL.Image.open(stream) as image:
        actual, size = open_photo(resolve_photo(image))
    assert size == (4, 8) and np.array_equal(actual, open_photo(path)[0])
