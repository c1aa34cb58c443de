"""Minimized regression tests for the bugs that random programs and review have found."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import stagedflow as sf
from stagedflow._compiler.loops.ir import For, walk_statements
from stagedflow._cost.host import get_host
from tests import references
from tests.differential.tuning import override_thresholds
from tests.kernels import helpers
from tests.reports import get_temp_bytes

XS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def assert_matches_python(program, *args, **tuning):
    """`program` takes the control-flow module, and then `args`."""
    with override_thresholds(tuple(tuning.items())):
        actual = jax.jit(lambda *args: program(sf, *args))(*args)
    check = lambda a, b: np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=1e-4, atol=1e-5)
    jax.tree.map(check, actual, program(references, *jax.tree.map(jnp.asarray, args)))


@jax.custom_jvp
def halve_tangent(x):
    return x


@jax.custom_vjp
def clip_cotangent(x):
    return x


halve_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[0] / 2))
clip_cotangent.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))


def run_two_while_steps(flow, f, x):
    return flow.while_loop(lambda carry: carry[0] < 2, lambda carry: (carry[0] + 1, f(carry[1])), (0, x))[1]


@pytest.mark.parametrize(
    "nest",
    [
        lambda flow, f, x: f(x),
        lambda flow, f, x: flow.cond(x > 0, f, lambda x: x, x),
        lambda flow, f, x: flow.fori_loop(0, 2, lambda _, x: f(x), x),
        run_two_while_steps,
        lambda flow, f, x: jax.jit(f)(x),
    ],
    ids=["directly", "in_cond", "in_scan", "in_while", "in_jit"],
)
def test_a_while_loop_with_a_ref_keeps_custom_derivatives(nest):
    def compute_loss(flow, x):
        ref = jax.new_ref(x * 0)

        def step(x):
            ref[...] += x
            return halve_tangent(x) + ref[...]

        return run_two_while_steps(flow, partial(nest, flow, step), x)

    assert_matches_python(jax.grad(compute_loss, 1), 1.0)


def test_the_result_of_a_callback_without_arguments_is_not_sunk_out_of_its_step():
    def program(flow, xs):
        numbers = itertools.count()
        draw = lambda: io_callback(lambda: np.float32(next(numbers)), jax.typeof(xs[0, 0]), ordered=True)
        return flow.map(lambda x: jnp.sin(x * draw()), xs)

    assert_matches_python(program, XS, block_steps=100)


def test_a_custom_gradient_of_a_constant_applies_to_each_step():
    def compute_loss(flow, w):
        return flow.scan(lambda c, x: (c + clip_cotangent(w) * x, ()), 0.0, jnp.ones(4))[0]

    assert_matches_python(jax.grad(compute_loss, 1), 1.0)


def test_a_scatter_that_applies_a_function_is_not_a_write():
    def program(flow, x):
        return flow.fori_loop(0, 3, lambda i, x: x.at[i].apply(jnp.cos), x)

    assert_matches_python(program, XS[:, 0])


def test_an_accumulator_is_not_passed_into_a_loop_whose_condition_reads_it():
    def program(flow, w):
        f = jax.custom_vjp(lambda w, x: w * x)

        def run_backward(_, ct):
            return flow.while_loop(lambda total: total[0] < 3, lambda total: total + ct, 0 * ct), None

        def compute_loss(w):
            return flow.scan(lambda c, x: (c + f(w, x).sum(), ()), 0.0, jnp.ones(4))[0]

        f.defvjp(lambda w, x: (w * x, None), run_backward)
        return jax.grad(compute_loss)(w)

    assert_matches_python(program, XS[0], sparse_size=1)


@pytest.mark.parametrize("checkpoints", [None, 2])
def test_a_linearized_loop_does_not_repeat_its_callbacks(checkpoints):
    def step(i, x):
        jax.debug.callback(lambda i: callback_arguments.append(int(i)), i, ordered=True)
        return jnp.sin(x)

    def compute_derivative(upper):
        return jax.linearize(partial(sf.fori_loop, 0, upper, step, checkpoints=checkpoints), 1.0)[1](1.0)

    callback_arguments, upper = [], 3 if checkpoints else jnp.int32(3)
    actual = compute_derivative(upper) if checkpoints else jax.jit(compute_derivative)(upper)
    jax.effects_barrier()
    assert callback_arguments == [0, 1, 2]
    np.testing.assert_allclose(actual, jax.grad(lambda x: jnp.sin(jnp.sin(jnp.sin(x))))(1.0), rtol=1e-6)


def test_the_gradient_of_a_mapped_cond_that_reads_a_ref():
    def run_element(x):
        ref = jax.new_ref(x)
        return sf.cond(x > 0, lambda: ref[...] ** 2, lambda: x)

    total, x = lambda x: jax.vmap(run_element)(x).sum(), jnp.array([-1.0, 3.0])
    np.testing.assert_allclose(jax.grad(total)(x), [1, 6])
    np.testing.assert_allclose(jax.linearize(total, x)[1](x), 17)


def test_control_flow_with_a_ref_over_an_empty_batch():
    def run_element(i, flag):
        ref = jax.new_ref(jnp.full(2, i))
        return sf.cond(flag, lambda: ref[i], lambda: i) + sf.while_loop(lambda n: n < i, lambda n: n + ref[0], 0)

    assert jax.jit(jax.vmap(run_element, (0, None)))(jnp.arange(0), True).shape == (0,)


def test_a_vmapped_cond_under_an_empty_vmap():
    def run_element(x, y):
        return sf.cond(x > 0, lambda: jnp.sin(y) @ y, lambda: x)

    assert jax.jit(jax.vmap(jax.vmap(run_element)))(jnp.ones((0, 3)), jnp.ones((0, 3, 4))).shape == (0, 3)


def test_a_philox_draw_does_not_run_callbacks_for_inactive_batch_elements():
    callback_arguments = []

    def record_argument(x):
        callback_arguments.append(int(x))
        return x

    def draw(i):
        offset = jax.pure_callback(record_argument, i, i, vmap_method="sequential")
        return offset + jax.random.randint(jax.random.key(i, impl="philox2x32"), (), 0, 9)

    jax.vmap(lambda i: sf.cond(i > 2, draw, lambda i: i, i))(jnp.arange(4)).block_until_ready()
    assert set(callback_arguments) == {3}


def test_a_small_cholesky_treats_nan_as_lapack_does():
    matrices = np.array([[[4, 2], [2, np.nan]]] * 3, np.float32)
    assert_matches_python(lambda flow, ms: flow.map(jnp.linalg.cholesky, ms), matrices)


def test_a_sum_in_eight_bit_floats_can_be_sunk():
    def step(carry, _):
        x, total = carry
        return (x + 1, total + jnp.round(jnp.sin(x)).astype(total.dtype)), ()

    program = lambda flow, x: flow.scan(step, (x, jnp.zeros(3, jnp.float8_e4m3fn)), None, 4)[0]
    assert_matches_python(program, XS[0], block_steps=100)


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: lambda x: jax.jvp(f, [x], [x])[1]], ids=["value", "jvp"])
def test_a_vmap_that_cannot_merge_into_a_batched_call_invalidates_it(transform):
    f = jax.jit(transform(jax.vmap(jax.vmap(lambda v: sf.scan(lambda c, _: (2 * c, c), v, None, 2)[1]))))
    assert f(jnp.ones((0, 4, 3))).shape == (0, 4, 2, 3)
    exported = jax.export.export(f)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 3"), np.float32))
    np.testing.assert_array_equal(exported.call(XS[None]), np.stack([XS, 2 * XS], 1)[None])


# The primal outputs of these rules differ from the function's, and their derivatives match neither.
inconsistent_jvp, inconsistent_vjp = jax.custom_jvp(lambda x: jnp.sin(x)), jax.custom_vjp(lambda x: jnp.sin(x))
inconsistent_jvp.defjvp(lambda xs, tangents: (jnp.sin(xs[0]) + 0.1, tangents[0] * jnp.cos(2 * xs[0])))
inconsistent_vjp.defvjp(lambda x: (jnp.sin(x) + 0.1, x), lambda x, cotangent: (cotangent * jnp.cos(2 * x),))


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(("f", "checkpoints"), [(inconsistent_jvp, 1), (inconsistent_vjp, 3)], ids=["jvp", "vjp"])
def test_the_forward_pass_of_a_while_loop_uses_custom_derivative_rules(outer, f, checkpoints):
    def compute_loss(flow, x):
        options = {"checkpoints": checkpoints} if flow is sf else {}
        step = lambda c: (c[0] + 1, f(c[1]))
        return flow.while_loop(lambda c: c[0] < 5, step, (0, x), **options)[1] ** 2

    assert_matches_python(outer(jax.grad(compute_loss, 1), 1), 0.3)


@pytest.mark.without_kernels
def test_the_gradient_of_rows_of_bfloat16_is_added_a_row_at_a_time():
    def gradient(**options):
        step = lambda total, x: (total + jnp.sum(jnp.sin(x)), None)
        return jax.grad(lambda xs: sf.scan(step, xs[0, 0], xs, **options)[0])

    xs = jnp.linspace(0, 1, 4000).reshape(200, 20).astype(jnp.bfloat16)
    assert "fired    sparse_updates" in sf.explain(gradient(checkpoints=5), xs)
    np.testing.assert_array_equal(jax.jit(gradient(checkpoints=5))(xs), jax.jit(gradient())(xs))


@pytest.mark.cpu
@pytest.mark.parametrize("n", [50, 60])
def test_dot_accumulators_have_power_of_two_vector_widths(n):
    f, x = lambda a: a @ a, np.arange(n * n, dtype=np.float32).reshape(n, n) % 7
    statements = walk_statements(helpers.create_kernel(f, [x], None)[0].code.function.body)
    widths = [x.width for loop in statements if isinstance(loop, For) for x in loop.args]
    assert widths and all(width.bit_count() == 1 for width in widths)
    np.testing.assert_array_equal(helpers.in_kernel(f, None)(x), x @ x)


@pytest.mark.cpu
def test_a_float64_tile_does_not_use_a_partial_second_register():
    count = get_host().processor.vector_bytes // 8
    f = jax.vmap(lambda x: sf.while_loop(lambda x: x < 9, lambda x: 2 * x, x))
    with jax.enable_x64():
        assert f"in tiles of {count} SIMD lanes" in sf.explain(f, np.ones(count + 1, np.float64))
        assert f"in tiles of {count + 1} SIMD lanes" in sf.explain(f, np.ones(count + 1, np.float32))


def test_the_gradient_of_a_checkpointed_while_loop_whose_counter_passes_through_another():
    def program(flow, x):
        step = lambda c: (c[0] + 1, jnp.sin(c[1]))
        run_inner_loop = lambda c: flow.while_loop(lambda inner: inner[0] < c[0] + 2, step, c)
        return flow.while_loop(lambda c: c[0] < 4, run_inner_loop, (0, x))[1]

    expected = jax.grad(lambda x: program(references, x))(1.0)
    np.testing.assert_allclose(jax.grad(jax.checkpoint(lambda x: program(sf, x)))(1.0), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(
    "program",
    [
        jax.vmap(lambda buffer: sf.fori_loop(0, 9, lambda i, buffer: buffer.at[i].set(1), buffer)),
        jax.vmap(lambda table: sf.fori_loop(0, 9, lambda i, x: x * table[7 * i], table[0])),
        lambda xs: sf.scan(lambda c, x: (c * x + 1, c), xs[0, 0], xs.reshape(-1, 4))[1],
    ],
    ids=["buffer", "table", "scan"],
)
def test_a_large_array_that_lax_uses_in_place_is_not_copied_for_a_kernel(program, dtype):
    assert get_temp_bytes(program, jax.ShapeDtypeStruct((4096, 1000, 4), dtype)) < 8 << 20


@pytest.mark.any_jax
def test_masking_finished_batch_elements_does_not_prevent_hoisting_a_lapack_call():
    def run(m, n):
        return sf.fori_loop(0, n, lambda _, x: x + jnp.linalg.eigvalsh(m)[0], 0.0)

    ms, counts = np.float32([1, 2, 3])[:, None, None] * np.eye(2, dtype=np.float32), np.int32([0, 2, 5])
    compiled = jax.jit(jax.vmap(run)).lower(ms, counts).compile()
    np.testing.assert_allclose(compiled(ms, counts), [0, 4, 15], rtol=1e-6)
    assert "syevd" in compiled.as_text().partition("ENTRY")[2]


def test_a_dead_carry_is_eliminated_from_nested_loops():
    def run(n, x, dead_value):
        step = lambda c: (c[0] + 1, c[1] + c[2], c[2] * 2, jnp.sin(c[3]))
        run_inner_loop = lambda c: sf.while_loop(lambda inner: inner[0] == c[0], step, c)
        return sf.while_loop(lambda c: c[0] < n, run_inner_loop, (0, x, x, dead_value))[1]

    args = np.int32(3), np.float32([1, 3]), np.ones(7, np.float32)
    lowered = jax.jit(run).lower(*args)
    assert lowered.as_text().count("tensor<7xf32>") <= 1  # in the signature
    np.testing.assert_array_equal(lowered.compile()(*args), [8, 24])


def test_nested_vmaps_of_a_cond_share_the_work_that_depends_on_one_of_them():
    def expensive_branch(x):
        return jnp.sin(jnp.tanh(x) + jnp.exp(x))

    def run_cond(flag, x):
        return sf.cond(flag, expensive_branch, lambda x: x, x)

    run = jax.vmap(jax.vmap(run_cond, (0, None)))
    flags, xs = np.arange(20).reshape(4, 5) % 3 == 0, np.tile(XS, 4)
    lowered = jax.jit(run).lower(flags, xs)
    assert set(re.findall(r"stablehlo.sine .*: tensor<(.*)xf32>", lowered.as_text())) == {"4x12"}
    expected = np.where(flags[..., None], expensive_branch(xs)[:, None], xs[:, None])
    np.testing.assert_allclose(lowered.compile()(flags, xs), expected, rtol=1e-5)


def test_a_kernel_is_not_given_an_operand_that_only_a_dead_carry_reads():
    @jax.vmap
    def run(n, m):
        sines = jnp.sin(m)
        return sf.fori_loop(0, n, lambda _, c: (c[0] + 1, c[1] + sines.sum()), (0.0, 0.0))[0]

    args = np.int32([0, 2, 5]), np.ones((3, 7), np.float32)
    compiled = jax.jit(run).lower(*args).compile()
    assert "sine" not in compiled.as_text()
    np.testing.assert_array_equal(compiled(*args), args[0])


def test_the_gradient_of_a_complex_scan_with_recomputed_residuals():
    def compute_loss(flow, w, xs):
        return abs(flow.scan(lambda h, x: (jnp.tanh(h @ w) * h * x, None), xs[0], xs)[0]).sum()

    gradient = lambda flow, *args: jax.grad(compute_loss, 1)(flow, *args).imag
    assert_matches_python(gradient, XS[:3] * (1 + 1j), XS * (2 - 1j), recompute=1e6)
