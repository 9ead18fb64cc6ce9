"""The column of a custom question file that assigns its rows to splits."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relvqa.data.formats.answer_cells import normalize_value
from relvqa.data.formats.tables import Row
from relvqa.data.image_ids import split_path
from relvqa.data.manifest import SPLITS, SplitColumn, as_list
from relvqa.data.questions.columns import Columns, format_columns_setting, normalize_field_name
from relvqa.data.questions.splits import SPLIT_NAMES, parse_split_name
from relvqa.utils.errors import InputError, format_list

IGNORE = "ignore"
_SPLIT_COLUMN = re.compile(r"(data_?|dataset_)?(split|set|subset|partition|phase|fold)(_name)?")
_SPLIT_FLAG = re.compile(rf"(?:is|in|for)_({'|'.join(SPLIT_NAMES)}|holdout)(_set|_split)?")
_HELD_OUT_WORDS = dict.fromkeys(["holdout", "heldout", "evaluation", "testmini", "testa", "testb"], "test")
_VQA_RAD_SPLITS = {"freeform": "train", "para": "train", "test_freeform": "test", "test_para": "test"}
_MAX_PRINTED_VALUES = 50


@dataclass
class SplitMapping:
    """The split `column`, and the split (or `IGNORE`) for each of its normalized values."""

    column: str
    splits: dict[str, str]

    def get_split(self, row: dict[str, Any]) -> str:
        return self.splits[normalize_value(row.get(self.column))]


def add_nested_split_columns(rows: list[Row]) -> None:
    """Copy `{"metadata": {"split": VALUE}}` to the column `metadata.split`, so that it is checked like any other."""
    for _, row in rows:
        for name, record in [item for item in row.items() if isinstance(item[1], dict)]:
            row.update({f"{name}.{key}": record[key] for key in record if _SPLIT_COLUMN.fullmatch(str(key).lower())})


def add_directory_column(rows: list[Row]) -> None:
    """Hugging Face assigns the rows of one metadata file to splits by the directories in their `file_name`."""
    directories = [next(filter(parse_split_name, split_path(str(row.get("file_name")))[:-1]), "") for _, row in rows]
    if len(set(directories) - {""}) > 1:
        for (_, row), directory in zip(rows, directories, strict=True):
            row["file_name.directory"] = directory


@dataclass
class SplitColumnFinder:
    """Finds the split column of one file.

    Args:
        path: The file, for messages.
        rows: Its rows.
        file_split: The split that the file is named for, if any.
        columns: `columns` in `dataset.yaml`.
        declared: `split_column` in `dataset.yaml`.
    """

    path: Path
    rows: list[Row]
    file_split: str | None
    columns: Columns
    declared: SplitColumn | None

    def find_mapping(self, split_columns: list[str], unmapped_columns: list[str]) -> SplitMapping | None:
        """`split_columns` hold the field `split` by name or by declaration; `unmapped_columns` hold no field."""
        if split_columns or self.declared or "split" in self.columns:
            candidates = split_columns
        else:
            candidates = [name for name in unmapped_columns if self._is_split_column(name)]
            if not candidates:
                return self._find_implicit_mapping(unmapped_columns)
        candidates = [name for name in candidates if self._list_values(name) != [""]]
        if len(candidates) > 1:
            raise InputError(
                f"{self.path}: the columns {' and '.join(candidates)} could each mark the splits. To use the first, "
                f"{format_columns_setting(self.columns, split=candidates[0])}"
            )
        return self._assign_splits(candidates[0]) if candidates else None

    def _list_values(self, name: str) -> list[str]:
        cells = (row.get(name) for _, row in self.rows)
        scalars = dict.fromkeys(cell for cell in cells if not isinstance(cell, list | dict))
        return list(dict.fromkeys(map(normalize_value, scalars)))

    def _is_split_column(self, name: str) -> bool:
        values = list(filter(None, self._list_values(name)))
        if _SPLIT_COLUMN.fullmatch(normalize_field_name(name)):
            return any(map(_parse_split, values))
        splits = set(map(parse_split_name, values))
        return None not in splits and len(splits) > 1  # a column of only "train" may be a noun

    def _find_implicit_mapping(self, unmapped_columns: list[str]) -> SplitMapping | None:
        """Recognize VQA-RAD's `phrase_type`, and reject any other column that may identify held-out rows."""
        if self.file_split == "test":
            return None
        for name in unmapped_columns:
            values = self._list_values(name)
            may_mark_held_out = any(_list_mentioned_splits(value) - {"train", self.file_split} for value in values)
            is_vqa_rad = normalize_field_name(name) == "phrase_type" and _VQA_RAD_SPLITS.keys() >= set(values)
            if may_mark_held_out and is_vqa_rad:
                return SplitMapping(name, _VQA_RAD_SPLITS)
            if self.file_split is None:  # the file is only scored
                continue
            key = normalize_field_name(name)
            is_named_split = key == "set" or bool({"split", "partition"} & set(re.findall("[a-z]+", key)))
            is_boolean = len(values) > 1 and set(values) <= {"yes", "no", "1", "0", ""}
            if flag := _SPLIT_FLAG.fullmatch(key) or (is_boolean and _SPLIT_FLAG.fullmatch(f"is_{key}")):
                raise self._create_error(name, f"{name} may mark a split", self._propose_flag_splits(flag[1], values))
            if may_mark_held_out or (is_named_split and len(values) > 1):
                cause = f"the column {name} may mark the splits: its values are {format_list(map(repr, values))}"
                raise self._create_error(name, cause, self._propose_splits(values, {}))
        return None

    def _assign_splits(self, name: str) -> SplitMapping:
        values = self._list_values(name)
        splits = {value: split for value in values if (split := _parse_split(value))}
        for split in (*SPLITS, IGNORE) if self.declared else ():
            splits |= dict.fromkeys(map(normalize_value, as_list(getattr(self.declared, split))), split)
        if unknown := [value for value in values if value not in splits]:
            cause = f"the column {name} must hold train, val or test, not {format_list(map(repr, unknown))}"
            raise self._create_error(name, cause, self._propose_splits(unknown, splits))
        return SplitMapping(name, splits)

    def _propose_splits(self, values: list[str], assigned: dict[str, str]) -> dict[str, str]:
        """A value that names no split gets `file_split`, unless another value is already mapped to that."""
        proposed = assigned | {value: min(splits) for value in values if (splits := _list_mentioned_splits(value))}
        abbreviations = {"tr": "train", "va": "val", "te": "test"}
        proposed |= {value: abbreviations[value] for value in values if value in abbreviations}
        if not proposed:  # such as 0, 1 and 2
            proposed = dict(zip(sorted(values), SPLITS if len(values) > 2 else ("train", "test"), strict=False))
        default = IGNORE if self.file_split in proposed.values() else self.file_split or "train"
        return proposed | {value: default for value in values if value not in proposed}

    def _propose_flag_splits(self, word: str, values: list[str]) -> dict[str, str]:
        flagged = parse_split_name(word) or "test"
        unflagged = "test" if flagged == self.file_split else self.file_split or "train"
        return {value: flagged if value in ("yes", "1") else unflagged for value in values}

    def _create_error(self, name: str, cause: str, splits: dict[str, str]) -> InputError:
        hint = "delete `split_column`" if self.declared else format_columns_setting(self.columns, split=None)
        return InputError(
            f"{self.path}: {cause}. If it marks the splits, check this line and put it in dataset.yaml:\n"
            f"  {_format_split_column(name, splits)}\n"
            f"If every row belongs to {self.file_split or 'one split'}, {hint}"
        )


def _parse_split(value: str) -> str | None:
    """The split that a value of a split column names: "val", "Validation set" and "val2014" give "val"."""
    return parse_split_name(re.sub(r"\d+|^(public|private)|(set|split|data)$", "", value))


def _list_mentioned_splits(value: str) -> set[str]:
    """The splits that an identifier such as "coco_val2014" mentions. Phrases and paths mention none."""
    if split := _parse_split(value) or _HELD_OUT_WORDS.get(re.sub(r"[\s_-]", "", value)):
        return {split}
    words = re.findall("[a-z]+", value) if re.fullmatch(r"[\w-]+", value) else []
    return {split for word in words if (split := _parse_split(word) or _HELD_OUT_WORDS.get(word))}


def _format_split_column(name: str, splits: dict[str, str]) -> str:
    entries = [f"name: {json.dumps(name.strip(), ensure_ascii=False)}"]
    for split in (*SPLITS, IGNORE):
        if values := [value for value in splits if splits[value] == split]:
            literals = (json.dumps(value, ensure_ascii=False) for value in values)
            entries.append(f"{split}: [{format_list(literals, _MAX_PRINTED_VALUES)}]")
    return f"split_column: {{{', '.join(entries)}}}"
