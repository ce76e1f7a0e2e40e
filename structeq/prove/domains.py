"""The values that an input can take: its declared range, and for an index, those on which the reference runs."""

from __future__ import annotations

import math

from structeq.core.graph import Variable
from structeq.core.strided import Box, locate
from structeq.prove.algebra.comparisons import Domain
from structeq.prove.blocks import INTEGER, Traits
from structeq.prove.intervals import Interval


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
        domain = intersection(self.of(variable, box), [of_dtype.range[:2]]) or [of_dtype.range[:2]]
        low, high = domain[0][0], domain[-1][1]
        return Traits(
            of_dtype.kind,
            Interval(math.ceil(low), math.floor(high)) if of_dtype.kind == INTEGER else Interval(low, high),
        )
