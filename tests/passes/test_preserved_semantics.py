"""The semantics of lax that passes must preserve. Each loop also has operations that a pass would move."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir

import stagedflow as sf
from benchmarks.programs import draw_normal
from stagedflow.testing import TestCase
from tests.passes.programs import PROGRAMS
from tests.reports import get_applied_passes

assert_close = TestCase().assertTreesClose
CODE_MOTION_PASSES = {"hoist_invariants", "hoist_per_step", "sink_outputs", "sink_accumulations"}


def assert_matches_lax(program, *args, **tolerance):
    """`program` takes `sf` or `lax`, and then `args`."""
    assert_close(*(jax.jit(partial(program, flow))(*args) for flow in (sf, lax)), **tolerance)


def downcast(weight):
    return weight.astype(jnp.bfloat16)


@jax.jit
def downcast_in_jit(weight):
    return (2 * weight).astype(np.float16)


def downcast_in_branch(weight):
    return sf.cond(weight > 0, partial(downcast, weight), partial(jnp.bfloat16, 0))


@pytest.mark.parametrize("convert", [downcast, downcast_in_jit, downcast_in_branch])
def test_gradient_of_downcast_weight_is_summed_in_full_precision(convert):
    def compute_loss(flow, weight):
        def step(total, x):
            return total + (convert(weight) * x).astype(np.float32), None

        return flow.scan(step, 0.0, jnp.ones(5000, jax.eval_shape(convert, weight).dtype))[0]

    assert_matches_lax(jax.grad(compute_loss, 1), jnp.float32(1), rtol=0, atol=0)


def test_downcast_is_hoisted_after_autodiff():
    def run(flow, weights, h):
        def step(h, _):
            return weights.astype(h.dtype) @ h, None

        return flow.scan(step, h, None, 3)[0]

    weights, h = np.eye(8, dtype=np.float32)[::-1] * 1.001, jnp.arange(8, dtype=jnp.bfloat16)
    assert "hoist_invariants" in get_applied_passes(partial(run, sf), weights, h)
    assert_matches_lax(run, weights, h, rtol=0, atol=0)


def round_to_float8(x):
    return x.astype(jnp.float8_e4m3fn).astype(np.float32)


def round_to_integer(x):
    return x.astype(np.int32).astype(np.float32)


def round_mantissa(x):
    return lax.reduce_precision(x, 8, 1)


@pytest.mark.parametrize("round_addend", [round_to_float8, round_to_integer, round_mantissa])
def test_each_addend_is_rounded_before_the_sum(round_addend):
    def step(total, x):
        return total + round_addend(x.T @ x), None

    def accumulate(flow, xs):
        return flow.scan(step, jnp.zeros((64, 64)), xs)[0]

    assert_matches_lax(accumulate, draw_normal(0, 300, 2, 64), atol=1e-3)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, jnp.float8_e4m3fn])
def test_low_precision_dots_and_sums_match_lax(dtype):
    def step(total, x):
        return total + x.T @ x, x[0] @ x[1]

    def accumulate(flow, xs):
        return flow.scan(step, jnp.zeros((48, 48), dtype), xs)

    xs = abs(draw_normal(0, 200, 2, 48, scale=0.3)).astype(dtype)
    assert not get_applied_passes(partial(accumulate, sf), xs) - {"kernels"}
    assert_matches_lax(accumulate, xs, rtol=0, atol=0)


def test_low_precision_rnn_gradient():
    def compute_loss(flow, weights, xs):
        def step(h, x):
            return jnp.tanh(h @ weights + x @ weights.T), None

        return flow.scan(step, xs[0], xs)[0].astype(np.float32).sum()

    weights, xs = draw_normal(0, 64, 64, scale=0.1).astype(np.float16), draw_normal(1, 50, 2, 64).astype(np.float16)
    assert_matches_lax(jax.grad(compute_loss, 1), weights, xs, atol=2e-2)


def test_stateful_rng_differs_in_each_step_when_other_operations_move():
    @jax.jit
    def draw_samples(weights, xs):
        def step(count, x):
            return count + 1, (jnp.tanh(x @ weights) * 0 + lax.rng_uniform(0.0, 1.0, ()))[0]

        return sf.scan(step, 0, xs)[1]

    weights, xs = draw_normal(0, 96, 96), draw_normal(1, 60, 96)
    assert get_applied_passes(draw_samples, weights, xs) & CODE_MOTION_PASSES
    assert len(set(draw_samples(weights, xs).tolist())) > 55


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_samples_of_other_generators_match_lax(impl):
    def step(x, key):
        return x / 2 + jax.random.normal(jax.random.fold_in(key, 1), (2,)), x

    def run_random_walk(flow, keys):
        return flow.scan(step, jnp.zeros(2), keys)

    assert_matches_lax(run_random_walk, jax.random.split(jax.random.key(0, impl=impl), 700))


third_party_exp_p = Primitive("exp")
third_party_exp_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(third_party_exp_p, lambda ctx, x: [x])


def compute_with_metadata(x):
    with set_xla_metadata(mark="kept"):
        return jnp.sin(x)


def compute_in_float64(x):
    with jax.enable_x64(True):
        return ((x.astype(np.float64) + 1e-10 - x) * 1e10).astype(np.float32)


def constrain_sharding(x):
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))


def put_on_device(x):
    return jax.device_put(x, jax.devices()[0])


def compute_with_out_sharding(x):
    return jax.jit(jnp.sin, out_shardings=jax.sharding.SingleDeviceSharding(jax.devices()[0]))(x)


PINNED_OPERATIONS = {
    "device_put": put_on_device,
    "sharding constraint": constrain_sharding,
    "jit with out_shardings": compute_with_out_sharding,
    "barrier": lax.optimization_barrier,
    "metadata": compute_with_metadata,
    "float64": compute_in_float64,
    "third-party primitive": third_party_exp_p.bind,
}


@pytest.mark.parametrize("name", PINNED_OPERATIONS)
def test_pinned_or_unknown_operation_stays_in_its_loop(name):
    operation = PINNED_OPERATIONS[name]

    def run(flow, weights, xs):
        def step(h, x):
            return h / 2 + operation(x) @ operation(weights), None

        return flow.scan(step, xs[0], xs)[0]

    args = draw_normal(0, 96, 96), draw_normal(1, 60, 96)
    assert not get_applied_passes(partial(run, sf), *args) & CODE_MOTION_PASSES
    assert_matches_lax(run, *args, atol=1e-3)


def test_metadata_is_preserved_when_other_operations_move():
    def run(weights, xs):
        def step(h, x):
            return compute_with_metadata(h + x @ jnp.exp(weights)), None

        return sf.scan(step, xs[0], xs)[0]

    args = draw_normal(0, 96, 96), draw_normal(1, 60, 96)
    assert {"hoist_invariants", "hoist_per_step"} <= get_applied_passes(run, *args)
    text = jax.jit(run).lower(*args).as_text()
    assert [line for line in text.splitlines() if "kept" in line] == re.findall(".*stablehlo.sine.*kept.*", text) != []


def test_float64_is_preserved_when_other_operations_move():
    def run(flow, weights, xs):
        def step(h, x):
            return compute_in_float64(h) + jnp.tanh(x @ weights), h

        return flow.scan(step, xs[0], xs)

    args = draw_normal(0, 96, 96), draw_normal(1, 60, 96)
    assert "hoist_per_step" in get_applied_passes(partial(run, sf), *args)
    assert_matches_lax(run, *args, atol=1e-3)


def test_rematerialized_value_is_not_compared_with_saved_value():
    """The gradient of a maximum goes to the elements that equal it, and rounding depends on what XLA fuses."""

    def compute_loss(flow, weights, xs):
        def step(h, x):
            y = jnp.tanh(h * h * weights + x) * h * (1 - h) + x * weights
            return y / 4, y.max()

        return flow.scan(step, xs[0], xs)[1].sum()

    def compute_residuals(weights):
        return jax.vjp(partial(compute_loss, sf, xs=xs), weights)[1]

    compute_gradient, weights, xs = jax.grad(compute_loss, 1), draw_normal(0, 512), draw_normal(1, 64, 512, scale=0.3)
    assert "recompute" in get_applied_passes(partial(compute_gradient, sf), weights, xs)
    residuals = jax.tree.leaves(jax.eval_shape(compute_residuals, weights))
    assert any(residual.dtype == bool and residual.shape == (64, 512) for residual in residuals)
    assert_matches_lax(compute_gradient, weights, xs, atol=1e-4)


def test_custom_vjp_is_applied_in_each_step():
    clip_gradient = jax.custom_vjp(lambda x: x)
    clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))

    def compute_loss(weight):
        def step(_, total):
            return total + 5 * jax.jit(clip_gradient)(weight)

        return sf.fori_loop(0, 10, step, 0.0)

    assert jax.grad(compute_loss)(1.0) == 10


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="lax rejects a token in the carry")
def test_token_in_carry():
    def run(weights, xs):
        def step(carry, x):
            token, h = carry
            return (lax.after_all(token), jnp.tanh(h + x @ jnp.exp(weights))), None

        return lax.scan(step, (lax.create_token(), xs[0]), xs)[0][1]

    args = draw_normal(0, 96, 96) - 3, draw_normal(1, 60, 96)
    assert_close(jax.jit(sf.optimize(run))(*args), run(*args), atol=1e-3)


@pytest.mark.parametrize("pivot", [np.inf, np.nan, -1.0, 0.0])
def test_failed_small_cholesky_matches_lax(pivot):
    factorize = partial(lax.linalg.cholesky, symmetrize_input=False)
    matrices = jnp.array([[[pivot, 0], [other, 4]] for other in (1, np.inf, np.nan)])
    assert "kernels" in get_applied_passes(partial(sf.map, factorize), matrices)
    np.testing.assert_allclose(sf.map(factorize, matrices), lax.map(factorize, matrices), rtol=1e-6)


@pytest.mark.parametrize("name", PROGRAMS)
def test_pass_leaks_no_tracer(name):
    program = PROGRAMS[name]
    with jax.checking_leaks():
        assert name in get_applied_passes(partial(program.compute_value_and_gradient, sf), program.weights)


def test_key_reuse_is_detected_inside_loop():
    def step(key, _):
        key, subkey = jax.random.split(key)
        return key, jax.random.normal(subkey)

    def fold_in_twice(key):
        return [sf.cond(True, jax.random.fold_in, jax.random.fold_in, key, i) for i in (0, 1)]

    def consume_twice(key):
        return [sf.scan(step, key, length=3)[1] for _ in range(2)]

    with jax.debug_key_reuse(True), jax.enable_checks(False):  # with both, JAX rejects its own lowering of a scan
        key, _ = sf.scan(step, jax.random.key(0), length=600)
        jax.jit(fold_in_twice)(key)
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(consume_twice)(key)


@pytest.mark.parametrize("spec", [jax.P(), jax.P(None, "x")])
def test_explicit_mesh_of_one_device(spec):
    table = draw_normal(0, 300, 64)  # it has no mesh, unlike its updates

    def compute_loss(flow, weights, xs):
        def step(carry, x):
            h, table = carry
            return (jnp.tanh(h @ jnp.exp(weights) + x), table.at[3].add(weights[0] * table[7])), None

        return sum(y.sum() for y in flow.scan(step, (xs[0], table), xs)[0])

    with jax.set_mesh(jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        args = draw_normal(1, 64, 64) - 5, jax.device_put(draw_normal(2, 60, 2, 64), spec)
        assert_matches_lax(jax.value_and_grad(compute_loss, 1), *args, rtol=1e-3)


@pytest.mark.parametrize(("name", "platforms"), list(zip(PROGRAMS, itertools.cycle([("tpu",), ("cpu", "cuda")]))))
def test_only_portable_passes_are_applied_for_accelerators(name, platforms):
    program = PROGRAMS[name]
    applied = get_applied_passes(partial(program.compute_value_and_gradient, sf), program.weights, platforms=platforms)
    assert applied <= {"hoist_invariants", "recompute", "sparse_updates", "saved"}


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="lax fails too")
def test_custom_jvp_may_close_over_tracer():
    def scale_three_times(x, rate):
        @jax.custom_jvp
        def scale(value):
            return value * rate

        @scale.defjvp
        def compute_scale_jvp(primals, tangents):
            return primals[0] * rate, tangents[0] * rate

        return sf.fori_loop(0, 3, lambda _, value: scale(value), x)

    assert jax.jit(jax.grad(scale_three_times))(1.0, 2.0) == 8
