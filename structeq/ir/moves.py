"""The ops of a raw graph that move elements and compute none, in three senses."""

from __future__ import annotations

import operator

from structeq.ir.graph import Node, Variable, op_names
from structeq.runtime import private

_COPIES = op_names("clone _to_copy as_strided_scatter")
_REARRANGEMENTS = op_names("""
    cat stack clone copy flip roll repeat zeros new_zeros zeros_like constant_pad_nd slice_backward select_backward
    as_strided_scatter empty_strided empty index index_select _unsafe_view
""")
_SELECTIONS = op_names("""
    alias as_strided clone detach expand flip permute reshape select slice squeeze t transpose unsqueeze view
    _unsafe_view
""")


def only_moves(node: Node) -> bool:
    """Whether it is an input, a view, a copy, a cast or a write to a view: what a reader sees as no computation."""
    if node.op is operator.getitem:
        return only_moves(node.inputs[0])
    return isinstance(node.op, Variable) or node.is_view or node.name in _COPIES


def only_rearranges(node: Node) -> bool:
    """Whether it puts its operands' elements, or padding, in places that do not depend on data."""
    source = node.inputs[0] if node.op is operator.getitem else node
    is_lookup = node.name in ("index", "index_select") and any(index.varies for index in node.inputs[1:])
    return source.is_view or (node.name in _REARRANGEMENTS and not is_lookup)


def only_selects(node: Node) -> bool:
    """Whether each of its elements is, bit for bit, one of its only operand's."""
    if not isinstance(node.op, private.Op) or node.name not in _SELECTIONS:
        return False
    return bool(node.meta.dtype == node.inputs[0].meta.dtype)
