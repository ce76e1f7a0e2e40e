"""Putting a value in place of an atom or an index, and solving equations for one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction

from structeq.logic.algebra.comparisons import Comparisons
from structeq.logic.algebra.functions import Undefined
from structeq.logic.algebra.ring import accumulate, atom, scaled
from structeq.logic.algebra.terms import Args, Atom, Factor, Head, Poly, Var, size_of, variables_in


class Substitution(Comparisons):
    def __init__(self, ignore_kinks: bool = False) -> None:
        super().__init__(ignore_kinks)
        self.is_thorough = False  # whether to apply the rules too that cost more than they usually bring

    def substitute(self, poly: Poly, target: Atom, value: Poly) -> Poly:
        """Replace an atom at any depth. Replacing an index's `iota` replaces the index, in arguments too."""
        index, args = target
        var = args[0] if self.heads[index].kind == "iota" else None

        def is_affected(factor: Factor) -> bool:
            if var is not None:
                return var in factor[1]
            return factor[:2] == target or (index in self.heads[factor[0]].contains and set(args) <= set(factor[1]))

        def replaced(head: Head, own: Args) -> Poly:
            if (head.id, own) == target:
                return value
            if head.kind == "leaf":
                return self._at(head, [value if index == var else self.iota(index) for index in own])
            return self.rebuilt(head, own, lambda body: self.substitute(body, target, value))

        total: Poly = {}
        for monomial, coefficient in poly.items():
            parts = [{tuple(factor for factor in monomial if not is_affected(factor)): coefficient}]
            for factor in filter(is_affected, monomial):
                parts.append(self.power(replaced(self.heads[factor[0]], factor[1]), factor[2]))
            accumulate(total, self.multiply_all(parts))
        return total

    def replace_index(self, poly: Poly, var: Var, value: Poly) -> Poly:
        ((target,),) = self.iota(var)
        return self.substitute(poly, target[:2], value)

    def rebuilt(self, head: Head, args: Args, changed: Callable[[Poly], Poly]) -> Poly:
        """The function that an atom is, of other bodies."""
        if head.kind in ("gt", "eq"):
            difference = changed(self.difference(head, args))
            return self.is_positive(difference) if head.kind == "gt" else self.is_zero(difference)
        bodies = [changed(body) for body in self.open(head, args)[0]]
        if head.kind == "at":
            return self._at(self.heads[head.payload], bodies)
        return bodies[0] if head.kind == "base" else self.apply(head.function, *bodies)

    def thoroughly(self, poly: Poly) -> Poly:
        """The polynomial, built again from its leaves with all rules."""

        @functools.cache
        def again(head: Head) -> Poly:
            return self.rebuilt(head, head.parameters, rebuild)

        def rebuild(body: Poly) -> Poly:
            total: Poly = {}
            for monomial, coefficient in body.items():
                parts = []
                for index, args, exponent in monomial:
                    head = self.heads[index]
                    names = dict(zip(head.parameters, args))
                    own = self.rename(again(head), names) if head.contains else atom(head, args)
                    parts.append(self.power(own, exponent))
                accumulate(total, self.multiply_all(parts), coefficient)
            return total

        outer, self.is_thorough = self.is_thorough, True
        try:
            return rebuild(poly)
        finally:
            self.is_thorough = outer

    def _at(self, leaf: Head, indices: Sequence[Poly]) -> Poly:
        return self.by_cases(lambda *polys: self._element(leaf, polys), *indices)

    def _element(self, leaf: Head, indices: Sequence[Poly]) -> Poly:
        names = [variables_in([index]) for index in indices]
        if all(
            len(found) == 1 and size_of(found[0]) == size_of(param) and index == self.iota(found[0])
            for index, found, param in zip(indices, names, leaf.params)
        ):
            return atom(leaf, tuple(found[0] for found in names))
        return atom(*self.close("at", leaf.id, indices))

    @contextmanager
    def only_if_defined(self) -> Iterator[None]:
        """Skip the rest of the block if a substitution in it reaches something undefined."""
        outer, self.refuses_undefined = self.refuses_undefined, True
        try:
            yield
        except Undefined:
            pass
        finally:
            self.refuses_undefined = outer

    def solutions(self, condition: Head, args: Args) -> list[tuple[Atom, Poly]]:
        """The atoms that an equation can be solved for, each with its value."""
        difference, found = self.difference(condition, args), []
        for monomial, coefficient in difference.items():
            if len(monomial) != 1 or monomial[0][2] != 1 or self.heads[monomial[0][0]].is_constant:
                continue
            index, own, _ = monomial[0]
            rest = {other: value for other, value in difference.items() if other != monomial}
            others = [factor for other in rest for factor in other]
            if self.heads[index].kind == "iota":
                is_alone = abs(coefficient) == 1 and self.is_integer(rest) and all(own[0] not in f[1] for f in others)
            else:
                is_alone = all(f[:2] != (index, own) and index not in self.heads[f[0]].contains for f in others)
            if is_alone:
                found.append(((index, own), scaled(rest, -1 / Fraction(coefficient))))
        return found
