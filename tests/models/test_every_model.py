"""What must hold for every registered model."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

import numpy as np
import pytest
import torch
from support import collate_samples, random_boxes, random_samples
from torch.utils.flop_counter import FlopCounterMode

import relvqa
from relvqa.data.dataset import open_dataset
from relvqa.data.store import Image, write_store
from relvqa.evaluation.inference import predict_probabilities
from relvqa.models import MODELS
from relvqa.nn import WordEmbedding
from relvqa.nn.fusion import FUSIONS
from relvqa.training.trainer import Trainer
from relvqa.utils.options import get_default_options, get_option_parameters

CASES = [{"model": name} for name in MODELS if name != "mdan"]  # which answers nothing, and has its own tests
CASES += [{"model": "regat", "fusion": fusion, "graph": "spatial"} for fusion in FUSIONS]
CASES += [{"model": name, "graph": "spatial"} for name in ("mcan", "dfaf")] + [{"model": "regat", "graph": "none"}]
pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(case.values()))


def build_model(case):
    settings = {key: value for key, value in case.items() if key != "model"}
    return relvqa.create_model(case["model"], size="small", words=20, answers=7, region_channels=12, **settings)


def create_samples():
    return random_samples(counts=[5, 1, 40, 12, 3, 2], lengths=[3, 7, 1, 14, 2, 5])


def test_gradients_reach_every_parameter(case):
    model = build_model(case)
    output = model(collate_samples(create_samples()))
    (output.logits.square().sum(1) + (0 if output.penalty is None else output.penalty)).sum().backward()
    assert output.question.shape == (6, model.question_channels) and output.joint.shape == (6, model.joint_channels)
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name
        # A softmax ignores a shift of its scores, and so the bias of the layer that gives them.
        assert parameter.grad.any() or name.endswith(("bias", "offset")), name


def test_no_option_leaves_a_parameter_unused(case):
    """DDP stalls on a parameter that gets no gradient."""

    def assert_all_used(**options):
        model = build_model(case | options)
        output = model(collate_samples(items))
        loss = output.logits.square().sum() + (0 if output.penalty is None else output.penalty.sum())
        loss.backward()
        assert all(p.grad is not None for p in model.parameters() if p.requires_grad), options

    items = create_samples()[:2]
    model = MODELS[case["model"]]
    unused_options = model.find_unused_options(
        get_default_options(model) | model.small | {"fusion": model.default_fusion} | case
    )
    for name, parameter in get_option_parameters(model).items():
        if name in unused_options:
            continue
        annotation = parameter.annotation
        for value in (
            (True, False) if annotation is bool else get_args(annotation) if get_origin(annotation) is Literal else ()
        ):
            assert_all_used(**{name: value})


@torch.no_grad()
def test_padding_batch_and_region_order_change_nothing(case):
    model, items = build_model(case).eval(), create_samples()
    expected = torch.cat([model(collate_samples([item])).logits for item in items])
    shuffled = [item | {key: item[key].flip(0) for key in ("x", "box")} for item in items]
    for batch in (
        collate_samples(items),
        collate_samples(items, width=50),
        collate_samples(items, groups=[np.array([4, 0]), np.array([2]), np.array([1, 5, 3])]),
        collate_samples(shuffled),
    ):
        torch.testing.assert_close(model(batch).logits, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_linear_layers_do_no_work_on_padding(case):
    def count_flops(items):
        with FlopCounterMode(display=False) as counter:
            model(collate_samples(items))
        return sum(counter.get_flop_counts()["Global"].get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))

    model, items = build_model(case).eval(), create_samples()
    # Padding this batch would nearly quadruple it. The allowance is for the box bias, which is per pair.
    assert 0 < count_flops(items) <= 1.03 * sum(count_flops([item]) for item in items)


def test_bf16_stays_close_and_finite(case):
    model, batch = build_model(case).eval(), collate_samples(create_samples()[:2])
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(batch).logits.float()
    logits.sum().backward()
    expected = model(batch).logits
    assert (logits - expected).norm() < 0.05 * expected.norm()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)


@pytest.fixture(scope="module")
def animal_dataset(tmp_path_factory):
    """One region of each image is one of four animals, and the question is always the same."""
    directory, random = tmp_path_factory.mktemp("animals"), np.random.default_rng(0)
    images, records = [], []
    for image in range(200):
        classes = np.r_[image % 4, random.integers(4, 8, random.integers(0, 3))]
        images.append(Image(image, np.eye(8)[classes], random_boxes(len(classes)).numpy(), (640, 480)))
        records += [{"image_id": image, "question": "Which animal?", "answer": f"animal {image % 4}"}] * (1 + image % 2)
    write_store(directory / "regions.h5", images)
    (directory / "questions.json").write_text(json.dumps(records))
    (directory / "dataset.yaml").write_text("train: questions.json\n")
    return directory


def test_it_learns_from_the_image_and_reloads_unchanged(case, animal_dataset, monkeypatch):
    trainers, fit = [], Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda trainer: (trainers.append(trainer), fit(trainer)))
    settings = {"size": "small", "epochs": 5, "batch_size": 32, "lr": 2e-3, "precision": "32", "device": "cpu"}
    settings["epochs"] *= 2 if case["model"] == "mlan" else 1  # it sees a region only through a GRU
    result = relvqa.train(data=animal_dataset, **settings, **case)
    accuracy = result["scores"]["val"]["accuracy"]
    assert accuracy < 60 if case["model"] == "question-only" else accuracy > 90

    loaded, dataset = relvqa.load(result["run"], "cpu", "32"), open_dataset(relvqa.Config(data=animal_dataset))
    loader, trained = loaded.create_loader(dataset, dataset.get_split("val")), trainers[0].setup
    rows = np.arange(len(loader))
    with torch.no_grad():
        logits = trained.network.eval().model(trained.eval_loaders["val"].load_batch(rows)[0]).logits
        assert torch.equal(loaded(loader.load_batch(rows)[0]).logits, logits)
    # Evaluation computes what depends only on an image once for all its questions.
    assert loader.load_batch(rows, share_images=True)[0].rows is not None
    torch.testing.assert_close(next(predict_probabilities(loaded.network, loader, "32", [rows])), logits.softmax(1))


def test_it_takes_glove_of_any_width(case, animal_dataset):
    Path("glove.txt").write_text("which 1 2 3\nanimal 4 5 6\n")
    model = relvqa.load(
        relvqa.train(data=animal_dataset, size="small", glove="glove.txt", max_steps=1, lr=1e-9, **case)["run"]
    )
    embedding = next(module for module in model.modules() if isinstance(module, WordEmbedding))
    assert embedding.tables[0].weight[model.vocabulary.words.index("animal")].tolist() == pytest.approx([4, 5, 6])
