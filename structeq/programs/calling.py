"""Passing arguments by position and by keyword. Between the stages they are one dict, by name and in order."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

Function = Callable[..., Any]


def split_arguments(
    function: Function, given: Sequence[Any] | Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any] | None]:
    """Read a list, a dict of keywords, or `[args, kwargs]` where the function shows that this is what is meant."""
    if isinstance(given, Mapping):
        return (), given
    if len(given) == 2 and isinstance(given[0], list | tuple) and isinstance(given[1], Mapping):
        args, kwargs = given
        are_names = bool(kwargs) and kwargs.keys() <= {parameter.name for parameter in _parameters(function)}
        if _binds(function, args, kwargs) and (are_names or not args or not _binds(function, given, {})):
            return args, kwargs
    return given, None


def positional_names(function: Function, count: int) -> list[str]:
    parameters = _parameters(function)
    names = [parameter.name for parameter in parameters if parameter.kind < Parameter.VAR_POSITIONAL][:count]
    rest = next((parameter.name for parameter in parameters if parameter.kind == Parameter.VAR_POSITIONAL), "args")
    return names + [f"{rest}.{index}" for index in range(count - len(names))]


def by_name(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """In the function's own order. One that has other names for the keywords gets them by position."""
    order = [parameter.name for parameter in _parameters(function)] if kwargs else []
    if kwargs and not _binds(function, args, kwargs) and not kwargs.keys() & order[: len(args)]:
        values = [*args, *kwargs.values()]
        names = positional_names(function, len(values))
        is_in_order = all(own == name or name not in order for own, name in zip(names[len(args) :], kwargs))
        if is_in_order and _binds(function, values, {}):
            return dict(zip(names, values))
    keywords = sorted(kwargs, key=lambda name: order.index(name) if name in order else len(order))
    return dict(zip(positional_names(function, len(args)), args)) | {name: kwargs[name] for name in keywords}


def as_call(function: Function, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `by_name`."""
    positional = positional_names(function, len(arguments))
    count = next((place for place, name in enumerate(arguments) if name != positional[place]), len(arguments))
    items = list(arguments.items())
    return [value for _, value in items[:count]], dict(items[count:])


def _parameters(function: Function) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _binds(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True
