"""Ending a program that would not end by itself."""

from __future__ import annotations

import functools
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from structeq.errors import LimitError
from structeq.runtime.progress import stop_if_due
from structeq.runtime.source import users_line

MAX_OPS = 250_000
"""In one forward or backward pass of one rank."""

MAX_IDLE_SECONDS = 20
"""Of processor time in the user's code with no op and no import. Waiting for a compiler does not count."""

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
_restriction = math.inf


def physical_memory() -> int:
    """In bytes: the machine's, or less where a container or `--memory` allows less."""
    return int(min(_machines_memory(), _restriction))


def restrict_memory(size: int) -> None:
    """For the rest of this process."""
    global _restriction
    _restriction = size


@functools.cache
def _machines_memory() -> int:
    return min([int(psutil.virtual_memory().total), *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Of this process's group and of each above it, in versions 1 and 2. A container may see only the topmost."""
    lines = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            with suppress(OSError, ValueError):  # it is not there, or says "max"
                yield int((root / folder / name).read_text())


class _Overrun(BaseException):
    """No `Exception`, so that it is neither swallowed by the user's code nor taken for a fault of it."""


@dataclass(eq=False)
class _Stretch:
    activity: str
    ops: int = 0


_stretch: ContextVar[_Stretch | None] = ContextVar("stretch", default=None)
_is_enforced: ContextVar[bool] = ContextVar("is_enforced", default=False)


@contextmanager
def counted(activity: str) -> Iterator[None]:
    """One call of the user's code."""
    token = _stretch.set(_Stretch(activity) if _is_enforced.get() else None)
    try:
        yield
    finally:
        _stretch.reset(token)


@contextmanager
def waiting() -> Iterator[None]:
    """For other threads, which is no idling."""
    token = _stretch.set(None)
    try:
        yield
    finally:
        _stretch.reset(token)


def count_op() -> None:
    stop_if_due()
    if (stretch := _stretch.get()) is not None:
        stretch.ops += 1
        if stretch.ops > MAX_OPS:
            raise _Overrun(
                f"{stretch.activity} has run {MAX_OPS:,} ops, which is the limit",
                "end the loop, or take fewer steps of it with --set",
            )


@contextmanager
def enforced(watches_idling: bool) -> Iterator[None]:
    token = _is_enforced.set(True)
    try:
        with _idling_watched(watches_idling):
            yield
    except _Overrun as overrun:
        cause, fix = overrun.args
        raise LimitError(cause, where=users_line(overrun), fix=fix) from None
    finally:
        _is_enforced.reset(token)


class _IdleWatch:
    def __init__(self) -> None:
        self._seen: tuple[_Stretch | None, int, int] | None = None
        self._idle_seconds, self._last_tick = 0, time.monotonic()

    def tick(self, *details: Any) -> None:
        if time.monotonic() - self._last_tick < 0.9:  # the timer runs faster with every busy thread
            return
        stretch, self._last_tick = _stretch.get(), time.monotonic()
        state = (stretch, stretch.ops if stretch else 0, len(sys.modules))
        self._idle_seconds, self._seen = (self._idle_seconds + 1 if state == self._seen else 0), state
        if stretch is not None and self._idle_seconds >= MAX_IDLE_SECONDS:
            raise _Overrun(
                f"{stretch.activity} has run for {MAX_IDLE_SECONDS} s and got no further, as in an endless loop",
                "end the loop, or allow more time with --timeout",
            )


@contextmanager
def _idling_watched(is_wanted: bool) -> Iterator[None]:
    has_timer = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    if not is_wanted or not has_timer or signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
        yield
        return
    handler = signal.signal(signal.SIGVTALRM, _IdleWatch().tick)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
