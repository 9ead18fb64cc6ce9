"""`InputError`, which reports an invalid file or option, and helpers for its messages."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice


class InputError(ValueError):
    """A file or an option is wrong. The command prints the message without a traceback."""


@contextmanager
def wrap_read_errors(location: object) -> Iterator[None]:
    """Re-raise any error in the block as an `InputError` that names `location`: a file, or a line in one."""
    try:
        yield
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{location}: byte {error.start} is not UTF-8 text; save the file as UTF-8") from error
    except KeyError as error:
        raise InputError(f"{location}: {error} is missing") from error
    except OSError as error:
        raise InputError(f"{location}: cannot be read: {error.strerror or error}") from error
    except Exception as error:  # every parser raises different exception types
        raise InputError(f"{location}: damaged, truncated or in another format: {error}") from error


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    """The first `max_count` items, joined by commas."""
    shown = [str(item) for item in islice(items, max_count + 1)]
    return ", ".join(shown[:max_count]) + (", ..." if len(shown) > max_count else "")
