"""The layout of figures, measured after Matplotlib has rendered them."""

import re
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex, to_rgba
from matplotlib.patches import FancyArrowPatch
from support import build_model, collate_samples, random_samples
from torch_geometric.data import Data

import relvqa
from relvqa.data.questions.words import WORD_PATTERN
from relvqa.evaluation.attention_maps import collect_attention
from relvqa.experiments.ensemble import create_ensemble
from relvqa.explain import canvas, draw_graph
from relvqa.explain.answer_figure import AttentionMaps, Panel, draw_answer, draw_ensemble
from relvqa.explain.scene import Edge, Scene, format_label
from relvqa.explain.style import PALETTE
from relvqa.explain.words import TokenizedQuestion
from relvqa.graphs import SpatialGraph

QUESTION = "What is on the left of the extraordinarily wide WWWWWWWWWWWWWWWWWWWW table, and " * 3
ANSWERS = {"a very long answer " * 5: 1.0, "no": 0.0}
EDGES = [Edge(i, j, "standing right next to, left of", 1, 12.3) for i, j in [(0, 1), (2, 0), (3, 4), (5, 6), (7, 1)]]


class RenderedFigure:
    def __init__(self, figure):
        with rc_context({"text.hinting": "no_hinting"}):
            FigureCanvasAgg(figure)
            figure.draw_without_rendering()
            self.texts = [(text.get_text(), text.get_window_extent()) for text in figure.axes[0].texts]
        self.figure = figure
        self.words = [text for text, _ in self.texts]
        self.tags = [patch for patch in figure.axes[0].patches if patch.get_gid() == "tag"]
        self.arrows = [patch for patch in figure.axes[0].patches if isinstance(patch, FancyArrowPatch)]

    def get_region_index(self, tag):
        (text,) = (text for text, extent in self.texts if tag.get_window_extent().overlaps(extent))
        return int(re.search(r"#(\d+)", text)[1])

    def list_arrow_pairs(self):
        """Return the region indices at the tail and head of each arrow on an image, which must cross no tag."""
        pairs = []
        for arrow in self.arrows:
            line = arrow.get_transform().transform(arrow._path_original.vertices)
            ends = [[tag for tag in self.tags if tag.get_window_extent().padded(5).contains(*line[i])] for i in (0, -1)]
            if len(line) > 2:  # a card's arrow is straight
                (tail,), (head,) = ends
                assert not any(tag.get_window_extent().count_contains(line) for tag in self.tags)
                pairs.append((self.get_region_index(tail), self.get_region_index(head)))
        return pairs

    def assert_legible(self):
        for (a, first), (b, second) in combinations(self.texts, 2):
            assert not first.overlaps(second), (a, b)
        for first, second in combinations(self.tags, 2):
            assert not first.get_window_extent().overlaps(second.get_window_extent())
        for text, extent in self.texts:
            assert self.figure.bbox.count_contains(extent.corners()) == 4, text
        colors = {(self.get_region_index(tag), to_hex(tag.get_facecolor())) for tag in self.tags}
        assert len(colors) == len({index for index, _ in colors})


@pytest.fixture
def figures(monkeypatch):
    drawn = []

    def capture_figure(figure, path, dpi):
        drawn.append(RenderedFigure(figure))
        Path(path).touch()

    monkeypatch.setattr(canvas, "save_figure", capture_figure)
    return drawn


def build_panel(scene, question, attention, title="model", edges=None):
    return Panel(title, scene, TokenizedQuestion(question, WORD_PATTERN), attention, edges)


def create_crowded_scene(kind, count=12):
    steps = np.arange(count)[:, None]
    corners = np.random.default_rng(0).uniform(0, 300, (count, 2))
    boxes, size = {
        "nested": ([0, 0, 640, 480] + steps * [6, 6, -6, -6], (640, 480)),
        "identical": (np.tile([300, 200, 310, 210], (count, 1)), (640, 480)),
        "cornered": ([-20, -20, 0, 0] + steps * [0, 0, 1, 1], (640, 480)),
        "panorama": ([0, 0, 300, 100] + steps * [40, 0, 40, 0], (4000, 100)),
        "scattered": (np.hstack([corners, corners + 150]), (480, 640)),
    }[kind]
    PIL.Image.new("RGB", size, "teal").save("photo.png")
    names = [("a thing with a long name " * (1 + region % 2))[: 4 + 5 * region] for region in range(count)]
    return Scene(boxes.astype(float), size, names, None if kind == "cornered" else Path("photo.png"))


def create_dense_attention(count=12, words=42):
    random = np.random.default_rng(0)
    regions = np.r_[0.3, 0.3, 0.3, np.full(count - 3, 0.1 / (count - 3))]
    step = AttentionMaps(regions, random.dirichlet(np.ones(words)))
    flows = random.dirichlet(np.ones(words), words), random.dirichlet(np.ones(count), words)
    return AttentionMaps(regions, step.words, [("A step with a long name " * 3, step)] * 2, *flows)


@pytest.mark.parametrize("kind", ["nested", "identical", "cornered", "panorama", "scattered"])
def test_no_labels_collide_and_each_arrow_joins_its_two_tags(figures, kind):
    scene = create_crowded_scene(kind)
    panel = build_panel(scene, "Why?", AttentionMaps(create_dense_attention().regions, None), edges=EDGES)
    draw_answer(panel, ANSWERS).save("a.png")
    draw_ensemble([replace(panel, title="a model " * 9, caption="it says " * 9)], ANSWERS).save("a.png")
    pairs = [edge[:2] for edge in EDGES]
    for figure, expected in zip(figures, (pairs, pairs[:3]), strict=True):
        figure.assert_legible()
        assert figure.list_arrow_pairs() == expected


def test_a_long_question_with_steps_heatmaps_and_caveats_fits_the_figure(figures):
    caveats = ["A caveat. " * 40, "x" * 400]
    panel = build_panel(create_crowded_scene("scattered"), QUESTION, create_dense_attention(), edges=EDGES)
    draw_answer(panel, ANSWERS, caveats).save("a.png")
    figures[0].assert_legible()


@pytest.mark.parametrize("count", [1, 14, 100])
def test_a_graph_of_any_size_is_legible_and_shows_only_existing_edges(figures, count):
    scene = create_crowded_scene("scattered", count)
    data = Data(x=torch.zeros(count, 1), box=torch.tensor(scene.boxes), image_size=torch.tensor([scene.size]))
    data.edge_index = torch.combinations(torch.arange(count)).T
    draw_graph(data, "a.png", names=scene.names)
    figures[0].assert_legible()
    joined = figures[0].list_arrow_pairs()
    assert len(joined) == min(6, count - 1) and all(subject < target for subject, target in joined)


def test_two_boxes_that_coincide_both_show():
    data = Data(box=torch.tensor([[100.0, 100, 500, 400]] * 2), image_size=torch.tensor([[640, 480]]))
    data.edge_index = torch.tensor([[0], [1]])
    draw_graph(data, "a.png")
    left_sides = np.asarray(PIL.Image.open("a.png"))[200:500, 140:175] / 255
    for color in PALETTE[:2]:
        assert np.isclose(left_sides, to_rgba(color), atol=0.1).all(2).any(1).mean() > 0.8


def test_a_direction_label_gives_the_position_of_the_subject():
    centers = torch.cartesian_prod(*[torch.tensor([0.0, 30, 100])] * 2)
    box = torch.cat([centers, centers + 10], dim=1)
    graph = SpatialGraph()(Data(x=torch.zeros(9, 1), box=box, image_size=torch.tensor([[900, 900]])))
    assert set(graph.edge_type.tolist()) == {0, *range(4, 12)}
    for (subject, target), kind in zip(graph.edge_index.T.tolist(), graph.edge_type.tolist(), strict=True):
        right, down = (centers[subject] - centers[target]).tolist()
        offsets = {"right of": right, "left of": -right, "below": down, "above": -down, SpatialGraph.labels[0]: 0}
        assert offsets[format_label(SpatialGraph.labels[kind])] == max(abs(right), abs(down))


@pytest.mark.parametrize(("name", "has_words"), [("san", False), ("rdan", True)])
def test_each_step_has_a_panel_with_its_attention(figures, name, has_words):
    batch = collate_samples(random_samples([6], [4]))
    model = build_model(name, steps=3)
    attention = collect_attention(model, batch)
    output = model(batch)
    draw_answer(build_panel(create_crowded_scene("nested", 6), "a b c d", attention, name), ANSWERS).save("a.png")
    assert [text for text in figures[0].words if text.startswith("Step")] == ["Step 1", "Step 2", "Step 3"]
    for column, (_, step) in enumerate(attention.steps):
        assert step.regions == pytest.approx(output.region_attention[:, column].tolist())
        assert step.words == (pytest.approx(output.word_attention[:, column].tolist()) if has_words else None)


def test_dfaf_heatmaps_match_its_equation(figures):
    model = build_model("dfaf", heads=1, gates=False)
    flow = model.word_intra[0]
    words = []
    flow.register_forward_pre_hook(lambda _, arguments: words.append(arguments[0]))
    attention = collect_attention(model, collate_samples(random_samples([6], [4])))
    scores = flow.query(words[0]) @ flow.key(words[0]).T / words[0].shape[1] ** 0.5
    np.testing.assert_allclose(attention.words_to_words, scores.softmax(1).detach(), atol=1e-6)
    np.testing.assert_allclose(attention.words_to_regions.sum(1), np.ones(4), atol=1e-6)
    draw_answer(build_panel(create_crowded_scene("nested", 6), "Is it left? yes unread", attention), ANSWERS).save(
        "a.png"
    )
    assert figures[0].words.count("left") == 2 and figures[0].words.count("unread") == 1


def test_an_ensemble_shows_the_answer_of_each_member(figures, graph_runs):
    create_ensemble(list(graph_runs.values()), out="three")
    relvqa.load("three").ask(61, "What is the man riding?", picture="a.png")
    (figure,) = figures
    figure.assert_legible()
    assert not any("°" in text for text in figure.words)
    for graph, run in graph_runs.items():
        ((answer, score),) = relvqa.load(run).ask(61, "What is the man riding?", top=1).items()
        caption = figure.words[figure.words.index(f"regat (graph: {graph})") + 1]
        assert caption == f"Alone it answers: {answer} ({score:.0%})"


def test_a_true_or_false_run_shows_words(figures, graph_runs):
    run = relvqa.load(graph_runs["spatial"])
    run.answers = ["1"] + ["0"] * (len(run.answers) - 1)
    run.ask(61, "Is he riding?", top=99, picture="a.png")
    assert {"true", "false"} <= set(figures[0].words)


def test_every_format_keeps_text_as_text():
    special_text = "$\\x$<&\x01"
    scene = replace(create_crowded_scene("nested", 3), names=[special_text] * 3)
    uniform = np.ones(3) / 3
    attention = AttentionMaps(uniform, None, [(special_text, AttentionMaps(uniform, None))], None, uniform[None])
    with rc_context({"text.usetex": True, "svg.fonttype": "none"}):
        panel = build_panel(scene, special_text, attention, special_text, [Edge(0, 1, special_text)])
        picture = draw_answer(panel, {special_text: 1.0})
        for suffix in ("png", "pdf", "svg"):
            picture.save(f"a.{suffix}")
    texts = [element.text for element in ElementTree.parse("a.svg").findall(".//{*}text")]
    assert texts.count("$\\x$<&\ufffd") == 4  # the question, the answer, the edge and the step
    assert b"/Type3" not in Path("a.pdf").read_bytes()
