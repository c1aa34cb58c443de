"""Hyperbolic functions."""

import math

from stagedflow._compiler.frontend.library import exponentials, floats, xla_coefficients
from stagedflow._compiler.frontend.library.floats import evaluate_polynomial
from stagedflow._compiler.frontend.library.scalars import Scalar, clamp_above, clamp_below, fma, make_constant, where


def _compute_half_sum(x: Scalar, sign: int) -> Scalar:
    """Return `(exp(|x|) + sign * exp(-|x|)) / 2` from one polynomial and no division.

    With `|x| = r + n log(2)`, it is `(2^n + sign 2^-n) cosh(r) / 2 + (2^n - sign 2^-n) sinh(r) / 2`.
    """
    # The result overflows at this limit, but the exponent of `growing` below is still in range.
    magnitude = clamp_above(abs(x), (x.info.maxexp + 1.25) * math.log(2))
    count, n = exponentials.round_to_ln2_multiple(magnitude)
    ln2_high, ln2_low = floats.split_ln2(x)
    r_high = fma(count, -ln2_high, magnitude)
    r = fma(count, -ln2_low, r_high)
    square, terms = r * r, xla_coefficients.EXP[x.width]
    cosh_tail = square * floats.evaluate_horner(terms[::2], square)
    sinh_tail = fma(r * square, floats.evaluate_horner(terms[1::2], square), count * -ln2_low)

    # Compute half of the result, because 2^(n - 1) overflows before the result does.
    growing = floats.make_power_of_two(n - 2)
    # This is 2^(-n - 2). Past the limit it is negligible, and its exponent would underflow.
    decaying = (2 * floats.get_bit_pattern(0.25, x) - clamp_above(growing, 2.0**60).to_bits()).from_bits()
    total, difference = growing + decaying, growing - decaying
    if sign > 0:
        # `total` can be inexact, so it only multiplies the tail.
        half = fma(difference, r_high, growing) + fma(difference, sinh_tail, fma(total, cosh_tail, decaying))
    else:
        half = fma(total, r_high, difference) + fma(total, sinh_tail, difference * cosh_tail)
    return half + half


def sinh(x: Scalar) -> Scalar:
    return floats.select_identity_near_zero(x, floats.multiply_by_sign(_compute_half_sum(x, -1), x))


def cosh(x: Scalar) -> Scalar:
    return _compute_half_sum(x, 1)


def tanh(x: Scalar) -> Scalar:
    """Bitwise identical to XLA on the CPU."""
    limit = xla_coefficients.TANH_LIMIT[x.width]
    clamped = clamp_above(clamp_below(x, -limit), limit)
    square = clamped * clamped
    numerator = clamped * evaluate_polynomial(xla_coefficients.TANH_NUMERATOR, square)
    quotient = numerator / evaluate_polynomial(xla_coefficients.TANH_DENOMINATOR, square)
    if x.width == 32:
        # The float32 quotient is exactly 1 at `limit`, so only small arguments need a special case.
        return where(abs(x) < 0.0004, x, quotient)
    return where(abs(x) >= 20, floats.multiply_by_sign(make_constant(1, x), x), quotient)
