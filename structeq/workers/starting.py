"""Starting a worker: as a fork, which has torch imported already, or as a new interpreter."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import NoReturn

from structeq.runtime import private
from structeq.streams import flush_streams
from structeq.workers.channel import Channel, Kind
from structeq.workers.worker import Request, serve

CAN_FORK = sys.platform == "linux"  # macOS's own libraries do not survive a fork

_STACK = 16 << 20  # bytes. A fork runs on its thread's stack, which may otherwise be as small as 128 kB
_ENTRY = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as starting; starting.main(sys.argv[1])"


class Process:
    """It leads a session of its own, so that Ctrl-C reaches the supervisor alone."""

    def __init__(self, request: Request, channel: Channel, forks: bool) -> None:
        self.status: int | None = None
        self.ended = threading.Event()
        self._started: Future[int] = Future()
        flush_streams()
        if not forks:
            from structeq.workers.shipping import packed  # a fork needs none of it

            channel.request.write_bytes(packed(request))
        # OpenMP's pool belongs to a thread, and hangs in a fork. A new thread has no pool, and none of torch's modes.
        self._waiter = threading.Thread(target=self._run, args=[request, channel, forks], daemon=True)
        usual = threading.stack_size(_STACK)
        try:
            self._waiter.start()
        finally:
            threading.stack_size(usual)

    @property
    def pid(self) -> int:
        return self._started.result()

    def _run(self, request: Request, channel: Channel, forks: bool) -> None:
        try:
            self.status = self._fork(request, channel) if forks else self._spawn(channel)
        except ChildProcessError:  # the caller ignores SIGCHLD, or has reaped it
            self.status = None
        except OSError as error:
            self._started.set_exception(error)
        finally:
            self.ended.set()

    def _fork(self, request: Request, channel: Channel) -> int:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about this very thread
            pid = os.fork()
        if pid == 0:
            _serve_as_a_fork(request, channel)
        self._started.set_result(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _spawn(self, channel: Channel) -> int:
        path = [*map(str, sys.path), str(Path(__file__).parents[2])]
        command = [sys.executable, "-c", _ENTRY, str(channel.request.parent), *path]
        flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        process = subprocess.Popen(command, start_new_session=True, creationflags=flags)
        self._started.set_result(process.pid)
        return process.wait()

    def send_signal(self, name: str) -> bool:
        """Returns whether it was sent. Windows has no signal that a process could answer."""
        if sys.platform == "win32" or self.ended.is_set():
            return False
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.Signals[name])
        return True

    def end(self) -> None:
        if self._started.exception() is None:
            with contextlib.suppress(OSError):
                if not self.ended.is_set():
                    os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            with contextlib.suppress(OSError):
                if sys.platform != "win32":
                    os.killpg(self.pid, signal.SIGKILL)
        self._waiter.join()


def _serve_as_a_fork(request: Request, channel: Channel) -> NoReturn:
    try:
        os.setsid()
        gc.freeze()  # a collection would copy every page of the caller's
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGCHLD, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        if private.is_in_a_bad_fork():
            channel.send(Kind.UNFIT)
        else:
            serve(request, channel)
    finally:
        os._exit(1)


def main(folder: str) -> NoReturn:
    from structeq.workers.shipping import unpacked

    channel = Channel(Path(folder))
    serve(unpacked(channel.request.read_bytes()), channel)
