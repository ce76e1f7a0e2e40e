"""The ops on known integers and masks whose results are quasi-affine again, and so need no table."""

from __future__ import annotations

from collections.abc import Sequence

from structeq.frontends.triton import known
from structeq.frontends.triton.known import Known
from structeq.index.expressions import Conditions, Expression, all_of, either, envelope_of, indicator, negation
from structeq.index.solving import is_never_negative

_MAX_MAGNITUDE = 1 << 60  # so that NumPy's integers hold whatever is compared or divided


def result_of(name: str, operands: Sequence[Known], bits: int) -> Known | None:
    """Of operands that have no data and have not wrapped. None where it takes a table."""
    if any(_magnitude(operand.expression) >= _MAX_MAGNITUDE for operand in operands):
        return None
    result: Expression | Conditions | None
    if name == "select":
        result = _selected(*operands)
    elif len(operands) == 1:
        value = operands[0].as_an_integer
        result = value if name == "cast" else _on_integers("max", value, -value, bits) if name == "abs" else None
    elif operands[0].is_mask:
        result = _on_masks(name, operands[0].conditions, operands[1].conditions)
    else:
        first, second = (operand.expression for operand in operands)
        result = _compared(name, first - second)
        result = _on_integers(name, first, second, bits) if result is None else result
    if result is None:
        return None
    rank = max(operand.rank for operand in operands)
    return known.integer(result, rank) if isinstance(result, Expression) else known.mask(result, rank)


def _magnitude(value: Expression) -> int:
    reaches = (abs(factor) * max(map(abs, envelope_of(atom))) for atom, factor in value.terms.items())
    return abs(value.constant) + sum(reaches)


def _selected(condition: Known, chosen: Known, other: Known) -> Expression | Conditions | None:
    holds = condition.conditions
    if chosen.is_mask:
        return either(all_of(holds + chosen.conditions), all_of(negation(holds) + other.conditions))
    gap = chosen.expression - other.expression
    return None if gap.terms else other.expression + indicator(holds) * gap.constant


def _on_masks(name: str, first: Conditions, second: Conditions) -> Conditions | None:
    if name == "or":
        return either(first, second)
    if name not in ("xor", "ne", "eq"):
        return None
    differ = either(all_of(first + negation(second)), all_of(negation(first) + second))
    return negation(differ) if name == "eq" else differ


def _compared(name: str, gap: Expression) -> Conditions | None:
    if name == "ne":
        return negation(all_of([gap, -gap]))
    return {"lt": (-gap - 1,), "le": (-gap,), "gt": (gap - 1,), "ge": (gap,), "eq": (gap, -gap)}.get(name)


def _on_integers(name: str, first: Expression, second: Expression, bits: int) -> Expression | None:
    if name in ("min", "max"):
        for larger, smaller in ((first, second), (second, first)):
            if (larger - smaller).envelope[0] >= 0:
                return larger if name == "max" else smaller
        return None
    if name == "and" and second.terms:
        first, second = second, first
    if second.terms:
        return None
    number = second.constant
    if name in ("quotient", "rem") and number:
        return _truncated(name, first, number)
    if name in ("shl", "shr") and 0 <= number < min(bits, 60):
        return first * (1 << number) if name == "shl" else first // (1 << number)
    if name == "and" and number & (number + 1) == 0 and number >= 0:  # the lowest bits
        return first % (number + 1)
    if name == "and" and -number & (-number - 1) == 0 and number < 0:  # all but those
        return first // -number * -number
    return None


def _truncated(name: str, value: Expression, divisor: int) -> Expression:
    """Triton's quotient rounds towards zero, and its remainder has the sign of the dividend."""
    size, bias = abs(divisor), Expression()
    if not is_never_negative(value):
        bias = indicator(all_of([-value - 1])) * (size - 1)
    if name == "rem":
        return (value + bias) % size - bias
    return (value + bias) // size * (divisor // size)
