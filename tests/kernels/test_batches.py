"""Vmapped programs written with the public API become kernels, and match lax."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stagedflow as sf
from stagedflow import extend
from tests.kernels.comparison import draw_array
from tests.kernels.helpers import assert_same
from tests.kernels.programs import assert_matches_lax, count_kernels, decay, decay_batch, run_with_kernels
from tests.reports import get_temp_bytes

W, XS = draw_array((3, 3), "f4") / 2, draw_array((17, 3), "f4", 1)
KERNEL_PATTERN = "in tiles of|for each batch element"
COUNTS = np.arange(17, dtype="i4") * 3 % 7


def run_scan(flow, w, _, x):
    last, path = flow.scan(lambda h, t: (jnp.tanh(w @ h + t * x), h[0] * h[1]), x, jnp.arange(5.0))
    return last.sum() + path.sum()


def run_while(flow, w, n, x):
    """lax has no gradient for a while loop, so there it is a masked scan."""
    step = lambda h: jnp.tanh(w @ h) + 0.1 * x
    if flow is lax:
        return lax.fori_loop(0, 7, lambda i, h: jnp.where(i < n, step(h), h), x).sum()
    return flow.fori_loop(0, n, lambda _, h: step(h), x).sum()


@pytest.mark.parametrize("batch_size", [1, 17, 1000])
def test_any_batch_size(batch_size):
    assert_matches_lax(
        lambda flow, xs: decay_batch(0.75, xs, flow), np.linspace(40, 0, batch_size, dtype="f4"), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("inner", "outer", "out_axes"),
    [
        ((None, 0), (0, None), (0, 0)),
        ((0, 0), (1, 2), (1, 0)),
        ((1, None), (0, 1), (0, 2)),
        ((None, 1), (None, 0), (1, 1)),
    ],
)
def test_nested_vmaps_are_one_kernel(inner, outer, out_axes):
    def get_batched_shape(dimensions, i):
        dimensions = list(dimensions)
        for axis, size in ((inner[i], 19), (outer[i], 3)):
            if axis is not None:
                dimensions.insert(axis, size)
        return dimensions

    def run_element(flow, a, b):
        return flow.scan(lambda c, t: (jnp.sin(c * a + t), None), b, jnp.arange(4.0))[0]

    def program(flow, a, b):
        return jax.vmap(jax.vmap(functools.partial(run_element, flow), inner, out_axes[0]), outer, out_axes[1])(a, b)

    a, b = (draw_array(get_batched_shape([2], i), "f4", i) for i in range(2))
    assert_matches_lax(program, a, b)
    assert count_kernels(jax.jit(functools.partial(program, sf)).lower(a, b)) == 1


def test_results_that_are_unbatched_along_some_axes():
    def program(flow, a, b):
        def run_element(a, b):
            def step(i, carry):
                return carry[0] + i, carry[1] * a, carry[2] + b, carry[3] + carry[1] * carry[2]

            return flow.fori_loop(0, 4, step, (1.0,) * 4)

        return jax.vmap(jax.vmap(run_element, (None, 0), (None, None, 0, 0)), (0, None), (None, 0, None, 0))(a, b)

    assert_matches_lax(program, XS[:5, 0], XS[:, 1])


def map_over_batch(f):
    return lambda w, xs: jax.vmap(f, (None, 0, 0))(w, COUNTS, xs)


def create_batch_loss(f):
    return lambda w, xs: jnp.sin(map_over_batch(f)(w, xs)).sum()


def compute_batch_jvp(f, *args):
    return jax.jvp(map_over_batch(f), args, args)


DERIVATIVES = {
    "vmap of grad": lambda f: map_over_batch(jax.grad(f, (0, 2))),
    "grad of vmap": lambda f: jax.grad(create_batch_loss(f), (0, 1)),
    "jvp of vmap": lambda f: functools.partial(compute_batch_jvp, f),
    "hessian of vmap": lambda f: jax.hessian(create_batch_loss(f)),
    "remat inside": lambda f: jax.grad(create_batch_loss(jax.checkpoint(f)), (0, 1)),
    "remat outside": lambda f: jax.grad(jax.checkpoint(create_batch_loss(f)), (0, 1)),
}


@pytest.mark.parametrize("f", [run_scan, run_while], ids=["scan", "while"])
@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives(name, f):
    def program(flow, *args):
        return DERIVATIVES[name](functools.partial(f, flow))(*args)

    assert_matches_lax(program, W, XS, rtol=1e-4)


@pytest.mark.any_jax
def test_an_adaptive_solvers_gradient_rematerializes_the_same_steps():
    """The error estimate is a difference of nearly equal sums, so different rounding would change the step sizes."""

    def solve(rate, y):
        slope = lambda y: -rate * y + jnp.sin(y.sum()) / 8

        def step(state):
            t, dt, y = state
            dt = jnp.minimum(dt, 1 - t)
            euler = y + dt * slope(y)
            heun = y + dt / 2 * (slope(y) + slope(euler))
            error = lax.stop_gradient(jnp.linalg.norm(heun - euler)) / 1e-4 + 1e-6
            return (
                jnp.where(error < 1, t + dt, t),
                dt * jnp.clip(0.9 / jnp.sqrt(error), 0.2, 5),
                jnp.where(error < 1, heun, y),
            )

        return sf.while_loop(lambda state: state[0] < 1, step, (0.0, 0.1, y))[2].sum()

    f, rates, ys = jax.vmap(jax.grad(solve)), np.linspace(0.5, 3, 33, dtype="f4"), draw_array((33, 8), "f4")
    actual = run_with_kernels(f, rates, ys)
    with sf.disable_passes("kernels"):
        xla_result = jax.jit(f)(rates, ys)
        with jax.enable_x64():
            exact = np.asarray(jax.jit(f)(rates.astype("f8"), ys.astype("f8")))
    assert abs(actual - exact).max() <= 3 * abs(xla_result - exact).max() + 1e-5


def test_the_steps_of_a_map_are_batch_elements():
    def program(flow, xs):
        return flow.map(functools.partial(decay, flow, 0.75), xs)

    assert_matches_lax(program, xs := np.linspace(40, 0, 37, dtype="f4"), rtol=1e-4)
    assert re.search(KERNEL_PATTERN, sf.explain(functools.partial(program, sf), xs))


@pytest.mark.parametrize("draw", [jax.random.gamma, jax.random.poisson])
def test_samplers_draw_what_jax_draws(draw):
    """The same bits decide each draw. A float then differs only by the rounding of a logarithm or a power."""
    # Before JAX 0.12, Poisson's rejection loop runs at a rate of 1e5 for each rate below 10. Rounding decides when it
    # accepts those, and its trip count decides all other draws. So the two ranges are drawn separately.
    for rates in (np.geomspace(0.3, 9.9, 50, dtype="f4"), np.geomspace(10, 200, 50, dtype="f4")):
        actual, expected = run_with_kernels(sf.optimize(draw), jax.random.key(3), rates), draw(jax.random.key(3), rates)
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, 1e-5)


def test_a_defined_primitive_becomes_a_kernel_without_extra_rules():
    primitive = extend.define("decay", lambda x: list(decay(sf, 0.75, x)))
    xs = np.linspace(40, 0, 37, dtype="f4")
    assert_same(tuple(run_with_kernels(jax.vmap(primitive), xs)), decay_batch(0.75, xs, lax), 1e-4)
    assert re.search(KERNEL_PATTERN, sf.explain(jax.vmap(primitive), xs))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.vmap])
def test_explain_names_the_unsupported_primitive(wrap):
    def iterate_roots(x):
        return sf.fori_loop(0, 3, lambda _, y: jnp.linalg.eigvals(y[..., None] * y[..., None, :]).real, x)

    f = wrap(iterate_roots)
    assert not count_kernels(jax.jit(f).lower(XS))
    assert re.search(r"eig of float32\[.*\] at .*test_batches.py:\d+ cannot be part of", sf.explain(f, XS))


@pytest.mark.any_jax
@pytest.mark.parametrize("generator", ["threefry4x32", "philox2x32", "philox4x32"])
def test_other_generators_draw_the_same_bits(generator):
    def draw_bit_sequence(flow, key):
        def step(key, i):
            key, subkey = jax.random.split(key)
            return key, jax.random.bits(jax.random.fold_in(subkey, i), (3,))

        return flow.scan(step, key, jnp.arange(4))[1]

    keys = jax.random.split(jax.random.key(0, impl=generator), 19)
    on_stagedflow, on_lax = (jax.vmap(functools.partial(draw_bit_sequence, flow)) for flow in (sf, jax.lax))
    assert "one kernel, in tiles" in sf.explain(on_stagedflow, keys)
    assert_same(jax.jit(on_stagedflow)(keys), jax.jit(on_lax)(keys))


@pytest.mark.cpu
def test_residuals_with_long_rows_are_not_transposed_between_two_kernels():
    def measure_temp_bytes(flow):
        def compute_loss(x):
            return flow.scan(lambda c, _: (c * (1 - 0.01 * c), None), x, length=100)[0].sum()

        return get_temp_bytes(jax.vmap(jax.grad(compute_loss)), np.ones((1000, 32), "f4"))

    assert measure_temp_bytes(sf) < 1.1 * measure_temp_bytes(lax)


@pytest.mark.cpu
@pytest.mark.parametrize("shape", [(20_000, 64), (400_000, 3)])
def test_a_large_batch_with_two_axes_is_not_transposed(shape):
    def accumulate(x, total, step_count):
        return lax.fori_loop(0, step_count, lambda _, c: (c[0] / 2, jnp.tanh(c[0]), c[1] + c[2]), (x, x, total))

    run = jax.vmap(jax.vmap(accumulate, (0, 0, None)), (0, None, 0))
    x = np.linspace(1, 2, np.prod(shape), dtype="f4").reshape(shape)
    args = x, x[0], np.arange(len(x), dtype="i4") % 11
    assert get_temp_bytes(sf.optimize(run), *args) < x.nbytes / 4
    assert_same(run_with_kernels(sf.optimize(run), *args), jax.jit(run)(*args), 1e-5)
