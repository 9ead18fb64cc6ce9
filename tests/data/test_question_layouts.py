"""Datasets as they are downloaded or exported, and the `dataset.yaml` lines that resolve ambiguous ones."""

import csv
import json
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from support import random_images, run_command, write_vqa

from relvqa.config import DataConfig
from relvqa.data.benchmarks import find_benchmarks
from relvqa.data.dataset import open_dataset
from relvqa.data.file_index import FileIndex
from relvqa.data.formats.custom_questions import read_questions
from relvqa.data.store import Image, write_store
from relvqa.tasks.score import score_results
from relvqa.utils.errors import InputError


def write_records(name, records):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
    else:
        path.write_text("\n".join(map(json.dumps, records)) if path.suffix == ".jsonl" else json.dumps(records))
    return path


def build_records(images, **fields):
    return [{"image_id": image, "question": "What?", "answer": "a"} | fields for image in images]


def write_regions(ids):
    images = random_images(len(ids))
    write_store("regions.h5", [Image(id_, image.features) for id_, image in zip(ids, images, strict=True)])


def open_benchmark():
    (benchmark,) = find_benchmarks(FileIndex(Path()), DataConfig())
    return benchmark


def list_images(benchmark):
    return {name: [int(key) for key in read().images.to_list()] for name, read in benchmark.splits.items()}


def get_suggested_lines(message):
    """The `dataset.yaml` lines in the error that opening the current directory raises."""
    with pytest.raises(InputError, match=message) as error:
        open_benchmark()
    return [line.strip() for line in str(error.value).splitlines() if line.startswith("  ")]


def open_with_manifest(*lines):
    Path("dataset.yaml").write_text("\n".join(lines))
    return open_benchmark()


@pytest.mark.parametrize("manifest", ["", "train: data/train-*\nval: [data/validation-00000-of-00001-0a1b.parquet]"])
def test_shards_are_joined_with_unique_default_ids(manifest):
    write_records("data/train-00000-of-00002.parquet", build_records([1, 2]))
    write_records("data/train-00001-of-00002.parquet", build_records([3]))
    write_records("data/validation-00000-of-00001-0a1b.parquet", build_records([4]))
    benchmark = open_with_manifest(manifest) if manifest else open_benchmark()
    assert list_images(benchmark) == {"train": [1, 2, 3], "val": [4]}
    assert benchmark.splits["train"]().ids == [0, 1, 2]


def test_a_missing_shard_is_rejected_until_declared():
    write_records("data/train-00001-of-00002.parquet", build_records([3]))
    assert list_images(open_with_manifest(*get_suggested_lines("matches 1 shards.*total of 2"))) == {"train": [3]}
    with pytest.raises(InputError, match=r"`train: \*\.csv` matches no file"):
        open_with_manifest("train: '*.csv'")


def test_two_configurations_are_rejected_until_one_is_declared():
    for offset, name in enumerate(["en", "zh"]):
        write_records(f"{name}/train-00000-of-00001.parquet", build_records([1 + offset]))
        write_records(f"{name}/test/0000.parquet", build_records([3 + offset]))
    lines = get_suggested_lines("could be en/train.*, zh/train")
    assert list_images(open_with_manifest(*lines)) == {"train": [1], "test": [3]}


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_imagefolder_layout_names_photos_relative_to_each_metadata_file(suffix):
    for split in ("train", "validation"):
        write_records(f"{split}/metadata.{suffix}", [{"file_name": "0001.jpg", "question": "What?", "answer": "a"}])
    write_regions(["train/0001", "validation/0001"])
    dataset = open_dataset(DataConfig(data="."))
    assert [dataset.get_split(name).images.to_list() for name in ("train", "val")] == [
        ["train/0001"],
        ["validation/0001"],
    ]


def test_vqa_rad_is_split_by_phrase_type():
    phrase_types = ["freeform", "test_freeform", "para", "test_para"]
    records = [build_records([index], phrase_type=value)[0] for index, value in enumerate(phrase_types)]
    path = write_records("VQA_RAD Dataset Public.json", records)
    assert list_images(open_benchmark()) == {"train": [0, 2], "test": [1, 3]}
    path.unlink()
    write_records("trainset.json", records[::2])
    write_records("testset.json", records[1::2])
    assert list_images(open_benchmark()) == {"train": [0, 2], "test": [1, 3]}


@pytest.mark.parametrize("id_format", ["{}", "xmlab{}/source"])
def test_slake_joins_by_id_or_by_path_and_is_filtered_by_language(id_format):
    for index, name in enumerate(["train", "validate", "test"]):
        shared = {"img_id": index, "img_name": f"xmlab{index}/source.jpg", "content_type": "Organ"}
        texts = [("Which?", "Liver", "en"), ("哪个", "肝", "zh")]
        write_records(f"{name}.json", [shared | {"question": q, "answer": a, "q_lang": lang} for q, a, lang in texts])
    write_regions([id_format.format(index) for index in range(3)])
    val = open_dataset(DataConfig(data=".")).get_split("val")
    assert val.images.to_list() == [id_format.format(1)] * 2
    assert (val.tags["language"].to_list(), val.get_types().table) == (["en", "zh"], ["Organ"])
    assert open_with_manifest("where: {q_lang: en}").splits["test"]().answers.to_list() == ["liver"]


def test_empty_records_are_counted_and_listed(capsys):
    empty = [*build_records([2], answer=""), {}, *build_records([3], question=" ")]
    write_records("train.json", build_records([1]) + empty)
    write_records("val.json", build_records([4]))
    write_records("test.json", build_records([5]) + build_records([6], answer=None))
    write_regions(range(1, 7))
    report = run_command(capsys, "check", ".")
    assert report["problems"] == [] and report["own"]["train"]["questions"] == 1
    assert report["own"]["skipped_records"]["first"] == [
        "train.json, entry 3: has no image_id",
        "train.json, entry 4: has no question",
        "train.json, question 1: has no answer",
        "test.json, question 1: has no answer",
    ]
    test = open_benchmark().splits["test"]()
    assert (test.ids, test.scored_mask.tolist()) == ([0, 1], [True, False])


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("usage", ["train", "val", "test", "unused"], {"train": [0], "val": [1], "test": [2]}),
        ("split", ["train", "", "test"], {"train": [0], "test": [2]}),
        ("source", ["train2014", "val2014"], {"train": [0], "val": [1]}),
        ("usage", ["", "Hold-out"], {"train": [0], "test": [1]}),
        ("origin", ["web", "coco_test"], {"train": [0], "test": [1]}),
        ("Usage", ["Training", "PublicTest"], {"train": [0], "test": [1]}),
        ("partition", [0, 1, 2], {"train": [0], "val": [1], "test": [2]}),
        ("is_test", [False, True], {"train": [0], "test": [1]}),
    ],
)
def test_a_possible_split_column_is_rejected_until_declared(column, values, expected):
    write_records("train.csv", [build_records([index], **{column: value})[0] for index, value in enumerate(values)])
    as_split_column, as_plain_column = get_suggested_lines(column)
    assert list_images(open_with_manifest(as_split_column)) == expected
    assert list_images(open_with_manifest(as_plain_column)) == {"train": list(range(len(values)))}


def test_a_nested_split_field_is_read():
    write_records(
        "train.json", build_records([1], meta={"split": "train"}) + build_records([2], meta={"split": "test"})
    )
    assert list_images(open_benchmark()) == {"train": [1], "test": [2]}


def test_ids_that_restart_in_each_file_are_rejected_until_declared():
    write_records("train-00000-of-00002.csv", build_records([1], id=0))
    write_records("train-00001-of-00002.csv", build_records([2], id=0))
    assert open_with_manifest(*get_suggested_lines("have the id 0")).splits["train"]().ids == [0, 1]


def test_boxes_named_after_a_split_are_not_questions():
    Path("train.json").write_text(json.dumps({"images": [], "annotations": [{"image_id": 1, "bbox": [0, 0, 1, 1]}]}))
    assert find_benchmarks(FileIndex(Path()), DataConfig(), required=False) == []


def test_a_column_named_split_may_number_its_values():
    write_records("train.csv", build_records([1], split="train2014") + build_records([2], split="val2014"))
    assert list_images(open_benchmark()) == {"train": [1], "val": [2]}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"choices": "cat|dog|cup", "answer": "cat", "answer_idx": 1}, ["cat", "dog"]),
        ({"choices": "1|0|2", "answer": 0}, ["1", "0"]),
        ({"choices": "b|a", "answer": "A"}, ["b", "a"]),
        ({"choices": "cat|dog", "answer": "B"}, ["dog"]),
    ],
)
def test_an_answer_with_two_interpretations_is_rejected_until_declared(record, expected):
    write_records("train.csv", build_records([1], **record))
    lines = get_suggested_lines("train.csv, line 2")
    assert [open_with_manifest(line).splits["train"]().answers.to_list()[0] for line in lines] == expected


def test_one_non_index_answer_makes_all_answers_text():
    records = build_records([1], choices=["1", "0"], answer=0) + build_records([2], choices=["7", "8"], answer=8)
    assert [item.answers for item in read_questions(write_records("q.json", records))] == [["0"], ["8"]]


@pytest.mark.parametrize(
    "cells",
    [
        {"choices": "a||c"},
        {"choices": "['a', nan, 'c']"},
        {"choice_1": "a|b", "choice_2": "nan", "choice_3": "c"},
        {"choice_10": "c", "choice_8": "a", "choice_9": ""},
    ],
)
def test_a_choice_keeps_its_index(cells):
    (question,) = read_questions(write_records("q.csv", build_records([1], answer="", answer_index=2, **cells)))
    assert question.answers == ["c"] and len(question.choices) == 2


def test_repeated_answers_are_votes_under_the_vqa_metric():
    answers = [["a"] * 8 + ["b"], ["2"] * 8 + ["3"]]
    records = [{"image_id": 1, "question": f"Q{index}?", "answers": votes} for index, votes in enumerate(answers)]
    results = write_records("r.json", [{"question_id": 0, "answer": "b"}, {"question_id": 1, "answer": "two"}])
    assert score_results(results, write_records("q.parquet", records))["accuracy"] == round(50 * (8 / 27 + 1), 2)


def test_votes_that_differ_by_a_sign_need_a_declared_metric():
    write_records("train.json", build_records([1], answer=["-5"] * 4) + build_records([2], answer=["5"] * 4))
    assert [open_with_manifest(line).metric for line in get_suggested_lines("'-5' and '5'")] == ["votes", "vqa"]


def test_json_lines_in_a_json_file():
    write_records("q.jsonl", build_records([1, 2])).rename("train.json")
    assert list_images(open_benchmark()) == {"train": [1, 2]}


def test_llava_conversations():
    texts = ["<image>\nWhat?", "Kite", "Where?\n<image>", "Sky"]
    turns = [{"from": role, "value": text} for role, text in zip(["human", "gpt"] * 2, texts, strict=True)]
    records = [{"id": "7", "image": 7, "conversations": turns}, {"id": "8", "conversations": turns[:2]}]
    questions = list(read_questions(write_records("q.json", records)))
    assert [item[:4] for item in questions] == [(0, 7, "What?", ["kite"]), (1, 7, "Where?", ["sky"])]
    assert questions[0].skipped_records == ["q.json, entry 2: has no image_id"]


@pytest.mark.parametrize("export", ["full.json", "min.json", "min.csv"])
def test_label_studio_exports(export):
    data = {"image": "/data/upload/3/0a1b2c3d-shore.jpg", "q1": "What?", "q2": "Where?"}
    annotations = [{"answer1": ["Gull", "bird"], "answer2": ["sky"]}, {"answer1": ["gull"], "answer2": ["a|b"]}]
    if export == "full.json":
        results = [[{"from_name": name, "value": {"text": text}} for name, text in row.items()] for row in annotations]
        entries = [{"result": result} for result in results] + [{"result": results[0], "was_cancelled": True}]
        records = [{"id": 5, "data": data, "annotations": entries}]
    else:
        encode = json.dumps if export == "min.csv" else dict
        rows = [
            {key: encode({"text": text}) if text[1:] else text[0] for key, text in row.items()} for row in annotations
        ]
        records = [data | row | {"id": 5, "annotator": 1, "annotation_id": index} for index, row in enumerate(rows)]
    write_records(export, records)
    write_records("val.json", build_records([1]))
    write_regions(["shore", 1])
    Path("dataset.yaml").write_text(f"train: {export}\nval: val.json")
    train = open_dataset(DataConfig(data=".")).get_split("train")
    assert (train.ids, train.images.table) == (["5-1", "5-2"], ["shore"])
    assert train.answers.to_rows() == [["gull", "bird", "gull"], ["sky", "a|b"]]


def test_a_manifest_beside_a_benchmark_names_its_regions():
    write_vqa(Path())
    benchmark = open_with_manifest("regions: good.h5")
    assert (benchmark.name, benchmark.regions) == ("vqa2", [Path("good.h5")])
    with pytest.raises(InputError, match="do not apply to vqa2"):
        open_with_manifest("metric: exact")


@pytest.mark.parametrize(
    ("fields", "manifest"),
    [
        ({"A": "red", "B": "blue", "answer": "B"}, ""),
        ({"choices": {"B": "blue", "A": "red"}, "answer": "(B)"}, "columns: {question: question}"),
        ({"options": "['red', 'blue']", "key": 1}, "columns: {answer: key}"),
        ({"answer0": "red", "answer1": "blue", "label": 1}, ""),
        ({"answers": ["red", "blue"], "answer_index": 1}, ""),
        ({"answers": ["red", "blue"], "correct_answer": "blue"}, ""),
    ],
)
def test_appending_the_suggested_line_resolves_a_multiple_choice_layout(fields, manifest):
    write_records("train.jsonl", [{"image_id": 1, "question": "What?"} | fields])
    Path("dataset.yaml").write_text(manifest)
    questions = open_with_manifest(manifest, get_suggested_lines("choices")[0]).splits["train"]()
    assert questions.answers.to_rows() == [["blue"]]
    assert sorted(questions.choices.to_rows()[0]) == ["blue", "red"]


def test_a_repeated_manifest_key_must_keep_the_earlier_fields():
    write_records("train.jsonl", build_records([1]))
    with pytest.raises(InputError, match="line 2 repeats the key 'columns'"):
        open_with_manifest("columns: {answer: answer}", "columns: {split: null}")


@pytest.mark.parametrize(("column", "values"), [("set", ["tr", "te"]), ("train", [True, False]), ("test", [0, 1])])
def test_abbreviated_and_boolean_split_columns_need_a_declaration(column, values):
    write_records(
        "questions.csv", build_records([1], **{column: values[0]}) + build_records([2], **{column: values[1]})
    )
    assert list_images(open_with_manifest(get_suggested_lines(column)[0])) == {"train": [1], "test": [2]}


def test_one_metadata_file_is_split_by_its_directories():
    records = [{"file_name": name, "question": "What?", "answer": "a"} for name in ("train/1.png", "test/2.png")]
    write_records("metadata.csv", records)
    assert {name: read().ids for name, read in open_benchmark().splits.items()} == {"train": [0], "test": [1]}


def test_the_lines_for_a_missing_shard_keep_the_other_splits():
    write_records("train-00000-of-00002.parquet", build_records([1]))
    write_records("test-00000-of-00001.parquet", build_records([2]))
    assert list_images(open_with_manifest(*get_suggested_lines("shards"))) == {"train": [1], "test": [2]}
