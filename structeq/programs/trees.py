"""Nested arguments and outputs, with a dotted name for each leaf."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any

from structeq.ir.graph import Variable


def _children(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if type(tree) is types.SimpleNamespace:
        return dict(vars(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | Variable):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def named_leaves(tree: Any, name: str) -> dict[str, Any]:
    """The leaves by path. Lists and tuples name theirs alike, and so do dicts and dataclasses."""
    children = _children(tree)
    if children is None:
        return {name: tree}
    leaves: dict[str, Any] = {}
    for key, child in children.items():
        for path, leaf in named_leaves(child, f"{name}.{key}").items():
            while path in leaves:  # as with the keys "a.b" and "a", or 1 and "1"
                path += "'"
            leaves[path] = leaf
    return leaves


def argument_leaves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {path: leaf for name, tree in arguments.items() for path, leaf in named_leaves(tree, name).items()}


def map_named_leaves(tree: Any, name: str, function: Callable[[str, Any], Any]) -> Any:
    names = iter(named_leaves(tree, name))
    return map_leaves(tree, lambda leaf: function(next(names), leaf))


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with `function` applied to the leaves in the order of `named_leaves`."""
    children = _children(tree)
    if children is None:
        return function(tree)
    mapped = {key: map_leaves(child, function) for key, child in children.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(*mapped.values()) if hasattr(tree, "_fields") else type(tree)(mapped.values())
    if isinstance(tree, Mapping) and not isinstance(tree, dict):
        return mapped
    rebuilt = copy.copy(tree)
    for key, child in mapped.items():
        if isinstance(rebuilt, dict):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt
