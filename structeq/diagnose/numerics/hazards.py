"""Spellings that lose range or digits. Each is harmless to point out only if the other program avoids it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from structeq.diagnose.numerics.decisions import is_truncation
from structeq.diagnose.numerics.stretches import Side, operands_of
from structeq.ir.primitives import KEEPING_INFINITY, OVERFLOWS, TRUNCATIONS, names_where, prone_to
from structeq.normalise.nest import PASSING, Nest

_MAX_DEPTH = 8
_BOUNDED = frozenset({"const", "table", "iota"}) | names_where(lambda p: all(map(math.isfinite, p.range.ends)))
_BOUNDED_BELOW = names_where(lambda p: math.isfinite(p.range.low))
_CEILINGS = frozenset({"max", "maximum", "shift", "log", "log2"})  # what is subtracted to keep an exponent down
_DECIDING = TRUNCATIONS | {"gt", "ge", "eq", "row"}
_EXPONENTIALS = prone_to(OVERFLOWS)


@dataclass(frozen=True)
class Hazard:
    kind: Literal["rounding", "overflow", "cancellation"]
    severity: float
    problem: str
    is_at: Callable[[Nest, Side], bool]
    remedy: str | None = None  # an op that the reference must use there, for this to be any worse


def _source(node: Nest) -> Nest:
    """Look through moves, and through selection by an index."""
    while node.op in ("cast", "copy") or (node.op == "sum" and node.attr == "select"):
        node = node.operands[0].node
        node = node.operands[1].node if node.op == "where" else node
    return node


def _number(node: Nest) -> float | None:
    return node.attr[1] if node.op == "const" else None


def _is_written_as(node: Nest, *names: str) -> bool:
    """Whether the user wrote this op, as opposed to a fused op whose rule has it inside."""
    return any(origin.name in names for origin in node.origins)


def _is_limited(node: Nest, sign: int, depth: int = 0) -> bool:
    """A guess at whether `sign * node` has an upper bound."""
    op, operands = node.op, operands_of(node)
    if op in _BOUNDED or not node.varies or not node.dtype.is_floating_point:
        return True
    if depth > _MAX_DEPTH:
        return False
    if op in _BOUNDED_BELOW or (op == "mul" and operands[0] is operands[1]):
        return sign < 0
    if op == "neg":
        return _is_limited(operands[0], -sign, depth + 1)
    if op == "mul" and (factor := _factor_of_square(*operands) or _factor_of_square(*operands[::-1])):
        return sign * factor < 0
    if op in ("mul", "div") and not operands[1].varies:
        return _is_limited(operands[0], -sign if (_number(operands[1]) or 1) < 0 else sign, depth + 1)
    if op == "add" and sign > 0 and (any(map(_subtracts_a_ceiling, operands)) or _subtracts_its_largest(operands)):
        return True
    limits = [_is_limited(operand, sign, depth + 1) for operand in (operands[1:] if op == "where" else operands)]
    if op == ("minimum" if sign > 0 else "maximum"):
        return any(limits)
    return op in (*PASSING, "add", "where", "sum", "maximum", "minimum") and all(limits)


def _factor_of_square(scaled: Nest, other: Nest) -> float | None:
    """The `c` in `(c * x) * x`."""
    if scaled.op == "neg":
        return -1 if operands_of(scaled) == [other] else None
    factors = operands_of(scaled) if scaled.op == "mul" else []
    return next(filter(None, map(_number, factors)), None) if other in factors else None


def _subtracts_its_largest(terms: list[Nest]) -> bool:
    """As in `top - top[:, :1]`, after a `topk` or a sort."""
    subtracted = (term.operands[0].node for term in terms if term.op == "neg")
    return any(term in terms and _is_written_as(term, "topk", "sort") for term in subtracted)


def _subtracts_a_ceiling(term: Nest) -> bool:
    level = [(term, False)]
    for _ in range(_MAX_DEPTH):
        if any(is_negated and node.op in _CEILINGS for node, is_negated in level):
            return True
        linear = (entry for entry in level if entry[0].op in (*PASSING, "neg", "add", "mul", "where"))
        level = [(o, is_negated != (node.op == "neg")) for node, is_negated in linear for o in operands_of(node)][:64]
    return False


def _is_absorbed(node: Nest, side: Side, origin: Nest, depth: int = 0) -> bool:
    """Whether an infinity here does no harm: it is only divided by, or a comparison of floats rules it out."""

    def absorbs(user: Nest) -> bool:
        first = user.operands[0].node
        if user.op == "div" and first is not node:
            return origin not in (_source(first), *operands_of(first))
        if user.op == "where":
            return any(o.dtype.is_floating_point or o.op in _DECIDING for o in operands_of(first) if o.varies)
        passes_it_on = user.op in (*PASSING, *KEEPING_INFINITY, "add", "mul", "neg")
        return passes_it_on and depth < 4 and _is_absorbed(user, side, origin, depth + 1)

    return node not in side.results and all(map(absorbs, side.users[node]))


def _is_unshifted_exponential(node: Nest, side: Side) -> bool:
    if node.op not in _EXPONENTIALS or not _is_written_as(node, *_EXPONENTIALS):
        return False
    return not _is_limited(node.operands[0].node, 1) and not _is_absorbed(node, side, node)


def _is_log_of_probability(node: Nest, side: Side) -> bool:
    if node.op != "log" or not _is_written_as(node, "log"):
        return False
    inner = _source(node.operands[0].node)
    return inner.op == "sigmoid" or (inner.op == "div" and _source(inner.operands[0].node).op == "exp")


def _is_log_of_one_plus(node: Nest, side: Side) -> bool:
    inner = _source(node.operands[0].node) if node.op == "log" else node
    return node.op == "log" and inner.op == "add" and 1 in map(_number, operands_of(inner))


def _is_exp_minus_one(node: Nest, side: Side) -> bool:
    terms = [_source(operand) for operand in operands_of(node)] if node.op == "add" else []
    signs = [1 for term in terms if term.op == "exp"]
    signs += [-1 for term in terms if term.op == "neg" and _source(term.operands[0].node).op == "exp"]
    return any(-sign in map(_number, terms) for sign in signs)


def _unscaled(node: Nest) -> Nest:
    node = _source(node)
    while node.op in ("mul", "div", "neg") and len(varying := [o for o in operands_of(node) if o.varies]) == 1:
        node = _source(varying[0])
    return node


def _is_a_square(node: Nest) -> bool:
    return node.op in ("mul", "contract") and len({_unscaled(operand) for operand in operands_of(node)}) == 1


def _summed(node: Nest) -> Nest | None:
    """What the node is the mean of."""
    total = inner = _unscaled(node)
    while inner.op == "sum" or (inner.op == "add" and _unscaled(inner.operands[0].node).op in ("sum", "add")):
        inner = _unscaled(inner.operands[0].node)
    return inner if inner is not total or total.op == "contract" else None


def _is_difference_of_moments(node: Nest, side: Side) -> bool:
    terms = operands_of(node) if node.op == "add" else []
    subtracted = [_unscaled(term) for term in terms if _source(term).op == "neg"]
    squares_a_mean = any(_is_a_square(term) and _summed(term.operands[0].node) for term in subtracted)
    return squares_a_mean and any((inner := _summed(term)) and _is_a_square(inner) for term in terms)


def _is_rounded(node: Nest) -> bool:
    """Whether integers are, `decisions.py` tells from their size."""
    is_narrow = node.op == "cast" and node.dtype.is_floating_point and node.dtype.itemsize == 2
    return is_narrow and node.operands[0].node.dtype.is_floating_point


def _depends_on_rounding(node: Nest, side: Side) -> bool:
    operands = operands_of(node)
    if node.op in _DECIDING or is_truncation(node):
        return any(map(_is_rounded, operands))
    terms = [term.operands[0].node if term.op == "neg" else term for term in operands] if node.op == "add" else []
    return any(_is_rounded(term) and term.operands[0].node in terms for term in terms)


DECISIVE_ROUNDING = Hazard(
    "rounding",
    2,
    "a rounded value feeds a comparison, a floor or its own residual, on one side only",
    _depends_on_rounding,
)

HAZARDS = (
    Hazard(
        "overflow",
        4,
        "nothing limits this exponent, so the exponential overflows in float32 from about 89",
        _is_unshifted_exponential,
    ),
    Hazard("overflow", 3, "a small probability underflows to 0, and its logarithm is -inf", _is_log_of_probability),
    Hazard(
        "cancellation",
        1,
        "E[x^2] - E[x]^2 loses its digits where the mean is large against the spread",
        _is_difference_of_moments,
    ),
    Hazard("cancellation", 0.5, "log(1 + x) loses the digits of a small x", _is_log_of_one_plus, remedy="log1p"),
    Hazard("cancellation", 0.5, "exp(x) - 1 loses the digits of a small x", _is_exp_minus_one, remedy="expm1"),
    DECISIVE_ROUNDING,
)
