"""Finding the user's line, call stack, module and pass for the op that is being recorded."""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType

import torch

from structeq.programs import step
from structeq.runtime import private
from structeq.runtime.source import Frame, Phase, Site, Span, is_users
from structeq.tracing.code import Function

_MAX_DEPTH = 12


class Provenance:
    def __init__(self) -> None:
        self.phase: Phase = "setup"
        self.path: int | None = None
        self.rank: int | None = None
        self._module_paths: dict[int, str] = {}
        self._forward_sites: dict[int, Site] = {}
        self._last_number, self._last_site = private.next_sequence_number() - 1, Site()
        self._pinned: Site | None = None
        self._stacks: dict[tuple[tuple[str, CodeType, int], ...], tuple[Frame, ...]] = {}
        self.functions: dict[tuple[str, CodeType], Function] = {}  # that have run an op

    def start_call(self, roots: list[torch.nn.Module]) -> None:
        self._stacks, self.functions = {}, {}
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
        lines, module, expression = list[FrameType](), None, None
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and len(lines) < _MAX_DEPTH:
            code = frame.f_code
            if code is private.BACKWARD_ENTRY or code.co_filename == step.__file__:
                break
            if is_users(code.co_filename):
                expression = expression if lines else _span_of(code, frame.f_lasti)
                lines.append(frame)
            if module is None and self._module_paths and code.co_argcount and _may_be_a_module_method(code):
                module = self._module_paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        key = tuple([(f.f_code.co_filename, f.f_code, f.f_lineno) for f in lines])  # two files' code may be equal
        if key not in self._stacks:
            self._stacks[key] = tuple(Frame(file, line, code.co_name) for file, code, line in key)
            self.functions |= {(f.f_code.co_filename, f.f_code): Function(f.f_code, f.f_globals) for f in lines}
        stack, number = self._stacks[key], private.running_sequence_number()
        if number is None:
            phase = "backward" if self.phase == "forward" and _names_a_backward(stack) else self.phase
            return Site(stack, module or "", phase, False, self.path, expression, self.rank)
        forward = self._forward_sites.get(number, Site())
        phase = "convert" if self.phase == "convert" else "backward"
        if stack:
            return Site(
                stack, forward.module if module is None else module, phase, False, self.path, expression, self.rank
            )
        return forward._replace(phase=phase, derived=True, path=self.path, rank=self.rank)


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
