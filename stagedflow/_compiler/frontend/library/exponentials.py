"""exp and the functions that are derived from it."""

import math

import numpy as np

from stagedflow._compiler.frontend.library import coefficients, floats, xla_coefficients
from stagedflow._compiler.frontend.library.floats import evaluate_polynomial
from stagedflow._compiler.frontend.library.scalars import Scalar, clamp_above, clamp_below, fma, where


def round_to_ln2_multiple(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return the integer nearest to `x / log(2)`, as a float and in the low bits of an integer."""
    shifted = fma(x, 1 / math.log(2), floats.get_rounding_constant(x))
    return shifted - floats.get_rounding_constant(x), shifted.to_bits()


def _scale_by_power_of_two(y: Scalar, n: Scalar) -> Scalar:
    """Return `y * 2^n`, which must be normal. 2^n itself need not be."""
    return (y.to_bits() + (n << y.info.nmant)).from_bits()


def get_normal_range(x: Scalar) -> tuple[float, float]:
    """Return the minimum and the maximum argument for which exp is normal."""

    def round_toward_zero(limit: float) -> float:
        rounded = x.dtype.type(limit)
        return float(rounded if abs(float(rounded)) <= abs(limit) else np.nextafter(rounded, x.dtype.type(0)))

    return round_toward_zero(math.log(x.info.tiny)), round_toward_zero(math.log(x.info.max))


def _saturate(x: Scalar, y: Scalar, low: float, high: float) -> Scalar:
    # The sum is infinite for a large argument and NaN for a NaN.
    return where(x < low, 0, where(x <= high, y, x + math.inf))


def split_exp(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return `y` and the low bits of `n` with `exp(x) = y * 2^n`. `y` has the significand of XLA on the CPU."""
    # XLA rounds this product, so an `fma` would give another `n` near the middle of two multiples of log(2).
    shifted = x * (1 / math.log(2)) + floats.get_rounding_constant(x)
    count = shifted - floats.get_rounding_constant(x)
    ln2_high, ln2_low = xla_coefficients.LN2_TERMS[x.width]
    r = fma(count, -ln2_low, fma(count, -ln2_high, x))
    square = r * r
    return fma(square, floats.evaluate_even_odd(xla_coefficients.EXP, r, square), r) + 1, shifted.to_bits()


def exp(x: Scalar) -> Scalar:
    return _saturate(x, _scale_by_power_of_two(*split_exp(x)), *get_normal_range(x))


def exp2(x: Scalar) -> Scalar:
    shifted = x + floats.get_rounding_constant(x)
    r = x - (shifted - floats.get_rounding_constant(x))
    y = _scale_by_power_of_two(fma(r, evaluate_polynomial(coefficients.EXP2, r), 1), shifted.to_bits())
    return _saturate(x, y, x.info.minexp, x.info.maxexp * (1 - float(x.info.epsneg)))


def expm1(x: Scalar) -> Scalar:
    clamped = clamp_below(x, -64)
    count, n = round_to_ln2_multiple(clamped)
    ln2_high, ln2_low = floats.split_ln2(x)
    r = fma(count, -ln2_low, fma(count, -ln2_high, clamped))
    square = r * r
    # Compute half of the result, because 2^n overflows before the result does.
    scale = floats.make_power_of_two(n - 1)
    half = fma(scale, fma(square, evaluate_polynomial(coefficients.EXPM1, r, square), r), scale - 0.5)
    return floats.select_identity_near_zero(x, where(x <= get_normal_range(x)[1], half + half, x + math.inf))


def logistic(x: Scalar) -> Scalar:
    return 1 / (1 + exp(-x))


def erf(x: Scalar) -> Scalar:
    magnitude, square = abs(x), x * x
    small_result = fma(magnitude, evaluate_polynomial(coefficients.ERF, square), magnitude)
    # The result rounds to 1 where the polynomial's interval ends.
    t = clamp_above(magnitude, 4 if x.width == 32 else 6) - 1
    large_result = 1 - exp(evaluate_polynomial(coefficients.LOG_ERFC, t, t * t))
    return floats.multiply_by_sign(where(magnitude < 1, small_result, large_result), x)
