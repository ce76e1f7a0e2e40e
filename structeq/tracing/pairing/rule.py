"""Pairing by name, and where names differ, by how tensors are initialised under one seed.

Whichever pairing is found, production is proved with its tensors bound as it says. A tensor that pairs with nothing
keeps its constructor's value. So does a copy of one that pairs by name, which `load_state_dict` would leave stale.
"""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

import torch

from structeq.errors import LoadError
from structeq.ir.evaluate import constant_value, elements_in
from structeq.ir.graph import Arrival, Meta, Node, Table, Variable, ancestors
from structeq.programs.moves import Move, Source
from structeq.programs.pins import Pinned
from structeq.programs.program import Instance
from structeq.programs.signature import Signature, Tensors
from structeq.runtime import private
from structeq.tracing.pairing.recipes import MAX_EVALUATED, Recipes, move_to, origin_of, time_of_creation
from structeq.tracing.pairing.values import move_found_in
from structeq.tracing.pins import SetupDraws
from structeq.tracing.recorder import Recorder
from structeq.tracing.symbolic import Symbolic

T = TypeVar("T")

_LISTED = 6  # names in one sentence
_WRAPPERS = re.compile(r"\b(module|_checkpoint_wrapped_module)\.")  # what DDP and checkpointing add to a name


class _Piece(NamedTuple):
    """A value that one of production's tensors holds, in whole or in part."""

    holder: str
    node: Node


def pair_state(recorder: Recorder, production: Instance, signature: Signature, draws: SetupDraws) -> Signature:
    own, state = production.state(), signature.state
    folded = _folded(recorder, own, state, Recipes(draws))
    own = {name: tensor for name, tensor in own.items() if name not in folded}
    by_name = [name for name in own if name in state and own[name].shape == state[name].meta.shape]
    moved = [
        name for name in by_name if type(own[name]) is Symbolic and _is_moved(recorder.read(own[name]), state[name])
    ]
    signature = dataclasses.replace(signature, moved_namesakes=moved)
    if {state[name] for name in by_name} >= set(state.values()):
        return dataclasses.replace(signature, pairing={name: name for name in by_name})
    unwrapped = {name: name if name in by_name else _WRAPPERS.sub("", name) for name in own}
    unwrapped = {
        name: plain
        for name, plain in unwrapped.items()
        if plain in state and own[name].shape == state[plain].meta.shape
    }
    if {state[name] for name in unwrapped.values()} >= set(state.values()) and len({*unwrapped.values()}) == len(
        unwrapped
    ):
        return dataclasses.replace(signature, pairing=unwrapped)
    recipes, nodes = Recipes(draws), {name: recorder.read(tensor) for name, tensor in own.items()}
    pairing = _Pairing(own, nodes, state, recipes, by_name)
    if pairing.missing:  # a name may mean another tensor in production, as `bias` does beside `conv.bias`
        kept = [name for name in by_name if recipes.digest(nodes[name]) == recipes.digest(_example(state[name]))]
        if kept != by_name and not (other := _Pairing(own, nodes, state, recipes, kept)).missing:
            pairing = other
    if pairing.missing:
        raise _nothing_pairs(pairing.missing, own, state)
    return dataclasses.replace(signature, pairing=pairing.direct, moves=pairing.moves, guesses=pairing.guesses)


def _folded(recorder: Recorder, own: Tensors, state: dict[str, Variable], recipes: Recipes) -> set[str]:
    """Where production does without a pinned tensor, it may have worked that into others. Those keep their values."""
    pinned = {name: variable for name, variable in state.items() if isinstance(variable, Pinned)}
    if pinned.keys() <= own.keys():
        return set()

    def is_folded(name: str) -> bool:
        if type(own[name]) is not Symbolic:
            with private.outside_modes():
                return not torch.equal(own[name], pinned[name].value())
        *sources, node = ancestors([recorder.read(own[name])])
        wanted = recipes.digest(_example(state[name]))
        return recipes.digest(node) != wanted and wanted in map(recipes.digest, sources)

    return set(filter(is_folded, pinned.keys() & own.keys()))


class _Pairing:
    def __init__(
        self, own: Tensors, nodes: dict[str, Node], state: dict[str, Variable], recipes: Recipes, by_name: list[str]
    ) -> None:
        self._own, self._nodes, self._state, self._recipes = own, nodes, state, recipes
        self.direct = {name: name for name in by_name}
        self.moves: dict[str, Move] = {}
        self.guesses: list[str] = []
        self._holders: dict[str, list[str]] = collections.defaultdict(list)  # by the reference's names
        wanted = _others(state, by_name)
        offered = [name for name in _others(own, by_name) if not Meta.of(own[name]).is_expanded]
        wanted.sort(key=lambda name: time_of_creation(_example(state[name])))
        self._by_recipe(wanted, offered)
        left = [name for name in offered if name not in self.direct and name not in self.moves]
        self._by_value([name for name in wanted if name not in self._holders], left)
        self.missing = [name for name in wanted if name not in self._holders and not isinstance(state[name], Pinned)]

    def _by_recipe(self, wanted: list[str], offered: list[str]) -> None:
        alike = _grouped(wanted, lambda name: self._recipes.digest(_example(self._state[name])))
        digests = {str(digest) for digest in alike}
        pieces = [_Piece(name, node) for name in offered for node in self._recipes.pieces(self._nodes[name], digests)]
        sources: dict[str, dict[Node, Source]] = collections.defaultdict(dict)
        for digest, candidates in _grouped(pieces, lambda piece: self._recipes.digest(piece.node)).items():
            for name, copies in self._in_order(alike[digest], candidates):
                for piece in copies:
                    sources[piece.holder][piece.node] = Source(name)
        for holder, own_sources in sources.items():
            if move := move_to(self._nodes[holder], own_sources):
                self.moves[holder] = move
                names = list(dict.fromkeys(source.name for source in own_sources.values()))
                for name in names:
                    self._holders[name].append(holder)
                tensor = self._own[holder]
                if tensor.requires_grad and tensor.numel() > sum(self._state[name].meta.numel for name in names):
                    self.guesses.append(
                        f"training keeps the padding or the copies in {holder}, which is larger than {_listed(names)}"
                    )
        for name, (holder, *others) in self._holders.items():
            is_whole = self._nodes[holder] in sources[holder]
            if is_whole and not others and self._own[holder].shape == self._state[name].meta.shape:
                self.direct[holder] = name
                del self.moves[holder]
            elif others and any(self._own[h].numel() >= self._state[name].meta.numel for h in (holder, *others)):
                self.guesses.append(f"{_listed([holder, *others])} are kept in step: each starts out with {name}")

    def _in_order(self, names: list[str], pieces: list[_Piece]) -> list[tuple[str, list[_Piece]]]:
        """Pair tensors that start out alike. Copies of one value go together, unless more values are needed."""
        needed = [name for name in names if not isinstance(self._state[name], Pinned)]
        groups = _grouped(pieces, lambda piece: origin_of(piece.node))
        if len(groups) < len(names):
            groups = _grouped(pieces, lambda piece: piece.node if len(names) > 1 else None)
        offers = sorted(groups.values(), key=lambda copies: min(time_of_creation(piece.node) for piece in copies))
        is_a_guess, names = max(len(names), len(offers)) > 1, list(names if len(offers) >= len(names) else needed)

        def traits(side: str | list[_Piece]) -> tuple[bool, tuple[int, ...]]:
            if isinstance(side, str):
                return self._state[side].requires_grad, self._state[side].meta.shape
            return self._own[side[0].holder].requires_grad, side[0].node.meta.shape

        pairs: list[tuple[str, list[_Piece]]] = []
        for count in (2, 1):  # a weight is sooner a weight than a running variance, and sooner one of its own shape
            theirs = _grouped(names, lambda name: traits(name)[:count])  # noqa: B023
            for key, own in _grouped(offers, lambda copies: traits(copies)[:count]).items():  # noqa: B023
                if len(own) == len(theirs.get(key, ())):
                    pairs += zip(theirs[key], own)
                    names = [name for name in names if name not in theirs[key]]
                    offers = [copies for copies in offers if copies not in own]
        pairs += zip(names, offers)
        if is_a_guess and pairs:
            self._note_order(f"{copies[0].holder} with {name}" for name, copies in pairs)
        return pairs

    def _by_value(self, wanted: list[str], offered: list[str]) -> None:
        if not wanted:
            return
        with private.outside_modes():
            theirs = {name: value for name in wanted if (value := _value_of(_example(self._state[name]))) is not None}
            for holder in offered:
                value = _value_of(self._nodes[holder]) if theirs else None
                if value is None or (found := move_found_in(value, theirs)) is None:
                    continue
                self.moves[holder], names = found
                taken = [theirs.pop(name) for name in names]
                self._holders.update((name, [holder]) for name in names)
                if any(one is not other and one.equal(other) for one in taken for other in (*taken, *theirs.values())):
                    self._note_order([f"{holder} with {_listed(names)}"])

    def _note_order(self, pairs: Iterable[str]) -> None:
        self.guesses.append(f"tensors that start out alike pair in the order of their creation: {_listed(list(pairs))}")


def _example(variable: Variable) -> Node:
    assert variable.example is not None
    return variable.example


def _is_moved(own: Node, variable: Variable) -> bool:
    """Whether production's constructor ends with a view, such as a square's transpose, that the reference's lacks."""
    return origin_of(own).is_view and not origin_of(_example(variable)).is_view


def _value_of(node: Node) -> torch.Tensor | None:
    recipe = ancestors([node])
    is_meta = any(isinstance(source.op, Table) and source.op.value.is_meta for source in recipe)
    is_costly = not isinstance(node.op, Table) and elements_in(recipe) > MAX_EVALUATED
    is_received = any(isinstance(source.op, Arrival) for source in recipe)
    return None if is_meta or is_costly or is_received else constant_value(node)


def _others(named: Tensors | dict[str, Variable], taken: list[str]) -> list[str]:
    """The first name of each thing that has none of the names taken."""
    firsts = {id(named[name]): name for name in reversed(named)}
    known = {id(named[name]) for name in taken}
    return [name for name in named if firsts[id(named[name])] == name and id(named[name]) not in known]


def _grouped(things: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for thing in things:
        groups.setdefault(key(thing), []).append(thing)
    return groups


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


def _nothing_pairs(missing: list[str], own: Tensors, state: dict[str, Variable]) -> LoadError:
    for name in missing:
        if name in own:
            return LoadError(
                f"{name} has shape {list(own[name].shape)} in production, "
                f"and {list(state[name].meta.shape)} in the reference",
                fix="define convert_state_dict(state) for production",
            )
    return LoadError(
        f"nothing in production pairs with the reference's {_listed(missing)}",
        fix="give production a parameter or a persistent buffer of that name, or one that is initialised in the same "
        "way, or define convert_state_dict(state). If it does without one at its initial value, pin it with --pin",
    )
