"""Properties of the polynomial normal form: on each identity, and on random formulas in index notation."""

import ast
import contextlib
import functools
import itertools
import math
import operator
import random
from fractions import Fraction

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from structeq.logic.algebra import Algebra, OutOfBudget, guards, variable
from structeq.logic.algebra.identities import IDENTITIES
from structeq.logic.algebra.ring import ONE, add, atom, number, scaled, subtract
from structeq.logic.algebra.rules import Identity
from structeq.logic.algebra.terms import size_of
from structeq.logic.literals import Exact, exact

SIZE = 3
INDICES = {name: variable(SIZE, ordinal) for ordinal, name in enumerate("ij")}
DATA = {"x": [0.7, -1.3, 0.0], "y": [-0.4, 0.7, 1.9]}  # with a zero and a tie


def applied(function):
    return lambda algebra, *polys: algebra.apply(function, *polys)


# Each op on polynomials, and on numbers. All are defined everywhere.
UNARY = {
    "neg": (lambda a, p: scaled(p, -1), lambda v: -v),
    "sigmoid": (applied("sigmoid"), lambda v: 1 / (1 + math.exp(-v))),
    "exp": (applied("exp"), math.exp),
    "softplus": (applied("softplus"), lambda v: math.log1p(math.exp(v))),
    "triple_sine": (lambda a, p: a.apply("sin", scaled(p, 3)), lambda v: math.sin(3 * v)),
    "rsqrt": (lambda a, p: a.power(add(ONE, a.power(p, 2)), Fraction(-1, 2)), lambda v: (1 + v * v) ** -0.5),
    "sin": (applied("sin"), math.sin),
    "cos": (applied("cos"), math.cos),
    "relu": (lambda a, p: a.apply("maximum", p, {}), lambda v: max(v, 0)),
    "floor": (applied("floor"), lambda v: math.floor(v + 1e-12)),
}
BINARY = {
    "add": (lambda a, p, q: add(p, q), lambda v, w: v + w),
    "sub": (lambda a, p, q: subtract(p, q), lambda v, w: v - w),
    "mul": (Algebra.multiply, lambda v, w: v * w),
    "maximum": (applied("maximum"), max),
    "greatest": (lambda a, p, q: a.greatest([p, q]), max),
}
REDUCTIONS = {
    "sum": (Algebra.sum, sum),
    "max": (Algebra.sup, max),
    "exists": (
        lambda a, p, bound: a.exists(a.is_positive(p), bound),
        lambda values: float(any(value > 1e-12 for value in values)),
    ),
}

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


def on_floats(function):
    """What a function of the algebra means: torch's function of that name, unless it is listed here."""
    if isinstance(function, tuple):
        return lambda value: on_floats(function[1])(value) ** 2
    listed = {
        "exp": math.exp,
        "log": math.log,
        "power": math.pow,
        "gt": lambda value: float(value > 1e-12),
        "eq": lambda value: float(abs(value) <= 1e-12),
        "floor": lambda value: math.floor(value + 1e-12),
        "floordiv": lambda left, right: math.floor(left / right + 1e-12),
        "round": lambda value: round(round(value, 12)),
        "softplus": lambda value: math.log1p(math.exp(value)),
    }
    if function in listed:
        return listed[function]
    in_torch = getattr(torch, function, None) or getattr(torch.special, function.removeprefix("special_"))
    return lambda *values: in_torch(*torch.tensor(values, dtype=torch.float64)).item()


def evaluated(algebra, poly, at):
    def of_atom(head, args):
        inner = dict(zip(head.params, (at[var] for var in args)))
        if head.kind in ("gt", "eq"):
            return on_floats(head.kind)(evaluated(algebra, algebra.difference(head, args), at))
        if head.kind in ("leaf", "iota"):
            return DATA[head.payload][at[args[0]]] if head.kind == "leaf" else at[args[0]]
        if head.kind == "constant":
            return head.range.low
        if head.kind in ("sum", "sup"):
            places = [inner]
            for var in head.bound:
                places = [place | {var: k} for place in places for k in range(size_of(var))]
            return (sum if head.kind == "sum" else max)(evaluated(algebra, head.bodies[0], place) for place in places)
        if head.kind == "greatest":
            return max(evaluated(algebra, {item: 1}, inner) for item in head.bodies[0])
        values = [evaluated(algebra, body, inner) for body in head.bodies]
        if head.kind == "at":
            return DATA[algebra.heads[head.payload].payload][round(values[0])]
        return values[0] if head.kind in ("base", "item") else on_floats(head.function)(*values)

    terms = (
        float(coefficient) * math.prod(math.pow(of_atom(algebra.heads[h], args), power) for h, args, power in monomial)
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


def leaves_in(algebra):
    """x(i), x(j), y(i) and y(j)."""
    return [normal_form(algebra, element) for element in itertools.product(DATA, INDICES)]


def test_a_normaliser_cancels_under_a_sum():
    algebra, (i, j) = Algebra(), INDICES.values()
    x, _, _, y = leaves_in(algebra)
    weight = algebra.apply("exp", algebra.multiply(x, y))
    total = algebra.sum(weight, [j])

    def shares(divisor):
        return algebra.sum(algebra.multiply_all([x, weight, algebra.power(divisor, -1)]), [i, j])

    assert algebra.are_equal(shares(total), algebra.sum(x, [i]))
    assert not algebra.are_equal(shares(add(total, ONE)), algebra.sum(x, [i]))
    expected = sum(a - a / (1 + sum(math.exp(a * b) for b in DATA["y"])) for a in DATA["x"])
    assert evaluated(algebra, shares(add(total, ONE)), {}) == pytest.approx(expected)


def test_a_ratio_is_found_only_if_every_term_has_it():
    algebra = Algebra()
    x, _, y, _ = leaves_in(algebra)
    root = algebra.power(number(18), Fraction(1, 2))
    assert algebra.ratio(scaled(add(x, y), 3), add(x, y), 3.0) == exact(3)
    assert float(algebra.ratio(algebra.multiply(root, x), x, 18**0.5)) == pytest.approx(18**0.5)
    assert algebra.ratio(add(scaled(x, 3), y), add(x, y), 3.0) is None
    assert algebra.ratio(scaled(x, 3), x, 2.0) is None


def test_a_function_without_identities_is_an_atom():
    algebra = Algebra()
    x, _, y, _ = leaves_in(algebra)
    assert algebra.apply("acosh", add(x, y)) == algebra.apply("acosh", add(y, x))
    assert not algebra.are_equal(algebra.apply("acosh", x), algebra.apply("acosh", scaled(x, -1)))


# The table of identities.

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
OPERATORS |= {
    ast.Pow: math.pow,
    ast.Gt: lambda left, right: on_floats("gt")(left - right),
    ast.Lt: lambda left, right: on_floats("gt")(right - left),
    ast.Eq: lambda left, right: on_floats("eq")(left - right),
}
COEFFICIENTS = [1, 1, 1, 1, -1, -1, 2, -2, 3, 5, -6, 8, Fraction(1, 2), Fraction(-1, 3), Fraction(3, 2)]
EXPONENTS = [-1, -2, -3, Fraction(1, 2), Fraction(-1, 2), Fraction(1, 3), Fraction(3, 2)]
UNDEFINED = (ValueError, ZeroDivisionError, OverflowError)


def as_written(expression, letters):
    """One side of a statement, on floats."""
    match expression:
        case ast.Name(letter):
            return letters[letter]
        case ast.Constant(value):
            return value
        case ast.Call(ast.Name(function), arguments):
            return on_floats(function)(*(as_written(argument, letters) for argument in arguments))
        case ast.UnaryOp(ast.USub(), operand):
            return -as_written(operand, letters)
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
            return OPERATORS[type(operation)](as_written(left, letters), as_written(right, letters))


def random_arguments(algebra, identity, chance):
    """Small polynomials in unknowns of either sign, indices, constants, and the functions on the row's left side."""
    x, other_x, y, _ = leaves_in(algebra)
    index, square = algebra.iota(INDICES["i"]), add(algebra.power(x, 2), ONE)
    atoms = [x, other_x, y, index, algebra.apply("exp", y), algebra.apply("log", square), algebra.apply("log", y)]
    atoms += [algebra.power(square, Fraction(1, 2)), algebra.power(add(x, y), -1), algebra.apply("log", number(3))]
    atoms += [algebra.power(number(2), Fraction(1, 2))]
    calls = [node for node in ast.walk(identity.left) if isinstance(node, ast.Call) and node is not identity.left]
    atoms += [algebra.apply(call.func.id, *[y] * len(call.args)) for call in calls] * 4

    if identity.function == "floor":  # most of its rows are about fractions of integers
        atoms += [index, *(algebra.apply("floor", scaled(index, Fraction(k, 3))) for k in (2, 4))] * 3

    def term():
        powers = (algebra.power(chance.choice(atoms), chance.choice([1, 1, 1, 1, 2, 3, -1])) for _ in range(2))
        factors = itertools.islice(powers, chance.choice([0, 1, 1, 1, 2]))
        return scaled(algebra.multiply_all(factors), chance.choice(COEFFICIENTS))

    def exponential():
        return algebra.apply("exp", scaled(chance.choice([x, other_x, y, {}]), chance.choice(COEFFICIENTS)))

    def poly():
        if identity.guard is guards.two_exponentials:
            return scaled(subtract(exponential(), exponential()), chance.choice(COEFFICIENTS))
        if identity.guard is guards.right_angles and chance.random() < 0.5:
            return algebra.constant(Exact(Fraction(chance.choice(COEFFICIENTS)), ((("pi", 0), Fraction(1)),)))
        terms = add(*(term() for _ in range(chance.choice([0, 1, 1, 1, 1, 2, 2, 3]))))
        return algebra.multiply(terms, term()) if chance.random() < 0.25 else terms

    while True:
        if identity.function == "power":
            yield [poly(), number(chance.choice(EXPONENTS))]
        else:
            yield [poly() for _ in range(len(identity.left.args) if isinstance(identity.left, ast.Call) else 1)]


def fuzz(identity, wanted=40):
    """On how many arguments the row fired. Its two sides, and what the algebra makes of it, must have one value."""
    algebra, fired = Algebra(), 0
    for arguments in itertools.islice(random_arguments(algebra, identity, random.Random(0)), 2000):
        bindings = identity.match(algebra, arguments)
        if bindings is None:
            continue
        try:
            result, was_defined = algebra.right_side(identity, bindings), False
        except OutOfBudget:
            continue
        for place in PLACES:
            value = functools.partial(evaluated, algebra, at={INDICES[name]: k for name, k in place.items()})
            expected = math.nan
            with contextlib.suppress(*UNDEFINED):
                expected = on_floats(identity.function)(*map(value, arguments))
            if not abs(expected) < 1e6 or any(abs(value(argument)) > 30 for argument in arguments):
                continue
            letters = {letter: value(poly) for letter, poly in bindings.items()}
            if identity.function == "power" and 0 in letters.values():
                continue  # zero times a root of a negative number is zero, but has no value in floats
            found = as_written(identity.left, letters), as_written(identity.right, letters), value(result)
            assert found == pytest.approx((expected,) * 3, rel=1e-6, abs=1e-6), (identity.statement, letters)
            was_defined = True
        fired += was_defined
        if fired == wanted:
            break
    return fired


@pytest.mark.parametrize("identity", IDENTITIES, ids=lambda identity: identity.name)
def test_an_identity_fires_and_keeps_the_value(identity):
    assert fuzz(identity) >= 5


@pytest.mark.parametrize(
    "false",
    [
        Identity("wrong sign", "cos(-x) = -cos(x)", guards.leading_minus),
        Identity("wrong guard", "floor(a + b) = floor(a) + floor(b)", guards.several_terms),
        Identity("wrong left side", "exp(c + x) = exp(x) ** c", guards.rational_multiple),
        Identity("missing guard", "abs(x) = x"),
        Identity("undefined right side", "abs(x) = exp(log(x))"),
    ],
    ids=lambda identity: identity.name,
)
def test_a_false_identity_is_caught(false):
    with pytest.raises((AssertionError, *UNDEFINED)):
        fuzz(false)


@pytest.mark.parametrize("statement", ["exp(x) == 1", "x + y = y + x", "exp(a + b) = 1", "maximum(x, x) = x"])
def test_a_malformed_identity_is_refused(statement):
    with pytest.raises(ValueError, match=r"left|guard"):
        Identity("malformed", statement)
