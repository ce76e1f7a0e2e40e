"""The values that an input can take: its declared range, and for an index, those on which the reference runs."""

from __future__ import annotations

import math
from fractions import Fraction

from structeq.index.strided import Box, locate
from structeq.ir.graph import Variable
from structeq.ir.intervals import End, Interval
from structeq.logic.algebra.ring import Domain
from structeq.logic.blocks import INTEGER, Traits


def intersection(first: Domain, second: Domain) -> Domain:
    overlaps = ((max(a[0], b[0]), min(a[1], b[1])) for a in first for b in second)
    return [(low, high) for low, high in overlaps if low <= high]


class Domains:
    def __init__(self) -> None:
        self._known: dict[Variable, dict[Box, Domain]] = {}

    def restrict(self, variable: Variable, box: Box, domain: Domain) -> None:
        boxes = self._known.setdefault(variable, {})
        box = box.canonical()
        if box.is_nested:
            boxes[box] = intersection(boxes.get(box, domain), domain)

    def of(self, variable: Variable, box: Box) -> Domain:
        low, high = variable.bounds
        domain: Domain = [(-math.inf if low is None else low, math.inf if high is None else high)]
        for known, allowed in self._known.get(variable, {}).items():
            if type(locate(box, known)) is tuple:
                domain = intersection(domain, allowed) or domain
        return domain

    def traits(self, variable: Variable, box: Box, of_dtype: Traits) -> Traits:
        domain = intersection(self.of(variable, box), [of_dtype.range.ends]) or [of_dtype.range.ends]
        low, high = domain[0][0], domain[-1][1]
        if of_dtype.kind == INTEGER:
            return Traits(INTEGER, Interval(math.ceil(low), math.floor(high)))
        return Traits(of_dtype.kind, Interval(_as_written(low), _as_written(high)))


def _as_written(bound: End) -> End:
    """A bound of 0.1 is a tenth, as that literal is in a program."""
    return Fraction(str(bound)) if isinstance(bound, float) and math.isfinite(bound) else bound
