"""Undoing what the dispatcher did to the user's calls: `x @ w` arrives as two views, an `mm` and another view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from structeq.commands.draft.names import Labels
from structeq.ir.graph import Draw, Meta, Node, Opaque, Variable, ancestors, map_nodes, op_names

aten = torch.ops.aten

_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default, aten.reshape.default}
_COPIES = op_names("detach alias lift_fresh lift_fresh_copy clone")


def tidied(roots: Sequence[Node], labels: Labels, is_literal: bool) -> tuple[list[Node], Labels]:
    """Equal values that are easier to read. A literal graph keeps its kernels and the layout of their arguments."""
    nodes = ancestors(roots)
    tidier = _Tidier(is_literal or any(isinstance(node.op, Opaque) for node in nodes))
    made: dict[Node, Node] = {}
    drawn: dict[str, Node] = {}
    for node in nodes:
        if isinstance(node.op, Variable):
            made[node] = node
            continue
        args, kwargs = map_nodes((node.args, node.kwargs), made.__getitem__)
        made[node] = tidier.simplified(Node(node.op, args, kwargs, node.meta, node.site))
        if isinstance(node.op, Draw):  # a checkpoint draws the same numbers again
            made[node] = drawn.setdefault(node.op.after, made[node])
        if made[node] not in tidier.labels and not isinstance(made[node].op, Variable):
            if node in labels.gradients and labels.gradients[node] in made:
                tidier.labels.gradients[made[node]] = made[labels.gradients[node]]
            elif node in labels.names:
                tidier.labels.names[made[node]] = labels.names[node]
    return [made[root] for root in roots], tidier.labels


def _derived(like: Node, op: Any, args: Sequence[Any], shape: Sequence[int]) -> Node:
    return Node(op, args, {}, Meta.contiguous(shape, like.meta.dtype), like.site)


def is_a_matrix_transpose(node: Node) -> bool:
    rank = len(node.meta.shape) if isinstance(node.meta, Meta) else 0
    if node.op is aten.transpose.int and rank > 1:
        return {node.args[1] % rank, node.args[2] % rank} == {rank - 2, rank - 1}
    if node.op is aten.permute.default and rank > 1:
        return [axis % rank for axis in node.args[1]] == [*range(rank - 2), rank - 1, rank - 2]
    return node.op is aten.t.default and rank == 2


class _Tidier:
    def __init__(self, is_literal: bool) -> None:
        self._is_literal = is_literal
        self.labels = Labels()

    def simplified(self, node: Node) -> Node:
        if not node.inputs:
            return node
        source = node.inputs[0]
        if node.op in _RESHAPES:
            return self._reshaped(source, node)
        if node.name == "detach" or (node.name in _COPIES and not self._is_literal):
            return source
        if self._is_literal:
            return node
        if node.op in (aten.expand.default, aten.slice.Tensor) and source.meta.shape == node.meta.shape:
            return source
        if node.op is aten.pow.Tensor_Scalar and node.args[1] == 1 and source.meta.dtype == node.meta.dtype:
            return source
        if node.name == "squeeze" and source.op is aten.sum.dim_IntList:
            return self._reshaped(source, node)
        if is_a_matrix_transpose(node):
            return self._transposed(source, node)
        if node.op in (aten.mm.default, aten.bmm.default):
            return self._product(node)
        if node.op is aten.addmm.default and not node.kwargs and source.meta.shape == node.meta.shape[1:]:
            rows, weight = self._unflattened(node.args[1], 1), self._transposed(node.args[2], node)
            shape = (*rows.meta.shape[:-1], node.meta.shape[-1])
            return self._reshaped(_derived(node, aten.linear.default, (rows, weight, source), shape), node)
        return node

    def _reshaped(self, source: Node, like: Node, shape: tuple[int, ...] | None = None) -> Node:
        shape = like.meta.shape if shape is None else shape
        if source.op is aten.reshape.default and source not in self.labels:
            source = source.args[0]
        if source.meta.shape == shape:
            return source
        if source.op is aten.sum.dim_IntList and source.args[2:] == (True,) and source not in self.labels:
            summed, axes = source.args[:2]
            rank = len(summed.meta.shape)
            if axes and shape == tuple(
                n for k, n in enumerate(summed.meta.shape) if k not in axes and k - rank not in axes
            ):
                return Node(
                    source.op, (summed, axes), source.kwargs, Meta.contiguous(shape, like.meta.dtype), like.site
                )
        return _derived(like, aten.reshape.default, (source, list(shape)), shape)

    def _unflattened(self, node: Node, kept: int) -> Node:
        """The tensor whose leading axes were merged to make this one, which kept its last ones."""
        if node.op is aten.reshape.default and node not in self.labels:
            source: Node = node.args[0]
            if len(source.meta.shape) > len(node.meta.shape) and source.meta.shape[-kept:] == node.meta.shape[-kept:]:
                return source
        return node

    def _transposed(self, source: Node, like: Node) -> Node:
        if is_a_matrix_transpose(source) and source not in self.labels:
            return source.inputs[0]
        *batch, rows, columns = source.meta.shape
        if (
            source.op is aten.matmul.default
            and source.site == like.site
            and len(source.inputs[1].meta.shape) == len(source.meta.shape)
        ):
            factors = [self._transposed(factor, like) for factor in reversed(source.inputs)]
            return _derived(like, source.op, factors, (*batch, columns, rows))
        if (inner := self._unflattened(source, 2)) is not source:
            return self._reshaped(self._transposed(inner, like), like, (*batch, columns, rows))
        return _derived(like, aten.transpose.int, (source, -2, -1), (*batch, columns, rows))

    def _product(self, node: Node) -> Node:
        left, right = node.inputs
        if node.op is aten.mm.default:
            left = self._unflattened(left, 1)
        elif (unflattened := [self._unflattened(operand, 2) for operand in node.inputs]) != [left, right]:
            batch = max((operand.meta.shape[:-2] for operand in unflattened), key=len)
            assert math.prod(batch) == node.meta.shape[0]
            left, right = (self._reshaped(operand, node, (*batch, *operand.meta.shape[-2:])) for operand in unflattened)
        shape = (*left.meta.shape[:-1], right.meta.shape[-1])
        return self._reshaped(_derived(node, aten.matmul.default, (left, right), shape), node)
