"""A kernel on several devices leaves the shardings that XLA infers as they are for lax's loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import stagedflow as sf
from tests.kernels.helpers import assert_same
from tests.kernels.programs import count_kernels, run_with_kernels

pytestmark = [pytest.mark.devices, pytest.mark.cpu]

XS = np.random.default_rng(0).random((16, 8), "f4")


def run_fori_loop(flow, x):
    return flow.fori_loop(0, 5, lambda _, x: jnp.sin(x) + 1, x)


def run_while_loop(flow, x):
    return flow.while_loop(lambda state: state[0].sum() < 20, lambda state: (state[0] + 1, state[1] + 1), (x, 0))


def differentiate_scan(flow, x):
    def compute_loss(x):
        carry, ys = flow.scan(lambda carry, _: (jnp.sin(carry), carry), x, length=4)
        return carry.sum() + ys.sum(), ys

    return jax.grad(compute_loss, has_aux=True)(x)


def run_sampler(flow, x):
    def step(_, state):
        key, subkey = jax.random.split(state[0])
        return key, state[1] + jax.random.uniform(subkey, x.shape)

    key, total = flow.fori_loop(0, 3, step, (jax.random.key((100 * x[0]).astype(int)), x))
    return jax.random.key_data(key), total


def compile_and_compare(program, x):
    lowered = jax.jit(jax.vmap(lambda x: program(sf, x))).lower(x)
    assert count_kernels(lowered)
    actual, expected = lowered.compile(), jax.jit(jax.vmap(lambda x: program(lax, x))).lower(x).compile()
    assert " while(" not in actual.as_text()
    for actual_leaf, expected_leaf in zip(
        *(jax.tree.leaves(compiled(x)) for compiled in (actual, expected)), strict=True
    ):
        assert actual_leaf.sharding.is_equivalent_to(expected_leaf.sharding, actual_leaf.ndim)
        assert_same(np.asarray(actual_leaf), np.asarray(expected_leaf), 1e-5)
    return actual


@pytest.mark.parametrize(
    ("program", "spec"),
    [
        *((run_fori_loop, spec) for spec in (P(), P(None, "i"), P("j", "i"), P(("j", "i")))),
        *((program, P("j", "i")) for program in (run_while_loop, differentiate_scan, run_sampler)),
    ],
)
def test_results_have_lax_sharding(program, spec):
    mesh = jax.make_mesh((2, 2), ("i", "j"), axis_types=(AxisType.Auto,) * 2)
    compile_and_compare(program, jax.device_put(XS, jax.NamedSharding(mesh, spec)))


def test_equinox_loop_with_unbatched_results(installed):
    internal = pytest.importorskip("equinox.internal")
    mesh = jax.make_mesh((4,), ("i",), axis_types=(AxisType.Auto,))
    x = jax.device_put(XS[:, 0] + 1, jax.NamedSharding(mesh, P("i")))

    def double_until_limit(x):
        return internal.while_loop(lambda x: x < 9, lambda x: 2 * x, x, max_steps=8, kind="checkpointed")

    gradients = run_with_kernels(jax.vmap(jax.grad(double_until_limit)), x)
    assert gradients.sharding.is_equivalent_to(x.sharding, 1)
    np.testing.assert_array_equal(gradients, np.where(XS[:, 0] < 0.125, 16, 8))


def test_sharded_batch_needs_no_collective():
    mesh = jax.make_mesh((4,), ("i",), axis_types=(AxisType.Auto,))
    text = compile_and_compare(run_while_loop, jax.device_put(XS, jax.NamedSharding(mesh, P("i")))).as_text()
    assert not any(name in text for name in ("all-gather", "all-to-all", "all-reduce", "collective-permute"))


@pytest.mark.parametrize("is_mesh_set", [False, True])
@pytest.mark.parametrize("second_axis", [AxisType.Auto, AxisType.Explicit])
def test_explicit_axes_keep_lax_sharding(second_axis, is_mesh_set):
    mesh = jax.make_mesh((2, 2), ("i", "j"), axis_types=(AxisType.Explicit, second_axis))
    x = jax.device_put(XS, jax.NamedSharding(mesh, P("i")))
    with jax.set_mesh(mesh if is_mesh_set else None):
        step = compile_and_compare(run_fori_loop, x)
        assert step(step(x)).sharding.is_equivalent_to(x.sharding, 2)
