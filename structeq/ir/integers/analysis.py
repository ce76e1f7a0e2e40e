"""Working out, node by node, the range of each integer tensor and the linear form of each small one."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from structeq.ir.fixed import fixed_value
from structeq.ir.graph import Arrival, Meta, Node, Variable, ancestors, map_nodes, op_names
from structeq.ir.integers import ranges
from structeq.ir.integers.counts import Count, as_a_count
from structeq.ir.integers.keys import MAX_VALUES, ByKey, Keys
from structeq.ir.integers.linear import Base, Linear, side_by_side
from structeq.ir.integers.ranges import ANYTHING, COMPARISONS, Range, fits
from structeq.ir.moves import only_selects
from structeq.ir.numbering import Numbering
from structeq.runtime import private

_SHORT = 64
_MAX_FIXED = 1 << 22
_MOVES = op_names("cat stack constant_pad_nd index index_select as_strided_scatter split split_with_sizes unbind roll")
_COUNTS = op_names("sum bincount histc index_add scatter_add searchsorted")
_FILLED = op_names("zeros_like ones_like full_like new_zeros new_ones new_full")
_ON_WHOLE_FLOATS = _COUNTS | {"cumsum", "_to_copy"}


class Integers:
    def __init__(self) -> None:
        self.numbering = Numbering()
        self.limits: dict[int, Range] = {}  # that facts have given, by value number
        self.ignored_overflow = False  # in a fact
        self._bases: dict[Any, Base] = {}
        self._values: dict[int, torch.Tensor | None] = {}
        self.forget()

    def forget(self) -> None:
        """All that was worked out before a new fact."""
        self._ranges: dict[Node, Range] = {}
        self._forms: dict[Node, Linear | None] = {}
        self.keys = Keys(self.range_of, self.value_of, self.numbering.of)

    def value_of(self, node: Node) -> torch.Tensor | None:
        """Of a node that is the same in every call."""
        if (node.varies and node.name not in _FILLED) or not 0 < node.meta.numel <= _MAX_FIXED:
            return None
        if (number := self.numbering.of(node)) not in self._values:
            self._values[number] = fixed_value(node)
        return self._values[number]

    def counts_up(self, node: Node) -> bool:
        """Whether it is `arange(n)`."""
        value = self.value_of(node) if is_integral(node) and len(node.meta.shape) == 1 else None
        with private.outside_modes():
            return value is not None and torch.equal(value.long(), torch.arange(len(value)))

    def range_of(self, operand: Any) -> Range:
        """Of a node or a number. It is unbounded unless all elements are whole."""
        if type(operand) is not Node:
            return (operand, operand) if isinstance(operand, int) else ANYTHING
        self._visit(operand)
        return self._ranges[operand]

    def form_of(self, operand: Any) -> Linear | None:
        """A small integer tensor that is no linear function of others is a base of its own."""
        if type(operand) is not Node:
            form = Linear.of(operand) if isinstance(operand, int) and abs(operand) < 2**62 else None
            return form if form and form.is_modest else None
        self._visit(operand)
        if self._forms[operand] is None and _may_be_a_base(operand):
            count, number = operand.meta.numel, self.numbering.of(operand)
            name = number if operand.varies else operand  # no two `empty` are alike
            base = self._bases.setdefault(name, Base(operand, count, *ANYTHING))
            low, high = self._ranges[operand]
            base.low, base.high = np.maximum(base.low, low), np.minimum(base.high, high)
            weights = np.eye(count, dtype=np.int64).reshape(*operand.meta.shape, count)
            self._forms[operand] = Linear(np.zeros(operand.meta.shape, np.int64), {base: weights})
        return self._forms[operand]

    def counts_of(self, by_key: ByKey) -> Base:
        """How often the key has each of its values."""
        name, total = (self.numbering.of(by_key.key), by_key.lowest, len(by_key.table)), by_key.key.meta.numel
        if name not in self._bases:
            self._bases[name] = Base(None, len(by_key.table), 0, total)
            self._bases[name].total = total, total
        return self._bases[name]

    def counted(self, count: Count | None) -> Linear | None:
        if count is None:
            return None
        return Linear(np.zeros(count.weights.shape[:-1], np.int64), {self.counts_of(count.by_key): count.weights})

    def difference(self, comparison: Node) -> Linear | None:
        """Of its operands."""
        left, right = map(self.form_of, comparison.args[:2])
        for own, other in (comparison.args[:2], comparison.args[1::-1]):
            takes_its_type = type(other) is Node and (
                type(own) is not Node or (other.meta.shape and not own.meta.shape)
            )
            if takes_its_type and other.meta.dtype != torch.int64 and not fits(self.range_of(own), other.meta.dtype):
                return None
        return left - right if left and right and comparison.meta.numel <= MAX_VALUES * 4 else None

    def _visit(self, root: Node) -> None:
        def is_settled(node: Node) -> bool:
            return node in self._ranges or not _may_be_whole(node) or not node.varies or node.name in _FILLED

        if root in self._ranges:
            return
        for node in ancestors([root], stop=is_settled):
            if node not in self._ranges:
                self._forms[node], self._ranges[node] = self._describe(node)

    def _describe(self, node: Node) -> tuple[Linear | None, Range]:
        if not isinstance(node.meta, Meta) or not _may_be_whole(node):
            return None, ANYTHING
        if not node.varies or node.name in _FILLED:
            return self._of_a_constant(node)
        low, high = ranges.range_from_operands(node, self.range_of) if is_integral(node) else ANYTHING
        if self.limits and (limit := self.limits.get(self.numbering.of(node))):
            low, high = max(low, limit[0]), min(high, limit[1])
        form = self.unwrapped_form(node) if 0 < node.meta.numel <= MAX_VALUES * 4 else None
        if form is not None and form.is_modest:
            least, most = form.ends
            is_a_move = only_selects(node) or node.name in _MOVES
            if fits((least.min(), most.max()), node.meta.dtype) or (is_a_move and is_integral(node)):
                return form, (max(low, float(least.min())), min(high, float(most.max())))
        return None, (low, high)

    def _of_a_constant(self, node: Node) -> tuple[Linear | None, Range]:
        if not is_integral(node) or (value := self.value_of(node)) is None:
            return None, ANYTHING
        with private.outside_modes():
            form = Linear.of(value.long().numpy())
        if not form.is_modest:
            return None, ANYTHING
        bounds = float(form.constant.min()), float(form.constant.max())
        return (form if node.meta.numel <= MAX_VALUES * 4 else None), bounds

    # Linear forms.

    def unwrapped_form(self, node: Node) -> Linear | None:
        """What the node is, if its type holds that."""
        call = node.inputs[0] if node.op is operator.getitem else node
        name, args = call.name, [*call.args, None, None]
        if not isinstance(call.op, private.Op) or not call.inputs:
            return None
        if name in _COUNTS and (form := self.counted(as_a_count(node, self.keys, self.value_of))):
            return form
        if only_selects(node) or name in _MOVES:
            return self._moved(node, call)
        if kept := self.kept_operand(node):
            return self._broadcast(kept, node)
        if name in (*COMPARISONS, "eq", "ne"):
            ends = (difference := self.difference(node)) and ranges.truth_of(name, *difference.ends)
            return Linear.of(ends[0]) if ends and np.array_equal(*ends) else None
        if node.meta.dtype == torch.bool or set(call.kwargs) - {"dtype", "layout", "memory_format"}:
            return None
        if name not in ("_to_copy", "neg", "sum", "cumsum", "add", "sub", "rsub", "mul"):
            return None
        if (first := self.form_of(args[0])) is None:
            return None
        if name in ("_to_copy", "neg"):
            return first * (-1 if name == "neg" else 1)
        if name in ("sum", "cumsum"):
            return _summed(first, node)
        if len(call.args) != 2 or (second := self.form_of(args[1])) is None:
            return None
        if name == "mul":
            varying, factor = (first, second) if first.weights else (second, first)
            return None if factor.weights or np.abs(factor.constant).max() > 2**20 else varying * factor.constant
        return first + second if name == "add" else first - second if name == "sub" else second - first

    def kept_operand(self, node: Node) -> Any:
        """What a choice always comes to, if that is known."""
        name, args = node.name, [*node.args, None, None]
        if node.op is operator.getitem or not isinstance(node.op, private.Op):
            return None
        if name == "where":
            low, high = self.range_of(args[0])
            return None if low != high else args[1 if low else 2]
        if name not in ("clamp", "clamp_min", "clamp_max", "maximum", "minimum") or not is_integral(node):
            return None
        least, most = (None, args[1]) if name in ("clamp_max", "minimum") else args[1:3]
        if (least is None or self.is_at_most(least, args[0])) and (most is None or self.is_at_most(args[0], most)):
            return args[0]
        if name == "maximum" and self.is_at_most(*args[:2]):
            return args[1]
        return args[1] if name == "minimum" and self.is_at_most(*args[1::-1]) else None

    def is_at_most(self, left: Any, right: Any) -> bool:
        if self.range_of(left)[1] <= self.range_of(right)[0]:
            return True
        first, second = self.form_of(left), self.form_of(right)
        return bool(first and second and ((second - first).ends[0] >= 0).all())

    def _broadcast(self, operand: Any, node: Node) -> Linear | None:
        form = self.form_of(operand)
        return form and form + Linear.of(np.zeros(node.meta.shape))

    def _moved(self, node: Node, call: Node) -> Linear | None:
        """The op itself moves the positions of its operands' elements. Position 0 is that of a zero."""
        forms, positions = [Linear.of([0])], dict[Node, torch.Tensor]()
        if call.name == "constant_pad_nd" and any(call.args[2:]):
            return None
        for operand in dict.fromkeys(call.inputs):
            is_an_index = call.name.startswith("index") and operand is not call.inputs[0]
            value, form = (self.value_of(operand), None) if is_an_index else (None, self.form_of(operand))
            with private.outside_modes():
                if form is not None:
                    start = sum(own.constant.size for own in forms)
                    value = torch.arange(start, start + operand.meta.numel).reshape(operand.meta.shape)
                    forms.append(form)
            if value is None or (call.name.startswith("index") and call.inputs.count(operand) > 1):
                return None
            positions[operand] = value
        args, kwargs = map_nodes((call.args, call.kwargs), positions.__getitem__)
        try:
            with private.outside_modes():
                moved = call.op(*args, **kwargs)
                places = (moved if call is node else moved[node.args[1]]).numpy()
        except (IndexError, RuntimeError):  # as the program does
            return None
        return side_by_side(forms).taken(places) if len(forms) > 2 or not places.all() else forms[1].taken(places - 1)


def _summed(form: Linear, node: Node) -> Linear:
    rank, dims = len(form.shape), node.args[1] if len(node.args) > 1 else None
    if not rank:
        return form
    if node.name == "cumsum":
        return form.mapped(lambda array: array.cumsum(node.args[1] % rank))
    axes = tuple(dim % rank for dim in dims or range(rank))
    return form.mapped(lambda array: array.sum(axes).reshape(*node.meta.shape, array.shape[-1]))


def is_integral(node: Node) -> bool:
    return isinstance(node.meta, Meta) and not (node.meta.dtype.is_floating_point or node.meta.dtype.is_complex)


def _may_be_a_base(node: Node) -> bool:
    """A long one is costly, so it must look like lengths or offsets."""
    if not is_integral(node) or not node.meta.numel:
        return False
    is_given = isinstance(node.op, Variable | Arrival) or not node.varies or node.name in ("sum", "cumsum")
    return bool(node.meta.numel <= (MAX_VALUES if is_given and len(node.meta.shape) == 1 else _SHORT))


def _may_be_whole(node: Node) -> bool:
    """Counts are often kept as floats."""
    if not isinstance(node.meta, Meta):
        return any(map(is_integral, node.inputs[:1]))
    is_a_small_float = node.meta.dtype.is_floating_point and node.meta.numel <= MAX_VALUES * 4
    return is_integral(node) or (is_a_small_float and (node.name in _ON_WHOLE_FLOATS or only_selects(node)))
