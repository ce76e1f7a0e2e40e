"""Turning a variable into the constant that its example is."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import torch

from structeq.errors import LoadError
from structeq.ir.evaluate import UNINITIALISED, constant_value, elements_in, reads_uninitialised_memory
from structeq.ir.graph import Draw, Meta, Node, Table, Variable, ancestors, map_nodes, substitute
from structeq.programs.pins import Pinned
from structeq.runtime import private
from structeq.runtime.source import Site
from structeq.tracing.world import TracedWorld

_MAX_TABLE = 1 << 24  # elements
_MAX_DRAWN = 1 << 26  # elements, of the draws that lead up to an example's own

SetupDraws = Mapping[str, Node]
"""What constructors and `get_inputs` drew, by the generator's position afterwards."""


class WorldWithPins(TracedWorld):
    def leaf(self, variable: Variable) -> Node:
        return variable.constant if isinstance(variable, Pinned) else super().leaf(variable)


def pinned(variable: Variable, draws: SetupDraws) -> Pinned:
    """A graph gets the example's recipe, which says more than its value, unless it is that of a random input.

    A random weight keeps its recipe, so that it equals whatever production's constructor drew in the same way.
    """
    assert variable.example is not None
    example, recipe = variable.example, ancestors([variable.example])
    _check_it_has_a_value(variable.name, example)
    chain = _draws_up_to(recipe, draws)
    is_redrawn = elements_in(chain[:-1]) > _MAX_DRAWN

    @functools.cache
    def value() -> torch.Tensor:
        return constant_value(example if is_redrawn else _as_really_drawn(example, chain))

    source, site = example, Site(phase="setup")
    if chain and variable.kind == "input" and elements_in(recipe) <= _MAX_TABLE:
        source = Node(Table(value()), (), {}, Meta.of(value()), site)
    constant = Node(torch.ops.aten.alias.default, (source,), {}, variable.meta, site)
    fields = vars(dataclasses.replace(variable, bounds=(None, None)))
    return Pinned(**fields, constant=constant, value=value, is_redrawn=is_redrawn)


def _check_it_has_a_value(name: str, example: Node) -> None:
    recipe = ancestors([example])
    if any(isinstance(node.op, Table) and node.op.value.is_meta for node in recipe):
        raise LoadError(f"{name} is pinned, and its example is on the meta device", fix="give it a value")
    if example.op in UNINITIALISED or (elements_in(recipe) <= _MAX_TABLE and reads_uninitialised_memory(example)):
        raise LoadError(f"{name} is pinned, and its example is uninitialised", fix="give it a value")


def _draws_up_to(recipe: list[Node], draws: SetupDraws) -> list[Node]:
    """The recipe's draws, and all since their generators were seeded, in order."""
    chain = [node for node in recipe if isinstance(node.op, Draw)]
    known = {node.op.after for node in chain}
    for node in chain:
        if node.op.before in draws and node.op.before not in known:
            known.add(node.op.before)
            chain.append(draws[node.op.before])
    return sorted(chain, key=lambda node: node.serial)


def _as_really_drawn(example: Node, chain: list[Node]) -> Node:
    """Tracing moves the generator without drawing, so only the first draw after a seed knows its real state."""
    states: dict[str, torch.Tensor] = {}
    real: dict[Node, Node] = {}
    with private.outside_modes(), torch.random.fork_rng(devices=[]):
        for node in chain:
            draw = dataclasses.replace(node.op, state=states.get(node.op.before, node.op.state))
            args, kwargs = map_nodes((node.args, node.kwargs), lambda operand: substitute([operand], real)[0])
            real[node] = Node(draw, args, kwargs, node.meta, node.site)
            if draw.state is not None and node is not chain[-1]:
                args, kwargs = map_nodes((args, kwargs), constant_value)
                torch.set_rng_state(draw.state)
                draw.op(*args, **kwargs)
                states[draw.after] = torch.get_rng_state()
    return substitute([example], real)[0]
