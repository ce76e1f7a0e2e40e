"""Properties of the polynomial normal form, on random formulas in index notation."""

import math
from fractions import Fraction

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from structeq.logic.algebra import Algebra, OutOfBudget, variable
from structeq.logic.algebra.ring import ONE, add, atom, number, scaled, subtract
from structeq.logic.algebra.terms import size_of

SIZE = 3
INDICES = {name: variable(SIZE, ordinal) for ordinal, name in enumerate("ij")}
DATA = {"x": [0.7, -1.3, 0.0], "y": [-0.4, 0.7, 1.9]}  # with a zero and a tie

# Each op on polynomials, and on numbers. All are defined everywhere.
UNARY = {
    "neg": (lambda a, p: scaled(p, -1), lambda v: -v),
    "sigmoid": (Algebra.sigmoid, lambda v: 1 / (1 + math.exp(-v))),
    "exp": (Algebra.exp, math.exp),
    "softplus": (Algebra.softplus, lambda v: math.log1p(math.exp(v))),
    "double_sine": (lambda a, p: a.function("sin", [scaled(p, 2)]), lambda v: math.sin(2 * v)),
    "rsqrt": (lambda a, p: a.power(add(ONE, a.power(p, 2)), Fraction(-1, 2)), lambda v: (1 + v * v) ** -0.5),
    "sin": (lambda a, p: a.function("sin", [p]), math.sin),
    "cos": (lambda a, p: a.function("cos", [p]), math.cos),
    "relu": (lambda a, p: a.maximum(p, {}), lambda v: max(v, 0)),
}
BINARY = {
    "add": (lambda a, p, q: add(p, q), lambda v, w: v + w),
    "sub": (lambda a, p, q: subtract(p, q), lambda v, w: v - w),
    "mul": (Algebra.multiply, lambda v, w: v * w),
    "maximum": (Algebra.maximum, max),
}
REDUCTIONS = {"sum": (Algebra.sum, sum), "max": (Algebra.sup, max)}

elements = st.tuples(st.sampled_from(sorted(DATA)), st.sampled_from("ij"))
leaves = st.one_of(
    elements,
    st.sampled_from([1, 2, -3, Fraction(1, 2)]).map(lambda value: ("number", value)),
    st.just(("diagonal",)),
    st.tuples(st.just("greater"), elements, elements),
)
formulas = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(sorted(UNARY)), inner),
        st.tuples(st.sampled_from(sorted(BINARY)), inner, inner),
        st.tuples(st.sampled_from(sorted(REDUCTIONS)), st.sampled_from("ij"), inner),
    ),
    max_leaves=6,
)
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def normal_form(algebra, formula):
    op, *parts = formula
    if op in DATA:
        return atom(algebra.head("leaf", op, [SIZE]), (INDICES[parts[0]],))
    if op == "number":
        return number(parts[0])
    if op == "diagonal":
        return algebra.is_zero(subtract(*map(algebra.iota, INDICES.values())))
    if op in REDUCTIONS:
        return REDUCTIONS[op][0](algebra, normal_form(algebra, parts[1]), [INDICES[parts[0]]])
    operands = [normal_form(algebra, part) for part in parts]
    return algebra.is_positive(subtract(*operands)) if op == "greater" else (UNARY | BINARY)[op][0](algebra, *operands)


def value_of(formula, at):
    op, *parts = formula
    if op in DATA:
        return DATA[op][at[parts[0]]]
    if op in ("number", "diagonal"):
        return float(parts[0] if parts else at["i"] == at["j"])
    if op in REDUCTIONS:
        return REDUCTIONS[op][1](value_of(parts[1], at | {parts[0]: k}) for k in range(SIZE))
    operands = [value_of(part, at) for part in parts]
    return float(operands[0] > operands[1]) if op == "greater" else (UNARY | BINARY)[op][1](*operands)


def evaluated(algebra, poly, at):
    def of_atom(head, args):
        inner = dict(zip(head.params, (at[var] for var in args)))
        if head.kind in ("gt", "eq"):
            gap = evaluated(algebra, algebra.difference(head, args), at)
            return float(gap > 1e-12 if head.kind == "gt" else abs(gap) <= 1e-12)
        if head.kind in ("leaf", "iota"):
            return DATA[head.payload][at[args[0]]] if head.kind == "leaf" else at[args[0]]
        if head.kind == "constant":
            return head.range.low
        if head.kind in ("sum", "sup"):
            places = [inner]
            for var in head.bound:
                places = [place | {var: k} for place in places for k in range(size_of(var))]
            return (sum if head.kind == "sum" else max)(evaluated(algebra, head.bodies[0], place) for place in places)
        value = evaluated(algebra, head.bodies[0], inner)
        if head.kind == "at":
            return DATA[algebra.heads[head.payload].payload][round(value)]
        return value if head.kind == "base" else getattr(math, head.payload if head.kind == "fn" else head.kind)(value)

    terms = (
        float(coefficient) * math.prod(of_atom(algebra.heads[h], args) ** float(power) for h, args, power in monomial)
        for monomial, coefficient in poly.items()
    )
    return math.fsum(terms)


PLACES = [{"i": i, "j": j} for i in range(SIZE) for j in range(SIZE)]


def bounded(job):
    algebra = Algebra()
    algebra.budget = 50_000
    try:
        return job(algebra)
    except (OutOfBudget, OverflowError):
        assume(False)


@seeded
@given(formulas)
def test_the_normal_form_keeps_the_value(formula):
    def values(algebra):
        poly = normal_form(algebra, formula)
        algebra.budget = math.inf
        return [
            (evaluated(algebra, poly, {INDICES[k]: v for k, v in at.items()}), value_of(formula, at)) for at in PLACES
        ]

    for actual, expected in bounded(values):
        assert math.isclose(actual, expected, rel_tol=1e-6, abs_tol=1e-6)


def mutations(formula):
    """Formulas that differ from this one in one op, index or leaf."""
    op, *parts = formula
    for table in (UNARY, BINARY, REDUCTIONS, DATA):
        yield from ((other, *parts) for other in table if op in table and other != op)
    for position, part in enumerate(parts):
        others = mutations(part) if isinstance(part, tuple) else [{"i": "j", "j": "i"}.get(part) or part + 1]
        yield from ((op, *parts[:position], other, *parts[position + 1 :]) for other in others)


@seeded
@given(formulas, st.randoms(use_true_random=False))
def test_a_mutation_that_changes_the_value_is_not_proved(formula, chance):
    mutated = chance.choice([*mutations(formula), ("add", formula, ("diagonal",))])

    def outcome(algebra):
        differs = any(not math.isclose(value_of(formula, at), value_of(mutated, at), abs_tol=1e-9) for at in PLACES)
        return differs, algebra.are_equal(normal_form(algebra, formula), normal_form(algebra, mutated))

    assert bounded(outcome) != (True, True)


@seeded
@given(formulas, formulas, formulas)
def test_products_distribute_over_sums_and_through_reductions(a, b, c):
    def are_equal(algebra):
        left = ("sum", "i", ("mul", a, ("add", b, c)))
        right = ("add", ("sum", "i", ("mul", c, a)), ("sum", "i", ("mul", b, a)))
        return algebra.are_equal(normal_form(algebra, left), normal_form(algebra, right))

    assert bounded(are_equal)
