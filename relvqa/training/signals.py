"""Handling Ctrl-C (SIGINT) and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, raised after the run has been saved."""


@contextmanager
def install_signal_handler(handler: Callable[..., object], *signal_numbers: int) -> Iterator[None]:
    """Install `handler` within the block. This does nothing outside the main thread, which alone handles signals."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers if on_main_thread}
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


@contextmanager
def record_stop_signals() -> Iterator[list[int]]:
    """Yield the list of received signals, which the trainer checks between steps. A second Ctrl-C raises at once."""
    received: list[int] = []

    def record_signal(signal_number: int, _: object) -> None:
        if received and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(signal_number)

    with install_signal_handler(record_signal, signal.SIGINT, signal.SIGTERM):
        yield received
