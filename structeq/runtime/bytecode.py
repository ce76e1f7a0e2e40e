"""What a function's code holds and mentions."""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType


def with_inner_functions(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_functions(constant)


def names_in(code: CodeType) -> list[str]:
    """Its globals and attributes, with those of its inner functions and comprehensions."""
    return [name for inner in with_inner_functions(code) for name in inner.co_names]
