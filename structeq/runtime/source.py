"""Places in the user's source."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

Phase = Literal["setup", "convert", "forward", "backward"]


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).rstrip()

    def excerpt(self) -> str:
        return f"{self}: {self.text.strip()}" if self.text else str(self)


class Span(NamedTuple):
    """An expression's place in a file. The columns count bytes of UTF-8."""

    line: int
    last_line: int
    start: int
    end: int


class Site(NamedTuple):
    """Where a node was made. One that autograd derived has the stack of its forward op."""

    stack: tuple[Frame, ...] = ()  # innermost first
    module: str = ""
    phase: Phase = "setup"
    derived: bool = False
    path: int | None = None  # which path through the program's branches on data made the node
    expression: Span | None = None  # in the innermost frame
    rank: int | None = None
    fused: str = ""  # the fused op whose registered reference made the node
    in_kernel: bool = False  # of Triton's
    node: str = ""  # of an FX graph that was made from these lines

    @property
    def frame(self) -> Frame | None:
        """The line that a person would edit: the innermost one outside installed packages, if there is one."""
        own = (frame for frame in self.stack if not is_installed(frame.file))
        return next(own, self.stack[0] if self.stack else None)

    @property
    def parts(self) -> tuple[str, str] | None:
        """The text of `frame` before the expression, and the expression, if that lies on this one line."""
        frame, span = self.frame, self.expression
        if frame is None or span is None or frame != self.stack[0] or not frame.line == span.line == span.last_line:
            return None
        text = frame.text.encode()
        before, inside = (part.decode(errors="replace") for part in (text[: span.start], text[span.start : span.end]))
        return (before, inside) if inside else None


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TRITON = re.compile(r"[/\\]triton[/\\](runtime|language|compiler|backends|tools)[/\\]")
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep

_origins: dict[str, list[Frame]] = {}


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@functools.cache
def is_users(file: str) -> bool:
    """Whether a file is the user's or a chosen library's, as opposed to Python's, torch's, Triton's or ours."""
    if file.startswith((_PACKAGE, _TORCH, "<frozen", "<structeq")) or _TRITON.search(file):
        return False
    return is_installed(file) or not file.startswith(_STANDARD_LIBRARY)


def is_own(file: str | None) -> bool:
    """Whether a file is the user's own, as opposed to a library's."""
    return file is not None and is_users(file) and not is_installed(file)


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def note_origins(file: str, origins: list[Frame]) -> None:
    """For a generated file: the user's line from which each of its lines was made."""
    _origins[file] = origins


def origin_of_line(file: str, line: int) -> Frame | None:
    return _origins[file][line - 1] if file in _origins else None


def short_path(file: str) -> str:
    here = os.getcwd() + os.sep
    return file.removeprefix(here)


def users_frame() -> Frame | None:
    """The user's innermost line that is running now."""
    frames = (Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(sys._getframe()))
    return Site(tuple(frame for frame in frames if is_users(frame.file))).frame


def users_site(error: BaseException) -> Site:
    """The user's lines at which an exception was raised."""
    frames = [
        Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_users(frame.f_code.co_filename)
    ]
    return Site(
        tuple(reversed(frames)), phase="backward" if any("backward" in f.function for f in frames) else "forward"
    )


def users_line(error: BaseException) -> str | None:
    frame = users_site(error).frame
    return frame.excerpt() if frame else None


def definition_of(function: Callable[..., Any]) -> Frame | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Frame(code.co_filename, code.co_firstlineno, code.co_name) if code else None


def excerpt_of(function: Callable[..., Any] | None) -> str | None:
    frame = definition_of(function) if function else None
    return frame.excerpt() if frame else None
