"""Errors have the same types as lax's, and name the user's functions, parameters and leaves."""

import functools
import re
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stagedflow as sf

X = np.ones(3, np.float32)


def identity(x):
    return x


def identity_step(c, x):
    return c, x


def return_second(_, x):
    return x


class Adam(NamedTuple):
    mu: Any


def return_ref(flow):
    ref = jax.new_ref(X)
    flow.cond(True, lambda: ref, lambda: ref)


def pass_ref_twice(flow):
    ref = jax.new_ref(X)
    flow.cond(True, lambda a, b: None, lambda a, b: None, ref, ref)


def pass_and_capture_ref(flow):
    ref = jax.new_ref(X)
    flow.cond(True, lambda a: a[0] + ref[0], lambda a: a[0], ref)


# Calls that lax also rejects, by the expected message pattern.
INVALID_CALLS = {
    "cond: true_fun.*callable": lambda flow: flow.cond(True, 1.0, identity, X),
    r"switch: branches\[1\].*callable": lambda flow: flow.switch(0, [identity, None], X),
    "switch: branches.*sequence": lambda flow: flow.switch(0, identity, X),
    "scan: f.*callable": lambda flow: flow.scan(None, 0, X),
    "while_loop: body_fun.*callable": lambda flow: flow.while_loop(identity, 0, 0),
    "fori_loop: body_fun.*callable": lambda flow: flow.fori_loop(0, 1, 0, 0),
    "map: f.*callable": lambda flow: flow.map(X, X),
    "associative_scan: fn.*callable": lambda flow: flow.associative_scan(X, X),
    "custom_root: solve.*callable": lambda flow: flow.custom_root(identity, X, 0, return_second),
    "cond predicate is None": lambda flow: flow.cond(None, identity, identity, X),
    r"Pred must be a scalar.*bool\[3\]": lambda flow: flow.cond(X > 0, identity, identity, X),
    "Pred must be a scalar.*tuple": lambda flow: flow.cond((True,), identity, identity, X),
    "boolean or number.*str": lambda flow: flow.cond("yes", identity, identity, X),
    "boolean or number.*1j": lambda flow: flow.cond(1j, identity, identity, X),
    "cond: .*`operand`": lambda flow: flow.cond(True, identity, identity, X, operand=X),
    "must be an integer.*1.0": lambda flow: flow.switch(1.0, [identity, identity], X),
    "must be an integer.*True": lambda flow: flow.switch(True, [identity, identity], X),
    r"index must be scalar.*int32\[2\]": lambda flow: flow.switch(np.arange(2), [identity, identity], X),
    "Empty branch sequence": lambda flow: flow.switch(0, [], X),
    r"same pytree structure.*result: float32\[3\] \(true_fun\) but a tuple": lambda flow: flow.cond(
        True, identity, lambda x: (x, x), X
    ),
    r"equal output types.*float32\[3\] \(branches\[0\]\) but int32\[3\] \(branches\[2\]\)": lambda flow: flow.switch(
        0, [identity, identity, lambda x: x.astype(int)], X
    ),
    "cond returned a mutable array": return_ref,
    "Ref was passed twice": pass_ref_twice,
    "both closed over and passed": pass_and_capture_ref,
    r"scan: .*must be a pair.*float32\[\]": lambda flow: flow.scan(return_second, 0.0, X),
    "must be a pair.*tuple of length 3": lambda flow: flow.scan(lambda c, x: (c, x, x), 0.0, X),
    "same pytree structure.*c: None": lambda flow: flow.scan(lambda c, x: (x, x), None, X),
    r"equal types.*c: int32\[\] \(input\) but float32\[\]": lambda flow: flow.scan(lambda c, x: (x, c), np.int32(0), X),
    r"no leading axis.*xs\[1\] is float32\[\]": lambda flow: flow.scan(identity_step, 0, (X, 1.0)),
    r"different leading axis sizes.*xs\['b'\] is float32\[2\]": lambda flow: flow.scan(
        identity_step, 0, {"a": X, "b": X[:2]}
    ),
    "length=2 disagrees": lambda flow: flow.scan(identity_step, 0, X, length=2),
    "xs is of type range.*arange": lambda flow: flow.scan(identity_step, 0, range(3)),
    r"not a valid JAX type.*result\[1\] \(a SimpleNamespace\)": lambda flow: flow.scan(
        lambda c, x: (c, SimpleNamespace(y=[x])), 0, X
    ),
    r"result \(a function\)": lambda flow: flow.map(lambda x: lambda: x, X),
    r"state \(a SimpleNamespace\).*register": lambda flow: flow.fori_loop(
        0, 2, lambda i, state: vars(state).update(n=i) or state, SimpleNamespace(n=0)
    ),
    "no values to scan over": lambda flow: flow.scan(identity_step, 0),
    "`length`.*concrete": lambda flow: jax.eval_shape(lambda n: flow.scan(identity_step, 0, length=n), 3),
    "`unroll`.*concrete": lambda flow: jax.eval_shape(lambda n: flow.scan(identity_step, 0, X, unroll=n), 3),
    "unroll.*-1": lambda flow: flow.scan(identity_step, 0, X, unroll=-1),
    r"must return a boolean scalar.*float32\[\]": lambda flow: flow.while_loop(identity, identity, 1.0),
    r"must return a boolean scalar.*bool\[3\]": lambda flow: flow.while_loop(lambda x: x > 0, identity, X),
    "must return a boolean scalar.*tuple": lambda flow: flow.while_loop(lambda x: (True, True), identity, X),
    "must have equal types.*int16 and int32": lambda flow: flow.fori_loop(np.int16(0), np.int32(3), return_second, X),
    "`unroll`.*statically known": lambda flow: jax.eval_shape(
        lambda n: flow.fori_loop(0, n, return_second, X, unroll=2), 3
    ),
    r"same first dimension.*elems\[1\] is float32\[2\]": lambda flow: flow.associative_scan(return_second, (X, X[:2])),
    "associative_scan: .*axis 1": lambda flow: flow.associative_scan(jnp.add, X, axis=1),
    r"f\(\) output pytree.*initial_guess": lambda flow: flow.custom_root(
        lambda x: (x, x), X, return_second, return_second
    ),
    r"solve\(\) output pytree": lambda flow: flow.custom_linear_solve(identity, X, lambda _, b: [b]),
    r"shapes must match b.*float32\[3\].*float32\[2\]": lambda flow: flow.custom_linear_solve(
        identity, X, lambda _, b: b[:2]
    ),
    r"matvec\(\) output shapes.*b\['k'\]": lambda flow: flow.custom_linear_solve(
        lambda _: {"k": 1.0}, {"k": X}, return_second
    ),
    "has_aux is True": lambda flow: flow.custom_root(identity, X, return_second, return_second, has_aux=True),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_error_type_matches_lax(message):
    with pytest.raises((TypeError, ValueError)) as lax_error:
        INVALID_CALLS[message](lax)
    with pytest.raises(lax_error.type, match=f"(?s){message}"):
        INVALID_CALLS[message](sf)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "upper must be a whole number.*2.5", lambda: sf.fori_loop(0.0, 2.5, return_second, X)),
        (
            TypeError,
            "upper must be an integer",
            lambda: jax.eval_shape(lambda n: sf.fori_loop(0, n, return_second, X), 2j),
        ),
        (TypeError, "length must be a whole number", lambda: sf.scan(identity_step, 0, length=2.5)),
        (ValueError, r"map: .*xs\[1\]", lambda: sf.map(identity, (np.ones(4), np.ones(9)), batch_size=2)),
        (ValueError, "tree.stack.*map_items", lambda: sf.map(identity, [1.0, 2.0])),
        (ValueError, r"in_axes\['b'\] is a list.*xs\['b'\]", lambda: sf.map(identity, {"b": X}, in_axes={"b": [0]})),
        (ValueError, "no axis at the index in in_axes", lambda: sf.map(identity, X, in_axes=1)),
        (TypeError, "in_axes must hold integers", lambda: sf.map(identity, X, in_axes="rows")),
        (ValueError, r"ys is float32\[3\], with out_axes 1", lambda: sf.scan(identity_step, 0, X, out_axes=1)),
        (ValueError, r"items\[2\]\['w'\]", lambda: sf.map_items(identity, [{"w": X}, {"w": X}, {"w": X[:2]}])),
        (TypeError, "in_axes must hold integers", lambda: sf.map(identity, X, in_axes=np.array([0]))),
        (ValueError, "map: .*no values.*one row for each step", lambda: sf.map(identity, {})),
        (TypeError, "elems is of type range", lambda: sf.associative_scan(jnp.add, range(3))),
        (TypeError, r"xs\[1\] is of type range", lambda: sf.scan(identity_step, 0, (X, range(3)))),
        (TypeError, "xs is a NumPy array of <U1", lambda: sf.map(identity, np.array(["a"]))),
        (TypeError, "a: int32.*but float32", lambda: sf.associative_scan(lambda a, b: a / b, np.arange(3))),
        (TypeError, "fori_loop calls body_fun .* with 2 arguments", lambda: sf.fori_loop(0, 1, identity, X)),
        (ValueError, "tree.stack", lambda: sf.associative_scan(jnp.add, [1, 2, 3])),
        (TypeError, "where must have one flag.*list", lambda: sf.scan(identity_step, 0, X, where=[True, None, True])),
        (TypeError, "where must have one flag.*complex", lambda: sf.scan(identity_step, 0, X, where=1j * X)),
        (OverflowError, "scan_while: length", lambda: sf.scan_while(identity, identity_step, True, length=2**31)),
        (OverflowError, "no integer type holds", lambda: sf.fori_loop(0, 2**70, return_second, X)),
        (TypeError, "branches must be a sequence.*dict", lambda: sf.switch(0, {0: identity, 1: identity}, X)),
        (ValueError, "is a Ref", lambda: sf.fori_loop(0, 1, return_second, jax.new_ref(X))),
    ],
)
def test_other_invalid_arguments(error, message, call):
    with pytest.raises(error, match=f"(?s){message}"):
        call()


LOOPS = {
    "scan": lambda step, init: sf.scan(lambda state, _: (step(state), None), init, length=2),
    "while_loop": lambda step, init: sf.while_loop(lambda _: False, lambda state: step(state), init),
    "fori_loop": lambda step, init: sf.fori_loop(0, 2, lambda _, state: step(state), init),
}


def get_error_message(call, *args):
    with pytest.raises(TypeError) as caught:
        call(*args)
    return str(caught.value)


@pytest.mark.parametrize("name", LOOPS)
def test_every_mismatched_leaf_is_reported_with_both_types(name):
    init = {"opt": Adam([X, X, X]), "n": np.int32(0), "old": X, "lr": 1}
    step = lambda s: {"opt": Adam([X, X, X[:2]]), "n": s["n"] / 2, "new": X, "lr": 0.5}
    message = get_error_message(LOOPS[name], step, init)
    assert re.match(rf"{name}: .*<lambda> at {re.escape(__file__)}:\d+", message)
    assert "state['opt'].mu[2]: float32[3] (input) but float32[2] (output)" in message
    assert "state['n']: int32[] (input) but float32[] (output)" in message
    assert "missing keys ['old']; extra keys ['new']" in message
    assert "Revise" in message
    assert "mu[1]" not in message
    assert "state['lr']" not in message


@pytest.mark.parametrize("name", LOOPS)
def test_loops_are_checked_without_jit_too(name):
    def run_while_loop(step, init):
        return sf.while_loop(lambda _: True, lambda state: step(state), init)

    loop = run_while_loop if name == "while_loop" else LOOPS[name]
    with jax.disable_jit():
        assert "state['w']: float32[3] (input) but None" in get_error_message(loop, lambda _: {"w": None}, {"w": X})


def test_branch_error_names_both_functions():
    def wide(x):
        return {"y": x}

    class Narrow:
        def __call__(self, scale, x):
            return {"y": x[:2]}

    message = get_error_message(sf.cond, True, jax.jit(wide), functools.partial(Narrow(), 2), X)
    assert f"true_fun (wide at {__file__}:{wide.__code__.co_firstlineno})" in message
    assert f"false_fun (Narrow at {__file__}:{Narrow.__call__.__code__.co_firstlineno})" in message
    assert "result['y']: float32[3] (true_fun) but float32[2] (false_fun)" in message


def test_message_is_truncated_for_many_mismatches():
    init = {f"w{i}": X for i in range(2000)}
    for step in (lambda s: dict.fromkeys(s, 1.0), lambda s: {f"v{key}": s[key] for key in s}):
        message = get_error_message(LOOPS["scan"], step, init)
        assert len(message) < 2000
        assert "1990 more" in message


def test_concretization_error_names_the_users_argument():
    def update(_, state):
        return state if state["done"] else {"done": True}

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"(?s)update at .*fori_loop.*state\['done'\]"):
        sf.fori_loop(0, 2, update, {"done": False})


def test_traceback_hides_library_frames():
    def body(x):
        raise KeyError("user error")

    with pytest.raises(KeyError) as caught:
        sf.map(lambda x: sf.cond(True, body, body, x), X)
    frames = traceback.extract_tb(caught.tb)
    assert frames[-1].name == "body"
    assert not [frame for frame in frames if Path(sf.__file__).parent in Path(frame.filename).parents]


@pytest.mark.parametrize(("other", "hint"), [(jnp.ones(3), "Reshape"), (jnp.ones(2, int), "astype")])
def test_hint_matches_the_kind_of_mismatch(other, hint):
    with pytest.raises(TypeError) as error:
        sf.cond(True, lambda: jnp.ones(2, jnp.float32), lambda: other)
    assert [word for word in ("Reshape", "astype") if word in str(error.value)] == [hint]
