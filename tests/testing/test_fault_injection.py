"""`ConformanceTest` passes a correct operation, and fails each faulty one in the check that should catch it."""

import functools
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun

import stagedflow as sf
from stagedflow import testing

pytestmark = pytest.mark.any_jax

MATRIX = np.array([[1, 2, 0], [0, 1, 3], [0, 0, 1]], np.float32)


def apply_correctly(f, g, x):
    return g(f(MATRIX @ x))


def apply_with_wrong_transpose(f, g, x):
    multiply = lambda _, x: MATRIX @ x
    return g(f(jax.custom_derivatives.linear_call(multiply, multiply, (), x)))


def apply_with_wrong_batch_axis(f, g, x):
    multiply = jax.custom_batching.custom_vmap(lambda x: MATRIX @ x)
    multiply.def_vmap(lambda size, batched, x: (MATRIX @ x.T, True))
    return g(f(multiply(x)))


def apply_without_effects(f, g, x):
    closed = jax.make_jaxpr(functools.partial(apply_correctly, f, g))(x)
    pure = closed.jaxpr.replace(eqns=[eqn for eqn in closed.eqns if not eqn.effects], effects=set())
    return jax.core.eval_jaxpr(pure, closed.consts, x)[0]


def apply_with_aliased_ref(f, g, x):
    first, second = sf.stage(f, x), sf.stage(g, x)

    @jax.jit
    def run_both(first_consts, second_consts, x):
        return jaxpr_as_fun(second.jaxpr)(*second_consts, *jaxpr_as_fun(first.jaxpr)(*first_consts, MATRIX @ x))[0]

    return run_both(first.consts, second.consts, x)


def make_suite(operation, **members):
    samples = lambda _: [(jnp.sin, jnp.tanh, np.array([0.1, 0.2, -0.3], np.float32))]
    members |= {"operation": staticmethod(operation), "reference": staticmethod(apply_correctly), "samples": samples}
    return type("Suite", (testing.ConformanceTest,), members)


def run_check(suite, check):
    result = unittest.TestResult()
    suite(f"test_{check}").run(result)
    return result


@pytest.mark.parametrize(
    ("faulty", "check", "symptom"),
    [
        (apply_with_wrong_transpose, "grad", "values differ"),
        (apply_with_wrong_batch_axis, "vmap", "values differ"),
        (apply_without_effects, "effects", "effects differ"),
        (apply_with_aliased_ref, "refs_under_jit", "only one reference"),
    ],
)
def test_injected_fault_is_detected(faulty, check, symptom):
    assert run_check(make_suite(apply_correctly), f"{check}_on_cpu").wasSuccessful()
    assert run_check(make_suite(faulty), "jit_on_cpu").wasSuccessful()
    result = run_check(make_suite(faulty), f"{check}_on_cpu")
    [(_, report)] = result.failures + result.errors
    assert symptom in report
    assert f"in the check {check!r}, on samples()[0]" in report


def test_skips_have_reasons():
    suite = make_suite(apply_with_wrong_transpose, skip={"grad": "not differentiable"})
    assert run_check(suite, "grad_on_cpu").skipped[0][1] == "not differentiable"
    absent = "gpu" if jax.default_backend() == "tpu" else "tpu"
    assert run_check(suite, f"jit_on_{absent}").skipped[0][1] == f"no {absent.upper()} is present"


def test_skipping_an_unknown_check_is_rejected():
    with pytest.raises(ValueError, match="gard"):
        make_suite(apply_correctly, skip={"gard": "a typo"})
