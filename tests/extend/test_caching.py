"""Definitions and operations are traced and compiled once, are never stale, and keep no user object alive."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stagedflow import extend, testing

case = testing.TestCase()
X = np.array([0.3, -0.7, 1.1], np.float32)


def call_body(*args, body):
    return extend.run(body, *args)


RULES = {
    "none": {},
    "vmap": {"vmap": lambda *args, body: None},
    "lowering": {"lowering": {"cpu": call_body}},
    "jvp": {"jvp": lambda xs, ts, body: jax.jvp(lambda *xs: call_body(*xs, body=body), xs, ts)},
}
RULES["all"] = RULES["vmap"] | RULES["lowering"] | RULES["jvp"]


def make_operation(primitive):
    @extend.operation
    def apply(f, x):
        staged = extend.stage(f, x)
        return primitive(*staged.consts, x, body=staged.jaxpr)[0]

    return apply


@pytest.fixture(params=RULES)
def primitive(request):
    return extend.define("call_body", call_body, **RULES[request.param])


def test_jaxpr_parameter_is_traced_once_and_is_part_of_the_key(primitive):
    sine, cosine = (extend.stage(f, X).jaxpr for f in (jnp.sin, jnp.cos))
    staged = lambda: jax.make_jaxpr(lambda x: primitive(x, body=sine))(X).eqns[0].params["call_jaxpr"]
    assert staged() is staged()
    case.assertTreesClose(primitive(X, body=cosine), [np.cos(X)])
    primitive(X, body=sine)
    gc.collect()
    with case.assertCompiles(0):
        case.assertTreesClose(primitive(X, body=sine), [np.sin(X)])


def test_operation_is_retraced_only_after_a_mutation(primitive):
    apply, settings = make_operation(primitive), {"scale": 2.0}
    f = lambda x: x * settings["scale"]
    apply(f, X)
    gc.collect()
    with case.assertTraces(0), case.assertCompiles(0):
        case.assertTreesClose(apply(f, X), 2 * X)
    settings["scale"] = 3.0
    case.assertTreesClose(apply(f, X), 3 * X)


def test_a_new_lambda_is_not_compiled_again(primitive):
    apply = make_operation(primitive)
    apply(lambda x: x + 1, X)
    gc.collect()
    with case.assertCompiles(0):
        case.assertTreesClose(apply(lambda x: x + 1, X), X + 1)


def test_an_operation_keeps_no_function_or_array(primitive):
    apply, weights = make_operation(primitive), jnp.ones(3)
    f = lambda x, weights=weights: x * weights
    apply(f, X), jax.make_jaxpr(lambda x, f=f: apply(f, x))(X)
    weak_references = weakref.ref(f), weakref.ref(weights)
    del f, weights
    gc.collect()
    assert [reference() for reference in weak_references] == [None, None]


def test_mutation_invalidates_an_expansion():
    settings = {"scale": 2.0}
    scale = extend.define("scale", lambda x, shift: [x * settings["scale"] + shift])
    case.assertTreesClose([scale(X, shift=0), scale(X, shift=1)], [[2 * X], [2 * X + 1]])
    settings["scale"] = 3.0
    case.assertTreesClose(scale(X, shift=0), [3 * X])


SHIFT = 0


def add_shift(x):
    return x + SHIFT


def test_rebinding_a_name_invalidates_the_trace(monkeypatch):
    scale = 1
    primitive = extend.define("affine", lambda x: [add_shift(x * scale)])
    operation = extend.operation(lambda x: primitive(x))
    for scale, shift in [(1, 0), (2, 0), (2, 1), (X, 1), (2 * X, 1)]:
        monkeypatch.setitem(globals(), "SHIFT", shift)
        case.assertTreesClose([primitive(X), operation(X)], [[X * scale + shift]] * 2)


def test_a_function_parameter_may_close_over_a_tracer():
    call = extend.define("call", lambda x, f: [f(x)])
    with jax.checking_leaks():
        case.assertTreesClose(jax.jit(lambda y: call(X, f=lambda x: x * y))(X), [X * X])


def test_keywords_of_an_operation_are_static():
    @extend.operation
    def take_head(tree, *, count):
        return {"head": tree["x"][:count], "label": tree["label"]}

    for count in (1, 2):
        case.assertTreesEqual(take_head({"x": X, "label": "a"}, count=count), {"head": X[:count], "label": "a"})
