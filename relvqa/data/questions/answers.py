"""Answer normalization and scoring: by the official VQA evaluator (March 2021), and for other datasets."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

# vqa:     votes, with VQA's normalization unless the annotators are unanimous
# textvqa: votes, always with that normalization
# votes:   votes, compared without VQA's normalization
# aokvqa:  a third for each annotator who gave exactly that answer
# exact:   any listed answer is correct
Metric = Literal["vqa", "textvqa", "votes", "aokvqa", "exact"]

MIN_VOTER_COUNT = 4  # with fewer votes, no answer could earn full credit under VQA's rule
UNLISTED = "<Unlisted>"  # a vote that the file omits; real answers are lower-cased, so none can equal it
WHOLE_NUMBER = re.compile(r"(0|[1-9][0-9]{0,17})(?:\.0)?")  # CSV has no types, and pandas writes 2 as 2.0
_NEGATIVE_WHOLE_NUMBER = re.compile(r"(-[1-9][0-9]*)\.0")
_TRUTH_VALUES = {"true": "yes", "false": "no"}

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_DIGIT_COMMA = re.compile(r"\d,\d", re.ASCII)
_PERIOD = re.compile(r"\.(?!\d)", re.ASCII)
_MAX_REMOVED_PERIODS = 32  # the evaluator passes a regex flag where the count belongs
_NUMBER_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_NUMBERS = {name: str(value) for value, name in enumerate(_NUMBER_NAMES)} | {"none": "0"}
_ARTICLES = {"a", "an", "the"}

# The evaluator restores these when exactly one apostrophe is missing. Its forms of "I" are capitalized
# and never match, and it leaves "lets" and "shes" alone.
_CONTRACTED = """
    'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've
    hasn't haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am might've mightn't
    mightn't've must've mustn't needn't not've o'clock oughtn't shan't she'd've should've shouldn't
    shouldn't've somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's
    something'd something'd've something'll that's there'd there'd've there're there's they'd they'd've
    they'll they're they've wasn't we'd've we've weren't what'll what're what's what've when's where'd
    where's where've who'd who'd've who'll who's who've why'll why're why's won't would've wouldn't
    wouldn't've y'all y'all'd've y'all'll you'd you'd've you'll you're you've
"""
_CONTRACTIONS = {
    word[:index] + word[index + 1 :]: word
    for word in _CONTRACTED.split()
    for index, letter in enumerate(word)
    if letter == "'"
} | {"somebody'd": "somebodyd"}  # the evaluator has this entry reversed


def trim_answer(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=2**18)
def normalize_vqa_answer(answer: str) -> str:
    if answer == UNLISTED:
        return answer
    text = trimmed = trim_answer(answer)
    has_digit_comma = _DIGIT_COMMA.search(trimmed) is not None
    for mark in _PUNCTUATION:
        if mark in trimmed:
            is_deleted = has_digit_comma or f"{mark} " in trimmed or f" {mark}" in trimmed
            text = text.replace(mark, "" if is_deleted else " ")
    words = (_NUMBERS.get(word, word) for word in _PERIOD.sub("", text, _MAX_REMOVED_PERIODS).lower().split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in _ARTICLES)


def get_answer_key(answer: str, metric: Metric) -> str:
    """The normalized form of `answer` under `metric`. Answers with the same key count as one."""
    if metric == "textvqa":
        return normalize_vqa_answer(answer.lower().replace(",", "").replace("?", "").replace("'s", " 's"))
    return normalize_vqa_answer(answer) if metric == "vqa" else answer


def format_answer(value: object, literal: bool = False) -> str:
    """A custom dataset's answer as text, normalized for case, spacing and the type of `value`.

    Unless `literal`, the string "True" becomes "yes", as a boolean does, and "-1.0" becomes "-1".
    """
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = " ".join(unicodedata.normalize("NFC", str(value)).lower().split())
    if not literal:
        text = _TRUTH_VALUES.get(text, text)
        text = negative[1] if (negative := _NEGATIVE_WHOLE_NUMBER.fullmatch(text)) else text
    return whole[1] if (whole := WHOLE_NUMBER.fullmatch(text)) else text


def get_display_names(answers: Iterable[str]) -> dict[str, str]:
    """The words that pages and figures show in place of answers: true and false, if `answers` are exactly 1 and 0."""
    names = {"1": "true", "0": "false"}
    return names if set(answers) == names.keys() else {}


def compute_vote_score(matches: Any, voters: Any) -> Any:
    """The mean, leaving out each voter in turn, of min(1, matches / 3). Takes arrays or tensors.

    With ten voters it is min(1, 0.3 matches). Fewer than four could never give full credit that way,
    so there any match counts in full.
    """
    leave_one_out = matches * ((matches - 1) / 3).clip(0, 1) + (voters - matches) * (matches / 3).clip(0, 1)
    vote_credit = leave_one_out / voters.clip(1, None)
    return (voters >= MIN_VOTER_COUNT) * vote_credit + (voters < MIN_VOTER_COUNT) * matches.clip(0, 1)
