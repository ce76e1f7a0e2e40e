"""Edits of what a helper, a kernel or a fused op is given. Every node inside the call then reads the new value."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from structeq.diagnose.blame.material import Surroundings, called, is_like, is_real
from structeq.diagnose.blame.trials import Change, Changes, Read, recompute
from structeq.ir.graph import Node
from structeq.ir.moves import only_moves
from structeq.runtime.source import Site

_MAX_CALLS = 8
_MAX_ARGUMENTS = 6


class ArgumentEdit(NamedTuple):
    changes: Changes
    node: Node  # the first that reads the argument
    problem: str
    call: Site
    operands: tuple[Node, Node] | None = None  # the tensor that is passed, and the one that should be


def argument_edits(suspects: Sequence[Node], around: Surroundings) -> Iterator[ArgumentEdit]:
    sites = (node.site for node in suspects if not node.site.derived)
    calls = {call.stack: call for site in sites for call in _calls_around(site)}
    for call in itertools.islice(calls.values(), _MAX_CALLS):
        for nodes in itertools.islice(_readers_by_argument(call, around).values(), _MAX_ARGUMENTS):
            yield from _edits_of(nodes, call, around)


def _calls_around(site: Site) -> Iterator[Site]:
    """A fused op's nodes carry the line that calls it."""
    for depth in range(0 if site.fused else 1, len(site.stack)):
        yield Site(site.stack[depth:], site.module, site.phase, rank=site.rank)


def _readers_by_argument(call: Site, around: Surroundings) -> dict[Node, list[tuple[Node, Node]]]:
    """Each reader with the argument that it reads. A call that runs again gets its arguments from the same lines."""

    def is_inside(node: Node) -> bool:
        stack, depth = node.site.stack, len(call.stack)
        is_deeper = len(stack) > depth or bool(node.site.fused)
        return is_deeper and stack[-depth:] == call.stack and not node.site.derived

    readers = collections.defaultdict(list)
    for node in filter(is_inside, around.nodes):
        for argument in node.inputs:
            if is_real(argument) and argument.varies and not is_inside(argument):
                readers[around.group_of(argument)[0] if argument.site.frame else argument].append((node, argument))
    return readers


def _edits_of(readers: list[tuple[Node, Node]], call: Site, around: Surroundings) -> Iterator[ArgumentEdit]:
    first, old = readers[0]
    named = old
    while only_moves(named) and named.inputs and not around.has_a_name(named):
        named = named.inputs[0]
    changes = {node: _reading(argument, lambda value, _: -value) for node, argument in readers}
    yield ArgumentEdit(changes, first, f"`{called(named)}` needs the other sign in this call", call)
    for new in around.stand_ins(first, functools.partial(is_like, old.meta)):
        if new is not old:
            others = {node: functools.partial(_value_of, around.counterpart(new, node)) for node, _ in readers}
            changes = {node: _reading(argument, others[node]) for node, argument in readers}
            problem = f"`{called(named)}` is passed where `{called(new)}` should be"
            yield ArgumentEdit(changes, first, problem, call, (old, new))


def _reading(argument: Node, edit: Callable[[torch.Tensor, Read], torch.Tensor]) -> Change:
    def change(node: Node, read: Read) -> Any:
        return recompute(node, lambda parent: edit(read(parent), read) if parent is argument else read(parent))

    return change


def _value_of(other: Node, value: torch.Tensor, read: Read) -> Any:
    return read(other)
