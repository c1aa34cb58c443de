"""The elementary functions where subnormal numbers are not flushed to zero, on a GPU or by a JAX option.

Each wraps the default implementation in an unlikely branch that scales a subnormal argument or result to the normal
range. The other functions already handle subnormal numbers.
"""

import math
from collections.abc import Callable

from stagedflow._compiler.frontend.library import exponentials, floats, logarithms, powers
from stagedflow._compiler.frontend.library.scalars import (
    Scalar,
    ScalarFunction,
    branch_if_unlikely,
    clamp_below,
    wrap_for_arrays,
)

# Scaling by 2 to this power makes any subnormal number normal. It is a multiple of three, for the cube root.
SCALE_EXPONENT = 66
SCALE = 2.0**SCALE_EXPONENT


def _is_subnormal(x: Scalar) -> Scalar:
    return (abs(x) < float(x.info.tiny)) & (x != 0)


def _compute_small_exp(x: Scalar) -> Scalar:
    """Return `exp(x)` for a result that may be subnormal, which only the last multiplication rounds."""
    # The result at this limit is below half of the smallest subnormal number.
    y, n = exponentials.split_exp(clamp_below(x, (x.info.minexp - x.info.nmant - 2) * math.log(2)))
    return y * floats.make_power_of_two(n + SCALE_EXPONENT) * (1 / SCALE)


def _exp(x: Scalar) -> Scalar:
    is_small = x < exponentials.get_normal_range(x)[0]
    return branch_if_unlikely(is_small, lambda x, _: _compute_small_exp(x), x, default=exponentials.exp(x))


def _logistic(x: Scalar) -> Scalar:
    # Where exp(-x) overflows, the result is exp(x).
    is_small = x < -exponentials.get_normal_range(x)[1]
    return branch_if_unlikely(is_small, lambda x, _: _compute_small_exp(x), x, default=exponentials.logistic(x))


def _add_subnormal_branch(
    function: Callable[[Scalar], Scalar], unscale: Callable[[Scalar], Scalar]
) -> Callable[[Scalar], Scalar]:
    return lambda x: branch_if_unlikely(
        _is_subnormal(x), lambda x, _: unscale(function(x * SCALE)), x, default=function(x)
    )


def _exp2(x: Scalar) -> Scalar:
    compute_scaled = lambda x, _: exponentials.exp2(x + SCALE_EXPONENT) * (1 / SCALE)
    return branch_if_unlikely(x < x.info.minexp, compute_scaled, x, default=exponentials.exp2(x))


def _power(x: Scalar, y: Scalar) -> Scalar:
    compute_scaled = lambda x, y, _: powers.power(x * SCALE, y, scale_exponent=SCALE_EXPONENT)
    return branch_if_unlikely(_is_subnormal(x), compute_scaled, x, y, default=powers.power(x, y))


def _remainder(x: Scalar, y: Scalar) -> Scalar:
    # The remainder modulo a multiple of `y` is small enough to be scaled too.
    compute_scaled = lambda x, y, _: powers.remainder(powers.remainder(x, y * SCALE) * SCALE, y * SCALE) * (1 / SCALE)
    return branch_if_unlikely(_is_subnormal(y), compute_scaled, x, y, default=powers.remainder(x, y))


FUNCTIONS: dict[str, ScalarFunction] = {
    "cbrt": wrap_for_arrays(_add_subnormal_branch(powers.cbrt, lambda y: y * 2.0 ** (-SCALE_EXPONENT // 3))),
    "exp2": wrap_for_arrays(_exp2),
    "exponential": wrap_for_arrays(_exp),
    "log": wrap_for_arrays(_add_subnormal_branch(logarithms.log, lambda y: y - SCALE_EXPONENT * math.log(2))),
    "log2": wrap_for_arrays(_add_subnormal_branch(logarithms.log2, lambda y: y - SCALE_EXPONENT)),
    "logistic": wrap_for_arrays(_logistic),
    "power": wrap_for_arrays(_power),
    "remainder": wrap_for_arrays(_remainder),
}
