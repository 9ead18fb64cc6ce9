import numpy as np
import pytest
import torch
from support import TINY, dump_json, random_images, run_command

import relvqa
from relvqa import InputError
from relvqa.data.batching.batch import Labels
from relvqa.data.dataset import open_dataset
from relvqa.data.store import Image, write_store
from relvqa.models import Output, Recipe
from relvqa.tasks.matching import RankingObjective
from relvqa.tasks.recall import compute_ranks

OBJECTS = [f"thing{number}" for number in range(20)]


@pytest.fixture(scope="module")
def caption_run(tmp_path_factory, _isolate_cache_and_threads):
    """Each image shows three of twenty things, which its two captions name. 100 images are held out."""
    directory, random = tmp_path_factory.mktemp("captions"), np.random.default_rng(0)
    objects = [random.permutation(20)[:3] for _ in range(500)]
    write_store(
        directory / "regions.h5", (Image(f"p{n}.jpg", np.eye(20)[indices]) for n, indices in enumerate(objects))
    )
    lines = [
        f"p{n}.jpg,a {' and a '.join(OBJECTS[i] for i in random.permutation(indices))},{'val' if n < 100 else 'train'}"
        for n, indices in enumerate(objects)
        for _ in range(2)
    ]
    (directory / "captions.csv").write_text("\n".join(["image,caption,split", *lines]))
    settings = {"size": "small", "epochs": 8, "batch_size": 50, "lr": 3e-3, "device": "cpu", "precision": "32"}
    return objects, relvqa.train(data=directory, model="mdan", out=str(directory / "run"), **settings)


def test_mdan_is_far_above_chance_on_held_out_images(caption_run, capsys):
    scores = caption_run[1]["scores"]["val"]
    assert (scores["images"], scores["captions"]) == (100, 200)
    for direction in ("image_to_text", "text_to_image"):  # chance is 1 and 10
        assert scores[direction]["recall_at_1"] > 60 and scores[direction]["recall_at_10"] > 95
    assert scores.items() <= run_command(capsys, "evaluate", caption_run[1]["run"], "--precision", "32").items()


def test_search_retrieves_from_the_runs_data_and_from_another_store(caption_run, capsys):
    objects, run = caption_run[0], caption_run[1]["run"]
    best = next(iter(run_command(capsys, "search", run, " and a ".join(OBJECTS[i] for i in objects[5]))["images"]))
    assert set(objects[int(best[1:])]) == set(objects[5])
    write_store("new.h5", [Image(name, np.eye(20)[[n]]) for n, name in enumerate(["zero", "one", "two"])])
    assert list(relvqa.load(run).search("a thing1", top=1, regions="new.h5")) == ["one"]
    with pytest.raises(InputError, match="knows none of the words"):
        relvqa.load(run).search("zebra")
    with pytest.raises(InputError, match="answers no questions"):
        relvqa.load(run).ask("p1", "What is a thing1?")


def test_task_mismatch_errors_name_the_required_option(caption_run, demo):
    data = relvqa.load(caption_run[1]["run"]).record.config.data
    with pytest.raises(InputError, match="pass --model mdan"):
        relvqa.train(data=data, **TINY)
    with pytest.raises(InputError, match="does not go with --debias"):
        relvqa.train(data=data, model="mdan", debias="lmh", **TINY)
    assert relvqa.train(data=demo, model="mdan", **TINY)["scores"]["val"]["captions"] == 48  # questions as sentences


def test_ranks_match_sorting_and_ties_count_against_the_model():
    images, sentences, image_index = torch.randn(30, 4), torch.randn(1500, 4), torch.arange(1500) % 30
    scores = sentences @ images.T
    caption_ranks, image_ranks = compute_ranks(images, sentences, image_index)
    assert image_ranks.tolist() == [
        1 + row.argsort(descending=True).tolist().index(i) for row, i in zip(scores, image_index.tolist(), strict=True)
    ]
    assert caption_ranks.tolist() == [
        1 + image_index[scores[:, i].argsort(descending=True)].tolist().index(i) for i in range(30)
    ]
    caption_ranks, image_ranks = compute_ranks(torch.ones(30, 4), torch.ones(1500, 4), image_index)
    assert set(image_ranks.tolist()) == {30} and set(caption_ranks.tolist()) == {1451}


@pytest.mark.parametrize("negatives", ["random", "hardest", "all"])
def test_the_ranking_loss_never_takes_a_caption_of_the_same_image_as_a_negative(negatives):
    s = torch.tensor([[5.0, 9, 4], [9, 5, 4], [6, 6, 7]])
    labels = Labels(None, None, None, torch.ones(3), image=torch.tensor([1, 1, 2]))
    loss = RankingObjective(Recipe(margin=2, negatives=negatives), None, 0, 1)(Output(s, None, None), labels)
    assert loss.tolist() == [(2 - 5 + 4) + (2 - 5 + 6)] * 2 + [(2 - 7 + 6) + 0]


def load_split_images(directory):
    write_store(directory / "regions.h5", random_images())
    dataset = open_dataset(relvqa.Config(data=directory))
    return {name: sorted(set(dataset.get_split(name).images.to_list())) for name in dataset.split_names}


def test_karpathy_joins_on_cocoid_and_trains_on_restval(tmp_path):
    images = [
        {"cocoid": n + 1, "imgid": n + 50, "filename": "x.jpg", "split": split, "sentences": [{"tokens": ["a", "b"]}]}
        for n, split in enumerate(["train", "restval", "val", "test"])
    ]
    dump_json(tmp_path / "dataset_coco.json", {"images": images})
    assert load_split_images(tmp_path) == {"train": ["1", "2"], "val": ["3"], "test": ["4"]}


def test_flickr_tokens_follow_the_lists_of_photos(tmp_path):
    lines = [f"{name}#{n}\tA dog, #1 ." for name in ("1.jpg", "2.jpg", "3.jpg", "4.jpg.1") for n in range(2)]
    (tmp_path / "Flickr8k.token.txt").write_text("\r\n".join([*lines, ""]))
    (tmp_path / "Flickr_8k.devImages.txt").write_text("2.jpg\n")
    assert load_split_images(tmp_path) == {"train": ["1", "3"], "val": ["2"]}


def test_an_image_in_two_splits_is_refused(tmp_path):
    (tmp_path / "captions.csv").write_text("image,caption,split\n1,a dog,train\n1,the dog,val\n")
    with pytest.raises(InputError, match=r"captions\.csv: 1 images are in more than one split"):
        load_split_images(tmp_path)
