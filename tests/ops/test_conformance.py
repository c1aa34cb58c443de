"""Every operation against a Python loop, under every transformation."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import stagedflow as sf
from stagedflow.testing import ConformanceTest
from tests import references

X = np.array([0.3, -0.7, 1.1], np.float32)
XS = np.cos(np.arange(12, dtype=np.float32)).reshape(4, 3)
CALL_COUNT_SKIPS = dict.fromkeys(
    ("refs", "refs_under_jit", "effects", "effects_under_grad"), "the functions run a different number of times"
)


def multiply_branch(x, y):
    return {"a": jnp.sin(x) * y, "n": 1}


def divide_branch(x, y):
    return {"n": 2, "a": x / (1 + y * y)}


def filter_step(state, x):
    m, P = state
    gain = jnp.linalg.solve(P @ P.T + jnp.eye(3), x - m)
    return (m + gain, 0.9 * P + 0.1 * jnp.outer(gain, x)), m @ x


class CondTest(ConformanceTest):
    operation, reference = staticmethod(sf.cond), staticmethod(references.cond)

    def samples(self):
        return [(np.array(pred), multiply_branch, divide_branch, X, np.float32(0.5)) for pred in (True, False)]


class SwitchTest(ConformanceTest):
    operation, reference = staticmethod(sf.switch), staticmethod(references.switch)

    def samples(self):
        branches = [jnp.sin, lambda x: x * x, lambda x: x]
        return [(np.int32(index), branches, X) for index in (1, 7)]


class ScanTest(ConformanceTest):
    operation, reference = staticmethod(sf.scan), staticmethod(references.scan)

    def samples(self):
        def step(carry, x):
            state, gain = carry
            return (jnp.tanh(state * gain + x), gain), {"y": state.sum(), "x": x}

        return [(step, (X, np.float32(0.5)), XS, None, True, 3)]


class LinearAlgebraScanTest(ConformanceTest):
    operation, reference = staticmethod(sf.scan), staticmethod(references.scan)
    skip: ClassVar = dict.fromkeys(("grad_of_grad", "grad_of_jvp", "vmap_of_vmap"), "slow to compile")

    def samples(self):
        return [(filter_step, (X, XS[:3]), np.concatenate([XS, XS]))]


class WhileTest(ConformanceTest):
    operation, reference = staticmethod(sf.while_loop), staticmethod(references.while_loop)

    def samples(self):
        def should_continue(carry):
            return carry[0] > 0

        def step(carry):
            remaining, x, gain = carry
            return remaining - 1, jnp.sin(x) * gain + 0.5, gain

        return [(should_continue, step, (np.int32(n), X, np.float32(1.2))) for n in (3, 0)]


class ForiTest(ConformanceTest):
    operation, reference = staticmethod(sf.fori_loop), staticmethod(references.fori_loop)

    def samples(self):
        step = lambda i, x: jnp.sin(x) + i * x / 8
        return [(1, 4, step, X), (np.int32(-1), np.int32(3), step, X)]


class MapTest(ConformanceTest):
    operation, reference = staticmethod(sf.map), staticmethod(references.map)

    def samples(self):
        return [(lambda x: (jnp.sin(x["a"]) * x["b"], 1), {"b": XS[:, 0], "a": XS})]


class BatchedMapTest(MapTest):
    skip = CALL_COUNT_SKIPS

    def operation(self, f, xs):
        return sf.map(f, xs, batch_size=3)


class AssociativeScanTest(ConformanceTest):
    operation, reference = staticmethod(sf.associative_scan), staticmethod(references.associative_scan)
    skip: ClassVar = CALL_COUNT_SKIPS | {"grad_of_closure": "a scaled function is not associative"}

    def samples(self):
        return [(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (XS, XS[::-1]))]


class CustomRootTest(ConformanceTest):
    def operation(self, a):
        def solve_by_newton(f, guess):
            return sf.fori_loop(0, 10, lambda _, x: x - f(x) / (2 * x), guess)

        return sf.custom_root(lambda x: x * x - a, a, solve_by_newton, lambda g, y: y / g(jnp.ones_like(y)))

    def reference(self, a):
        return jnp.sqrt(a)

    def samples(self):
        return [(X + 2,)]


class CustomLinearSolveTest(ConformanceTest):
    def operation(self, diagonal, b):
        solve = lambda _, v: v / jax.lax.stop_gradient(diagonal)
        return sf.custom_linear_solve(lambda x: diagonal * x, b, solve, symmetric=True)

    def reference(self, diagonal, b):
        return b / diagonal

    def samples(self):
        return [(X + 2, X)]
