"""Sums and maxima over indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from structeq.logic.algebra.integer_sets import holds_for_some, is_affine, is_affine_condition, solved
from structeq.logic.algebra.ring import ONE, accumulate, add, as_factor, atom, number, scaled, subtract, without
from structeq.logic.algebra.substitution import Substitution
from structeq.logic.algebra.terms import Args, Atom, Factor, Head, Monomial, Poly, Var, simplest, size_of, variables_in


class Sums(Substitution):
    def rebuilt(self, head: Head, args: Args, changed: Callable[[Poly], Poly]) -> Poly:
        if head.kind == "greatest":
            return self.greatest([changed(item) for item in self._items(head.id, args)])
        if head.kind not in ("sum", "sup"):
            return super().rebuilt(head, args, changed)
        (body,), bound = self.open(head, args)
        return (self.sum if head.kind == "sum" else self.sup)(changed(body), bound)

    # Preparing a polynomial for a sum, or for the test for zero.

    def use_equations(self, poly: Poly, solve_for_indices: bool = False) -> Poly:
        """[a == b] * f(a) = [a == b] * f(b)."""
        total: Poly = {}
        for monomial, coefficient in poly.items():
            result = {monomial: coefficient}
            for factor in (f for f in monomial if self.heads[f[0]].kind == "eq" and len(monomial) > 1):
                solutions = self.solutions(self.heads[factor[0]], factor[1])
                data = [entry for entry in solutions if self.heads[entry[0][0]].kind != "iota"]
                if candidates := data or (solutions if solve_for_indices else []):
                    target, value = max(candidates, key=lambda entry: entry[0])
                    with self.only_if_defined():
                        holding = {without(m, factor): c for m, c in result.items() if factor in m}
                        rewritten = self.multiply({(factor,): 1}, self.substitute(holding, target, value))
                        result = add(rewritten, {m: c for m, c in result.items() if factor not in m})
            accumulate(total, result)
        return total

    def partial_fractions(self, poly: Poly) -> Poly:
        """With B = a + b, rewrite b / B as 1 - a / B, so that `s * (1 - s)` has one form for any sigmoid."""
        total: Poly = {}
        pending = dict(poly)
        while pending:
            reduced: Poly = {}
            for monomial, coefficient in pending.items():
                step = self._reduce_fraction(monomial)
                accumulate(total if step is None else reduced, {monomial: 1} if step is None else step, coefficient)
            pending = reduced
        return total

    def _reduce_fraction(self, monomial: Monomial) -> Poly | None:
        for index, args, exponent in monomial:
            head = self.heads[index]
            if head.kind != "base" or exponent > 0 or len(head.bodies[0]) != 2:
                continue
            names = dict(zip(head.params, args))
            terms = [(self.rename_monomial(m, names), c) for m, c in sorted(head.bodies[0].items())]
            pivots = [factor for factor in terms[1][0] if not self.heads[factor[0]].is_constant]
            if (
                not pivots
                or self.heads[pivots[-1][0]].kind == "sum"
                or any(f[:2] == pivots[-1][:2] for f in terms[0][0])
            ):
                continue
            powers = {factor[:2]: factor[2] for factor in monomial}
            present = powers.get(pivots[-1][:2], 0)
            if pivots[-1][2] < 0 or 0 <= present < pivots[-1][2]:
                continue
            (gone, weight), other = (terms[1], terms[0]) if present > 0 else terms
            if all(self.heads[f[0]].range.is_positive or powers.get(f[:2], 0) >= f[2] > 0 for f in gone):
                rest = [*monomial, *((i, a, -power) for i, a, power in gone)]
                self.spend(4)
                whole, part = self.product_of([*rest, (index, args, 1)]), self.product_of([*rest, *other[0]])
                return scaled(subtract(whole, scaled(part, other[1])), 1 / Fraction(weight))
        return None

    # Sums.

    def sum(self, poly: Poly, bound: Sequence[Var]) -> Poly:
        total: Poly = {}
        for monomial, coefficient in self.partial_fractions(poly).items():
            accumulate(total, self._sum_monomial(monomial, list(bound), is_prepared=False), coefficient)
        return total

    def _sum_monomial(self, monomial: Monomial, bound: list[Var], is_prepared: bool) -> Poly:
        self.spend(len(monomial) + 1)
        for factor in monomial:  # sum_i f(i) * sum_j g(i, j) = sum_i,j f(i) * g(i, j)
            head, (_, args, exponent) = self.heads[factor[0]], factor
            if head.kind == "sum" and type(exponent) is int and exponent > 0 and any(var in bound for var in args):
                opened = [self.open(head, args) for _ in range(exponent)]
                product = self.multiply_all([{without(monomial, factor): 1}, *(bodies[0] for bodies, _ in opened)])
                return self.sum(product, bound + [var for _, inner in opened for var in inner])
        for factor in (factor for factor in monomial if self.heads[factor[0]].kind == "eq"):
            solutions = self.solutions(self.heads[factor[0]], factor[1])
            indices = [
                entry for entry in solutions if self.heads[entry[0][0]].kind == "iota" and entry[0][1][0] in bound
            ]
            if (digit := self._leading_digit(factor, bound)) or indices:  # sum_v [v == t] f(v) = [0 <= t < n] f(t)
                target, value = digit or max(indices, key=lambda entry: entry[0][1])
                (var,), rest = target[1], monomial if digit else without(monomial, factor)
                inside = subtract(
                    self.is_positive(add(value, ONE)), self.is_positive(add(value, number(1 - size_of(var))))
                )
                with self.only_if_defined():
                    picked = self.multiply(inside, self.substitute({rest: 1}, target, value))
                    return self.sum(picked, [other for other in bound if other != var])
            elif self.is_thorough and (solution := self._solution_by_isl(factor, bound)):
                with self.only_if_defined():
                    picked = self.replace_index({without(monomial, factor): 1}, *solution)
                    return self.sum(picked, [other for other in bound if other != solution[0]])
            elif self.ignore_kinks and (free := self._counts_maxima(monomial, factor, bound)) is not None:
                return self.sum({without(monomial, factor): 1}, free)
        if not is_prepared and (rewritten := self.use_equations({monomial: 1})) != {monomial: 1}:
            return add(*(scaled(self._sum_monomial(m, bound, True), c) for m, c in rewritten.items()))
        cancelled = self._cancel_under_sum(monomial, bound)
        return self._split_sum(monomial, bound) if cancelled is None else cancelled

    def _leading_digit(self, equation: Factor, bound: list[Var]) -> tuple[Atom, Poly] | None:
        """An integer from data picks a place on an axis that was cut: `n * i + j == t` needs `i == floor(t / n)`."""
        difference = self.difference(self.heads[equation[0]], equation[1])
        places: Poly = {
            m: c for m, c in difference.items() if len(m) == 1 and self.heads[m[0][0]].kind == "iota" and m[0][2] == 1
        }
        value = subtract(places, difference)
        if len(places) < 2 or is_affine(self, value) or not self.is_integer(value):
            return None
        leading = max(places, key=lambda place: abs(Fraction(places[place])))
        radix, ((index, args, _),) = places.pop(leading), leading
        if args[0] not in bound or args[0] in variables_in([value]):
            return None
        lower = self.range_of(scaled(places, 1 / Fraction(radix)))
        if lower.low < 0 or lower.high >= 1:
            return None
        return (index, args), self.apply("floor", scaled(value, 1 / Fraction(radix)))

    def _solution_by_isl(self, equation: Factor, bound: list[Var]) -> tuple[Var, Poly] | None:
        """For an equation in which each bound index stands under a floor, as in a permutation by `//` and `%`."""
        indices = [var for var in equation[1] if var in bound] if is_affine_condition(self, equation) else []
        return next(((var, value) for var in indices if (value := solved(self, equation, var)) is not None), None)

    def _cancel_under_sum(self, monomial: Monomial, bound: list[Var]) -> Poly | None:
        """sum_i,j g(i) * f(i, j) / Z(i) = sum_i g(i), where Z(i) = sum_j f(i, j). Z may have other terms too."""
        for index, args, exponent in monomial:
            head, inner = self.heads[index], [var for var in bound if var not in args]
            if exponent > 0 or head.kind not in ("sum", "base") or not inner or len(inner) == len(bound):
                continue
            body = self.body(head, args) if head.kind == "base" else atom(head, args)
            pivot = self._pivot(head, args) if head.kind == "base" else (index, args, 1)
            if pivot is None:
                continue
            involved = tuple(factor for factor in monomial if any(var in inner for var in factor[1]))
            (folded, count), *others = self._split_sum(involved, inner).items() or [((), 0)]
            own = next((factor for factor in folded if factor[:2] == pivot[:2] and factor[2] >= 1), None)
            if own is not None and not others:
                rest = [*(factor for factor in monomial if factor not in involved), *folded, (*pivot[:2], -1)]
                remainder = subtract(body, {(pivot,): body[(pivot,)]})
                reduced = subtract(
                    self.product_of([*rest, (index, args, 1)]), self.multiply(self.product_of(rest), remainder)
                )
                return scaled(
                    self.sum(reduced, [var for var in bound if var in args]), count / Fraction(body[(pivot,)])
                )
        return None

    def _pivot(self, base: Head, args: Args) -> Factor | None:
        """A term of the base that is one sum, and is nowhere else in it."""
        body = sorted(base.bodies[0])
        for term in reversed(body):
            is_a_sum = len(term) == 1 and term[0][2] == 1 and self.heads[term[0][0]].kind == "sum"
            if is_a_sum and not any(factor[0] == term[0][0] for other in body if other != term for factor in other):
                return self.rename_monomial(term, dict(zip(base.params, args)))[0]
        return None

    def _counts_maxima(self, monomial: Monomial, factor: Factor, bound: list[Var]) -> list[Var] | None:
        """But for ties, sum_j [y(j) == max y] = 1. Returns the variables that are left."""
        for (index, args), value in self.solutions(self.heads[factor[0]], factor[1]):
            inner = [var for var in variables_in([value]) if var not in args]
            is_private = set(inner) <= set(bound) and not any(
                v in f[1] for f in without(monomial, factor) for v in inner
            )
            if (
                self.heads[index].kind == "sup"
                and is_private
                and any(apart >= set(inner) for apart in self.dependences.of(value).drivers.values())
                and self.sup(value, inner) == atom(self.heads[index], args)
            ):
                self.ignored_a_kink = True
                return [var for var in bound if var not in inner]
        return None

    def _split_sum(self, monomial: Monomial, bound: list[Var]) -> Poly:
        """Factors that share no summed index are summed apart, and an unused index gives its size."""
        outside: list[Factor] = []
        groups: list[tuple[set[Var], list[Factor]]] = []
        for factor in monomial:
            names, members = {var for var in factor[1] if var in bound}, [factor]
            if not names:
                outside.append(factor)
                continue
            for group in [group for group in groups if group[0] & names]:
                groups.remove(group)
                names, members = names | group[0], group[1] + members
            groups.append((names, members))
        for names, members in groups:
            head, args = self.close("sum", None, [{tuple(sorted(members)): 1}], sorted(names))
            outside.append((head.id, args, 1))
        count = math.prod(size_of(var) for var in bound if not any(var in names for names, _ in groups))
        return scaled(self.product_of(outside), count)

    def exists(self, condition: Poly, bound: Sequence[Var]) -> Poly:
        """Whether a comparison holds for some index. The ends of the range and the diagonal are tried as witnesses."""
        names = variables_in([condition])
        bound = [var for var in bound if var in names]
        if not bound:
            return condition
        none_holds = ONE
        for choice in range(2 + len(names)):
            remaining = condition
            for var in bound:
                peers = [self.iota(other) for other in names if other not in bound and size_of(other) <= size_of(var)]
                witnesses = [{}, number(size_of(var) - 1), *peers]
                remaining = self.replace_index(remaining, var, witnesses[min(choice, len(witnesses) - 1)])
            none_holds = self.multiply(none_holds, subtract(ONE, remaining))
            if not none_holds:
                return ONE
        if (truth := holds_for_some(self, condition, bound)) is not None:
            return number(int(truth))
        return self.is_positive(self.sum(condition, bound))

    # Maxima. They mostly cancel, so little is known of them.

    def sup(self, poly: Poly, bound: Sequence[Var]) -> Poly:
        """max_i (c + k * f(i)) = c + k * max_i f(i), for k > 0."""
        moving = {m: c for m, c in poly.items() if any(var in bound for _, args, _ in m for var in args)}
        if not moving:
            return poly
        fixed, bound = subtract(poly, moving), [var for var in bound if var in variables_in([moving])]
        candidates = []
        for constants, coefficient in self.leading(moving):
            size = abs(Fraction(coefficient))
            body, inner = scaled(self.divided(moving, constants), 1 / size), list[Var]()
            (monomial, weight), *rest = body.items()
            is_an_atom = not rest and weight == 1 and len(monomial) == 1 and monomial[0][2] == 1
            if is_an_atom and self.heads[monomial[0][0]].kind == "greatest":
                greatest = self.greatest([self.sup(item, bound) for item in self._items(*monomial[0][:2])])
                return add(fixed, self.multiply({constants: simplest(size)}, greatest))
            if is_an_atom and self.heads[monomial[0][0]].kind == "sup":
                (body,), inner = self.open(self.heads[monomial[0][0]], monomial[0][1])
            head, args = self.close("sup", None, [body], [*bound, *inner])
            candidates.append((head.id, args, constants, simplest(size)))
        index, args, constants, coefficient = min(candidates)
        return add(fixed, self.multiply({constants: coefficient}, atom(self.heads[index], args)))

    def is_positive(self, poly: Poly) -> Poly:
        """For integers, [max_i f(i) > c] says that some f(i) > c, and [max_i f(i) < c] that all are below."""
        moving = [(monomial, coefficient) for monomial, coefficient in poly.items() if monomial]
        if len(moving) == 1 and len(moving[0][0]) == 1:
            ((index, args, exponent),), coefficient = moving[0]
            if (head := self.heads[index]).kind == "sup" and head.is_integer and exponent == 1:
                (body,), bound = self.open(head, args)
                holds = self.is_positive(add(scaled(body, coefficient), number(poly.get((), 0))))
                if coefficient > 0:
                    return self.exists(holds, bound)
                return subtract(ONE, self.exists(subtract(ONE, holds), bound))
        return super().is_positive(poly)

    def _items(self, greatest: int, args: Args) -> list[Poly]:
        return [self.body(self.heads[index], inner) for ((index, inner, _),) in self.body(self.heads[greatest], args)]

    def greatest(self, polys: Sequence[Poly]) -> Poly:
        """The greatest of several, whatever their order or grouping."""
        items: Poly = {}
        for poly in polys:
            factor = as_factor(poly)
            if factor and factor[2] == 1 and self.heads[factor[0]].kind == "greatest":
                items |= self.body(self.heads[factor[0]], factor[1])
            else:
                items |= atom(*self.close("item", None, [poly]))
        return polys[0] if len(items) == 1 else atom(*self.close("greatest", None, [items]))
