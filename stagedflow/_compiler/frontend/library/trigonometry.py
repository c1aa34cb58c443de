"""Trigonometric functions. sin, cos and tan of one argument differ only in their last few operations."""

import functools
import itertools
import math

import numpy as np
from jax import lax

from stagedflow._compiler.frontend.library import coefficients, floats
from stagedflow._compiler.frontend.library.floats import evaluate_polynomial
from stagedflow._compiler.frontend.library.scalars import (
    Scalar,
    apply_lax,
    branch_if_unlikely,
    fma,
    make_constant,
    where,
)

FmaOperands = tuple[Scalar, Scalar, Scalar | float]

# Three floats of pi / 2 are precise enough to reduce angles up to 2 to this power.
LARGE_ANGLE_EXPONENT = {32: 18, 64: 45}
MAX_SELECTS_PER_WORD = 3


@functools.cache
def _get_two_over_pi_words(width: int, first_bit: int, word_count: int) -> np.ndarray:
    """Return the bits of 2 / pi from the one of weight `2^-first_bit`, as signed words, most significant first."""
    bits = int(2 ** (first_bit + width * word_count) / floats.compute_pi())
    return np.frombuffer(bits.to_bytes(width // 8 * word_count), f">i{width // 8}").astype(f"int{width}")


def _load_words(table: np.ndarray, start: Scalar, count: int) -> list[Scalar]:
    """Return `table[start : start + count]`. A short table is read with selects, which are faster than gathers."""
    last_start = len(table) - count
    if last_start > MAX_SELECTS_PER_WORD:
        index = start.astype(np.int32)
        load = functools.partial(lax.dynamic_index_in_dim, table, keepdims=False, allow_negative_indices=False)
        return [Scalar(load((index + offset).array)) for offset in range(count)]
    words = [make_constant(word, start) for word in table[:count]]
    for candidate in range(1, last_start + 1):
        is_selected = start == candidate
        words = [where(is_selected, table[candidate + offset], word) for offset, word in enumerate(words)]
    return words


def _multiply_high(a: Scalar, b: Scalar) -> Scalar:
    """Return the high word of the unsigned product `a * b`."""
    half_width = a.width // 2
    mask = (1 << half_width) - 1
    a_low, a_high, b_low, b_high = a & mask, a >> half_width, b & mask, b >> half_width
    middle = a_high * b_low + ((a_low * b_low) >> half_width)
    return a_high * b_high + (middle >> half_width) + ((a_low * b_high + (middle & mask)) >> half_width)


def _reduce_large_angle(x: Scalar) -> tuple[Scalar, Scalar]:
    """Payne-Hanek reduction: multiply by the three words of 2 / pi that affect the product modulo 4.

    The product is the fixed-point number `(high, low)`, with two integer bits.
    """
    width, nmant = x.width, x.info.nmant
    bits = abs(x).to_bits()
    significand = (bits & ((1 << nmant) - 1)) | (1 << nmant)
    min_exponent = LARGE_ANGLE_EXPONENT[width]
    table = _get_two_over_pi_words(width, min_exponent - nmant - 1, (x.info.maxexp - min_exponent) // width + 4)
    bit_offset = (bits >> nmant) - (floats.get_exponent_bias(x) + min_exponent)
    words = _load_words(table, bit_offset >> (width.bit_length() - 1), 4)
    left_shift = bit_offset & (width - 1)
    right_shift = width - left_shift
    first, second, third = ((a << left_shift) | (b >> right_shift) for a, b in itertools.pairwise(words))
    partial_low = significand * second
    low = partial_low + _multiply_high(significand, third)
    # Add 1 if `low` overflowed, or if it is negative when read as signed. The addend is too small to cause both.
    high = significand * first + _multiply_high(significand, second) + ((partial_low | low) >> (width - 1))
    quadrant = (high + (1 << (width - 3))) >> (width - 2)
    high = high - (quadrant << (width - 2))
    head = high.astype(x.dtype)
    tail = fma(low.astype(x.dtype), 2.0**-width, (high - head.astype(bits.dtype)).astype(x.dtype))
    unit, unit_low = floats.split_constant(floats.compute_pi() / 2 ** (width - 1), nmant + 1, nmant + 1)
    r = fma(head, unit, fma(tail, unit, (head + tail) * unit_low))
    return where(abs(x) < math.inf, floats.multiply_by_sign(r, x), math.nan), where(x < 0, -quadrant, quadrant)


def _reduce_angle(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return `r` and the low bits of `n`, with `x = r + n pi / 2`."""
    shifted = fma(x, 2 / math.pi, floats.get_rounding_constant(x))
    count, r = shifted - floats.get_rounding_constant(x), x
    for piece in floats.split_constant(floats.compute_pi() / 2, *[x.info.nmant + 1] * 3):
        r = fma(count, -piece, r)
    is_large = abs(x) > 2.0 ** LARGE_ANGLE_EXPONENT[x.width]
    return branch_if_unlikely(is_large, lambda x, _: _reduce_large_angle(x), x, default=(r, shifted.to_bits()))


def _expand_series(r: Scalar) -> tuple[FmaOperands, FmaOperands]:
    """Return the operands of the last `fma` of the sine and of the cosine of a reduced angle."""
    z = r * r
    # Adding zero turns a product of -0.0 into 0.0, which keeps the sign of sin(-0.0).
    return (fma(z, evaluate_polynomial(coefficients.SIN, z), 0), r, r), (z, evaluate_polynomial(coefficients.COS, z), 1)


def _compute_quadrant_sine(r: Scalar, n: Scalar) -> Scalar:
    sine, cosine = (fma(*term) for term in _expand_series(r))
    return floats.multiply_by_sign(where((n & 1) == 0, sine, cosine), (n << (n.width - 2)).from_bits())


def sin_and_cos(x: Scalar) -> tuple[Scalar, Scalar]:
    r, n = _reduce_angle(x)
    return _compute_quadrant_sine(r, n), _compute_quadrant_sine(r, n + 1)


def _compute_fma_with_error(a: Scalar, b: Scalar, c: Scalar | float) -> tuple[Scalar, Scalar]:
    """Return `a * b + c` and its rounding error, for `|a * b| < |c|`."""
    total = fma(a, b, c)
    return total, fma(a, b, c - total)


def tan(x: Scalar) -> Scalar:
    r, n = _reduce_angle(x)
    sine, cosine = (_compute_fma_with_error(*term) for term in _expand_series(r))
    is_even = (n & 1) == 0
    numerator, numerator_low = (where(is_even, s, -c) for s, c in zip(sine, cosine, strict=True))
    denominator, denominator_low = (where(is_even, c, s) for s, c in zip(sine, cosine, strict=True))
    inverse = 1 / denominator
    estimate = numerator * inverse
    residual = fma(-estimate, denominator, numerator) + fma(-estimate, denominator_low, numerator_low)
    return floats.select_identity_near_zero(x, fma(residual, inverse, estimate))


def _split_asin(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """Return `is_large = |x| > 1/2`, and the head and tail of `asin(sqrt((1 - |x|) / 2) if is_large else |x|)`."""
    magnitude = abs(x)
    is_large = magnitude > 0.5
    square = where(is_large, fma(magnitude, -0.5, 0.5), x * x)
    head = where(is_large, apply_lax(lax.sqrt, square), magnitude)
    return is_large, head, (head * square) * evaluate_polynomial(coefficients.ASIN, square, square * square)


def asin(x: Scalar) -> Scalar:
    is_large, head, tail = _split_asin(x)
    high, low = floats.split_constant(floats.compute_pi() / 2, x.info.nmant + 1, x.info.nmant + 1)
    # Add pi / 2 in two halves, so that no partial sum has a larger ulp than the result.
    complement = high / 2 + (fma(head, -2, high / 2) + fma(tail, -2, low))
    return floats.multiply_by_sign(where(is_large, complement, head + tail), x)


def acos(x: Scalar) -> Scalar:
    is_large, head, tail = _split_asin(x)
    quarter_turns = where(is_large, where(x < 0, 2, make_constant(0, x)), 1)
    factor = floats.multiply_by_sign(where(is_large, 2, make_constant(-1, x)), x)
    high, low = floats.split_constant(floats.compute_pi() / 2, x.info.nmant + 1, x.info.nmant + 1)
    return fma(factor, head, quarter_turns * high) + fma(factor, tail, quarter_turns * low)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    a, b = abs(y), abs(x)
    is_swapped = a > b
    # `a == b` is a special case because of 0 / 0 and inf / inf.
    t = where(a == b, where(a == 0, 0, make_constant(1, x)), where(is_swapped, b, a) / where(is_swapped, a, b))
    z = t * t
    angle = fma(t * z, evaluate_polynomial(coefficients.ATAN, z, z * z), t)
    is_x_negative = floats.is_negative(x)
    quarter_turns = where(is_swapped, 1, where(is_x_negative, 2, make_constant(0, x)))
    high, low = floats.split_constant(floats.compute_pi() / 2, x.info.nmant + 1, x.info.nmant + 1)
    return floats.multiply_by_sign(
        fma(quarter_turns, high, fma(quarter_turns, low, where(is_swapped ^ is_x_negative, -angle, angle))), y
    )
