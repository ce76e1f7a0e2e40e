"""The pretended GPU's streams and events. Work runs in program order, and they only tell what each has waited for."""

from __future__ import annotations

import itertools
from contextvars import ContextVar, Token
from typing import Any, NamedTuple

import torch

_moments = itertools.count(1)


class Stream:
    cuda_stream, device = 0, torch.device("cuda", 0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.waited_until: dict[Stream, int] = {}  # for each other stream
        self._entered: list[Token[Stream]] = []

    def __enter__(self) -> Stream:
        self._entered.append(_current.set(self))
        return self

    def __exit__(self, *error: object) -> None:
        _current.reset(self._entered.pop())

    def wait_event(self, event: Event) -> None:
        for stream, moment in event.moments.items():
            self.waited_until[stream] = max(moment, self.waited_until.get(stream, 0))

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.moments = self.waited_until | {self: next(_moments)}
        return event

    def synchronize(self) -> None:
        _HOST.wait_stream(self)

    def query(self) -> bool:
        self.synchronize()
        return True


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.moments: dict[Stream, int] = {}

    def record(self, stream: Stream | None = None) -> None:
        (stream or current()).record_event(self)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current()).wait_event(self)

    def synchronize(self) -> None:
        _HOST.wait_event(self)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, other: Event) -> float:
        return 0.0


DEFAULT, _HOST, _ALL = Stream(), Stream(), Stream()
_current = ContextVar("stream", default=DEFAULT)


def current(*device: Any, **named: Any) -> Stream:
    return _current.get()


def set_current(stream: Stream) -> None:
    _current.set(stream)


def synchronize(*device: Any, **named: Any) -> None:
    _ALL.synchronize()


class Work(NamedTuple):
    """What a side stream has been given up to some moment."""

    stream: Stream
    moment: int

    @staticmethod
    def on_a_side_stream() -> Work | None:
        return None if current() is DEFAULT else Work(current(), next(_moments))

    @property
    def is_waited_for(self) -> bool:
        """By the stream that is current."""
        waits = ((current(), self.stream), (_HOST, self.stream), (_HOST, _ALL))
        return current() is self.stream or any(own.waited_until.get(other, 0) > self.moment for own, other in waits)
