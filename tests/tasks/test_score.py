"""`relvqa score` on other programs' results, on subsets, and on results that answer another split."""

import json
from pathlib import Path

import pytest
from support import dump_json, random_images, vqa_records

from relvqa.config import DataConfig
from relvqa.data.dataset import open_dataset
from relvqa.data.store import write_store
from relvqa.tasks.results import write_results
from relvqa.tasks.score import score_results
from relvqa.utils.errors import InputError


def write_json_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def write_answers(answers):
    return dump_json(Path("results.json"), [{"question_id": id_, "answer": answer} for id_, answer in answers.items()])


def write_vqa_annotations(name, answers):
    records = [{"question_id": id_, "answers": [{"answer": answer}] * 10} for id_, answer in answers.items()]
    return dump_json(Path(name), {"annotations": records})


def write_custom_dataset(**images_by_split):
    Path("d").mkdir()
    write_store("d/regions.h5", random_images(40, regions=2))
    Path("d/dataset.yaml").write_text("".join(f"{split}: {split}.csv\n" for split in images_by_split))
    for split, images in images_by_split.items():
        rows = "".join(f"{image},Is it red?,yes\n" for image in images)
        Path(f"d/{split}.csv").write_text("image_id,question,answer\n" + rows)
    return open_dataset(DataConfig(data="d"))


def test_row_numbers_that_fit_two_splits_need_the_split_named():
    write_custom_dataset(train=[1, 2, 3], val=[4, 5], test=[6, 7])
    results = write_answers({0: "yes", 1: "no"})
    for annotations in ("d/val.csv", "d"):
        with pytest.raises(InputError, match=r"fit the splits val and test equally.*--split val"):
            score_results(results, annotations)
        assert score_results(results, annotations, split="val")["accuracy"] == 50


def test_written_results_identify_their_split():
    dataset = write_custom_dataset(train=[1, 2, 3], val=[4, 5], test=[6, 7])
    write_results(Path("r.json"), dataset.benchmark, "test", dataset.get_split("test"), ["yes", "no"])
    assert score_results("r.json", "d/test.csv")["accuracy"] == score_results("r.json", "d")["accuracy"] == 50
    with pytest.raises(InputError, match=r"answers another split than .*val\.csv"):
        score_results("r.json", "d/val.csv")


def test_a_directory_offers_the_val_split_that_training_holds_out():
    val = write_custom_dataset(train=range(1, 31)).get_split("val")
    summary = score_results(write_answers(dict.fromkeys(val.ids, "yes")), "d")
    assert (summary["accuracy"], summary["questions"]) == (100, 3)


@pytest.mark.parametrize("name", ["answers.jsonl", "answers.json"])
def test_generated_text_is_normalized_for_gqa_and_vqa(name):
    write_json_lines(name, [{"question_id": 1, "prompt": "?", "text": "Yes."}, {"question_id": 2.0, "text": "Two"}])
    question = {"imageId": "n1", "question": "?"}
    gqa = dump_json(Path("gqa.json"), {"1": question | {"answer": "yes"}, "2": question | {"answer": "2"}})
    assert score_results(name, gqa)["accuracy"] == 50
    assert score_results(name, write_vqa_annotations("vqa.json", {1: "yes", 2: "2"}))["accuracy"] == 100


def test_generated_textvqa_answers_are_joined_by_image_and_prompt():
    pairs = [("what brand?", "nike"), ("what time?", "5")]
    records = [
        {"question_id": index, "image_id": "0a1b", "question": text, "answers": [answer] * 10}
        for index, (text, answer) in enumerate(pairs, 100)
    ]
    annotations = dump_json(Path("TextVQA_0.5.1_val.json"), {"data": records})
    entries = [
        {"question_id": "0a1b", "prompt": f"What {word}?\nBe brief.", "text": "Nike"} for word in ("time", "brand")
    ]
    assert score_results(write_json_lines("answers.jsonl", entries), annotations)["accuracy"] == 50


def test_unknown_format_error_lists_the_known_formats():
    results = write_json_lines("answers.jsonl", [{"id": 1, "output": "yes"}] * 2)
    with pytest.raises(InputError, match=r"entry 1: is in no known results format.*LLaVA"):
        score_results(results, write_vqa_annotations("vqa.json", {1: "yes"}))


def test_a_subset_is_given_by_its_ids_or_by_its_annotations():
    results = write_answers(dict.fromkeys([1, 2, 3], "yes"))
    ids = dump_json(Path("counterexamples.json"), [1, 3])
    with pytest.raises(InputError, match="--ids"):
        score_results(results, ids)
    full = write_vqa_annotations("v2_mscoco_val2014_annotations.json", {1: "yes", 2: "yes", 3: "no"})
    subset = write_vqa_annotations("subset.json", {1: "yes", 3: "no"})
    for summary in (
        score_results(results, ids),
        score_results(results, full, ids=ids),
        score_results(results, subset),
    ):
        assert (summary["accuracy"], summary["questions"]) == (50, 2)
    with pytest.raises(InputError, match="1 ids are not in"):
        score_results(results, full, ids=dump_json(Path("other.json"), [1, 9]))


def test_aokvqa_results_may_answer_both_tasks_and_omit_difficult_direct_answers():
    question = {"image_id": 1, "question": "?", "choices": ["tea", "soup"], "correct_choice_idx": 0}
    question["direct_answers"] = ["tea"] + ["milk"] * 9
    records = [question | {"question_id": id_, "difficult_direct_answer": id_ == "b"} for id_ in "ab"]
    annotations = dump_json(Path("aokvqa_v1p0_val.json"), records)
    answers = {"a": {"multiple_choice": "tea", "direct_answer": "tea"}, "b": {"multiple_choice": "soup"}}
    results = dump_json(Path("results.json"), answers)
    summaries = score_results(results, annotations)
    assert (summaries["multiple_choice"]["accuracy"], summaries["direct_answer"]["accuracy"]) == (50, 33.33)
    assert score_results(results, annotations, dataset="aokvqa-direct")["accuracy"] == 33.33


def test_daquar_is_also_scored_on_all_questions_by_set_equality():
    answers = ["desk", "book, lamp", "book, lamp", "bed"]
    Path("qa.894.raw.test.txt").write_text("".join(f"what is in the image1 ?\n{answer}\n" for answer in answers))
    Path("results.txt").write_text("desk\nlamp,book\nbook\nbed\n\n")
    summary = score_results("results.txt", "qa.894.raw.test.txt")
    assert (summary["accuracy"], summary["set_accuracy"]) == (100, 75)


@pytest.mark.parametrize(("answer_count", "is_vqa"), [(10, True), (1, False)])
def test_dataset_without_ten_answers_per_question_is_not_titled_vqa(answer_count, is_vqa):
    for split, images in (("train2014", [1, 2]), ("val2014", [3])):
        questions, annotations = vqa_records(images)
        annotations = [record | {"answers": record["answers"][:answer_count]} for record in annotations]
        dump_json(Path(f"OpenEnded_mscoco_{split}_questions.json"), {"questions": questions})
        dump_json(Path(f"mscoco_{split}_annotations.json"), {"annotations": annotations})
    write_store("regions.h5", random_images())
    assert ("VQA v1" in open_dataset(DataConfig(data=".")).benchmark.format_title("val")) == is_vqa


@pytest.mark.parametrize(("answer", "title"), [("cube", "a subset of CLEVR"), ("bus", "an unnamed set in CLEVR's")])
def test_dataset_with_other_answers_is_not_titled_clevr(answer, title):
    question = {"question_index": 0, "image_filename": "1.png", "question": "What is it?", "answer": answer}
    dump_json(Path("CLEVR_val_questions.json"), {"questions": [question]})
    write_store("regions.h5", random_images())
    assert open_dataset(DataConfig(data=".")).benchmark.format_title("val").startswith(title)


def score_one_record(result, **fields):
    annotations = write_json_lines("test.jsonl", [{"question_id": 1, "image_id": 1, "question": "What?"} | fields])
    return score_results(write_json_lines("results.jsonl", [{"question_id": 1} | result]), annotations)


def test_ground_truth_beside_a_prediction_is_not_scored():
    with pytest.raises(InputError, match="either `answer` or `prediction`"):
        score_one_record({"answer": "red", "prediction": "blue"}, answer="red")
    assert score_one_record({"prediction": "Red."}, answer="red")["accuracy"] == 100


def test_generated_text_matches_unanimous_votes_of_a_custom_dataset():
    assert score_one_record({"text": "Two."}, answers=["two"] * 10)["accuracy"] == 100


def test_a_choice_letter_is_refused_unless_it_is_a_choice():
    with pytest.raises(InputError, match="is a letter"):
        score_one_record({"text": "B"}, choices=["red", "blue"], answer="blue")
    assert score_one_record({"text": "B."}, choices=["a", "b"], answer="b")["accuracy"] == 100


def test_results_may_be_a_csv_file():
    Path("test.csv").write_text("question_id,image_id,question,answer\n7,1,What?,red\n8,2,What?,red\n")
    Path("results.csv").write_text("question_id,answer\n8,red\n7,blue\n")
    assert score_results("results.csv", "test.csv")["accuracy"] == 50
