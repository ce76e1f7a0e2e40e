"""An atom as a function of the places at which it reads.

`exp(x[i + 1])` and `exp(x[2 * j])` are different atoms, but one template, `exp(x[_])`, at the places `i + 1` and
`2 * j`. Two atoms with one template are equal wherever their places are.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from structeq.index.strided import Box
from structeq.logic.algebra.integer_sets import is_affine
from structeq.logic.algebra.ring import Ring, add, atom, number, scaled, subtract
from structeq.logic.algebra.terms import Args, Head, Poly, Var, size_of, variables_in

Binders = Mapping[Var, int]  # the indices that a sum within the atom binds, each with its number


class View(NamedTuple):
    """An unknown that is a box of a larger array."""

    array: Hashable
    box: Box


class Reading(NamedTuple):
    template: int
    places: tuple[Poly, ...]  # affine, with whole coefficients


class Templates:
    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self.views: dict[int, View] = {}  # by leaf
        self._known: dict[Hashable, Reading] = {}  # at the head's own parameters
        self._numbers: dict[Hashable, int] = {}

    def named(self, *parts: Hashable) -> int:
        return self._numbers.setdefault(parts, len(self._numbers))

    def of_atom(self, index: int, args: Args, binders: Binders) -> Reading:
        ring, head = self._ring, self._ring.heads[index]
        ring.spend(1)
        if not head.contains:  # a leaf may be given one index twice, which renaming cannot do
            return self._of_head(head, args, binders)
        own = head.parameters
        key = (index, *map(binders.get, args))
        if key not in self._known:
            self._known[key] = self._of_head(head, own, {p: binders[a] for p, a in zip(own, args) if a in binders})
        template, places = self._known[key]
        return Reading(template, tuple(ring.rename(place, dict(zip(own, args))) for place in places))

    def _of_head(self, head: Head, args: Args, binders: Binders) -> Reading:
        ring = self._ring
        if head.kind == "iota":
            if args[0] in binders:
                return Reading(self.named("bound", binders[args[0]]), ())
            return Reading(self.named("place"), (atom(head, args),))
        if head.kind == "leaf":
            return self._of_element(head, [ring.iota(var) for var in args], binders)
        if head.kind in ("gt", "eq"):
            return self._joined(head.kind, [self._of_poly(ring.difference(head, args), binders, is_an_index=True)])
        bodies, bound = ring.open(head, args)
        if head.kind == "at":
            return self._of_element(ring.heads[head.payload], bodies, binders)
        first = max(binders.values(), default=-1) + 1
        inner = {**binders, **{var: first + position for position, var in enumerate(bound)}}
        parts = [self._of_poly(body, inner, is_an_index=False) for body in bodies]
        return self._joined((head.kind, head.payload, first, *map(size_of, bound)), parts)

    def _of_element(self, leaf: Head, indices: list[Poly], binders: Binders) -> Reading:
        name: Hashable = leaf.id
        if (view := self.views.get(leaf.id)) is not None:
            name = ("array", view.array)
            indices = [add(number(view.box.offset), *map(scaled, indices, view.box.strides))]
        return self._joined(("element", name), [self._of_poly(index, binders, is_an_index=True) for index in indices])

    def _of_poly(self, poly: Poly, binders: Binders, is_an_index: bool) -> Reading:
        """The terms that are affine in the atom's own indices become one place."""
        place = {
            monomial: coefficient
            for monomial, coefficient in poly.items()
            if coefficient.denominator == 1
            and is_affine(self._ring, {monomial: 1})
            and not any(var in binders for var in variables_in([{monomial: 1}]))
        }
        has_a_place = is_an_index or any(place)
        terms = [Reading(self.named("place"), (place,))] if has_a_place else []
        for monomial, coefficient in (subtract(poly, place) if has_a_place else poly).items():
            factors = (self._joined(power, [self.of_atom(index, args, binders)]) for index, args, power in monomial)
            terms.append(self._joined(("product", coefficient), _in_order(factors)))
        return self._joined("terms", _in_order(terms))

    def _joined(self, label: Hashable, parts: list[Reading]) -> Reading:
        places = itertools.chain.from_iterable(part.places for part in parts)
        return Reading(self.named(label, *(part.template for part in parts)), tuple(places))


def _in_order(readings: Iterable[Reading]) -> list[Reading]:
    return sorted(readings, key=lambda reading: (reading.template, [place.get((), 0) for place in reading.places]))
