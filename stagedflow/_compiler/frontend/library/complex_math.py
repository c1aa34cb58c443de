"""Operations on complex scalars by their names in StableHLO.

Each function takes the real and imaginary part of each operand, and returns two parts or a real number.
"""

import math

from jax import lax

from stagedflow._compiler.frontend.library import complex_arithmetic as arithmetic
from stagedflow._compiler.frontend.library.complex_arithmetic import Complex, is_finite, is_infinite, where_complex
from stagedflow._compiler.frontend.library.floats import multiply_by_sign
from stagedflow._compiler.frontend.library.scalars import (
    Scalar,
    ScalarFunction,
    apply_lax,
    make_constant,
    where,
    wrap_for_arrays,
)


def _compute_cos_sin(x: Scalar) -> Complex:
    return apply_lax(lax.cos, x), apply_lax(lax.sin, x)


def exp(x: Scalar, y: Scalar) -> Complex:
    # Where exp(x) overflows, its product with a sine or cosine may not, so multiply by its square root twice.
    is_large = x > math.floor(math.log(x.info.max))
    first_factor = apply_lax(lax.exp, where(is_large, x * 0.5, x))
    second_factor = where(is_large, first_factor, 1)
    cos, sin = _compute_cos_sin(y)
    result = first_factor * cos * second_factor, where(y == 0, 0, first_factor * sin * second_factor)
    return where_complex(is_infinite(x) & ~is_finite(y), (first_factor, first_factor * 0), result)


def expm1(x: Scalar, y: Scalar) -> Complex:
    cos, sin = _compute_cos_sin(y)
    cos_minus_one = where(cos > 0, -(sin * sin) / (1 + cos), cos - 1)
    return apply_lax(lax.expm1, x) * cos + cos_minus_one, where(y == 0, 0, apply_lax(lax.exp, x) * sin)


def _compute_log_modulus(x: Scalar, y: Scalar) -> Scalar:
    large, small = arithmetic.sort_magnitudes(x, y)
    ratio = where(large == small, 1, small / large)
    return apply_lax(lax.log, large) + 0.5 * apply_lax(lax.log1p, ratio * ratio)


def log(x: Scalar, y: Scalar) -> Complex:
    return _compute_log_modulus(x, y), apply_lax(lax.atan2, y, x)


def log1p(x: Scalar, y: Scalar) -> Complex:
    near_zero = 0.5 * apply_lax(lax.log1p, (x + x) + (x * x + y * y))
    return where((abs(x) < 0.5) & (abs(y) < 1), near_zero, _compute_log_modulus(1 + x, y)), apply_lax(
        lax.atan2, y, 1 + x
    )


def power(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> Complex:
    magnitude, angle = arithmetic.compute_modulus(a, b), apply_lax(lax.atan2, b, a)
    scale = apply_lax(lax.pow, magnitude, c) * apply_lax(lax.exp, -d * angle)
    cos, sin = _compute_cos_sin(c * angle + d * apply_lax(lax.log, magnitude))
    result = scale * cos, scale * sin
    has_real_exponent = d == 0
    result = where_complex((magnitude == 0) & has_real_exponent & (c > 0), (0, 0), result)
    has_infinite_base = (a == math.inf) & (b == 0) & has_real_exponent
    result = where_complex(has_infinite_base & (c > 0), (math.inf, 0), result)
    result = where_complex(has_infinite_base & (c < 0), (0, 0), result)
    return where_complex(((c == 0) & has_real_exponent) | ((a == 1) & (b == 0)), (1, 0), result)


def _compute_cosh_sinh(x: Scalar) -> Complex:
    exp_minus_one = apply_lax(lax.expm1, abs(x))
    exponential = exp_minus_one + 1
    return 0.5 * (exponential + 1 / exponential), multiply_by_sign(
        0.5 * (exp_minus_one + where(is_infinite(exp_minus_one), 1, exp_minus_one / exponential)), x
    )


def sin(x: Scalar, y: Scalar) -> Complex:
    (cos, sin), (cosh, sinh) = _compute_cos_sin(x), _compute_cosh_sinh(y)
    return where(x == 0, 0, sin * cosh), cos * sinh


def cos(x: Scalar, y: Scalar) -> Complex:
    (cos, sin), (cosh, sinh) = _compute_cos_sin(x), _compute_cosh_sinh(y)
    return cos * cosh, where(x == 0, 0, -sin * sinh)


def tanh(x: Scalar, y: Scalar) -> Complex:
    # (sinh x cosh x + i sin y cos y) / (sinh^2 x + cos^2 y), in which nothing cancels.
    (cos, sin), (cosh, sinh) = _compute_cos_sin(y), _compute_cosh_sinh(x)
    denominator = sinh * sinh + cos * cos
    re = where(
        ((abs(x) > 32) & is_finite(y)) | is_infinite(x),
        multiply_by_sign(make_constant(1, x), x),
        sinh * cosh / denominator,
    )
    im = where((is_infinite(x) & ~is_finite(y)) | (y == 0), 0, sin * cos / denominator)
    return re, im


def tan(x: Scalar, y: Scalar) -> Complex:
    im, re = tanh(y, x)
    return re, im


def logistic(x: Scalar, y: Scalar) -> Complex:
    re, im = exp(-x, -y)
    return arithmetic.divide(make_constant(1, x), make_constant(0, x), 1 + re, 0 + im)


COMPLEX_FUNCTIONS: dict[str, ScalarFunction] = {
    "abs": wrap_for_arrays(arithmetic.compute_modulus),
    "cosine": wrap_for_arrays(cos),
    "divide": wrap_for_arrays(arithmetic.divide),
    "exponential": wrap_for_arrays(exp),
    "exponential_minus_one": wrap_for_arrays(expm1),
    "log": wrap_for_arrays(log),
    "log_plus_one": wrap_for_arrays(log1p),
    "logistic": wrap_for_arrays(logistic),
    "multiply": wrap_for_arrays(arithmetic.multiply),
    "power": wrap_for_arrays(power),
    "rsqrt": wrap_for_arrays(arithmetic.rsqrt),
    "sign": wrap_for_arrays(arithmetic.sign),
    "sine": wrap_for_arrays(sin),
    "sqrt": wrap_for_arrays(arithmetic.sqrt),
    "tan": wrap_for_arrays(tan),
    "tanh": wrap_for_arrays(tanh),
}
