"""Following sorted rows through the ops that treat all rows alike, as far as an op that undoes the order or ignores it.

A tensor whose rows are sorted has a twin with the same rows unsorted: `tensor[i] == twin[order[i]]`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from structeq.ir.dimensions import Dimensions, dimensions_of_a_node
from structeq.ir.graph import Node, completes, map_nodes, op_names
from structeq.ir.integers import Integers
from structeq.ir.integers.analysis import is_integral
from structeq.ir.integers.ranges import fits
from structeq.ir.moves import only_selects
from structeq.normalise.routing.making import made
from structeq.runtime import private
from structeq.runtime.source import Site

_SHAPED_LIKE = op_names("zeros_like ones_like full_like new_zeros new_ones new_full")
_UNIFORM = _SHAPED_LIKE | op_names("zeros ones full empty empty_strided")
_MAX_DEPTH = 8  # at which a tensor is seen to have equal rows


class Sorting(NamedTuple):
    number: int  # of the sort's value
    length: int


Permutation = tuple[Sorting, ...]
"""Of an axis that is made of several stretches, each of which is sorted by itself."""

Axes = Mapping[int, Permutation]


class Twin(NamedTuple):
    node: Node
    axes: Sequence[Axes]  # for each of its results


class Inverted(NamedTuple):
    """The places to which a sort moves the rows with these numbers."""

    permutation: Permutation
    rows: Node


class Permutations:
    def __init__(self, integers: Integers) -> None:
        self._integers = integers
        self._positions = functools.cache(lambda length: made(Site(), torch.arange, length))
        self._twins: dict[Node, Twin] = {}
        self._inverted: dict[Node, Inverted] = {}
        self.with_fixed_indices: set[Node] = set()  # twins whose indices came from data before

    def without_order(self, node: Node) -> Node:
        """An equal node that needs no sort, or else the node itself."""
        is_a_sort = node.name == "sort" and node.op is not operator.getitem
        if is_a_sort and len(node.inputs[0].meta.shape) == 1 and is_integral(node.inputs[0]) and node.varies:
            self._start(node)
        elif any(operand in self._twins or operand in self._inverted for operand in node.inputs):
            return self._follow(node) or node
        self._note_an_inverse(node)
        return node

    def _start(self, sort: Node) -> None:
        (key,), number = sort.inputs, self._integers.numbering.of(sort)
        if key.meta.numel < 2 or self._order_in(key):
            return
        self._twins[sort] = Twin(sort, [{0: (Sorting(number, key.meta.numel),)}] * 2)

    def _order_in(self, node: Node) -> Permutation | None:
        """The one whose indices the node holds."""
        twin = self._twins.get(node)
        return (
            twin.axes[0].get(0) if twin and len(node.meta.shape) == 1 and self._integers.counts_up(twin.node) else None
        )

    def _follow(self, node: Node) -> Node | None:
        source = node.inputs[0]
        if node.op is operator.getitem:
            return self._result(node, self._twins[source])
        if node.op is completes:
            if source in self._inverted and source.name.startswith(("index_put", "index_copy", "scatter")):
                return made(node.site, lambda: torch.ones((), dtype=torch.bool))
            twin = self._twins.get(source)
            return twin and _with_operands(node, [twin.node])
        if node.name in _SHAPED_LIKE:
            return _with_operands(node, [self._twins[source].node]) if source in self._twins else None
        if (inverted := self._inverted.get(source)) and self._keeps_indices(node):
            self._inverted[node] = inverted._replace(rows=_with_operands(node, [inverted.rows]))
            return None
        if node.name in ("cat", "slice") and self._joins_or_parts(node):
            return None
        if (dimensions := dimensions_of_a_node(node)) is None or self._inverts(node, dimensions):
            return None
        return self._with_twins(node, dimensions)

    def _result(self, node: Node, twin: Twin) -> Node | None:
        (call, position), axes = node.args, twin.axes[min(node.args[1], len(twin.axes) - 1)]
        own = (
            (call.inputs[0], self._positions(node.meta.numel))[position]
            if twin.node is call
            else _with_operands(node, [twin.node])
        )
        if not axes:
            return own
        self._twins[node] = Twin(own, [axes])
        return None

    def _joins_or_parts(self, node: Node) -> bool:
        """Whole stretches of a sorted axis."""
        dim, axes = (*node.args, 0)[1] % len(node.meta.shape), list(map(self._axes_of, node.inputs))
        if not all(own.keys() == {dim} for own in axes):
            return False
        stretches = tuple(stretch for own in axes for stretch in own[dim])
        if node.name == "slice":
            ends = [0, *itertools.accumulate(stretch.length for stretch in stretches)]
            taken = range(ends[-1])[slice(*node.args[2:], *[None] * (5 - len(node.args)))]
            if not taken or taken.step != 1 or taken.start not in ends or taken.stop not in ends:
                return False
            stretches = stretches[ends.index(taken.start) : ends.index(taken.stop)]
        twin = _with_operands(node, [self._twins[operand].node for operand in node.inputs])
        self._twins[node] = Twin(twin, [{dim: stretches}])
        return True

    def _keeps_indices(self, node: Node) -> bool:
        is_exact = node.name == "_to_copy" and is_integral(node)
        return only_selects(node) or (is_exact and fits(self._integers.range_of(node.inputs[0]), node.meta.dtype))

    def _inverts(self, node: Node, dimensions: Dimensions) -> bool:
        """As `inverse[order] = arange(n)` does."""
        if not dimensions.overwrites or len(node.inputs) != 3 or not is_integral(node):
            return False
        base, order, source = node.inputs
        permutation = self._order_in(order)
        if (
            permutation
            and base.meta.shape == source.meta.shape == order.meta.shape
            and self._integers.counts_up(source)
        ):
            if source.meta.dtype == node.meta.dtype:
                self._inverted[node] = Inverted(permutation, source)
            return True
        return False

    def _note_an_inverse(self, node: Node) -> None:
        """As `order.argsort()` is."""
        call = node.inputs[0] if node.op is operator.getitem and node.args[1] == 1 else None
        if call is None or call.name != "sort" or any(call.args[2:]) or call.kwargs.get("descending"):
            return
        if permutation := self._order_in(call.inputs[0]):
            self._inverted[node] = Inverted(permutation, self._positions(node.meta.numel))

    def _with_twins(self, node: Node, dimensions: Dimensions) -> Node | None:
        operands, labels = list(node.inputs), [list(own) for own in dimensions.operands]
        results = [list(own) for own in dimensions.results]
        sorted_by: dict[int | None, Permutation] = {}
        writes = bool(dimensions.neutrals) or dimensions.overwrites
        for position, dim in dimensions.indices.items():  # the row at `inverse[j]` is the twin's at `j`
            inverted, x = self._inverted.get(operands[position]), operands[0]
            if inverted is None or "nll" in node.name or _length_of(inverted.permutation) != x.meta.shape[dim]:
                continue
            if self._axes_of(x).get(dim) == inverted.permutation or (writes and self._is_uniform(x, dim)):
                operands[position], labels[0][dim], sorted_by[-1 - dim] = inverted.rows, -1 - dim, inverted.permutation
                results = labels[:1] if writes else results
        unsorted: list[Axes] = []
        for position, operand in enumerate(operands):
            axes = self._axes_of(operand)
            unsorted.append(axes := {} if any(labels[position][axis] is None for axis in axes) else axes)
            if any(sorted_by.setdefault(labels[position][axis], own) != own for axis, own in axes.items()):
                return None
        for operand, own, axes in zip(operands, labels, unsorted):
            if any(
                label in sorted_by and axis not in axes and not self._is_uniform(operand, axis)
                for axis, label in enumerate(own)
            ):
                return None
        if not sorted_by:
            return None
        operands = [self._twins[operand].node if axes else operand for operand, axes in zip(operands, unsorted)]
        if dimensions.overwrites and dimensions.reduced & sorted_by.keys() and not self._differ(operands, dimensions):
            return None
        twin = _with_operands(node, operands)
        if dimensions.indices and not any(operands[position].varies for position in dimensions.indices):
            twin = self._with_one_index(twin, dimensions)
        axes_of_results = [
            {axis: sorted_by[label] for axis, label in enumerate(own) if label in sorted_by} for own in results
        ]
        if not any(axes_of_results):
            return twin
        self._twins[node] = Twin(twin, axes_of_results)
        return None

    def _axes_of(self, node: Node) -> Axes:
        return self._twins[node].axes[0] if node in self._twins else {}

    def _is_uniform(self, node: Node, axis: int, depth: int = 0) -> bool:
        """Whether all its rows along the axis are equal."""
        if node.meta.shape[axis] == 1 or node.name in _UNIFORM:
            return True
        if (value := self._integers.value_of(node)) is not None:
            with private.outside_modes():
                return bool((value == value.narrow(axis, 0, 1)).all())
        if depth == _MAX_DEPTH or not isinstance(node.op, private.Op) or not (dimensions := dimensions_of_a_node(node)):
            return False
        label = dimensions.results[0][axis]
        places = ((operand, own.index(label)) for operand, own in zip(node.inputs, dimensions.operands) if label in own)
        return label is not None and all(self._is_uniform(*place, depth + 1) for place in places)

    def _differ(self, operands: Sequence[Node], dimensions: Dimensions) -> bool:
        """Whether no two rows are written to one place."""
        indices = [self._integers.value_of(operands[position]) for position in dimensions.indices]
        known = [index for index in indices if index is not None]
        with private.outside_modes():
            if len(known) < len(indices) or any((index < 0).any() for index in known):
                return False
            places = torch.stack([index.reshape(-1) for index in torch.broadcast_tensors(*known)], 1)
            return len(places.unique(dim=0)) == len(places)

    def _with_one_index(self, node: Node, dimensions: Dimensions) -> Node:
        """Fixed indices into dimensions that are neighbours, as one. That can be read as views."""
        dims, x = list(dimensions.indices.values()), node.inputs[0]
        indices = [node.inputs[position] for position in dimensions.indices]
        if len(dims) == 1 or dims[-1] - dims[0] >= len(dims) or any(self._integers.range_of(i)[0] < 0 for i in indices):
            self.with_fixed_indices.add(node)
            return node
        if any(self._integers.range_of(index)[1] >= x.meta.shape[dim] for index, dim in zip(indices, dims)):
            return node

        def flat(*parts: torch.Tensor) -> torch.Tensor:
            total = parts[0].long()
            for part, dim in zip(parts[1:], dims[1:]):
                total = total * x.meta.shape[dim] + part
            return total

        merged, index = made(node.site, lambda own: own.flatten(dims[0], dims[-1]), x), made(node.site, flat, *indices)
        meta = node.meta if node.name == "index" else merged.meta
        result = Node(node.op, (merged, [*[None] * dims[0], index], *node.args[2:]), node.kwargs, meta, node.site)
        self.with_fixed_indices.add(result)
        return made(node.site, lambda own: own.reshape(node.meta.shape), result)


def _length_of(permutation: Permutation) -> int:
    return sum(stretch.length for stretch in permutation)


def _with_operands(node: Node, operands: Sequence[Node]) -> Node:
    remaining: Iterator[Node] = itertools.chain(operands, node.inputs[len(operands) :])
    args, kwargs = map_nodes((node.args, node.kwargs), lambda _: next(remaining))
    return Node(node.op, args, kwargs, node.meta, node.site)
