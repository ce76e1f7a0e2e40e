"""Tracing a function that a hint names. Whatever goes wrong in it only costs the hint."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from structeq.errors import StructeqError
from structeq.runtime.patching import patched
from structeq.runtime.source import Site
from structeq.tracing.paths import Path
from structeq.tracing.recorder import Recorder


class Unreadable(Exception):
    """Why the hint cannot be checked."""


@contextmanager
def traced_aside(recorder: Recorder, name: str, site: Site) -> Iterator[None]:
    """Raises `Unreadable`."""
    path = Path()
    with patched(recorder, requirements=[], path=path, refusal=None, refusal_site=None), recorder.pinned(site):
        try:
            yield
            failure: Exception | None = recorder.refusal
        except Exception as error:  # the user's code may raise anything
            failure = error
    if path.decisions:
        raise Unreadable(f"{name} branches on data, or asserts something about it")
    if isinstance(failure, Unreadable):
        raise failure
    if failure is not None:
        cause = failure.cause if isinstance(failure, StructeqError) else f"{type(failure).__name__}: {failure}"
        raise Unreadable(f"{name} cannot be traced on its arguments: {cause.splitlines()[0]}")
