"""Running sums, however they are spelled: `+=`, `addmm_`, `out=`, `index_add_`, or `total = total * scale + term`."""

from __future__ import annotations

from collections.abc import Iterator

from structeq.ir.graph import Meta, Node, Variable, op_names
from structeq.runtime.source import Site

_ADDING = op_names("add sub")
_ADDING_TO_THE_FIRST = op_names("""
    addmm baddbmm addbmm addmv addr addcmul addcdiv lerp index_add scatter_add scatter_reduce index_put _index_put_impl
""")
_CARRYING = op_names("clone _to_copy copy as_strided_scatter _unsafe_view")
_SCALING = op_names("mul div")
_MAX_STEPS = 40  # from one sum to the one before
_LONG = 3  # sums on different lines, from which they count as an unrolled loop


def _summands(node: Node) -> tuple[Node, ...]:
    """The operands that may be the sum so far."""
    if node.name in _ADDING:
        return node.inputs
    return node.inputs[:1] if node.name in _ADDING_TO_THE_FIRST and node.kwargs.get("beta") != 0 else ()


def _is_carried(node: Node) -> bool:
    return node.name in _CARRYING or node.is_view


def _is_carried_by_a_scan(node: Node) -> bool:
    return isinstance(node.op, Variable) and node.op.kind == "carried"


def _carried_from(node: Node) -> Node:
    while _is_carried(node) and node.inputs:
        node = node.inputs[1 if node.name == "as_strided_scatter" else 0]
    return node


def _earlier_sums(node: Node) -> Iterator[tuple[Node, bool]]:
    """The sums that the node adds to after they were held in 16 bits, and for each whether it was scaled since."""
    pending = [(summand, False, False) for summand in _summands(node)]
    for source, is_scaled, was_narrow in pending:
        was_narrow |= isinstance(source.meta, Meta) and source.meta.dtype.itemsize == 2
        if (_summands(source) or _is_carried_by_a_scan(source)) and was_narrow:
            yield source, is_scaled
        elif len(pending) < _MAX_STEPS and (_is_carried(source) or source.name in _SCALING):
            pending += [(operand, is_scaled or source.name in _SCALING, was_narrow) for operand in source.inputs]


def _is_repeated(node: Node, earlier: Node, is_scaled: bool) -> bool:
    if _is_carried_by_a_scan(earlier):
        return True
    return earlier.site.frame == node.site.frame and (not is_scaled or earlier.site.expression == node.site.expression)


def _length(node: Node, limit: int) -> int:
    """Of the longest chain of plain sums that ends here."""
    if limit <= 1:
        return 1
    plain = (earlier for earlier, is_scaled in _earlier_sums(node) if not is_scaled)
    return 1 + max((_length(earlier, limit - 1) for earlier in plain), default=0)


def is_long_sum(node: Node) -> bool:
    return _length(_carried_from(node), _LONG) == _LONG


def is_running_sum(node: Node) -> bool:
    """Whether the node adds to a sum that is held in 16 bits, or rounds the result of that."""
    total = _carried_from(node)
    if total.site.derived or not _summands(total):
        return False
    return any(_is_repeated(total, *link) for link in _earlier_sums(total)) or is_long_sum(total)


def initialiser_of(accumulation: Node) -> Site | None:
    """Where an accumulator was made, and so got its dtype."""
    pending, seen = [accumulation], {accumulation}
    while pending and not accumulation.site.derived:
        node = pending.pop()
        while _is_carried_by_a_scan(node):
            node = _carried_from(node.op.example)
        if _is_a_start(node) and node.site.stack and node.site.frame != accumulation.site.frame:
            return node.site if node.meta.dtype == accumulation.meta.dtype else None
        if _summands(node) or _is_carried(node) or node.name in _SCALING:
            sources = [source for source in _summands(node) or node.inputs[:1] if source not in seen]
            seen.update(sources)
            pending += reversed(sources)
    return None


def _is_a_start(node: Node) -> bool:
    if not isinstance(node.meta, Meta) or (node.is_view and node.name != "expand"):
        return False
    is_filled = not (node.varies or node.name in _SCALING) or node.name.endswith(("zeros", "zeros_like"))
    return is_filled or (node.name in ("expand", "clone") and not _summands(_carried_from(node)))
