"""Tokenization into words. The rule is a pattern of the `regex` library, which a vocabulary stores."""

import unicodedata
from functools import cache

import regex

from relvqa.data.questions.text_column import TextColumn

# Chinese, Japanese, Thai, Lao, Khmer, Burmese and others put no spaces between words.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Yi}\p{Javanese}\p{Balinese}\p{lb=CJ}\p{lb=SA}]"
_LETTER = rf"[\w--{_UNSPACED}]"  # \w includes combining marks

WORD_PATTERN = "|".join(
    [
        rf"'s(?!{_LETTER})",
        rf"{_LETTER}+(?:'(?!s(?!{_LETTER})){_LETTER}+)?",  # a word, such as isn't
        r"(?=[\w\p{Sm}\p{Sc}\p{So}%^])\X",  # one character of an unspaced script, or a symbol such as < or $
        rf"(?<![\p{{L}}--{_UNSPACED}])[\-\u2013.](?=\d)",  # -5 and 1.5, but not F-16
        r"(?<=\d ?)[\-*/](?= ?\d)|!(?==)",  # 6 / 2 and !=
        r"(?<=\b[a-z])[\-#](?![\w\-])",  # the grade a- and the note c#
    ]
)

# OpenVQA's rule deletes marks within a word, which no pattern can do, so a name stands for it.
OPENVQA_RULE = "openvqa"
_OPENVQA_MARKS = str.maketrans("-/", "  ", ".,'!?\"()*#:;")


@cache
def _compile_pattern(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.VERSION1)


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\u2019", "'")


def tokenize_text(text: str, pattern: str = WORD_PATTERN) -> list[str]:
    if pattern == OPENVQA_RULE:
        return text.lower().translate(_OPENVQA_MARKS).split()
    return _compile_pattern(pattern).findall(_normalize_text(text).lower())


def find_word_spans(text: str, pattern: str, max_words: int) -> tuple[str, list[tuple[int, int]]]:
    """`text` truncated to `max_words`, and the start and stop offsets of each word of `tokenize_text` in it."""
    text = _normalize_text(text)
    offsets = [index for index, letter in enumerate(text) for _ in letter.lower()]  # a capital may become two letters
    words = _compile_pattern(pattern).finditer(text.lower())
    spans = [(offsets[word.start()], offsets[word.end() - 1] + 1) for word in words]
    if len(spans) > max_words:
        return text[: spans[max_words - 1][1]], spans[:max_words]
    return text, spans


def tokenize_column(texts: TextColumn, pattern: str = WORD_PATTERN) -> TextColumn:
    """A row of words for each row's text. A text that is repeated is tokenized once."""
    return TextColumn.from_rows([tokenize_text(text, pattern) for text in texts.table]).select_rows(texts.codes)
