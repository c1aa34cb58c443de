"""Random call histories that test the caches: a body is called repeatedly while its closure is mutated."""

import dataclasses
import functools
import random
import types

import jax.numpy as jnp
import numpy as np
from jax import lax

import stagedflow as sf
from tests import references
from tests.campaign import Verdict

_CALL_COUNT = 6


@dataclasses.dataclass(frozen=True)
class History:
    seed: int


# Each of these stores a value, and returns a getter and a setter for it.
def _store_in_cell(value):
    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


def _store_in_global(value):
    scope = {"value": value}
    return eval("lambda: value", scope), functools.partial(scope.__setitem__, "value")


def _store_in_default(value):
    read = lambda value=value: value
    return read, lambda new: setattr(read, "__defaults__", (new,))


def _store_in_item(create_container, key, value):
    items = create_container()
    items[key] = value
    return lambda: items[key], functools.partial(items.__setitem__, key)


def _store_in_attribute(create_container, value):
    holder = create_container()
    holder.value = value
    return lambda: holder.value, functools.partial(setattr, holder, "value")


def _store_behind_method(value):
    holder = type("Holder", (), {"read": lambda self: self.value})()
    holder.value = value
    return holder.read, functools.partial(setattr, holder, "value")


def _store_in_partial(value):
    read = functools.partial(lambda value: value, value=value)
    return read, functools.partial(read.keywords.__setitem__, "value")


_STORE_FUNCTIONS = [
    *(_store_in_cell, _store_in_global, _store_in_default, _store_behind_method, _store_in_partial),
    functools.partial(_store_in_item, dict, "value"),
    functools.partial(_store_in_item, lambda: [0], 0),
    functools.partial(_store_in_attribute, types.SimpleNamespace),
    functools.partial(_store_in_attribute, lambda: type("Holder", (), {})),
    functools.partial(_store_in_attribute, lambda: type("Holder", (), {"__slots__": ["value"]})()),
    functools.partial(_store_in_attribute, lambda: types.ModuleType("settings")),
]
# Values that may replace each other, and how a body uses one.
_VALUES = [
    ([0.5, 2.0, -0.0, 0.0, 3], lambda x, a: x * a + jnp.copysign(1, a)),
    ([1, 2, 3], lambda x, n: jnp.sin(x) ** n),
    ([0, 1], lambda x, axis: jnp.sin(lax.cumsum(x, axis))),
    ([True, False], lambda x, flag: x.T if flag else x + 1),
    (["sin", "cos"], lambda x, name: {"sin": jnp.sin, "cos": jnp.cos}[name](x)),
    ([jnp.sin, jnp.tanh, lambda x: x / 2, lambda x: x / 3], lambda x, f: f(x)),
    ([np.float32([1, 2, 3]), np.float32([3, 1, 2]), np.float32([1, 2, 4])], lambda x, row: x * row),
]
_OPERATIONS = [
    lambda flow, f, x: flow.scan(lambda x, _: (f(x), 0), x, None, 3)[0],
    lambda flow, f, x: flow.fori_loop(0, 2, lambda _, x: f(x), x),
    lambda flow, f, x: flow.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1],
    lambda flow, f, x: flow.cond(x[0, 0] < 9, f, jnp.negative, x),
    lambda flow, f, x: flow.map(f, x[None])[0],
    lambda flow, f, x: sf.optimize(f)(x) if flow is sf else f(x),
]


def check(history):
    rng = random.Random(history.seed)
    (values, use), operation = rng.choice(_VALUES), rng.choice(_OPERATIONS)
    draw_value = lambda: np.copy(value) if isinstance(value := rng.choice(values), np.ndarray) else value
    read_value, write = rng.choice(_STORE_FUNCTIONS)(draw_value())
    read_getter, _ = rng.choice(_STORE_FUNCTIONS)([read_value])
    create_body = lambda: lambda x: use(x, read_getter()[0]())
    body, x = create_body(), jnp.arange(9.0).reshape(3, 3) / 9
    for call in range(_CALL_COUNT):
        actual, expected = (operation(flow, body, x) for flow in (sf, references))
        if not np.allclose(actual, expected, 1e-4, 1e-5):
            return Verdict("wrong value", f"call {call} has {actual[0]}, expected {expected[0]}")
        if isinstance(read_value(), np.ndarray) and rng.random() < 0.5:
            read_value()[...] = draw_value()
        else:
            write(draw_value())
        body = create_body() if rng.random() < 0.3 else body
    return Verdict("agrees with Python", coverage=("(call history)",))
