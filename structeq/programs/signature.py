"""What both programs are given, and how that is converted to each one's own layout."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from structeq.errors import LoadError
from structeq.ir.graph import Meta, Variable
from structeq.ir.ways import FINAL, Way
from structeq.programs import calling, trees
from structeq.programs.moves import Move
from structeq.programs.pins import Pinned
from structeq.programs.program import Instance, Role, running_users_code
from structeq.runtime.source import excerpt_of

Tensors = dict[str, torch.Tensor]


@dataclass
class Signature:
    """What both programs are given. The reference defines it."""

    arguments: dict[str, Any]  # by the reference's names, with a Variable for each tensor
    state: dict[str, Variable]  # a tied tensor has one variable under several names
    forward_only: bool = False
    evaluation_mode: bool = False
    loss_only: bool = False  # the first output is a loss whose gradient is 1, and the others get none
    cotangents: dict[str, Variable] = field(default_factory=dict)  # by output; the reference's first step fills it
    further_cotangents: dict[str, Variable] = field(default_factory=dict)  # likewise, where more requires grad
    extras: dict[str, Variable] = field(default_factory=dict)  # that only some ways of calling need
    new_state: set[str] = field(default_factory=set)  # buffers that the reference's call creates
    pairing: dict[str, str] = field(default_factory=dict)  # production's state names to the reference's
    moves: dict[str, Move] = field(default_factory=dict)  # likewise, where its constructor moves the elements
    guesses: list[str] = field(default_factory=list)  # what the pairing takes on trust
    moved_namesakes: list[str] = field(default_factory=list)  # they pair by name, although they start out moved
    outputs: list[str] = field(default_factory=list)  # the reference's first step fills it
    unrelated_backwards: set[Role] = field(default_factory=set)  # sides whose `backward` is no part of their form
    keywords: tuple[str, ...] | None = None  # the last arguments, if the examples give some by name

    @property
    def named_variables(self) -> dict[str, Variable]:
        leaves = trees.argument_leaves(self.arguments).values()
        inputs = {leaf.name: leaf for leaf in leaves if isinstance(leaf, Variable)}
        return inputs | {name if name not in inputs else f"self.{name}": v for name, v in self.state.items()}

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(self.named_variables.values()))

    def cotangents_in(self, way: Way) -> dict[str, Variable]:
        return self.further_cotangents if way.differentiated else self.cotangents

    def of_the_other_forward(self, variable: Variable) -> Variable:
        if isinstance(variable, Pinned):
            return variable
        name = f"{variable.name} (of the other forward)"
        return self.extras.setdefault(name, dataclasses.replace(variable, name=name))

    def earlier_gradient(self, name: str, meta: Meta) -> Variable:
        name = f"{name}.grad (of an earlier step, {meta})"
        return self.extras.setdefault(name, Variable(name, "stale", meta))


def convert(instance: Instance, signature: Signature, values: Mapping[Variable, torch.Tensor]) -> tuple[Any, Tensors]:
    """The arguments by name and the state that the program gets, when the variables hold the given values."""
    hooks = instance.program.hooks
    arguments = [
        trees.map_leaves(tree, lambda leaf: values[leaf] if isinstance(leaf, Variable) else leaf)
        for tree in signature.arguments.values()
    ]
    state = {name: values[variable] for name, variable in signature.state.items()}
    count = len(arguments) - len(signature.keywords or ())
    arguments, keywords = arguments[:count], dict(zip(signature.keywords or (), arguments[count:]))
    if hooks.convert_inputs:
        given = calling.as_call(hooks.convert_inputs, calling.by_name(hooks.convert_inputs, arguments, keywords))
        with running_users_code("convert_inputs"):
            converted = hooks.convert_inputs(*given[0], **given[1])
        if keywords and isinstance(converted, Mapping):
            arguments, keywords = [], dict(converted)
        else:
            arguments, keywords = list(converted) if isinstance(converted, list | tuple) else [converted], {}
    if hooks.convert_state_dict:
        with running_users_code("convert_state_dict"):
            state = _checked_state(hooks.convert_state_dict(state), instance)
    elif instance.program.role == "production":
        moved = {own: move.apply(state) for own, move in signature.moves.items()}
        state = {own: state[name] for own, name in signature.pairing.items()} | moved
    return calling.by_name(instance.function, arguments, keywords), state


def expected_finals(production: Instance, signature: Signature, reference_finals: Tensors) -> Tensors:
    """The reference's final values, in production's layout and by production's names."""
    values = {variable: reference_finals[name] for name, variable in signature.named_variables.items()}
    with torch.no_grad():
        return named_tensors(*convert(production, signature, values))


def final_name(name: str) -> str:
    return name + FINAL


def named_tensors(arguments: Mapping[str, Any], state: Tensors) -> Tensors:
    inputs = {name: leaf for name, leaf in trees.argument_leaves(arguments).items() if isinstance(leaf, torch.Tensor)}
    return inputs | {name if name not in inputs else f"self.{name}": tensor for name, tensor in state.items()}


def _checked_state(converted: Any, instance: Instance) -> Tensors:
    where, own = excerpt_of(instance.program.hooks.convert_state_dict), instance.state()
    if not isinstance(converted, Mapping):
        raise LoadError(
            f"convert_state_dict returned a {type(converted).__name__}", where=where, fix="return a dict of tensors"
        )
    if unknown := [name for name in converted if name not in own]:
        raise LoadError(
            f"convert_state_dict returned {', '.join(map(str, unknown[:5]))}, which production does not have",
            where=where,
            fix=f"use production's names: {', '.join(list(own)[:8])}",
        )
    given = {id(own[name]) for name in converted}
    if missing := [name for name, t in own.items() if isinstance(t, torch.nn.Parameter) and id(t) not in given]:
        raise LoadError(
            f"convert_state_dict gives no value for {', '.join(missing[:5])}",
            where=where,
            fix="return an entry for each of production's parameters",
        )
    for name, value in converted.items():
        if not isinstance(value, torch.Tensor) or value.shape != own[name].shape:
            found = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            raise LoadError(
                f"convert_state_dict gives {found} for {name}, which has shape {list(own[name].shape)}",
                where=where,
                fix="return each tensor in production's shape",
            )
    return dict(converted)
