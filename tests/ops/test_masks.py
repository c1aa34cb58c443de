"""`scan(..., where=mask)` equals a scan over only the unmasked steps."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import stagedflow as sf

XS = np.float32([[2, 0, 3, 0], [0, 0, 0, 0], [0, 5, 4, 7]])  # zero is padding, and has no logarithm


def accumulate_logs(w, xs, **options):
    def step(carry, x):
        return carry * w + jnp.log(x * w), {"y": carry + 1}

    return sf.scan(step, 0, xs, **options)


@pytest.mark.parametrize(("context", "reverse"), [(contextlib.nullcontext, True), (jax.disable_jit, False)])
def test_values(context, reverse):
    for xs in XS:
        with context():
            total, ys = accumulate_logs(0.5, xs, where=(xs > 0).tolist(), reverse=reverse)
        expected, expected_ys = accumulate_logs(0.5, xs[xs > 0], reverse=reverse)
        assert_allclose([total, *ys["y"][xs > 0]], [expected, *expected_ys["y"]], rtol=1e-6)
        assert not ys["y"][xs == 0].any()


def test_gradients_in_both_orders_with_vmap():
    compute_loss = lambda w, xs: accumulate_logs(w, xs, where=xs > 0)[0]
    expected = jax.jit(jax.jacfwd(lambda w: [accumulate_logs(w, xs[xs > 0])[0] + 0.0 for xs in XS]))(0.5)
    assert_allclose(jax.jit(jax.vmap(jax.grad(compute_loss), (None, 0)))(0.5, XS), expected, rtol=1e-5)
    w_gradient, xs_gradient = jax.jit(jax.grad(lambda w, xs: jax.vmap(compute_loss, (None, 0))(w, xs).sum(), (0, 1)))(
        0.5, XS
    )
    assert_allclose(w_gradient, sum(expected), rtol=1e-5)
    assert ((xs_gradient == 0) == (XS == 0)).all() and jnp.isfinite(xs_gradient).all()


def test_a_skipped_step_has_no_effect():
    recorded = []

    def step(_, x):
        jax.debug.callback(lambda x: recorded.append(float(x)), x)
        return None, None

    jax.vmap(lambda xs: sf.scan(step, None, xs, where=xs > 0))(XS)
    jax.effects_barrier()
    assert sorted(recorded) == [2, 3, 4, 5, 7]


def test_the_mask_gives_the_length_and_may_be_zeros_and_ones():
    count, keys = sf.scan(lambda c, _: (c + 1, jax.random.key(c + 1)), 0, where=np.array([1, 0, 1]))
    assert count == 2 and jax.random.key_data(keys)[:, 1].tolist() == [1, 0, 2]


def test_mask_that_varies_over_devices():
    mesh = jax.make_mesh((1,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    count = lambda flags: sf.scan(lambda c, _: (c + 1, c), 0, where=flags)[0][None]
    assert jax.shard_map(count, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))(XS[0] > 0).tolist() == [2]


@pytest.mark.parametrize(
    ("where", "message"), [(True, "one flag for each"), (XS > 0, "vmap"), ([True], "1 flags.*4 st")]
)
def test_invalid_mask_is_reported(where, message):
    with pytest.raises((TypeError, ValueError), match=f"scan: where.*{message}"):
        accumulate_logs(1.0, XS[0], where=where)


def test_numpy_mask_is_converted_before_truncation():
    assert sf.scan(lambda c, x: (c + x, None), 0, jnp.arange(1, 4), where=np.array([2**32, 0, 1]))[0] == 4


def test_the_mask_gives_the_length_if_no_input_does():
    assert sf.scan(lambda c, x: (c + x, None), 0, 5, in_axes=None, where=[True, False, True])[0] == 10


def test_a_mask_does_not_change_the_type_of_the_carry():
    total = lambda **mask: jax.typeof(sf.scan(lambda c, x: (c + x, None), 0.0, jnp.ones(2), **mask)[0])
    assert total(where=[True, False]) == total()
