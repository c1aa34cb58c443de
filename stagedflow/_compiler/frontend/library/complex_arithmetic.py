"""Arithmetic and roots of complex numbers, on their real and imaginary parts."""

import math

from jax import lax

from stagedflow._compiler.frontend.library.floats import multiply_by_sign
from stagedflow._compiler.frontend.library.scalars import Scalar, apply_lax, branch_if_unlikely, make_constant, where

Complex = tuple[Scalar, Scalar]


def is_infinite(x: Scalar) -> Scalar:
    return abs(x) == math.inf


def is_finite(x: Scalar) -> Scalar:
    return abs(x) < math.inf


def where_complex(condition: Scalar, a: tuple[Scalar | float, Scalar | float], b: Complex) -> Complex:
    return where(condition, a[0], b[0]), where(condition, a[1], b[1])


def multiply(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> Complex:
    return a * c - b * d, a * d + b * c


def _recover_quotient(a: Scalar, b: Scalar, c: Scalar, d: Scalar, quotient: Complex) -> Complex:
    """Apply C99 Annex G to an infinite or zero quotient that was computed as NaN in both parts."""

    def get_infinity_sign(x: Scalar) -> Scalar:
        return multiply_by_sign(is_infinite(x).astype(x.dtype), x)

    re, im = multiply(a, b, get_infinity_sign(c), -get_infinity_sign(d))
    has_infinite_divisor = is_finite(a) & is_finite(b) & (is_infinite(c) | is_infinite(d))
    quotient = where_complex(has_infinite_divisor, (re * 0, im * 0), quotient)
    re, im = multiply(get_infinity_sign(a), get_infinity_sign(b), c, -d)
    has_infinite_dividend = (is_infinite(a) | is_infinite(b)) & is_finite(c) & is_finite(d)
    quotient = where_complex(has_infinite_dividend, (re * math.inf, im * math.inf), quotient)
    infinity = multiply_by_sign(make_constant(math.inf, c), c)
    return where_complex((c == 0) & (d == 0), (infinity * a, infinity * b), quotient)


def divide(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> Complex:
    """Smith's method, which scales by the larger part of the divisor."""
    is_swapped = abs(c) < abs(d)
    large, small = where_complex(is_swapped, (d, c), (c, d))
    first, second = where_complex(is_swapped, (b, a), (a, b))
    ratio = small / large
    denominator = large + small * ratio
    re = (first + second * ratio) / denominator
    im = where(is_swapped, first * ratio - second, second - first * ratio) / denominator
    is_nan = (re != re) & (im != im)
    return branch_if_unlikely(is_nan, _recover_quotient, a, b, c, d, default=(re, im))


def sort_magnitudes(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """Return the maximum and the minimum of `|x|` and `|y|`. Both are NaN if either is."""
    return apply_lax(lax.max, abs(x), abs(y)), apply_lax(lax.min, abs(x), abs(y))


def compute_modulus(x: Scalar, y: Scalar) -> Scalar:
    large, small = sort_magnitudes(x, y)
    ratio = small / large
    result = large * apply_lax(lax.sqrt, 1 + ratio * ratio)
    return where(is_infinite(x) | is_infinite(y), math.inf, where(large == 0, 0, result))


def sign(x: Scalar, y: Scalar) -> Complex:
    magnitude = compute_modulus(x, y)
    return where_complex(magnitude == 0, (x, y), (x / magnitude, y / magnitude))


def sqrt(x: Scalar, y: Scalar) -> Complex:
    # Scale by an even power of two, so that the sum below neither overflows nor underflows.
    large = sort_magnitudes(x, y)[0]
    scale = where(large > 1, 0.25, make_constant(4, x))
    half_sum = (abs(x) * scale + compute_modulus(x * scale, y * scale)) * 0.5
    major = apply_lax(lax.sqrt, half_sum) * where(large > 1, 2, make_constant(0.5, x))
    minor = where(large == 0, 0, abs(y) / (major + major))
    major, minor = where_complex(is_infinite(y) | (large != large), (large, large), (major, minor))
    re, im = where_complex(x < 0, (minor, major), (major, minor))
    # As in XLA, both zeros are on the upper side of the branch cut.
    return re, where(y < 0, -im, im)


def rsqrt(x: Scalar, y: Scalar) -> Complex:
    re, im = sqrt(x, y)
    magnitude = compute_modulus(re, im)
    result = (re / magnitude) / magnitude, multiply_by_sign((abs(im) / magnitude) / magnitude, -y)
    zero = make_constant(0, x)
    result = where_complex(
        is_infinite(x) | is_infinite(y), (multiply_by_sign(zero, x), multiply_by_sign(zero, -y)), result
    )
    return where_complex(magnitude == 0, (math.inf, math.nan), result)
