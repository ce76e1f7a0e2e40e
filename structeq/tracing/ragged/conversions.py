"""Python's `int` and `len` insist on a real integer. Where one has met a size from data, it gets a stand-in."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from structeq.programs.traced_number import Scalar
from structeq.runtime.patching import rebound
from structeq.runtime.source import is_users
from structeq.tracing.ragged.tensor import Ragged
from structeq.tracing.symbolic import Symbolic


class _StandsForInt(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        value = args[0] if len(args) == 1 and not kwargs else None
        if issubclass(type(value), torch.SymInt):
            return value
        tensor = value.tensor if issubclass(type(value), Scalar) else value  # type: ignore[union-attr]
        return tensor.long().item() if type(tensor) is Symbolic and tensor.numel() == 1 else int(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, int | torch.SymInt)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, int)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)


class _Int(int, metaclass=_StandsForInt):
    pass


def _len(value: Any, /) -> Any:
    return value.shape[0] if type(value) is Ragged else len(value)


def converting_namespace() -> dict[str, Any] | None:
    """The globals of the user's function that is running, if it names `int` or `len`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or {"int", "len"}.isdisjoint(frame.f_code.co_names):
        return None
    return None if _tests_for_int(frame.f_code.co_filename) else frame.f_globals


def _tests_for_int(file: str) -> bool:
    """As in `type(x) is int`, which no stand-in passes."""
    return bool(re.search(r"\bis\s+(not\s+)?int\b|\bint\s+is\b", "".join(linecache.getlines(file))))


@contextmanager
def sizes_kept_in(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for namespace in namespaces:
            stand_ins = {name: own for name, own in {"int": _Int, "len": _len}.items() if name not in namespace}
            stack.enter_context(rebound(namespace, stand_ins))
        yield
