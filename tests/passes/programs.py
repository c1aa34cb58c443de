"""Small scans that a pass applies to, and similar ones that it does not."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.programs import draw_integers, draw_normal


@dataclasses.dataclass(frozen=True, eq=False)
class ScanProgram:
    """The scan of `step(weights, carry, x)`. Calling it with `sf` or `lax` and weights runs it."""

    step: Callable
    weights: object
    init: object
    xs: object
    reverse: bool = False

    def __call__(self, flow, weights):
        return flow.scan(functools.partial(self.step, weights), self.init, self.xs, reverse=self.reverse)

    def compute_value_and_gradient(self, flow, weights):
        def compute_loss(weights):
            return sum(jnp.sin(y).mean() for y in jax.tree.leaves(self(flow, weights)) if y.dtype == np.float32)

        return self(flow, weights), jax.grad(compute_loss)(weights)


def create_rnn(length, reverse=False):
    def step(weights, h, x):
        h = jnp.tanh(h[::-1] @ weights[0] + x @ weights[1])  # the reversal leaves no batch axis to tile
        return h, (h @ weights[2]).max()

    return ScanProgram(
        step, draw_normal(0, 3, 96, 96, scale=0.1), jnp.zeros((2, 96)), draw_normal(1, length, 2, 96), reverse
    )


def create_buffer_update(size):
    def step(weight, buffer, index):
        return buffer.at[index].set(jnp.sin(weight * buffer[index - 1] + buffer[index])), buffer[index + 1]

    return ScanProgram(step, jnp.float32(0.7), draw_normal(0, size), draw_integers(1, size - 1, 20))


def create_random_walk(impl):
    def step(weight, carry, _):
        key, subkey = jax.random.split(carry[0])
        return (key, weight * carry[1] + jax.random.normal(subkey, (2,))), jax.random.randint(subkey, (), 0, 1000)

    return ScanProgram(step, jnp.float32(0.5), (jax.random.key(0, impl=impl), jnp.zeros(2)), jnp.zeros(600))


def compute_reaction(u):
    return jnp.tanh(u * u) * u * (1 - u)


def create_stencil(size, length, reaction=compute_reaction):
    def step(weight, u, _):
        return reaction(u) * weight + jnp.roll(u, 1) / 2, None

    return ScanProgram(step, 0.3, draw_normal(0, size), jnp.zeros(length))


def create_small_scan(has_invariant):
    def step(weights, carry, x):
        return carry * jnp.exp(weights) if has_invariant else jnp.sin(carry * weights + x), carry

    return ScanProgram(step, draw_normal(0, 3), draw_normal(1, 3), draw_normal(2, 5, 3))


_LONG_RNN, _SHORT_RNN = create_rnn(50), create_rnn(3)
# The name of a pass, a program that it applies to, and one that it does not.
CASES = [
    ("hoist_invariants", create_small_scan(has_invariant=True), create_small_scan(has_invariant=False)),
    ("recompute", create_stencil(1024, 40), create_stencil(16, 4)),
    ("sparse_updates", create_buffer_update(500), create_buffer_update(20)),
    ("weight_layouts", _LONG_RNN, create_rnn(9)),
    ("hoist_per_step", _LONG_RNN, _SHORT_RNN),
    ("hoist_per_step", create_random_walk("threefry2x32"), create_random_walk("rbg")),
    ("sink_outputs", _LONG_RNN, _SHORT_RNN),
    ("sink_accumulations", _LONG_RNN, _SHORT_RNN),
]
# Each program that some pass applies to, by the name of one such pass.
PROGRAMS = {name: program for program, name in {program: name for name, program, _ in CASES}.items()}
