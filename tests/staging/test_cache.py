"""A trace is reused if and only if the state reachable from its function is unchanged."""

import collections
import contextvars
import dataclasses
import enum
import functools
import inspect
import os
import pathlib
import sys
import threading
import types
import typing
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagedflow as sf
from stagedflow._cache import cache, pure

SCALE = 2
settings = types.ModuleType("settings")


def get_global():
    return SCALE


def set_global(value):
    global SCALE
    SCALE = value


# Each `make_*_case` function returns a getter and a setter for one number.


def make_cell_case():
    k = 0

    def write(value):
        nonlocal k
        k = value

    return lambda: k, write


def make_default_case():
    read = lambda k=0: k
    return read, lambda value: setattr(read, "__defaults__", (value,))


def make_keyword_default_case():
    read = lambda *, k=0: k
    return read, lambda value: read.__kwdefaults__.update(k=value)


def make_function_attribute_case():
    read = lambda: read.k
    return read, lambda value: setattr(read, "k", value)


def make_global_case():
    return lambda: SCALE, set_global


def make_callee_global_case():
    return lambda: sum(get_global() for _ in range(1)), set_global


def make_globals_dict_case():
    return lambda: globals()["SCALE"], set_global


def make_sys_modules_case():
    return lambda: sys.modules[__name__].SCALE, set_global


def make_module_attribute_case():
    return lambda: settings.k, lambda value: setattr(settings, "k", value)


def make_environment_case():
    return lambda: int(os.environ["STAGEDFLOW_TEST"]), lambda value: os.environ.update(STAGEDFLOW_TEST=str(value))


def make_partial_keyword_case():
    read = functools.partial(lambda k: k)
    return read, lambda value: read.keywords.update(k=value)


def build_attribute_case(create):
    def case():
        holder = create()
        return lambda: holder.k, lambda value: setattr(holder, "k", value)

    case.__name__ = f"attribute_of_{create.__name__}"
    return case


class Slots:
    __slots__ = ("k",)


class Readable(typing.Protocol):
    def read(self): ...


class WithProtocol(Readable):
    __slots__ = ("k",)


class Color(enum.Enum):
    RED = 1


def get_enum_member():
    return Color.RED


def wrap_library_function():
    return functools.wraps(jnp.sin)(lambda: None)


def make_inherited_attribute_case():
    base = type("Base", (), {"read": lambda self: self.k})
    return type("Child", (base,), {})().read, lambda value: setattr(base, "k", value)


def make_replaced_method_case():
    cls = type("Model", (), {})
    model = cls()
    return lambda: model(), lambda value: setattr(cls, "__call__", lambda self: value)


def make_property_case():
    model = type("Model", (), {"k": property(lambda self: SCALE)})()
    return lambda: model.k, set_global


def build_item_case(create):
    def case():
        items = create([0])
        return lambda: items[0], lambda value: items.__setitem__(0, value)

    case.__name__ = f"item_of_{create.__name__}"
    return case


def make_nested_container_case():
    config = {"layers": ([{"k": 0}],)}
    return lambda: config["layers"][0][0]["k"], lambda value: config["layers"][0][0].update(k=value)


def make_long_list_case():
    items = [0] * 5000
    return lambda: items[-1], lambda value: items.__setitem__(-1, value)


def build_numpy_case(size, dtype):
    def case():
        array = np.zeros(size, dtype)
        return lambda: jnp.max(array), lambda value: array.__setitem__(-1, value)

    case.__name__ = f"numpy_constant_{size}_{dtype}"
    return case


def make_numpy_view_case():
    base = np.zeros(4, np.float32)
    view = base[::2]
    return lambda: jnp.max(view), base.fill


def make_jax_array_case():
    arrays = [None]
    return lambda: arrays[0].max(), lambda value: arrays.__setitem__(0, jnp.array([0, value]))


def make_ref_case():
    ref = jax.new_ref(0)
    return lambda: ref[()], lambda value: jax.ref.set(ref, (), value)


def make_context_variable_case():
    variable = contextvars.ContextVar("k")
    return lambda: variable.get(), variable.set


def make_memoized_case():
    read = functools.cache(lambda: SCALE)
    return read, lambda value: (set_global(value), read.cache_clear())


def make_custom_derivative_case():
    read, write = make_cell_case()
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (primals[0], tangents[0] * read()))
    return lambda: jax.grad(f)(1.0), write


def build_class_attribute_case(name):
    def case():
        cls = type("Model", (), {})
        return lambda: getattr(cls(), name), lambda value: setattr(cls, name, value)

    case.__name__ = f"class_attribute_{name}"
    return case


def make_docstring_case():
    cls = type("Model", (), {})
    return lambda: int(cls.__doc__), lambda value: setattr(cls, "__doc__", str(value))


def create_array_subclass():
    return np.ones(2).view(type("Tagged", (np.ndarray,), {}))


def create_scalar_subclass():
    return type("Tagged", (np.float64,), {})(1)


def create_jitted_function():
    return jax.jit(lambda: 0)


def make_view_base_case():
    view = np.zeros(4)[:2]
    return lambda: view.base[3], view.base.fill


def build_descriptor_case(decorate):
    def case():
        model = type("Model", (), {"read": decorate(lambda self, _=0: SCALE)})()
        return lambda: model.read(0), set_global

    case.__name__ = f"global_behind_{decorate.__name__}"
    return case


class BindingDescriptor:
    def __init__(self, f):
        self.f = f

    def __get__(self, owner, _):
        return functools.partial(self.f, owner)


def make_function_globals_case():
    return lambda: set_global.__globals__["SCALE"], set_global


def make_module_cell_case():
    module = types.ModuleType("local")
    return lambda: module.k, lambda value: setattr(module, "k", value)


def make_module_getattr_case():
    module = types.ModuleType("local")
    module.__getattr__ = lambda _: SCALE
    return lambda: module.k, set_global


def make_dict_subclass_case():
    items = type("OverridingDict", (dict,), {"values": lambda self: []})()
    return lambda: items["k"], lambda value: items.update(k=value)


def make_primitive_rule_case():
    primitive = jax.extend.core.Primitive("scaled")
    jax.interpreters.ad.primitive_jvps[primitive] = lambda xs, tangents: (xs[0], tangents[0] * SCALE)
    return lambda: jax.jvp(lambda x: primitive.bind(x), (1.0,), (1.0,))[1], set_global


def make_equinox_module_case():
    layers = [eqx.nn.Linear(1, 1, key=jax.random.key(0))]
    write = lambda value: layers.append(eqx.tree_at(lambda m: m.bias, layers[0], jnp.full(1, value, float)))
    return lambda: layers[-1](jnp.zeros(1))[0], write


CASES = [
    *map(build_class_attribute_case, ("_k", "_k_", "__k__", "__doc__")),
    *map(build_attribute_case, (create_array_subclass, create_scalar_subclass, create_jitted_function)),
    *map(build_descriptor_case, (functools.singledispatchmethod, functools.partialmethod, BindingDescriptor)),
    *(
        make_docstring_case,
        make_view_base_case,
        make_function_globals_case,
        make_module_cell_case,
        make_module_getattr_case,
    ),
    *(make_dict_subclass_case, make_equinox_module_case, make_primitive_rule_case),
    *(
        make_cell_case,
        make_default_case,
        make_keyword_default_case,
        make_function_attribute_case,
        make_partial_keyword_case,
        make_module_attribute_case,
        make_environment_case,
    ),
    *(make_global_case, make_callee_global_case, make_globals_dict_case, make_sys_modules_case),
    *map(build_attribute_case, (types.SimpleNamespace, Slots, threading.local, get_enum_member, wrap_library_function)),
    *map(build_attribute_case, (WithProtocol, mock.MagicMock)),
    *(
        make_inherited_attribute_case,
        make_replaced_method_case,
        make_property_case,
        make_nested_container_case,
        make_long_list_case,
    ),
    *map(build_item_case, (list, collections.deque, collections.UserList, bytearray, np.array)),
    *(build_numpy_case(size, dtype) for size in (3, 100_000) for dtype in ("float32", "float64")),
    *(
        make_numpy_view_case,
        make_jax_array_case,
        make_ref_case,
        make_context_variable_case,
        make_memoized_case,
        make_custom_derivative_case,
    ),
]


@pytest.mark.parametrize("case", CASES)
def test_mutation_invalidates_the_trace(case, monkeypatch):
    monkeypatch.setenv("STAGEDFLOW_TEST", "")
    read, write = case()
    body = lambda _, x: x * read()
    for value in (2, 3, 3, 2):
        write(value)
        assert sf.fori_loop(0, 1, body, 1.0) == value
        assert sf.stage(body, 0, 1.0)(0, 1.0) == value


@pytest.mark.parametrize(
    "read",
    [
        lambda path: jnp.load(path + ".npy"),
        lambda path: np.loadtxt(path),
        lambda path: np.fromfile(path, sep=" ")[0],
        lambda path: np.lib.format.open_memmap(path + ".npy", "r")[()],
        lambda path: float(pathlib.Path(path).read_text()),
    ],
)
def test_a_file_is_read_again(read, tmp_path):
    path = str(tmp_path / "gain")
    body = lambda _, x: x * read(path)
    for value in (2.0, 3.0):
        np.save(path, value), pathlib.Path(path).write_text(str(value))
        assert sf.fori_loop(0, 1, body, 1.0) == value


def test_allow_list_has_no_file_functions():
    def has_file_parameter(f):
        try:
            return not {"file", "fname", "filename", "path_or_file"}.isdisjoint(inspect.signature(f).parameters)
        except (TypeError, ValueError):
            return False

    members = [value for module in (jnp, np, jax, eqx) for value in vars(module).values() if callable(value)]
    assert len(file_functions := list(filter(has_file_parameter, members))) > 8
    assert not list(filter(pure.is_pure, file_functions))


def test_key_includes_config_that_jax_omits():
    size = lambda: jax.random.PRNGKey(0).size
    for name, word_count in (("threefry2x32", 2), ("rbg", 4)):
        with jax.default_prng_impl(name):
            assert sf.cond(True, size, size) == word_count


def test_copies_of_arrays_stay_within_the_budget():
    table = np.zeros(60_000, np.float32)
    f = lambda x: x + table
    for table[0] in range(50):
        sf.stage(f, 0.0)
    assert cache.MAX_BYTES / 2 < cache._trace_cache.nbytes <= cache.MAX_BYTES


def test_expensive_fingerprint_failure_backs_off(monkeypatch):
    items, fingerprint_spy = [*range(100), os.environ], mock.Mock(wraps=cache.ClosureFingerprint)
    f = lambda x: x + items[0]
    monkeypatch.setattr(cache, "ClosureFingerprint", fingerprint_spy)
    for items[0] in range(5):
        assert sf.stage(f, 1)(1) == 1 + items[0]
    assert fingerprint_spy.call_count == 1


@dataclasses.dataclass
class Damping:
    rate: float
    table: np.ndarray

    def __call__(self, x):
        return self.apply(x)

    def apply(self, x):
        return jnp.where(x > 0, x, Color.RED.value) * self.rate * np.pi + jnp.linalg.norm(self.table) + get_global()


DAMPING = Damping(0.5, np.ones(3))
NETWORK = eqx.nn.MLP("scalar", "scalar", 2, 1, key=jax.random.key(0))


@pytest.mark.parametrize(
    "f",
    [
        jnp.sin,
        lambda x: jax.nn.relu(x),
        jax.jit(lambda x: x * SCALE),
        DAMPING,
        jax.grad(jax.checkpoint(jnp.sin)),
        lambda x: NETWORK(x),
        eqx.filter_jit(lambda x: NETWORK(x)),
        functools.partial(Damping.apply, DAMPING),
    ],
    ids=type,
)
def test_an_unchanged_function_is_traced_once(f):
    assert sf.stage(f, 1.0).jaxpr is sf.stage(f, 2.0).jaxpr
    assert sf.stage(f, 1.0).jaxpr is not sf.stage(f, np.float32(1)).jaxpr


def test_an_unchanged_method_is_traced_once():
    first, second = DAMPING.apply, DAMPING.apply
    assert sf.stage(first, 1.0).jaxpr is sf.stage(second, 2.0).jaxpr


@pytest.mark.parametrize("values", [(1, 1.0, True), (0.0, -0.0), (np.float16(1), np.float32(1)), (0j, -0j)], ids=str)
def test_equal_values_with_different_bits_have_different_keys(values):
    for value in values:
        result = sf.cond(True, lambda: value, lambda: value)
        assert repr(np.asarray(result)) == repr(np.asarray(jnp.asarray(value)))


def test_a_function_with_a_python_side_effect_runs_on_every_call():
    calls = []

    def body(_, x):
        calls.append(1)
        return x + len(calls)

    assert [sf.fori_loop(0, 1, body, 0) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("draw", [lambda: np.random.random(), np.random.default_rng(0).random], ids=["global", "own"])
def test_random_samples_are_not_cached(draw):
    np.random.seed(0)
    body = lambda _, x: x + draw()
    assert len({float(sf.fori_loop(0, 1, body, 0.0)) for _ in range(3)}) == 3


def test_mutated_static_operand_invalidates_the_trace():
    config = Damping(1.0, np.zeros(1))
    read = lambda c, x: x * c.rate
    for config.rate in (2.0, 3.0):
        assert sf.cond(True, read, read, config, 1.0) == config.rate


def test_a_static_result_is_the_callers_own_object():
    for _ in range(2):
        config = types.SimpleNamespace(rate=1)
        assert sf.cond(True, lambda c: c, lambda c: c, config) is config


def test_rebinding_within_one_trace_invalidates_the_trace():
    def product(weights):
        body = lambda _, h: h * w
        h = 1.0
        for w in weights:  # noqa: B007
            h = sf.fori_loop(0, 1, body, h)
        return h

    assert jax.jit(jax.value_and_grad(product))([2.0, 3.0]) == (6, [3, 2])


def test_config_is_part_of_the_key():
    zeros = lambda: jnp.zeros(())
    assert sf.cond(True, zeros, zeros).dtype == np.float32
    with jax.enable_x64():
        assert sf.cond(True, zeros, zeros).dtype == np.float64
    broadcast = lambda: jnp.ones((2, 2)) + jnp.ones(2)
    sf.stage(broadcast)
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        sf.stage(broadcast)


@pytest.mark.devices
def test_mesh_and_axis_sizes_are_part_of_the_key():
    get_mesh_size = lambda: jax.sharding.get_abstract_mesh().size
    get_axis_size = lambda: jax.lax.axis_size("i")
    for size in (2, 4):
        with jax.set_mesh(jax.make_mesh((size,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
            assert sf.cond(True, get_mesh_size, get_mesh_size) == size
        assert jax.vmap(lambda: sf.cond(True, get_axis_size, get_axis_size), axis_name="i", axis_size=size)()[0] == size


def test_jax_clear_caches_clears_the_trace_cache():
    before = sf.stage(DAMPING, 1.0).jaxpr
    jax.clear_caches()
    assert sf.stage(DAMPING, 1.0).jaxpr is not before
