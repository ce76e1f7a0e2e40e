"""From loop nests to blocks. Each box of a result is pulled through the graph with affine indices, so views vanish."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from structeq.index.strided import Affine, Box, Split, compose, locate
from structeq.ir.graph import Table, Variable, contiguous_strides
from structeq.ir.intervals import ANY, UNIT, Interval
from structeq.logic import extremes
from structeq.logic.blocks import BOOLEAN, INTEGER, Block, Ref, Traits, renamed
from structeq.logic.budgets import BUDGETS, Budget
from structeq.logic.cuts import Cutter
from structeq.logic.domains import Domains
from structeq.logic.infinities import Extended
from structeq.logic.literals import Literals
from structeq.logic.products import Products
from structeq.logic.real_ops import RealOps, traits_of
from structeq.normalise.loops import split_into_rows
from structeq.normalise.nest import Access, Nest, Region
from structeq.runtime import private

Lowered = Extended | Split
Candidate = tuple[Box, Extended]  # some positions in a row, and the values there
Task = Generator[tuple[Nest, Box], Lowered, Lowered]


class TooManyBlocks(Exception):
    """The programs view some tensor in ways that only a great many small pieces have in common."""

    def __init__(self, node: Nest, budget: Budget) -> None:
        self.node, self.budget = node, budget


def split(box: Box, how: Split) -> list[Box]:
    if how.into_rows:
        return [split_into_rows(box, how.axis, how.at)]
    size, stride = box.sizes[how.axis], box.strides[how.axis]
    return [
        _narrowed(box, how.axis, start * stride, length) for start, length in ((0, how.at), (how.at, size - how.at))
    ]


def _narrowed(box: Box, axis: int, shift: int, length: int) -> Box:
    before, after = box.sizes[:axis], box.sizes[axis + 1 :]
    if length > 1:
        return Box(box.offset + shift, (*before, length, *after), box.strides)
    return Box(box.offset + shift, before + after, box.strides[:axis] + box.strides[axis + 1 :])


class _Request(NamedTuple):
    """A box in canonical form, and for each of its indices the asker's."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    names: tuple[int, ...]


@functools.lru_cache(maxsize=1 << 14)
def _request(sizes: tuple[int, ...], strides: tuple[int, ...]) -> _Request:
    names = sorted(
        (var for var, stride in enumerate(strides) if stride), key=lambda var: (-abs(strides[var]), sizes[var])
    )
    return _Request(tuple(sizes[var] for var in names), tuple(strides[var] for var in names), tuple(names))


@functools.lru_cache(maxsize=1 << 16)
def _address(
    coordinates: tuple[Affine, ...], offset: int, strides: tuple[int, ...], sizes: tuple[int, ...]
) -> tuple[Box, tuple[int, ...]]:
    address = compose(coordinates, offset, strides, len(sizes))
    request = _request(sizes, address.strides)
    return Box(address.offset, request.sizes, request.strides), request.names


class Lowering:
    def __init__(
        self,
        real_ops: RealOps,
        cutter: Cutter,
        same: Callable[[Nest], Nest],
        literals: Literals,
        domains: Domains,
        size: int,
    ) -> None:
        self.blocks, self.real_ops = real_ops.blocks, real_ops
        self._infinities = self.real_ops.infinities
        self._products = Products(self._infinities)
        self._cutter, self._same, self._literals, self._domains = cutter, same, literals, domains
        self.done: dict[tuple[Nest, Box], Lowered] = {}
        self._calls: dict[Nest, tuple[Ref, tuple[object, ...]]] = {}
        self.rankings: list[tuple[Block, Nest, tuple[object, ...]]] = []  # with the rising functions that were dropped
        self.most_pieces = 0  # of one reduction
        self._limit = BUDGETS.blocks._replace(amount=max(BUDGETS.blocks_per_node * size, BUDGETS.blocks.amount))

    def regions(self, *regions: Region) -> list[list[Extended]]:
        return [values for _, values in self.pieces(*regions)]

    def pieces(self, *regions: Region) -> list[tuple[Box, list[Extended]]]:
        """Regions of one size, cut into the same boxes of positions: each box, and its value in each region."""
        if not regions[0].box.numel:
            return []
        pending, pieces = self._cutter.cut_of_result(regions[0]).boxes(regions[0].box.numel)[::-1], []
        while pending:
            box = pending.pop()
            values = [self._run(self._in_region(region, box)) for region in regions]
            if how := next((value for value in values if isinstance(value, Split)), None):
                pending += reversed(split(box, how))
            else:
                pieces.append((box, [self._infinities.canonical(v) for v in values if isinstance(v, Extended)]))
            if len(pending) + len(pieces) > BUDGETS.pieces.amount:
                raise TooManyBlocks(regions[-1].node, BUDGETS.pieces)
        return pieces

    def _in_region(self, region: Region, box: Box) -> Task:
        coordinates = locate(box, Box(0, region.box.sizes, contiguous_strides(region.box.sizes)))
        assert coordinates is not None
        if isinstance(coordinates, Split):
            return coordinates
        return (
            yield from self._read(Access(region.node, region.box.offset, region.box.strides), coordinates, box.sizes)
        )

    def _run(self, root: Task) -> Lowered:
        """Graphs are deeper than Python's stack, so each step is a generator that yields what it needs."""
        stack: list[tuple[tuple[Nest, Box] | None, Task]] = [(None, root)]
        answer: Lowered | None = None
        while True:
            key, task = stack[-1]
            try:
                needed = task.send(answer)  # type: ignore[arg-type]
            except StopIteration as finished:
                answer = finished.value
                if key is None:
                    return finished.value  # type: ignore[no-any-return]
                self.done[key] = finished.value
                stack.pop()
                if len(self.done) > self._limit.amount:
                    raise TooManyBlocks(key[0], self._limit) from None
            else:
                stack.append((needed, self._lower(*needed)))
                answer = None

    def _read(self, operand: Access, coordinates: tuple[Affine, ...], sizes: tuple[int, ...]) -> Task:
        box, names = _address(coordinates, operand.offset, operand.strides, sizes)
        key = (self._same(operand.node), box)
        answer = self.done.get(key) or (yield key)
        return answer._replace(axis=names[answer.axis]) if isinstance(answer, Split) else answer.renamed(names)

    def _lower(self, node: Nest, box: Box) -> Task:
        op = node.op
        if not node.operands and op != "call":
            return self._leaf(node, box)
        if op == "shift" and not self._literals.has_huge_constants:
            return self._infinities.real(self.blocks.zero)
        if op == "overlay":
            return (yield from self._overlay(node, box))
        if op == "call":
            return (yield from self._call(node, box))
        coordinates = locate(box, node.box)
        assert coordinates is not None
        if isinstance(coordinates, Split):
            return coordinates
        if node.inner:
            return (yield from self._reduction(node, coordinates, box.sizes))
        operands: list[Extended] = []
        for position, operand in enumerate(node.operands):
            if op == "where" and position and operands[0].finite == (self.blocks.zero, self.blocks.one)[position - 1]:
                operands.append(operands[0])  # the branch that is never taken may be uninitialised
                continue
            value = yield from self._read(operand, coordinates, box.sizes)
            if isinstance(value, Split):
                return value
            operands.append(value)
        return self.real_ops.apply(node, operands)

    def _overlay(self, node: Nest, box: Box) -> Task:
        for piece, operand in node.writes_near(box):
            coordinates = locate(box, piece)
            if isinstance(coordinates, Split):
                return coordinates
            if coordinates is not None:
                return (yield from self._read(operand, coordinates, box.sizes))
        raise AssertionError("an overlay's pieces cover it")

    def _reduction(self, node: Nest, coordinates: tuple[Affine, ...], sizes: tuple[int, ...]) -> Task:
        cuts = zip(self._cutter.cuts_of_inner_loops(node), node.inner, strict=True)
        combinations = itertools.product(*(cut.boxes(size) for cut, size in cuts))
        pending = list(itertools.islice(combinations, BUDGETS.pieces.amount + 1))[::-1]
        pieces: list[tuple[tuple[Box, ...], list[Extended], dict[int, int]]] = []
        while pending:
            if len(pending) + len(pieces) > BUDGETS.pieces.amount:
                raise TooManyBlocks(node, BUDGETS.pieces)
            boxes, operands = pending.pop(), []
            extended, all_sizes = _with_inner(coordinates, sizes, boxes)
            for operand in node.operands:
                value = yield from self._read(operand, extended, all_sizes)
                if isinstance(value, Split):
                    if value.axis < len(sizes):
                        return value
                    pending += reversed(_split_inner(boxes, value._replace(axis=value.axis - len(sizes))))
                    break
                operands.append(value)
            else:
                pieces.append((boxes, operands, dict(enumerate(all_sizes[len(sizes) :], len(sizes)))))
        self.most_pieces = max(self.most_pieces, len(pieces))
        if node.op == "row":
            return self._row(node, pieces, len(sizes))
        return self._combine(node, [(operands, bound) for _, operands, bound in pieces])

    def _combine(self, node: Nest, pieces: list[tuple[list[Extended], dict[int, int]]]) -> Extended:
        blocks, infinities = self.blocks, self._infinities
        if node.op == "prod":
            return self._products.of([(operands[0], bound) for operands, bound in pieces])
        if node.op == "logsumexp":
            return self.real_ops.log_sum_exp([(operands[0], bound) for operands, bound in pieces])
        if node.op == "max":
            return infinities.maximum([infinities.max(operands[0], bound) for operands, bound in pieces])
        if node.op == "any" and node.attr != "exclusive":
            return infinities.real(
                blocks.or_(*(blocks.reduce("any", None, [v.finite], bound) for (v,), bound in pieces))
            )
        sums = [
            infinities.real(blocks.reduce("sum", None, [value.finite for value in operands], bound))
            if all(map(infinities.is_finite, operands))
            else infinities.sum(functools.reduce(infinities.mul, operands), bound)
            for operands, bound in pieces
        ]
        for total in sums:
            extremes.note_attained_maximum(blocks, total.finite)
        return self.real_ops.wrapped(infinities.add(sums), node.dtype)

    def _row(
        self, node: Nest, pieces: list[tuple[tuple[Box, ...], list[Extended], dict[int, int]]], rank: int
    ) -> Extended:
        candidates = [(boxes[0], operands[0]) for boxes, operands, _ in pieces]
        position = pieces[0][1][1].finite
        if node.attr != ("argmax",):
            return self._ranking(node, candidates, position, rank)
        tiles = _in_tiles(candidates, self._cutter.tiles_of_row(node))
        if len(tiles) < 2 or any(_may_be_nan(value) for _, value in candidates):  # which wins, but is never greater
            return self._argmax(node, candidates, position, rank)
        blocks, infinities = self.blocks, self._infinities
        best, index = Extended(blocks.zero, blocks.one, blocks.zero), blocks.zero
        for start, tile in tiles.items():  # a later tile wins only if it is greater, so the first of equals stays
            top = infinities.maximum([infinities.max(value, dict(enumerate(box.sizes, rank))) for box, value in tile])
            own = blocks.add(self._argmax(node, tile, position, rank).finite, blocks.number(start))
            index = blocks.where(infinities.compare("gt", top, best), own, index)
            best = infinities.maximum([best, top])
        return infinities.real(index)

    def _argmax(self, node: Nest, candidates: list[Candidate], position: Ref, rank: int) -> Extended:
        """Padding with -inf never wins, unless it comes first and nothing need be greater."""
        has_a_number = any(self._is_an_ordinary_number(value) for _, value in candidates)
        kept = [(box, v) for box, v in candidates if not (self._is_padding(v) and (has_a_number or box.bounds[0]))]
        if len(kept) == 1 and not kept[0][0].sizes and not _may_be_nan(kept[0][1]):
            return self._infinities.real(self.blocks.number(kept[0][0].offset))
        return self._ranking(node, kept, position, rank)

    def _ranking(self, node: Nest, candidates: list[Candidate], position: Ref, rank: int) -> Extended:
        ranked, dropped = self._ranked_alike(candidates, rank)
        layout, parts = self._whole_operands(ranked, rank)
        traits = Traits(INTEGER, Interval(0, max(box.bounds[1] for box, _ in candidates)))
        bound = [var for _, args in parts for var in args if var >= rank]
        order = self.blocks.make("row", (node.attr, layout, traits), [position, *parts], bound)
        self.rankings.append((order[0], node, dropped))
        return self._infinities.real(order)

    def _ranked_alike(self, pieces: list[Candidate], rank: int) -> tuple[list[Candidate], tuple[object, ...]]:
        """A row's order survives a rising function, so the probabilities of a softmax rank as its logits do.

        Also returns the functions that it looked beneath.
        """
        dropped = []
        while all(self._is_an_ordinary_number(value) for _, value in pieces):
            peeled = [_under_rising_function(value.finite, rank) for _, value in pieces]
            if any(own is None or peeled[0] is None or own[0] != peeled[0][0] for own in peeled):
                break
            outermost = pieces[0][1].finite[0]
            dropped.append(outermost.attr or outermost.op)
            pieces = [(box, self._infinities.real(own[1])) for (box, _), own in zip(pieces, peeled) if own]
        return pieces, tuple(dropped)

    def _is_an_ordinary_number(self, value: Extended) -> bool:
        return self._infinities.is_finite(value) and not _may_be_nan(value)

    def _is_padding(self, value: Extended) -> bool:
        return value.minus == self.blocks.one and not value.finite[0].may_be_undefined

    def _whole_operands(
        self, pieces: Sequence[tuple[Box, Extended]], rank: int
    ) -> tuple[tuple[object, ...], list[Ref]]:
        """Each piece gets indices of its own, and an `affine` operand that says where its elements lie."""
        layout, parts, start = [], [], rank
        for box, value in pieces:
            names = [*range(rank), *range(start, start + len(box.sizes))]
            own = self._infinities.canonical(value).renamed(names)
            is_finite = self._infinities.is_finite(own)
            parts += [(self._affine(box)[0], tuple(names[rank:])), *(own[:1] if is_finite else own)]
            layout.append(is_finite)
            start += len(box.sizes)
        return tuple(layout), parts

    def _whole_call(self, node: Nest) -> Generator[tuple[Nest, Box], Lowered, tuple[Ref, tuple[object, ...]]]:
        pieces, counts = [], []
        for operand in node.operands:
            source = self._same(operand.node)
            pending = self._cutter.cut_of_buffer(source).boxes(source.numel)[::-1]
            while pending:
                piece = pending.pop()
                value = yield from self._read(
                    Access(source, 0, (1,)), (Affine(piece.offset, piece.strides),), piece.sizes
                )
                if isinstance(value, Split):
                    pending += reversed(split(piece, value))
                else:
                    pieces.append((piece, value))
                if len(pending) + len(pieces) > BUDGETS.pieces.amount:
                    raise TooManyBlocks(node, BUDGETS.pieces)
            counts.append(len(pieces))
        layout, parts = self._whole_operands(pieces, 0)
        bound = {var for _, args in parts for var in args}
        return self.blocks.make("call", (node.attr, tuple(counts), layout), parts, bound), layout

    def _call(self, node: Nest, box: Box) -> Task:
        if node not in self._calls:
            self._calls[node] = yield from self._whole_call(node)
        call, layout = self._calls[node]
        finite, minus, plus = (
            self.blocks.leaf("result", (part, box, traits), box.sizes, (call,))
            for part, traits in enumerate([traits_of(node.dtype), *[Traits(BOOLEAN, UNIT)] * 2])
        )
        if all(layout) or not node.dtype.is_floating_point:
            return self._infinities.real(finite)
        return Extended(finite, minus, self.blocks.and_(plus, self.blocks.not_(minus)))

    def _affine(self, box: Box) -> Ref:
        return (
            self.blocks.leaf("affine", (box.offset, box.strides), box.sizes)
            if box.sizes
            else self.blocks.number(box.offset)
        )

    def _leaf(self, node: Nest, box: Box) -> Extended:
        blocks, source = self.blocks, node.attr
        if node.op == "iota":
            return self._infinities.real(self._affine(box))
        if node.op == "const":
            return self._number(source[1])
        if node.op == "blank":
            unknown = blocks.leaf("leaf", (source, box, "value", traits_of(node.dtype)), box.sizes)
            return self._infinities.real(blocks.require("true", unknown, blocks.zero))
        traits, infinities, has_nan = traits_of(node.dtype), tuple[float, ...](), False
        if isinstance(source, Variable):
            traits, infinities = self._domains.traits(source, box, traits), source.infinities
            has_nan = source.holds_nan
        elif isinstance(source, Table) and not source.value.is_meta and not source.value.is_complex():
            with private.outside_modes():
                values = source.value.reshape(-1).contiguous().cpu()
                values = values.as_strided(
                    box.sizes, [abs(s) for s in box.strides], values.storage_offset() + box.bounds[0]
                )
                values = values.double() if values.is_floating_point() else values
                numbers = values[values == values]
                has_nan = numbers.numel() < values.numel()
                low, high = (numbers.min().item(), numbers.max().item()) if numbers.numel() else (math.nan, math.nan)
            if math.isnan(low) or (low == high and not has_nan):
                return self._number(low)
            traits, infinities = Traits(traits.kind, ANY if has_nan else Interval(+low, +high)), (low, high)
        finite = blocks.leaf("leaf", (source, box, "value", traits), box.sizes)
        finite[0].may_be_nan = has_nan
        if has_nan:
            is_a_number = blocks.leaf("leaf", (source, box, "is a number", Traits(BOOLEAN, UNIT)), box.sizes)
            finite = blocks.require("true", finite, is_a_number)
        minus, plus = (
            blocks.leaf("leaf", (source, box, end, Traits(BOOLEAN, UNIT)), box.sizes)
            if end in infinities
            else blocks.zero
            for end in (-math.inf, math.inf)
        )
        return Extended(finite, minus, blocks.and_(plus, blocks.not_(minus)))

    def _number(self, value: float) -> Extended:
        if not isinstance(value, float):
            return self._infinities.real(self.blocks.number(int(value)))
        return self.real_ops.literal(
            value, self.blocks.constant(self._literals[value]) if math.isfinite(value) else self.blocks.zero
        )


def _may_be_nan(value: Extended) -> bool:
    return value.finite[0].may_be_nan or value.finite[0].may_be_undefined


def _in_tiles(candidates: list[Candidate], edges: list[int]) -> dict[int, list[Candidate]]:
    """By the start of each tile, in rising order, its part of the row. Nothing, if a box lies across an edge."""
    starts, tiles = sorted({0, *edges}), dict[int, list[Candidate]]()
    for box, value in sorted(candidates, key=lambda candidate: candidate[0].bounds):
        first, last = (starts[bisect.bisect_right(starts, end) - 1] for end in box.bounds)
        if first != last:
            return {}
        tiles.setdefault(first, []).append((box._replace(offset=box.offset - first), value))
    return tiles


def _under_rising_function(value: Ref, rank: int) -> tuple[object, Ref] | None:
    """The function, and its argument. Indices from `rank` on run along the row. An added mask would make ties."""
    block = value[0]
    operands = [renamed(operand, value[1]) for operand in block.operands if not block.inner]
    moving = [operand for operand in operands if any(var >= rank for var in operand[1])]
    fixed = [operand for operand in operands if operand not in moving]
    is_rising = (
        block.op == "add"
        or (block.op == "mul" and all(factor.range.is_positive for factor, _ in fixed))
        or (block.op == "fn" and block.attr in ("exp", "log", "sigmoid", "tanh"))
    )
    return (
        ((block.op, block.attr, fixed), moving[0]) if is_rising and len(moving) == 1 and not block.may_be_huge else None
    )


@functools.lru_cache(maxsize=1 << 14)
def _with_inner(
    coordinates: tuple[Affine, ...], sizes: tuple[int, ...], boxes: tuple[Box, ...]
) -> tuple[tuple[Affine, ...], tuple[int, ...]]:
    """The coordinates of a reduction's outer and inner loops, over the asker's indices and then the boxes'."""
    count = sum(len(box.sizes) for box in boxes)
    extended = [Affine(outer.offset, outer.strides + (0,) * count) for outer in coordinates]
    for box in boxes:
        count -= len(box.sizes)
        extended.append(Affine(box.offset, (0,) * len(sizes) + box.strides + (0,) * count))
        sizes += box.sizes
    return tuple(extended), sizes


def _split_inner(boxes: tuple[Box, ...], how: Split) -> list[tuple[Box, ...]]:
    for position, box in enumerate(boxes):
        if how.axis < len(box.sizes):
            return [(*boxes[:position], piece, *boxes[position + 1 :]) for piece in split(box, how)]
        how = how._replace(axis=how.axis - len(box.sizes))
    raise AssertionError("the index belongs to one of the boxes")
