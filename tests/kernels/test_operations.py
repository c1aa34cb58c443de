"""Every elementwise operation of a kernel against XLA, on edge values in every dtype."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.kernels.comparison import assert_matches_xla, draw_array

pytestmark = pytest.mark.any_jax

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEX]
ORDERED = "eq ne lt le gt ge min max"
BITWISE = "bitwise_and bitwise_or bitwise_xor"
SHIFTS = "shift_left shift_right_logical shift_right_arithmetic"


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64():
        yield


def get_edge_values(dtype):
    """Subnormals are excluded: XLA flushes them in some operations and not in others."""
    dtype = jnp.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        small_values = [0, 1, 2, 3, 7, 100, -1, -2, -7, info.bits - 1, info.bits, info.bits + 1]
        large_values = [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, info.max // 3]
        return np.array([x for x in small_values + large_values if x >= info.min], dtype)
    if dtype.kind == "c":
        return np.array([complex(*z) for z in itertools.product([0, -0.0, 1, -2.5, np.inf, np.nan], repeat=2)], dtype)
    info = jnp.finfo(dtype)
    magnitudes = [0, 0.5 - float(info.eps) / 4, 0.5, 1, 1.5, 2.5, 3, 1 / float(info.eps) + 1, info.tiny, info.max]
    magnitudes = np.array([*magnitudes, np.inf, np.nan], float)
    return np.concatenate([magnitudes, -magnitudes]).astype(dtype)


def create_operand_pairs(dtype):
    """Return all pairs of edge values, followed by random values."""
    values = get_edge_values(dtype)
    grid = np.repeat(values, len(values)), np.tile(values, len(values))
    return [np.concatenate([x, draw_array(50, dtype, seed)]) for seed, x in enumerate(grid)]


def get_binary_functions(*names):
    return {name: getattr(lax, name) for name in " ".join(names).split()}


def get_unary_functions(*names):
    return {name: lambda a, b, f=f: f(a) for name, f in get_binary_functions(*names).items()}


def bind_constants(functions, constants):
    """The compiler has special cases for constant operands."""
    bound_functions = {}
    for (name, f), c in itertools.product(functions.items(), constants):
        bound_functions[f"{name}(a, {c}) and reversed"] = lambda a, b, f=f, c=c: (f(a, c), f(c, a))
    return bound_functions


SELECTS = {
    "select": lambda a, b: lax.select(a == b, lax.full_like(a, 1), b),
    "select_n": lambda a, b: lax.select_n((a != b).astype("i4") + (a != 0).astype("i4"), a, b, lax.full_like(a, 1)),
}


def test_booleans():
    assert_matches_xla(
        get_binary_functions(ORDERED, BITWISE) | get_unary_functions("bitwise_not") | SELECTS,
        *create_operand_pairs("bool"),
    )


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    functions = get_binary_functions(ORDERED, BITWISE, SHIFTS, "add sub mul div rem") | SELECTS
    functions |= get_unary_functions("bitwise_not neg sign clz population_count", "abs" * (dtype[0] == "i"))
    functions |= {"clamp": lambda a, b: lax.clamp(b, a, a.dtype.type(5)), "cube": lambda a, b: a**3}
    assert_matches_xla(functions, *create_operand_pairs(dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint32"])
def test_integers_with_constants(dtype):
    constants = np.array([0, 1, -1, 8, np.iinfo(dtype).max + 1]).astype(dtype)
    functions = get_binary_functions("sub mul div rem shift_left shift_right_arithmetic min lt")
    assert_matches_xla(bind_constants(functions, constants), *create_operand_pairs(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_operations_on_floats(dtype):
    functions = get_binary_functions(ORDERED, "add sub mul div rem nextafter") | SELECTS
    functions |= get_unary_functions("neg abs sign floor ceil round sqrt is_finite")
    functions |= {
        "round to even": lambda a, b: jnp.round(a),
        "clamp": lambda a, b: lax.clamp(b, a, a.dtype.type(2)),
        "copysign": jnp.copysign,
        "reduce_precision": lambda a, b: [
            lax.reduce_precision(a, *bits) for bits in [(5, 2), (8, 7), (3, 30), (11, 0)]
        ],
    }
    assert_matches_xla(functions, *create_operand_pairs(dtype))


def test_floats_with_constants():
    constants = np.float32([0, -0.0, 1, 4, np.inf, np.nan])
    a, b = create_operand_pairs("float32")
    functions = bind_constants(get_binary_functions("mul div min max le"), constants)
    assert_matches_xla(functions, a, b)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_functions_of_16_bit_floats(dtype):
    functions = get_unary_functions("exp expm1 log log1p tanh sin cos tan rsqrt cbrt erf") | get_binary_functions(
        "pow atan2"
    )
    assert_matches_xla(functions, *create_operand_pairs(dtype), ulps=2, scale=float(jnp.finfo(dtype).tiny))


@pytest.mark.parametrize("dtype", FLOATS[2:])
def test_functions_that_jax_composes(dtype):
    functions = get_unary_functions(
        "asin acos atan sinh cosh asinh acosh atanh erfc erf_inv lgamma digamma bessel_i0e square"
    )
    a = np.concatenate([np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan], dtype), draw_array(50, dtype) * 2])
    assert_matches_xla(functions, a, a, ulps=200, scale=1)


@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_numbers(dtype):
    functions = get_binary_functions("add sub eq ne") | get_unary_functions("neg real imag conj") | SELECTS
    functions["complex"] = lambda a, b: lax.complex(a.imag, b.real)
    assert_matches_xla(functions, *create_operand_pairs(dtype))


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("source", DTYPES)
def test_conversions(source):
    values = [get_edge_values(source), draw_array(20, source)]
    if source in FLOATS:
        # Values around the limits of each integer type, and ties and overflows of the 16-bit floats.
        limits = [2.0**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, -0.5, 0, 1)]
        with np.errstate(over="ignore"):
            magnitudes = np.array([*limits, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65519, 65520, 1e-6]).astype(source)
        values += [magnitudes, -magnitudes]
    functions = {target: functools.partial(lax.convert_element_type, new_dtype=target) for target in DTYPES}
    assert_matches_xla(functions, np.concatenate(values))


@pytest.mark.parametrize("source", ["uint8", "float16", "int32", "float64"])
def test_bitcasts(source):
    def create_bitcast(target):
        ratio = jnp.dtype(target).itemsize // jnp.dtype(source).itemsize
        return lambda x: lax.bitcast_convert_type(x.reshape(-1, ratio) if ratio > 1 else x, target)

    x = np.resize(get_edge_values(source), (19, 8))
    assert_matches_xla({target: create_bitcast(target) for target in ["int8", "uint16", "float32", "uint64"]}, x)
