"""The worker's side."""

from __future__ import annotations

import contextlib
import faulthandler
import io
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import psutil

from structeq.errors import InternalError, LimitError, ProgramError, StructeqError
from structeq.runtime import limits
from structeq.runtime.source import users_line
from structeq.streams import flush_streams
from structeq.workers.channel import Channel, Kind

_exit = os._exit
_PROGRESS_INTERVAL = 0.2  # seconds


@dataclass(frozen=True)
class Request:
    job: Callable[[Worker], Any]
    supervisor: int  # its process
    memory: int | None  # in bytes, where the user gave a limit
    streams: dict[str, int | None]  # the descriptor behind `stdout` and `stderr`, unless they must be passed on
    is_quiet: bool


class Worker:
    """What a job can tell its supervisor."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._stage, self._told = "", 0.0

    def listen(self, stage: str, share: float | None) -> None:
        if stage != self._stage or time.monotonic() - self._told > _PROGRESS_INTERVAL:
            self._stage, self._told = stage, time.monotonic()
            self._channel.send(Kind.STAGE, (stage, share))

    def offer(self, answer: Any) -> None:
        """An answer for the case that the job gets no further."""
        self._channel.send(Kind.INTERIM, answer)

    def lift_timeout(self) -> None:
        self._channel.send(Kind.UNHURRIED)


def serve(request: Request, channel: Channel) -> NoReturn:
    """It leaves without waiting for the user's threads, and without running their `atexit` hooks."""
    process = os.getpid()
    try:
        _prepare(request, channel)
        channel.send(Kind.READY, psutil.Process().memory_info().rss)
        try:
            ending = Kind.ANSWER, request.job(Worker(channel))
        except BaseException as error:
            ending = Kind.ERROR, _as_error(error)
        if os.getpid() == process:  # the user's code may have forked
            channel.send(*ending)
            flush_streams()
            _end_descendants()
    except Exception as error:
        channel.send(Kind.ERROR, _as_error(error))
    finally:
        _exit(0)


def _prepare(request: Request, channel: Channel) -> None:
    stacks = os.open(channel.stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform != "win32":
        import resource

        faulthandler.register(signal.SIGUSR1, stacks)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    process = os.getpid()

    def exit_with_a_trace(status: int) -> NoReturn:
        if os.getpid() == process:
            faulthandler.dump_traceback(stacks)
        _exit(status)

    def pass_on(message: Any, category: type[Warning], file: str, line: int, *details: Any) -> None:
        standard = next(cls for cls in category.__mro__ if cls.__module__ == "builtins")
        channel.send(Kind.WARNED, (str(message), standard, file, line))

    os._exit, warnings.showwarning = exit_with_a_trace, pass_on  # type: ignore[assignment]
    for number, (name, descriptor) in enumerate(request.streams.items(), start=1):
        if request.is_quiet:
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
        raw = _PassedOn(channel, name, number) if descriptor is None else io.FileIO(descriptor, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
    if request.memory is not None:
        limits.restrict_memory(request.memory)
    threading.Thread(target=_end_with, args=[request.supervisor], daemon=True).start()


class _PassedOn(io.RawIOBase):
    """For a stream that is an object of the supervisor's, as in a notebook or under a progress display."""

    def __init__(self, channel: Channel, name: str, descriptor: int) -> None:
        self._channel, self.name, self._descriptor = channel, name, descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        self._channel.send(Kind.PRINTED, (self.name, bytes(data).decode(errors="replace")))
        return len(data)


def _end_with(supervisor: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(supervisor)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    _end_descendants()
    _exit(1)


def _end_descendants() -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()


def _as_error(error: BaseException) -> StructeqError:
    if isinstance(error, StructeqError):
        return error
    if isinstance(error, MemoryError):
        return LimitError("there is no more memory", where=users_line(error), fix="use smaller sizes, with --set")
    if not isinstance(error, Exception):
        return ProgramError(
            f"the program raised {type(error).__name__}", where=users_line(error), fix="do not raise it"
        )
    bug = InternalError(f"this is a bug in structeq: {error!r}", fix="please report it, with the traceback")
    bug.add_note("".join(traceback.format_exception(error)))
    return bug
