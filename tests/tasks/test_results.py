"""For each benchmark: read its published files, write a results file, and score that file."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import dump_json, random_images, vqa_records

from relvqa.config import DataConfig
from relvqa.data.benchmarks import find_benchmarks
from relvqa.data.dataset import open_dataset
from relvqa.data.file_index import FileIndex
from relvqa.data.store import write_store
from relvqa.tasks.metrics import summarize_scores
from relvqa.tasks.results import write_results
from relvqa.tasks.score import score_results
from relvqa.utils.errors import InputError


def find_benchmark(name=None):
    (benchmark,) = find_benchmarks(FileIndex(Path()), DataConfig(dataset=name))
    return benchmark


def write_and_score(benchmark, split, answers, name="results.json"):
    """Write the results file, and return the accuracy that `summarize_scores` gives."""
    questions = benchmark.splits[split]()
    write_results(Path(name), benchmark, split, questions, answers)
    return summarize_scores(answers, questions, benchmark.metric)["accuracy"]


def read_written_results():
    return json.loads(Path("results.json").read_text())


@pytest.mark.parametrize(
    ("task", "choices", "predictions"),
    [
        ("telling", ["Red.", "A  cat.", "True."], ["red", "a cat"]),
        ("pointing", [7, 8, 9], ["[7, 0, 9, 2]", "[8, 0, 10, 2]"]),
    ],
)
def test_visual7w_results_hold_the_original_texts_and_box_ids(task, choices, predictions):
    pair = {"question": "Which?", "type": "which", "answer": choices[0], "multiple_choices": choices[1:]}
    images = [
        {"image_id": image, "split": split, "qa_pairs": [pair | {"qa_id": 10 * image + n} for n in (0, 1)]}
        for image, split in enumerate(["train", "val", "test"])
    ]
    boxes = [{"box_id": i, "x": i, "y": 0, "width": 2, "height": 2} for i in choices if task == "pointing"]
    Path(f"visual7w-{task}").mkdir()
    annotation_file = dump_json(Path(f"visual7w-{task}/dataset.json"), {"images": images, "boxes": boxes})
    assert (
        write_and_score(find_benchmark(), "test", predictions)
        == score_results("results.json", annotation_file)["accuracy"]
        == 50
    )
    assert read_written_results() == [
        {"qa_id": 20 + n, "question": "Which?", "candidates": [{"answer": choices[n]}]} for n in (0, 1)
    ]


def test_gqa_finds_its_ood_splits_and_warns_of_a_partial_submission(capsys):
    question = {"imageId": "n1", "question": "What?", "isBalanced": True}
    annotation_file = dump_json(Path("ood_testdev_tail.json"), {"001": question | {"answer": "red"}})
    dump_json(Path("test_balanced_questions.json"), {"002": question})
    dump_json(Path("submission_all_questions.json"), {"001": question, "002": question | {"isBalanced": False}})
    entries = [{"dataset_name": "gqa"}, {"image_id": "1", "question_id": 5, "question_str": "Who?", "answers": ["me"]}]
    np.save("train_balanced_questions.npy", np.array(entries))
    gqa = find_benchmark()
    assert gqa.splits["train"]().answers.to_list() == ["me"] and gqa.splits["ood-testdev-tail"]().ids == ["001"]
    for split, complete in (("test", False), ("submission", True)):
        questions = gqa.splits[split]()
        assert write_results(Path("results.json"), gqa, split, questions, ["red"] * len(questions)) == {
            "complete": complete
        }
        assert ("submission_all" in capsys.readouterr().err) != complete
    assert (
        read_written_results()[0] == {"questionId": "001", "prediction": "red"}
        and score_results("results.json", annotation_file)["accuracy"] == 100
    )


def test_clevr_results_are_lines_in_the_order_of_its_file():
    question = [{"question_index": i, "image_filename": "a.png", "question": "?", "answer": i} for i in (5, 3)]
    annotation_file = dump_json(Path("CLEVR_val_questions.json"), {"info": {}, "questions": question})
    for name in ("results.txt", "results.json"):
        assert (
            write_and_score(find_benchmark(), "val", ["5", "0"], name)
            == score_results(name, annotation_file)["accuracy"]
            == 50
        )
    assert Path("results.txt").read_text() == "5\n0\n"


def test_aokvqa_has_two_tasks():
    question = {"image_id": 1, "question": "?", "choices": ["Tea", "soup"], "correct_choice_idx": 0}
    question["direct_answers"] = ["tea"] * 2 + ["Tea"] * 8
    records = [question | {"question_id": id_, "difficult_direct_answer": id_ == "b"} for id_ in "ab"]
    annotation_file = dump_json(Path("aokvqa_v1p0_val.json"), records)
    assert (
        write_and_score(find_benchmark("aokvqa"), "val", ["Tea", "soup"])
        == score_results("results.json", annotation_file)["accuracy"]
        == 50
    )
    assert read_written_results() == {"a": {"multiple_choice": "Tea"}, "b": {"multiple_choice": "soup"}}
    assert (
        write_and_score(find_benchmark("aokvqa-direct"), "val", ["tea", "x"])
        == score_results("results.json", annotation_file)["accuracy"]
        == 66.67
    )
    assert read_written_results()["a"] == {"direct_answer": "tea"}


def test_textvqa_normalizes_even_unanimous_answers():
    question = {"question_id": 1, "image_id": "003a8ae2ef43b901", "question": "?", "answers": ["Joe's, two"] * 10}
    annotation_file = dump_json(Path("TextVQA_0.5.1_val.json"), {"dataset_name": "textvqa", "data": [question]})
    assert (
        write_and_score(find_benchmark(), "val", ["joe 's 2"])
        == score_results("results.json", annotation_file)["accuracy"]
        == 100
    )


def test_daquar_is_scored_on_the_questions_with_one_answer():
    lines = ["what is on the desk in the image3 ?", "tape_dispenser", "what is left of the image12 ?", "book, lamp"]
    Path("qa.894.raw.test.txt").write_text("\n".join([*lines, "how many are in this image3 in the image3 ?", "2", ""]))
    test = find_benchmark().splits["test"]()
    assert (test.ids, test.images.to_list()) == ([0, 1, 2], ["image3", "image12", "image3"])
    assert test.texts.to_list() == ["what is on the desk?", "what is left?", "how many are?"]
    assert write_and_score(find_benchmark(), "test", ["tape_dispenser", "book", "3"], "results.txt") == 50
    summary = score_results("results.txt", "qa.894.raw.test.txt")
    assert (summary["accuracy"], summary["questions"], summary["unscored_questions"]) == (50, 2, 1)
    assert "with one answer" in find_benchmark().format_title("test")


@pytest.mark.parametrize(
    ("description", "name", "splits"),
    [
        ("This is v1.0 of the VQA dataset.", "vqa1", ["train", "val"]),
        ("This is v1.0 of the OK-VQA dataset.", "okvqa", ["train", "test"]),
    ],
)
def test_okvqa_is_distinguished_from_vqa_v1_by_its_info(description, name, splits):
    for split, images in (("train2014", [1, 2]), ("val2014", [3])):
        questions, annotations = vqa_records(images)
        content = {"questions": questions, "info": {"description": description}}
        dump_json(Path(f"OpenEnded_mscoco_{split}_questions.json"), content)
        dump_json(Path(f"mscoco_{split}_annotations.json"), {"annotations": annotations})
    assert (find_benchmark().name, list(find_benchmark().splits)) == (name, splits)


def test_vqacp_v1_has_a_test_split_with_other_priors():
    for split, images in (("train", [1, 2]), ("test", [3])):
        for kind, records in zip(("questions", "annotations"), vqa_records(images), strict=True):
            dump_json(Path(f"vqacp_v1_{split}_{kind}.json"), records)
    write_store("regions.h5", random_images())
    dataset = open_dataset(DataConfig(data="."))
    assert dataset.scored_splits == ["val", "test"] and len(dataset.get_answered_split("test")) == 3


def test_one_of_karpathys_three_files_is_chosen_by_name():
    for name in ("coco", "flickr8k", "flickr30k"):
        image = {"filename": "1.jpg", "split": "train", "sentences": [{"tokens": [name]}]}
        dump_json(Path(f"dataset_{name}.json"), {"images": [image]})
    with pytest.raises(InputError, match="--dataset coco-captions or flickr8k or flickr30k"):
        find_benchmark()
    assert (
        find_benchmark("flickr30k").splits["train"]().texts.to_list() == ["flickr30k"]
        and not find_benchmark("flickr8k").is_published
    )


def test_archives_get_a_hint():
    Path("v2_Questions_Val_mscoco.zip").touch()
    with pytest.raises(InputError, match="unzip or unpack v2_Questions_Val"):
        find_benchmark()


@pytest.mark.parametrize("annotations", ["val.csv", "dataset.yaml", ".", "elsewhere/val.csv"])
def test_score_reads_a_custom_datasets_files(annotations):
    Path("dataset.yaml").write_text("train: train.csv\nval: val.csv\ncolumns: {answer: truth}")
    Path("train.csv").write_text("image_id,question,truth\n1,a,b\n")
    Path("val.csv").write_text("image_id,question,truth\n2,a,True\n2,b,-5\n")
    Path("elsewhere").mkdir()
    Path("elsewhere/val.csv").write_text("image_id,question,answer\n2,a,True\n2,b,-5\n")
    assert (
        write_and_score(find_benchmark(), "val", ["yes", "5"])
        == score_results("results.json", annotations)["accuracy"]
        == 50
    )
