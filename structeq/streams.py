"""Redirecting what is printed, whether from Python, from C or from a subprocess."""

from __future__ import annotations

import ctypes
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress


def flush_streams() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        with suppress(OSError, ValueError):  # it is closed
            stream.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


@contextmanager
def silenced() -> Iterator[None]:
    with (
        open(os.devnull, "wb") as nowhere,
        _redirected(1, nowhere.fileno()),
        _redirected(2, nowhere.fileno()),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        yield


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    with _redirected(1, 2), redirect_stdout(sys.stderr):
        yield


@contextmanager
def _redirected(descriptor: int, target: int) -> Iterator[None]:
    flush_streams()
    saved = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        flush_streams()
        os.dup2(saved, descriptor)
        os.close(saved)
