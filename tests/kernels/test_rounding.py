"""The contract in docs/numerics.md. `tests/fuzz/arithmetic.py` tests its elementwise part on random programs."""

import re
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import stagedflow as sf
from stagedflow._compiler.cuda import ptx
from stagedflow._cost.host import Processor
from tests.kernels.comparison import draw_array
from tests.kernels.helpers import compile_to_assembly, create_kernel, in_kernel
from tests.kernels.programs import run_with_kernels

PROCESSORS = {
    "AVX2": Processor("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c"),
    "AVX-512": Processor("x86_64-unknown-linux-gnu", "sapphirerapids", "+avx2,+fma,+f16c,+avx512fp16"),
    "AArch64": Processor("aarch64-unknown-linux-gnu", "generic", ""),
    "AArch64 with half arithmetic": Processor("arm64-apple-darwin", "apple-m1", ""),
}
FMA_INSTRUCTION = re.compile(r"^\s*(v?fn?m(add|sub)|fml[as]|fma\.|mad\.(rn\.)?f)", re.MULTILINE)
# Each of these times the float32 nearest to 1/41 is less than an integer.
MULTIPLES_OF_41 = np.float32([41, 82, 164])


def multiply_and_add(x):
    """Every pattern that a back end has a fused instruction for, in each float type."""
    operands = [x.astype(dtype) for dtype in ("float16", "bfloat16", "float32", "float64")]
    z = lax.complex(x[0], x[1])
    return [(a * b + c, c - a * c, -(b * c) - a, (a * a).sum()) for a, b, c in operands], z * z + z


def dot_rows(x):
    return x[0] @ x[1]


@pytest.mark.any_jax
@pytest.mark.parametrize("name", PROCESSORS)
@jax.enable_x64()
def test_a_cpu_back_end_emits_fma_only_for_dots(name):
    def has_fma(function):
        kernel, _ = create_kernel(function, [draw_array((4, 3, 4), "f8")], processor=PROCESSORS[name])
        return bool(FMA_INSTRUCTION.search(compile_to_assembly(kernel)))

    assert has_fma(dot_rows) and not has_fma(multiply_and_add)


@pytest.mark.any_jax
@jax.enable_x64()
def test_ptx_has_no_instruction_that_the_driver_may_contract(use_gpu_form):
    def emit_ptx(function):
        return_zeros = lambda *args: [jnp.zeros(aval.shape, aval.dtype) for aval in args[-1]]
        with mock.patch.object(ptx, "launch", side_effect=return_zeros) as launch:
            in_kernel(function).lower(draw_array((4, 3, 4), "f8"))
        program, operands, results = launch.call_args.args
        return ptx.compile_ptx(program, len(operands), len(results))[1]

    use_gpu_form("threads")
    assert FMA_INSTRUCTION.search(emit_ptx(dot_rows))
    assert not FMA_INSTRUCTION.search(code := emit_ptx(multiply_and_add))
    assert "mul.rn.f32" in code and not re.search(r"\b(add|sub|mul)\.b?f(16|32|64)", code)


def test_an_error_free_multiplication_is_exact():
    """Dekker's algorithm recovers the rounding error of `a * b` only if every operation is rounded as written."""

    def split(x):
        scaled = 4097 * x
        high = scaled - (scaled - x)
        return high, x - high

    def step(count, row):
        (a_high, a_low), (b_high, b_low), product = split(row[0]), split(row[1]), row[0] * row[1]
        return count + 1, (product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low)

    xs = draw_array((50, 2, 9), "f4")
    products, errors = run_with_kernels(lambda xs: sf.scan(step, 0, xs)[1], xs)
    assert_array_equal(np.float64(products) + np.float64(errors), np.float64(xs).prod(1))


def test_a_complex_number_times_its_conjugate_is_real():
    assert not in_kernel(lambda z: (z * z.conj()).imag)(draw_array((16, 5), "c8")).any()


@pytest.mark.cpu
def test_a_division_by_a_literal_equals_xlas():
    def divide(x):
        return x / 41, x / jnp.int32(41).astype("f4"), x * (jnp.full(3, 20.5) * 2 / 41), x * (jnp.float32(41) / 41)

    x = np.tile(MULTIPLES_OF_41, (4, 1))
    assert_array_equal(quotients := in_kernel(divide)(x), jax.jit(jax.vmap(divide))(x))
    assert_array_equal(quotients[0], x * (1 / np.float32(41)))


def test_other_divisions_are_correctly_rounded():
    def divide(x):
        in_loop = lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] / s[2], s[2]), (0, x, np.float32(41)))
        return (
            x / lax.optimization_barrier(np.float32(41)),
            x / jnp.stack([np.float32(41), np.float32(41), x[0]]),
            in_loop[1],
            x * 2.0**120 / (41 * 2.0**121) * 2,  # the reciprocal would be subnormal
        )

    assert_array_equal(in_kernel(divide, None)(MULTIPLES_OF_41), [[1, 2, 4]] * 4)


@pytest.mark.parametrize("in_axes", [0, (0, None, 0), None])
def test_overlapping_updates_are_summed_before_they_are_added_to_a_total(in_axes):
    """Each update is half an ulp of the total, and so would be lost if it were added alone."""

    def add_windows(total, starts, updates):
        dimensions = lax.ScatterDimensionNumbers((1,), (), (0,))
        return total + lax.scatter_add(jnp.zeros_like(total), starts[:, None], updates, dimensions, mode="drop")

    args = [np.full(300, 2**24, "f4"), np.int32([7, 8, 299, -5]), np.ones((4, 2), "f4")]
    assert "gather" in [op.name for op in create_kernel(add_windows, args, None)[0].program.ops]
    axes = in_axes if isinstance(in_axes, tuple) else [in_axes] * 3
    totals = in_kernel(add_windows, in_axes)(
        *(x if axis is None else np.stack([x] * 9) for x, axis in zip(args, axes, strict=True))
    )
    assert (np.asarray(totals) == 2**24 + 2 * (np.arange(300) == 8)).all()


def test_a_barrier_keeps_the_addition_of_scattered_zeros():
    def add_update(total, index):
        return total + lax.optimization_barrier(jnp.zeros_like(total).at[index].add(1))

    assert not np.signbit(in_kernel(add_update, None)(np.full(40, -0.0, "f4"), np.int32(3))).any()


def test_barriers_in_sequence_and_around_carries_change_no_value():
    def run(z, x):
        step = lambda _, carry: lax.optimization_barrier(lax.optimization_barrier((carry[0] + z, carry[1])))
        return lax.fori_loop(0, 2, step, lax.optimization_barrier((z, x)))

    z, x = draw_array((9, 20), "c8"), draw_array((9, 20), "f4")
    assert_array_equal(in_kernel(run)(z, x), [z + z + z, x])


def test_a_barrier_keeps_the_order_of_an_accumulation():
    """`sink_accumulations` would sum the small terms among themselves first."""

    def accumulate(barrier, total, xs):
        return sf.scan(lambda total, x: (barrier(total + x.T @ x), None), total, xs)[0]

    args = jnp.full((64, 64), 2.0**24), jnp.full((200, 4, 64), 0.25)
    assert (jax.jit(accumulate, static_argnums=0)(lax.optimization_barrier, *args) == 2**24).all()


@pytest.mark.parametrize("in_axes", [0, None])
def test_an_expanded_squared_distance_in_three_dimensions_is_zero_from_a_point_to_itself(in_axes):
    get_distances = lambda x: (x * x).sum(1) - 2 * jnp.diagonal(x @ x.T) + (x * x).sum(1)
    points = draw_array((9, 12, 3), "f4")
    assert not in_kernel(get_distances, in_axes)(points if in_axes == 0 else points[0]).any()


@pytest.mark.parametrize("form", [None, "blocks"])
def test_the_order_of_a_sum_does_not_depend_on_other_users_of_its_terms(form, use_gpu_form):
    """A second user makes the compiler store the terms, where it would otherwise fuse them into the sum."""

    def reduce_terms(x, matrix):
        terms = [jnp.sin(x[:, None] - x), jnp.sin(x[:, None] + x), jnp.sin(matrix.T), jnp.sin(matrix * 3)]
        return [terms[0].sum(1), terms[1] @ x, terms[2].sum(0), terms[3].sum(1)], terms

    if form:
        use_gpu_form(form)
    args = draw_array(64, "f4"), draw_array((64, 64), "f4")
    assert_array_equal(
        in_kernel(lambda *xs: reduce_terms(*xs)[0], None)(*args), in_kernel(reduce_terms, None)(*args)[0]
    )


@pytest.mark.parametrize("in_axes", [0, None])
def test_transposes_fold_into_dots_and_reductions(in_axes):
    def reduce_transposed(x):
        permuted = [jnp.transpose(x, order) for order in [(0, 2, 1), (1, 2, 0), (2, 1, 0)]]
        dots = [lax.dot_general(y, y.T.T, (((2,), (2,)), ((0,), (0,)))) for y in permuted]
        return [*dots, *(y.sum(1) for y in permuted), *(y @ y[0, 0] for y in permuted)]

    x = draw_array((2, 3, 4, 9), "i4").astype("f4")
    x, reference = (x, jax.vmap(reduce_transposed)) if in_axes == 0 else (x[0], reduce_transposed)
    jax.tree.map(assert_array_equal, in_kernel(reduce_transposed, in_axes)(x), jax.jit(reference)(x))
    assert [op.name for op in create_kernel(lambda x: x.T @ x, [np.ones((9, 9), "f4")], None)[0].program.ops] == [
        "dot_general"
    ]


DOT_DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "int64"]
DOT_DTYPES += ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


@pytest.mark.filterwarnings("ignore:.*preferred_element_type:DeprecationWarning")
@pytest.mark.parametrize("operand_dtype", DOT_DTYPES)
@jax.enable_x64()
def test_a_dot_converts_only_its_result_to_a_narrower_type(operand_dtype):
    """The first two terms cancel, and their difference is lost in any narrower type."""
    dtype = jnp.dtype(operand_dtype)
    is_inexact = jnp.issubdtype(dtype, np.inexact)
    large = 2 ** (min(jnp.finfo(dtype).nmant, 40) - 1) if is_inexact else 100
    lhs = np.array([[large + 1.5 * is_inexact, large, 3, 0.5]] * 2).astype(dtype)
    rhs = np.array([[1, -1 if is_inexact else 2, 1, 2], [1, -1 if is_inexact else 100, 2, 0]]).astype(dtype)
    if dtype.kind == "c":
        lhs, rhs = lhs * dtype.type(1 + 1j), rhs * dtype.type(1 - 2j)
    exact = (lhs.astype(complex) * rhs.astype(complex)).sum(1)

    def is_allowed(result_dtype):
        try:
            jax.eval_shape(lambda: lax.dot(lhs[0], rhs[0], preferred_element_type=result_dtype))
        except TypeError:
            return False
        return True

    result_dtypes = list(filter(is_allowed, map(jnp.dtype, DOT_DTYPES)))
    results = in_kernel(lambda a, b: [lax.dot(a, b, preferred_element_type=t) for t in result_dtypes])(lhs, rhs)
    with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        for result, result_dtype in zip(results, result_dtypes, strict=True):
            expected = (exact if is_inexact else exact.real.astype(np.int64)).astype(result_dtype)
            assert result.dtype == result_dtype
            assert_array_equal(result, expected, str(result_dtype))


@pytest.mark.parametrize(("dtype", "length"), [("bfloat16", 4096), ("float16", 4096), ("float32", 60_000)])
def test_a_long_cumulative_sum_does_not_stagnate(dtype, length):
    terms = jnp.full(length, 0.1, dtype)
    expected = float(terms[0]) * np.arange(1, length + 1)
    assert_allclose(np.asarray(in_kernel(jnp.cumsum, None)(terms), float), expected, 5 * float(jnp.finfo(dtype).eps))
