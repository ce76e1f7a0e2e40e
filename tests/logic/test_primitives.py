"""Each field of each primitive's record, against real execution."""

import itertools
import math
from fractions import Fraction
from math import inf

import numpy as np
import pytest
import torch

from structeq.ir.intervals import Interval, point
from structeq.ir.primitives import FUNCTIONS, PRIMITIVES, Hazard, Result, Trend, names_where
from structeq.normalise import Constants, normalise
from structeq.normalise.rules import RULES
from structeq.programs.traced_number import MATH_FUNCTIONS
from structeq.search.fingerprints import sampled
from tests.oracles import run_blocks, traced, unchecked

# Moderate enough that float64 neither saturates nor overflows, and close to the usual ends of domains.
NEAR_ENDS = [end + gap for end in (-1, 0, 1) for gap in (-1e-9, 1e-9)]
POINTS = torch.tensor(sorted([*NEAR_ENDS, *np.arange(-5, 5.01, 1 / 32)]), dtype=torch.float64)
FAR = torch.tensor([-1e300, -1e4, -700, -30, 30, 700, 1e4, 1e300], dtype=torch.float64)
INFINITIES = torch.tensor([-inf, inf], dtype=torch.float64)


def each(holds):
    return pytest.mark.parametrize("name", sorted(names_where(holds)))


def lie_in(values, bounds):
    return torch.tensor([point(value).lies_in(bounds) for value in values.tolist()])


def in_domain(primitive, values=POINTS):
    return values[lie_in(values, primitive.domain)]


def assert_same(actual, expected, tolerance=0):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0, equal_nan=True, check_dtype=False)


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_a_function_is_the_aten_op_of_its_name(name):
    op = getattr(torch.ops.aten, name).default
    assert op in RULES
    assert_same(PRIMITIVES[name].function(POINTS), op(POINTS))


@each(lambda primitive: primitive.domain is None)
def test_a_claim_about_a_function_comes_with_its_domain(name):
    primitive = PRIMITIVES[name]
    assert (primitive.range, primitive.trend, primitive.limits) == (Interval(-inf, inf), None, None)


@each(lambda primitive: primitive.domain is not None)
def test_it_is_finite_exactly_on_its_domain(name):
    primitive = PRIMITIVES[name]
    ends = torch.tensor([end for end in primitive.domain.ends if math.isfinite(end)], dtype=torch.float64)
    points = torch.cat([POINTS, ends, ends.nextafter(ends - 1), ends.nextafter(ends + 1)])
    assert torch.equal(primitive.function(points).isfinite(), lie_in(points, primitive.domain))
    assert torch.equal(~primitive.function(FAR).isnan(), lie_in(FAR, primitive.domain))


@each(lambda primitive: primitive.domain is not None)
def test_its_range_encloses_its_values(name):
    primitive = PRIMITIVES[name]
    assert lie_in(primitive.function(in_domain(primitive)), primitive.range).all()
    closure = Interval(primitive.range.low, primitive.range.high)
    assert lie_in(primitive.function(in_domain(primitive, FAR)), closure).all()


@each(lambda primitive: primitive.domain is not None)
def test_the_image_of_an_interval_encloses_its_values(name):
    primitive = PRIMITIVES[name]
    points = in_domain(primitive)
    ends = [-inf, -1000, -2, -1, 0, 0.25, 1, 2.5, 1000, inf]
    for low, high in itertools.combinations_with_replacement(ends, 2):
        values = primitive.function(points[(low <= points) & (points <= high)])
        if values.numel():
            assert lie_in(torch.stack(values.aminmax()), primitive.image(Interval(low, high))).all(), (low, high)


def test_an_image_allows_for_an_end_that_no_float_holds():
    gap = Fraction(3, 10**16)
    assert Interval(gap - gap**2, gap).lies_in(PRIMITIVES["log"].image(point(1 + gap)))


@each(lambda primitive: primitive.trend)
def test_its_trend(name):
    primitive = PRIMITIVES[name]
    steps = primitive.function(in_domain(primitive)[::3]).diff().sign()
    assert {*steps.tolist()} == {Trend.RISING: {1}, Trend.FALLING: {-1}, Trend.TURNING: {-1, 1}}[primitive.trend]
    if primitive.is_monotonic:
        everywhere = in_domain(primitive, torch.cat([POINTS, FAR]).sort().values)
        assert not (primitive.function(everywhere).diff() * steps[0] < 0).any()


@each(lambda primitive: primitive.limits)
def test_its_limits(name):
    primitive = PRIMITIVES[name]
    assert_same(primitive.function(INFINITIES), torch.tensor(primitive.limits, dtype=torch.float64))
    assert all(limit == int(limit) for limit in primitive.limits if math.isfinite(limit))
    assert point(1).lies_in(primitive.domain)  # `Infinities.function` puts 1 in the place of an infinity


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_its_hazards(name):
    primitive = PRIMITIVES[name]
    values = primitive.function(torch.tensor([-2000.0, 2000.0], dtype=torch.float64))
    assert (Hazard.OVERFLOWS in primitive.hazards) == values.isinf().any()
    assert (Hazard.UNDERFLOWS in primitive.hazards) == (values == 0).any()
    if Hazard.SATURATES in primitive.hazards:
        assert not lie_in(values, primitive.range).all()


@each(lambda primitive: primitive.sample)
def test_its_sample_agrees_and_has_a_value_everywhere(name):
    primitive = PRIMITIVES[name]
    operands = [in_domain(primitive)] if primitive.arity == 1 else [POINTS, torch.full_like(POINTS, -0.75)]
    with np.errstate(all="ignore"):
        values = sampled(name, *(operand.numpy() for operand in operands))
        assert primitive.arity > 1 or np.isfinite(sampled(name, POINTS.numpy())).all()
    assert_same(torch.from_numpy(values), primitive.function(*operands), tolerance=4e-15)


@each(lambda primitive: primitive.result is not Result.ROUNDED)
def test_the_kind_of_its_result(name):
    primitive = PRIMITIVES[name]
    operands = [POINTS.roll(7 * position) for position in range(primitive.arity)]
    values = primitive.function(*operands).double()
    if primitive.result is Result.OPERAND:
        assert (torch.stack(operands).abs() == values.abs()).any(0).all()
    elif primitive.result is Result.TRUNCATION:
        assert ((values == POINTS.floor()) | (values == POINTS.ceil())).all()
    else:
        assert {*values.tolist()} <= {-1, 0, 1}


@each(lambda primitive: primitive.arity == 2)
def test_whether_it_commutes_and_its_neutral_operand(name):
    primitive = PRIMITIVES[name]
    is_on_bits = name.startswith("bitwise_")
    x = (POINTS * 32).long() if is_on_bits else POINTS
    y = x.roll(7)
    assert primitive.commutes == torch.equal(primitive.function(x, y), primitive.function(y, x))
    if primitive.neutral is not None:
        x = x > 0 if isinstance(primitive.neutral, bool) else x if is_on_bits else torch.cat([x, INFINITIES])
        neutral = torch.full_like(x, primitive.neutral)
        assert torch.equal(primitive.function(x, neutral), x) and torch.equal(primitive.function(neutral, x), x)


@each(lambda primitive: primitive.libdevice)
def test_libdevice_has_its_names(name):
    """What they compute takes a GPU to check, in `tests/frontends/test_gpu.py`."""
    libdevice = pytest.importorskip("triton.language.extra.cuda.libdevice")
    assert all(hasattr(libdevice, spelling) for spelling in PRIMITIVES[name].libdevice)


@each(lambda primitive: primitive.domain is not None)
def test_the_prover_reads_it_as_torch_computes_it(name):
    primitive = PRIMITIVES[name]
    x = in_domain(primitive)
    trace = traced(lambda x: primitive.function(x), [x])
    (values,) = run_blocks(normalise(trace.graph, Constants()), ["output"], {trace.inputs[0]: x}).values()
    torch.testing.assert_close(values, primitive.function(x))


@pytest.mark.parametrize("name", sorted(MATH_FUNCTIONS.keys() & PRIMITIVES.keys()))
def test_the_function_of_its_name_in_math_agrees(name):
    primitive = PRIMITIVES[name]
    inside = in_domain(primitive)
    expected = torch.tensor([getattr(math, name)(x) for x in inside.tolist()], dtype=torch.float64)
    assert_same(primitive.function(inside), expected, tolerance=1e-14)
    for x in POINTS[~lie_in(POINTS, primitive.domain)].tolist():
        with pytest.raises(ValueError):
            getattr(math, name)(x)


def hyperbolic_distance(x, y):
    return (1 + (x - y).square().sum(1)).acosh()


@pytest.mark.parametrize(
    ("reference", "production", "is_equal"),
    [
        (lambda x, y: hyperbolic_distance(x, y).clamp(min=0), hyperbolic_distance, True),
        (lambda x, y: hyperbolic_distance(x, y).clamp(min=1e-3), hyperbolic_distance, False),
        (lambda x, y: hyperbolic_distance(x, y) > 0, lambda x, y: hyperbolic_distance(x, y) >= 0, False),
        (lambda x, y: x + 0, lambda x, y: x + (1 + y * y).acosh() - (1 + y * y).acosh(), True),
        (lambda x, y: x + 0, lambda x, y: x + (y * y).acosh() - (y * y).acosh(), False),
        (lambda x, y: x.i0().clamp(min=1), lambda x, y: x.i0(), True),
        (lambda x, y: x.i0().clamp(min=1.001), lambda x, y: x.i0(), False),
        (lambda x, y: x.i0().argmax(1), lambda x, y: x.argmax(1), False),
    ],
    ids=[
        "range",
        "above the range's end",
        "the range's end is reached",
        "domain",
        "outside the domain",
        "range of i0",
        "above the least value of i0",
        "i0 does not keep the order",
    ],
)
def test_a_record_alone_makes_pairs_provable(reference, production, is_equal):
    report = unchecked(reference, production, [torch.randn(3, 130), torch.randn(3, 130)])
    assert (report.verdict == "equivalent") == is_equal, report
