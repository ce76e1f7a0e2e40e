"""Replacing attributes for a while."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

_ABSENT = object()


class _Patch(NamedTuple):
    owner: Any  # an object, or a namespace
    originals: dict[Any, Any]  # of all that it replaces


_active: list[_Patch] = []


def _listed(owner: Any, names: Iterable[Any]) -> _Patch:
    namespace = owner if type(owner) is dict else vars(owner)
    _active.append(_Patch(owner, {name: namespace.get(name, _ABSENT) for name in names}))
    return _active[-1]


def _unlist(patch: _Patch) -> None:
    """Threads that take turns do not end their patches in order."""
    del _active[next(place for place in reversed(range(len(_active))) if _active[place] is patch)]


def count() -> int:
    """Of the patches that are in force."""
    return len(_active)


@contextmanager
def suspended(kept: int) -> Iterator[None]:
    """Undo all patches but the first ones for a while."""
    with ExitStack() as stack:
        for owner, originals in reversed(_active[kept:]):
            for name, original in originals.items():
                stack.callback(_put, owner, name, (owner if type(owner) is dict else vars(owner)).get(name, _ABSENT))
                _put(owner, name, original)
        yield


def _put(owner: Any, name: Any, value: Any) -> None:
    if type(owner) is dict:
        owner[name] = value
        if value is _ABSENT:
            del owner[name]
    elif value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


@contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    """A function that the user's code puts into a module or a class meanwhile stays: it is that side's patch."""
    patch = _listed(owner, replacements)
    try:
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)
        yield
    finally:
        _unlist(patch)
        for name, replacement in replacements.items():
            present = vars(owner).get(name, replacement)
            if not (isinstance(owner, type | ModuleType) and callable(replacement) and _is_users(present, replacement)):
                _put(owner, name, patch.originals[name])


def _is_users(present: Any, replacement: Any) -> bool:
    return present is not replacement and not str(getattr(present, "__module__", "")).startswith(
        ("structeq.", "triton.")
    )


@contextmanager
def reclassed(thing: Any, cls: type) -> Iterator[None]:
    original, thing.__class__ = type(thing), cls
    try:
        yield
    finally:
        thing.__class__ = original


@contextmanager
def rebound(namespace: dict[Any, Any], replacements: dict[Any, Any]) -> Iterator[None]:
    """Likewise, for a module's globals. What the code assigns to them meanwhile stays."""
    patch = _listed(namespace, replacements)
    namespace.update(replacements)
    try:
        yield
    finally:
        _unlist(patch)
        for name, replacement in replacements.items():
            if namespace.get(name) is replacement:
                _put(namespace, name, patch.originals[name])
