"""From blocks to polynomials. A block that is cut is an unknown, of which only its sign and kind are kept."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import NamedTuple

from structeq.ir.graph import Variable
from structeq.ir.intervals import Interval
from structeq.logic.algebra import Algebra, OutOfBudget, Poly, variable
from structeq.logic.algebra.integer_sets import holds_for_some
from structeq.logic.algebra.order import Rank
from structeq.logic.algebra.ring import ONE, Domain, add, as_number, atom, number, scaled, subtract
from structeq.logic.algebra.templates import View
from structeq.logic.algebra.terms import variables_in
from structeq.logic.blocks import BOOLEAN, REAL, UNINTERPRETED, Block, Ref, blocks_under, is_opaque, renamed
from structeq.logic.budgets import BUDGETS
from structeq.logic.domains import Domains, intersection
from structeq.logic.kinks import Kinks
from structeq.logic.literals import exact

_KEPT = {True: Interval(-1, 1), False: Interval(-1, 15)}
"""The ranges that an unknown keeps, by whether it is real."""


class Unknown(NamedTuple):
    """All that a lemma may use about a block that it does not open."""

    sizes: tuple[int, ...]
    kind: int
    range: Interval
    domain: tuple[tuple[float, float], ...]


class Polynomials:
    def __init__(self, domains: Domains, ignore_kinks: bool = False) -> None:
        self.algebra, self._domains = Algebra(ignore_kinks), domains
        self._fixed: dict[Block, Poly] = {}
        self._kinks = Kinks()

    def decide(self, condition: Block) -> bool | None:
        """The truth of a condition on integers alone, if it is the same for all of them."""
        try:
            with self.algebra.within(BUDGETS.decision):
                self.translate([condition], (), self._fixed)
                truth = as_number(self._fixed[condition])
                return self._decide_by_indices(self._fixed[condition]) if truth is None else bool(truth)
        except OutOfBudget:
            return None

    def _decide_by_indices(self, condition: Poly) -> bool | None:
        """Bounds have decided all that they can, which is everything for a single comparison with no floor."""
        heads = self.algebra.heads_in(condition)
        if len(set(self.algebra.conditions_in([condition]))) == 1 and not any(head.kind == "floor" for head in heads):
            return None
        indices = variables_in([condition])
        if holds_for_some(self.algebra, condition, indices) is False:
            return False
        return True if holds_for_some(self.algebra, subtract(ONE, condition), indices) is False else None

    def unknown(self, block: Block) -> Unknown:
        bounds, domain = block.range, tuple[tuple[float, float], ...]()
        if (
            block.op == "leaf"
            and block.kind != REAL
            and isinstance(block.attr[0], Variable)
            and block.attr[2] == "value"
        ):
            allowed: Domain = intersection(self._domains.of(*block.attr[:2]), [bounds.ends])
            domain = tuple((math.ceil(low), math.floor(high)) for low, high in allowed) if len(allowed) > 1 else ()
        elif block.op not in UNINTERPRETED and not bounds.lies_in(_KEPT[block.kind == REAL]):  # so layers look alike
            low, high = (0 if bounds.low >= 0 else -math.inf), (0 if bounds.high <= 0 else math.inf)
            bounds = Interval(low, high, low == 0 and bounds.is_positive, high == 0 and bounds.is_negative)
            if block.kind != REAL and bounds.is_positive:
                bounds = Interval(1, high)
        return Unknown(block.sizes, block.kind, bounds, domain)

    def relations(self, cuts: Sequence[Block], with_addresses: bool) -> Hashable:
        """What a lemma may use about its unknowns together."""
        kinks = self._kinks.relations(cuts) if self.algebra.ignore_kinks else None
        if not with_addresses:
            return kinks
        views, arrays = map(view_of, cuts), dict[Hashable, int]()
        return kinks, tuple(view and (arrays.setdefault(view.array, len(arrays)), view.box) for view in views)

    def translate(
        self, roots: Iterable[Block], cuts: Container[Block], terms: dict[Block, Poly], splits_maxima: bool = True
    ) -> None:
        """Add to `terms` the polynomial of each root, over the indices `variable(size, position)`.

        A maximum that is split into cases can meet a `where`. One that is kept whole can be reordered and regrouped.
        """
        roots = list(roots)
        opened = blocks_under(roots, _Stops(cuts, terms))
        links = _inner_links(opened, roots, ("greatest",) if splits_maxima else ("greatest", "maximum"))
        for block in opened:
            if block in links:
                continue
            if (exponent := _softplus_of(block, cuts)) is not None:
                terms[block] = self.algebra.apply("softplus", self.term(exponent, block.sizes, terms))
                continue
            operands = [self.term(ref, block.sizes + block.inner, terms) for ref in _through(links, block.operands)]
            if splits_maxima or not is_a_maximum(block):
                terms[block] = self._open(block, operands)
            else:
                terms[block] = self.algebra.greatest(
                    operands if len(operands) > 1 else [*operands, scaled(operands[0], -1)]
                )
        for root in roots:
            self.term((root, tuple(range(len(root.sizes)))), root.sizes, terms)

    def term(self, ref: Ref, sizes: tuple[int, ...], terms: dict[Block, Poly]) -> Poly:
        block, args = ref
        if block not in terms:
            terms[block] = self._atom(block)
        if all(position == var for position, var in enumerate(args)):
            return terms[block]
        names = {
            variable(size, position): variable(size, var) for position, (size, var) in enumerate(zip(block.sizes, args))
        }
        return self.algebra.rename(terms[block], names)

    def _atom(self, block: Block) -> Poly:
        algebra, known = self.algebra, self.unknown(block)
        head = algebra.head("leaf", (block, known), block.sizes, range=known.range, is_integer=known.kind != REAL)
        if algebra.ignore_kinks:
            algebra.dependences.known[head.id] = self._kinks.dependence(block)
        if view := view_of(block):
            algebra.templates.views[head.id] = view
        if known.domain:
            algebra.domains[head.id] = known.domain
        value = atom(head, head.params)
        return algebra.is_positive(value) if known.kind == BOOLEAN else value

    def _open(self, block: Block, operands: list[Poly]) -> Poly:
        algebra, op, attr = self.algebra, block.op, block.attr
        bound = [variable(size, position) for position, size in enumerate(block.inner, len(block.sizes))]
        match op:
            case "const":
                return algebra.constant(attr)
            case "affine":
                steps = (
                    scaled(algebra.iota(variable(size, k)), stride)
                    for k, (size, stride) in enumerate(zip(block.sizes, attr[1]))
                )
                return add(number(attr[0]), *steps)
            case "lowest":
                return atom(algebra.head("leaf", "lowest"))
            case "add":
                return add(*operands)
            case "mul" | "and":
                return algebra.multiply_all(operands)
            case "pow":
                return algebra.power(operands[0], attr)
            case "fn":
                value = algebra.apply(attr, *operands)
                return algebra.is_positive(value) if block.kind == BOOLEAN else value
            case "where":
                return algebra.choose(*operands)
            case "eq" if algebra.keeps_equations and (values := _common_values(block)):
                cases = ([algebra.is_zero(subtract(own, number(value))) for own in operands] for value in values)
                return add(*map(algebra.multiply_all, cases))
            case "gt" | "eq":
                return (algebra.is_positive if op == "gt" else algebra.is_zero)(subtract(*operands))
            case "not":
                return subtract(ONE, operands[0])
            case "or":
                return subtract(ONE, algebra.multiply_all(subtract(ONE, operand) for operand in operands))
            case "maximum":
                return functools.reduce(functools.partial(algebra.apply, "maximum"), operands)
            case "greatest":
                return algebra.greatest(operands)
            case "sum":
                return algebra.sum(algebra.multiply_all(operands), bound)
            case "max":
                return algebra.sup(operands[0], bound)
            case "row":
                return algebra.rank(Rank(attr[0], False, operands[0], operands[2], bound[0]))
            case "any":
                return algebra.exists(operands[0], bound)
        raise AssertionError(f"a {op} block cannot be opened")


def view_of(block: Block) -> View | None:
    if block.op == "leaf":
        source, box, part, _ = block.attr
        return View((source, part), box)
    if block.op == "result":
        part, box, _ = block.attr
        return View((block.operands[0][0], part), box)
    return None


def _common_values(equation: Block) -> range:
    """Those that two integers from data can both have, if they are few."""
    operands = [operand for operand, _ in equation.operands]
    if not all(own.varies and own.kind != REAL and own.range.lies_in(_KEPT[False]) for own in operands):
        return range(0)
    return range(max(int(own.range.low) for own in operands), min(int(own.range.high) for own in operands) + 1)


def is_a_maximum(block: Block) -> bool:
    return block.kind == REAL and (block.op == "maximum" or (block.op == "fn" and block.attr == "abs"))


def _inner_links(opened: Sequence[Block], roots: Sequence[Block], ops: Container[str]) -> set[Block]:
    """The maxima that only other maxima use. Taking a whole chain at once costs its length, and not the square."""
    links = {block for block in opened if block.op in ops and block.kind == REAL}
    return links.difference(roots, (operand for block in opened if block not in links for operand, _ in block.operands))


def _through(links: Container[Block], operands: Sequence[Ref]) -> Sequence[Ref]:
    """The operands, with each link replaced by its own."""
    if not any(block in links for block, _ in operands):
        return operands
    pending, seen = list(operands), dict[Ref, None]()
    while pending:
        if (ref := pending.pop()) not in seen:
            seen[ref] = None
            pending += [renamed(operand, ref[1]) for operand in ref[0].operands if ref[0] in links]
    return [ref for ref in seen if ref[0] not in links]


def _softplus_of(block: Block, cuts: Container[Block]) -> Ref | None:
    """The p of a block that is log(1 + exp(p)), where the window opens all of that."""
    if block.op != "fn" or block.attr not in ("log", "log1p"):
        return None
    (inner,) = block.operands
    if block.attr == "log":
        if inner[0].op != "add" or inner[0] in cuts:
            return None
        terms = [renamed(term, inner[1]) for term in inner[0].operands]
        others = [term for term in terms if term[0].op != "const" or term[0].attr != exact(1)]
        if len(terms) != 2 or len(others) != 1:
            return None
        (inner,) = others
    is_exp = inner[0].op == "fn" and inner[0].attr == "exp" and inner[0] not in cuts
    return renamed(inner[0].operands[0], inner[1]) if is_exp else None


class _Stops:
    def __init__(self, cuts: Container[Block], terms: Container[Block]) -> None:
        self._cuts, self._terms = cuts, terms

    def __contains__(self, block: Block) -> bool:
        return is_opaque(block) or block in self._cuts or block in self._terms
