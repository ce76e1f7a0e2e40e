"""Replacing attributes for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    """A function that the user's code puts into a module or a class meanwhile stays: it is that side's patch."""
    originals = {name: vars(owner)[name] for name in replacements if name in vars(owner)}
    try:
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)
        yield
    finally:
        for name, replacement in replacements.items():
            present = vars(owner).get(name, replacement)
            if isinstance(owner, type | ModuleType) and callable(replacement) and _is_users(present, replacement):
                continue
            if name in originals:
                setattr(owner, name, originals[name])
            elif name in vars(owner):
                delattr(owner, name)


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
def rebound(namespace: dict[str, Any], replacements: dict[str, Any]) -> Iterator[None]:
    """Likewise, for a module's globals. What the code assigns to them meanwhile stays."""
    originals = {name: namespace[name] for name in replacements if name in namespace}
    namespace.update(replacements)
    try:
        yield
    finally:
        for name in [name for name, replacement in replacements.items() if namespace.get(name) is replacement]:
            if name in originals:
                namespace[name] = originals[name]
            else:
                del namespace[name]
