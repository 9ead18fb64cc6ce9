"""Question files of every kind, and what is derived from them."""

import gzip
import json
import pickle
import zipfile
from collections import Counter

import numpy as np
import pytest
from support import dump_json, random_images, write_vqa, write_vqacp

from relvqa.config import DataConfig
from relvqa.data.augment import load_extra_questions, mirror_questions, swap_left_right
from relvqa.data.dataset import open_dataset, require_answers
from relvqa.data.formats import custom_questions
from relvqa.data.formats.word_lists import read_answer_list, read_glove
from relvqa.data.image_ids import get_image_name
from relvqa.data.loading.order import plan_training_batches
from relvqa.data.questions.questions import UNSCORED, Question, Questions
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.questions.words import tokenize_text
from relvqa.data.store import write_store
from relvqa.utils.errors import InputError

CLEAN_CSV = 'question_id,image_id,question,answer\n1,7,"Is the café open, now?",yes\n2,8,How many?,2|two\n'
RECORDS = [
    {"question_id": 1, "image_id": 7, "question": "Is the café open, now?", "answer": "yes"},
    {"question_id": 2, "image_id": 8, "question": "How many?", "answers": [2, "two"]},
]
FILE_VARIANTS = {
    "clean.csv": CLEAN_CSV,
    "bom.csv": "\ufeff" + CLEAN_CSV,
    "crlf.csv": CLEAN_CSV.replace("\n", "\r\n"),
    "blank-rows.csv": "\n" + CLEAN_CSV.replace("\n", "\n,,,\n\n"),
    "titled.csv": "My questions\n" + CLEAN_CSV,
    "semicolons.csv": "sep=;\nQuestion ID;Image ID;Question;Answer\n"
    "1;007;Is the café open, now?;Yes \n2;8.jpg;How many?;2|Two",
    "decomposed.csv": CLEAN_CSV.replace("é", "e\u0301"),
    "columns.csv": 'id,image,question,answer_1,answer_2\n1,7,"Is the café open, now?",yes,\n2,8,How many?,2,two\n',
    "floats.csv": CLEAN_CSV.replace("2,8,", "2.0,8.0,").replace("2|", "2.0|"),
    "pandas.csv": CLEAN_CSV.replace("2|two", "\"['2', 'two']\""),
    "list.json": "\ufeff" + json.dumps(RECORDS, ensure_ascii=False),
    "wrapped.json": json.dumps({"Questions": RECORDS}).replace("image_id", "imageId").replace('"yes"', "true"),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)),
}


def read_questions(path):
    return Questions.from_records(custom_questions.read_questions(path), path)


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_give_the_same_questions(name, tmp_path):
    (tmp_path / name).write_bytes(FILE_VARIANTS[name].encode())
    questions = read_questions(tmp_path / name)
    assert (questions.ids, list(map(get_image_name, questions.images.to_list()))) == ([1, 2], ["7", "8"])
    assert questions.words.to_rows() == [["is", "the", "café", "open", "now"], ["how", "many"]]
    assert questions.answers.to_rows() == [["yes"], ["2", "two"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN_CSV.encode("cp1252"), "save the file as UTF-8"),
        ("a.json", json.dumps(RECORDS).encode("utf-16"), "save the file as UTF-8"),
        ("a.csv", CLEAN_CSV.replace('"', "").encode(), "line 2: has more cells"),
        ("a.csv", CLEAN_CSV.replace('?"', "?").encode(), "line 2"),
        ("a.csv", CLEAN_CSV.replace("image_id", "picture").encode(), "no header row"),
        ("a.csv", CLEAN_CSV.replace("2,8", "1,8").encode(), "two different questions have the id 1"),
        ("a.csv", CLEAN_CSV.replace(",8", ",").replace(",7", ",").encode(), "line 2: has no image_id"),
        ("a.jsonl", b'{"image_id": 1, "question": "?"}\n{"image_id": 2', "line 2"),
        ("a.json", json.dumps(RECORDS)[:-9].encode(), "truncated"),
        ("a.json", b"[]", "holds no questions"),
    ],
)
def test_invalid_file_error_gives_the_location(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_questions(tmp_path / name)


def open_test_dataset(directory, images=12, **config):
    if not (directory / "regions.h5").exists():
        write_store(directory / "regions.h5", random_images(images))
    return open_dataset(DataConfig(data=str(directory), **config))


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("\ufeffTrain: q.csv\r\n\r\nName: Café\r\n", None),
        ("train: q.csv\ntrian: x", "unknown field `trian`"),
        ("train: q.csv\ntrain: r.csv", "repeats the key"),
        ("train: gone.csv", "gone.csv: cannot be read"),
    ],
)
def test_manifest_is_parsed_and_validated(manifest, message, tmp_path):
    (tmp_path / "dataset.yaml").write_bytes(manifest.encode())
    (tmp_path / "q.csv").write_bytes(CLEAN_CSV.encode())
    if message is None:
        dataset = open_test_dataset(tmp_path)
        assert (dataset.benchmark.title, dataset.metric, dataset.split_names) == ("Café", "exact", ["train", "val"])
    else:
        with pytest.raises(InputError, match=message):
            open_test_dataset(tmp_path)


def test_tokenization_and_image_id_normalization():
    words = ["what", "'s", "the", "man", "'s", "t", "shirt", "isn't", "it"]
    assert tokenize_text("What's the man\u2019s T-shirt, isn't it?") == words
    assert {normalize_image_id(name) for name in (42, "042", 42.0, "COCO_val2014_000000000042.jpg")} == {"42"}
    image_ids = [normalize_image_id(name) for name in ("n042", "0", "CLEVR_val_000001.png")]
    assert image_ids == ["n042", "0", "CLEVR_val_000001"]


def test_require_answers_lists_only_scored_questions():
    unscored = Question("unscored", 1, "Why?", tags={UNSCORED: "no answer"})
    questions = Questions.from_records([Question("answered", 1, "What?", ["a"]), unscored, Question("bad", 1, "Who?")])
    require_answers(questions.select_rows(np.array([0, 1])))
    with pytest.raises(InputError, match=r"1 questions have no answer: bad$"):
        require_answers(questions)
    with pytest.raises(InputError, match=r"1 questions have no answer: unscored$"):
        require_answers(Questions.from_records([unscored]))


def test_vqacp_holds_out_validation_images_and_never_claims_the_official_name(tmp_path):
    write_vqacp(write_vqa(tmp_path), range(1, 41))
    with pytest.raises(InputError, match="vqa2 and vqacp2; choose one with --dataset"):
        open_test_dataset(tmp_path, 40)
    dataset = open_test_dataset(tmp_path, dataset="vqacp2")
    assert [len(dataset.get_split(name)) for name in ("train", "val", "test")] == [72, 8, 40]
    assert not dataset.get_image_ids(["train"]) & dataset.get_image_ids(["val"])
    assert "not VQA-CP v2" in dataset.benchmark.format_title("test")


def test_vqacp_is_rebuilt_from_test_ids(tmp_path):
    (write_vqa(tmp_path) / "ids.txt").write_text("question_id\n1000\n9002\n")
    dataset = open_test_dataset(tmp_path, test_ids=str(tmp_path / "ids.txt"))
    assert (
        dataset.get_split("test").ids == [1000, 9002]
        and len(dataset.get_split("train")) + len(dataset.get_split("val")) == 34
    )
    with pytest.raises(InputError, match=r"1 ids are not in VQA v2.*77"):
        open_test_dataset(tmp_path, test_ids=str(dump_json(tmp_path / "ids.json", [1000, 77])))


def test_missing_vqacp_test_annotations_are_read_from_vqa2(tmp_path, capsys):
    write_vqa(tmp_path, range(1, 9), range(9, 13))
    for split in ("train", "test"):
        for kind, key in (("Questions", "questions"), ("Answers", "annotations")):
            records = [row for path in tmp_path.glob(f"{kind}/*") for row in json.loads(path.read_text())[key]]
            records = [row for row in records if (row["question_id"] % 3 == 0) == (split == "test")]
            dump_json(tmp_path / f"cp_v2_{key}/vqacp_v2_{split}_{key}.json", records)
    expected = open_test_dataset(tmp_path, dataset="vqacp2").get_split("test")
    assert "is missing" not in capsys.readouterr().err

    (tmp_path / "cp_v2_annotations/vqacp_v2_test_annotations.json").unlink()
    test = open_test_dataset(tmp_path, dataset="vqacp2").get_split("test")
    assert (test.ids, test.answers.to_rows()) == (expected.ids, expected.answers.to_rows())
    assert test.get_types().to_list() == expected.get_types().to_list()
    assert "vqacp_v2_test_annotations.json is missing" in capsys.readouterr().err

    for split, message in (("val", "train2014_annotations.json: has no answers for 4"), ("train", "nor are v2_mscoco")):
        (tmp_path / f"Answers/v2_mscoco_{split}2014_annotations.json").unlink()
        with pytest.raises(InputError, match=message):
            open_test_dataset(tmp_path, dataset="vqacp2").get_split("test")


def test_test_ids_may_map_each_id_to_its_answer_type(tmp_path):
    def open_with_ids(content):
        return open_test_dataset(tmp_path, test_ids=str(dump_json(tmp_path / "qid2type.json", content)))

    write_vqa(tmp_path, val=[9])
    assert open_with_ids({"9002": "other", "1000": "yes/no"}).get_split("test").ids == [1000, 9002]
    with pytest.raises(InputError, match=r"qid2type.json: does not determine.*'1000'"):
        open_with_ids({"1000": "train", "9002": "test"})
    with pytest.raises(InputError, match=r"qid2type.json: lists VQA v2's val split"):
        open_with_ids({"9000": "yes/no", "9001": "number", "9002": "other"})


def test_a_resplit_is_seeded_and_changes_the_priors(tmp_path):
    write_vqa(tmp_path, range(1, 301), range(301, 401))
    first, repeated, other_seed = (open_test_dataset(tmp_path, 400, resplit=seed) for seed in (0, 0, 1))
    assert first.get_split("test").ids == repeated.get_split("test").ids != other_seed.get_split("test").ids
    assert (
        sum(len(first.get_split(name)) for name in first.split_names) == 1200
        and "re-split (seed 0)" in first.benchmark.title
    )
    counts = [Counter(row[0] for row in first.get_split(name).answers.to_rows()) for name in ("train", "test")]
    train, test = (count["yes"] / (count["yes"] + count["no"]) for count in counts)
    assert abs(train - test) > 0.6


def test_the_vocabulary_keeps_the_most_frequent_raw_spelling_and_counts_every_question():
    rows = [["t-shirt"] * 7 + ["t shirt"] * 3] * 2 + [["rare"] * 8 + ["t shirt"] * 2]
    questions = Questions.from_records(Question(i, i, "what " * 5 * i, answers) for i, answers in enumerate(rows))
    vocabulary = Vocabulary.from_questions(questions, "vqa", max_words=6, min_answer_count=2)
    encoded = vocabulary.encode_questions(questions)
    assert vocabulary.answers == ["t-shirt"] and encoded.lengths.tolist() == [1, 5, 6]
    assert encoded.compute_max_accuracy(1) == pytest.approx(2.6 / 3)


def test_extra_questions_exclude_evaluation_images_and_unknown_answers(tmp_path):
    cases = {101: (1, "Red."), 102: (9, "Red."), 103: (None, "Red."), 104: (2, "Mauve."), 105: (500, "Red.")}
    dump_json(
        tmp_path / "image_data.json",
        [{"image_id": k, "coco_id": c, "width": 1, "height": 1} for k, (c, _) in cases.items()],
    )
    qas = [
        {"id": k, "qas": [{"qa_id": k, "image_id": k, "question": "Hue?", "answer": a}]} for k, (_, a) in cases.items()
    ]
    dump_json(tmp_path / "question_answers.json", qas)
    dialogs = [
        {"image_id": image, "dialog": [{"question": 0, "answer": 0}, {"question": 0, "answer": 1}]} for image in (3, 10)
    ]
    dump_json(
        tmp_path / "visdial_1.0_train.json",
        {"data": {"questions": ["sunny"], "answers": ["i think so", "yes"], "dialogs": dialogs}},
    )
    dataset = open_test_dataset(write_vqa(tmp_path))
    vocabulary = Vocabulary.from_questions(dataset.get_split("train"), "vqa", 14)
    held_out = dataset.get_image_ids(["val"])
    extra_ids = [load_extra_questions(source, dataset, vocabulary, held_out).ids for source in ("genome", "visdial")]
    assert extra_ids == [["genome-101"], ["visdial-3-1"]]


def test_mirroring_swaps_whole_words_in_questions_and_answers():
    text = "left of the right one, bright leftover"
    assert (
        swap_left_right(text) == "right of the left one, bright leftover"
        and swap_left_right(swap_left_right(text)) == text
    )
    questions = Questions.from_records(
        [Question(1, 1, "is it left", ["no"]), Question(2, 1, "where", ["right"]), Question(3, 1, "who", ["me"])]
    )
    mirrored = mirror_questions(questions, sees_position=True)
    assert (mirrored.words.to_rows()[0], mirrored.answers.to_rows()[1]) == (["is", "it", "right"], ["left"])
    assert mirror_questions(questions, sees_position=False).ids == ["mirrored-3"]


@pytest.mark.parametrize("question_count", [20, 21])
def test_balanced_batches_hold_each_question_once_and_never_split_a_pair(question_count):
    pairs = np.array([[0, 19], [4, 5], [7, 12]])
    for epoch in range(5):
        batches = plan_training_batches(question_count, 4, 0, epoch, pairs)
        assert sorted(np.concatenate(batches)) == list(range(question_count))
        assert all((a in rows) == (b in rows) for rows in batches for a, b in pairs)


def test_glove_is_read_from_text_gzip_and_zip(tmp_path):
    text = "the 1 2\n. . . 3 4\nthe 9 9\ncafé 5 6\r\n. 7 8\n".encode()
    (tmp_path / "g.txt").write_bytes(text)
    (tmp_path / "g.txt.gz").write_bytes(gzip.compress(text))
    with zipfile.ZipFile(tmp_path / "g.zip", "w") as archive:
        archive.writestr("1d.txt", "the 0\n")
        archive.writestr("2d.txt", text)
    for name in ("g.txt", "g.txt.gz", "g.zip"):
        vectors = read_glove(tmp_path / name, ["the", "café", ".", "absent"])
        assert {word: v.tolist() for word, v in vectors.items()} == {"the": [1, 2], "café": [5, 6], ".": [7, 8]}
    (tmp_path / "g.txt").write_bytes(text + b"cut 1")
    with pytest.raises(InputError, match=r"g.txt, line 6"):
        read_glove(tmp_path / "g.txt", ["the"])


def test_answer_list_formats(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"no": 1, "yes": 0}))
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfyes\r\n\r\nno\r\n")
    dump_json(tmp_path / "a.json", [{"no": 1, "yes": 0}, {"0": "yes", "1": "no"}])
    assert [read_answer_list(tmp_path / f"a.{kind}") for kind in ("pkl", "txt", "json")] == [["yes", "no"]] * 3
