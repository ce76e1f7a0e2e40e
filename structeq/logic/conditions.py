"""Conditions on indices alone, as sets of isl's, and back as the fewest comparisons that isl finds.

So `some earlier tile holds a key that this row sees` becomes `tile > 0`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from structeq.logic.algebra import OutOfBudget
from structeq.logic.algebra.integer_sets import isl_context, one_question
from structeq.logic.blocks import BOOLEAN, Block, Blocks, Ref, blocks_under

if TYPE_CHECKING:
    import islpy as isl

_MAX_BLOCKS = 400  # beneath one condition
_MAX_COMPARISONS = 12  # in the place of an `any`


class Conditions:
    def __init__(self) -> None:
        self._values: dict[Block, isl.Set | isl.PwAff | None] = {}  # over the block's own indices
        self._comparisons: dict[Block, frozenset[Block]] = {}

    def covers(self, condition: Block) -> bool:
        """Whether it was read as a set, so that it is constant only if `simplest` has said so."""
        return self._values.get(condition) is not None

    def simplest(self, blocks: Blocks, condition: Block) -> Ref | None:
        """An equal condition with fewer comparisons, or without a reduction. None if there is none."""
        import islpy

        new = blocks_under([condition], self._values)
        if len(new) > _MAX_BLOCKS:
            return None
        try:
            with one_question():
                for block in new:
                    self._values[block] = self._value_of(block)
                    own = [block] if block.op in ("gt", "eq") else []
                    self._comparisons[block] = frozenset(own).union(*(self._comparisons[o] for o, _ in block.operands))
                if not isinstance(points := self._values[condition], islpy.Set):
                    return None
                limit = _MAX_COMPARISONS if condition.op == "any" else len(self._comparisons[condition]) - 1
                return _as_a_block(blocks, points, condition.sizes, limit)
        except OutOfBudget:
            self._values[condition], self._comparisons[condition] = None, frozenset()
            return None

    def _value_of(self, block: Block) -> Any:
        """A set for a boolean, and a function for any other number. None for what is not quasi-affine."""
        import islpy

        rank = len(block.sizes) + len(block.inner)
        if block.op == "affine":
            return _function(
                rank, " + ".join([str(block.attr[0]), *(f"{k}*i{i}" for i, k in enumerate(block.attr[1]))])
            )
        if block.op == "const":
            if block.attr.symbols:
                return None
            value = _function(0, f"({block.attr.rational.numerator})/{block.attr.rational.denominator}")
            return value.non_zero_set() if block.kind == BOOLEAN else value
        known = [self._values[operand] for operand, _ in block.operands]
        if not known or any(value is None for value in known):
            return None
        operands = [_renamed(value, args, rank) for value, (_, args) in zip(known, block.operands)]
        result = _applied(block, operands)
        if isinstance(result, islpy.PwAff) and block.kind == BOOLEAN:
            result = result.non_zero_set()
        return None if result is None else result.coalesce()


def _applied(block: Block, operands: list[Any]) -> Any:
    import islpy

    op, are_sets = block.op, all(isinstance(operand, islpy.Set) for operand in operands)
    if op in ("not", "and", "or", "any"):
        sets = [own if isinstance(own, islpy.Set) else own.non_zero_set() for own in operands]
        if op == "any":
            inside = sets[0].intersect(_box(block.sizes + block.inner))
            return inside.project_out(islpy.dim_type.set, len(block.sizes), len(block.inner))
        if op == "not":
            return sets[0].complement()
        return functools.reduce(islpy.Set.intersect if op == "and" else islpy.Set.union, sets)
    if op == "where" and are_sets:
        return operands[1].intersect(operands[0]).union(operands[2].subtract(operands[0]))
    numbers = [own.indicator_function() if isinstance(own, islpy.Set) else own for own in operands]
    match op:
        case "gt":
            return numbers[0].gt_set(numbers[1])
        case "eq":
            return numbers[0].eq_set(numbers[1])
        case "add":
            return functools.reduce(islpy.PwAff.add, numbers)
        case "maximum":
            return functools.reduce(islpy.PwAff.max, numbers)
        case "where":
            return numbers[0].cond(*numbers[1:])
        case "mul" if any(number.is_cst() for number in numbers):
            return numbers[0].mul(numbers[1])
        case "fn" if block.attr == "floor":
            return numbers[0].floor()
        case "fn" if (
            block.attr == "floordiv" and block.operands[1][0].op == "const" and block.operands[1][0].attr.rational
        ):
            return numbers[0].div(numbers[1]).floor()
    return None


def _indices(rank: int) -> str:
    return ", ".join(f"i{index}" for index in range(rank))


def _function(rank: int, text: str) -> isl.PwAff:
    import islpy

    return islpy.PwAff(f"{{ [{_indices(rank)}] -> [({text})] }}", isl_context())


def _box(sizes: Sequence[int]) -> isl.Set:
    import islpy

    bounds = " and ".join(f"0 <= i{index} < {size}" for index, size in enumerate(sizes)) or "true"
    return islpy.Set(f"{{ [{_indices(len(sizes))}] : {bounds} }}", isl_context())


def _renamed(value: Any, args: Sequence[int], rank: int) -> Any:
    import islpy

    places = ", ".join(f"(i{index})" for index in args)
    renaming = islpy.MultiAff(f"{{ [{_indices(rank)}] -> [{places}] }}", isl_context())
    return value.preimage_multi_aff(renaming) if isinstance(value, islpy.Set) else value.pullback_multi_aff(renaming)


def _as_a_block(blocks: Blocks, points: isl.Set, sizes: tuple[int, ...], limit: int) -> Ref | None:
    """Of the set or of its complement, whichever takes fewer comparisons, if those are no more than the limit."""
    box = _box(sizes)
    inside, outside = points.intersect(box), box.subtract(points)
    if inside.is_empty() or outside.is_empty():
        return blocks.zero if inside.is_empty() else blocks.one
    forms = []
    for side in (inside, outside):
        parts = side.compute_divs().coalesce().gist(box).compute_divs().get_basic_sets()
        forms.append([part.get_constraints() for part in parts])
    shortest = min(forms, key=lambda form: sum(map(len, form)))
    if sum(map(len, shortest)) > limit:
        return None
    with blocks.as_written():
        condition = blocks.or_(*(blocks.and_(*(_comparison(blocks, own, sizes) for own in part)) for part in shortest))
        return condition if shortest is forms[0] else blocks.not_(condition)


def _comparison(blocks: Blocks, constraint: isl.Constraint, sizes: tuple[int, ...]) -> Ref:
    value = _polynomial(blocks, constraint.get_aff(), sizes)
    return blocks.equal(value, blocks.zero) if constraint.is_equality() else blocks.greater(value, blocks.minus_one)


def _polynomial(blocks: Blocks, function: isl.Aff, sizes: tuple[int, ...]) -> Ref:
    """Of a function with whole coefficients."""
    import islpy

    factors = [function.get_coefficient_val(islpy.dim_type.in_, index).to_python() for index in range(len(sizes))]
    used = sorted((index for index, factor in enumerate(factors) if factor), key=lambda index: -abs(factors[index]))
    offset, strides = function.get_constant_val().to_python(), tuple(factors[index] for index in used)
    affine = blocks.leaf("affine", (offset, strides), tuple(sizes[index] for index in used))[0] if used else None
    terms = [blocks.number(offset) if affine is None else (affine, tuple(used))]
    for position in range(function.dim(islpy.dim_type.div)):
        if factor := function.get_coefficient_val(islpy.dim_type.div, position).to_python():
            fraction = function.get_div(position)
            divisor = fraction.get_denominator_val()
            dividend = _polynomial(blocks, fraction.scale_val(divisor), sizes)
            quotient = blocks.make("fn", "floordiv", [dividend, blocks.number(divisor.to_python())])
            terms.append(blocks.mul(blocks.number(factor), quotient))
    return blocks.add(*terms)
