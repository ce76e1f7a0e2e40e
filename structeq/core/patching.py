"""Replacing attributes for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    originals = {name: vars(owner)[name] for name in replacements if name in vars(owner)}
    try:
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)
        yield
    finally:
        for name in replacements:
            if name in originals:
                setattr(owner, name, originals[name])
            elif name in vars(owner):
                delattr(owner, name)


@contextmanager
def reclassed(thing: Any, cls: type) -> Iterator[None]:
    original, thing.__class__ = type(thing), cls
    try:
        yield
    finally:
        thing.__class__ = original
