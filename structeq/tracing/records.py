"""Counters, timers and histories: state that changes at every call, and that perhaps no result reads.

To find out, the program is traced once more with each such number unknown, and each such list unreadable.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from structeq.errors import CaptureError
from structeq.ir.graph import Meta, Node, Variable
from structeq.programs.snapshot import LENGTH, Reached, Sealed, Snapshot
from structeq.programs.traced_number import Scalar
from structeq.runtime.source import Site
from structeq.tracing.logs import is_only_logged
from structeq.tracing.recorder import Recorder

_NUMBERS = {int: torch.int64, float: torch.float32}


class _WriteOnly(Sealed):
    """Stands for a list, a set, a dict or a string. It takes additions, and refuses to be read, except for a log."""

    def __init__(self, kind: type, refuse: Callable[[], NoReturn]) -> None:
        self._kind, self._refuse = kind, refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _take(self, *additions: Any, **named: Any) -> None:
        return None

    append = appendleft = extend = add = update = clear = __setitem__ = _take

    def __add__(self, other: Any) -> _WriteOnly:
        return self

    def _read(self, *arguments: Any) -> NoReturn:
        self._refuse()

    def _for_a_log(self) -> list[float]:
        return [math.nan] if is_only_logged() else self._refuse()

    def __len__(self) -> int:
        return len(self._for_a_log())

    def __iter__(self) -> Iterator[float]:
        return iter(self._for_a_log())

    def __getitem__(self, key: Any) -> Any:
        return self._for_a_log() if isinstance(key, slice) else self._for_a_log()[0]

    __contains__ = __getattr__ = __hash__ = _read
    __eq__ = __ne__ = __str__ = __repr__ = __format__ = _read


class Records:
    """Replaces what stands at the drifting paths of a program's state."""

    def __init__(self, recorder: Recorder, paths: Sequence[str]) -> None:
        self._recorder, self._paths = recorder, paths
        self._replaced: list[Reached] = []

    def forget(self, snapshot: Snapshot) -> None:
        """Tensors are left to the caller."""
        growing = {path.removesuffix(LENGTH) for path in self._paths if path.endswith(LENGTH)}
        containers = {id(entry.thing) for entry in snapshot.reached if entry.path in growing}
        fixed = {id(entry.thing) for entry in snapshot.reached if entry.slot is None}
        stand_ins: dict[int, _WriteOnly] = {}
        for entry in snapshot.reached:
            kind = type(entry.thing)
            if entry.slot is None:
                continue
            if id(entry.thing) in containers - fixed and isinstance(entry.thing, list | set | dict | collections.deque):
                self._replace(entry, stand_ins.setdefault(id(entry.thing), self._write_only(kind, entry.path)))
            elif entry.path in self._paths and kind is str:
                self._replace(entry, self._write_only(kind, entry.path))
            elif entry.path in self._paths and kind in _NUMBERS:
                variable = Variable(entry.path, "stale", Meta.contiguous([], _NUMBERS[kind]))
                self._replace(entry, Scalar(self._recorder.tensor(Node(variable, (), {}, variable.meta, Site()))))

    def _replace(self, entry: Reached, stand_in: Any) -> None:
        assert entry.slot is not None
        entry.slot.write(stand_in)
        self._replaced.append(entry)

    def _write_only(self, kind: type, path: str) -> _WriteOnly:
        def refuse() -> NoReturn:
            raise self._recorder.refuse(CaptureError(f"the program reads {path}"))

        return _WriteOnly(kind, refuse)

    def accounts_for(self, path: str) -> bool:
        """Whether a change there is one to something that was replaced, and that is still of its kind."""
        return any(
            (path == entry.path or path.startswith(tuple(entry.path + mark for mark in (".", "[", " ("))))
            and entry.slot is not None
            and entry.slot.read().__class__ is type(entry.thing)
            for entry in self._replaced
        )
