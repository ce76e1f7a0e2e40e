"""Which of a file's names is its program."""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Callable, Collection
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from structeq.errors import LoadError
from structeq.programs.program import Role
from structeq.runtime.source import definition_of, excerpt_of

_CLASSES = {"reference": ("Model",), "production": ("ModelNew", "Model")}
_FUNCTIONS = ("forward", "backward", "forward_backward")
_OTHER_FUNCTIONS = (
    "get_inputs",
    "get_init_inputs",
    "convert_inputs",
    "convert_state_dict",
    "convert_outputs",
    "_",
    "main",
)


class Choice(NamedTuple):
    title: str
    thing: Any  # a class, a function that makes the program, or the program itself
    is_made: bool


def chosen_in(module: ModuleType, role: Role, file: str) -> Choice:
    names = vars(module)
    title = next((name for name in _CLASSES[role] if name in names), None)
    function = next((name for name in ("forward_backward", "forward") if names.get(name)), None)
    if function and (title is None or (title == "Model" and not _is_defined_in(module, names[title]))):
        return Choice(function, SimpleNamespace(**{name: names.get(name) for name in _FUNCTIONS}), is_made=True)
    if title is None:
        others = "".join(f", and structeq does not look for {name}" for name in _programs_in(module)[-1:])
        raise LoadError(
            f"{file} defines no program{others}",
            fix=f"define a class {_CLASSES[role][0]}, or a function `forward` or `forward_backward`",
        )
    thing = names[title]
    is_made = not inspect.isclass(thing) and any(hasattr(thing, name) for name in ("forward", "forward_backward"))
    return Choice(title, thing, is_made)


def check_is_not_overlooked(
    module: ModuleType, choice: Choice, reference: Choice, patches: Collection[Any], file: str
) -> None:
    """Production may be the reference's own program, if all else in its file serves to patch that."""
    names = vars(module)
    if choice.title == "ModelNew" or _is_defined_in(module, names[choice.title]) or not _is_the_same(choice, reference):
        return
    used = set(map(id, patches)) | {id(names[choice.title])}
    others = [name for name in _programs_in(module) if id(names[name]) not in used]
    if patches:  # what it patches in may have helpers
        others = [name for name in others if _extends(names[name], choice.thing) or "model" in name.lower()]
    if others:
        own = names[others[-1]]
        raise LoadError(
            f"{file} holds the reference's own {choice.title}, which would be compared with itself, "
            f"and structeq does not look for {others[-1]}",
            where=excerpt_of(getattr(own, "forward", own)),
            fix=f"rename it to {'forward' if inspect.isfunction(own) else 'ModelNew'}",
        )


def _is_the_same(choice: Choice, reference: Choice) -> bool:
    """By where they are defined, since the reference's file may have run a second time."""
    return choice.thing is reference.thing or _definitions(choice.thing) == _definitions(reference.thing)


def _definitions(program: Any) -> list[Any]:
    functions = [getattr(program, name, None) for name in _FUNCTIONS]
    return [getattr(program, "__qualname__", None), *(function and definition_of(function) for function in functions)]


def _extends(thing: Any, cls: Any) -> bool:
    return inspect.isclass(cls) and issubclass(thing if inspect.isclass(thing) else type(thing), cls)


def _is_defined_in(module: ModuleType, thing: Any) -> bool:
    return getattr(thing, "__module__", None) == module.__name__


def _programs_in(module: ModuleType) -> list[str]:
    """The names of its functions, and then of its classes and modules, that could be a program."""
    functions, classes = [], []
    for name, thing in vars(module).items():
        if type(thing) is FunctionType and _is_defined_in(module, thing) and name not in _OTHER_FUNCTIONS:
            functions.append(name)
        elif issubclass(type(thing), type) and (hasattr(thing, "forward") or hasattr(thing, "forward_backward")):
            if _is_defined_in(module, thing) or "model" in name.lower():
                classes.append(name)
        elif issubclass(type(thing), torch.nn.Module):
            classes.append(name)
    return [*functions, *classes]


def misspelt_backward(module: ModuleType, choice: Choice) -> Callable[..., Any] | None:
    """A function beside `forward` whose name suggests that it was meant as `backward`."""
    if any(getattr(choice.thing, name, None) for name in ("backward", "forward_backward")):
        return None
    for name, function in vars(choice.thing if inspect.isclass(choice.thing) else module).items():
        is_alike = difflib.SequenceMatcher(None, name.lower(), "backward").ratio() > 0.75 and name != "forward"
        if type(function) is FunctionType and (is_alike or re.search("bwd|backw|bprop", name, re.IGNORECASE)):
            return function
    return None
