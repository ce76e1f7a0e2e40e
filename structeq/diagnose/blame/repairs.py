"""Small edits of one line's nodes, of the kinds that slips of the pen call for. One that works names the fault."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from structeq.diagnose.blame import edits, rank_repairs
from structeq.diagnose.blame.arguments import argument_edits
from structeq.diagnose.blame.material import (
    Group,
    Surroundings,
    broadcasts,
    called,
    fits_into,
    is_like,
    is_real,
)
from structeq.diagnose.blame.symptoms import times_too_large
from structeq.diagnose.blame.trials import Change, Changes, Read, Trials, checks_its_arguments
from structeq.ir.graph import History, Meta, Node, op_names
from structeq.ir.moves import only_moves
from structeq.ir.printing import formula
from structeq.runtime import private
from structeq.runtime.source import Site

_SCALING = op_names("mul div mean neg")
_COUNTING = op_names("cumsum sum")
_HEAD_START = 4.5
_MAX_PERMUTED_RANK = 4
_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    name: getattr(torch, name) for name in ("abs", "sqrt", "square", "reciprocal", "exp", "relu", "sigmoid")
}
_Combine = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_COMBINATIONS: dict[str, _Combine] = {
    "factor": torch.mul,
    "term": torch.add,
    "divisor": torch.div,
    "subtracted term": torch.sub,
}
_MASKINGS: dict[str, _Combine] = {"mask": torch.mul, "negated mask": lambda value, mask: value.masked_fill(mask, 0)}


@dataclass
class Repair:
    node: Node
    problem: str
    changes: Changes
    argument: str | None = None
    number: float | None = None  # the constant that is wrong
    operands: tuple[Node, Node] | None = None  # the tensor that is used, and the one that should be
    site: Site | None = None  # where it is not the node's
    call: Site | None = None  # the call whose argument is wrong
    wanted: tuple[str | float, ...] = ()  # the names and numbers that it brings in
    is_complete: bool = False  # it makes every result right


class Repairs:
    def __init__(self, trials: Trials, suspects: Sequence[Node], cleared: Sequence[Node], history: History) -> None:
        """`history` holds every node of production's that has a value, whether or not a result needs it."""
        self._trials, self._suspects, self._history = trials, {*suspects, *cleared}, history
        self._around = Surroundings(history.nodes)
        self._users = self._around.users
        # Leaving out a subtracted maximum mends many a fault over the reals, but nobody would.
        editable = [[node for node in nodes if not _uses_a_maximum(node)] for nodes in (suspects, cleared)]
        self._tiers = [self._around.groups(nodes) for nodes in editable]

    def __iter__(self) -> Iterator[Repair]:
        """The more specific kinds of edit come first, but a cleared line only after a few more kinds on the others."""
        kinds = [self._missing_reductions, self._surplus_terms, self._accumulations, self._arguments, self._swaps]
        kinds += [self._numbers, self._other_sums, self._offsets, self._exchanges, self._layouts, self._surplus]
        kinds += [self._padding, self._operands, self._scales, self._omissions, self._functions, self._scale]
        order = sorted(itertools.product(range(len(kinds)), (0, 1)), key=lambda pair: pair[0] + _HEAD_START * pair[1])
        yield from self._overwrites()
        for group in (*self._tiers[0], *self._tiers[1]):
            yield from self._other_reductions(group)
        for kind, tier in order:
            for group in self._tiers[tier]:
                is_about_values = kind >= kinds.index(self._padding)
                is_trusted = group[0].site.fused and not is_about_values  # inside a reference
                if not is_trusted and not (is_about_values and group[0].name == "amax"):
                    yield from kinds[kind](group)
        yield from self._call_arguments()
        for group in self._tiers[0]:
            yield from self._subexpressions(group)

    def _tried(self, changes: Changes, node: Node, problem: str, **details: object) -> Iterator[Repair]:
        if self._trials.repairs(changes):
            yield Repair(node, problem, changes, **details)  # type: ignore[arg-type]

    def _edited(self, group: Group, change: Change, problem: str, **details: object) -> Iterator[Repair]:
        return self._tried(dict.fromkeys(group, change), self._first(group), problem, **details)

    def _first(self, group: Group) -> Node:
        return next((node for node in group if node in self._suspects), group[0])

    def _overwrites(self) -> Iterator[Repair]:
        for site, before, after in self._history.writes:
            if not site.frame or after not in self._suspects or before.meta.shape != after.meta.shape:
                continue
            backward = (node for node in self._users[after] if node.site.phase == "backward" and node.site.frame)
            later = [node for node in backward if node.site.derived or node.site.stack[0][2] != site.stack[0][2]]
            attempts = [dict.fromkeys(later, edits.reading({after: before}))]
            attempts += [
                {node: edits.with_argument(name, before)}
                for node in later[:4]
                for name, operand in (_tensors(node) if isinstance(node.op, private.Op) else {}).items()
                if operand is after
            ]
            for changes in filter(None, attempts):
                problem = f"this overwrites `{called(before)}`, which is read again later"
                yield from self._tried(changes, after, problem, site=site)

    def _exchanges(self, group: Group) -> Iterator[Repair]:
        node = self._first(group)
        line = [n for n in self._around.line_of(node) if isinstance(n.meta, Meta) and self._around.has_a_name(n)]
        own = [n for n in line if n is node or (n.op is operator.getitem and n.inputs[0] is node)]
        for a, b in itertools.product(own[:4], line[:4]):
            if a.serial < b.serial and a.meta.shape == b.meta.shape:
                changes = {a: edits.as_recomputed(b), b: edits.as_recomputed(a)}
                yield from self._tried(changes, a, "two results of this line are taken in the wrong order")

    def _other_reductions(self, group: Group, of_sums: bool = False) -> Iterator[Repair]:
        for changes, problem in rank_repairs.other_reductions(group, self._history, of_sums):
            if changes:
                yield from self._tried(changes, next(iter(changes)), problem)

    def _other_sums(self, group: Group) -> Iterator[Repair]:
        """A sum that should be an average is more often a wrong divisor, so this comes after the numbers."""
        return self._other_reductions(group, of_sums=True)

    def _offsets(self, group: Group) -> Iterator[Repair]:
        node = self._first(group)
        for changes, problem in rank_repairs.rank_offsets(group, self._history):
            yield from self._tried(changes, node, problem)
        if node.name == "slice":
            for step in (1, -1):
                problem = f"the slice should lie 1 {'later' if step > 0 else 'earlier'}"
                yield from self._edited(group, edits.shifted(step), problem)
        if node.name in _COUNTING and not is_real(node):
            for step in (1, -1):
                change = edits.then(lambda value, _, step=step: value + step)  # type: ignore[misc]
                yield from self._edited(group, change, f"the value is 1 too {'small' if step > 0 else 'large'}")

    def _missing_reductions(self, group: Group) -> Iterator[Repair]:
        if not isinstance(group[0].meta, Meta):  # the values of a `max` that gives indices too
            group = [user for node in group for user in self._users[node] if user.args[1:] == (0,)] or group
        is_a_value = (
            group[0].name == "sum" or self._around.has_a_name(group[0]) or any(map(only_moves, self._users[group[0]]))
        )
        if is_a_value:
            for changes, problem in rank_repairs.missing_reductions(group, self._history):
                if changes:
                    yield from self._tried(changes, self._first(group), problem, wanted=("all_reduce",))

    def _surplus_terms(self, group: Group) -> Iterator[Repair]:
        if group[0].name == "add":
            yield from self._surplus(group)

    def _accumulations(self, group: Group) -> Iterator[Repair]:
        """A loop that keeps only what its last trip made."""
        if not is_real(group[0]):
            return
        changes, dropped = dict[Node, Change](), list[Node]()
        for node in group:
            if not self._users[node]:
                dropped.append(node)
            elif dropped:
                changes[node], dropped = edits.plus(dropped), []
        problem = "each trip of the loop overwrites this value: it should add to it"
        if changes:
            yield from self._tried(changes, next(iter(changes)), problem)

    def _arguments(self, group: Group) -> Iterator[Repair]:
        node = group[0]
        for name in edits.confused_with(node):
            yield from self._edited(group, edits.as_op(name), f"`{node.name}` should be `{name}`", wanted=(name,))
        for name, value in edits.named_arguments(node).items():
            for other in edits.alternatives(name, value, node):
                shown = formula(value) if isinstance(value, Node) else repr(value)
                problem = f"`{name}` of {node.name} is {shown}, and should be {other!r}"
                problem = "the new axis is in the wrong place" if node.name == "unsqueeze" else problem
                wanted = (other,) if type(other) in (int, float) else ()
                yield from self._edited(group, edits.with_argument(name, other), problem, argument=name, wanted=wanted)

    def _numbers(self, group: Group) -> Iterator[Repair]:
        node = self._first(group)
        for name, value in edits.named_arguments(node).items():
            if edits.is_real_number(node, name, value):

                def changes(number: float, name: str = name) -> Changes:
                    return dict.fromkeys(group, edits.with_argument(name, number))

                if (wanted := self._trials.fit(changes, value)) is not None:
                    label = "a constant" if name in ("other", "self", "s", "fill_value") else f"`{name}` of {node.name}"
                    problem = f"{label} is {value:.7g}, and should be {wanted:.7g}"
                    is_written = name in node.kwargs or value in node.args
                    for edit in (changes(wanted), self._everywhere(value, wanted)):
                        number = value if is_written else None
                        yield Repair(node, problem, edit, argument=name, number=number, wanted=(wanted,))

    def _everywhere(self, old: float, new: float) -> Changes:
        """A constant that is wrong where it is defined is wrong on every line that uses it."""
        nodes = (node for node in self._history.nodes if isinstance(node.op, private.Op))
        return {
            node: edits.with_argument(name, new)
            for node in nodes
            for name, value in edits.named_arguments(node).items()
            if type(value) is type(old) and value == old and edits.is_real_number(node, name, value)
        }

    def _swaps(self, group: Group) -> Iterator[Repair]:
        node = group[0]
        is_symmetric = node.name == "mul" or (node.name == "add" and not node.kwargs)
        if not is_symmetric:
            for (first, a), (second, b) in itertools.combinations(_tensors(node).items(), 2):
                problem = f"`{called(a)}` and `{called(b)}` are swapped"
                if a.meta.dtype == b.meta.dtype and (a.meta.shape == b.meta.shape or checks_its_arguments(node)):
                    yield from self._edited(group, edits.swapped(first, second), problem)
        line = self._around.line_of(node)
        outer = (o for n in line if n.serial > node.serial for o in n.inputs if o.site.frame != node.site.frame)
        for a, b in itertools.product(node.inputs, list(dict.fromkeys(outer))[:6]):
            if a is not b and a.site.frame != node.site.frame and a.meta == b.meta:
                problem = f"`{called(a)}` and `{called(b)}` are swapped"
                is_unpacked = (
                    a.site.stack == b.site.stack and a.site.frame and a.site.stack[0][2] == node.site.stack[0][2]
                )
                change, site = edits.reading({a: b, b: a}), a.site if is_unpacked else None
                yield from self._tried(dict.fromkeys(line, change), node, problem, site=site)

    def _surplus(self, group: Group) -> Iterator[Repair]:
        node = group[0]
        for position, operand in enumerate(node.inputs):
            is_a_factor = node.name == "mul" and not self._around.has_a_name(node)  # its reader broadcasts it anyway
            if isinstance(operand.meta, Meta) and (
                is_a_factor or getattr(node.meta, "shape", None) == operand.meta.shape
            ):
                name = "cast" if node.name == "_to_copy" else f"`{node.name}`"
                yield from self._edited(group, edits.as_operand(position), f"the {name} should not be there")

    def _layouts(self, group: Group) -> Iterator[Repair]:
        node = group[0]
        rank = len(node.inputs[0].meta.shape) if node.name == "reshape" else 0
        for order in _other_orders(rank):
            change = edits.with_operand_edited("self", functools.partial(_permuted, order))
            yield from self._edited(group, change, f"the axes must be permuted to {list(order)} before the reshape")
        if node.name == "mm" and all(user.name == "reshape" for user in self._users[node]):
            change = edits.then(lambda value, _: value.T.reshape(value.shape))
            yield from self._edited(group, change, "the product is transposed")
        is_named = isinstance(node.meta, Meta) and node.site.frame and self._around.has_a_name(node)
        shape: tuple[int, ...] = node.meta.shape if is_named else ()
        if len(shape) > 1 and shape[-1] == shape[-2] > 1:
            yield from self._edited(group, edits.then(lambda value, _: value.mT), "the value is transposed")
        for axis in (axis for axis, size in enumerate(shape) if size > 1 and only_moves(node)):
            change = edits.then(functools.partial(_flipped, axis))
            yield from self._edited(group, change, f"the value is reversed along axis {axis}")
        if not only_moves(node):
            for name, operand in _tensors(node).items():
                if len(operand.meta.shape) > 1 and operand.meta.shape[-1] == operand.meta.shape[-2] > 1:
                    change = edits.with_operand_edited(name, lambda value, _: value.mT)
                    yield from self._edited(group, change, f"`{called(operand)}` should be transposed")

    def _padding(self, group: Group) -> Iterator[Repair]:
        if group[0].site.in_kernel:
            yield from self._omissions(group, only_masks=True)

    def _operands(self, group: Group) -> Iterator[Repair]:
        node = self._first(group)
        for name, old in edits.named_arguments(node).items():
            if name == "other" and edits.is_real_number(node, name, old):
                for new in self._around.stand_ins(node, lambda meta: meta.numel == 1):
                    changes = {n: edits.with_argument(name, self._around.counterpart(new, n)) for n in group}
                    yield from self._tried(
                        changes, node, f"{old:.7g} is used where `{called(new)}` should be", wanted=(called(new),)
                    )
            elif isinstance(old, Node) and (old.site.frame != node.site.frame or not old.inputs):
                is_safe = old.meta.dtype.is_floating_point or checks_its_arguments(node)
                if is_safe:
                    for new in self._around.stand_ins(node, functools.partial(is_like, old.meta)):
                        if new is not old:
                            yield from self._replacing(group, name, old, new)

    def _replacing(self, group: Group, name: str, old: Node, new: Node) -> Iterator[Repair]:
        node, problem = self._first(group), f"`{called(old)}` is used where `{called(new)}` should be"
        if called(old) == called(new):
            problem = f"this reads the wrong `{called(old)}`: an earlier or a later one, or another part of it"
        attempts = [{n: edits.with_argument(name, self._around.counterpart(new, n)) for n in group}]
        olds = self._around.group_of(old) if old.site.frame else [old]
        users = [u for o in olds for u in self._users[o] if u.site.phase == node.site.phase or u.site.derived]
        if len(users) > 1 and node is users[0]:
            used = [o for o in olds if self._users[o]]
            change = edits.reading({o: self._around.counterpart(new, self._users[o][0]) for o in used})
            line = [user for user in users if user.site.frame == node.site.frame]
            attempts += [dict.fromkeys(nodes, change) for nodes in (line, users)]
        for changes in attempts:
            is_left_unused = all(user in changes or user.site.derived for user in self._users[old])
            site = old.site if is_left_unused and old.site.stack and old.site.phase == node.site.phase else None
            yield from self._tried(changes, node, problem, operands=(old, new), site=site, wanted=(called(new),))

    def _scales(self, group: Group) -> Iterator[Repair]:
        node = group[0]
        is_by_a_scalar = len(node.inputs) < 2 or any(getattr(n.meta, "numel", 0) == 1 for n in node.inputs)
        if node.name in _SCALING and is_by_a_scalar:
            yield from self._scale(group)

    def _scale(self, group: Group) -> Iterator[Repair]:
        def changes(factor: float) -> Changes:
            return dict.fromkeys(group, edits.then(lambda value, _: value * factor))

        if is_real(group[0]) and not only_moves(group[0]):
            factor = self._trials.fit(changes, 1.0)
            if factor is not None and abs(factor) > 1e-9:
                yield Repair(
                    self._first(group),
                    f"the value {times_too_large(1 / factor)}",
                    changes(factor),
                    wanted=(factor, "*", "/"),
                )

    def _omissions(self, group: Group, only_masks: bool = False) -> Iterator[Repair]:
        node = self._first(group)
        if not is_real(node) or (only_moves(node) and node.name not in ("clone", "_to_copy")):
            return
        summands = [name for name in _tensors(node) if node.name in ("add", "sub")]
        for other in self._around.stand_ins(node, lambda meta: broadcasts(meta.shape, node.meta.shape)):
            is_a_mask = other.meta.dtype == torch.bool
            if only_masks and not is_a_mask:
                continue
            combinations = _MASKINGS if is_a_mask else _COMBINATIONS
            for noun, combine in combinations.items():
                problem = f"a {noun} is missing: `{called(other)}`"
                additions = {n: self._combining(combine, other, n) for n in group}
                changes = {n: edits.then(edit) for n, edit in additions.items()}
                yield from self._tried(changes, node, problem, site=self._producer(node), wanted=(called(other),))
                if noun == "factor":
                    for name in summands:
                        changes = {n: edits.with_operand_edited(name, edit) for n, edit in additions.items()}
                        yield from self._tried(changes, node, problem, wanted=(called(other),))

    def _combining(self, combine: _Combine, other: Node, user: Node) -> Callable[[torch.Tensor, Read], torch.Tensor]:
        return functools.partial(_combined, combine, self._around.counterpart(other, user), user.meta.shape)

    def _subexpressions(self, group: Group) -> Iterator[Repair]:
        """Part of a line, where a tensor that has a name should stand."""
        node = self._first(group)
        readers = {n: self._users[n][0] for n in group if self._users[n] and is_real(self._users[n][0])}
        if node in readers and isinstance(node.meta, Meta) and not self._around.has_a_name(node):
            for other in self._around.stand_ins(node, lambda meta: broadcasts(meta.shape, readers[node].meta.shape)):
                changes = {n: edits.then(self._combining(_second, other, reader)) for n, reader in readers.items()}
                yield from self._tried(changes, node, f"`{called(node)}` is used where `{called(other)}` should be")

    def _call_arguments(self) -> Iterator[Repair]:
        nodes = [node for tier in self._tiers for group in tier for node in group]
        for edit in argument_edits(nodes, self._around):
            yield from self._tried(edit.changes, edit.node, edit.problem, call=edit.call, operands=edit.operands)

    def _producer(self, node: Node) -> Site | None:
        """What a cast lacks belongs on the line that computes its operand, if nothing else reads that."""
        operand = node.inputs[0] if node.name == "_to_copy" else None
        return operand.site if operand and operand.site.stack and self._users[operand] == [node] else None

    def _functions(self, group: Group) -> Iterator[Repair]:
        if not is_real(group[0]) or group[0].op.is_view:
            return
        for name in _FUNCTIONS:
            change = edits.then(lambda value, _, name=name: _FUNCTIONS[name](value))  # type: ignore[misc]
            yield from self._edited(group, change, f"a `{name}` is missing")


def _tensors(node: Node) -> dict[str, Node]:
    return {name: value for name, value in edits.named_arguments(node).items() if isinstance(value, Node)}


def _uses_a_maximum(node: Node) -> bool:
    def is_maximum(source: Node) -> bool:
        while source.name == "unsqueeze":
            source = source.inputs[0]
        return source.name in ("amax", "max") or (source.name == "maximum" and any(map(is_maximum, source.inputs[1:])))

    return is_maximum(node) if node.name == "maximum" else node.name == "sub" and any(map(is_maximum, node.inputs[1:]))


def _other_orders(rank: int) -> list[tuple[int, ...]]:
    if rank <= _MAX_PERMUTED_RANK:
        return list(itertools.permutations(range(rank)))[1:]
    return [(*range(axis), axis + 1, axis, *range(axis + 2, rank)) for axis in range(rank - 1)]


def _permuted(order: Sequence[int], value: torch.Tensor, read: Read) -> torch.Tensor:
    return value.permute(*order)


def _flipped(axis: int, value: torch.Tensor, read: Read) -> torch.Tensor:
    return value.flip(axis)


def _combined(combine: _Combine, other: Node, shape: tuple[int, ...], value: torch.Tensor, read: Read) -> torch.Tensor:
    """An operand with one number for each row of the result gets a last axis."""
    operand = read(other)
    is_by_row = operand.ndim + 1 == len(shape) and fits_into(operand.shape, shape[:-1])
    is_by_column = fits_into(operand.shape, shape) and (operand.shape != shape[:-1] or shape[:-1] == shape[1:])
    return combine(value, operand[..., None] if is_by_row and not is_by_column else operand)


def _second(value: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return other
