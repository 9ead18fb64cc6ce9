"""Reading JSON and line-based text files."""

from pathlib import Path
from typing import Any

import msgspec

from relvqa.utils.files import read_json, read_text


def read_json_field(path: Path, name: str, schema: Any, allow_unwrapped: bool = False) -> Any:
    """Decode the top-level field `name` as `schema`. With `allow_unwrapped`, the file may be that value itself."""
    wrapper = msgspec.defstruct("Wrapper", [(name, schema)])
    content = read_json(path, wrapper | schema if allow_unwrapped else wrapper)
    return getattr(content, name) if isinstance(content, wrapper) else content


def read_numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The line number, from 1, and the stripped text of each non-blank line."""
    return [(number, line.strip()) for number, line in enumerate(read_text(path).splitlines(), 1) if line.strip()]
