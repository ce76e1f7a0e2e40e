"""Showing that a polynomial is zero by what its indices do: masks, shifts, prefix sums, `//` and `%`.

With its sums opened, each term is a product of templates, read at the points of an integer set. The polynomial is zero
if, for each product and each choice of places, the coefficients cancel. isl decides that for all points at once.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from structeq.logic.algebra.integer_sets import Points, is_affine, is_affine_condition, one_question, scaled_by
from structeq.logic.algebra.ring import Ring, without
from structeq.logic.algebra.templates import Templates
from structeq.logic.algebra.terms import Factor, Monomial, Poly, Rational, Var, variables_in
from structeq.logic.budgets import BUDGETS

if TYPE_CHECKING:
    import islpy as isl

_MAX_ORDERS = 24  # of the factors of one product that have the same template


class _Read(NamedTuple):
    template: int
    places: list[str]


class _Parts(NamedTuple):
    """A product, as the points where its conditions hold, one affine factor, and the other factors."""

    points: Points
    is_masked: bool
    weight: str | None
    factors: list[Factor]


class _Term(NamedTuple):
    """`coefficient * weight * (the product of the reads)`, summed over the points that share the free indices."""

    coefficient: Rational
    weight: str | None  # an affine factor
    reads: list[_Read]
    points: Points
    bound: list[Var]
    is_masked: bool


def reads_bits(ring: Ring, poly: Poly) -> bool:
    """Whether it divides integers from data by constants. Then isl gets all that is affine in those too."""
    bodies = (head.bodies[0] for head in ring.heads_in(poly) if head.kind == "floor")
    return any(is_affine(ring, body, with_data=True) and not is_affine(ring, body) for body in bodies)


def vanishes(ring: Ring, templates: Templates, poly: Poly) -> bool:
    if len(poly) > BUDGETS.residue.amount:
        return False
    free, products, on_bits = variables_in([poly]), collections.defaultdict(list), reads_bits(ring, poly)
    opened = [term for monomial, c in poly.items() for term in _with_sums_opened(ring, monomial, c, [])]
    with_indices = {f for monomial, _, _ in opened for f in monomial if is_affine_condition(ring, f, with_data=True)}
    as_indices = frozenset().union(*(ring.heads[index].contains for index, _, _ in with_indices))
    parts = [_parts(ring, monomial, free + bound, on_bits, as_indices) for monomial, _, bound in opened]
    integers = {integer for own in parts for integer in own.points.data}
    summed = {index for index, args in integers if not set(args) <= set(free)}
    shared = [integer for integer in integers if integer[0] not in summed]  # every term is split by their values
    for own, (_, coefficient, bound) in zip(parts, opened):
        own.points.range_over(sorted(shared))
        term = _term(templates, own, coefficient, bound)
        products[tuple(read.template for read in term.reads)].append(term)
    groups = sorted(products.values(), key=len)
    if any(_cannot_cancel(terms) for terms in groups):
        return False
    return all(_cancel(terms, free) for terms in groups)


def _cannot_cancel(terms: list[_Term]) -> bool:
    """A quick answer for most polynomials that are not zero."""
    has_one_sign = len({term.coefficient > 0 for term in terms}) == 1 and not any(term.weight for term in terms)
    return has_one_sign and not all(term.is_masked for term in terms)


def _with_sums_opened(
    ring: Ring, monomial: Monomial, coefficient: Rational, bound: list[Var]
) -> Iterator[tuple[Monomial, Rational, list[Var]]]:
    for factor in monomial:
        index, args, exponent = factor
        if ring.heads[index].kind == "sum" and type(exponent) is int and exponent > 0:
            copies = [ring.open(ring.heads[index], args) for _ in range(exponent)]
            product = ring.multiply_all([{without(monomial, factor): coefficient}, *(body for (body,), _ in copies)])
            for term in product.items():
                yield from _with_sums_opened(ring, *term, bound + [var for _, own in copies for var in own])
            return
    yield monomial, coefficient, bound


def _parts(ring: Ring, monomial: Monomial, indices: list[Var], on_bits: bool, as_indices: frozenset[int]) -> _Parts:
    """`as_indices` are the heads that are compared with indices, so that isl needs every condition on them."""

    def is_for_isl(factor: Factor) -> bool:
        needs_an_index = not on_bits and not ring.heads[factor[0]].contains <= as_indices
        return is_affine_condition(ring, factor, with_data=True, needs_an_index=needs_an_index)

    conditions = list(filter(is_for_isl, monomial))
    points, weight = Points(ring, indices, conditions), None
    factors = [factor for factor in monomial if factor not in conditions]
    numbers = (factor for factor in factors if ring.heads[factor[0]].kind not in ("gt", "eq"))
    affine = [factor for factor in numbers if is_affine(ring, {((*factor[:2], 1),): 1}, with_data=on_bits)]
    if len(affine) == 1 and affine[0][2] == 1:
        factors.remove(affine[0])
        weight = points.expression({(affine[0],): 1})
    return _Parts(points, bool(conditions), weight, factors)


def _term(templates: Templates, parts: _Parts, coefficient: Rational, bound: list[Var]) -> _Term:
    points, is_masked, weight, factors = parts
    reads = []
    for index, args, exponent in factors:
        template, places = templates.of_atom(index, args, {})
        is_a_product = type(exponent) is int and 0 < exponent <= BUDGETS.power.amount
        copies, power = (exponent, 1) if is_a_product else (1, exponent)
        reads += [_Read(templates.named("power", template, power), list(map(points.expression, places)))] * int(copies)
    for (index, args), value in points.data.items():  # f(y) = the sum over v of [y == v] * f(v)
        template, places = templates.of_atom(index, args, {})
        reads.append(_Read(templates.named("equals", template), [*map(points.expression, places), value]))
    return _Term(coefficient, weight, sorted(reads), points, bound, is_masked)


def _cancel(terms: list[_Term], free: list[Var]) -> bool:
    denominator = math.lcm(*(term.coefficient.denominator for term in terms))
    images = [
        (term, [*map(term.points.name, free), *(place for read in reads for place in read.places)])
        for term in terms
        for reads in _orders(term.reads)
    ]
    # A place that repeats another in every term tells no points apart.
    columns = list(dict.fromkeys(zip(*(image for _, image in images), strict=True)))
    if len(columns) > BUDGETS.places.amount:
        return False
    total: isl.PwAff | None = None
    with one_question():
        for row, (term, _) in enumerate(images):
            if (weight := _weight_at(term, [column[row] for column in columns])) is None:
                return False
            weight = scaled_by(weight, int(term.coefficient * denominator))
            total = weight if total is None else total.union_add(weight).coalesce()
        assert total is not None
        return total.non_zero_set().is_empty()


def _orders(reads: list[_Read]) -> Iterator[Sequence[_Read]]:
    """`x[i] * x[j]` is `x[j] * x[i]`, so every term of a product is counted once in each order."""
    runs = [list(run) for _, run in itertools.groupby(reads, lambda read: read.template)]
    if math.prod(math.factorial(len(run)) for run in runs) > _MAX_ORDERS:
        yield reads
        return
    for order in itertools.product(*map(itertools.permutations, runs)):
        yield list(itertools.chain.from_iterable(order))


def _weight_at(term: _Term, image: list[str]) -> isl.PwAff | None:
    """For each value of the image, the total weight of the points that give it. None if that is not affine."""
    points = term.points
    sources = points.mapped_to(image).reverse()
    if sources.is_single_valued():
        return sources.apply_range(points.mapped_to([term.weight or "1"])).lexmin_pw_multi_aff().get_pw_aff(0)
    if term.weight:
        return None
    for name in map(points.name, term.bound):
        if points.mapped_to([*image, name]).is_injective():
            return _count(sources.apply_range(points.mapped_to([name])))
    return None


def _count(values: isl.Map) -> isl.PwAff | None:
    """How many integers each point is mapped to, if they are consecutive."""
    import islpy

    first, last, line = values.lexmin(), values.lexmax(), values.get_space().range()
    between = first.apply_range(islpy.Map.lex_le(line)).intersect(last.apply_range(islpy.Map.lex_ge(line)))
    if not between.is_subset(values):
        return None
    low, high = (end.lexmin_pw_multi_aff().get_pw_aff(0) for end in (first, last))
    return high.sub(low).add(values.domain().indicator_function())
