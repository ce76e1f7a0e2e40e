"""Fixed indices and masks that are computed in floats, such as `(arange(205) * (5 / 205)).long()`.

They depend on no input, so they are simply computed twice: as written, and in float64.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from structeq.diagnose.numerics.decisions import SEVERITY
from structeq.diagnose.numerics.places import dtype_name
from structeq.ir.evaluate import UNINITIALISED, elements_in, evaluate
from structeq.ir.findings import Imprecision
from structeq.ir.graph import Draw, Graph, Meta, Node, Opaque, Position, Table, ancestors, map_nodes
from structeq.ir.precision import default_float64, widened
from structeq.ir.primitives import PRIMITIVES, TRUNCATIONS
from structeq.runtime import private

_MAX_ELEMENTS = 1 << 26  # in one recipe
_NOISE = 1e-12  # of float64 arithmetic, relative
_LAST_PLACE = 2.0**-23

_COMPARISONS = {name: getattr(operator, name) for name in ("gt", "ge", "lt", "le", "eq", "ne")}


class _Fragile(NamedTuple):
    """A decision that rounding changes, or would change if a device rounded the other way."""

    cause: Node
    value: torch.Tensor
    changed: int  # how many of its elements are not the exact ones


def fragile_constants(reference: Graph, production: Graph) -> Iterator[Imprecision]:
    with private.outside_modes():
        theirs, own = list(_fragile_in(reference)), list(_fragile_in(production))
        only_own = [found for found in own if not any(_are_alike(found, other) for other in theirs)]
        only_theirs = [found for found in theirs if found.changed and not any(_are_alike(found, o) for o in own)]
    for found in only_own:
        yield _entry(found, "production")
    for found in only_theirs:
        yield _entry(found, "the reference")


def _entry(found: _Fragile, side: str) -> Imprecision:
    problem = f"{side} alone derives fixed indices or masks from {dtype_name(found.cause.meta.dtype)}, and "
    if found.changed:
        problem += f"rounding changes {found.changed} of {found.value.numel()}"
    else:
        problem += "some lie where an error in the last bit changes them"
    return Imprecision("rounding", found.cause.site, problem, severity=SEVERITY)


def _are_alike(first: _Fragile, second: _Fragile) -> bool:
    """The same values, in any order and broadcast in any way."""
    (values, counts), (others, their_counts) = (f.value.double().unique(return_counts=True) for f in (first, second))
    return torch.equal(values, others) and torch.equal(counts * their_counts.sum(), their_counts * counts.sum())


def _fragile_in(graph: Graph) -> Iterator[_Fragile]:
    seen = set()
    for node in graph.nodes:
        if not node.varies and _decides(node) and (key := (node.site.stack, node.op, node.meta)) not in seen:
            seen.add(key)
            recipe = ancestors([node])
            if all(map(_has_a_value, recipe)) and elements_in(recipe) <= _MAX_ELEMENTS:
                yield from _examined(node, recipe)


def _has_a_value(node: Node) -> bool:
    is_meta = isinstance(node.op, Table) and node.op.value.is_meta
    return not (is_meta or isinstance(node.op, Draw | Opaque | Position) or node.op in UNINITIALISED)


def _rounding_mode(node: Node) -> str | None:
    if node.name == "_to_copy":
        return None if node.meta.dtype.is_floating_point or node.meta.dtype == torch.bool else "trunc"
    if node.name in ("div", "floor_divide"):
        return "floor" if node.name == "floor_divide" else node.kwargs.get("rounding_mode")
    return node.name if node.name in TRUNCATIONS and not node.kwargs else None


def _decides(node: Node) -> bool:
    if not node.inputs or not isinstance(node.meta, Meta) or not (node.name in _COMPARISONS or _rounding_mode(node)):
        return False
    dtypes = [node.meta.dtype, *(operand.meta.dtype for operand in node.inputs)]
    return node.meta.numel > 0 and any(dtype.is_floating_point and dtype.itemsize > 1 for dtype in dtypes)


def _in_float64(recipe: list[Node]) -> dict[Node, Any]:
    values: dict[Node, Any] = {}
    with default_float64():
        for node in recipe:
            args, kwargs = map_nodes((node.args, node.kwargs), values.__getitem__)
            kwargs = {name: widened(v) if isinstance(v, torch.dtype) else v for name, v in kwargs.items()}
            if isinstance(node.op, Table):
                values[node] = node.op.value.to(widened(node.meta.dtype))
            else:
                values[node] = node.op(*args, **kwargs)
    return values


def _examined(node: Node, recipe: list[Node]) -> Iterator[_Fragile]:
    if any(source.op is torch.ops.aten.view.dtype for source in recipe):  # bits have no wider meaning
        return
    real: dict[Node, Any] = {}
    evaluate([node], {}, keep=real)
    wide = _in_float64(recipe)
    operands = [torch.as_tensor(operand, dtype=torch.float64) for operand in map_nodes(node.args[:2], wide.get)]
    exact, is_on_a_step = _exactly(node, operands)
    changed = int(((real[node] != exact.to(real[node].dtype)) & (exact == exact)).sum())
    floats = [n for n in recipe if isinstance(n.meta, Meta) and n.meta.dtype.is_floating_point]
    rounding = [n for n in floats if not torch.equal(real[n].double(), wide[n].double())]
    if changed or (rounding and is_on_a_step):
        cause = next((n for n in rounding if n.meta.dtype.itemsize == 2), None) or (rounding or floats)[-1]
        if cause.site.stack:
            yield _Fragile(cause, real[node], changed)


def _exactly(node: Node, operands: list[torch.Tensor]) -> tuple[torch.Tensor, bool]:
    """The decision over the reals, and whether a truncation's argument is exactly at one of its steps, other than 0."""
    if node.name in _COMPARISONS:
        left, right = operands
        is_tied = (left == right) | ((left - right).abs() < _LAST_PLACE / 2 * torch.minimum(left.abs(), right.abs()))
        return _COMPARISONS[node.name](torch.where(is_tied, 0, left - right), 0), False
    mode = str(_rounding_mode(node))
    argument = operands[0] / operands[1] if len(operands) > 1 else operands[0]
    step = argument.floor() + 0.5 if mode == "round" else argument.round()
    is_on_a_step = (argument - step).abs() < _NOISE * step.abs()
    return PRIMITIVES[mode].function(torch.where(is_on_a_step, step, argument)), bool(is_on_a_step.any())
