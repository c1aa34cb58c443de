"""Which axes of a loop are batch axes, and what running in tiles along them preserves."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stagedflow as sf
from benchmarks.programs import array_axes, draw_normal
from stagedflow._compat.lowering import Target
from stagedflow._compiler.cpu.backend import CpuBackend
from stagedflow._passes.batch_axes.inference import infer_batch_axes
from stagedflow._passes.flatten import flatten_jaxpr
from tests.kernels.helpers import assert_same
from tests.kernels.programs import count_kernels
from tests.reports import get_applied_passes, get_temp_bytes


def find_batch_sizes(step, shape=(4, 5, 6)):
    """The sizes of the batch axes of a scan whose step maps `(state, total)` to the same."""

    def run_step(carry, _):
        return step(*carry), None

    def run(state):
        return lax.scan(run_step, (state, 0.0), length=3)[0]

    flat = flatten_jaxpr(Target(("cpu",), False, False), jax.make_jaxpr(run)(jnp.zeros(shape)))
    return sorted(axis.size for axis in infer_batch_axes(flat))


def take_roots_until_small(x, total):
    return lax.while_loop(lambda x: x.max() > 1, jnp.sqrt, x), total


# A step, and the sizes of its batch axes.
INFERENCE_CASES = {
    "elementwise": (lambda x, total: (jnp.sin(x), total), [4, 5, 6]),
    "softmax": (lambda x, total: (jax.nn.softmax(x, 1), total), [4, 6]),
    "shared weights": (lambda x, total: (x @ jnp.eye(6), total), [4, 5]),
    "accumulated mean": (lambda x, total: (x + 1, total + x.mean()), [4, 5, 6]),
    "a mean in the recurrence": (lambda x, total: (x - x.mean(0), total), [5, 6]),
    "a nonlinear function of a sum": (lambda x, total: (x, total + jnp.log(x.sum((0, 1))).sum()), [6]),
    "a sum times a variable": (lambda x, total: (x, total * x.sum()), []),
    "a predicate on all elements": (take_roots_until_small, []),
    "a sum in bfloat16": (lambda x, total: (x, total + lax.reduce_sum(x.astype(jnp.bfloat16), (0, 1, 2))), []),
    "a threefry sample": (lambda x, total: (x + jax.random.normal(jax.random.key(0), x.shape), total), [4, 5, 6]),
    "an rbg sample": (lambda x, total: (x + jax.random.normal(jax.random.key(0, impl="rbg"), x.shape[1:]), total), [4]),
    "an operation with no rule": (lambda x, total: (jax.scipy.special.zeta(x, x), total), []),
    "a map": (lambda x, total: (lax.map(lambda row: row[::-1, ::-1], x), total), [4]),
    "an FFT": (lambda x, total: (jnp.fft.fft(x).real, total), [4, 5]),
}


@pytest.mark.parametrize("name", INFERENCE_CASES)
def test_inference(name):
    step, expected = INFERENCE_CASES[name]
    assert find_batch_sizes(step) == expected


def test_axis_that_occurs_twice_in_an_array_is_mixed():
    assert find_batch_sizes(lambda x, total: (x + x.T, total), (7, 7)) == []


@pytest.mark.cpu
@pytest.mark.parametrize("in_axis", [0, 1])
def test_a_vmapped_while_loop_in_the_body_does_not_keep_the_outer_loop_with_xla(in_axis, monkeypatch):
    monkeypatch.setattr(CpuBackend, "min_speedup", 0)

    def run(flow, state, increments):
        halve = lambda x, limit: flow.while_loop(lambda y: y.sum() > limit, lambda y: y[::-1] // 2, x)
        halve_batch = jax.vmap(halve, (in_axis, None), in_axis)
        return flow.scan(lambda x, n: (halve_batch(3 * x + n, 40 + n), x.sum()), state, increments)

    args = np.moveaxis(np.arange(3 * 512, dtype=np.int32).reshape(512, 3), 0, in_axis), np.arange(50, dtype=np.int32)
    compiled = jax.jit(partial(run, sf)).lower(*args).compile()
    assert " while(" not in compiled.as_text()
    assert_same(compiled(*args), run(lax, *args))


def draw_bits(flow, dtype):
    def step(key, _):
        return jax.random.fold_in(key, 1), jax.random.bits(key, (600, 7), dtype)

    return flow.scan(step, jax.random.key(3), length=9)[1]


@pytest.mark.cpu
@pytest.mark.parametrize("is_partitionable", [True, False])
@pytest.mark.parametrize("dtype", ["uint16", "uint64"])
def test_random_bits_match_lax(dtype, is_partitionable, monkeypatch):
    monkeypatch.setattr("stagedflow._passes.batch_axes.selection._CLEAR_SPEEDUP", 0)
    with jax.enable_x64(), jax.threefry_partitionable(is_partitionable):
        assert ("batch_axes" in get_applied_passes(partial(draw_bits, sf, dtype))) == is_partitionable
        assert_same(jax.jit(partial(draw_bits, sf, dtype))(), jax.jit(partial(draw_bits, lax, dtype))())


@pytest.mark.parametrize("name", ["state space layer gradient 64", "gru gradient (256, 16)", "pendulum rollout 20000"])
def test_tiled_program_matches_lax(name):
    (sf_program, args), (lax_program, _) = (array_axes.PROGRAMS[name](flow) for flow in (sf, lax))
    assert "batch_axes" in get_applied_passes(sf_program, *args)
    assert_same(jax.jit(sf_program)(*args), jax.jit(lax_program)(*args), 1e-3)


@pytest.mark.cpu
def test_xs_and_ys_are_not_transposed():
    function, args = array_axes.gru((64, 64), sf)
    assert count_kernels(jax.jit(function).lower(*args)) == 1
    assert get_temp_bytes(function, *args) < args[1].nbytes / 8


def test_partial_sums_take_bounded_memory():
    def step(x, _):
        return jnp.sin(x), x.sum()

    def run(x):
        return sf.scan(step, x, length=2000)[1]

    assert get_temp_bytes(run, draw_normal(0, 10_007)) < 16 << 20


def test_a_loop_is_lowered_in_tiles_for_a_gpu():
    function, args = array_axes.state_space_layer(512, sf)
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert "xla.gpu.ptx" in text and "stablehlo.while" not in text


def test_an_accumulator_keeps_its_initial_value():
    def step(_, carry):
        x, total = carry
        return jnp.cos(x), total + x.sum(0) - 3

    def accumulate(flow, x):
        return flow.fori_loop(0, 50, step, (x, jnp.arange(4.0) * 1e4))[1]

    x = draw_normal(0, 2048, 4)
    assert "batch_axes" in get_applied_passes(partial(accumulate, sf), x)
    np.testing.assert_allclose(jax.jit(partial(accumulate, sf))(x), accumulate(lax, x), rtol=1e-5)


@pytest.mark.cpu
def test_accumulated_outer_products_become_one_dot():
    def step(total, x):
        return total + jnp.tensordot(x, x[::-1], 0), None

    def accumulate(xs):
        return sf.scan(step, jnp.zeros((256, 256)), xs)[0]

    passes = get_applied_passes(accumulate, draw_normal(0, 500, 256))
    assert "sink_accumulations" in passes and "batch_axes" not in passes
