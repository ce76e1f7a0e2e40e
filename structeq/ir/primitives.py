"""The elementwise primitives: one record of all that any stage knows about each.

Proofs trust these facts, and `tests/logic/test_primitives.py` holds each against real execution. A field that is left
out claims nothing. There is no derivative, because autograd has applied it before a graph exists.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import numpy as np
import torch

from structeq.ir import intervals
from structeq.ir.intervals import ANY, NONNEGATIVE, Interval
from structeq.runtime import private


class Result(enum.Enum):
    ROUNDED = enum.auto()  # a real number, as nearly as the dtype holds it
    OPERAND = enum.auto()  # one of the operands, up to its sign, or zero
    TRUNCATION = enum.auto()  # a whole number next to the operand
    DECISION = enum.auto()  # a truth value or a sign


class Trend(enum.Enum):
    """Each of these says that a function takes no value on a whole interval, so `f(x) == c` is only a kink."""

    RISING = enum.auto()  # strictly
    FALLING = enum.auto()  # strictly
    TURNING = enum.auto()


class Hazard(enum.Flag):
    """What floats do to a function at moderate arguments."""

    NONE = 0
    OVERFLOWS = enum.auto()
    UNDERFLOWS = enum.auto()
    SATURATES = enum.auto()  # it reaches an end of its range, which over the reals it only approaches


@dataclass(frozen=True)
class Primitive:
    function: Callable[..., torch.Tensor]  # its meaning
    arity: int = 1  # how many operands it takes
    result: Result = Result.ROUNDED
    libdevice: tuple[str, ...] = ()  # its names in Triton's `libdevice`

    # Of a function of one operand.
    domain: Interval | None = None  # exactly where it is finite. With None, a proof takes it for an unknown function
    sample: Callable[..., Any] | None = None  # it in NumPy. A function that `logic/real_ops.py` rewrites needs none
    range: Interval = ANY  # encloses its values on the domain
    trend: Trend | None = None
    limits: tuple[float, float] | None = None  # its values at -inf and inf, if each is whole, infinite or NaN
    hazards: Hazard = Hazard.NONE

    # Of a function of two.
    commutes: bool = False
    neutral: float | None = None  # the operand that leaves the other as it is

    @property
    def is_monotonic(self) -> bool:
        return self.trend in (Trend.RISING, Trend.FALLING)

    @property
    def gives_whole_numbers(self) -> bool:
        return self.result in (Result.TRUNCATION, Result.DECISION)

    @property
    def keeps_infinity(self) -> bool:
        """Whether an infinite operand is sure to give a result that is not finite."""
        return self.limits is not None and not any(map(math.isfinite, self.limits))

    def image(self, operand: Interval) -> Interval:
        """Bounds on its values, given those on its operand."""
        if self.function is torch.abs:
            return intervals.magnitude(operand)
        if self.function is torch.floor:
            return intervals.floor(operand)
        if self.trend is Trend.RISING and self.sample is not None:
            return intervals.rising_in_floats(self.sample, operand, self.range)
        return self.range


def _open(low: float, high: float) -> Interval:
    return Interval(low, high, open_low=True, open_high=True)


def _i1(x: Any) -> Any:
    """NumPy has none."""
    with private.outside_modes():
        return torch.special.i1(torch.from_numpy(np.array(x, dtype=np.float64))).numpy()


ROUNDED, OPERAND, TRUNCATION, DECISION = Result
RISING, FALLING, TURNING = Trend
OVERFLOWS, UNDERFLOWS, SATURATES = Hazard
POSITIVE = _open(0, inf)

# fmt: off
PRIMITIVES: dict[str, Primitive] = {
    # Exponentials, logarithms and roots.
    "exp": Primitive(
        torch.exp, sample=np.exp, domain=ANY, range=POSITIVE, trend=RISING, limits=(0, inf),
        hazards=OVERFLOWS | UNDERFLOWS | SATURATES, libdevice=("exp", "fast_expf"),
    ),
    "exp2": Primitive(
        torch.exp2, domain=ANY, range=POSITIVE, trend=RISING, limits=(0, inf), hazards=OVERFLOWS | UNDERFLOWS,
        libdevice=("exp2",),
    ),
    "expm1": Primitive(
        torch.expm1, sample=np.expm1, domain=ANY, range=_open(-1, inf), trend=RISING, limits=(-1, inf),
        hazards=OVERFLOWS, libdevice=("expm1",),
    ),
    "log": Primitive(
        torch.log, sample=np.log, domain=POSITIVE, trend=RISING, limits=(nan, inf), libdevice=("log", "fast_logf"),
    ),
    "log2": Primitive(torch.log2, domain=POSITIVE, trend=RISING, limits=(nan, inf), libdevice=("log2", "fast_log2f")),
    "log10": Primitive(
        torch.log10, domain=POSITIVE, trend=RISING, limits=(nan, inf), libdevice=("log10", "fast_log10f"),
    ),
    "log1p": Primitive(
        torch.log1p, sample=np.log1p, domain=_open(-1, inf), trend=RISING, limits=(nan, inf), libdevice=("log1p",),
    ),
    "sqrt": Primitive(
        torch.sqrt, domain=NONNEGATIVE, range=NONNEGATIVE, trend=RISING, limits=(nan, inf), libdevice=("sqrt",),
    ),
    "rsqrt": Primitive(torch.rsqrt, domain=POSITIVE, range=POSITIVE, trend=FALLING, libdevice=("rsqrt",)),

    # Functions that level off.
    "sigmoid": Primitive(
        torch.sigmoid, sample=lambda x: 1 / (1 + np.exp(-x)), domain=ANY, range=_open(0, 1), trend=RISING,
        limits=(0, 1), hazards=UNDERFLOWS | SATURATES,
    ),
    "tanh": Primitive(
        torch.tanh, sample=np.tanh, domain=ANY, range=_open(-1, 1), trend=RISING, limits=(-1, 1), hazards=SATURATES,
        libdevice=("tanh",),
    ),
    "erf": Primitive(
        torch.erf, sample=np.vectorize(math.erf, otypes=[float]), domain=ANY, range=_open(-1, 1), trend=RISING,
        limits=(-1, 1), hazards=SATURATES, libdevice=("erf",),
    ),
    "erfc": Primitive(
        torch.erfc, domain=ANY, range=_open(0, 2), trend=FALLING, hazards=UNDERFLOWS, libdevice=("erfc",),
    ),
    "erfinv": Primitive(torch.erfinv, libdevice=("erfinv",)),

    # Circular and hyperbolic functions.
    "sin": Primitive(
        torch.sin, sample=np.sin, domain=ANY, range=Interval(-1, 1), trend=TURNING, libdevice=("sin", "fast_sinf"),
    ),
    "cos": Primitive(
        torch.cos, sample=np.cos, domain=ANY, range=Interval(-1, 1), trend=TURNING, libdevice=("cos", "fast_cosf"),
    ),
    "tan": Primitive(torch.tan, domain=ANY, libdevice=("tan", "fast_tanf")),  # no float is an odd multiple of pi / 2
    "asin": Primitive(torch.asin, libdevice=("asin",)),
    "acos": Primitive(torch.acos, libdevice=("acos",)),
    "atan": Primitive(
        torch.atan, sample=np.arctan, domain=ANY, range=_open(-1.5708, 1.5708), trend=RISING, libdevice=("atan",),
    ),
    "sinh": Primitive(torch.sinh, sample=np.sinh, domain=ANY, trend=RISING, hazards=OVERFLOWS, libdevice=("sinh",)),
    "cosh": Primitive(
        torch.cosh, sample=np.cosh, domain=ANY, range=Interval(1, inf), trend=TURNING, hazards=OVERFLOWS,
        libdevice=("cosh",),
    ),
    "asinh": Primitive(torch.asinh, sample=np.arcsinh, domain=ANY, trend=RISING, libdevice=("asinh",)),
    "acosh": Primitive(
        torch.acosh, sample=np.arccosh, domain=Interval(1, inf), range=NONNEGATIVE, trend=RISING, limits=(nan, inf),
        libdevice=("acosh",),
    ),
    "atanh": Primitive(torch.atanh, libdevice=("atanh",)),

    # Bessel functions.
    "i0": Primitive(torch.i0, sample=np.i0, domain=ANY, range=Interval(1, inf), trend=TURNING, hazards=OVERFLOWS),
    "special_i1": Primitive(torch.special.i1, sample=_i1, domain=ANY, trend=RISING, hazards=OVERFLOWS),

    # Signs and whole numbers.
    "neg": Primitive(torch.neg, result=OPERAND, domain=ANY),
    "abs": Primitive(
        torch.abs, sample=np.abs, result=OPERAND, domain=ANY, range=NONNEGATIVE, trend=TURNING, limits=(inf, inf),
        libdevice=("abs",),
    ),
    "sign": Primitive(torch.sign, sample=np.sign, result=DECISION, domain=ANY, range=Interval(-1, 1), limits=(-1, 1)),
    "floor": Primitive(
        torch.floor, sample=np.floor, result=TRUNCATION, domain=ANY, limits=(-inf, inf), libdevice=("floor",),
    ),
    "ceil": Primitive(torch.ceil, result=TRUNCATION, domain=ANY, limits=(-inf, inf), libdevice=("ceil",)),
    "trunc": Primitive(torch.trunc, result=TRUNCATION, domain=ANY, limits=(-inf, inf), libdevice=("trunc",)),
    "round": Primitive(  # libdevice's `round` takes halves away from zero, and not to the even neighbour
        torch.round, sample=np.round, result=TRUNCATION, domain=ANY, limits=(-inf, inf),
        libdevice=("rint", "nearbyint"),
    ),

    # Arithmetic. `add` takes any number of terms.
    "add": Primitive(lambda *terms: functools.reduce(torch.add, terms), arity=2, commutes=True, neutral=0),
    "mul": Primitive(torch.mul, arity=2, commutes=True, neutral=1),
    "div": Primitive(torch.div, arity=2),
    "pow": Primitive(torch.pow, arity=2, libdevice=("pow",)),
    "floordiv": Primitive(
        functools.partial(torch.div, rounding_mode="floor"), arity=2, sample=lambda x, y: np.floor(x / y),
    ),
    "truncdiv": Primitive(functools.partial(torch.div, rounding_mode="trunc"), arity=2),
    "remainder": Primitive(torch.remainder, arity=2),
    "fmod": Primitive(torch.fmod, arity=2, libdevice=("fmod",)),
    "hypot": Primitive(torch.hypot, arity=2, commutes=True, libdevice=("hypot",)),
    "atan2": Primitive(torch.atan2, arity=2, libdevice=("atan2",)),

    # Choices and logic.
    "maximum": Primitive(torch.maximum, arity=2, result=OPERAND, commutes=True, neutral=-inf),
    "minimum": Primitive(torch.minimum, arity=2, result=OPERAND, commutes=True, neutral=inf),
    "where": Primitive(lambda c, chosen, other: torch.where(c.bool(), chosen, other), arity=3, result=OPERAND),
    "shift": Primitive(lambda amount: torch.where(amount.isinf(), 0, amount), result=OPERAND),
    "gt": Primitive(torch.gt, arity=2, result=DECISION),
    "ge": Primitive(torch.ge, arity=2, result=DECISION),
    "eq": Primitive(torch.eq, arity=2, result=DECISION, commutes=True),
    "not": Primitive(torch.logical_not, result=DECISION),
    "and": Primitive(torch.logical_and, arity=2, result=DECISION, commutes=True, neutral=True),
    "or": Primitive(torch.logical_or, arity=2, result=DECISION, commutes=True, neutral=False),
    "xor": Primitive(torch.logical_xor, arity=2, result=DECISION, commutes=True, neutral=False),

    # The bits of integers.
    "bitwise_and": Primitive(torch.bitwise_and, arity=2, commutes=True, neutral=-1),
    "bitwise_or": Primitive(torch.bitwise_or, arity=2, commutes=True, neutral=0),
    "bitwise_xor": Primitive(torch.bitwise_xor, arity=2, commutes=True, neutral=0),
    "bitwise_left_shift": Primitive(torch.bitwise_left_shift, arity=2),
    "bitwise_right_shift": Primitive(torch.bitwise_right_shift, arity=2),
}
# fmt: on


def names_where(holds: Callable[[Primitive], object]) -> frozenset[str]:
    return frozenset(name for name, primitive in PRIMITIVES.items() if holds(primitive))


FUNCTIONS = names_where(lambda primitive: primitive.arity == 1) - {"not", "shift"}
"""The functions of one number. Each has the name of the ATen op that it is."""

TRUNCATIONS = names_where(lambda primitive: primitive.result is TRUNCATION)
NOWHERE_CONSTANT = names_where(lambda primitive: primitive.trend is not None)
KEEPING_INFINITY = names_where(lambda primitive: primitive.keeps_infinity)


def prone_to(hazard: Hazard) -> frozenset[str]:
    return names_where(lambda primitive: hazard in primitive.hazards)


def image(name: object, operand: Interval) -> Interval:
    """Bounds on a function's values, which may be one with no record."""
    return PRIMITIVES[name].image(operand) if isinstance(name, str) else ANY
