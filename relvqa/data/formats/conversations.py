"""LLaVA's conversations, as one row for each question and its reply."""

from collections.abc import Iterator
from typing import Any

from relvqa.data.formats.tables import Row
from relvqa.utils.errors import InputError, wrap_read_errors

_KEY = "conversations"
_USER_ROLES = "human", "user"
_ASSISTANT_ROLES = "gpt", "assistant"


def flatten_conversations(rows: list[Row]) -> list[Row]:
    """One row for each question. The `id` column is dropped unless it is unique, as LLaVA stores image ids in it."""
    if not any(isinstance(record.get(_KEY), list) and "question" not in record for _, record in rows):
        return rows
    converted = []
    for location, record in rows:
        shared = {name: value for name, value in record.items() if name != _KEY}
        with wrap_read_errors(location):
            turns = list(_pair_turns(record.get(_KEY) or [], location))
        converted += [(location, shared | turn) for turn in turns or [{}]]
    if len({str(row.get("id")) for _, row in converted}) < len(converted):
        for _, row in converted:
            row.pop("id", None)
    return converted


def _pair_turns(turns: list[dict[str, Any]], location: str) -> Iterator[dict[str, Any]]:
    pending: dict[str, Any] = {}
    for turn in turns:
        role = str(turn.get("from", turn.get("role"))).lower()
        text = turn.get("value", turn.get("content"))
        if role in _USER_ROLES and isinstance(text, str):
            if pending:
                yield pending
            pending = {"question": text.replace("<image>", "")}
        elif role in _ASSISTANT_ROLES and pending:
            yield pending | {"answer": text}
            pending = {}
        elif role != "system":
            raise InputError(f"{location}: expected text from human, then a reply from gpt; got a turn from {role!r}")
    if pending:
        yield pending
