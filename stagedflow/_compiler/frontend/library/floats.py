"""Bit manipulation of floats, polynomial evaluation and constants for the elementary functions."""

import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from stagedflow._compiler.frontend.library.scalars import Scalar, fma, make_constant, where


def get_bit_pattern(value: float, like: Scalar) -> int:
    return int(like.dtype.type(value).view(f"int{like.width}"))


def get_exponent_bias(x: Scalar) -> int:
    return x.info.maxexp - 1


def get_sign_bit(x: Scalar) -> Scalar:
    return x.to_bits() & get_bit_pattern(-0.0, x)


def is_negative(x: Scalar) -> Scalar:
    """True for -0.0 too."""
    return x.to_bits() < 0


def multiply_by_sign(x: Scalar, source: Scalar) -> Scalar:
    return (x.to_bits() ^ get_sign_bit(source)).from_bits()


def get_rounding_constant(x: Scalar) -> float:
    """Return the constant whose sum with a small number has the nearest integer in its low bits."""
    return 1.5 * 2.0**x.info.nmant


def make_power_of_two(n: Scalar) -> Scalar:
    """Return 2^n for `n` in the range of normal exponents. Only the low bits of `n` are read."""
    info = np.finfo(f"float{n.width}")
    return ((n + (info.maxexp - 1)) << info.nmant).from_bits()


def split_float(x: Scalar, low: float = 1.0) -> tuple[Scalar, Scalar]:
    """Return `m` in `[low, 2 * low)` and the integer `e + bias`, for a positive normal `x = m * 2^e`."""
    shifted = x.to_bits() + (get_bit_pattern(1.0, x) - get_bit_pattern(low, x))
    fraction = shifted & ((1 << x.info.nmant) - 1)
    return (fraction + get_bit_pattern(low, x)).from_bits(), shifted >> x.info.nmant


def unbias_exponent(exponent: Scalar, like: Scalar) -> Scalar:
    """Convert a biased exponent to an unbiased float. AVX2 has no conversion from int64, so none is used."""
    return (exponent | get_bit_pattern(get_rounding_constant(like), like)).from_bits() - (
        get_rounding_constant(like) + get_exponent_bias(like)
    )


def select_identity_near_zero(x: Scalar, result: Scalar) -> Scalar:
    """Return `x` instead of `result` near zero, which preserves -0.0 and avoids intermediate underflow."""
    return where(abs(x) < float(x.info.eps) / 4, x, result)


def evaluate_polynomial(table: Mapping[int, Sequence[float]], x: Scalar, square: Scalar | None = None) -> Scalar:
    """Use Horner's rule. If `square = x * x` is given, evaluate pairs of terms, which halves the latency."""
    terms: Sequence[Scalar | float] = table[x.width]
    if square is not None:
        terms = [fma(x, terms[k + 1], terms[k]) if k + 1 < len(terms) else terms[k] for k in range(0, len(terms), 2)]
        x = square
    return evaluate_horner(terms, x)


def evaluate_horner(terms: Sequence[Scalar | float], x: Scalar) -> Scalar:
    """Evaluate the polynomial with coefficients `terms`, lowest power first."""
    total = terms[-1]
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total if isinstance(total, Scalar) else make_constant(total, x)


def evaluate_even_odd(table: Mapping[int, Sequence[float]], x: Scalar, square: Scalar) -> Scalar:
    """Evaluate the even and the odd terms of a polynomial separately, in `square = x * x`, as XLA does."""
    terms = table[x.width]
    return fma(x, evaluate_horner(terms[1::2], square), evaluate_horner(terms[::2], square))


def split_constant(value: Fraction, *widths: int) -> list[float]:
    """Return positive floats with `widths` significant bits, whose sum is `value` rounded down."""
    terms = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        terms.append(float(value // unit * unit))
        value %= unit
    return terms


def _sum_arctangent_series(n: int, sign: int, bits: int) -> Fraction:
    """Return atanh(1 / n) if `sign` is 1 and atan(1 / n) if it is -1, to about `bits` bits."""
    total, power, k = 0, (1 << bits) // n, 0
    while power:
        total += sign**k * (power // (2 * k + 1))
        power //= n * n
        k += 1
    return Fraction(total, 1 << bits)


LN2 = 2 * _sum_arctangent_series(3, 1, 160)


@functools.cache
def compute_pi() -> Fraction:
    """Evaluate Machin's formula to enough bits to reduce the largest float64."""
    return 16 * _sum_arctangent_series(5, -1, 1300) - 4 * _sum_arctangent_series(239, -1, 1300)


def split_ln2(x: Scalar) -> list[float]:
    """Split log(2) into two floats. The product of the first with any exponent is exact."""
    return split_constant(LN2, x.info.nmant - x.info.nexp, x.info.nmant + 1)
