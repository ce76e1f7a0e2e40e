"""Bugs put into the algebra, each with a wrong pair that it makes provable. Does the second opinion catch them?

usage: python -m benchmarks.seeded_bugs [WORD]

Each pair is tried at small sizes and at Llama-405B's. Nothing runs the programs, and nothing samples their graphs.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from fractions import Fraction
from typing import NamedTuple
from unittest import mock

import torch

from structeq.errors import InternalError
from structeq.logic import conditions, polynomials
from structeq.logic.algebra import Algebra, functions, guards, integer_sets, order
from structeq.logic.algebra.ring import ONE, add, as_number, number, scaled
from structeq.logic.algebra.rules import Identity
from structeq.logic.algebra.terms import size_of
from structeq.options import Options
from structeq.pipeline import compare_pair, refuting
from structeq.pipeline.verdict import Doubt
from structeq.programs.loading import ObjectPair
from structeq.programs.program import Hooks


class Sizes(NamedTuple):
    tokens: int
    width: int
    words: int
    heads: int


SIZES = {"small": Sizes(24, 20, 29, 2), "405B": Sizes(8192, 16384, 128256, 128)}


class Bug(NamedTuple):
    seeded: Callable[[], AbstractContextManager]
    reference: Callable
    production: Callable
    ignore_kinks: bool = False
    ranges: Callable[[Sizes], dict | None] = lambda _: None


def inputs_for(program: Callable, sizes: Sizes) -> list[torch.Tensor]:
    """The name of an argument says what it is given."""
    tokens, width, words, heads = sizes
    shapes = {"x": (tokens, width), "y": (tokens, width), "logits": (tokens, words), "scores": (heads, tokens, tokens)}
    return [
        torch.empty(shapes[name], device="meta")
        if name in shapes
        else torch.empty(tokens, dtype=torch.int64, device="meta")
        for name in inspect.signature(program).parameters
    ]


def row(statement: str, guard=None):
    """An identity that goes before all others about its function."""

    def seeded():
        identity, table = Identity("seeded", statement, guard), functions._IDENTITIES_OF
        return mock.patch.dict(table, {identity.function: [identity, *table.get(identity.function, ())]})

    return seeded


def any_that_always_holds():
    def applied(block, operands, true=conditions._applied):
        points = true(block, operands)
        return points.union(points.complement()) if block.op == "any" else points

    return mock.patch.object(conditions, "_applied", applied)


def method(name: str, replacement: Callable):
    """The replacement is given the true method, the algebra, and the arguments."""

    def seeded():
        true = getattr(Algebra, name)
        return mock.patch.object(
            Algebra, name, lambda algebra, *args: replacement(true.__get__(algebra), algebra, *args)
        )

    return seeded


def counting(count: Callable[[int], int]):
    """The sum of a constant over `n` elements is `count(n)` times it."""

    def summed(true, algebra, poly, bound):
        size = size_of(bound[0])
        return add(true(poly, bound), number(poly.get((), 0) * (count(size) - size)))

    return method("sum", summed)


def with_thresholds(changed: Callable):
    return method("exceeds", lambda true, _, subject, args, threshold: true(subject, args, changed(threshold)))


def with_boxes(changed: Callable):
    """The algebra is told of other addresses than the unknowns have."""
    true = polynomials.view_of

    def view_of(block):
        return (view := true(block)) and view._replace(box=changed(view.box))

    return lambda: mock.patch.object(polynomials, "view_of", view_of)


def short_ranges():
    return mock.patch.object(integer_sets, "size_of", lambda var: size_of(var) - 1)


def termwise(true, algebra, poly, bound):
    return add(*(scaled(true({monomial: 1}, bound), coefficient) for monomial, coefficient in poly.items()))


def factorwise(true, algebra, poly, bound):
    products = (
        scaled(algebra.multiply_all(true({(factor,): 1}, bound) for factor in monomial), coefficient)
        for monomial, coefficient in poly.items()
    )
    return add(*products)


def always_finding_the_index(true, algebra, poly, bound):
    has_an_equation = any(algebra.heads[index].kind == "eq" for monomial in poly for index, _, _ in monomial)
    return ONE if has_an_equation and len(poly) == 1 and len(next(iter(poly))) == 1 else true(poly, bound)


def nonnegative_factor(ring, poly):
    pulled = ring.content(poly, lambda head, exponent: exponent % 2 == 0)
    return {"a": {pulled: 1}, "p": ring.divided(poly, pulled)} if pulled else None


def positions(x, dim=-1):
    return torch.arange(x.shape[dim], device=x.device)


def lag(scores):
    return positions(scores)[:, None] - positions(scores)


def attention(scores, is_visible):
    weights = torch.where(is_visible, scores.exp(), 0)
    return weights / (1 + weights.sum(-1, keepdim=True))


def twice_masked(scores, is_visible):
    """A sum over queries of a sum over keys, as in the gradient of the keys."""
    return attention(scores, is_visible).sum(-2)


def half_of(scores):
    return scores.shape[-1] // 2


def hits(logits, labels):
    return (positions(logits) == labels[:, None]).float().sum(1)


def at_the_maximum(x):
    return (x == x.amax(1, keepdim=True)).float().sum(1)


def hiding_the_last(x):
    return torch.where(positions(x) // (x.shape[1] - 1) == 0, x, 0)


def reversing_ties(true, algebra, rank):
    """As if a stable rising order were the stable falling one, read backwards."""
    if rank.ranking != ("argsort", False, True):
        return true(rank)
    backwards = add(number(rank.length - 1), scaled(rank.position, -1))
    return true(rank._replace(ranking=("argsort", True, True), position=backwards))


NO_TIES = method("equals", lambda true, _, subject, *rest: true(subject, *rest) if subject.is_integer else {})
BELOW_OR_AT = method("_is_below", lambda true, _, subject, args, t: true(subject, args, t + subject.is_integer))
ODD_FOR_EVEN = with_thresholds(lambda threshold: threshold if abs(threshold) < 3 else threshold // 2 * 2)
TO_FLOAT8 = torch.float8_e5m2  # which does not saturate, so that nothing but the cast tells the programs apart

BUGS = {
    # Wrong identities.
    "tanh without its 2": Bug(row("tanh(x) = 2 * sigmoid(x) - 1"), lambda x: x.tanh(), lambda x: 2 * x.sigmoid() - 1),
    "sigmoid mirrored": Bug(
        row("sigmoid(x) = 1 / (1 + exp(x))"), lambda x: x * x.sigmoid(), lambda x: x / (1 + x.exp())
    ),
    "exp of a sum as a sum": Bug(
        row("exp(a + b) = exp(a) + exp(b)", guards.several_terms),
        lambda x, y: (x + y).exp(),
        lambda x, y: x.exp() + y.exp(),
    ),
    "cos as odd": Bug(row("cos(-x) = -cos(x)", guards.leading_minus), lambda x: (-x).cos(), lambda x: -x.cos()),
    "Pythagoras with a plus": Bug(
        row("sin(x) ** 2 = 1 + cos(x) ** 2"), lambda x: x.sin() ** 2, lambda x: 1 + x.cos() ** 2
    ),
    "root of a square without abs": Bug(
        row("(x ** k) ** e = x ** (k * e)", guards.even_power_under_a_root), lambda x: (x * x).sqrt(), lambda x: x * 1
    ),
    "erf as tanh": Bug(row("erf(x) = tanh(x)"), lambda x: x.erf(), lambda x: x.tanh()),
    "expm1 off by 2**-30": Bug(
        row(f"expm1(x) = exp(x) - 1 + 1 / {2**30}"), lambda x: x.expm1(), lambda x: x.exp() - 1 + 2.0**-30
    ),
    "expm1 off by 2**-70": Bug(
        row(f"expm1(x) = exp(x) - 1 + 1 / {2**70}"), lambda x: x.expm1(), lambda x: x.exp() - 1 + 2.0**-35 * 2.0**-35
    ),
    "floor as odd": Bug(
        row("floor(-x) = -floor(x)", guards.leading_minus), lambda x: (-x).floor(), lambda x: -x.floor()
    ),
    "floordiv rounding up": Bug(row("floordiv(x, y) = -floor(-x / y)"), lambda x: x // 128, lambda x: (x / 128).ceil()),
    "a cast to float8 that does nothing": Bug(
        method("apply", lambda true, _, function, *xs: xs[0] if isinstance(function, tuple) else true(function, *xs)),
        lambda x: x.to(TO_FLOAT8).float(),
        lambda x: x * 1,
    ),
    # Wrong only at kinks and ties.
    "sign of zero": Bug(row("sign(x) = 2 * (x > 0) - 1"), lambda x: x.sign(), lambda x: torch.where(x > 0, 1.0, -1.0)),
    "halves rounded up": Bug(row("round(x) = floor(x + 1 / 2)"), lambda x: x.round(), lambda x: (x + 0.5).floor()),
    "a square as positive": Bug(
        row("(a * p > 0) = (p > 0)", nonnegative_factor), lambda x, y: x * (y * y * x > 0), lambda x, y: x * (x > 0)
    ),
    "> for >= at a tenth": Bug(NO_TIES, lambda x: x * (x >= 0.1), lambda x: x * (x > 0.1)),
    "> for >= at a ratio": Bug(NO_TIES, lambda x: x * (7 * x >= 3), lambda x: x * (7 * x > 3)),
    "> for >= between inputs": Bug(NO_TIES, lambda x, y: x * (x >= y), lambda x, y: x * (x > y)),
    "> for >= at a root": Bug(NO_TIES, lambda x: x * (x * x >= 9), lambda x: x * (x * x > 9)),
    "> for >= on a sum": Bug(NO_TIES, lambda x: (x.sum(1) >= 5).float(), lambda x: (x.sum(1) > 5).float()),
    "a maximum that never ties": Bug(
        method("sum", always_finding_the_index), at_the_maximum, lambda x: torch.ones_like(x[:, 0])
    ),
    # Thresholds.
    "a real threshold rounded": Bug(
        with_thresholds(round), lambda x: torch.where(x > 20, x, 0), lambda x: torch.where(x > 20.25, x, 0)
    ),
    "a real threshold rounded, kinks ignored": Bug(
        with_thresholds(round), lambda x: torch.where(x > 20, x, 0), lambda x: torch.where(x > 20.25, x, 0), True
    ),
    "a label's threshold off by one": Bug(ODD_FOR_EVEN, lambda labels: labels > 12344, lambda labels: labels > 12345),
    "a causal mask without its diagonal": Bug(
        BELOW_OR_AT,
        lambda scores: attention(scores, lag(scores) >= 0),
        lambda scores: attention(scores, lag(scores) > 0),
    ),
    "the same, under two sums": Bug(
        BELOW_OR_AT,
        lambda scores: twice_masked(scores, lag(scores) >= 0),
        lambda scores: twice_masked(scores, lag(scores) > 0),
    ),
    "a sliding window off by one": Bug(
        ODD_FOR_EVEN,
        lambda scores: attention(scores, lag(scores) > half_of(scores)),
        lambda scores: attention(scores, lag(scores) > half_of(scores) + 1),
    ),
    "that window, under two sums": Bug(
        ODD_FOR_EVEN,
        lambda scores: twice_masked(scores, lag(scores) > half_of(scores)),
        lambda scores: twice_masked(scores, lag(scores) > half_of(scores) + 1),
    ),
    "a place in each period off by one": Bug(
        ODD_FOR_EVEN, lambda labels: labels % 128 > 124, lambda labels: labels % 128 > 125
    ),
    # Sums and maxima.
    "a dropped size factor": Bug(counting(lambda n: 1), lambda x: (x + 1).sum(1), lambda x: x.sum(1) + 1),
    "a sum's range off by one": Bug(
        counting(lambda n: n - 1),
        lambda logits: (logits + 1).sum(1),
        lambda logits: logits.sum(1) + (logits.shape[1] - 1),
    ),
    "a size rounded to a multiple of 512": Bug(
        counting(lambda n: n // 512 * 512),
        lambda logits: (logits + 1).sum(1),
        lambda logits: logits.sum(1) + logits.shape[1] // 512 * 512,
    ),
    "a sum of products as a product of sums": Bug(
        method("sum", factorwise), lambda x, y: (x * y).sum(1), lambda x, y: x.sum(1) * y.sum(1)
    ),
    "a label one past the vocabulary": Bug(
        method("sum", always_finding_the_index),
        hits,
        lambda logits, labels: torch.ones_like(logits[:, 0]),
        ranges=lambda sizes: {"labels": (0, sizes.words)},
    ),
    "a label that is always found": Bug(
        method("sum", always_finding_the_index), hits, lambda logits, labels: torch.ones_like(logits[:, 0])
    ),
    "a maximum of a sum as a sum": Bug(
        method("sup", termwise), lambda x, y: (x + y).amax(1), lambda x, y: x.amax(1) + y.amax(1)
    ),
    "a minimum as a maximum": Bug(method("sup", termwise), lambda x: x.amin(1), lambda x: x.amax(1)),
    "a witness that always exists": Bug(
        any_that_always_holds,
        lambda scores: scores * (lag(scores) > 0).any(-1, keepdim=True),
        lambda scores: scores * 1,
    ),
    "some label is never padding": Bug(
        method("exists", lambda true, _, condition, bound: ONE if as_number(condition) is None else condition),
        lambda x, labels: x * (labels != -100).any(),
        lambda x, labels: x * 1,
    ),
    # Order.
    "a ranking's direction ignored": Bug(
        lambda: mock.patch.object(order, "is_descending", lambda _: True),
        lambda x: x.topk(1, largest=False).values[:, 0],
        lambda x: x.amax(1),
    ),
    "ties ranked in reverse": Bug(
        method("rank", reversing_ties), lambda x: x.argsort(dim=1, stable=True)[:, -1], lambda x: x.argmax(1)
    ),
    "the second greatest as the greatest": Bug(
        method("rank", lambda true, _, rank: true(rank._replace(position={}))),
        lambda logits: logits.topk(2).values[:, 1],
        lambda logits: logits.amax(1),
    ),
    # Indices and numbers.
    "an index's range one short": Bug(short_ranges, lambda x: hiding_the_last(x).sum(1), lambda x: x.sum(1)),
    "a prefix sum one short": Bug(
        short_ranges, lambda x: x.cumsum(1).sum(0), lambda x: hiding_the_last(x).cumsum(1).sum(0)
    ),
    "a shift that is forgotten": Bug(
        with_boxes(lambda box: box._replace(offset=0)),
        lambda x: x[:, 1:].cumsum(1).sum(0),
        lambda x: x[:, :-1].cumsum(1).sum(0),
    ),
    "a transpose that is forgotten": Bug(
        method("rename", lambda true, _, poly, names: true(poly, dict(zip(sorted(names), sorted(names.values()))))),
        lambda scores: scores * scores.mT,
        lambda scores: scores * scores,
    ),
    "an epsilon taken for zero": Bug(
        method("constant", lambda true, _, value: true(value) if abs(float(value)) > 1e-9 else {}),
        lambda x: x / (x.abs().sum(1, keepdim=True) + 1e-12),
        lambda x: x / (x.abs().sum(1, keepdim=True) + 1e-15),
    ),
    "constants kept to three digits": Bug(
        method("constant", lambda true, _, value: number(Fraction(f"{float(value):.3g}"))),
        lambda x: x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt(),
        lambda x: x / (x.square().mean(1, keepdim=True) + 1.001e-5).sqrt(),
    ),
}


def outcome(bug: Bug, sizes: Sizes) -> str:
    """`caught`, `missed`, or `not proved` if the algebra claimed nothing false that a proof would have needed."""
    pair = ObjectPair(bug.reference, bug.production, inputs_for(bug.reference, sizes), Hooks(), bug.ranges(sizes))
    options = Options(ignore_kinks=bug.ignore_kinks, checks_proofs=False, blames=False)
    with bug.seeded(), mock.patch.object(refuting, "unproved", return_value=Doubt([])):
        try:
            level = compare_pair(pair, options).level
        except InternalError as error:
            if "false when it is evaluated" not in error.cause:
                raise
            return "caught"
    return "missed" if level == "algebraic" else "not proved"


def main(word: str = "") -> None:
    totals = {label: Counter() for label in SIZES}
    for name, bug in BUGS.items():
        if word in name:
            outcomes = {label: outcome(bug, sizes) for label, sizes in SIZES.items()}
            print(f"{name:44}", *(f"{label}: {found:11}" for label, found in outcomes.items()), flush=True)
            for label, found in outcomes.items():
                totals[label][found] += 1
    for label, total in totals.items():
        print(f"{label}: caught {total['caught']} of {total['caught'] + total['missed']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
