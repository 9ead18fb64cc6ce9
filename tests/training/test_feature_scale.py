"""One-hot features reach a model of the paper's size with a root mean square of 1, and a detector's unchanged."""

from pathlib import Path

import pytest
from support import dump_json, write_vqa

import relvqa
from relvqa.data.regions.regions import Regions
from relvqa.training.trainer import Trainer

CLASS_COUNT = 25
OPTIONS = {"channels": 8, "word_channels": 8}


@pytest.fixture
def label_data():
    content = {
        "images": [{"id": id_, "file_name": f"{id_}.jpg", "width": 100, "height": 80} for id_ in range(1, 13)],
        "annotations": [{"image_id": id_, "category_id": id_, "bbox": [10, 20, 30, 40]} for id_ in range(1, 13)],
        "categories": [{"id": id_, "name": f"class {id_}"} for id_ in range(CLASS_COUNT)],
    }
    regions = dump_json(Path("instances.json"), content)
    return {"data": write_vqa(Path("vqa")), "dataset": "vqa2", "regions": str(regions), "min_answer_count": 1}


def train_butd(data, **settings):
    result = relvqa.train(**data, model="butd", size="paper", options=OPTIONS, epochs=1, out="run", **settings)
    return relvqa.load(result["run"]).model


def create_butd(data):
    return relvqa.create_model("butd", dataset=relvqa.VQADataset(**data), **OPTIONS)


@pytest.mark.parametrize("get_model", [train_butd, create_butd])
def test_only_one_hot_features_are_scaled(get_model, label_data, demo, monkeypatch, tmp_path_factory):
    assert get_model(label_data).feature_scale == CLASS_COUNT**0.5
    monkeypatch.chdir(tmp_path_factory.mktemp("dense"))
    assert get_model({"data": demo}).feature_scale == 1


def test_a_resumed_run_keeps_its_scale(label_data, monkeypatch):
    def interrupt_fit(trainer):
        trainer.step = 1  # a run without steps is deleted
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(Regions, "needs_unit_scale", lambda regions, size: False)
        patches.setattr(Trainer, "fit", interrupt_fit)
        with pytest.raises(KeyboardInterrupt):
            train_butd(label_data)
    assert train_butd(label_data, resume=True).feature_scale == 1
