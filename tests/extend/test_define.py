"""The rules that a defined primitive inherits or overrides, and the errors for invalid rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagedflow as sf
from stagedflow import extend, testing

case = testing.TestCase()
X = np.array([0.3, -0.7, 1.1], np.float32)
XS = np.stack([X, 2 * X])


def get_primitive_names(f, *args):
    return [eqn.primitive.name for eqn in extend.walk(jax.make_jaxpr(f)(*args))]


def export_to_text(f, platforms, *args):
    return jax.export.export(jax.jit(f), platforms=platforms)(*args).mlir_module()


def compute_sin_cos(x):
    return [jnp.sin(x), jnp.cos(x)]


def expand_repeat(*args, body):
    *consts, x = args
    return sf.fori_loop(0, 2, lambda _, carry: extend.run(body, *consts, *carry), [x])


repeat = extend.define("repeat", expand_repeat)


class InheritedTest(testing.ConformanceTest):
    def operation(self, f, x):
        staged = extend.stage(f, x)
        return repeat(*staged.consts, x, body=staged.jaxpr)[0]

    def reference(self, f, x):
        return f(f(x))

    def samples(self):
        return [(jnp.sin, X)]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap, jax.jacfwd, jax.jacrev, jax.hessian])
def test_primitive_survives_transformations(transform):
    assert "sin_cos" in get_primitive_names(transform(extend.define("sin_cos", compute_sin_cos)), X)


def test_parameters_are_printed_and_can_be_read():
    body = extend.stage(jnp.sin, X).jaxpr
    jaxpr = jax.make_jaxpr(lambda x: repeat(x, body=body))(X)
    assert "body=<jaxpr>" in str(jaxpr)
    assert repeat.params_of(jaxpr.eqns[0]) == {"body": body}
    assert repeat.params_of(jax.make_jaxpr(jax.vmap(lambda x: repeat(x, body=body)))(XS).eqns[0]) is None


def test_plain_mode_stages_the_expansion():
    with sf.plain():
        assert get_primitive_names(extend.define("sin_cos", compute_sin_cos), X) == ["sin", "cos"]


def test_dead_results_are_removed():
    primitive = extend.define("sin_cos", compute_sin_cos)
    assert "cosine" not in export_to_text(lambda x: primitive(x)[0], ["cpu"], X)


def test_vmap_rule_can_return_an_unbatched_result_or_fall_back():
    rule = lambda batch, x, y: None if batch.is_batched[1] else [x + 100, y + 100]
    primitive = extend.define("pair", lambda x, y: [x, y], vmap=rule)
    case.assertTreesClose(jax.vmap(primitive, (1, None), [0, None])(XS.T, X), [XS + 100, X + 100])
    case.assertTreesClose(jax.vmap(jax.jit(lambda x: primitive(x, X)[0]))(XS), XS + 100)
    case.assertTreesClose(jax.vmap(primitive)(XS, XS), [XS, XS])


def test_jvp_rule_applies_to_every_order_and_mode():
    def compute_jvp(primals, tangents, k):
        return cube(*primals, k=k), [k * primals[0] ** 2 * tangents[0]]

    cube = extend.define("cube", lambda x, k: [x], jvp=compute_jvp)
    f = lambda x: cube(x, k=3)[0]
    for derivative in (jax.grad(f), jax.jacfwd(f), jax.grad(jax.checkpoint(f)), jax.jit(jax.grad(f))):
        case.assertTreesClose(derivative(2.0), 12.0)
    case.assertTreesClose(jax.grad(jax.grad(f))(2.0), 12.0)
    case.assertTreesClose(jax.grad(lambda x: jax.vmap(f)(x).sum())(X), 3 * X * X)


def test_a_jvp_rule_takes_integers():
    rule = lambda xs, ts: ([xs[0] * xs[1], xs[1]], [7 * ts[0], ts[1]])
    times = extend.define("times", lambda x, n: [x * n, n], jvp=rule)
    case.assertTreesClose(jax.grad(lambda x: times(x, 2)[0])(1.0), 7.0)
    case.assertTreesClose(jax.grad(lambda x: jax.vmap(times)(x, np.arange(3))[0].sum())(X), 0 * X + 7)


def test_jvp_rule_and_expansion_may_have_different_batch_axes():
    def copy_rows(x):
        return [jax.lax.map(lambda row: row * 1, x)]

    identity = extend.define("identity", copy_rows, jvp=lambda xs, ts: (xs, ts))
    cube = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    for f, x in ((jax.vmap(identity), cube[0]), (jax.vmap(jax.vmap(identity)), cube)):
        case.assertTreesClose(jax.jvp(jax.jit(f), [x], [x]), ([x], [x]))


@pytest.mark.parametrize(
    "rules",
    [
        {"lowering": {"cpu": lambda x: [jnp.cos(x)]}},
        {"lowering": lambda target, x: [jnp.cos(x)] if target.is_cpu else None},
        {"rewrite": lambda target, jaxpr: extend.stage(jnp.cos, *jaxpr.in_avals).jaxpr if target.is_cpu else None},
    ],
)
def test_a_lowering_is_used_on_its_platform_only(rules):
    wave = extend.define("wave", lambda x: [jnp.sin(x)], **rules)
    in_loop = lambda x: sf.fori_loop(0, 1, lambda _, x: wave(*x), [x])
    with jax.default_device(jax.devices("cpu")[0]):
        for f in (wave, jax.jit(wave), in_loop):
            case.assertTreesClose(f(X), [np.cos(X)])
    assert "cosine" not in export_to_text(wave, ["tpu"], X)


def test_one_export_contains_each_platforms_lowering():
    lowerings = {"cpu": lambda x: [jnp.cos(x)], "cuda": lambda x: [jnp.tanh(x)]}
    wave = extend.define("wave", lambda x: [jnp.sin(x)], lowering=lowerings)
    for f in (wave, jax.vmap(wave)):
        text = export_to_text(f, ["cpu", "cuda", "tpu"], X)
        assert all(f"stablehlo.{name}" in text for name in ("cosine", "tanh", "sine"))


def test_a_lowering_can_write_a_ref():
    def add(ref, x):
        ref[...] += x
        return []

    primitive, ref = extend.define("add_to", add, lowering={"cpu": add}), jax.new_ref(X)
    primitive(ref, X)
    jax.jit(lambda: primitive(ref, X))()
    case.assertTreesClose(ref[...], 3 * X)
    with pytest.raises(ValueError, match="add_to: only one reference"):
        extend.define("add_to", lambda a, b: add(a, b[...]))(ref, ref)


def run_as_vmap_rule(invalid_rule):
    jax.vmap(extend.define("sin_cos", compute_sin_cos, vmap=lambda _, x: invalid_rule(x)))(XS)


def run_as_jvp_primals(invalid_rule):
    jax.jvp(
        extend.define("sin_cos", compute_sin_cos, jvp=lambda xs, ts: (invalid_rule(*xs), compute_sin_cos(*ts))),
        [X],
        [X],
    )


def run_as_jvp_tangents(invalid_rule):
    jax.jvp(
        extend.define("sin_cos", compute_sin_cos, jvp=lambda xs, ts: (compute_sin_cos(*xs), invalid_rule(*ts))),
        [X],
        [X],
    )


def run_as_lowering(invalid_rule):
    export_to_text(extend.define("sin_cos", compute_sin_cos, lowering={"cpu": invalid_rule}), ["cpu"], X)


def run_as_multi_platform_lowering(invalid_rule):
    export_to_text(extend.define("sin_cos", compute_sin_cos, lowering={"cpu": invalid_rule}), ["cpu", "tpu"], X)


USAGES = {
    "vmap": ("the vmap rule", run_as_vmap_rule),
    "jvp": ("the jvp rule", run_as_jvp_primals),
    "tangents": ("its tangents", run_as_jvp_tangents),
    "lowering": ("the lowering", run_as_lowering),
    "lowerings": ("the lowering", run_as_multi_platform_lowering),
}


@pytest.mark.parametrize("usage", USAGES)
@pytest.mark.parametrize(
    ("invalid_rule", "problem"),
    [
        (lambda x: x, "must return a list of arrays"),
        (lambda x: [x], "has 1 results, but the expansion has 2"),
        (lambda x: [x, {"a": x}], "result 1 is of type dict"),
        (lambda x: [x, x.astype(int)], r"result 1 is int32\[.*3\], but must be float32"),
        (lambda x: [x[..., :2], x], r"result 0 is float32\[.*2\], but must be float32\[.*3\]"),
    ],
)
def test_invalid_rule_error_names_the_rule_and_result(usage, invalid_rule, problem):
    rule, call = USAGES[usage]
    with pytest.raises(TypeError, match=f"(?s)sin_cos: .*{rule}.*{problem}"):
        call(invalid_rule)


@pytest.mark.parametrize(
    ("rewritten", "problem"),
    [
        (lambda: [X], "must return a jaxpr or None"),
        (lambda: jax.make_jaxpr(jnp.sin)(X), "has 1 results"),
        (lambda: jax.make_jaxpr(compute_sin_cos)(XS), r"input 0 is float32\[2,3\]"),
    ],
)
def test_invalid_rewrite_is_reported(rewritten, problem):
    with pytest.raises(TypeError, match=f"(?s)sin_cos: the rewrite .*{problem}"):
        export_to_text(extend.define("sin_cos", compute_sin_cos, rewrite=lambda *_: rewritten()), ["cpu"], X)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: extend.define("p", compute_sin_cos, vmap=1), "vmap must be callable"),
        (lambda: extend.define("p", compute_sin_cos, lowering={"cpu": None}), r"lowering\['cpu'\] must be callable"),
        (lambda: extend.define(compute_sin_cos, compute_sin_cos), "name must be a string"),
        (lambda: extend.define("p", compute_sin_cos, lowering={"gpu": compute_sin_cos}), "platform 'gpu'"),
        (lambda: extend.define("p", compute_sin_cos)([X]), r"args\[0\] is of type list"),
        (lambda: extend.define("p", jnp.sin)(X), "the expansion must return a list"),
        (lambda: jax.jvp(extend.define("p", compute_sin_cos, jvp=lambda *_: X), [X], [X]), "must return a pair"),
        (lambda: jax.jit(lambda y: extend.define("p", lambda x: [x + y], vmap=print)(X))(X), "closes over a traced"),
    ],
)
def test_invalid_call_is_rejected(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call()


def test_a_jvp_rule_with_a_ref_under_jit():
    def add_and_scale(ref, x):
        ref[...] += x
        return [x * ref[...]]

    defined = extend.define("p", add_and_scale, jvp=lambda xs, ts: (add_and_scale(*xs), [3 * ts[1]]))

    def f(x):
        ref = jax.new_ref(0 * jax.lax.stop_gradient(x) + 1)
        return defined(ref, x)[0] + jax.lax.stop_gradient(ref[...])

    assert jax.jit(f)(2.0) == 9
    assert jax.jit(jax.vmap(f))(jnp.array([2.0, 1.0])).tolist() == [9, 4]
    assert jax.jit(jax.grad(f))(2.0) == 3
