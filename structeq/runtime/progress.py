"""Saying how far a comparison has come, and stopping it when its time is up."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from structeq.errors import LimitError
from structeq.runtime.source import users_line

T = TypeVar("T")
Listener = Callable[[str, float | None], None]
"""Receives the stage, and the share of it that is done where that is known."""

GRACE_SECONDS = 1.0
"""For the work to see by itself that its time is up. An alarm raises anywhere, even between two steps of torch's
bookkeeping, which can leave its stack of modes broken or abort the process, so it is the last resort."""


class TimeIsUp(BaseException):
    """No `Exception`, so that neither the user's code nor a failed attempt of ours swallows it."""


@dataclass
class Progress:
    listener: Listener | None = None
    deadline: float | None = None
    stage: str = "loading"


_watch: ContextVar[Progress | None] = ContextVar("watch", default=None)


@contextmanager
def watched(watch: Progress, timeout: float | None) -> Iterator[None]:
    """On the main thread, an alarm also ends code that reports no progress, such as an endless loop."""

    def ring(*details: Any) -> None:
        raise TimeIsUp

    watch.deadline = None if timeout is None else time.monotonic() + timeout
    has_alarm = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    uses_alarm = timeout is not None and has_alarm and not signal.getitimer(signal.ITIMER_REAL)[0]
    token, handler = _watch.set(watch), signal.signal(signal.SIGALRM, ring) if uses_alarm else None
    try:
        if uses_alarm and timeout is not None:
            signal.setitimer(signal.ITIMER_REAL, timeout + GRACE_SECONDS, 1.0)
        yield
    finally:
        if uses_alarm:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
        _watch.reset(token)


@contextmanager
def limited(timeout: float | None, listener: Listener | None = None) -> Iterator[None]:
    """For work that has nothing to show if its time runs out."""
    watch = Progress(listener)
    try:
        with watched(watch, timeout):
            yield
    except TimeIsUp as stop:
        cause, fix = f"the {timeout:g} s timeout ran out while {watch.stage}", "allow more time with --timeout"
        raise LimitError(cause, where=users_line(stop), fix=fix) from None


def has_deadline() -> bool:
    return (watch := _watch.get()) is not None and watch.deadline is not None


def report(stage: str, share: float | None = None) -> None:
    if (watch := _watch.get()) is not None:
        watch.stage = stage
        if watch.listener is not None:
            watch.listener(stage, share)
        stop_if_due()


def stop_if_due() -> None:
    if (watch := _watch.get()) is not None and watch.deadline is not None and time.monotonic() > watch.deadline:
        raise TimeIsUp


def tracked(stage: str, items: Iterable[T], total: int) -> Iterator[T]:
    step = max(total // 200, 1)
    for position, item in enumerate(items):
        if position % step == 0:
            report(stage, position / max(total, 1))
        yield item
