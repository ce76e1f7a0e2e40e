"""Denominators, logarithms and exponentials whose arguments are equal only by what their indices do.

A softmax's sum under a mask is such a one, against the sum over the tiles below the diagonal and the tile on it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from structeq.logic.algebra.integer_sets import is_affine_condition
from structeq.logic.algebra.ring import ONE, Ring, accumulate, add, atom, scaled, subtract
from structeq.logic.algebra.terms import Atom, Head, Monomial, Poly, size_of, variables_in

_MAX_CONDITIONS = 3
_MAX_ATOMS = 6


def vanishes_by_congruence(ring: Ring, poly: Poly, vanishes: Callable[[Poly], bool]) -> bool:
    """`vanishes` shows that a polynomial is zero by its indices."""
    if not 1 < len(_wrapped_sums(ring, poly)) <= _MAX_ATOMS * 2 and not _has_few_exponentials_of_sums(ring, poly):
        return False
    conditions = [own for own in dict.fromkeys(ring.conditions_in([poly])) if is_affine_condition(ring, (*own, 1))]
    for guard, case in _cases(ring, poly, conditions if len(conditions) <= _MAX_CONDITIONS else []):

        def holds_here(difference: Poly, guard: Poly = guard) -> bool:
            guarded = ring.multiply(guard, difference)
            return not guarded or vanishes(guarded)

        case = _with_equal_exponentials_joined(ring, case, holds_here)
        if not holds_here(_with_equal_atoms_joined(ring, case, holds_here)):
            return False
    return True


def _cases(ring: Ring, poly: Poly, conditions: list[Atom]) -> Iterator[tuple[Poly, Poly]]:
    """Guards that add up to 1, each with what the polynomial is under it."""
    if not conditions:
        yield ONE, poly
        return
    holds: Poly = {((*conditions[0], 1),): 1}
    for truth, own in ((True, holds), (False, subtract(ONE, holds))):
        for guard, case in _cases(ring, ring.assuming(poly, conditions[0], truth), conditions[1:]):
            if both := ring.multiply(own, guard):
                yield both, case


def _wrapped_sums(ring: Ring, poly: Poly) -> list[Atom]:
    factors = (factor for monomial in poly for factor in monomial)
    atoms = (factor[:2] for factor in factors if _is_wrapped(ring.heads[factor[0]], factor[2] < 0))
    return [own for own in dict.fromkeys(atoms) if _has_a_sum(ring, ring.heads[own[0]])]


def _is_wrapped(head: Head, divides: bool) -> bool:
    return head.kind in ("base", "log") or (head.kind == "sum" and divides)


def _has_a_sum(ring: Ring, head: Head) -> bool:
    return head.kind == "sum" or any(ring.heads[inner].kind == "sum" for inner in head.contains)


def _has_few_exponentials_of_sums(ring: Ring, poly: Poly) -> bool:
    heads = (ring.heads[index] for monomial in poly for index, _, _ in monomial)
    return len(poly) <= _MAX_ATOMS and any(head.kind == "exp" and _has_a_sum(ring, head) for head in heads)


def _with_equal_exponentials_joined(ring: Ring, poly: Poly, is_zero: Callable[[Poly], bool]) -> Poly:
    """Of terms that are otherwise alike. All the exponentials of one term count as one."""
    if not _has_few_exponentials_of_sums(ring, poly):
        return poly
    total: Poly = {}
    earlier: dict[Monomial, list[tuple[Poly, Monomial]]] = {}
    for monomial, coefficient in poly.items():
        powers = [factor for factor in monomial if ring.heads[factor[0]].kind == "exp"]
        exponent = add(*(scaled(ring.body(ring.heads[index], args), power) for index, args, power in powers))
        rivals = earlier.setdefault(tuple(factor for factor in monomial if factor not in powers), [])
        model = next((term for theirs, term in rivals if is_zero(subtract(exponent, theirs))), None)
        if model is None:
            rivals.append((exponent, model := monomial))
        accumulate(total, {model: coefficient})
    return total


def _with_equal_atoms_joined(ring: Ring, poly: Poly, is_zero: Callable[[Poly], bool]) -> Poly:
    """Atoms that are equal, or opposite, become one unknown."""
    atoms = _wrapped_sums(ring, poly)
    if len(atoms) > _MAX_ATOMS:
        return poly

    @functools.cache
    def argument(own: Atom) -> Poly:
        head = ring.heads[own[0]]
        return atom(head, own[1]) if head.kind == "sum" else ring.body(head, own[1])

    powers = {(factor[:2], factor[2]) for monomial in poly for factor in monomial}
    unsigned = {own for own, power in powers if power.denominator != 1 or ring.heads[own[0]].kind == "log"}
    models: dict[Atom, tuple[Atom, int]] = {}  # with the sign
    for own in atoms:
        is_a_logarithm = ring.heads[own[0]].kind == "log"
        firsts = (first for first in atoms if models.get(first) == (first, 1))
        rivals = [first for first in firsts if (ring.heads[first[0]].kind == "log") == is_a_logarithm]
        trials = ((first, sign) for sign in ((1,) if own in unsigned else (1, -1)) for first in rivals)
        equal = (trial for trial in trials if is_zero(subtract(argument(own), scaled(argument(trial[0]), trial[1]))))
        models[own] = next(equal, (own, 1))
    total: Poly = {}
    for monomial, coefficient in poly.items():
        factors = []
        for index, args, power in monomial:
            model, sign = models.get((index, args), (None, 1))
            is_opened = power > 0 and ring.heads[index].kind == "sum"  # it is a factor here, and not a denominator
            if model is None or is_opened:
                factors.append((index, args, power))
            else:
                factors.append((*_unknown_for(ring, model), power))
                coefficient = -coefficient if sign < 0 and power % 2 else coefficient
        accumulate(total, ring.product_of(factors), coefficient)
    return total


def _unknown_for(ring: Ring, model: Atom) -> Atom:
    indices = tuple(variables_in([{((*model, 1),): 1}]))
    return ring.head("leaf", ("the value of", model), list(map(size_of, indices))).id, indices
