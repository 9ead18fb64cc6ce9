"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from operator import length_hint

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_FIRST_LOG_SECONDS = 10.0
_MAX_LOG_INTERVAL_SECONDS = 300.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_message(message: str) -> None:
    console.print(message)


def _log_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Print a line each time that the elapsed time has doubled, up to the maximum interval. `total` is 0 if unknown."""
    start = time.monotonic()
    next_log_seconds = _FIRST_LOG_SECONDS
    for count, item in enumerate(items, 1):
        yield item
        elapsed = time.monotonic() - start
        if elapsed >= next_log_seconds:
            remaining = timedelta(seconds=round(elapsed * max(0, total - count) / count))
            log_message(f"{description}: {count:,}" + (f"/{total:,}, {remaining} remaining" if total else ""))
            next_log_seconds = elapsed + min(elapsed, _MAX_LOG_INTERVAL_SECONDS)


def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, with a progress bar on a terminal and occasional progress lines elsewhere."""
    if not console.is_terminal or console.quiet:
        yield from _log_progress(items, description, total or length_hint(items))
        return
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as progress:
        yield from progress.track(items, total=total, description=description)
