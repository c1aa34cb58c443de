"""The caches are bounded, and keep no user object alive."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagedflow as sf
from stagedflow._cache.bounded_cache import BoundedCache


class Model:
    def __init__(self):
        self.weights, self.table = jnp.ones(3), np.ones(3, np.float32)

    def step(self, x):
        return x * self.weights + self.table

    def step_with_callback(self, x):
        jax.debug.callback(self.log, x)
        return x

    def log(self, x):
        pass

    def step_with_custom_jvp(self, x):
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda primals, tangents: (primals[0], tangents[0] * len(self.table)))
        return f(x)


USAGES = {
    "stage": lambda f: sf.stage(f, np.ones(3)),
    "stage_branches": lambda f: sf.stage_branches([f, jnp.sin], np.ones(3)),
    "eager": lambda f: sf.map(f, np.ones((2, 3))),
    "traced": lambda f: jax.make_jaxpr(lambda x: sf.cond(True, f, jnp.sin, x))(np.ones(3)),
}


def find_leaked_objects(create_objects):
    """Call `create_objects`, which returns objects by name, and return the names of those that are not collected."""
    weak_references = {name: weakref.ref(value) for name, value in create_objects().items()}
    jax.effects_barrier()
    for _ in range(3):  # an entry evicted by one collection frees more objects for the next
        if any(ref() is not None for ref in weak_references.values()):
            gc.collect()
    return [name for name, ref in weak_references.items() if ref() is not None]


@pytest.mark.parametrize("method", ["step", "step_with_callback", "step_with_custom_jvp"])
@pytest.mark.parametrize("usage", USAGES)
def test_functions_objects_and_arrays_are_collected(usage, method):
    def create_objects():
        model = Model()
        function = lambda x: getattr(model, method)(x)
        for f in (function, function, getattr(model, method)):
            USAGES[usage](f)
        return {"function": function, "model": model, **vars(model)}

    assert find_leaked_objects(create_objects) == []


def test_static_operands_and_their_classes_are_collected():
    def create_objects():
        config = type("Config", (), {})()
        sf.fori_loop(0, 2, lambda _, s: (s[0], s[1] + 1), (config, 0))
        return {"config": config, "class": type(config)}

    assert find_leaked_objects(create_objects) == []


def test_array_is_collected_when_its_variable_is_rebound():
    weights = [jnp.ones(3)]
    body = lambda x: x * weights[0]

    def create_objects():
        sf.map(body, np.ones(2))
        return {"old": weights.pop()}

    assert find_leaked_objects(create_objects) == []


def test_long_lived_function_leaks_no_tracer():
    captured = []
    body = lambda _, x: x * captured[0]

    def power(w):
        captured.append(w)
        result = sf.fori_loop(0, 2, body, 1.0)
        captured.clear()
        return result

    with jax.checking_leaks():
        assert jax.jit(jax.grad(power))(3.0) == 6


def test_old_traces_are_evicted(monkeypatch):
    monkeypatch.setattr("stagedflow._cache.cache._trace_cache", BoundedCache("test", 16))
    f = lambda x: x
    jaxprs = [weakref.ref(sf.stage(f, np.zeros(size)).jaxpr) for size in range(64)]
    gc.collect()
    assert 0 < sum(ref() is not None for ref in jaxprs) <= 16


def test_cache_retains_recently_used_entries():
    cache = BoundedCache("test", 8)
    for key in range(100):
        cache.put(key, str(key))
        assert cache.get(0) == "0"
    assert len(cache.entries) <= 8
    assert (cache.get(1), cache.get(99)) == (None, "99")
