"""Reading a constructor's ops: which initial values are alike, and how a tensor was put together from them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from structeq.ir.evaluate import UNINITIALISED, constant_value, elements_in
from structeq.ir.graph import Arrival, Draw, Meta, Node, Table, ancestors, digest_of, map_nodes, op_names
from structeq.ir.moves import only_rearranges
from structeq.programs.moves import Move, Source
from structeq.runtime import private
from structeq.tracing.draws import Draws, takes_template
from structeq.tracing.pins import SetupDraws

aten = torch.ops.aten

MAX_EVALUATED = 1 << 25  # elements
_KEEPING_ORDER = op_names("alias clone detach reshape squeeze unsqueeze view _unsafe_view")
_FILLED = {"zeros": 0, "zero": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLED_WITH_AN_ARGUMENT = op_names("fill full full_like new_full")


class Recipes:
    def __init__(self, draws: SetupDraws) -> None:
        self._digests: dict[Node, str] = {}
        self._positions: dict[str, str] = {}
        for label, node in draws.items():
            self._positions[label] = digest_of(self._positions.get(node.op.before, node.op.before), _drawn_by(node))

    def digest(self, root: Node) -> str:
        """Equal for tensors that start out with the same elements in the same order, in any shape and float type."""
        for node in ancestors([root], stop=lambda node: node in self._digests or _filling_of(node) is not None):
            if node not in self._digests:
                self._digests[node] = self._digest_of(node)
        return self._digests[root]

    def _digest_of(self, node: Node) -> str:
        if _keeps_order(node):
            return self._digests[node.inputs[0]]
        if (filling := _filling_of(node)) is not None:
            return _digest_of_filling(filling, node.meta)
        if isinstance(node.op, Draw):
            operands = [self._digests[operand] for operand in node.inputs[takes_template(node.op.op) :]]
            return digest_of(self._positions.get(node.op.after, node.op.after), operands)
        if node.op in UNINITIALISED:
            return _digest_of_filling(math.nan, node.meta)
        if isinstance(node.op, Arrival) or (isinstance(node.op, Table) and node.op.value.is_meta):
            return digest_of(node.serial)
        if isinstance(node.op, Table) or (_is_a_plain_constant(node) and not _moves(node)):
            return _digest_of_value(constant_value(node), node.meta)
        is_elementwise = torch.Tag.pointwise in getattr(node.op, "tags", ()) and all(
            operand.meta.shape == node.meta.shape for operand in node.inputs
        )
        shapes = None if is_elementwise else [getattr(operand.meta, "shape", None) for operand in node.inputs]
        return digest_of(node.op, map_nodes(_rounded((node.args, node.kwargs)), self._digests.__getitem__), shapes)

    def pieces(self, root: Node, wanted: Collection[str]) -> list[Node]:
        """The values with a wanted digest that the root is moved from. There are none if it holds more than padding."""
        found: dict[Node, list[Node] | None] = {}
        for node in ancestors([root], stop=lambda node: not _moves(node)):
            parts = [found[operand] for operand in node.inputs] if _moves(node) else [None]
            inner = None if None in parts else list(dict.fromkeys(piece for part in parts for piece in part or ()))
            if isinstance(node.meta, Meta) and self.digest(node) in wanted:
                found[node] = [node]
            elif inner is None and _is_padding(node):
                found[node] = []
            else:
                found[node] = inner
        return found[root] or []


def origin_of(node: Node) -> Node:
    """The value that it is a copy or a reshape of."""
    while _keeps_order(node):
        node = node.inputs[0]
    return node


def time_of_creation(node: Node) -> int:
    while _keeps_order(node) and node.name != "clone":
        node = node.inputs[0]
    return node.serial if node.name == "clone" else ancestors([node])[0].serial


def move_to(root: Node, sources: Mapping[Node, Source]) -> Move | None:
    """The constructor's own steps, from the reference's tensors in the place of these pieces.

    None if the root holds more than those and padding.
    """
    first = next(iter(sources.values()))
    move, results = Move(first), dict[Node, Any]()
    for node in ancestors([root], stop=lambda node: node in sources or not _moves(node)):
        if node in sources:
            results[node] = move.then(aten.reshape.default, sources[node], list(node.meta.shape))
        elif not _moves(node):
            if not _is_padding(node):
                return None
            results[node] = _padding(node, move, first)
        elif node.op in (aten.as_strided.default, aten.as_strided_scatter.default):
            flat, *values = (results[operand] for operand in node.inputs)
            own = move.then(aten.clone.default, flat, memory_format=torch.contiguous_format)
            results[node] = move.then(aten.as_strided.default, own, *node.args[len(node.inputs) :])
            if values:
                move.then(aten.copy_.default, results[node], *values)
                results[node] = own
        else:
            results[node] = move.then(node.op, *map_nodes(node.args, results.__getitem__), **node.kwargs)
    move.result = results[root]
    return move


def _padding(node: Node, move: Move, like: Source) -> Any:
    shape, dtype = list(node.meta.shape), node.meta.dtype
    if node.op in UNINITIALISED:
        return move.then(aten.new_empty.default, like, shape, dtype=dtype)
    if (filling := _filling_of(node)) is not None:
        return move.then(aten.new_full.default, like, shape, filling, dtype=dtype)
    return constant_value(node)


def _is_rounding(node: Node) -> bool:
    if node.op is not aten._to_copy.default:
        return False
    dtypes = node.meta.dtype, node.inputs[0].meta.dtype
    return dtypes[0] == dtypes[1] or all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in dtypes)


def _keeps_order(node: Node) -> bool:
    is_a_reshape = isinstance(node.op, private.Op) and node.name in _KEEPING_ORDER and node.op is not aten.view.dtype
    return is_a_reshape or _is_rounding(node)


def _moves(node: Node) -> bool:
    if not node.inputs or node.op is aten.view.dtype or _filling_of(node) is not None:
        return False
    return _keeps_order(node) or only_rearranges(node)


def _filling_of(node: Node) -> float | None:
    """The number that the node holds throughout, where its op says so."""
    if isinstance(node.op, private.Op) and node.name in _FILLED_WITH_AN_ARGUMENT:
        return node.args[-1] if isinstance(node.args[-1], int | float) else None
    return _FILLED.get(node.name) if isinstance(node.op, private.Op) else None


def _is_padding(node: Node) -> bool:
    return node.op in UNINITIALISED or _filling_of(node) is not None or _is_a_plain_constant(node)


def _is_a_plain_constant(node: Node) -> bool:
    """It is cheap to compute, and nothing in it is random, uninitialised or another rank's."""
    if not isinstance(node.meta, Meta):
        return False
    for source in ancestors([node], stop=lambda source: _filling_of(source) is not None):
        is_meta = isinstance(source.op, Table) and source.op.value.is_meta
        if isinstance(source.op, Draw | Arrival) or source.op in UNINITIALISED or is_meta:
            return False
    return elements_in(ancestors([node])) <= MAX_EVALUATED


def _rounded(arguments: Any) -> Any:
    """`1 / sqrt(n)` and Kaiming's formula for it differ in a double's last bit, and give the same weights."""
    with np.errstate(over="ignore"):
        return private.tree_map(lambda leaf: float(np.float32(leaf)) if type(leaf) is float else leaf, arguments)


def _drawn_by(node: Node) -> str:
    """The label that the draw would have if it were a generator's first."""
    args, kwargs = _rounded((node.args, node.kwargs))
    return Draws().draw(node.op.op, args, kwargs | {"generator": torch.Generator()}, node.meta).after


def _digest_of_filling(number: complex, meta: Meta) -> str:
    return digest_of(_rounded(number.real + 0.0), number.imag + 0.0, meta.numel, meta.dtype.is_floating_point)


def _digest_of_value(value: torch.Tensor, meta: Meta) -> str:
    with private.outside_modes():
        flat = value.reshape(-1)
        if flat.numel() and bool((flat == flat[0]).all()):
            return _digest_of_filling(flat[0].item(), meta)
    return Table(flat).digest
