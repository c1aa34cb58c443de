"""Powers, roots and the remainder."""

import math

from jax import lax

from stagedflow._compiler.frontend.library import coefficients, exponentials, floats, logarithms
from stagedflow._compiler.frontend.library.floats import evaluate_polynomial
from stagedflow._compiler.frontend.library.scalars import (
    Scalar,
    apply_lax,
    branch_if_unlikely,
    clamp_above,
    clamp_below,
    fma,
    make_constant,
    where,
)

# XLA reads only this many bits of an integer exponent. Larger exponents overflow.
EXPONENT_BITS = 6


def compute_extended_exp(high: Scalar, low: Scalar) -> Scalar:
    """Return `exp(high + low)`, with an error far below 0.5 ulp before the last rounding, so that `3.0 ** 2.0` is 9."""
    limit = 1.25 * math.log(high.info.max)
    low = where(abs(high) < limit, low, 0)
    high = clamp_below(clamp_above(high, limit), -limit)
    count, n = exponentials.round_to_ln2_multiple(high)
    ln2, ln2_low = floats.split_ln2(high)
    head, tail = fma(count, -ln2, high), fma(count, -ln2_low, low)
    r = head + tail
    linear, square = 1 + r, r * r
    rounding_error = fma((head - r) + tail, linear, (1 - linear) + r)
    y = linear + fma(square, evaluate_polynomial(coefficients.EXP, r, square), rounding_error)
    # Two factors, so that the product overflows and underflows exactly where it should.
    half = n >> 1
    return y * floats.make_power_of_two(half) * floats.make_power_of_two(n - half)


def _compute_special_power(x: Scalar, y: Scalar, default: Scalar) -> Scalar:
    """Apply C99's rules for a base that is negative, zero or not finite, and for an exponent that is not finite."""
    magnitude = abs(x)
    is_zero = magnitude < float(x.info.tiny)
    is_zero_or_infinite = is_zero | (magnitude == math.inf) | (abs(y) == math.inf)
    result = where(is_zero_or_infinite, where((magnitude > 1) == (y > 0), math.inf, make_constant(0, x)), default)
    result = where(magnitude == 1, 1, result)
    is_integer = apply_lax(lax.floor, y) == y
    is_odd = is_integer & (apply_lax(lax.floor, y * 0.5) != y * 0.5)
    result = where(is_odd, floats.multiply_by_sign(result, x), result)
    is_undefined = ((x < 0) & ~is_integer & ~is_zero_or_infinite) | (x != x) | (y != y)
    return where((x == 1) | (y == 0), 1, where(is_undefined, math.nan, result))


def power(x: Scalar, y: Scalar, scale_exponent: int = 0) -> Scalar:
    """Return `(x / 2^scale_exponent)^y`. A nonzero `scale_exponent` requires `x < 1`."""
    log, log_low = logarithms.compute_extended_log(abs(x), scale_exponent)
    product = y * log
    result = compute_extended_exp(product, fma(y, log_low, fma(y, log, -product)))
    is_regular = (x >= float(x.info.tiny)) & (x + abs(y) < math.inf)
    return branch_if_unlikely(~is_regular, _compute_special_power, x, y, default=result)


def integer_power(x: Scalar, n: Scalar) -> Scalar:
    result, square = make_constant(1, x), x
    for bit in range(EXPONENT_BITS):
        result = where((n & (1 << bit)) != 0, result * square, result)
        square = square * square
    result = where((x == 0) & (n != 0), 0, result)
    return result if x.dtype.kind == "u" else where((n < 0) & (abs(x) != 1), 0, result)


def rsqrt(x: Scalar) -> Scalar:
    return 1 / apply_lax(lax.sqrt, x)


def cbrt(x: Scalar) -> Scalar:
    magnitude = abs(x)
    m, exponent = floats.split_float(magnitude)
    # The product divides by three. The bias is a multiple of three in float64, and one more than that in float32.
    exponent = exponent + (3 - floats.get_exponent_bias(x) % 3)
    root_exponent = (exponent * 21846) >> 16
    m = m * floats.make_power_of_two(exponent - 3 * root_exponent)
    y = evaluate_polynomial(coefficients.CBRT, m)
    for _ in range(2 if x.width == 32 else 3):
        square = y * y
        residual = fma(fma(y, y, -square), y, fma(square, y, -m))
        y = y - residual / (3 * square)
    y = y * floats.make_power_of_two(root_exponent - (floats.get_exponent_bias(x) // 3 + 1))
    return floats.multiply_by_sign(
        where(magnitude < float(x.info.tiny), 0, where(magnitude < math.inf, y, magnitude)), x
    )


def _compute_short_remainder(a: Scalar, b: Scalar) -> Scalar:
    """Exact if each integer up to `a / b` is representable, so that the rounded quotient is at most 1 too large."""
    r = fma(-apply_lax(lax.floor, a / b), b, a)
    return where(r < 0, r + b, r)


def _compute_long_remainder(a: Scalar, b: Scalar) -> Scalar:
    """Long division of the significands, many bits at a time."""
    (dividend, dividend_exponent), (divisor, divisor_exponent) = floats.split_float(a), floats.split_float(b)
    is_defined = (a < math.inf) & (b >= float(b.info.tiny))

    def step(state: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        r, remaining_bits = state
        shift = clamp_above(remaining_bits, a.info.nmant - 2)
        return _compute_short_remainder(r * floats.make_power_of_two(shift), divisor), remaining_bits - shift

    start = _compute_short_remainder(dividend, divisor), where(is_defined, dividend_exponent - divisor_exponent, 0)
    r, _ = lax.while_loop(lambda state: (state[1] > 0).array, step, start)
    return where(is_defined, where(a < b, a, r * (divisor_exponent << a.info.nmant).from_bits()), math.nan)


def remainder(x: Scalar, y: Scalar) -> Scalar:
    a, b = abs(x), abs(y)
    # With a smaller divisor, the negative remainder of an overestimated quotient could be flushed to zero.
    has_small_quotient = (a < b * 2.0**x.info.nmant) & (b > float(x.info.tiny / x.info.eps)) & (b < math.inf)
    r = branch_if_unlikely(
        ~has_small_quotient, lambda a, b, _: _compute_long_remainder(a, b), a, b, default=_compute_short_remainder(a, b)
    )
    return floats.multiply_by_sign(r, x)
