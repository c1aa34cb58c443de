"""The staging functions, checks, views and rewrites of the extension API."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

import stagedflow as sf
from stagedflow import extend, testing

case = testing.TestCase()
X = np.array([0.3, -0.7, 1.1], np.float32)


def test_closed_jaxpr_contains_its_constants():
    staged = extend.stage(lambda x: x * X, X)
    assert len(staged.jaxpr.in_avals) == 2
    case.assertTreesClose(extend.run(extend.close(staged), X), [X * X])


def test_a_carry_is_promoted():
    body = extend.Function(lambda total, x: (total + x, total), "fold", "step")
    staged = extend.stage_loop(body, 0, X[0], returns_pair=True)
    assert staged.init[0].dtype == np.float32
    total, before = extend.Scan(staged.jaxpr, staged.consts, staged.init, [X], 3).bind()
    case.assertTreesClose((total, before), (X.sum(), X.cumsum() - X))


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda: extend.stage_loop(extend.Function(lambda s: [s[0][0]], "op", "step"), [X]), r"step.*s\[0\]"),
        (lambda: extend.stage_choice([extend.Function(X, "op", "left")]), "left must be callable"),
        (lambda: extend.require_same_tree("op", "new", {"a": [X]}, "old", {"a": X}), r"of old.*new\['a'\]"),
        (lambda: extend.require_same_types("op", "new", [X[0]], "old", [jax.typeof(X)]), r"new\[0\]: float32\[3\]"),
        (lambda: extend.require_param("op", "order", "up", False, "an integer"), "order must be an integer.*'up'"),
        (lambda: extend.split_aux(extend.Function(jnp.sin, "op", "solve"), X), "has_aux is True, so solve"),
    ],
)
def test_errors_use_the_authors_names(check, message):
    with pytest.raises((TypeError, ValueError), match=f"(?s)^op: .*{message}"):
        check()


def test_checks_accept_matching_trees():
    assert extend.require_same_tree("op", "new", {"a": X, "b": 1}, "old", {"b": X, "a": X}) is None
    assert extend.require_same_types("op", "new", [X], "old", [jax.ShapeDtypeStruct((3,), np.float32)]) is None


def test_effect_is_rejected_until_it_is_allowed():
    class CustomEffect(core.Effect):
        pass

    primitive, effect = core.Primitive("custom_effect"), CustomEffect()
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda: ([], {effect}))
    stage = lambda: jax.make_jaxpr(lambda p: sf.cond(p, lambda: primitive.bind(), list))(True)
    with pytest.raises(NotImplementedError, match="allow_effect"):
        stage()
    extend.allow_effect(CustomEffect)
    assert effect in stage().effects


def test_symbolic_zeros():
    tangents = [jax.interpreters.ad.Zero(jax.typeof(X)), X, SymbolicZero(jax.typeof(X))]
    case.assertTreesEqual(extend.prune_zeros(tangents), [X])
    case.assertTreesClose(extend.instantiate_zeros(tangents), [0 * X, X, 0 * X])


sine = extend.define("sine", lambda x: [lax.sin(x)], lowering={"cpu": lambda x: [lax.sin(x)]})
custom_sine = jax.custom_jvp(lambda x: lax.sin(x))
custom_sine.defjvps(lambda t, y, x: t)
HIGHER_ORDER_PROGRAMS = {
    "scan": lambda x: lax.map(lax.sin, x),
    "while": lambda x: sf.while_loop(lambda s: s[0] < 1, lambda s: (1, lax.sin(s[1])), (0, x), unroll=2)[1],
    "cond": lambda x: sf.cond(x[0] > 0, lax.sin, lax.neg, x),
    "jit": jax.jit(lax.sin),
    "checkpoint": jax.checkpoint(lax.sin),
    "custom_jvp": custom_sine,
    "linear_solve": lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: lax.sin(b)),
    "defined": lambda x: sine(x)[0],
}


@pytest.mark.parametrize("name", HIGHER_ORDER_PROGRAMS)
def test_walk_and_rewrite_recurse_into_bodies(name):
    jaxpr = jax.make_jaxpr(HIGHER_ORDER_PROGRAMS[name])(X)
    rewritten = extend.rewrite(jaxpr, lambda eqn, xs: [lax.cos(*xs)] if eqn.primitive is lax.sin_p else None)
    get_primitive_names = lambda jaxpr: [eqn.primitive.name for eqn in extend.walk(jaxpr)]
    assert get_primitive_names(rewritten) == ["cos" if old == "sin" else old for old in get_primitive_names(jaxpr)]
    case.assertTreesClose(extend.run(rewritten, X), [np.cos(X)])
    assert extend.rewrite(jaxpr, lambda eqn, xs: None) is jaxpr


def test_a_view_can_be_changed_and_bound():
    def reverse_scan(eqn, inputs):
        loop = extend.view(eqn, inputs)
        return loop and loop.replace(reverse=True).bind()

    jaxpr = jax.make_jaxpr(lambda xs: sf.scan(lambda c, x: (c + x, c + x), 0, xs)[1])(X)
    case.assertTreesClose(extend.run(extend.rewrite(jaxpr, reverse_scan), X), [X[::-1].cumsum()[::-1]])


@pytest.mark.parametrize("index", [True, np.uint8(1), np.array(True)])
def test_cond_accepts_boolean_and_integer_indices(index):
    assert extend.Cond.trace(index, [lambda: [1.0], lambda: (2.0,)]).bind() == [2]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: extend.Cond.trace(0, [lambda: X]), "a branch must return a list"),
        (lambda: extend.Cond.trace(0, [lambda: [X], lambda: [X[0]]]), "branch 1 disagrees with branch 0"),
        (lambda: extend.While.trace(lambda x: x[0] < 1, lambda x: x, [X[:1]]), "step must return a list"),
        (lambda: extend.While.trace(lambda n: n < 1, lambda n: [n / 2], [1]), "float32.*must be int32"),
        (lambda: extend.Scan.trace(lambda c, x: (x, x), [], [X], 3), "1 results, but the carry has 0"),
        (lambda: extend.Scan.trace(lambda c, x: (c, x), [], [X], 2), "must have 2 rows"),
        (lambda: extend.evaluate(jax.make_jaxpr(lax.sin)(X[:1]), [X[:1]], lambda _, xs: xs[0]), "each result of `sin`"),
        (lambda: extend.evaluate(jax.make_jaxpr(lax.sin)(X), [X], lambda _, xs: xs * 2), "each result of `sin`"),
        (lambda: extend.Scan.trace(lambda c, x: (c, x[0]), [], [X], 3), "for y, must return a list"),
        (lambda: extend.Scan.trace(lambda c, x: c, [0], [X], 3), "must return a pair"),
        (lambda: extend.Scan.trace(lambda c, x: (c, x), X, [X], 3), r"carry must be a list.*float32\[3\]"),
        (lambda: extend.While.trace(lambda n: n, lambda n: [n - 1], [1]), "proceed must return a boolean"),
        (lambda: extend.Cond.trace(0.5, [list, list]).bind(), "one integer or boolean.*0.5"),
        (lambda: extend.Cond(0, [extend.stage(lambda x: x * X, X).jaxpr], [X]).bind(), "takes 2 arrays.*consts"),
        (lambda: extend.run(extend.stage(lambda x: x * X, X).jaxpr, X), "takes 2 arrays.*consts"),
        (lambda: extend.call_expansion("op", list, (), [X, X]), "op: the expansion must return a pair"),
        (lambda: extend.stage_choice([jnp.sin], X), "stage_choice: wrap each function"),
        (lambda: extend.stage_choice([], X), "functions is empty"),
        (lambda: extend.stage_loop(jnp.sin, X), "stage_loop: wrap each function"),
        (lambda: extend.operation(X), "f must be callable"),
    ],
)
def test_invalid_flat_call_is_reported(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=f"(?s){message}"):
        invalid_call()
