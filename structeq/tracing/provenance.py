"""Finding the user's line, call stack, module and pass for the op that is being recorded."""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from structeq.programs import step
from structeq.runtime import generated, private
from structeq.runtime.source import Frame, Phase, Site, Span, is_users
from structeq.tracing.code import Function

_MAX_DEPTH = 12


class _Role(NamedTuple):
    code: CodeType  # which keeps its id
    ends_the_walk: bool
    is_a_line: bool  # of the user's
    may_be_a_method: bool  # of a module


class _Place(NamedTuple):
    stack: tuple[Frame, ...]
    expression: Span | None
    names_a_backward: bool
    node: str


class Provenance:
    def __init__(self) -> None:
        self.phase: Phase = "setup"
        self.path: int | None = None
        self.rank: int | None = None
        self._module_paths: dict[int, str] = {}
        self._forward_sites: dict[int, Site] = {}
        self._last_number, self._last_site = private.next_sequence_number() - 1, Site()
        self._pinned: Site | None = None
        self._roles: dict[int, _Role] = {}  # by the id of the code, which is slow to hash
        self._places: dict[tuple[tuple[int, int], ...], _Place] = {}  # by those ids, and the instructions that run
        self.functions: dict[tuple[str, CodeType], Function] = {}  # that have run an op

    def start_call(self, roots: list[torch.nn.Module]) -> None:
        self._places, self.functions = {}, {}
        self._module_paths = {id(module): path for root in roots for path, module in root.named_modules()}

    @contextmanager
    def pinned(self, site: Site) -> Iterator[None]:
        outer, self._pinned = self._pinned, site
        try:
            yield
        finally:
            self._pinned = outer

    def inside_reference(self, fused: str) -> AbstractContextManager[None]:
        """Ops of a registered reference belong to the line that called the fused op."""
        return self.pinned(self._pinned or self.site()._replace(fused=fused))

    def site(self) -> Site:
        site = self._pinned or self._walk()
        number = private.next_sequence_number() - 1
        if number > self._last_number:
            # Autograd numbers some nodes after their op has run, such as that of a write to a view.
            for skipped in range(max(self._last_number + 1, number - 8), number):
                self._forward_sites[skipped] = self._last_site
            self._forward_sites[number], self._last_number = site, number
        self._last_site = site
        return site

    def _walk(self) -> Site:
        lines, module = list[FrameType](), None
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and len(lines) < _MAX_DEPTH:
            code = frame.f_code
            _, ends_the_walk, is_a_line, may_be_a_method = self._roles.get(id(code)) or self._role_of(code)
            if ends_the_walk:
                break
            if is_a_line:
                lines.append(frame)
            if may_be_a_method and module is None and self._module_paths:
                module = self._module_paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        key = tuple([(id(line.f_code), line.f_lasti) for line in lines])
        stack, expression, names_a_backward, node = self._places.get(key) or self._place_of(key, lines)
        number = private.running_sequence_number()
        if number is None:
            phase = "backward" if self.phase == "forward" and names_a_backward else self.phase
            return Site(stack, module or "", phase, False, self.path, expression, self.rank, node=node)
        forward = self._forward_sites.get(number, Site())
        phase = "convert" if self.phase == "convert" else "backward"
        if stack:
            return Site(
                stack,
                forward.module if module is None else module,
                phase,
                False,
                self.path,
                expression,
                self.rank,
                node=node,
            )
        return forward._replace(phase=phase, derived=True, path=self.path, rank=self.rank)

    def _role_of(self, code: CodeType) -> _Role:
        ends_the_walk = code is private.BACKWARD_ENTRY or code.co_filename == step.__file__
        may_be_a_method = bool(code.co_argcount) and _may_be_a_module_method(code)
        return self._roles.setdefault(id(code), _Role(code, ends_the_walk, is_users(code.co_filename), may_be_a_method))

    def _place_of(self, key: tuple[tuple[int, int], ...], lines: list[FrameType]) -> _Place:
        written = [
            line for line in lines if not (generated.is_generated(line.f_code) or generated.is_dynamos(line.f_code))
        ]
        self.functions |= {(f.f_code.co_filename, f.f_code): Function(f.f_code, f.f_globals) for f in written}
        origins = [
            generated.origin_of(line) for line in lines if line is lines[0] or not generated.is_dynamos(line.f_code)
        ]
        stack = tuple(frame for origin in origins for frame in origin.stack)
        is_as_written = bool(written) and written[0] is lines[0]
        expression = _span_of(lines[0].f_code, lines[0].f_lasti) if is_as_written else None
        node = origins[0].node if origins else ""
        return self._places.setdefault(key, _Place(stack, expression, _names_a_backward(stack), node))


@functools.lru_cache(maxsize=1 << 14)
def _span_of(code: CodeType, instruction: int) -> Span | None:
    line, last_line, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return (
        None if line is None or last_line is None or start is None or end is None else Span(line, last_line, start, end)
    )


@functools.lru_cache(maxsize=1 << 12)
def _names_a_backward(stack: tuple[Frame, ...]) -> bool:
    """Within `forward_backward`, only the names of helpers tell the passes apart."""
    return any(re.search("(?<!forward_)backward|bwd", frame.function) for frame in stack)


def _may_be_a_module_method(code: CodeType) -> bool:
    return (code.co_name == "forward" or is_users(code.co_filename)) and code.co_varnames[0] == "self"
