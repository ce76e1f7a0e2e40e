"""The second opinion catches a wrong algebra, and never objects to a lemma that is true."""

import functools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import structeq
from benchmarks import seeded_bugs
from structeq.errors import InternalError
from structeq.ir.intervals import ANY, Interval
from structeq.ir.primitives import PRIMITIVES
from structeq.logic.blocks import INTEGER, REAL, Blocks, Traits, renamed
from structeq.logic.literals import exact
from structeq.logic.polynomials import Unknown
from structeq.logic.second_opinion import Claim, SecondOpinion, enclosures
from structeq.logic.second_opinion.arithmetic import Floats
from structeq.logic.second_opinion.axes import Axes
from structeq.logic.second_opinion.enclosures import Enclosures
from structeq.logic.second_opinion.evaluation import Evaluation
from structeq.logic.second_opinion.instances import Drawing, Instances, allows
from structeq.logic.second_opinion.thresholds import thresholds_of
from structeq.search import guide
from structeq.search.positions import first_choice
from tests.oracles import unchecked

B = Blocks()
ROWS, WORDS = 8192, 128256


def unknown(name, *sizes, kind=REAL, within=ANY):
    return B.leaf("leaf", (name, None, "value", Traits(kind, within)), sizes)


def at(ref, *indices):
    return renamed(ref, indices)


def position(size, index, offset=0, stride=1):
    return at(B.leaf("affine", (offset, (stride,)), (size,)), index)


def fn(name, *operands):
    return B.make("fn", name, operands)


def total(term, *indices):
    return B.make("sum", None, [term], indices)


def minus(left, right):
    return B.add(left, B.negative(right))


def claim(left, right, waives_ties=False):
    def known(block):
        return Unknown(block.sizes, block.kind, block.range, ())

    return Claim.above((), left, exact(1), right, known, waives_ties)


def opinion_on(left, right, waives_ties=False, algebra_says=True):
    opinion = SecondOpinion()
    if not opinion.accepts(claim(left, right, waives_ties), lambda _: algebra_says):
        return "disputed"
    (check,) = opinion.counts
    return check


X, Y = unknown("x", ROWS), unknown("y", ROWS)


# In a whole comparison.


@pytest.mark.parametrize(
    "name",
    [
        "tanh without its 2",
        "root of a square without abs",
        "a cast to float8 that does nothing",
        "halves rounded up",
        "> for >= at a ratio",
        "a maximum that never ties",
        "a real threshold rounded, kinks ignored",
        "a label's threshold off by one",
        "a sliding window off by one",
        "that window, under two sums",
        "a sum's range off by one",
        "a label one past the vocabulary",
        "a witness that always exists",
        "ties ranked in reverse",
        "a shift that is forgotten",
        "a transpose that is forgotten",
        "an epsilon taken for zero",
    ],
)
def test_a_seeded_bug_is_caught_at_a_real_models_sizes(name):
    assert seeded_bugs.outcome(seeded_bugs.BUGS[name], seeded_bugs.SIZES["405B"]) == "caught"


def test_a_dispute_gives_unknown_and_names_the_line(monkeypatch):
    def factored(x):
        product = (x + 1) * (x - 1)
        return product.exp()

    monkeypatch.setattr(SecondOpinion, "_outcome", lambda *_: "fails")
    report = structeq.compare(lambda x: (x * x - 1).exp(), factored, [torch.randn(3, 130)]).to_dict()
    (obstacle,) = report["obstacles"]
    assert report["verdict"] == "unknown" and "output" in set(report["compared"]) - set(report["proved"])
    assert "bug in structeq" in obstacle["reason"] and "report it" in obstacle["next_step"]
    assert "product = (x + 1) * (x - 1)" in obstacle["where"]


@pytest.mark.parametrize("disputing", [0, 1])
def test_another_attempt_does_not_hide_a_dispute(monkeypatch, disputing):
    """Of two attempts, the other fails plainly or succeeds."""
    opinions = []

    def outcome(opinion, *_):
        opinions.extend({opinion} - set(opinions))
        return "fails" if opinions.index(opinion) == disputing else "holds"

    monkeypatch.setattr(SecondOpinion, "_outcome", outcome)
    monkeypatch.setattr(guide._Guide, "better_positions", lambda self: first_choice(self._blocks))
    scale = 1 + disputing
    pair = lambda x: scale * (x * x - 1).exp(), lambda x: ((x + 1) * (x - 1)).exp()
    with pytest.raises(InternalError, match="bug in structeq"):
        unchecked(*pair, [torch.randn(130)])


def test_a_disputed_pair_can_still_be_refuted():
    bug = seeded_bugs.BUGS["tanh without its 2"]
    with bug.seeded():
        report = structeq.compare(bug.reference, bug.production, [torch.randn(3, 130)])
    assert report.verdict == "different" and any("bug in structeq" in hint for hint in report.to_dict()["hints"])


def test_a_lemma_that_is_recalled_is_counted_once():
    def counts(layers):
        def model(step):
            return lambda x: functools.reduce(lambda h, _: step(h).erf(), range(layers), x)

        pair = model(lambda x: x * x - 1), model(lambda x: (x + 1) * (x - 1))
        return unchecked(*pair, [torch.randn(130)]).to_dict()["lemmas"]

    few = counts(2)
    assert few == counts(6) and few["checked"] > 0 == few["checked_on_shorter_axes"] == few["not_checked"]


# True lemmas that floats, or a careless instance, would take for false.


def tie_that_rounding_breaks():
    roundabout = B.add(B.mul(B.number(Fraction(1, 10)), X), B.mul(B.number(Fraction(9, 10)), X))
    return B.greater(roundabout, Y), B.greater(X, Y)


def tie_between_two_irrationals():
    product = B.mul(fn("exp", X), fn("exp", Y))
    return B.add(X, B.greater(product, fn("exp", B.add(X, Y)))), X


def absorption():
    return minus(B.add(B.number(10**30), X), B.number(10**30)), X


def cancellation():
    return minus(B.mul(fn("exp", X), fn("exp", Y)), fn("exp", B.add(X, Y))), B.zero


def opaque_function_of_equal_arguments():
    third = B.mul(B.number(Fraction(1, 3)), X)
    return tuple(fn(("cast", Traits(INTEGER, Interval(0, 255))), x) for x in (B.add(third, third, third), X))


def pole():
    return B.greater(B.mul(X, B.power(X, -1)), B.zero), B.one


def guarded_logarithm():
    is_positive = B.greater(X, B.zero)
    return B.where(is_positive, fn("exp", fn("log", X)), B.zero), B.make("maximum", None, [X, B.zero])


def open_end():
    return B.make(
        "gt", None, [unknown("u", 5, within=Interval(Fraction(1, 10), 1, True)), B.number(Fraction(1, 10))]
    ), B.one


def count_as_a_condition():
    count = unknown("count", ROWS, kind=INTEGER, within=Interval(0, math.inf))
    return B.where(count, X, Y), B.add(Y, B.mul(count, minus(X, Y)))


def masked_maximum():
    masked = B.where(B.greater(Y, B.zero), X, B.lowest)
    return B.make("greatest", None, [masked, X]), X


def label_smoothing():
    labels = unknown("labels", ROWS, kind=INTEGER, within=Interval(0, WORDS - 1))
    smoothed = B.where(B.equal(position(WORDS, 1), labels), B.one, B.number(Fraction(1, WORDS)))
    return total(smoothed, 1), B.number(2 - Fraction(1, WORDS))


def prefix_and_suffix():
    later, x = B.greater(position(ROWS, 1), position(ROWS, 0)), at(X, 1)
    return total(B.where(later, x, B.zero), 1), minus(total(x, 1), total(B.where(later, B.zero, x), 1))


@pytest.mark.parametrize(
    "sides",
    [
        tie_that_rounding_breaks,
        tie_between_two_irrationals,
        absorption,
        cancellation,
        opaque_function_of_equal_arguments,
        pole,
        guarded_logarithm,
        open_end,
        count_as_a_condition,
        masked_maximum,
        label_smoothing,
        prefix_and_suffix,
    ],
)
def test_a_true_lemma_is_checked_and_its_near_miss_is_disputed(sides):
    left, right = sides()
    assert opinion_on(left, right) == "checked"
    assert opinion_on(left, B.add(right, B.number(Fraction(1, 1000)))) == "disputed"


def test_ties_are_waived_only_with_kinks():
    for size in (7, ROWS):
        x = unknown("x", size)
        maxima = total(B.equal(x, B.make("max", None, [x], [0])), 0)
        assert opinion_on(maxima, B.one, waives_ties=True) == "checked"
        assert opinion_on(maxima, B.one) == "disputed"


def test_what_is_false_on_shorter_axes_counts_only_if_the_algebra_claims_it_there():
    lag = minus(position(ROWS, 0), position(ROWS, 1))
    above, below = (total(B.greater(side, B.zero), 0, 1) for side in (lag, B.negative(lag)))
    assert opinion_on(above, below) == "checked_on_shorter_axes"
    pairs = B.number(ROWS * (ROWS - 1) // 2)
    assert opinion_on(above, pairs, algebra_says=False) == "not_checked"
    assert opinion_on(above, pairs, algebra_says=True) == "disputed"


def test_what_cannot_be_evaluated_is_not_checked():
    assert opinion_on(B.make("an op of the future", None, [X]), X) == "not_checked"
    assert opinion_on(fn("log", B.negative(fn("exp", X))), X) == "not_checked"


# The parts.


def test_runs_and_weights_give_what_the_whole_axes_give():
    size = 70
    labels = unknown("labels", size, kind=INTEGER, within=Interval(0, 2 * size))
    scores, i, j = unknown("scores", size, size), position(size, 0), position(size, 1)
    windowed = B.where(B.greater(B.mul(B.number(-2), minus(i, j)), B.number(40)), scores, B.one)
    picked = B.mul(B.equal(position(size, 1, 2 * size, -2), labels), scores)
    for term in (
        total(windowed, 1),
        total(picked, 0, 1),
        B.make("max", None, [B.add(picked, scores)], [1]),
        total(j, 1),
    ):
        window = claim(term, B.zero)
        axes, thresholds = Axes(window), thresholds_of(window)
        assert axes.cut_into_runs(thresholds.integers)
        drawn = Drawing(window, axes, thresholds, 48, np.random.default_rng(0)).instances()
        computed, _ = Evaluation(window, axes, drawn, Floats()).sides()
        assert np.isfinite(computed).any() == (term != total(j, 1))
        for index in range(drawn.size):
            short, whole = drawn.only(index), Instances(1, {}, {}, {}, {})
            for block, values in short.values.items():
                for dim, axis in enumerate(axes.of[block]):
                    values = values.repeat(short.weights[axis][:, 0].astype(int), dim) if axis.is_reduced else values
                whole.values[block] = values
            for axis, positions in short.positions.items():
                whole.positions[axis] = np.arange(float(size))[:, None] if axis.runs else positions
            in_full = Axes(window)
            twins = dict(zip(axes.all, in_full.all))
            whole = whole._replace(positions={twins[axis]: value for axis, value in whole.positions.items()})
            expected, _ = Evaluation(window, in_full, whole, Floats()).sides()
            own = computed[..., min(index, computed.shape[-1] - 1)]
            for dim, axis in enumerate(axes.of[term[0]][: own.ndim]):
                own = own.repeat(short.weights[axis][:, 0].astype(int), dim) if axis.is_reduced else own
            assert np.all(np.isnan(own) | np.isclose(own, expected[..., 0], rtol=1e-9, atol=1e-9))


@pytest.mark.parametrize(
    "known",
    [
        Unknown((9,), REAL, Interval(0, 1, True, True), ()),
        Unknown((9,), REAL, Interval(-math.inf, Fraction(-1, 10)), ()),
        Unknown((9,), INTEGER, Interval(0, math.inf, True), ()),
        Unknown((9,), INTEGER, Interval(-100, WORDS - 1), ((-100, -100), (0, WORDS - 1))),
    ],
)
def test_unknowns_are_drawn_within_what_is_known_and_at_its_ends(known):
    value = unknown("value", 9, kind=known.kind)
    window = claim(B.greater(value, B.zero), B.zero)._replace(unknowns={value[0]: known})
    drawn = Drawing(window, Axes(window), thresholds_of(window), 192, np.random.default_rng(0)).instances()
    numbers = {drawn.meanings.get(x) or Fraction(x) for x in drawn.values[value[0]].ravel().tolist()}
    assert all(allows(known, number) for number in numbers)
    ends = [Fraction(end) for end in known.range[:2] if math.isfinite(end)]
    assert {end for end in ends if allows(known, end)} <= numbers


@pytest.mark.parametrize("arithmetic", [Floats, Enclosures])
@pytest.mark.parametrize(
    ("kind", "count", "descending"),
    [(("argmax",), 1, True), (("topk", 3, False, True), 3, False), (("argsort", True, True), 130, True)],
)
def test_a_ranking_is_torchs_stable_one(arithmetic, kind, count, descending):
    scores, places = unknown("scores", 2, 130), position(130, 2)
    attr = (kind, (True,), Traits(INTEGER, Interval(0, 129)))
    order = B.make("row", attr, [position(count, 1), places, at(scores, 0, 2)], [2])
    window, values = claim(order, B.zero), torch.randint(5, (2, 130), generator=torch.Generator().manual_seed(0))
    axes, numbers = Axes(window), arithmetic()
    positions = {axis: np.arange(float(axis.size))[:, None] for axis in axes.all}
    instance = Instances(1, positions, {}, {scores[0]: numbers.numbers(values.double().numpy()[..., None])}, {})
    computed, _ = Evaluation(window, axes, instance, numbers).sides()
    expected = values.argsort(dim=1, descending=descending, stable=True)[:, :count]
    assert numbers.floats(computed)[..., 0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    "name", [name for name in (*enclosures._SMOOTH, *enclosures._STEPS, "abs") if name in PRIMITIVES]
)
def test_an_enclosure_is_narrow_and_holds_what_torch_computes(name):
    points, arithmetic = np.array([-7.5, -2.5, -1, -0.3, 0, 0.5, 0.7, 1, 1.5, 20]), Enclosures()
    expected = PRIMITIVES[name].function(torch.from_numpy(points)).numpy()
    root = arithmetic.power(arithmetic.numbers(np.array([2.0])), Fraction(1, 2))
    blurred = arithmetic.divide(arithmetic.multiply(arithmetic.numbers(points), root), root)
    for operands, is_sure in ((arithmetic.numbers(points), True), (blurred, False)):
        values, slack = arithmetic.function(name, operands), 1e-13 * np.abs(expected) + 1e-40
        with np.errstate(invalid="ignore"):
            above, below = (arithmetic.compare(values, arithmetic.numbers(expected + s * slack)) for s in (-1, 1))
        is_told = ~np.isnan(above)
        assert np.all(above[is_told] == 1) and np.all(below[is_told] == -1)
        assert np.all(is_told == np.isfinite(expected)) if is_sure else is_told.any()
