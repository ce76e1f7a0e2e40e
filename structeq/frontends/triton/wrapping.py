"""Whether an offset that is computed from a loaded index wraps its integer type."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from structeq.errors import CaptureError, Fault
from structeq.frontends.triton.known import Known, Widening
from structeq.index.expressions import NEVER, Expression
from structeq.index.solving import extremes
from structeq.ir.assumptions import Topic
from structeq.ir.graph import Draw, Node, Variable
from structeq.ir.moves import only_selects
from structeq.runtime import private
from structeq.runtime.source import Site

Range = tuple[int, int]  # inclusive


class Indexing(NamedTuple):
    """An access whose offset depends on data."""

    offsets: Known
    mask: Known
    extent: int  # of the axis that the data indexes
    name: str
    site: Site

    def range_of(self, expression: Expression) -> Range:
        """Over the active lanes."""
        return extremes(expression, self.mask.conditions) or (0, 0)


def may_wrap(access: Indexing, read: Callable[[torch.Tensor], Node], assume: Callable[[Topic, str], None]) -> bool:
    """True where 8 or 16 bits may wrap, which a graph can follow. A wrap of 32 bits is a fault, or refused."""
    assert access.offsets.data is not None
    wraps = False
    for widening in access.offsets.widenings:
        node = read(access.offsets.data if widening.data is None else widening.data)
        low, high = _possible(node)
        if widening.data is None:
            low, high = max(low, 0), min(high, access.extent - 1)
        ends = [term + widening.scale * index for term in access.range_of(widening.start) for index in (low, high)]
        if widening.limits[0] <= min(ends) and max(ends) <= widening.limits[1]:
            continue
        if widening.data is None:
            _refuse_a_stray(access, widening, node, (low, high))
        if widening.bits < 32:
            wraps = True
        elif widening.data is None:
            raise CaptureError(f"a loaded index times a stride of {access.name} may wrap: cast the index to tl.int64")
        else:
            assume(Topic.OVERFLOW, f"each part of the offset at {access.site.frame} fits its 32 bits")
    return wraps


def _refuse_a_stray(access: Indexing, widening: Widening, node: Node, indices: Range) -> None:
    """If an index that the example inputs can hold wraps to before the start of the memory."""
    drawn, scale = _drawn(node), access.offsets.scale
    if drawn is None or access.mask.data is not None or access.mask.conditions == (NEVER,) or widening.scale <= 0:
        return
    shortfall = 2**widening.bits * scale // widening.scale
    # Either every lane wraps, and the lowest address strays, or some lane does, and any address would.
    for term, address in zip(access.range_of(widening.start), access.range_of(access.offsets.expression)):
        index = max((widening.limits[1] - term) // widening.scale + 1, indices[0], drawn[0])
        if index <= min(indices[1], drawn[1]) and address + scale * index < shortfall:
            raise Fault(
                f"with a loaded index of {index:,}, an offset into {access.name} reaches "
                f"{term + widening.scale * index:,}, but is computed in {widening.bits} bits, which wrap to an address "
                "outside it: cast the index to tl.int64",
                access.site,
            )


def _possible(node: Node) -> Range:
    """No element lies outside this."""
    pending, seen, ends = [node], set(), list[int]()
    while pending:
        if (source := pending.pop()) in seen:
            continue
        seen.add(source)
        if only_selects(source) or _is_op(source, "as_strided_scatter") or _keeps_values(source):
            pending += source.inputs
        elif _is_op(source, "new_zeros", "zeros", "full"):
            ends.append(int(source.args[1]) if source.name == "full" else 0)
        else:
            limits = torch.iinfo(source.meta.dtype)
            low, high = source.op.bounds if isinstance(source.op, Variable) else (None, None)
            ends.append(limits.min if low is None else math.ceil(max(low, limits.min)))
            ends.append(limits.max if high is None else math.floor(min(high, limits.max)))
    return min(ends), max(ends)


def _keeps_values(node: Node) -> bool:
    if not _is_op(node, "_to_copy") or not _is_integer(node.inputs[0]):
        return False
    (low, high), limits = _possible(node.inputs[0]), torch.iinfo(node.meta.dtype)
    return limits.min <= low and high <= limits.max


def _drawn(node: Node) -> Range | None:
    """The values that any element may have in the user's own examples, which the reference must therefore accept."""
    largest, is_an_input = torch.iinfo(node.meta.dtype).max, node.varies
    while only_selects(node) or _is_op(node, "_to_copy") or isinstance(node.op, Variable):
        earlier = node.op.example if isinstance(node.op, Variable) else node.inputs[0]
        if earlier is None or not _is_integer(earlier):
            return None
        node, largest = earlier, min(largest, torch.iinfo(earlier.meta.dtype).max)
    if not (is_an_input and isinstance(node.op, Draw) and node.name == "randint"):
        return None
    *start, stop = [argument for argument in node.args if type(argument) is int]
    return max([0, *start]), min(stop - 1, largest)


def _is_op(node: Node, *names: str) -> bool:
    return isinstance(node.op, private.Op) and node.name in names


def _is_integer(node: Node) -> bool:
    return not (node.meta.dtype.is_floating_point or node.meta.dtype.is_complex or node.meta.dtype == torch.bool)
