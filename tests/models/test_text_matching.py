"""A model compares words and answers with the regions: by their features' text side, or else by their names."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from support import random_boxes
from torch_geometric.loader import DataLoader

import relvqa
from relvqa import InputError
from relvqa.data.store import Image, open_store, write_store
from relvqa.data.text_side import TextSide, TextSpace
from relvqa.models import MODELS, Sizes
from relvqa.models.matchers import embedding
from relvqa.models.regions import get_edges
from relvqa.models.registry import ModelSpec

TRAINING_WORDS = ["dog", "cat", "horse", "sheep", "table", "lamp", "window", "bird"]
UNKNOWN_WORDS = ["zebra", "giraffe", "umbrella", "piano"]
WIDTH = 48
SIDE = TextSide(TextSpace("detector", "", 0, WIDTH), TextSpace("backbone", "", WIDTH + 2, WIDTH))
SETTINGS = {"model": "multigraph", "size": "small", "graph": "spatial", "device": "cpu", "precision": "32"}
SETTINGS |= {"options": {"channels": 48}}


def embed_randomly(space, words):
    """A replacement for a text tower: a random direction for each word."""
    seeds = [zlib.crc32(f"{space.model} {word}".encode()) for word in words]
    vectors = np.array([np.random.default_rng(seed).normal(size=WIDTH) for seed in seeds])
    return torch.nn.functional.normalize(torch.from_numpy(vectors).float(), dim=1)


def create_features(names):
    """In each space, a region's logit is 4 for its name, and about -6 for another."""
    calibration = torch.tensor([[-0.6 * 3, 10 / 3]]).expand(len(names), -1)
    return torch.cat(
        [part for space in (SIDE.detector, SIDE.backbone) for part in (3 * embed_randomly(space, names), calibration)],
        1,
    )


def write_dataset(directory, kind):
    """Rows of objects. Questions ask for the neighbor of one of `TRAINING_WORDS`, or in val of `UNKNOWN_WORDS`."""
    random = np.random.default_rng(0)
    images = []
    questions = {"train": [], "val": []}
    for image in range(440):
        split = "train" if image < 400 else "val"
        names = random.choice(TRAINING_WORDS, random.integers(4, 7), replace=False).tolist()
        anchor = int(random.integers(1, len(names) - 1))
        if split == "val":
            names[anchor] = str(random.choice(UNKNOWN_WORDS))
        boxes = [[100 * index, 100, 100 * index + 80, 200] for index in range(len(names))]
        features = create_features(names) if kind == "text side" else np.ones((len(names), 2))
        images.append(Image(image, features, boxes, (640, 480), names=names if kind == "names" else None))
        for side, step in (("left", -1), ("right", 1)):
            question = f"What is {side} of the {names[anchor]}?"
            questions[split].append({"image_id": image, "question": question, "answer": names[anchor + step]})
    extractor = json.dumps({"detector": "", "text_side": asdict(SIDE)}) if kind == "text side" else None
    write_store(directory / "regions.h5", images, extractor)
    for split, records in questions.items():
        (directory / f"{split}.json").write_text(json.dumps(records))
    (directory / "dataset.yaml").write_text("train: train.json\nval: val.json\n")
    return directory


@pytest.fixture(scope="module", autouse=True)
def _patch_text_embeddings():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedding, "embed_texts", embed_randomly)
        yield


@pytest.fixture(scope="module", params=["text side", "names"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def data(kind, tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("objects"), kind)


@pytest.fixture(scope="module")
def result(data, tmp_path_factory, _isolate_cache_and_threads, _patch_text_embeddings):
    return relvqa.train(data=data, out=tmp_path_factory.mktemp("runs") / "run", epochs=6, batch_size=64, **SETTINGS)


@pytest.fixture(scope="module")
def run(result):
    return relvqa.load(result["run"], "cpu", "32")


def create_untrained_model(data, settings=None, name="multigraph", **options):
    dataset = relvqa.VQADataset(data, graph="spatial", **settings or {})
    model = relvqa.create_model(name, dataset=dataset, size="small", **options)
    return model, next(iter(DataLoader(dataset, 6)))


def test_it_finds_the_neighbor_of_an_out_of_vocabulary_object(result, run, data):
    assert result["scores"]["val"]["accuracy"] > 90
    assert relvqa.evaluate(run)["accuracy"] == result["scores"]["val"]["accuracy"]
    for record in json.loads((data / "val.json").read_text())[:2]:
        assert list(run.ask(record["image_id"], record["question"], top=1)) == [record["answer"]]


def test_the_run_records_the_matcher(run, kind):
    record = run.directory.read_record()
    assert record.data_options["matcher"] == {"text side": "embedding", "names": "terms"}[kind]
    assert record.config.options["matcher"] is None  # so `--init` resolves it again for other data


@pytest.mark.parametrize(
    ("options", "matcher", "dropout", "alignment"),
    [
        ({}, "embedding", 0.25, 0.0),
        ({"text_side": False}, "terms", 0.1, 0.0),
        ({"text_side": False, "names": False}, "none", 0.1, 0.25),
    ],
)
def test_the_resolved_options_build_the_same_model(options, matcher, dropout, alignment):
    sizes = Sizes(20, 7, 2 * WIDTH + 4, text_side=SIDE, named=True)
    spec = ModelSpec.from_options("multigraph", "small", None, None, options | {"classifier_dropout": 0.3}, {})
    resolved = spec.cls.resolve_data_options(sizes, spec.options)
    assert resolved == {"matcher": matcher, "word_dropout": dropout, "alignment": alignment}
    implicit = spec.build_model(sizes)
    explicit = MODELS["multigraph"](sizes, **spec.cls.small, **resolved, classifier_dropout=0.3)
    assert repr(implicit) == repr(explicit)
    assert (implicit.word_dropout.rate, implicit.alignment) == (dropout, alignment)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("regat", {"name_dropout": 0.3}),
        ("multigraph", {"name_dropout": 0.3}),
        ("multigraph", {"feature_dropout": 0.3, "matcher": "none"}),
    ],
)
def test_an_option_of_another_matcher_is_refused(model, options):
    with pytest.raises(relvqa.InputError, match=f"{next(iter(options))} does nothing when matcher is none"):
        relvqa.create_model(model, size="small", **options)


@torch.no_grad()
def test_a_question_gets_the_same_logits_however_it_is_batched(run, data):
    loader = run.create_loader(run.training_dataset, run.training_dataset.get_split("val"))
    rows = np.arange(8)
    expected = run(loader.load_batch(rows)[0]).logits
    items = relvqa.VQADataset(data, "val", like=run)[:8]
    padded, _ = loader.load_batch(rows, layout=loader.create_layout(8))
    assert padded.regions.size > 8

    def reverse_nodes(item):
        item.update({key: item[key].flip(0) for key in ("x", "box")})
        item.edge_index = item.num_nodes - 1 - item.edge_index
        if "names" in item:
            item.names = item.names[::-1]
        return item

    for actual in (
        run(loader.load_batch(rows, share_images=True)[0]).logits,
        run(padded).logits[:8],
        run(next(iter(DataLoader(items, 8)))).logits,
        torch.cat([run(reverse_nodes(item)).logits for item in items]),
    ):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_words_and_answers_match_the_regions_that_they_name(run, kind):
    """Whatever the features' scale, the logits are the pretrained model's."""
    loader = run.create_loader(run.training_dataset, run.training_dataset.get_split("val"))
    batch, _ = loader.load_batch(np.array([0]))
    words = run.vocabulary.tokenize_text(batch.text[0])
    matches = run.model.matcher(batch, get_edges(batch), run.model.feature_scale)
    if kind == "names":
        names = loader.get_metadata(0).names
        assert (matches.words > 0).tolist() == [[word == name for word in words] for name in names]
    else:
        stored = torch.from_numpy(loader.source.regions.read_features(loader.images[:1]))
        assert run.model.feature_scale != 1
        torch.testing.assert_close(matches.words, SIDE.detector.logits(stored, embed_randomly(SIDE.detector, words)))
        space_logits = [
            space.logits(stored, embed_randomly(space, run.answers)) for space in (SIDE.detector, SIDE.backbone)
        ]
        torch.testing.assert_close(matches.answers, torch.stack(space_logits, dim=2) @ run.model.matcher.space_weights)


@pytest.mark.parametrize("kind", ["text side"], indirect=True)  # test_layout.py compiles the other
def test_it_compiles_as_one_graph(run):
    batch, _ = run.create_loader(run.training_dataset, run.training_dataset.get_split("val")).load_batch(np.arange(4))
    torch.compiler.reset()
    compiled = torch.compile(run.model.forward, backend="eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(compiled(batch).logits, run(batch).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"geometry": False}, {"name": "regat"}, {"name": "regat", "fusion": "ban"}])
def test_gradients_reach_every_parameter_also_in_bf16(data, options):
    model, batch = create_untrained_model(data, **options)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(batch)
    (output.logits.square().sum() + (0 if output.penalty is None else output.penalty.sum())).backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())


@torch.no_grad()
@pytest.mark.parametrize(
    ("settings", "options", "uses_positions"),
    [
        ({}, {}, True),
        ({}, {"geometry": False}, False),
        ({}, {"graph": "none"}, True),
        ({"control": "no-edges"}, {}, True),
        ({}, {"text_side": False, "names": False}, True),
    ],
)
def test_only_the_geometry_option_removes_the_geometry(data, settings, options, uses_positions):
    model, batch = create_untrained_model(data, settings, **options)
    before = model.eval()(batch).logits
    batch.box = batch.box + random_boxes(len(batch.box))[:, :2].round().repeat(1, 2)
    assert torch.equal(model(batch).logits, before) != uses_positions


@pytest.mark.parametrize("kind", ["names"], indirect=True)
def test_a_run_that_reads_names_refuses_regions_without_them(run, data):
    item = relvqa.VQADataset(data, "val", like=run)[0]
    del item.names
    with pytest.raises(InputError, match="`terms` for each node"):
        run(item)
    write_store("bare.h5", [image._replace(names=None) for image in open_store(data / "regions.h5").iterate_images()])
    with pytest.raises(InputError, match="reads the regions' names"):
        run.ask(0, "What is left of the dog?", dataset=run.open_images(Path("bare.h5")))


def test_an_unseen_word_needs_the_questions_text(run, data):
    item = relvqa.VQADataset(data, "val", like=run)[0]
    del item.text
    with pytest.raises(InputError, match="no `text` to read them from"):
        run(item)


@pytest.mark.cuda
def test_a_step_does_not_wait_for_the_device(data):
    on_gpu = relvqa.load(relvqa.train(data=data, max_steps=1, **SETTINGS)["run"], "cuda", "32").train()
    dataset = on_gpu.training_dataset
    batch, _ = on_gpu.create_loader(dataset, dataset.get_split("val")).load_batch(np.arange(8))
    for mode in ("default", "error"):  # the first step may set libraries up
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast("cuda", torch.bfloat16):
                logits = on_gpu(batch).logits
            logits.sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


def test_training_refuses_an_option_of_another_matcher(demo):
    with pytest.raises(relvqa.InputError, match="feature_dropout does nothing when matcher is terms"):
        relvqa.train(data=demo, model="multigraph", size="small", options={"feature_dropout": 0.3})
