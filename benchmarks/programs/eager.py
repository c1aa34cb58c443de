"""Calls outside `jit`."""

import jax.numpy as jnp


def cond(flow):
    return (lambda p, x: flow.cond(p, lambda: 2 * jnp.sin(x), lambda: jnp.cos(x) + 1)), (jnp.array(True), jnp.ones(8))


def while_loop(flow):
    return (lambda x: flow.while_loop(lambda v: v.sum() < 100, lambda v: 1.5 * v + x, x)), (jnp.ones(8),)


def _run_decay_step(total, x):
    return 0.9 * total + jnp.tanh(x), total.sum()


def scan(flow):
    return (lambda start, xs: flow.scan(_run_decay_step, start, xs)), (jnp.ones(8), jnp.ones((16, 8)))


PROGRAMS = {"cond, new lambdas": cond, "while_loop, new lambdas": while_loop, "scan, one function": scan}
