import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import TINY, are_different, dump_json, random_boxes, random_images, run_command, vqa_records

import relvqa
from relvqa import InputError
from relvqa.data.batching.batch import Labels
from relvqa.data.dataset import open_dataset
from relvqa.data.store import Image, write_store
from relvqa.experiments.ensemble import create_ensemble
from relvqa.models import Output, Recipe
from relvqa.tasks.choice import ChoiceObjective

ANIMALS = ["A cat.", "A big dog.", "Cow.", "A horse.", "An owl.", "A small fish."]
QUICK = {"size": "small", "epochs": 12, "batch_size": 32, "device": "cpu", "precision": "32"}


@pytest.fixture(scope="module")
def visual7w(tmp_path_factory):
    """Telling: which animal is in the image, among scenery. Pointing: which of four animals is the named one."""
    directory, random = tmp_path_factory.mktemp("visual7w"), np.random.default_rng(0)
    stored, telling, pointing, boxes = [], [], [], []
    for image in range(400):
        animals, split = random.permutation(6)[:4].tolist(), ("train",) * 3 + ("val",)
        entry = {"image_id": image, "filename": f"v7w_{image}.jpg", "split": split[image // 2 % 4]}
        box, is_telling = random_boxes(4).round().numpy(), image % 2
        stored.append(
            Image(entry["filename"], np.eye(8)[[animals[0], 6, 7, 7] if is_telling else animals], box, (640, 480))
        )
        first = len(boxes)
        boxes += [
            {"box_id": first + n, "name": "", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}
            for n, (x1, y1, x2, y2) in enumerate(box.astype(int).tolist())
        ]
        pairs = []
        for n in range(1 if is_telling else 4):
            options = [ANIMALS[a] for a in animals] if is_telling else [first + (n + k) % 4 for k in range(4)]
            text = "What animal is it?" if is_telling else f"Which is {ANIMALS[animals[n]]}"
            kind = {"type": "what" if is_telling else "which", "answer": options[0], "multiple_choices": options[1:]}
            pairs.append({"qa_id": 4 * image + n, "image_id": image, "question": text} | kind)
        (telling if is_telling else pointing).append(entry | {"qa_pairs": pairs})
    write_store(directory / "regions.h5", stored)
    dump_json(directory / "dataset_v7w_telling.json", {"images": telling})
    dump_json(directory / "dataset_v7w_pointing.json", {"images": pointing, "boxes": boxes})
    return directory


@pytest.fixture(scope="module")
def telling_runs(visual7w, tmp_path_factory, _isolate_cache_and_threads):
    root, models = tmp_path_factory.mktemp("telling"), ("where-to-look", "visual7w", "butd", "question-only")
    return {m: relvqa.train(data=visual7w, dataset="telling", model=m, out=str(root / m), **QUICK) for m in models}


def load_val_batch(run, count=3):
    model = relvqa.load(run["run"], "cpu", "32")
    dataset = model.open_dataset()
    return model, model.create_loader(dataset, dataset.get_split("val")).load_batch(np.arange(count))[0]


def test_models_use_the_image_and_question_only_is_at_chance(telling_runs):
    for name, result in telling_runs.items():
        accuracy = result["scores"]["val"]["accuracy"]
        assert accuracy < 50 if name == "question-only" else accuracy > 90, name
        assert relvqa.evaluate(result["run"])["by_answer_type"] == {"what": accuracy}


def test_pointing(visual7w):
    result = relvqa.train(data=visual7w, dataset="pointing", model="visual7w", **QUICK | {"epochs": 6})
    assert result["scores"]["val"]["accuracy"] > 85
    with pytest.raises(InputError, match="boxes, which need --model visual7w"):
        relvqa.train(data=visual7w, dataset="pointing", model="butd", **QUICK)


def test_correct_choice_index_is_uniform(visual7w):
    questions = open_dataset(relvqa.Config(data=visual7w, dataset="pointing")).get_split("train")
    indices = [
        choices.index(answer)
        for choices, answer in zip(questions.choices.to_rows(), questions.answers.to_list(), strict=True)
    ]
    assert np.abs(np.bincount(indices) / len(indices) - 0.25).max() < 0.06


@torch.no_grad()
def test_where_to_look_attends_per_choice_and_is_permutation_equivariant(telling_runs):
    loaded, batch = load_val_batch(telling_runs["where-to-look"], 1)
    model, candidates, question = loaded.model, torch.randn(4, 64), torch.randn(1, 128)
    scores, _, maps = model.score_candidates(batch, question, candidates, batch.choices.segments)
    assert are_different(maps[:, 0], maps[:, 1])
    torch.testing.assert_close(
        model.score_candidates(batch, question, candidates.flip(0), batch.choices.segments)[0], scores.flip(0)
    )


@torch.no_grad()
def test_telling_scores_the_log_likelihood_of_each_word_and_of_the_end(telling_runs):
    loaded, batch = load_val_batch(telling_runs["visual7w"], 1)
    model, choices = loaded.model, batch.choices
    scores = loaded(batch).logits[0]
    # The token that ends the question becomes word 0, so that the answer can be read as more of the question.
    assert batch.tokens.all() and choices.tokens.all()
    model.embedding.tables[0].weight[0] = model.end_token
    model.end_token = None
    for score, answer in zip(scores, choices.tokens.split(choices.sequences.segments.counts.tolist()), strict=True):
        expected, tokens = 0, torch.cat([batch.tokens, torch.tensor([0])])
        for token in [*answer.tolist(), -1]:
            longer = replace(
                batch,
                tokens=tokens,
                sequences=type(batch.sequences).from_segments(type(batch.regions).from_counts([len(tokens)])),
            )
            expected += model.head(model.encode_question(longer)[0][:, :128]).log_softmax(1)[0, token]
            tokens = torch.cat([tokens, torch.tensor([token])])
        torch.testing.assert_close(score, expected, atol=1e-4, rtol=1e-4)


def test_margin_is_the_difference_in_vote_fractions():
    votes, voters = torch.tensor([[6.0, 3, 0], [0, 1, 0], [0, 1, 0]]), torch.tensor([10, 1, 1])
    labels = Labels(None, voters, None, torch.ones(3), choice_votes=votes)
    output = Output(torch.tensor([[1.0, 0.9, 0.5], [0.5, 0.2, 0.0], [0.0, 3.0, -1e4]]), None, None)
    loss = ChoiceObjective(Recipe(loss="margin"), None, 0, 1)(output, labels)
    torch.testing.assert_close(loss, torch.tensor([0.2, 1.3, 0.0]))


def test_asking_and_ensembles_take_choices(telling_runs, capsys):
    runs = [telling_runs[name]["run"] for name in ("where-to-look", "butd")]
    result = run_command(capsys, "ask", runs[0], 7, "What animal is it?", "--choices", "cow", "An owl", "1")
    assert set(result["answers"]) == {"cow", "An owl", "1"} and sum(result["answers"].values()) == pytest.approx(1)
    scores = relvqa.load(runs[1]).ask(7, "What animal is it?", choices=["Cow", "an  OWL", "zebra"])
    assert scores["zebra"] == 0 < min(scores["Cow"], scores["an  OWL"])
    with pytest.raises(InputError, match="needs choices"):
        relvqa.load(runs[0]).ask(7, "What animal is it?")
    assert create_ensemble(runs, "both", fit=True)["scores"]["val"]["accuracy"] > 90


def test_vqa_multiple_choice_is_scored_by_the_official_metric(tmp_path, capsys):
    write_store(tmp_path / "regions.h5", random_images())
    for split, ids in (("train2014", range(1, 9)), ("val2014", range(9, 13))):
        questions, annotations = vqa_records(ids)
        for question, annotation in zip(questions, annotations, strict=True):
            question["multiple_choices"] = [
                annotation["answers"][0]["answer"],
                "never given",
                f"no {annotation['image_id']}",
            ]
        dump_json(tmp_path / f"MultipleChoice_mscoco_{split}_questions.json", {"questions": questions})
        annotation_file = dump_json(tmp_path / f"mscoco_{split}_annotations.json", {"annotations": annotations})
    run = relvqa.train(data=tmp_path, model="butd", **TINY)["run"]
    assert relvqa.evaluate(run, results="results.json")["accuracy"] == 100  # the others are not in the vocabulary
    assert run_command(capsys, "score", "results.json", annotation_file)["accuracy"] == 100


CUSTOM_FILES = {
    "q.jsonl": json.dumps({"image": 1, "question": "What?", "answer": "Red", "choices": ["blue", "red", 2]}),
    "a.csv": "image_id,question,answer,candidates\n1,What?,Red,blue|red|2",
    "b.csv": "Image ID,Question,Choice A,Choice B,Choice C,Choice D,Answer\n1,What?,2.0,blue,RED,,red",
}


def open_custom_dataset(directory, name, text):
    write_store(directory / "regions.h5", random_images())
    (directory / name).write_text(text)
    (directory / "dataset.yaml").write_text(f"val: {name}")
    return open_dataset(relvqa.Config(data=directory))


@pytest.mark.parametrize("name", CUSTOM_FILES)
def test_custom_dataset_choices(tmp_path, name):
    assert sorted(open_custom_dataset(tmp_path, name, CUSTOM_FILES[name]).get_split("val").choices.to_list()) == [
        "2",
        "blue",
        "red",
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [("1,What?,B,blue|red", "line 2: the answer 'b' is not among"), ("1,What?,a,a|b\n2,Who?,a,", "1 to 1000 choices")],
)
def test_invalid_choices_are_rejected(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        open_custom_dataset(tmp_path, "q.csv", f"image_id,question,answer,choices\n{rows}")
