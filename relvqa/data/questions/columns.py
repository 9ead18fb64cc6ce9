"""Mapping the columns of a custom dataset to the fields of a question."""

import json
import re
from collections.abc import Collection

Columns = dict[str, list[str]]  # the declared columns, by field

# Patterns of column names, by priority. A row's field is read from the first that it has.
_COLUMN_PATTERNS = {
    "question_id": ["question_id", "qid|qa_id", "id"],
    "image_id": ["image_id", "img_id", "image|img", "(image|img)_(path|name|file|filename)|file_?name", "images"],
    "question": ["question", "caption", "sentence|sent|question_str"],
    "answer": ["answers", r"answer(_?\d+|\.\d+)?", "direct_answers", "multiple_choice_answer", "label"],
    "choices": [r"(multiple_)?(choice|candidate|option)(s|_?\d+|_[a-z])?", "[a-j]"],
    "answer_index": ["correct_choice_idx|answer_(index|idx)"],
    "answer_type": ["answer_type"],
    "question_type": ["question_type", "content_type"],
    "language": ["language", "q_lang"],
    "split": ["split"],
}
FIELDS = tuple(_COLUMN_PATTERNS)


def normalize_field_name(name: object) -> str:
    """Convert `name` to snake case: "Image ID" and "imageId" give "image_id"."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name).strip())).lower()


def find_columns(names: Collection[str], declared: Columns) -> dict[str, list[list[str]]]:
    """For each field, the groups of `names` that may hold it, by priority."""
    normalized = [(name, normalize_field_name(name)) for name in names]
    claimed = {normalize_field_name(name) for group in declared.values() for name in group}
    unclaimed = [(name, key) for name, key in normalized if key not in claimed]
    columns = {}
    for field, patterns in _COLUMN_PATTERNS.items():
        if field in declared:
            expected = map(normalize_field_name, declared[field])
            groups = [[name for expected_key in expected for name, key in normalized if key == expected_key]]
        else:
            groups = [[name for name, key in unclaimed if re.fullmatch(pattern, key)] for pattern in patterns]
            if field == "choices":
                groups = [sorted(group, key=_get_choice_order) for group in groups]
                if not {"a", "b"} <= {key for _, key in unclaimed}:  # lettered columns, as in MMBench, start at A
                    groups.pop()
        columns[field] = [group for group in groups if group]
    if "answer" not in declared:
        columns["answer"] = [part for group in columns["answer"] for part in _separate_summary_column(group)]
    return columns


def format_columns_setting(declared: Columns, **changes: str | list[str] | None) -> str:
    """Advice for an error message: the `columns` line of `dataset.yaml`, with `changes` applied to `declared`."""
    current = {field: names[0] if len(names) == 1 else names or None for field, names in declared.items()}
    entries = [f"{field}: {json.dumps(names, ensure_ascii=False)}" for field, names in (current | changes).items()]
    action = "replace `columns` in dataset.yaml with" if declared else "put this line in dataset.yaml"
    return f"{action}:\n  columns: {{{', '.join(entries)}}}"


def _get_choice_order(name: str) -> tuple[int, str]:
    """Sorts choice_2 before choice_10, and choice_a before choice_b."""
    number = re.search(r"\d+$", normalize_field_name(name))
    return int(number[0]) if number else 0, normalize_field_name(name)


def _separate_summary_column(group: list[str]) -> list[list[str]]:
    """With an answer_1 column, `answer` repeats a vote and gets lower priority. Otherwise it is the first vote."""
    if not any(re.fullmatch("answer_?0*[01]", normalize_field_name(name)) for name in group):
        return [group]
    summary = [name for name in group if normalize_field_name(name) == "answer"]
    return [[name for name in group if name not in summary], summary]
