"""Custom datasets: their columns, answers and splits."""

import json
import random
import sys
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from support import dump_json, random_images, run_command

from relvqa.config import DataConfig
from relvqa.data.dataset import open_dataset
from relvqa.data.formats import custom_questions
from relvqa.data.questions.questions import Question, Questions
from relvqa.data.questions.splits import resplit_by_priors
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.store import write_store
from relvqa.tasks.metrics import score_questions
from relvqa.utils.errors import InputError

HEADER = "image_id,question,answer\n"


def read_questions(name, text, **options):
    Path(name).write_text(text)
    return list(custom_questions.read_questions(Path(name), **options))


def open_custom_dataset(manifest, **files):
    """Each file is a list of records."""
    write_store("regions.h5", random_images())
    Path("dataset.yaml").write_text(manifest)
    for name, records in files.items():
        dump_json(Path(f"{name}.json"), records)
    return open_dataset(DataConfig(data="."))


def make_records(images, **fields):
    return [{"image_id": image, "question": "What?", "answer": "a"} | fields for image in images]


def get_images_by_split(dataset):
    return {name: sorted(map(int, dataset.get_split(name).images.to_list())) for name in dataset.split_names}


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("True", ["yes"]),
        ("FALSE", ["no"]),
        ("-1.0", ["-1"]),
        ("NaN", []),
        ("None", ["none"]),
        ("[unanswerable]", ["[unanswerable]"]),
        ("""['yes', ""don't know""]""", ["yes", "don't know"]),
        ("['a' 'b']", ["a", "b"]),
        ("['nan bread', nan, 2, True]", ["nan bread", "2", "yes"]),
        ("[{'answer': 'a', 'answer_id': 1}]", ["a"]),
    ],
)
def test_answer_cell_is_parsed(cell, answers):
    assert read_questions("a.csv", f'{HEADER}1,Q?,"{cell}"\n')[0].answers == answers


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_nan_is_no_answer_and_no_question(name):
    brackets = "[%s]" if name == "a.json" else "%s"
    assert read_questions(name, brackets % '{"image_id": 1, "question": "Q?", "answer": NaN}')[0].answers == []
    with pytest.raises(InputError, match="has no question"):
        read_questions(name, brackets % '{"image_id": 1, "question": NaN}')


@pytest.mark.parametrize("order", [1, -1])
def test_canonical_column_name_has_priority_in_any_order(order):
    fields = {"question_id": 77, "id": 0, "image_id": 1, "image": "2.jpg", "question": "Q?", "caption": "C."}
    fields |= {"answers": ["a", "b"], "answer": "a", "label": 3, "note": "x"}
    (question,) = read_questions("a.jsonl", json.dumps(dict(list(fields.items())[::order])))
    assert question[:4] == (77, 1, "Q?", ["a", "b"])
    assert set(question.unused_fields) == {"id", "caption", "answer", "label", "note"}


def test_synonym_column_is_no_fallback_for_an_empty_cell():
    questions = read_questions("a.csv", "image_id,question,answers,answer,label\n1,Q?,,a,3\n1,Q?,,,3")
    assert [question.answers for question in questions] == [["a"], []]


def test_numbered_answers_are_the_votes():
    assert read_questions("a.csv", "image_id,question,answer,answer_1,answer_2\n1,Q?,a,a,b")[0].answers == ["a", "b"]
    assert read_questions("a.csv", "image_id,question,answer,answer2\n1,Q?,a,b")[0].answers == ["a", "b"]
    assert read_questions("a.csv", "image_id,question,answer,answer\n1,Q?,a,b")[0].answers == ["a", "b"]


def test_pandas_index_is_ignored_and_long_ids_are_kept():
    Path("q.tsv").write_text(f"\tquestion_id\timage_id\tquestion\tanswer\n0\t{2**64 + 5}\t1\tQ?\ta\n")
    dataset = open_custom_dataset(
        "train: q.tsv\nval: v.json\nregions: regions.h5", v=make_records([2], question_id=2**64 + 6)
    )
    assert dataset.get_split("train").ids + dataset.get_split("val").ids == [str(2**64 + 5), str(2**64 + 6)]
    assert dataset.get_split("train").unused_fields == []


def test_votes_keep_their_spelling():
    answers = ["-5", "5", "a+", "a-", "none", "0"]
    records = [{"image_id": 1, "question": answer, "answers": [answer] * 9 + ["x"]} for answer in answers]
    dataset = open_custom_dataset("train: q.json\nval: v.json\nmetric: votes", q=records, v=make_records([2]))
    train = dataset.get_split("train")
    assert sorted(Vocabulary.from_questions(train, dataset.metric, 9).answers) == sorted(answers)
    predictions = ["5", "5", "a-", "a-", "x", "none"]
    assert score_questions(predictions, train.answers, dataset.metric) == pytest.approx([0, 1, 0, 1, 0.3, 0])


def test_columns_name_the_fields(capsys):
    records = [{"Photo": i, "question": "unused", "claim": "It is.", "truth": 0, "kind": "on"} for i in (1, 2)]
    manifest = (
        "train: q.json\nval: v.json\ncolumns: {image_id: photo, question: claim, answer: truth, question_type: %s}"
    )
    train = open_custom_dataset(manifest % "kind", q=records[:1], v=records[1:]).get_split("train")
    assert (train.ids, train.texts.to_list()) == ([0], ["It is."])
    assert (train.answers.to_list(), train.get_types().to_list()) == (["0"], ["on"])
    assert run_command(capsys, "check", ".")["own"]["train"]["unused_fields"] == ["question"]
    with pytest.raises(InputError, match=r"q\.json: has no column 'knid'"):
        open_custom_dataset(manifest % "knid")
    with pytest.raises(InputError, match=r"unknown field under `columns`.*'answr'"):
        open_custom_dataset("train: q.json\ncolumns: {answr: truth}")


def test_parquet_as_hugging_face_writes_it(monkeypatch):
    records = [{"image": {"bytes": b"\xff", "path": "1.jpg"}, "question": "Q?", "answers": [{"answer": "A"}] * 2}]
    parquet.write_table(pyarrow.Table.from_pylist(records), "q.parquet")
    (question,) = custom_questions.read_questions(Path("q.parquet"))
    assert question.image.startswith("1.jpg#") and question[2:4] == ("Q?", ["a", "a"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"q\.parquet.*relvqa\[parquet\]"):
        custom_questions.read_questions(Path("q.parquet"))


def test_paths_are_image_ids_unless_two_share_a_name():
    paths = ["val2014/COCO_val2014_000000000001.jpg", "photos\\2.png", "/home/me/photos/2.png"]
    dataset = open_custom_dataset("train: q.json\nval: v.json", q=make_records(paths), v=make_records(["val/3.jpg"]))
    assert get_images_by_split(dataset) == {"train": [1, 2, 2], "val": [3]}
    with pytest.raises(InputError, match="would be one image, 3"):
        open_custom_dataset("train: q.json\nval: v.json", q=make_records(["train/3.jpg"]))


def test_lxmert_soft_scores_are_reproduced_exactly():
    labels = [{"cat": 1, "dog": 0.3}, {"cat": 0.6, "dog": 0.9}, {}]
    records = [{"img_id": "COCO_train2014_000000000001", "sent": "What?", "label": label} for label in labels]
    dataset = open_custom_dataset("train: q.json\nval: v.json", q=records, v=make_records([2]))
    train = dataset.get_answered_split("train")
    assert Vocabulary.from_questions(train, dataset.metric, 9).answers == ["cat", "dog"]
    assert score_questions(["cat"] * 3, train.answers, dataset.metric) == pytest.approx([1, 0.6, 0])
    assert score_questions(["dog"] * 3, train.answers, dataset.metric) == pytest.approx([0.3, 0.9, 0])


def test_correct_choice_may_be_an_index():
    record = {"image_id": 1, "question": "Q?", "choices": ["1", "0"], "correct_choice_idx": 0, "direct_answers": ["x"]}
    assert read_questions("a.jsonl", json.dumps(record))[0].answers == ["1"]
    assert read_questions("a.jsonl", json.dumps(record), columns={"choices": []})[0].answers == ["x"]


@pytest.mark.parametrize("column", ["split", "Set", "subset", "used for"])
@pytest.mark.parametrize("val", ["", "val: q.json", "val: v.json"])
def test_a_row_marked_for_val_or_test_is_not_trained_on(column, val):
    split_values = {1: "Train", 2: "training", 3: "dev", 4: "TEST"}
    records = [row for image, value in split_values.items() for row in make_records([image], **{column: value})]
    dataset = open_custom_dataset(f"train: q.json\n{val}", q=records, v=make_records([5, 6, 7]))
    assert get_images_by_split(dataset) == {
        "train": [1, 2],
        "val": [3, 5, 6, 7] if "v.json" in val else [3],
        "test": [4],
    }
    assert len(set(dataset.get_split("val").ids)) == len(dataset.get_split("val"))


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        (
            make_records([1]),
            make_records([2], split="train") + make_records([3], split="val"),
            "marks questions as train",
        ),
        (make_records([1], set="test"), make_records([2]), "marks no question as train"),
        (make_records([1], set="train") + make_records([3], set="holdout"), make_records([2]), "not 'holdout'"),
        (make_records([1], is_valid=True), make_records([2]), "is_valid may mark a split"),
    ],
)
def test_ambiguous_split_column_is_refused_until_declared_null(train, val, message):
    with pytest.raises(InputError, match=message):
        open_custom_dataset("train: q.json\nval: v.json", q=train, v=val)
    assert len(open_custom_dataset("train: q.json\nval: v.json\ncolumns: {split: null}").get_split("train")) == len(
        train
    )


def test_an_image_may_be_in_two_splits_for_questions_but_not_for_captions():
    records = make_records([1], split="train", subject="train") + make_records([1], split="val", question="Who?")
    assert get_images_by_split(open_custom_dataset("train: q.json", q=records)) == {"train": [1], "val": [1]}
    with pytest.raises(InputError, match="1 images are in more than one split"):
        open_custom_dataset("train: q.json", q=[record | {"answer": None} for record in records])


def test_a_resplit_ignores_the_order_of_rows_and_keeps_repeats_together():
    rng = random.Random(0)
    rows = [(i % 150, f"What is thing {i % 2}?", rng.sample("abcd", 2)) for i in range(450)]

    def resplit_rows(rows):
        questions = Questions.from_records(Question(index, *row) for index, row in enumerate(rows))
        return [
            set(zip(part.images.to_list(), part.texts.to_list(), strict=True))
            for part in resplit_by_priors(questions, 0)
        ]

    train, test = resplit_rows(rows)
    assert not train & test and [train, test] == resplit_rows(rng.sample(rows, len(rows)))
