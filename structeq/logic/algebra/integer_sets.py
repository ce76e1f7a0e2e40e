"""Polynomials in indices, as the sets and functions of isl. Sizes appear only as the bounds of variables."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

from structeq.ir.intervals import Interval
from structeq.logic.algebra.functions import Functions
from structeq.logic.algebra.ring import Ring, accumulate, number
from structeq.logic.algebra.terms import Atom, Factor, OutOfBudget, Poly, Var, size_of, variables_in
from structeq.logic.budgets import BUDGETS

if TYPE_CHECKING:
    import islpy as isl

_STEPS_PER_RELATION = 40  # of algebra, which take about as long


@functools.cache
def isl_context() -> isl.Context:
    import islpy

    context = islpy.Context()
    context.set_max_operations(BUDGETS.integer_sets.amount)
    return context


@contextlib.contextmanager
def one_question() -> Iterator[None]:
    """isl counts its operations, and gives up with an error when they are spent."""
    import islpy

    isl_context().reset_operations()
    try:
        yield
    except islpy.Error:
        raise OutOfBudget(BUDGETS.integer_sets) from None


def is_affine(ring: Ring, poly: Poly, with_data: bool = False) -> bool:
    """Whether it is linear in indices and in floors of such polynomials. `with_data` admits other integers too."""
    if any(len(monomial) > 1 or monomial[0][2] != 1 for monomial in poly if monomial):
        return False
    heads = (ring.heads[monomial[0][0]] for monomial in poly if monomial)
    return all(
        head.kind == "iota"
        or (head.kind == "floor" and is_affine(ring, head.bodies[0], with_data))
        or (with_data and head.is_integer and head.kind != "floor")
        for head in heads
    )


def is_affine_condition(ring: Ring, factor: Factor, with_data: bool = False, needs_an_index: bool = True) -> bool:
    head = ring.heads[factor[0]]
    if head.kind not in ("gt", "eq"):
        return False
    (subject,) = head.payload[0].bodies
    return is_affine(ring, subject, with_data) and (not needs_an_index or _has_an_index(ring, subject))


def _has_an_index(ring: Ring, poly: Poly) -> bool:
    heads = (ring.heads[index] for monomial in poly for index, _, _ in monomial)
    return any(head.kind == "iota" or (head.kind == "floor" and _has_an_index(ring, head.bodies[0])) for head in heads)


def has_a_floor(ring: Ring, poly: Poly) -> bool:
    return any(ring.heads[index].kind == "floor" for monomial in poly for index, _, _ in monomial)


class Points:
    """The values of some indices that meet some conditions.

    An integer that comes from data is one more variable, which ranges over all that it may be.
    """

    def __init__(self, ring: Ring, indices: Sequence[Var], conditions: Sequence[Factor]) -> None:
        self._ring = ring
        self._indices = {var: f"i{position}" for position, var in enumerate(indices)}
        self.data: dict[Atom, str] = {}
        self._constraints = [f"0 <= {name} < {size_of(var)}" for var, name in self._indices.items()]
        for index, args, _ in conditions:
            head = ring.heads[index]
            numerator, _ = self._fraction(ring.difference(head, args))
            self._constraints.append(f"{numerator} {'>' if head.kind == 'gt' else '='} 0")

    def range_over(self, integers: Sequence[Atom]) -> None:
        for integer in integers:
            self._atom(*integer)

    def name(self, var: Var) -> str:
        return self._indices[var]

    def expression(self, poly: Poly) -> str:
        """Of an affine polynomial with whole coefficients."""
        numerator, denominator = self._fraction(poly)
        assert denominator == 1
        return numerator

    def _fraction(self, poly: Poly) -> tuple[str, int]:
        denominator = math.lcm(*(coefficient.denominator for coefficient in poly.values()))
        terms = ["0"]
        for monomial, coefficient in poly.items():
            factor = f"*{self._atom(*monomial[0][:2])}" if monomial else ""
            terms.append(f"{'-' if coefficient < 0 else '+'} {abs(int(coefficient * denominator))}{factor}")
        return " ".join(terms), denominator

    def _atom(self, index: int, args: tuple[Var, ...]) -> str:
        head = self._ring.heads[index]
        if head.kind == "iota":
            return self._indices[args[0]]
        if head.kind == "floor":
            numerator, denominator = self._fraction(self._ring.body(head, args))
            return f"floor(({numerator})/{denominator})"
        if (index, args) not in self.data:
            name = self.data[index, args] = f"d{len(self.data)}"
            low, high = head.range.low, head.range.high
            self._constraints += [f"{name} >= {math.ceil(low)}"] if low > -math.inf else []
            self._constraints += [f"{name} <= {math.floor(high)}"] if high < math.inf else []
            for (_, end), (start, _) in itertools.pairwise(self._ring.domain_of(head) or ()):
                self._constraints.append(f"({name} <= {int(end)} or {name} >= {int(start)})")
        return self.data[index, args]

    def mapped_to(self, expressions: Sequence[str]) -> isl.Map:
        import islpy

        self._ring.spend(_STEPS_PER_RELATION)
        variables = ", ".join([*self._indices.values(), *self.data.values()])
        constraints = " and ".join(self._constraints) or "true"
        return islpy.Map(f"{{ [{variables}] -> [{', '.join(expressions)}] : {constraints} }}", isl_context())


def scaled_by(function: isl.PwAff, factor: int) -> isl.PwAff:
    import islpy

    return function.scale_val(islpy.Val(str(factor), isl_context()))


def holds_for_some(ring: Ring, condition: Poly, bound: Sequence[Var]) -> bool | None:
    """Whether some values of the bound indices meet a condition on indices, if the others do not matter."""
    if not all(is_affine_condition(ring, factor) for monomial in condition for factor in monomial):
        return None
    indices = variables_in([condition])
    with one_question():
        everywhere = Points(ring, indices, ())
        names = [everywhere.name(var) for var in indices]
        denominator = math.lcm(*(coefficient.denominator for coefficient in condition.values()))
        total = scaled_by(everywhere.mapped_to(names).range().indicator_function(), 0)
        for monomial, coefficient in condition.items():
            term = Points(ring, indices, monomial).mapped_to(names).range().indicator_function()
            total = total.add(scaled_by(term, int(coefficient * denominator))).coalesce()
        others = everywhere.mapped_to([everywhere.name(var) for var in indices if var not in bound])
        witnessed = total.non_zero_set().apply(others)
        return False if witnessed.is_empty() else True if others.range().is_subset(witnessed) else None


def bounds_of(ring: Ring, poly: Poly) -> Interval:
    """The least and the greatest value of an affine polynomial with whole coefficients."""
    points = Points(ring, variables_in([poly]), ())
    with one_question():
        values = points.mapped_to([points.expression(poly)]).range()
        return Interval(values.dim_min_val(0).to_python(), values.dim_max_val(0).to_python())


def solved(ring: Functions, equation: Factor, var: Var) -> Poly | None:
    """The one value of an index that meets an equation in indices, if that is always one, and is affine."""
    others = [other for other in equation[1] if other != var]
    points = Points(ring, [*others, var], [equation])
    with one_question():
        names = list(map(points.name, others))
        solutions = points.mapped_to(names).reverse().apply_range(points.mapped_to([points.name(var)]))
        everywhere = Points(ring, others, ()).mapped_to(names).range()
        if not solutions.is_single_valued() or not everywhere.is_subset(solutions.domain()):
            return None
        for _, piece in solutions.lexmin_pw_multi_aff().get_pw_aff(0).get_pieces():
            value = _as_a_polynomial(ring, piece, others)
            candidate = Points(ring, others, ())
            if ring.is_integer(value) and candidate.mapped_to([candidate.expression(value)]).is_equal(solutions):
                return value
    return None


def _as_a_polynomial(ring: Functions, function: isl.Aff, indices: Sequence[Var]) -> Poly:
    import islpy

    total = number(Fraction(str(function.get_constant_val())))
    for position, var in enumerate(indices):
        accumulate(total, ring.iota(var), Fraction(str(function.get_coefficient_val(islpy.dim_type.in_, position))))
    for position in range(function.dim(islpy.dim_type.div)):
        if coefficient := Fraction(str(function.get_coefficient_val(islpy.dim_type.div, position))):
            floor = ring.apply("floor", _as_a_polynomial(ring, function.get_div(position), indices))
            accumulate(total, floor, coefficient)
    return total
