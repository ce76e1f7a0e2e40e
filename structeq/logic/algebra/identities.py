"""What the prover knows about functions. Each identity holds wherever its left side is defined.

The first row that matches a function is applied, and its right side is rewritten in turn, so every row must lead
towards the normal form. A function that no row matches is an atom. `tests/logic/test_algebra.py` fuzzes every row.
"""

from structeq.logic.algebra import guards
from structeq.logic.algebra.rules import Identity


def _odd(f: str) -> list[Identity]:
    return [
        Identity(f"{f} of zero", f"{f}(0) = 0"),
        Identity(f"{f} is odd", f"{f}(-x) = -{f}(x)", guards.leading_minus),
    ]


IDENTITIES = [
    # Powers with a negative or fractional exponent. The others are products.
    Identity("power of a product", "(a * p) ** e = a ** e * p ** e", guards.factor_of_a_base),
    Identity("power of a power", "(x ** k) ** e = x ** (k * e)", guards.power_as_a_base),
    Identity("root of an even power", "(x ** k) ** e = abs(x) ** (k * e)", guards.even_power_under_a_root),
    # Exponentials. By these, a subtracted maximum cancels.
    Identity("exp of zero", "exp(0) = 1"),
    Identity("exp of a sum", "exp(a + b) = exp(a) * exp(b)", guards.several_terms),
    Identity("exp of a logarithm", "exp(c * log(x)) = x ** c", guards.multiple_of_a_logarithm),
    Identity("exp of a multiple", "exp(c * x) = exp(x) ** c", guards.rational_multiple),
    Identity("expm1", "expm1(x) = exp(x) - 1"),
    Identity("sigmoid", "sigmoid(x) = 1 / (1 + exp(-x))"),
    Identity("tanh", "tanh(x) = 2 * sigmoid(2 * x) - 1"),
    Identity("cosh", "cosh(x) = (exp(x) + exp(-x)) / 2"),
    Identity("sinh", "sinh(x) = (exp(x) - exp(-x)) / 2"),
    # Logarithms.
    Identity("log of a product", "log(a * p) = log(a) + log(p)", guards.nonnegative_factor),
    Identity("log of a power", "log(x ** k) = k * log(x)", guards.power_that_keeps_its_sign),
    Identity("log of an exponential", "log(exp(x)) = x", guards.call_of("exp")),
    Identity("log1p", "log1p(x) = log(1 + x)"),
    # With x = -log(u), the definition of softplus would divide by a `u` of unknown sign.
    Identity("softplus, reflected", "softplus(x) = x + log(1 + exp(-x))", guards.subtracts_its_logarithms),
    Identity("softplus", "softplus(x) = log(1 + exp(x))"),
    # Angles.
    *_odd("sin"),
    Identity("cos of zero", "cos(0) = 1"),
    Identity("cos is even", "cos(-x) = cos(x)", guards.leading_minus),
    Identity("sin of n angles", "sin(n * x) = 2 * cos(x) * sin((n - 1) * x) - sin((n - 2) * x)", guards.small_multiple),
    Identity("cos of n angles", "cos(n * x) = 2 * cos(x) * cos((n - 1) * x) - cos((n - 2) * x)", guards.small_multiple),
    Identity("sin of a sum", "sin(a + b) = sin(a) * cos(b) + cos(a) * sin(b)", guards.few_angles),
    Identity("cos of a sum", "cos(a + b) = cos(a) * cos(b) - sin(a) * sin(b)", guards.few_angles),
    Identity("sin of right angles", "sin(x) = s", guards.right_angles),
    Identity("cos of right angles", "cos(x) = c", guards.right_angles),
    Identity("Pythagoras", "sin(x) ** 2 = 1 - cos(x) ** 2"),
    # Functions of which only the symmetry is known.
    *_odd("asin"),
    *_odd("atan"),
    *_odd("asinh"),
    *_odd("atanh"),
    *_odd("erf"),
    *_odd("erfinv"),
    *_odd("round"),
    *_odd("special_i1"),
    Identity("i0 is even", "i0(-x) = i0(x)", guards.leading_minus),
    # Steps and kinks. A tie goes to the first operand of `maximum`, which keeps a clamped index the index that it was.
    Identity("maximum", "maximum(x, y) = x + (y > x) * (y - x)"),
    Identity("abs", "abs(x) = maximum(x, -x)"),
    Identity("sign", "sign(x) = (x > 0) - (x < 0)"),
    Identity("floor of a shift", "floor(n + x) = n + floor(x)", guards.integer_terms),
    Identity("floor within one step", "floor(x) = n", guards.between_two_integers),
    Identity("floor of a mixed number", "floor(n + x) = n + floor(x)", guards.integer_part),
    Identity("floor past a half", "floor(x + 1 / 2) = floor(2 * x) - floor(x)", guards.integers_and_a_half),
    Identity("floor of a floor", "floor((floor(x) + k) / n) = floor((x + k) / n)", guards.fraction_of_a_floor),
    Identity("floordiv", "floordiv(x, y) = floor(x / y)"),
    # Comparisons. By the last of each group, `a * r > a * c` asks about `r > c`, as a clamp of `r` does.
    Identity("sign of a positive multiple", "(a * p > 0) = (p > 0)", guards.positive_factor),
    Identity("always positive", "(x > 0) = 1", guards.always_positive),
    Identity("never positive", "(x > 0) = 0", guards.never_positive),
    Identity("order of exponentials", "(c * (a - b) > 0) = (log(a) > log(b))", guards.two_exponentials),
    Identity("sign of a product", "(a * p > 0) = (a > 0) * (p > 0) + (a < 0) * (p < 0)", guards.real_factor),
    Identity("zero of a positive multiple", "(a * p == 0) = (p == 0)", guards.positive_factor),
    Identity("always zero", "(0 == 0) = 1"),
    Identity("never zero", "(x == 0) = 0", guards.never_zero),
    Identity("equal exponentials", "(c * (a - b) == 0) = (log(a) == log(b))", guards.two_exponentials),
    Identity("zero of a product", "(a * p == 0) = 1 - (1 - (a == 0)) * (1 - (p == 0))", guards.real_factor),
]
