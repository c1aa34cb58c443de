"""Loops on four devices."""

import collections
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import stagedflow as sf
from benchmarks.programs import draw_normal
from stagedflow.testing import TestCase

pytestmark = pytest.mark.devices

COLLECTIVE_PATTERN = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(")


def compute_loss(flow, w, h, xs):
    """Most passes apply to this loop: it has invariants, projections, small matrices, a lookup and random numbers."""

    def step(state, x):
        h, i = state
        noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), i), h.shape[1:])
        h = jnp.tanh(h @ jnp.tanh(w[0]) + x @ w[1] + w[2, i] + noise)
        pairs = h[:, :4].reshape(-1, 2, 2)
        return (h, i + 1), jnp.einsum("bij,bjk->bik", pairs, pairs).sum((1, 2)) + h.argmax(1)

    return flow.scan(step, (h, 0), xs)[1].sum()


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_no_pass_adds_a_collective_or_replicates(kind):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),))
    specs = jax.P(), jax.P("d"), jax.P(None, "d")

    def run_gradient(flow):
        f = lambda *args: compute_loss(flow, *args)
        if kind == "Manual":
            f = jax.shard_map(lambda *args: lax.psum(compute_loss(flow, *args), "d"), in_specs=specs, out_specs=jax.P())
        args = jax.device_put(
            (draw_normal(0, 3, 64, 64, scale=0.1), draw_normal(1, 16, 64), draw_normal(2, 50, 16, 64)), specs
        )
        compiled = jax.jit(jax.grad(f, (0, 1, 2))).lower(*args).compile()
        return compiled(*args), collections.Counter(COLLECTIVE_PATTERN.findall(compiled.as_text()))

    with jax.set_mesh(mesh):
        (expected, expected_collectives), (actual, actual_collectives) = run_gradient(lax), run_gradient(sf)
    # In shard_map, the sum for a hoisted weight leaves the loop, and so no longer merges with one that stays.
    assert actual_collectives <= expected_collectives + collections.Counter({"all-reduce": kind == "Manual"})
    assert [y.sharding for y in actual] == [y.sharding for y in expected]
    TestCase().assertTreesClose(jax.device_get(actual), jax.device_get(expected), rtol=1e-3)


def shard_over_devices(f, *in_specs):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=jax.P("d"))


@pytest.mark.parametrize("is_inside", [True, False])
def test_optimize_fixes_the_varying_axes_of_a_divergent_cond(is_inside):
    def f(w, n):
        def step(c, _):
            return lax.cond(n[0] > 1, lambda: c * w, lambda: c + w), None

        return jnp.sin(jax.jit(lambda: lax.scan(step, w, length=2)[0])())[None]

    shard = lambda f: shard_over_devices(f, jax.P(), jax.P("d"))
    sharded = shard(sf.optimize(f)) if is_inside else sf.optimize(jax.jit(shard(f)))
    actual = jax.jit(jax.grad(lambda w: sharded(w, jnp.arange(4)).sum()))(0.5)
    assert actual == pytest.approx(float(jax.grad(lambda w: 2 * jnp.sin(w**3) + 2 * jnp.sin(3 * w))(0.5)), rel=1e-5)


def test_solve_accepts_a_replicated_right_hand_side():
    def solve(diagonal, b):
        return sf.custom_linear_solve(lambda y: diagonal * y, b, lambda _, b: b / diagonal, symmetric=True)

    def sum_solutions(b):
        return shard_over_devices(solve, jax.P("d"), jax.P())(2.0 ** jnp.arange(4), b).sum()

    assert jax.jit(jax.grad(sum_solutions))(jnp.ones(1)) == 1.875


def test_carry_gets_the_sharding_of_its_update():
    def accumulate(x):
        return sf.while_loop(lambda c: c.sum() < 9, lambda c: c + x, jnp.zeros(4))

    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(jnp.arange(4.0), jax.P("d"))
        result = jax.jit(accumulate)(x)
    assert result.sharding == x.sharding and result.tolist() == [0, 2, 4, 6]
