"""Choosing where to split each loop, so that both programs fall into the same blocks.

One union-find relates the axes of both graphs. An axis is a leaf, a product of rows and columns, or a concatenation.
Reshapes factor axes, slices cut them, and unifying two axes refines each by the other. Any split is sound, so nothing
here is trusted: a relation that cannot be met is dropped, and lowering makes the splits that it must.

A loop over tiles nests concatenations as deep as it is long, so no walk recurses through those without a bound.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from structeq.index.strided import Box
from structeq.logic.cuts import Cut
from structeq.normalise.nest import Nest, Region
from structeq.search.directions import backward_loops

_THIN = 16  # a piece this small, cut off a leaf
_MAX_THIN_PIECES = 40  # for one relation: a tensor added to its own shift would be cut into single elements
_MAX_THIN_INDEX_PIECES = 6  # labels that are shifted tokens need no relation to them at all
_MAX_DEPTH = 256  # of one unification: a tensor added to its own shift nests once for each piece
_MAX_GROUPED_DEPTH = 24  # below that, concatenations are unified piece by piece, however they are grouped


class _GiveUp(Exception):
    pass


class Axis:
    __slots__ = ("is_product", "link", "parts", "size")

    def __init__(self, size: int, parts: Sequence[Axis] = (), is_product: bool = False) -> None:
        self.size, self.parts, self.is_product = size, tuple(parts), is_product
        self.link: Axis | None = None

    @property
    def is_joined(self) -> bool:
        return bool(self.parts) and not self.is_product


def _find(axis: Axis) -> Axis:
    while axis.link is not None:
        axis = axis.link
    return axis


def _product(parts: Iterable[Axis]) -> Axis:
    kept = [part for part in parts if part.size > 1]
    if not kept:
        return Axis(1)
    return functools.reduce(lambda low, high: Axis(high.size * low.size, (high, low), True), reversed(kept))


def _joined(parts: Sequence[Axis]) -> Axis:
    return parts[0] if len(parts) == 1 else Axis(sum(part.size for part in parts), parts)


def _pieces(axis: Axis) -> Iterator[Axis]:
    """The leaves and products that lie end to end in the axis."""
    pending = [axis]
    while pending:
        axis = _find(pending.pop())
        if axis.is_joined:
            pending += reversed(axis.parts)
        else:
            yield axis


def _part_at(axis: Axis, at: int) -> tuple[int, int]:
    """Which part of a concatenation holds a position, and where in that part it lies."""
    for number, part in enumerate(axis.parts):
        if at < part.size:
            return number, at
        at -= part.size
    raise AssertionError("the position lies outside the axis")


def _edges(axis: Axis) -> set[int]:
    """Where the axis begins, ends and has been cut, not counting cuts within rows."""
    edges, start = {axis.size}, 0
    for piece in _pieces(axis):
        inner = [edge * piece.parts[1].size for edge in _edges(piece.parts[0])] if piece.is_product else [0]
        edges.update(start + edge for edge in inner)
        start += piece.size
    return edges


def _start_of_rows(axis: Axis, offset: int, length: int, slack: int) -> int | None:
    """Rows that hold a strided slice may start up to `slack` before it. Choose rows that other slices have used."""
    edges = _edges(axis)
    starts = {offset, *edges, *(edge - length for edge in edges)}
    possible = (start for start in starts if 0 <= offset - start < slack and 0 <= start <= axis.size - length)
    return max(possible, key=lambda start: (len({start, start + length} & edges), start), default=None)


def _is_a_diagonal(length: int, size: int, stride: int) -> bool:
    return 1 < size < stride and length % (stride - 1) == 0 and length % stride != 0


class Axes:
    def __init__(
        self, nodes: Sequence[Nest], same: Callable[[Nest], Nest], pairs: Sequence[tuple[Region, Region]]
    ) -> None:
        """`same` maps a node to the one that stands for it, and `pairs` are results that are compared."""
        self._same, self._backward_loops = same, backward_loops(nodes, same)
        self._cuts: dict[Axis, Cut] = {}
        for ignores_margins in (False, True):
            self._ignores_margins = ignores_margins
            self._trail: list[tuple[Axis, tuple[Axis, ...], bool]] = []
            self._loops: dict[Nest, list[Axis]] = {}
            self._buffers: dict[Nest, Axis] = {}
            self._results: dict[Region, Axis] = {}
            self._paths: dict[Axis, list[tuple[Axis, int]]] = {}  # nested parts, and where each starts
            self._allowance, self._depth, self._shredded = 0, 0, False
            self._relate(nodes, pairs)
            if not self._shredded:
                break
        rows = [self._loops[node][-1] for node in nodes if node.op == "row" and node.attr == ("argmax",)]
        self._shortest_rows = {next(_pieces(row)): row.size for row in sorted(rows, key=lambda row: -row.size)}

    def cuts_of_inner_loops(self, node: Nest) -> list[Cut]:
        loops = enumerate(self._loops[node][len(node.sizes) :], len(node.sizes))
        cuts = [(self._as_cut(axis), (node, loop) in self._backward_loops) for loop, axis in loops]
        return [dataclasses.replace(cut, is_reversed=True) if runs_backwards else cut for cut, runs_backwards in cuts]

    def cut_of_buffer(self, node: Nest) -> Cut:
        return self._as_cut(self._buffers[node])

    def cut_of_result(self, region: Region) -> Cut:
        return self._as_cut(self._results.get(region) or Axis(region.box.numel))

    def tiles_of_row(self, node: Nest) -> list[int]:
        """Where the row of a shorter `argmax` begins or ends in this one."""
        row, edges, start = self._loops[node][-1], set[int](), 0
        for piece in _pieces(row):
            if (length := self._shortest_rows.get(piece, row.size)) < row.size:
                edges |= {start, start + length}
            start += piece.size
        return sorted(edge for edge in edges if 0 < edge < row.size)

    def factors_of(self, node: Nest, size: int) -> list[Axis]:
        """The axes whose product each row of that size is, from the outermost."""
        try:
            pending, factors = [self._factor(self._buffers[node], size)[1]], []
        except _GiveUp:
            return [Axis(size)]
        while pending:
            if (axis := _find(pending.pop())).is_product:
                pending += reversed(axis.parts)
            elif axis.size > 1:
                factors.append(axis)
        return factors

    def _as_cut(self, root: Axis) -> Cut:
        pending = [_find(root)]
        while pending:
            axis = pending.pop()
            if axis in self._cuts:
                continue
            parts = [_find(part) for part in axis.parts]
            if missing := [part for part in parts if part not in self._cuts]:
                pending += [axis, *missing]
            else:
                self._cuts[axis] = Cut(axis.size, tuple(self._cuts[part] for part in parts), axis.is_product)
        return self._cuts[_find(root)]

    # Relations.

    def _relate(self, nodes: Sequence[Nest], pairs: Sequence[tuple[Region, Region]]) -> None:
        calls: dict[object, Nest] = {}
        indices = []
        for node in nodes:  # a node's stand-in may be younger than its users
            loops = self._loops[node] = [Axis(size) for size in node.sizes + node.inner]
            self._buffers[node] = _product(loops[: len(node.sizes)])
        for node in nodes:
            if node.op == "call":
                self._attempt(
                    _MAX_THIN_PIECES, self._relate_calls, node, calls.setdefault(node.attr._replace(result=()), node)
                )
                self._attempt(
                    _MAX_THIN_PIECES,
                    self._unify,
                    self._buffers[node],
                    self._buffers[calls.setdefault((node.attr, node.numel), node)],
                )
                continue
            self._attempt(_MAX_THIN_PIECES, self._cut_at_threshold, node)
            for position, operand in enumerate(node.operands):
                if node.op == "overlay" and operand.node.op == "variable" and operand.node.attr.kind == "carried":
                    continue  # its trips are read at a shift, and would be cut into single ones
                if operand.node.op == "variable" and not operand.node.dtype.is_floating_point:
                    indices.append((node, position))
                elif operand.node.sizes or node.op == "overlay":
                    self._shredded |= not self._attempt(_MAX_THIN_PIECES, self._relate_operand, node, position)
        for pair in pairs:
            self._results[pair[0]] = self._results[pair[1]] = (
                self._results.get(pair[0]) or self._results.get(pair[1]) or Axis(pair[0].box.numel)
            )
            for region in pair:
                self._attempt(_MAX_THIN_PIECES, self._relate_result, region)
        for node, position in indices:
            is_whole = node.reads(position).canonical().numel == node.operands[position].node.numel
            self._attempt(
                _MAX_THIN_PIECES if is_whole else _MAX_THIN_INDEX_PIECES, self._relate_operand, node, position
            )

    def _attempt(self, allowance: int, relate: Callable[..., None], *args: object) -> bool:
        self._trail.clear()
        self._allowance, self._depth = allowance, 0
        try:
            relate(*args)
        except _GiveUp:
            self._paths.clear()
            for axis, parts, is_product in reversed(self._trail):
                axis.link, axis.parts, axis.is_product = None, parts, is_product
            return self._allowance >= 0
        return True

    def _relate_operand(self, node: Nest, position: int) -> None:
        loops = self._carve(self._buffers[node], node.attr[position]) if node.op == "overlay" else self._loops[node]
        source = self._same(node.operands[position].node)
        if source.sizes:
            for own, theirs in zip(loops, self._carve(self._buffers[source], node.reads(position), source.varies)):
                if own is not None and theirs is not None:
                    self._unify(own, theirs)

    def _relate_result(self, region: Region) -> None:
        node = self._same(region.node)
        axes = self._carve(self._buffers[node], region.box) if node.sizes else [None] * len(region.box.sizes)
        self._unify(self._results[region], _product(axis or Axis(size) for axis, size in zip(axes, region.box.sizes)))

    def _relate_calls(self, node: Nest, other: Nest) -> None:
        for own, theirs in zip(node.operands, other.operands):
            if own.node.numel == theirs.node.numel:
                self._unify(self._buffers[self._same(own.node)], self._buffers[self._same(theirs.node)])

    def _cut_at_threshold(self, node: Nest) -> None:
        """`arange(n) < k` means what a slice means."""
        operands = {operand.node.op: operand for operand in node.operands}
        if node.op not in ("gt", "ge", "eq") or len(node.sizes) != 1 or operands.keys() != {"iota", "const"}:
            return
        if operands["iota"].strides == (1,) and isinstance(threshold := operands["const"].node.attr[1], int):
            is_left = node.operands[0].node.op == "iota"
            steps = (0, 1) if node.op == "eq" else (int(is_left == (node.op == "gt")),)
            for cut in (threshold - operands["iota"].offset + step for step in steps):
                if 0 < cut < node.sizes[0]:
                    self._cut(self._loops[node][0], cut)

    def _carve(self, buffer: Axis, box: Box, follows_flips: bool = True) -> list[Axis | None]:
        """The part of the buffer's axis that each loop of the box walks along."""
        found: list[Axis | None] = [None] * len(box.sizes)
        order = sorted(
            (loop for loop, stride in enumerate(box.strides) if stride), key=lambda loop: -abs(box.strides[loop])
        )
        loops = [(box.sizes[loop], abs(box.strides[loop])) for loop in order]
        if len(loops) > 1 and not Box(0, *zip(*loops)).is_nested:
            return found
        walk = self._walk_diagonal if loops and _is_a_diagonal(buffer.size, *loops[-1]) else self._walk
        for loop, axis in zip(order, walk(buffer, box.bounds[0], loops)):
            if box.strides[loop] > 0:
                found[loop] = axis
            elif (
                follows_flips and axis.size <= _THIN
            ):  # a short flipped axis, such as a kernel's, is taken element by element
                found[loop] = singles = _joined([Axis(1) for _ in range(axis.size)])
                self._unify(axis, singles)
        return found

    def _walk_diagonal(self, axis: Axis, offset: int, loops: list[tuple[int, int]]) -> list[Axis]:
        """The last loop goes along rows and columns at once, so those are cut alike."""
        size, stride = loops[-1]
        *outer, rows, columns = self._walk(axis, offset, [*loops[:-1], (size, stride - 1), (size, 1)])
        self._unify(rows, columns)
        return [*outer, rows]

    def _walk(self, axis: Axis, offset: int, loops: list[tuple[int, int]]) -> list[Axis]:
        if not loops:
            self._slice(axis, offset, 1)
            return []
        (size, stride), rest = loops[0], loops[1:]
        reach = sum((count - 1) * step for count, step in rest)
        if axis.size % stride == 0 and offset % stride + reach < stride:
            if size * stride < axis.size and _find(axis).is_joined:
                # The other parts of a concatenation, such as flattened weights, may have rows of other lengths.
                return self._walk(self._slice(axis, offset - offset % stride, size * stride), offset % stride, loops)
            rows, columns = self._factor(axis, stride)
            return [self._slice(rows, offset // stride, size), *self._walk(columns, offset % stride, rest)]
        if (start := _start_of_rows(axis, offset, size * stride, stride - reach)) is not None:
            return self._walk(self._slice(axis, start, size * stride), offset - start, loops)
        body = (size - 1) * stride  # the last row is short, as in `x[::2]` on an odd length
        first, *inner = self._walk(self._slice(axis, offset, body), 0, [(size - 1, stride), *rest])
        for own, last in zip(inner, self._walk(self._slice(axis, offset + body, axis.size - offset - body), 0, rest)):
            self._unify(own, last)
        return [_joined([first, Axis(1)]), *inner]

    # The union-find.

    def _refine(self, axis: Axis, parts: Sequence[Axis], is_product: bool) -> None:
        self._trail.append((axis, axis.parts, axis.is_product))
        axis.parts, axis.is_product = tuple(parts), is_product

    def _slice(self, axis: Axis, start: int, length: int) -> Axis:
        axis, start = self._part_around(axis, start, length)
        if start:
            axis = self._cut(axis, start)[1]
        return self._cut(axis, length)[0] if length < axis.size else axis

    def _part_around(self, root: Axis, start: int, length: int) -> tuple[Axis, int]:
        """The innermost part that holds a slice, and where that starts in it.

        A loop's next tile lies near its last, so a long way down is remembered.
        """
        root = _find(root)
        path = self._paths.pop(root, [(root, 0)])
        while len(path) > 1 and not path[-1][1] <= start <= path[-1][1] + path[-1][0].size - length:
            path.pop()
        axis, at = path[-1][0], start - path[-1][1]
        while length < axis.size and (axis := _find(axis)).is_joined:
            number, within = _part_at(axis, at)
            if within + length > axis.parts[number].size:
                break
            axis, at = axis.parts[number], within
            path.append((axis, start - at))
        if len(path) > _MAX_GROUPED_DEPTH:
            self._paths[root] = path
        return axis, at

    def _cut(self, axis: Axis, at: int) -> tuple[Axis, Axis]:
        path = []
        while at and not (axis := _find(axis)).is_product:
            if not axis.parts:
                self._cut_leaf(axis, at)
            number, at = _part_at(axis, at)
            path.append((axis.parts, number))
            axis = axis.parts[number]
        left, right = ([piece] for piece in self._cut_product(axis, at)) if at else ([], [axis])
        for parts, number in reversed(path):
            left, right = [_joined([*parts[:number], *left])], [_joined([*right, *parts[number + 1 :]])]
        return left[0], right[0]

    def _cut_leaf(self, axis: Axis, at: int) -> None:
        if min(at, axis.size - at) <= _THIN:
            if self._ignores_margins and axis.size > 2 * _THIN:
                raise _GiveUp
            self._allowance -= 1
            if self._allowance < 0:
                raise _GiveUp
        self._refine(axis, (Axis(at), Axis(axis.size - at)), is_product=False)

    def _cut_product(self, axis: Axis, at: int) -> tuple[Axis, Axis]:
        rows, columns = axis.parts
        row, column = divmod(at, columns.size)
        before = [_product([self._slice(rows, 0, row), columns])] if row else []
        start = row + bool(column)
        after = [_product([self._slice(rows, start, rows.size - start), columns])] if start < rows.size else []
        left, right = ([part] for part in self._cut(columns, column)) if column else ([], [])
        return _joined(before + left), _joined(right + after)

    def _factor(self, axis: Axis, width: int) -> tuple[Axis, Axis]:
        """Rows, and columns of the given width."""
        axis = _find(axis)
        if width in (1, axis.size):
            return (axis, Axis(1)) if width == 1 else (Axis(1), axis)
        if not axis.parts:
            self._refine(axis, (Axis(axis.size // width), Axis(width)), is_product=True)
        if axis.is_product:
            rows, columns = axis.parts
            if columns.size % width == 0:
                upper, lower = self._factor(columns, width)
                return _product([rows, upper]), lower
            if width % columns.size == 0:
                upper, lower = self._factor(rows, width // columns.size)
                return upper, _product([lower, columns])
            if (common := math.gcd(width, columns.size)) > 1:
                upper, lower = self._factor(axis, common)
                top, middle = self._factor(upper, width // common)
                return top, _product([middle, lower])
            if axis.size // width > _MAX_THIN_PIECES:
                raise _GiveUp
            groups = [self._slice(axis, at, width) for at in range(0, axis.size, width)]  # 6 x 4 seen as 4 x 6
        else:
            groups = list(self._groups_of_rows(axis, width))
        factored = [self._factor(group, width) for group in groups]
        for _, columns in factored[1:]:
            self._unify(factored[0][1], columns)
        return _joined([rows for rows, _ in factored]), factored[0][1]

    def _groups_of_rows(self, axis: Axis, width: int) -> Iterator[Axis]:
        """Slices of a concatenation, each of which is a single row, or whole rows of one leaf or product."""
        pending = [axis]
        while pending:
            axis = _find(pending.pop())
            if axis.size == width or not axis.is_joined:
                yield axis
                continue
            inner = itertools.accumulate(part.size for part in axis.parts)
            edges = sorted({0, *(rounded * width for edge in inner for rounded in (edge // width, -(-edge // width)))})
            pending += reversed([self._slice(axis, start, end - start) for start, end in itertools.pairwise(edges)])

    def _unify(self, first: Axis, second: Axis) -> None:
        first, second = _find(first), _find(second)
        if first is second or first.size == 1:
            return
        if first.parts and (not second.parts or (second.is_product and not first.is_product)):
            first, second = second, first
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise _GiveUp
        if first.parts and second.is_product:
            for own, theirs in zip(self._factor(first, second.parts[1].size), second.parts):
                self._unify(own, theirs)
        elif first.parts:
            start = 0
            for part in second.parts if self._depth <= _MAX_GROUPED_DEPTH else list(_pieces(second)):
                self._unify(self._slice(first, start, part.size), part)
                start += part.size
        self._depth -= 1
        first, second = _find(first), _find(second)
        if first is not second and not (first.is_product and not second.is_product):
            self._trail.append((first, first.parts, first.is_product))
            first.link = second
