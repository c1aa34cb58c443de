"""Logarithms. A subnormal argument is treated as zero, as in XLA on the CPU."""

import math
from fractions import Fraction

import numpy as np

from stagedflow._compiler.frontend.library import coefficients, floats, xla_coefficients
from stagedflow._compiler.frontend.library.floats import evaluate_polynomial
from stagedflow._compiler.frontend.library.scalars import Scalar, fma, make_constant, where

SQRT_HALF = math.sqrt(0.5)


def _split_exponent(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return `m` and the biased exponent of `x = m * 2^e`. As in XLA, `m` is at most the rounded square root of 2."""
    return floats.split_float(x, float(np.nextafter(x.dtype.type(SQRT_HALF), x.dtype.type(1))))


def _factor_log1p_tail(f: Scalar) -> tuple[Scalar, Scalar]:
    """Return two factors of `log(1 + f) - f`."""
    square = f * f
    numerator = floats.evaluate_even_odd(xla_coefficients.LOG_NUMERATOR, f, square)
    return square, numerator / floats.evaluate_even_odd(xla_coefficients.LOG_DENOMINATOR, f, square)


def _assemble_log(exponent: Scalar, f: Scalar) -> Scalar:
    """Return `log(2^exponent * (1 + f))`, bitwise identical to XLA on the CPU."""
    return fma(exponent, math.log(2), fma(*_factor_log1p_tail(f), f))


def _get_exponent_or_special_value(x: Scalar, exponent: Scalar) -> Scalar:
    """Return the exponent as a float, or `log(x)` if that is not finite. Independent of the polynomial's latency."""
    tiny = float(x.info.tiny)
    finite_exponent = where(x < math.inf, floats.unbias_exponent(exponent, x), x)
    return where(x < tiny, where(x > -tiny, -math.inf, make_constant(math.nan, x)), finite_exponent)


def log(x: Scalar) -> Scalar:
    m, exponent = _split_exponent(x)
    return _assemble_log(_get_exponent_or_special_value(x, exponent), m - 1)


def log2(x: Scalar) -> Scalar:
    m, exponent = _split_exponent(x)
    f = m - 1
    square, quotient = _factor_log1p_tail(f)
    log2_e, log2_e_low = floats.split_constant(1 / floats.LN2, x.info.nmant + 1, x.info.nmant + 1)
    return fma(f, log2_e, fma(square * log2_e, quotient, f * log2_e_low)) + _get_exponent_or_special_value(x, exponent)


def log1p(x: Scalar) -> Scalar:
    rounded = 1 + x
    m, biased_exponent = _split_exponent(rounded)
    exponent = _get_exponent_or_special_value(rounded, biased_exponent)
    # Where the result is small, scale `x` itself to keep the bits that `rounded` dropped.
    scale = floats.make_power_of_two(floats.get_exponent_bias(x) - biased_exponent)
    result = _assemble_log(exponent, where(abs(exponent) <= 1, fma(x, scale, scale - 1), m - 1))
    # The result has the sign of `x`, which the sum loses for -0.0.
    return (result.to_bits() | floats.get_sign_bit(x)).from_bits()


def compute_extended_log(x: Scalar, scale_exponent: int = 0) -> tuple[Scalar, Scalar]:
    """Return `log(x / 2^scale_exponent)` as two floats, with about `nexp` extra bits. `x` is positive and normal."""
    m, exponent = floats.split_float(x, SQRT_HALF)
    # log(m) = 2 atanh(s) = 2 s + 2/3 s^3 + ..., and each name that ends in `_low` is a rounding error.
    f, inverse = m - 1, 1 / (m + 1)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    z = s * s
    cube = z * s
    cube_low = fma(fma(s, s, -z), s, fma(z, s, -cube))
    two_thirds, two_thirds_low = floats.split_constant(Fraction(2, 3), x.info.nmant + 1, x.info.nmant + 1)
    two_s = s + s
    head = fma(cube, two_thirds, two_s)
    tail = fma(cube_low, two_thirds, fma(cube, two_thirds, two_s - head))
    tail = fma(s_low + s_low, fma(z, z, z) + 1, tail)
    tail = fma(cube, fma(z, evaluate_polynomial(coefficients.ATANH_TAIL, z), two_thirds_low), tail)

    e = floats.unbias_exponent(exponent, x)
    e = e - scale_exponent if scale_exponent else e
    ln2, ln2_low = floats.split_ln2(x)
    total = fma(e, ln2, head)
    tail = (fma(e, ln2, -total) + head) + fma(e, ln2_low, tail)
    high = total + tail
    return high, (total - high) + tail
