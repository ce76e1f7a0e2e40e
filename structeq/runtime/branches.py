"""Reading a frame's bytecode: the body that a branch may skip, and the variables that are read after it."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import NamedTuple

_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_IDLE = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ON_THE_STACK = ("LIST_APPEND", "SET_ADD", "MAP_ADD", "YIELD_VALUE")  # effects that no variable shows


class Body(NamedTuple):
    offsets: frozenset[int]  # of the instructions that it may run
    end: frozenset[int]  # where it meets the way around it
    runs_if: bool


class _Code:
    def __init__(self, code: CodeType) -> None:
        self.steps = list(dis.get_instructions(code))
        self.places = {step.offset: place for place, step in enumerate(self.steps)}

    def running_at(self, offset: int) -> int:
        """An instruction's caches count as part of it."""
        return self.places[max(own for own in self.places if own <= offset)]

    def after_idling(self, place: int) -> int:
        while (step := self.steps[place]).opname in (*_JUMPS, *_IDLE):
            place = self.places[step.argval] if step.opname in _JUMPS else place + 1
        return place

    def body(self, first: int, stop: int, end: int, runs_if: bool) -> Body | None:
        inside, ends = self.steps[first:stop], [end]
        while self.steps[ends[-1] - 1].opname == "EXTENDED_ARG":
            ends.append(ends[-1] - 1)
        if any(step.opname in _ON_THE_STACK for step in inside):
            return None
        return Body(
            frozenset(step.offset for step in inside), frozenset(self.steps[own].offset for own in ends), runs_if
        )

    def rest_of_a_trip(self, first: int, loop: int, runs_if: bool) -> Body | None:
        return self.body(first, self.places[self.steps[loop].argval], loop, runs_if)


_read = functools.lru_cache(maxsize=256)(_Code)


@functools.lru_cache(maxsize=1024)
def body_of_a_branch(code: CodeType, offset: int) -> Body | None:
    """For a frame that is asking for a truth value: in `if test: body`, or in `if test: continue`."""
    read = _read(code)
    steps, place = read.steps, read.running_at(offset)
    if steps[place - 1].opname == "COPY":  # as in `a and b`, whose value stays on the stack
        return None
    if steps[place].opname == "TO_BOOL" or steps[place].argrepr.startswith("bool("):
        place = read.after_idling(place + 1)
    jump = steps[place]
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("TRUE", "FALSE")):
        return None
    jumps_if, target = jump.opname.endswith("TRUE"), read.places[jump.argval]
    for end, runs_if in ((read.after_idling(place + 1), jumps_if), (read.after_idling(target), not jumps_if)):
        if steps[end].opname == "FOR_ITER" and end < place < read.places[steps[end].argval]:
            return read.rest_of_a_trip(place + 1, end, runs_if)
    return read.body(place + 1, target, target, not jumps_if) if target > place else None


@functools.lru_cache(maxsize=1024)
def body_of_a_loop(code: CodeType, offset: int) -> Body | None:
    """For a frame that is asking for an iterator, if a `for` statement is to use that very one."""
    read = _read(code)
    place = read.running_at(offset)
    loop = read.after_idling(place + 1) if read.steps[place].opname == "GET_ITER" else None
    return read.rest_of_a_trip(loop + 1, loop, True) if loop and read.steps[loop].opname == "FOR_ITER" else None


@functools.lru_cache(maxsize=1024)
def may_be_read(code: CodeType, offset: int, name: str) -> bool:
    """Whether the value that a variable has there may be read later."""
    read = _read(code)
    if (
        name not in code.co_varnames
        or name in code.co_cellvars
        or not {"locals", "vars", "eval"}.isdisjoint(code.co_names)
    ):
        return True
    pending, seen = [read.places[offset]], set[int]()
    while pending:
        if (place := pending.pop()) in seen:
            continue
        seen.add(place)
        step = read.steps[place]
        if "_FAST" in step.opname and name in (step.argval if isinstance(step.argval, tuple) else (step.argval,)):
            if step.opname not in ("STORE_FAST", "STORE_FAST_STORE_FAST") and (step.opname, step.argval[0]) != (
                "STORE_FAST_LOAD_FAST",
                name,
            ):
                return True
            continue
        pending += [read.places[step.argval]] if step.opcode in dis.hasjrel else []
        pending += [] if step.opname in (*_JUMPS, *_ENDS) else [place + 1]
    return False
