"""The gradient of a large batch of short scans saves no residuals."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stagedflow as sf
from tests.kernels.comparison import draw_array
from tests.kernels.helpers import assert_same
from tests.kernels.programs import count_kernels
from tests.reports import get_temp_bytes

pytestmark = pytest.mark.cpu

RATES, STARTS = draw_array((3,), "f4"), draw_array((4000, 3), "f4", 1)


def compute_loss(flow, rates, start):
    def step(carry, t):
        count, x = carry
        x = jnp.tanh(x * rates + jnp.roll(x, 1) * t)
        return (count + (x[0] > 0), x), (x @ x, x.argmax())

    (count, x), (energies, _) = flow.scan(step, (0, start), jnp.linspace(0, 1, 30))
    return energies.mean() + count * x[1]


def compute_mean_loss(flow, rates, starts):
    return jax.vmap(partial(compute_loss, flow), (None, 0))(rates, starts).mean()


GRADIENTS = {
    "vmap of grad": lambda flow: jax.vmap(jax.value_and_grad(partial(compute_loss, flow), (0, 1)), (None, 0)),
    "grad of vmap": lambda flow: jax.value_and_grad(partial(compute_mean_loss, flow), (0, 1)),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_matches_lax_in_less_memory(name):
    actual, expected = GRADIENTS[name](sf), GRADIENTS[name](lax)
    assert_same(jax.jit(actual)(RATES, STARTS), jax.jit(expected)(RATES, STARTS), 1e-3)
    assert get_temp_bytes(actual, RATES, STARTS) < get_temp_bytes(expected, RATES, STARTS) / 3


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_match_lax(differentiate):
    compute_hessian = lambda flow: jax.jit(differentiate(jax.grad(partial(compute_mean_loss, flow))))(RATES, STARTS)
    assert_same(compute_hessian(sf), compute_hessian(lax), 1e-2)


def test_a_checkpointed_scan_with_outputs_is_a_pair_of_kernels():
    def compute_total(x):
        return sf.scan(lambda x, _: (jnp.sin(x), x), x, length=100, checkpoints=5)[1].sum()

    assert count_kernels(jax.jit(jax.value_and_grad(compute_total)).lower(np.float32(1))) == 2
