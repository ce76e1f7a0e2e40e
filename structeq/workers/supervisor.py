"""The caller's side: watching a worker's time and memory, and saying what became of it."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil

from structeq.errors import LimitError, LoadError, ProgramError, StructeqError
from structeq.runtime.limits import physical_memory
from structeq.runtime.progress import Listener
from structeq.workers import starting
from structeq.workers.channel import Channel, Kind
from structeq.workers.worker import Request, Worker

T = TypeVar("T")

GRACE = 3.0
"""Seconds in which a job may end by itself, with what it knows, once its time is up or it is interrupted."""

_POLL = 0.05  # seconds
_POLLS_PER_CENSUS = 10  # of the worker's own children, which is slower
_USUAL_SHARE = 0.8  # of the memory that the caller leaves
_SMALLER = "smaller sizes with --set"


@dataclass(frozen=True)
class Allowance:
    timeout: float | None = None  # seconds
    memory: float | None = None  # gigabytes, beyond what the worker holds when the job begins

    def __post_init__(self) -> None:
        for name, value, unit in (("timeout", self.timeout, "seconds"), ("memory", self.memory, "gigabytes")):
            if value is not None and not (isinstance(value, int | float) and 0 < value < 1e9):
                raise LoadError(f"the {name} is {value!r}", fix=f"give a positive number of {unit}")


class Stopped(Exception):
    """The worker gave no final answer."""

    def __init__(self, reason: Literal["time", "interrupt", "failure"], error: StructeqError, interim: Any) -> None:
        self.reason, self.error, self.interim = reason, error, interim


def run_in_worker(
    job: Callable[[Worker], T], allowance: Allowance, listener: Listener | None = None, is_quiet: bool = False
) -> T:
    """Return what the job returns, or raise `Stopped`. The job itself should try to keep to the timeout.

    With a `listener`, someone is watching, so Ctrl-C is passed on to the job. If it `is_quiet`, its prints are dropped.
    """
    memory = None if allowance.memory is None else int(allowance.memory * 2**30)
    streams = {"stdout": 1, "stderr": 2} if is_quiet else {name: _descriptor_of(name) for name in ("stdout", "stderr")}
    request = Request(job, os.getpid(), memory, dict(streams), is_quiet)
    with tempfile.TemporaryDirectory(prefix="structeq-", ignore_cleanup_errors=True) as folder:
        supervisor = _Supervisor(request, Channel(Path(folder)), allowance, listener)
        if starting.CAN_FORK:
            supervisor.run(forks=True)
        if not starting.CAN_FORK or Kind.UNFIT in supervisor.told:
            supervisor.run(forks=False)
        return supervisor.answer()  # type: ignore[no-any-return]


def _descriptor_of(name: str) -> int | None:
    stream = getattr(sys, name)
    if stream is sys.__stdout__:
        return 1
    return 2 if stream is sys.__stderr__ else None


class _Supervisor:
    def __init__(self, request: Request, channel: Channel, allowance: Allowance, listener: Listener | None) -> None:
        self._request, self._channel, self._timeout, self._listener = request, channel, allowance.timeout, listener
        self._memory = request.memory or _USUAL_SHARE * max(physical_memory() - _resident(psutil.Process()), 1 << 30)
        self.told: dict[Kind, Any] = {Kind.STAGE: ("starting", None)}  # the latest message of each kind
        self._deadline = math.inf
        self._overrun: Literal["time", "interrupt", "memory"] | None = None
        self._descendants: dict[psutil.Process, int] = {}  # with the memory that each has to itself

    def run(self, forks: bool) -> None:
        self._process = process = starting.Process(self._request, self._channel, forks)
        try:
            try:
                self._watch()
            except KeyboardInterrupt:
                if self._listener is None:
                    raise
                self._overrun, self._deadline = "interrupt", time.monotonic() + GRACE
                if Kind.READY in self.told and process.send_signal("SIGINT"):
                    self._watch()
        finally:
            process.end()
            for descendant in self._descendants:
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        self._read()

    def _watch(self) -> None:
        try:
            pid = self._process.pid
        except OSError as error:
            raise LimitError(f"no worker process could be started: {error}", fix="free some memory") from error
        polls = 0
        while not self._process.ended.wait(_POLL):
            self._read()
            polls += 1
            if time.monotonic() > self._deadline:
                self._overrun = self._overrun or "time"
            elif self._memory_used(pid, counts_again=polls % _POLLS_PER_CENSUS == 0) > self._memory:
                self._overrun = "memory"
            else:
                continue
            if self._process.send_signal("SIGUSR1"):  # for its stacks
                self._process.ended.wait(_POLL)
            return

    def _memory_used(self, pid: int, counts_again: bool) -> float:
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(pid)
            if counts_again:
                self._descendants = dict.fromkeys(self._descendants, 0) | {
                    child: _own_memory(child) for child in worker.children(recursive=True)
                }
            return float(_resident(worker) + sum(self._descendants.values()) - self.told.get(Kind.READY, math.inf))
        return 0

    def _read(self) -> None:
        for kind, content in self._channel.received():
            self.told[kind] = content
            if kind is Kind.READY:
                self.told[Kind.STAGE] = "loading", None
                self._deadline = min(self._deadline, time.monotonic() + (self._timeout or math.inf) + GRACE)
            elif kind is Kind.UNHURRIED:
                self._deadline = math.inf
            elif kind in (Kind.ANSWER, Kind.ERROR):
                self._deadline = time.monotonic() + GRACE
            elif kind is Kind.PRINTED:
                getattr(sys, content[0]).write(content[1])
            elif kind is Kind.WARNED:
                warnings.showwarning(*content)
        if self._listener is not None:
            self._listener(*self.told[Kind.STAGE])

    def answer(self) -> Any:
        if Kind.ANSWER in self.told:
            return self.told[Kind.ANSWER]
        interim, where = self.told.get(Kind.INTERIM), self._channel.users_line()
        during = f"while {self.told[Kind.STAGE][0]}"
        if self._overrun == "interrupt":
            raise Stopped("interrupt", LimitError(f"it was interrupted {during}", fix="allow more time"), interim)
        if Kind.ERROR in self.told:
            raise Stopped("failure", self.told[Kind.ERROR], interim)
        if self._overrun == "time":
            cause = f"the {self._timeout:g} s timeout ran out {during}"
            raise Stopped("time", LimitError(cause, where=where, fix=f"allow more time, or {_SMALLER}"), interim)
        if self._overrun == "memory":
            cause = f"more than the {self._memory / 2**30:.3g} GB of memory that are allowed were used {during}"
            fix = f"allow more with --memory, or use {_SMALLER}"
            raise Stopped("failure", LimitError(cause, where=where, fix=fix), interim)
        ending, fix = _ending(self._process.status)
        raise Stopped("failure", ProgramError(f"the process {ending} {during}", where=where, fix=fix), interim)


def _ending(status: int | None) -> tuple[str, str]:
    """In words, with the fix."""
    crash_fix = "see whether the program runs without structeq. If it does, please report this"
    if status is None:
        return "ended", crash_fix
    if status >= 0xC0000000:  # as Windows reports a crash
        return f"crashed with status {status:#x}", crash_fix
    if status >= 0:
        return f"exited with status {status}", 'put code that runs as a script under `if __name__ == "__main__":`'
    if -status == signal.SIGKILL:
        return "was killed, perhaps for want of memory,", f"free some memory, or use {_SMALLER}"
    return f"crashed ({signal.strsignal(-status)})", crash_fix


def _resident(process: psutil.Process) -> int:
    return int(process.memory_info().rss)


def _own_memory(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return int(process.memory_full_info().uss)
    return 0
