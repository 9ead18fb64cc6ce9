"""`ask` about an edited PyG `Data`. A used edit must give the scores of calling the run on the item."""

import copy
import json

import pytest
import torch
from support import TINY
from torch_geometric.data import Batch, Data

import relvqa
from relvqa import InputError


@pytest.fixture(scope="module")
def runs(graph_runs, tmp_path_factory):
    """The demo's runs, and two on scene graphs: "terms" reads no `x`, and "plain" no terms and no boxes."""
    root = tmp_path_factory.mktemp("scenes")
    paths = dict(graph_runs)
    data = root / "data"
    data.mkdir()
    scenes = {}
    for image in range(4):
        objects = {
            f"{image}{index}": {
                "name": f"thing{image}{index}",
                "attributes": ["red", f"kind{index}"],
                "x": 20 * index,
                "y": image,
                "w": 9,
                "h": 9,
                "relations": [],
            }
            for index in range(5)
        }
        scenes[str(image)] = {"width": 100, "height": 100, "objects": objects}
    questions = {key: {"imageId": key, "question": f"Is thing{key}0 red?", "answer": key} for key in scenes}
    (data / "train_sceneGraphs.json").write_text(json.dumps(scenes))
    (data / "train_balanced_questions.json").write_text(json.dumps(questions))
    for name, options in {"terms": {"matcher": "terms"}, "plain": {"matcher": "none", "boxes": False}}.items():
        settings = TINY | {"max_steps": 1, "options": TINY["options"] | options}
        paths[name] = relvqa.train(data=data, graph="spatial", out=str(root / name), **settings)["run"]
    loaded = {name: relvqa.load(path, "cpu") for name, path in paths.items()}
    return {name: (run, relvqa.VQADataset(run.record.config.data, like=run)[0]) for name, run in loaded.items()}


def replace_attributes(**functions):
    """Return an edit that replaces each attribute by its function of the item."""
    return lambda item: item.update({key: function(item) for key, function in functions.items()})


def remove_attribute(key):
    return lambda item: (item.pop(key), item)[1]


REVERSE_X = replace_attributes(x=lambda item: item.x.flip(0))
SHRINK_BOXES = replace_attributes(box=lambda item: item.box / 2)
RENAME = replace_attributes(names=lambda item: ["zebra", *item.names[1:]])
REPLACE_TERMS = replace_attributes(terms=lambda item: [["zebra", "blue"], *item.terms[1:]])


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("spatial", lambda item: item.edge_subgraph(item.edge_type < 6)),
        ("spatial", replace_attributes(edge_type=lambda item: item.edge_type.clamp(max=2))),
        ("spatial", replace_attributes(edge_weight=lambda item: torch.rand(item.num_edges))),
        ("implicit", SHRINK_BOXES),
        ("plain", REVERSE_X),
        ("terms", REPLACE_TERMS),
        (
            "terms",
            lambda item: item.subgraph(torch.tensor([0, 2])).update(
                {"terms": item.terms[:3:2], "names": item.names[:3:2]}
            ),
        ),
    ],
)
@torch.no_grad()
def test_an_edit_is_used(runs, name, edit):
    run, item = runs[name]
    edited = edit(copy.deepcopy(item))
    scores = run.network.objective.compute_probabilities(run(edited))[0]
    answers = run.ask(edited, item.text, top=99)
    assert answers == pytest.approx(dict(zip(run.answers, scores.tolist(), strict=True)), abs=1e-6)
    assert answers != run.ask(item, item.text, top=99)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("terms", REVERSE_X, "`x` was edited"),
        ("terms", RENAME, "new name 'zebra', and the run reads its `terms`"),
        ("plain", REPLACE_TERMS, "reads only `x`"),
        ("plain", SHRINK_BOXES, "reads no boxes"),
        ("spatial", replace_attributes(pos=lambda item: item.pos + 1), "`pos` was edited"),
        ("implicit", lambda item: item.edge_subgraph(item.edge_type == 0), "attends over all pairs"),
        ("spatial", remove_attribute("edge_type"), "has no `edge_type`"),
        ("spatial", replace_attributes(edge_type=lambda item: item.edge_type + 1000), "edge type 1000"),
        ("spatial", replace_attributes(edge_index=lambda item: item.edge_index + 99), "node 99"),
        ("spatial", replace_attributes(edge_attr=lambda item: torch.ones(item.num_edges)), "edge_attr is 1 wide"),
        ("spatial", replace_attributes(x=lambda item: item.x[:, :2]), "x is 2 wide"),
        ("spatial", replace_attributes(x=lambda item: item.x / 0), "`x` must be a tensor of finite"),
        ("spatial", replace_attributes(box=lambda item: item.box.roll(2, 1)), "is inverted"),
        ("spatial", replace_attributes(names=lambda item: item.names[1:]), "`names` must be a list"),
        ("spatial", lambda item: Batch.from_data_list([item]), "is a batch"),
    ],
)
def test_an_unread_or_invalid_edit_is_refused_by_name(runs, name, edit, message):
    run, item = runs[name]
    with pytest.raises(InputError, match=f"the Data.*{message}"):
        run.ask(edit(copy.deepcopy(item)), item.text)


def test_a_new_data_object_is_answered_and_drawn_as_its_stored_image(runs):
    run, item = runs["implicit"]
    data = Data(x=item.x, box=item.box, image_size=item.image_size, names=item.names, terms=item.get("terms"))
    request = {"question": "Who is riding a zebra?", "choices": run.answers[:3]}
    assert run.ask(data, **request) == pytest.approx(run.ask(item.image_id, **request), abs=1e-6)
    assert "edge_index" not in data
    figures = (run.draw_answer(image, **request).figure for image in (data, item.image_id))
    first, second = ([text.get_text() for text in figure.axes[0].texts] for figure in figures)
    assert first == second
