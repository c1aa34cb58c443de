"""The accuracy and the edge cases of the kernels' real and complex functions."""

import itertools
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks import ulps
from stagedflow._compiler.frontend.library.elementary import FUNCTIONS
from tests.kernels.comparison import assert_matches_xla, draw_array
from tests.kernels.helpers import in_kernel
from tests.kernels.subnormals import keep_subnormals, run_with_subnormals

pytestmark = pytest.mark.any_jax

MAX_ULPS = {"rem": 0, "sqrt": 0.5, "cbrt": 0.6, "pow": 1, "exp": 1.1, "acosh": 3.5, "tanh": 7}
MAX_ULPS |= dict.fromkeys(["log10", "logistic", "tan", "tanpi", "asinh"], 2.5)
ELEMENTARY_NAMES = [name for name in ulps.FUNCTIONS if name in ulps.ELEMENTARY_FUNCTIONS]
needs_newest_xla = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="kernels follow JAX 0.12")
needs_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="XLA may contract other multiplications on other processors"
)


def skip_without_reference(dtype):
    if np.finfo(np.longdouble).eps == np.finfo(dtype).eps:
        pytest.skip("NumPy has no wider float here")


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ELEMENTARY_NAMES)
def test_the_error_is_small_over_the_whole_range(name, dtype):
    skip_without_reference(dtype)
    operands = ulps.draw_operands(name, dtype, 2000)
    errors = ulps.compute_errors(in_kernel(ulps.FUNCTIONS[name])(*operands), ulps.compute_reference(name, operands))
    assert errors.max() <= MAX_ULPS.get(name, 2), [x[errors.argmax()] for x in operands]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sine_does_not_depend_on_large_angles_in_other_lanes(dtype):
    angles = draw_array(64, dtype) * dtype(1000)
    mixed_angles = np.where(np.arange(64) % 2, dtype(1e30), angles)
    sine = in_kernel(lax.sin)
    np.testing.assert_array_equal(sine(mixed_angles)[::2], sine(angles)[::2])


@needs_newest_xla
@pytest.mark.parametrize("name", ["erfc", "erf_inv", "lgamma", "digamma", "bessel_i0e", "bessel_i1e"])
def test_special_functions_keep_the_accuracy_of_their_expansions(name):
    operands = ulps.draw_operands(name, np.float32, 5000)
    errors = ulps.compute_errors(in_kernel(ulps.FUNCTIONS[name])(*operands), ulps.compute_reference(name, operands))
    assert errors.max() <= (6 if name == "erfc" else 2.5), operands[0][errors.argmax()]


@pytest.mark.cpu
@needs_newest_xla
@needs_x86
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32, np.float64])
def test_exp_log_tanh_and_logistic_match_xla_bitwise(dtype):
    if np.dtype(dtype).itemsize == 2:
        x = np.arange(2**16, dtype=np.uint16).view(dtype)
    else:
        # Both sides of the thresholds of the argument reductions and of the special cases.
        thresholds = [*(np.arange(-30, 30) + 0.5) * np.log(2), *np.sqrt(2) * 2.0 ** np.arange(-3, 4), 0.0004, 8, 20]
        thresholds = np.array([*thresholds, *np.sqrt(2) * 2.0 ** np.arange(-3, 4) - 1], dtype)
        neighbors = (thresholds.view(f"i{thresholds.itemsize}")[:, None] + np.arange(-4, 5, dtype=np.int8)).view(dtype)
        x = np.concatenate([*ulps.draw_operands("exp", dtype, 20_000), neighbors.ravel()])
    assert_matches_xla({name: getattr(lax, name) for name in ("exp", "log", "log1p", "tanh", "logistic")}, x)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "logistic", "log", "log1p", "sinh", "tanh", "asin", "erf"])
@np.errstate(all="ignore")
def test_subnormal_operands_and_results_are_accurate(name, dtype):
    skip_without_reference(dtype)
    info = np.finfo(dtype)
    exponents = np.linspace(info.minexp - info.nmant - 3, info.minexp + 3, 200)
    magnitudes = np.array([*2.0**exponents, *exponents * np.log(2), 0, np.inf, np.nan], dtype)
    x = np.concatenate([magnitudes, -magnitudes])
    result = run_with_subnormals(ulps.FUNCTIONS[name], x)
    errors = ulps.compute_errors(result, ulps.compute_reference(name, [x]), has_subnormals=True)
    assert errors.max() <= 2, x[errors.argmax()]


@pytest.mark.cpu
@needs_x86
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_match_xla_bitwise_without_flushing_subnormals(dtype):
    # Further down, XLA's exp returns zero for a subnormal result.
    limit = -np.log(np.finfo(dtype).tiny) + 0.3
    (x,) = ulps.draw_operands("exp", dtype, 5000)
    x = np.concatenate([x[abs(x) < limit], np.linspace(-limit, 2 - limit, 1000, dtype=dtype)])
    with keep_subnormals():
        assert_matches_xla({name: getattr(lax, name) for name in ("exp", "log", "log1p", "tanh", "logistic")}, x)


@pytest.mark.cpu
def test_gamma_functions_of_subnormal_operands_are_finite():
    x = np.float32([1e-38, 4e-39, 1e-42, 1e-45])
    np.testing.assert_allclose(run_with_subnormals(lax.lgamma, x), -np.log(np.float64(x)), rtol=1e-6)
    np.testing.assert_allclose(run_with_subnormals(lax.digamma, x[:2]), -1 / np.float64(x[:2]), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.complex64])
def test_replaced_primitives_accept_other_types(dtype):
    names = ["sinh", "cosh", "asin", "acos", "logistic"] + (["lgamma", "digamma"] if dtype != np.complex64 else [])
    assert_matches_xla({name: getattr(lax, name) for name in names}, draw_array((19, 3), dtype), ulps=8, scale=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_representable_powers_and_roots_are_exact(dtype):
    pairs = [(x, n) for x in range(-250, 251) for n in range(24) if abs(x) ** n < 2**24]
    x, n = np.array(pairs, dtype).T
    powers, roots = in_kernel(lambda x, n: (lax.pow(x, n), lax.cbrt(x * x * x)))(x, n)
    np.testing.assert_array_equal(powers, [x**n for x, n in pairs])
    np.testing.assert_array_equal(roots, x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_integer_powers_wrap_around(dtype):
    pairs = list(itertools.product(range(-3, 4), [0, 1, 2, 5, 31, 63]))
    x, n = np.array(pairs).T.astype(dtype)
    np.testing.assert_array_equal(in_kernel(FUNCTIONS["integer_power"])(x, n), x**n)


def test_a_negative_power_of_an_integer_is_truncated():
    x, n = np.int32([2, -2, 1, -1, -1, 0]), np.int32([-1, -3, -5, -2, -3, -1])
    assert in_kernel(FUNCTIONS["integer_power"])(x, n).tolist() == [0, 0, 1, 1, -1, 0]


@pytest.mark.parametrize("name", ["exponential", "log", "sine_and_cosine", "power", "remainder", "tanh"])
def test_float32_functions_use_no_64_bit_types(name):
    operands = [np.float32(1)] * (2 if name in ("power", "remainder") else 1)
    text = str(jax.make_jaxpr(FUNCTIONS[name])(*operands))
    assert "f32[" in text and "64[" not in text


UNARY_NAMES = ["sign", "sqrt", "rsqrt", "expm1", "log", "log1p", "tanh", "sin", "cos", "tan"]
# JAX's versions disagree on these, where one part of the argument is infinite and the other is not finite.
VERSION_DEPENDENT_NAMES = ["abs", "exp", "logistic"]
COMPONENT_VALUES = [0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan]


def make_complex_grid(parts, dtype):
    return np.array([complex(*pair) for pair in itertools.product(parts, repeat=2)], dtype)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions(dtype):
    z = np.concatenate(
        [
            make_complex_grid([*COMPONENT_VALUES, -0.3, 89, -200], dtype),
            draw_array(200, dtype),
            draw_array(50, dtype) * 1e-5,
        ]
    )

    def mask_non_finite(function):
        return lambda z: function(lax.select(lax.is_finite(z.real) | lax.is_finite(z.imag), z, lax.full_like(z, 0)))

    functions = {name: getattr(lax, name) for name in UNARY_NAMES} | {
        name: mask_non_finite(getattr(lax, name)) for name in VERSION_DEPENDENT_NAMES
    }
    assert_matches_xla(functions, z, ulps=16)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_arithmetic(dtype):
    pairs = np.array(list(itertools.product(make_complex_grid(COMPONENT_VALUES, dtype), repeat=2)))
    a, b = np.concatenate([pairs, draw_array((200, 2), dtype)]).T
    assert_matches_xla({"mul": lax.mul, "div": lax.div, "pow": lax.pow}, a, b, ulps=16)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_powers_with_constant_exponents(dtype):
    exponents = (-2.5, -2.0, -1.5, -1.0, -0.5, 0.5, 1.5, 2.0, 2.5, 3.0)
    magnitudes = np.concatenate([[0, np.inf, np.nan, 1, 4], np.logspace(-36, 36, 500)]).astype(dtype)
    x = np.concatenate([magnitudes, -magnitudes])
    with jax.enable_x64(dtype == "f8"):
        results = in_kernel(lambda x: [lax.pow(x, x.dtype.type(exponent)) for exponent in exponents])(x)
    for exponent, actual in zip(exponents, results, strict=True):
        with np.errstate(all="ignore"):
            expected = np.power(x.astype(np.longdouble), np.full(len(x), exponent, np.longdouble)).astype(dtype)
        info = np.finfo(dtype)
        np.testing.assert_allclose(actual, expected, 3 * info.eps, info.tiny, err_msg=str(exponent))
