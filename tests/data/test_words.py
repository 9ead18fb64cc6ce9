"""Tokenization, by the current rule and by that of format 1."""

import re
import unicodedata
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data

from relvqa.data.augment import mirror_questions
from relvqa.data.questions.questions import Question, Questions
from relvqa.data.questions.vocabulary import UNKNOWN, Vocabulary
from relvqa.data.questions.words import tokenize_text
from relvqa.explain.graph_figure import draw_graph
from relvqa.runs.migrations.vocabulary import FORMAT_1_PATTERN, upgrade_vocabulary


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("桌上有3个iPhone吗？", "桌 上 有 3 个 iphone 吗"),  # noqa: RUF001
        ("テーブルは何色", "テ ー ブ ル は 何 色"),
        ("มีแมวกี่ตัว", "มี แ ม ว กี่ ตั ว"),
        ("केला किस रंग का है?", "केला किस रंग का है"),
        ("كَم كِتاباً؟", "كَم كِتاباً"),
        ("무슨 색입니까?", "무슨 색입니까"),
        ("¿Dónde está el niño?", "dónde está el niño"),
        ("Is -5 < 1.5?", "is - 5 < 1 . 5"),
        ("Is the F-16's tail red/blue - or (maybe) 2, 3.", "is the f 16 's tail red blue or maybe 2 3"),
    ],
)
def test_words_in_any_script(text, words):
    assert tokenize_text(text) == words.split()


def test_symbols_distinguish_questions():
    texts = ["5", "< 5", "> 5", "-5", "+5", "\u22125", ".5", "$5", "5%", "= 5", "!= 5", "≤ 5", "5 3", "5-3", "5 * 3"]
    texts += ["5/3", "a", "a+", "a-", "c#", "c", "🐈", "🐕"]
    assert len({tuple(tokenize_text(f"Is it {text}?")) for text in texts}) == len(texts)


@given(st.text(st.one_of(st.sampled_from("s' a_"), st.characters(exclude_categories=["Cn", "Cs"]))))
def test_format_1_pattern_matches_the_re_module(text):
    normalized = unicodedata.normalize("NFC", text).lower().replace("\u2019", "'")
    assert tokenize_text(text, FORMAT_1_PATTERN) == re.findall(r"'s\b|\w+(?:'(?!s\b)\w+)?", normalized)


def test_a_stored_vocabulary_encodes_by_its_stored_pattern():
    stored = {"words": [UNKNOWN, "5", "猫是什么", "<", "猫"], "answers": ["a"], "metric": "exact", "max_words": 9}
    questions = Questions.from_records([Question(0, 0, "猫是什么 < 5", ["a"])])
    assert Vocabulary(**stored).encode_questions(questions).tokens.tolist() == [4, 0, 0, 0, 3, 1]
    upgrade_vocabulary(stored)
    assert Vocabulary(**stored).encode_questions(questions).tokens.tolist() == [2, 1]


def test_a_mirrored_question_has_the_mirrored_text():
    mirrored = mirror_questions(
        Questions.from_records([Question(0, 0, "Left or RIGHT of the left one?", ["a"])]), sees_position=True
    )
    assert mirrored.texts.to_list() == ["Right or LEFT of the right one?"]
    assert mirrored.words.to_list() == tokenize_text(mirrored.texts.to_list()[0])


def test_a_figure_warns_once_about_missing_glyphs(tmp_path, capsys):
    box = torch.tensor([[0.0, 0, 40, 40], [50, 50, 90, 90]])
    graph = Data(box=box, image_size=torch.tensor([[100.0, 100]]), edge_index=torch.tensor([[0], [1]]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        draw_graph(graph, tmp_path / "a.png", names=["猫狗鸟", "केला"])
    assert capsys.readouterr().err.count("as boxes") == 1
