"""Every model learns to attend to the region that the question names."""

import itertools
import json

import numpy as np
import pytest

import relvqa
from relvqa.data.store import Image, write_store
from relvqa.models import MODELS

OBJECTS = "otter", "kite", "lamp"
COLORS = "red", "green", "blue", "white"
EXCLUDED_MODELS = "mdan", "mcan-large", "question-only"  # answers nothing; is mcan at this size; is tested below
EPOCH_OVERRIDES = {"mcan": 5, "visual7w": 5, "mlan": 3, "diff-dan": 3, "diff-dcn": 3}


@pytest.fixture(scope="module")
def color_dataset(tmp_path_factory):
    """Three objects in every coloring. The mean of the regions gives only the commonest color, which scores 56.25."""
    directory = tmp_path_factory.mktemp("colors")
    images, records = [], []
    for image, colors in enumerate(6 * list(itertools.product(range(4), repeat=3))):
        features = np.c_[np.eye(3), np.eye(4)[list(colors)]]
        images.append(Image(image, features, np.tile([10, 10, 60, 60], (3, 1)), (640, 480)))
        for name, color in zip(OBJECTS, colors, strict=True):
            records.append({"image_id": image, "question": f"The {name}?", "answer": COLORS[color]})
    write_store(directory / "regions.h5", images)
    (directory / "questions.json").write_text(json.dumps(records))
    (directory / "dataset.yaml").write_text("train: questions.json\n")
    return directory


def train_and_score(data, model, **settings):
    defaults = {"size": "small", "batch_size": 16, "precision": "32", "device": "cpu", "epochs": 2}
    overrides = {"epochs": EPOCH_OVERRIDES[model], "lr": 2e-3} if model in EPOCH_OVERRIDES else {}
    return relvqa.train(data=data, model=model, **defaults | overrides | settings)["scores"]["val"]["accuracy"]


@pytest.mark.parametrize("model", [name for name in MODELS if name not in EXCLUDED_MODELS])
def test_it_attends_to_the_object_that_the_question_names(color_dataset, model):
    assert train_and_score(color_dataset, model) > 90


@pytest.mark.parametrize(
    ("model", "options"),
    [("question-only", {}), ("visual7w", {"attention": False}), ("rdan", {"visual_attention": False})],
)
def test_a_model_without_attention_stays_at_the_baseline(color_dataset, model, options):
    assert train_and_score(color_dataset, model, options=options, epochs=2) < 60
