"""Running another process within limits, and leaving none of its children behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import IO, NamedTuple

_MAX_OUTPUT = 16 << 20  # bytes
_POLL = 0.1  # seconds


class Finished(NamedTuple):
    status: int | None  # None where it was stopped
    output: str
    errors: str
    stopped_because: str = ""

    @property
    def failure(self) -> str:
        """In words, with the end of what it printed on standard error."""
        ending = "\n".join(self.errors.strip().splitlines()[-8:])[-2000:]
        is_signal = self.status is not None and self.status < 0
        what = f"was ended by signal {-(self.status or 0)}" if is_signal else f"exited with status {self.status}"
        return (self.stopped_because or what) + (f":\n{ending}" if ending else "")


def run_within(command: str | Sequence[str], given: str, seconds: float) -> Finished:
    """A string is a shell command. `given` reaches it on standard input, and in no other way."""
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        stdin.write(given.encode())
        stdin.seek(0)
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        try:
            process = subprocess.Popen(  # type: ignore[call-overload]
                command, shell=isinstance(command, str), start_new_session=True, **streams
            )
        except OSError as error:
            return Finished(None, "", "", f"could not be started: {error}")
        try:
            reason = _wait(process, time.monotonic() + seconds, (stdout, stderr), seconds)
        finally:
            _end(process)
        return Finished(None if reason else process.returncode, _text_of(stdout), _text_of(stderr), reason)


def _wait(process: subprocess.Popen[bytes], deadline: float, files: Sequence[IO[bytes]], seconds: float) -> str:
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL)
        if any(os.fstat(file.fileno()).st_size > _MAX_OUTPUT for file in files):
            return f"printed more than {_MAX_OUTPUT >> 20} MB"
        if process.returncode is not None:
            return ""
        if time.monotonic() > deadline:
            return f"did not end within {seconds:g} s"


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    process.wait()


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(_MAX_OUTPUT).decode("utf-8-sig", errors="replace")
