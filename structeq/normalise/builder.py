"""Making nodes of the normal form. A node that already exists is reused, which merges common subexpressions."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch

from structeq.index.overlaps import Overlaps
from structeq.index.strided import Box, are_disjoint, locate, merge_contiguous
from structeq.ir.graph import Meta, Node, Table, Variable, contiguous_strides
from structeq.normalise import folding, loops
from structeq.normalise.constants import Constants
from structeq.normalise.nest import COMMUTATIVE, Access, HowOften, IndexUse, Nest, Recurrence, Region, Uninterpreted
from structeq.normalise.progressions import joined_pieces
from structeq.normalise.value import Number, Value

Spelling = Literal["compact", "by hand", "pools by hand", "by views", "unpacked"]
"""Which of equal forms some ops get: the one that scales, the one that people write in place of the op, or the first
with only pooling by hand, with views in place of fixed indices, or with no flat buffers of shards."""

_OUTLINED = 4  # ops back from an operand
_FEW_PIECES = 8  # of an overlay, which any write may be merged into


def broadcast(values: Sequence[Value]) -> list[Value]:
    if len({value.shape for value in values}) == 1:
        return list(values)
    shape = _broadcast_shape(tuple(value.shape for value in values))
    return [value.expand(shape) for value in values]


@functools.lru_cache(maxsize=1 << 12)
def _broadcast_shape(shapes: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded))


@functools.lru_cache(maxsize=1 << 14)
def _checksum(*parts: Any) -> int:
    return zlib.crc32(repr(parts).encode())


def _attr_label(attr: Any) -> Any:
    if isinstance(attr, Variable):
        return attr.name
    if isinstance(attr, Table):
        return id(attr) if attr.value.is_meta else attr.digest
    if isinstance(attr, Uninterpreted):
        return str(getattr(attr.function, "op", attr.function)), getattr(attr.function, "after", ""), repr(attr[1:])
    return None if type(attr) is object else attr  # a blank's address in this process would order operands by chance


class Builder:
    def __init__(self, constants: Constants, spelling: Spelling = "compact") -> None:
        self.constants, self.spelling = constants, spelling
        self.written_by_hand: set[HowOften] = set()
        self.origin: Node | None = None  # the raw node that is being translated
        self.expects_more_writes = False  # to the memory that it writes to
        self.index_uses: list[IndexUse] = []
        self.recurrences: list[Recurrence] = []
        self.added_zero: dict[Node, Nest] = {}  # raw nodes that were taken for their other term, and that term
        self._nodes: dict[Any, Nest] = {}

    def spells_by_hand(self, how_often: HowOften) -> bool:
        """Whether a rule with two spellings should give the second. Asking tells the prover that there is one."""
        self.written_by_hand.add(how_often)
        return self.spelling == "by hand"

    def node(
        self,
        op: str,
        attr: Any,
        dtype: torch.dtype,
        sizes: tuple[int, ...],
        inner: tuple[int, ...] = (),
        operands: tuple[Access, ...] = (),
    ) -> Nest:
        key = (op, attr, dtype, sizes, inner, operands)
        node = self._nodes.get(key)
        if node is None:
            edges = [(operand.node.label, operand.offset, operand.strides) for operand in operands]
            label = hash((_checksum(op, _attr_label(attr), dtype), sizes, inner, *edges))
            node = self._nodes[key] = Nest(op, attr, dtype, sizes, inner, operands, label)
        if self.origin is not None and operands and (not node.origins or node.origins[-1] is not self.origin):
            node.origins.append(self.origin)
        return node

    def rename_origins(self, origin_of: Callable[[Node], Node]) -> None:
        for node in self._nodes.values():
            node.origins = list(map(origin_of, node.origins))

    def _filled(
        self, op: str, attr: Any, dtype: torch.dtype, shape: Sequence[int], operands: tuple[Access, ...] = ()
    ) -> Value:
        """A node whose buffer is a contiguous tensor of the given shape."""
        numel = math.prod(shape)
        if not numel:
            return self.constant(0, dtype, shape)
        node = self.node(op, attr, dtype, (numel,) if numel > 1 else (), (), operands)
        if self.origin is not None and not node.origins:
            node.origins.append(self.origin)
        return Value(self, node, 0, loops.dims_of(shape, contiguous_strides(tuple(shape))), dtype)

    # Leaves.

    def variable(self, variable: Variable) -> Value:
        return self._filled("variable", variable, variable.meta.dtype, variable.meta.shape)

    def unknown(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Value:
        """A leaf of its own for something that a loop carries."""
        return self.variable(
            Variable(f"{name} {next(self.constants.serials)}", "carried", Meta.contiguous(shape, dtype))
        )

    def table(self, table: Table) -> Value:
        return self._filled("table", self.constants.table(table), table.value.dtype, table.value.shape)

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> Value:
        return self._filled("blank", object(), dtype, shape)

    def constant(self, value: Number, dtype: torch.dtype, shape: Sequence[int] = ()) -> Value:
        """A number as an operand of an op in `dtype`. Floats are not rounded to it, and integers wrap."""
        if dtype == torch.bool:
            value = bool(value)
        elif dtype.is_floating_point or dtype.is_complex:
            value = self.constants.number(float(value), dtype)
        else:
            limits = torch.iinfo(dtype)
            value = (int(value) - limits.min) % (limits.max - limits.min + 1) + limits.min
        discrete = torch.bool if dtype == torch.bool else torch.int64
        kind = torch.float64 if dtype.is_floating_point else discrete
        node = self.node("const", (repr(value), value if value == value else math.nan), kind, ())
        return Value(self, node, 0, loops.dims_of(shape, [0] * len(shape)), dtype)

    def iota(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Value:
        """The integers `offset + sum(stride * index)`."""
        if math.prod(shape) <= 1:
            return self.constant(offset, torch.int64, shape)
        return Value(self, self.node("iota", None, torch.int64, ()), offset, loops.dims_of(shape, strides), torch.int64)

    # Computation.

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        number = value.number
        if isinstance(number, float) and value.dtype == torch.float32 and abs(number) < 1e38:
            number = number if dtype.is_floating_point else float(np.float32(number))  # 28.999999999 is stored as 29
        if (number is not None and math.isfinite(number)) or (number is not None and dtype.is_floating_point):
            is_narrow = dtype.is_floating_point and dtype.itemsize < 4
            if not is_narrow or folding.is_representable(number, dtype):
                return self.constant(number, dtype, value.shape)
        elif folding.embeds(value.dtype, dtype) or folding.embeds(value.node.dtype, dtype):
            return Value(self, value.node, value.offset, value.dims, dtype)
        elif dtype == torch.bool:
            return ~value.equals(0)
        return self.pointwise("cast", [value], dtype)

    def pointwise(self, op: str, operands: Sequence[Value], dtype: torch.dtype, attr: Any = None) -> Value:
        operands = broadcast(operands)
        if not operands[0].numel:
            return self.constant(0, dtype, operands[0].shape)
        folded = folding.fold(op, operands, dtype)
        if folded and op == "add" and self.origin and any(repr(operand.number) == "0.0" for operand in operands):
            self.added_zero[self.origin] = folded.node
        return folded or self._loop_nest(op, attr, dtype, operands, ())

    def reduce(self, op: str, operands: Sequence[Value], axes: Sequence[int], attr: Any = None) -> Value:
        operands = broadcast(operands)
        first = operands[0]
        reduced = tuple(sorted({first.axis(axis) for axis in axes if first.ndim and first.shape[axis] != 1}))
        shape = [1 if axis in reduced else size for axis, size in enumerate(first.shape)]
        if not first.numel or (op in ("sum", "any") and first.number == 0):
            return self.constant(0, first.dtype, shape)
        if not reduced:
            return first * operands[1] if op == "contract" else first
        return self._loop_nest(op, attr, first.dtype, operands, reduced)

    def row(self, function: tuple[Any, ...], value: Value, dim: int, count: int) -> Value:
        """The first `count` indices that a function such as `argsort` gives for each row along `dim`."""
        rows = value.movedim(dim, -1).unsqueeze(-2)
        if rows.shape[-1] == 1 or not value.numel:
            return self.constant(0, torch.int64, (*rows.shape[:-2], count)).movedim(-1, dim)
        if len(rows.dims[-1]) > 1:
            rows = self.copy(rows)
        operands = broadcast([rows, self.iota([count, 1], [1, 0])])
        return self._loop_nest("row", function, torch.int64, operands, (rows.ndim - 1,)).squeeze([-1]).movedim(-1, dim)

    def _loop_nest(
        self, op: str, attr: Any, dtype: torch.dtype, operands: list[Value], reduced: tuple[int, ...]
    ) -> Value:
        ranks = _ranks(operands) if len(operands) > 1 else [()]
        order = sorted(range(len(operands)), key=ranks.__getitem__)
        directing = 0 if op == "row" else sum(operand.node.varies for operand in operands)
        plan = loops.plan(tuple(operands[position].dims for position in order), reduced, directing)
        if isinstance(plan, int):
            copied = [self.copy(value) if position == order[plan] else value for position, value in enumerate(operands)]
            return self._loop_nest(op, attr, dtype, copied, reduced)
        if op in COMMUTATIVE and len(operands) == 2 and ranks[0] == ranks[1]:  # as in x * x.T
            swapped = loops.plan((operands[1].dims, operands[0].dims), reduced, directing)
            if not isinstance(swapped, int) and swapped[:3] < plan[:3]:
                order, plan = [1, 0], swapped
        accesses = {
            position: Access(operands[position].node, operands[position].offset + address.offset, address.strides)
            for position, address in zip(order, plan.operands)
        }
        ordered = tuple(accesses[position] for position in (order if op in COMMUTATIVE else sorted(order)))
        node = self.node(op, attr, dtype, plan.sizes, plan.inner, ordered)
        return Value(self, node, plan.result_offset, plan.result_dims, dtype)

    def call(self, call: Uninterpreted, operands: Sequence[Value], shape: Sequence[int], dtype: torch.dtype) -> Value:
        accesses = tuple(Access(self.copy(operand).node, 0, ()) for operand in operands)
        return self._filled("call", call, dtype, shape, accesses)

    # Memory.

    def view(self, region: Region, shape: Sequence[int], dtype: torch.dtype) -> Value:
        elements = merge_contiguous(list(zip(region.box.sizes, region.box.strides)))
        return Value(self, region.node, region.box.offset, (elements,), dtype).reshape(shape).forwarded()

    def copy(self, value: Value) -> Value:
        """The same tensor, as the whole of some node's buffer."""
        if value.is_whole or not value.numel:
            return value
        source = value.region.box
        access = Access(value.node, source.offset, source.strides)
        node = self.node("copy", None, value.node.dtype, source.sizes, (), (access,))
        return Value(self, node, 0, loops.dims_of(value.shape, contiguous_strides(value.shape)), value.dtype)

    def overwrite(self, base: Value, writes: Sequence[tuple[Value, Sequence[int], int]]) -> Value:
        """`base` after `as_strided_scatter` of each (value, strides, offset), were it contiguous.

        While a loop writes, overlays are merged only with those of a like size, so that it takes no quadratic time.
        """
        if not base.numel:
            return base
        whole, upper = _piece(base, contiguous_strides(base.shape), 0), [_piece(*own) for own in writes if own[0].numel]
        lower = [whole]
        while (below := _overlay_in(lower[0], base.numel)) is not None:
            if self.expects_more_writes and len(below.operands) > max(_FEW_PIECES, 2 * (len(lower) + len(upper))):
                break
            lower = [*zip(below.attr, below.operands), *lower[1:]]
        pieces = _stacked(lower[:1], [*lower[1:], *upper])
        boxes = [box for box, _ in pieces[1:]]
        is_covered = sum(box.numel for box in boxes) == base.numel
        has_many = len(boxes) > 2 * _FEW_PIECES and not self.expects_more_writes
        if (is_covered or has_many) and are_all_disjoint(boxes):
            pieces = pieces[: not is_covered] + (joined_pieces(pieces[1:]) if has_many else pieces[1:])
        places, operands = zip(*pieces)
        return self._filled("overlay", places, base.dtype, base.shape, operands).forwarded()

    def use_as_index(self, indices: Value, low: int, high: int, ignored: int | None = None) -> None:
        is_known = indices.number is not None and low <= indices.number < high
        is_known |= indices.node.op == "row" and low <= 0 and indices.node.inner[0] <= high
        if indices.numel and not is_known and self.origin is not None:
            self.index_uses.append(IndexUse(indices.region, low, high, ignored, self.origin))


def _ranks(operands: Sequence[Value]) -> list[tuple[Any, ...]]:
    """The operand that decides the order of loops comes first: the largest that depends on a variable.

    Where that leaves a choice of layout, the last few ops count before the label, so that all layers choose alike.
    """
    sizes = [(not value.node.varies, -_touched(value.dims)) for value in operands]
    has_a_choice = len(set(zip(sizes, (value.dims for value in operands)))) > len(set(sizes))
    return [
        (*size, _outline(value.node, _OUTLINED) if has_a_choice else (), value.node.label, value.offset)
        for size, value in zip(sizes, operands)
    ]


def _outline(node: Nest, depth: int) -> tuple[Any, ...]:
    operands = node.operands if depth and len(node.operands) <= _OUTLINED else ()
    return node.op, node.sizes, node.inner, sorted([_outline(operand.node, depth - 1) for operand in operands])


@functools.lru_cache(maxsize=1 << 14)
def _touched(dims: loops.Dims) -> int:
    return math.prod(size for dim in dims for size, stride in dim if stride)


def _piece(value: Value, strides: Sequence[int], offset: int) -> tuple[Box, Access]:
    sizes, written, read = _loops_of_a_piece(loops.dims_of(value.shape, strides), value.dims)
    return Box(offset, sizes, written), Access(value.node, value.offset, read)


@functools.lru_cache(maxsize=1 << 12)
def _loops_of_a_piece(target: loops.Dims, source: loops.Dims) -> tuple[tuple[int, ...], ...]:
    found = loops.common_loops([target, source])
    assert not isinstance(found, int), "a dimension with one factor can be split to suit any other"
    merged = loops.merged_loops(sorted(found, key=lambda loop: loop.strides, reverse=True))
    return tuple(loop.size for loop in merged), *(tuple(loop.strides[side] for loop in merged) for side in (0, 1))


def _overlay_in(piece: tuple[Box, Access], numel: int) -> Nest | None:
    """The overlay that the piece is, if it is the whole of one, in order, and fills a buffer of that size."""
    box, (node, offset, strides) = piece
    is_whole = node.numel == box.numel == numel and not offset and strides == box.strides == (1,)
    return node if node.op == "overlay" and is_whole else None


def _stacked(lower: list[tuple[Box, Access]], upper: list[tuple[Box, Access]]) -> list[tuple[Box, Access]]:
    """Drop what each new piece hides, and keep pieces that do not overlap in the order of their offsets."""
    pieces = lower + upper
    boxes = [box for box, _ in pieces]
    if len(lower) == 1 and len(upper) > _FEW_PIECES and are_all_disjoint(boxes[1:]):
        return lower + sorted(upper, key=lambda piece: piece[0])
    overlaps, order, hidden = Overlaps(boxes), list(range(len(lower))), set[int]()
    for number, box in enumerate(boxes[len(lower) :], len(lower)):
        near = {old for old in overlaps.near(box) if old < number and old not in hidden}
        if covered := {old for old in near if boxes[old] == box or type(locate(boxes[old], box)) is tuple}:
            hidden |= covered
            order = [old for old in order if old not in covered]
        place = len(order)
        while place and boxes[old := order[place - 1]] > box and (old not in near or are_disjoint(boxes[old], box)):
            place -= 1
        order.insert(place, number)
    return [pieces[number] for number in order]


def are_all_disjoint(boxes: Sequence[Box]) -> bool:
    overlaps = Overlaps(boxes)
    return all(
        are_disjoint(box, boxes[other])
        for number, box in enumerate(boxes)
        for other in overlaps.near(box)
        if other < number
    )
