"""Models copy answers from scene graphs, even those that no training question has."""

import json

import numpy as np
import pytest

import relvqa

# The second half of each list is an answer in val only. "weather" is an attribute of the scene.
TERMS = {
    "name": ["dog", "cat", "lamp", "tree", "cup", "bus", "zebra", "piano", "tennis ball", "kite", "fork", "van"],
    "attribute": ["red", "blue", "green", "gray", "dark brown", "pink"],
    "predicate": ["holding", "riding", "near", "pulling", "sitting on", "above"],
    "weather": ["sunny", "rainy", "cloudy", "foggy", "stormy", "partly cloudy"],
}


def create_scene(random):
    """A chain of three objects, and the questions about it."""
    names = random.choice(TERMS["name"], 3, replace=False).tolist()
    attribute, predicate, weather = (str(random.choice(TERMS[kind])) for kind in ("attribute", "predicate", "weather"))
    objects = {str(row): {"name": name, "x": 30 * row, "y": 9, "w": 20, "h": 20} for row, name in enumerate(names)}
    objects["0"]["relations"] = [{"name": predicate, "object": "1"}]
    objects["2"]["attributes"] = [attribute]
    questions = {
        "name": (f"What is {attribute}?", names[2]),
        "predicate": (f"What does the {names[0]} do to the {names[1]}?", predicate),
    }
    scene = {"width": 100, "height": 50, "objects": objects}
    if random.random() < 0.5:
        return scene, questions | {"attribute": (f"What color is the {names[2]}?", attribute)}
    del objects["2"]["attributes"], questions["name"]
    return scene | {"weather": weather}, questions | {"weather": ("How is the weather?", weather)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    random = np.random.default_rng(0)
    for split, images in (("train", range(500)), ("val", range(500, 600))):
        scenes, records = {}, {}
        for image in images:
            scenes[image], questions = create_scene(random)
            for kind, (question, answer) in questions.items():
                if (answer in TERMS[kind][len(TERMS[kind]) // 2 :]) == (split == "val"):
                    record = {"imageId": image, "question": question, "answer": answer, "types": {"detailed": kind}}
                    records[f"{image}-{kind}"] = record
        (directory / f"{split}_sceneGraphs.json").write_text(json.dumps(scenes))
        (directory / f"{split}_balanced_questions.json").write_text(json.dumps(records))
    return directory


def train_model(data, **settings):
    settings = {"size": "small", "graph": "semantic", "options": {"channels": 32, "word_channels": 8}} | settings
    return relvqa.train(data=data, out="run", device="cpu", precision="32", **settings)


@pytest.mark.parametrize(("model", "conv"), [("regat", None), ("multigraph", None), ("multigraph", "GATv2Conv")])
def test_it_gives_answers_that_training_never_gave(data, model, conv):
    scores = train_model(data, model=model, conv=conv, epochs=4, batch_size=32)["scores"]["val"]
    assert min(scores["by_question_type"][kind] for kind in TERMS) > 50


@pytest.mark.parametrize("settings", [{"min_answer_count": 1}, {"options": {"matcher": "none"}}])
def test_the_answers_are_extended_only_by_default_and_for_copying(data, settings):
    run = relvqa.load(train_model(data, max_steps=1, **settings)["run"])
    assert sorted(run.answers) == sorted(term for terms in TERMS.values() for term in terms[: len(terms) // 2])
