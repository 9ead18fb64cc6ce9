"""Streams and events. Everything runs in order here, so a race is found by the rules of torch's CUDA notes instead.

Before another stream uses memory that a side stream filled, it must wait for that stream, and be recorded on it
unless the side stream waits for it in turn.
"""

import threading
from contextlib import contextmanager
from weakref import WeakKeyDictionary

_local = threading.local()
_made_on = WeakKeyDictionary()  # the side stream that made each storage, and its clock at the time
_recorded = WeakKeyDictionary()  # the stream that `record_stream` named for each storage


class Stream:
    def __init__(self, device=None):
        self.clock = 0
        self.awaited = {}  # how far it has waited for each other stream

    def record_event(self):
        return self, self.clock

    def wait_event(self, event):
        other, clock = event
        self.awaited[other] = max(clock, self.awaited.get(other, 0))

    def wait_stream(self, other):
        self.wait_event(other.record_event())


_DEFAULT = Stream()


def current_stream(device=None):
    return getattr(_local, "stream", _DEFAULT)


@contextmanager
def stream(chosen):
    before = current_stream()
    _local.stream = chosen
    try:
        yield
    finally:
        _local.stream = before


def record(host, user):
    _recorded[host.untyped_storage()] = user


def check(read, written):
    """For one kernel on the current stream, given the host tensors behind its inputs and outputs."""
    current = current_stream()
    for storage in (tensor.untyped_storage() for tensor in read):
        maker, clock = _made_on.get(storage, (current, 0))
        if maker is not current and current.awaited.get(maker, 0) < clock:
            raise RuntimeError("a race: this stream has not waited for the one that wrote the tensor")
        if maker is not current and current not in maker.awaited and _recorded.get(storage) is not current:
            raise RuntimeError("a race: without record_stream, the tensor's memory may be reused while it is read")
    if current is not _DEFAULT:
        current.clock += 1
        _made_on.update({tensor.untyped_storage(): current.record_event() for tensor in written})
