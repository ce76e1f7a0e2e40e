"""Small edits of one line's nodes, of the kinds that slips of the pen call for. One that works names the fault."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from structeq.blame.trials import Change, Read, Trials, compute, recompute
from structeq.core import private
from structeq.core.formulas import formula, name_of
from structeq.core.graph import Meta, Node, Variable, op_names

_CONFUSED = [
    names.split()
    for names in (
        "gt ge lt le eq ne",
        "add sub",
        "mul div",
        "maximum minimum",
        "amax amin",
        "remainder fmod",
        "tril triu",
        "sin cos",
        "sqrt rsqrt",
        "floor ceil trunc round",
        "sigmoid tanh",
        "clamp_min clamp_max",
        "bitwise_and bitwise_or",
    )
]
_CHOICES: dict[str, list[Any]] = {"approximate": ["none", "tanh"], "rounding_mode": [None, "floor", "trunc"]}
_SHAPES = frozenset({"size", "shape", "stride", "storage_offset", "input_sizes", "normalized_shape", "output_mask"})
_SCALING = op_names("mul div mean sum neg")
_MAX_STAND_INS = 16


@dataclass
class Repair:
    node: Node
    problem: str
    number: float | None = None  # the constant that is wrong
    operands: tuple[Node, Node] | None = None  # the tensor that is used, and the one that should be


class Repairs:
    def __init__(self, trials: Trials, suspects: Sequence[Node], made: Sequence[Node]) -> None:
        """`made` is every node of production's that has a value, whether or not a result needs it."""
        self._trials = trials
        groups: dict[Hashable, list[Node]] = collections.defaultdict(list)
        for node in suspects:
            if node.site.frame and isinstance(node.op, private.Op):
                groups[_place(node)].append(node)
        self._groups = list(groups.values())  # a line is edited for all its executions at once
        self._by_shape: dict[tuple[int, ...], list[Node]] = collections.defaultdict(list)
        self._by_place: dict[Hashable, list[Node]] = collections.defaultdict(list)
        for node in made:
            if isinstance(node.meta, Meta):
                self._by_shape[node.meta.shape].append(node)
                self._by_place[_place(node)].append(node)

    def first(self) -> Repair | None:
        """The more specific kinds of edit come first, and within a kind, the earlier lines."""
        kinds = (self._arguments, self._swaps, self._operands, self._surplus, self._scales, self._omissions)
        attempts = (repair for kind in kinds for group in self._groups for repair in kind(group))
        return next(itertools.chain(attempts, (r for group in self._groups for r in self._scale(group))), None)

    def _works(self, group: list[Node], change: Change) -> bool:
        return self._trials.repairs(dict.fromkeys(group, change))

    def _arguments(self, group: list[Node]) -> Iterator[Repair]:
        node = group[0]
        for name in next((names for names in _CONFUSED if node.name in names), ()):
            op = getattr(torch.ops.aten, name)
            if name != node.name and self._works(group, lambda n, read, op=op: compute(op, n.args, n.kwargs, read)):  # type: ignore[misc]
                yield Repair(node, f"`{node.name}` should be `{name}`")
        for name, value in _named_arguments(node).items():
            for other in () if name in _SHAPES else _alternatives(name, value, node):
                if self._works(group, _with_argument(name, lambda _, other=other: other)):  # type: ignore[misc]
                    yield Repair(node, f"`{name}` of {node.name} is {value!r}, and should be {other!r}")
            if _is_number(node, name, value):
                wanted = self._trials.fit(lambda x: dict.fromkeys(group, _with_argument(name, lambda _: x)), value)  # noqa: B023
                if wanted is not None:
                    label = "a constant" if name in ("other", "self", "s") else f"`{name}` of {node.name}"
                    yield Repair(node, f"{label} is {value:.7g}, and should be {wanted:.7g}", number=value)

    def _swaps(self, group: list[Node]) -> Iterator[Repair]:
        node = group[0]
        tensors = {name: value for name, value in _named_arguments(node).items() if isinstance(value, Node)}
        for (first, a), (second, b) in itertools.combinations(tensors.items(), 2):
            is_symmetric = node.name == "mul" or (node.name == "add" and not node.kwargs)
            if a.meta.shape == b.meta.shape and not is_symmetric and self._works(group, _swapped(first, second)):
                yield Repair(node, f"`{_called(a)}` and `{_called(b)}` are swapped")
        for name, operand in tensors.items():
            is_square = len(operand.meta.shape) > 1 and operand.meta.shape[-1] == operand.meta.shape[-2] > 1
            if is_square and self._works(group, _with_argument(name, lambda value: value.mT)):
                yield Repair(node, f"`{_called(operand)}` should be transposed")

    def _operands(self, group: list[Node]) -> Iterator[Repair]:
        node = group[0]
        for name, operand in _named_arguments(node).items():
            if not isinstance(operand, Node) or (operand.site.frame == node.site.frame and operand.inputs):
                continue
            line = [n for g in self._groups for n in g if n.site.frame == node.site.frame and operand in n.inputs]
            for other in self._stand_ins(node, operand.meta.shape):
                if other is operand or other.meta.dtype.is_floating_point != operand.meta.dtype.is_floating_point:
                    continue
                locally = {n: _with_argument(name, None, self._counterpart(other, n)) for n in group}
                users = [n for g in self._groups for n in g if operand in n.inputs and n.site.phase == node.site.phase]
                attempts = [
                    locally,
                    *(dict.fromkeys(nodes, _reading(operand, other)) for nodes in (line, users) if len(nodes) > 1),
                ]
                if any(map(self._trials.repairs, attempts)):
                    problem = f"`{_called(operand)}` is used where `{_called(other)}` should be"
                    yield Repair(node, problem, operands=(operand, other))

    def _surplus(self, group: list[Node]) -> Iterator[Repair]:
        node = group[0]
        for position, operand in enumerate(node.inputs):
            fits = isinstance(operand.meta, Meta) and getattr(node.meta, "shape", None) == operand.meta.shape
            if fits and self._works(group, lambda n, read, position=position: read(n.inputs[position])):  # type: ignore[misc]
                yield Repair(node, f"the `{node.name}` should not be there")

    def _scales(self, group: list[Node]) -> Iterator[Repair]:
        node = group[0]
        is_by_a_scalar = len(node.inputs) < 2 or any(
            parent.meta.numel == 1 for parent in node.inputs if isinstance(parent.meta, Meta)
        )
        if node.name in _SCALING and node.name != "sum" and is_by_a_scalar:
            yield from self._scale(group)

    def _scale(self, group: list[Node]) -> Iterator[Repair]:
        node = group[0]
        if isinstance(node.meta, Meta) and node.meta.dtype.is_floating_point and not node.op.is_view:
            factor = self._trials.fit(lambda x: dict.fromkeys(group, lambda n, read: recompute(n, read) * x), 1.0)
            if factor is not None and abs(factor) > 1e-9:
                yield Repair(node, f"the value {times_too_large(1 / factor)}")

    def _omissions(self, group: list[Node]) -> Iterator[Repair]:
        node = group[0]
        if not isinstance(node.meta, Meta) or not node.meta.dtype.is_floating_point or node.op.is_view:
            return
        shapes = [shape for shape in self._by_shape if _broadcasts(shape, node.meta.shape)]
        for other in (other for shape in shapes for other in self._stand_ins(node, shape)[: _MAX_STAND_INS // 2]):
            for combine, noun in ((torch.mul, "factor"), (torch.add, "term"), (torch.div, "divisor")):
                if self._trials.repairs({n: _combined(combine, self._counterpart(other, n)) for n in group}):
                    yield Repair(node, f"a {noun} is missing: `{_called(other)}`")

    def _stand_ins(self, user: Node, shape: tuple[int, ...]) -> list[Node]:
        """Earlier tensors that have a name, the latest first, and then the variables."""
        earlier = [n for n in self._by_shape[shape] if n.serial < user.serial and not n.site.derived]
        named = {
            (n.site.frame, n.op is operator.getitem and n.args[1]): n
            for n in earlier
            if n.site.frame and n.site.frame != user.site.frame
        }
        variables = [node for node in earlier if isinstance(node.op, Variable)]
        return [*sorted(named.values(), key=lambda n: -n.serial)[:_MAX_STAND_INS], *variables[: _MAX_STAND_INS // 2]]

    def _counterpart(self, model: Node, user: Node) -> Node:
        """What the model's line made in the execution that `user` belongs to."""
        earlier = [n for n in self._by_place[_place(model)] if n.serial < user.serial] if model.site.frame else []
        return next((n for n in reversed(earlier) if n.site.module == user.site.module), (earlier or [model])[-1])


def times_too_large(ratio: float) -> str:
    if abs(ratio + 1) < 1e-4:
        return "has the wrong sign"
    size = f"{abs(ratio):.6g} times too large" if abs(ratio) > 1 else f"{1 / abs(ratio):.6g} times too small"
    return f"is {size}" + (", and has the wrong sign" if ratio < 0 else "")


def _place(node: Node, depth: int = 2) -> Hashable:
    """The same for the nodes that one expression makes each time it runs."""
    frame = node.site.frame
    inner = [
        _place(n, depth - 1) if n.site.frame == frame and n.name != node.name else None for n in node.inputs if depth
    ]
    index = node.args[1] if node.op is operator.getitem else None
    return frame, node.site.derived, node.name, index, *inner


def _called(node: Node) -> str:
    return name_of(node) or formula(node, depth=1)


def _named_arguments(node: Node) -> dict[str, Any]:
    parameters = private.schema(node.op).arguments
    defaults = {
        p.name: p.default_value
        for p in parameters
        if p.has_default_value() and p.name not in ("dtype", "layout", "memory_format")
    }
    given = dict(zip((parameter.name for parameter in parameters), node.args)) | node.kwargs
    return {p.name: (defaults | given)[p.name] for p in parameters if p.name in defaults | given}


def _call_with(node: Node, arguments: dict[str, Any], read: Read) -> Any:
    positional = [p.name for p in private.schema(node.op).arguments if not p.kwarg_only and p.name in arguments]
    keywords = {name: value for name, value in arguments.items() if name not in positional}
    return compute(node.op, [arguments[name] for name in positional], keywords, read)


def _with_argument(name: str, edit: Callable[[Any], Any] | None, replacement: Node | None = None) -> Change:
    def change(node: Node, read: Read) -> Any:
        arguments = _named_arguments(node)
        old = arguments[name]
        new = edit(read(old) if isinstance(old, Node) else old) if edit else replacement
        return _call_with(node, arguments | {name: new}, read)

    return change


def _swapped(first: str, second: str) -> Change:
    def change(node: Node, read: Read) -> Any:
        arguments = _named_arguments(node)
        return _call_with(node, arguments | {first: arguments[second], second: arguments[first]}, read)

    return change


def _reading(old: Node, new: Node) -> Change:
    return lambda node, read: recompute(node, lambda parent: read(new if parent is old else parent))


def _combined(combine: Callable[..., torch.Tensor], other: Node) -> Change:
    return lambda node, read: combine(recompute(node, read), read(other))


def _alternatives(name: str, value: Any, node: Node) -> list[Any]:
    rank = len(getattr(node.inputs[0].meta, "shape", ())) if node.inputs else 0
    if name in _CHOICES:
        return [choice for choice in _CHOICES[name] if choice != value]
    if isinstance(value, bool):
        return [] if name in ("keepdim", "non_blocking", "half_to_float") else [not value]
    if name.startswith("dim") and isinstance(value, int):
        return [axis for axis in range(rank) if axis != value % rank]
    if name.startswith("dim") and isinstance(value, list | tuple) and len(value) == 1:
        return [[axis] for axis in range(rank) if axis != value[0] % rank]
    if name == "correction" and value is None:
        return [0]
    return [value + 1, value - 1] if isinstance(value, int) and not _is_number(node, name, value) else []


def _is_number(node: Node, name: str, value: Any) -> bool:
    """Whether the argument is a real number, and not a count, an axis or a default that does nothing."""
    if type(value) not in (int, float) or abs(value) > 1e30 or (name in ("alpha", "beta") and value == 1):
        return False
    kind = next(str(p.type) for p in private.schema(node.op).arguments if p.name == name)
    is_real = getattr(node.meta, "dtype", torch.float32).is_floating_point
    return "int" not in kind and is_real


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1]))
