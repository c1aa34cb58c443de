"""Programs that lax accepts return the same values and types with stagedflow."""

import collections
import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import stagedflow as sf

X = np.array([0.5, -1.0, 2.0], np.float32)
GRID = np.cos(np.arange(15, dtype=np.float32)).reshape(5, 3)
A = np.array([[3, 1, 0], [0, 2, 1], [1, 0, 4]], np.float32)
Phase = enum.IntEnum("Phase", "START END")
Pair = collections.namedtuple("Pair", "a b")


def accumulate(carry, x):
    return carry + x.sum(), carry * x


def add_index(i, x):
    return x + i


def bisect(f, x):
    def halve(_, bounds):
        middle = bounds.mean()
        return jnp.where(f(middle) > 0, bounds.at[1].set(middle), bounds.at[0].set(middle))

    return lax.fori_loop(0, 20, halve, jnp.array([x, 4.0])).mean()


def find_root(flow, a):
    def compute_residual(x):
        return x * x - a

    def solve_with_aux(f, x):
        return bisect(f, x), {"steps": 20.0}

    def solve_tangent(g, y):
        return y / g(1.0)

    return flow.custom_root(compute_residual, 0.0, solve_with_aux, solve_tangent, True)


def solve_linear(flow, a, **options):
    def make_solver(matrix):
        return lambda _, b: (jnp.linalg.solve(matrix, b), 7)

    return flow.custom_linear_solve(lambda x: a @ x, X, make_solver(a), make_solver(a.T), has_aux=True, **options)


def with_ref(function):
    def program(flow):
        ref = jax.new_ref(jnp.asarray(X))
        return function(flow, ref), ref[...]

    return program


def increment_ref(ref):
    ref[...] += 1


def run_checked_division(flow):
    error, result = checkify.checkify(lambda: flow.map(lambda x: 1 / x, X - 2), checkify.div_checks)()
    return result, jax.tree.leaves(error._pred)


def sum_indices_with_traced_bounds(flow):
    @jax.jit
    def sum_indices(lower, upper):
        return flow.fori_loop(lower, upper, add_index, 0)

    all_bounds = (1, 4), (np.int8(1), np.int8(4)), (np.int32(1), 4), (1, np.int32(4)), (np.uint8(1), np.uint8(4))
    return [sum_indices(*bounds) for bounds in all_bounds]


def differentiate_with_integer_carry(flow):
    def step(i, state):
        return state[0] * state[1], state[1] + i

    def run_loop(state):
        return flow.fori_loop(0, 2, step, state)[0]

    return jax.grad(run_loop, allow_int=True)((1.0, 2))[0]


def transpose_cond(flow):
    def scale(x):
        return flow.cond(True, lambda: 2 * x, lambda: -x)

    return jax.linear_transpose(scale, 1.0)(1.0)


def vmap_collective(flow):
    def add_total(_, x):
        return x + lax.psum(x, "i")

    return jax.vmap(lambda x: flow.fori_loop(0, 2, add_total, x), axis_name="i")(X)


PROGRAMS = {
    "cond of literals": lambda flow: flow.cond(True, lambda: (1, 2.0, True, 1j), lambda: (0, 0.0, False, 0j)),
    "cond weak then strong": lambda flow: flow.cond(True, lambda: 1.0, lambda: X[0]),
    "cond strong then weak": lambda flow: flow.cond(True, lambda: X[0], lambda: 1.0),
    "cond on numbers": lambda flow: [flow.cond(p, jnp.sin, jnp.cos, X) for p in (0, 2, 0.5, np.nan, jnp.uint8(0))],
    "cond with keyword operand": lambda flow: flow.cond(False, jnp.sin, jnp.cos, operand=X),
    "cond with an operand each": lambda flow: flow.cond(False, 1.0, jnp.sin, 2.0, jnp.cos),
    "cond forwards values": lambda flow: flow.cond(True, lambda *a: a, lambda *a: a, 1, X, np.float64(2), None),
    "cond with empty input": lambda flow: flow.cond(True, lambda: None, lambda: None),
    "cond with a callable node": lambda flow: flow.cond(
        True, lambda f: f(1.0), lambda f: f(2.0), jax.tree_util.Partial(jnp.add, X)
    ),
    "cond with an IntEnum": lambda flow: flow.cond(False, lambda: Phase.START, lambda: Phase.END),
    "cond with a Ref": with_ref(lambda flow, ref: flow.cond(True, increment_ref, lambda _: None, ref)),
    "switch clamps": lambda flow: [flow.switch(i, (jnp.sin, jnp.cos, jnp.abs), X) for i in (-1, 1, jnp.int8(9))],
    "switch weak and strong": lambda flow: flow.switch(0, [lambda: (1.0, X[0]), lambda: (X[0], 1.0)]),
    "switch of one branch": lambda flow: flow.switch(3, [jnp.sin], operand=X),
    "switch on an IntEnum": lambda flow: flow.switch(Phase.START, [jnp.sin, jnp.cos], X),
    "scan": lambda flow: flow.scan(accumulate, 0.0, GRID, 5, True, 2),
    "scan with keywords": lambda flow: flow.scan(f=accumulate, init=0, xs=GRID, unroll=True, _split_transpose=True),
    "scan with unroll 0": lambda flow: flow.scan(accumulate, 0.0, GRID, unroll=0),
    "scan of no steps": lambda flow: flow.scan(accumulate, 0, GRID[:0]),
    "scan of no steps, unrolled": lambda flow: flow.scan(accumulate, 0.0, GRID[:0], unroll=True),
    "scan with only a length": lambda flow: flow.scan(lambda c, _: (c + 1, (c, 1.0)), 0, length=np.int64(3)),
    "scan forwards values": lambda flow: flow.scan(lambda c, x: (c, x), 1.0, np.arange(3)),
    "scan with a strong carry made weak": lambda flow: flow.scan(lambda c, _: (1.0, c), X[0], length=2),
    "scan with weak int carry and float32 body": lambda flow: flow.scan(lambda c, x: (c + 0.5, c), 0, X),
    "scan of one step to a constant": lambda flow: jax.jit(lambda x: flow.scan(lambda *_: (1.0, None), x, length=1))(
        0.0
    ),
    "scan of keys": lambda flow: flow.scan(lambda k, _: tuple(jax.random.split(k)), jax.random.key(0), length=2),
    "scan over a Ref": with_ref(lambda flow, ref: flow.scan(lambda c, x: (c + x[...], increment_ref(x)), 0.0, ref)),
    "while": lambda flow: flow.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * X[0], s[2]), (0, 1.0, 2)),
    "while with keywords": lambda flow: flow.while_loop(
        cond_fun=lambda _: False, body_fun=lambda x: x + X[0], init_val=0
    ),
    "while with empty input": lambda flow: flow.while_loop(lambda _: False, lambda x: x, ()),
    "while with a Ref": with_ref(
        lambda flow, ref: flow.while_loop(lambda i: i < 3, lambda i: (increment_ref(ref), i + 1)[1], 0)
    ),
    "fori": lambda flow: flow.fori_loop(lower=1, upper=4, body_fun=add_index, init_val=0, unroll=2),
    "fori with reversed bounds": lambda flow: flow.fori_loop(4, 1, add_index, 0.0),
    "fori counter with static bounds": lambda flow: flow.fori_loop(np.int8(1), np.int8(4), add_index, 0),
    "fori counter with traced bounds": sum_indices_with_traced_bounds,
    "fori counter with one traced bound": lambda flow: jax.jit(lambda n: flow.fori_loop(1, n, add_index, 0))(
        np.int16(4)
    ),
    "fori counter with a typed lower bound": lambda flow: jax.jit(
        lambda n: flow.fori_loop(np.int32(1), n, add_index, 0)
    )(np.int32(4)),
    "fori with whole floats": lambda flow: flow.fori_loop(0.0, 3.0, add_index, 0),
    "map": lambda flow: [flow.map(lambda x: (x.sum(), 1), GRID, batch_size=size) for size in (None, 0, 2, 5, 9)],
    "map with empty input": lambda flow: flow.map(jnp.sin, GRID[:0], batch_size=2),
    "map over a list": lambda flow: flow.map(sum, [X, X]),
    "associative_scan": lambda flow: [
        flow.associative_scan(jnp.add, GRID, True, 1),
        flow.associative_scan(jnp.add, X[:1]),
    ],
    "associative_scan on the last axis": lambda flow: flow.associative_scan(jnp.maximum, elems=GRID, axis=-1),
    "associative_scan of a namedtuple": lambda flow: flow.associative_scan(
        lambda p, q: (p.a * q.a, p.b + q.b), Pair(X, X)
    ),
    "custom_root": lambda flow: (find_root(flow, X[2]), jax.grad(lambda a: find_root(flow, a)[0])(X[2])),
    "associative_scan of weak values": lambda flow: [
        flow.associative_scan(lax.max, jnp.full(n, 1.0)) for n in (1, 2, 17)
    ],
    "custom_linear_solve": lambda flow: (solve_linear(flow, A), jax.grad(lambda a: solve_linear(flow, a)[0].sum())(A)),
    "symmetric custom_linear_solve": lambda flow: jax.grad(
        lambda a: solve_linear(flow, a + a.T, symmetric=True)[0].sum()
    )(A),
    "grad with integers": differentiate_with_integer_carry,
    "linear_transpose": transpose_cond,
    "collective in vmap": vmap_collective,
    "checkify": run_checked_division,
    "compile-time evaluation": lambda flow: float(jax.ensure_compile_time_eval()(flow.fori_loop)(0, 3, add_index, 0.5)),
}


def get_type_info(leaf):
    aval = jax.typeof(leaf)
    return aval.shape, aval.dtype, aval.weak_type, aval.sharding.spec


def assert_same_values_and_types(actual, expected, get_type_info=get_type_info):
    assert jax.tree.map(get_type_info, actual) == jax.tree.map(get_type_info, expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(jax.typeof(a).dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_values_and_types(name):
    program = PROGRAMS[name]
    expected = program(lax)
    assert_same_values_and_types(program(sf), expected)
    get_output_types = lambda flow: jax.make_jaxpr(lambda: program(flow))().out_avals
    assert get_output_types(sf) == get_output_types(lax)
    with sf.plain():
        assert get_output_types(sf) == get_output_types(lax)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in PROGRAMS
        if name.startswith(("cond", "switch", "scan", "while", "fori")) and name != "scan over a Ref"
    ],
)
def test_same_values_without_jit(name):
    with jax.disable_jit():
        actual = PROGRAMS[name](sf)
    assert_same_values_and_types(actual, PROGRAMS[name](sf), jnp.shape)


def test_bodies_see_concrete_values_without_jit():
    recorded = []

    def record_value(x):
        recorded.append(int(x))
        return x + 1

    with jax.disable_jit():
        sf.cond(True, record_value, abs, 0)
        sf.switch(1, [abs, record_value], 1)
        sf.scan(lambda c, _: (record_value(c), None), 2, length=1)
        sf.while_loop(lambda x: x < 4, record_value, 3)
        sf.fori_loop(0, 1, lambda _, x: record_value(x), 4)
        sf.map(record_value, np.array([5]))
        assert jax.vmap(lambda n: sf.while_loop(lambda x: x < n, lambda x: x + 1, 0))(np.arange(2)).tolist() == [0, 1]
    assert recorded == [0, 1, 2, 3, 4, 5]


def test_view_of_a_ref_is_an_operand():
    @jax.jit
    def increment_element(i):
        ref = jax.new_ref(jnp.zeros(3))
        sf.cond(True, increment_ref, lambda _: None, ref.at[i])
        return ref[...]

    assert increment_element(1).tolist() == [0, 1, 0]


def run_nested(flow, x):
    def step(carry, row):
        return flow.cond(row.sum() > 0, jnp.add, jnp.subtract, carry, row), carry

    carry, ys = flow.scan(step, x[0], x)
    return flow.while_loop(lambda c: c.sum() < 9, lambda c: c + 1, carry), flow.map(jnp.sin, ys)


def test_plain_stages_only_lax_primitives():
    get_primitive_names = lambda flow: [
        eqn.primitive.name for eqn in jax.make_jaxpr(lambda x: run_nested(flow, x))(GRID).eqns
    ]
    with sf.plain():
        assert get_primitive_names(sf) == get_primitive_names(lax)
        assert "region" not in str(jax.make_jaxpr(lambda x: run_nested(sf, x))(GRID))
        assert_same_values_and_types(run_nested(sf, GRID), run_nested(lax, GRID))
    assert "region" in get_primitive_names(sf)


def test_64_bit_types():
    with jax.enable_x64():
        for name in ("scan", "fori", "while", "switch clamps", "fori counter with one traced bound"):
            assert_same_values_and_types(PROGRAMS[name](sf), PROGRAMS[name](lax))


@pytest.mark.devices
def test_explicit_sharding():
    with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(GRID[:4, :2], jax.P(None, "d"))
        assert_same_values_and_types(run_nested(sf, x), run_nested(lax, x))
        assert_same_values_and_types(*(jax.jit(lambda x: flow.map(jnp.sin, x, batch_size=3))(x) for flow in (sf, lax)))
        assert_same_values_and_types(sf.map(jnp.sin, x.T, batch_size=0), lax.map(jnp.sin, x.T, batch_size=0))
        with pytest.raises(ValueError, match="replicated"):
            sf.scan(accumulate, 0.0, x.T)


SYMBOLIC_PROGRAMS = {
    "nested": run_nested,
    "length": lambda flow, x: flow.scan(lambda c, _: (c + x.shape[0], c), 0, length=x.shape[0]),
    "bound": lambda flow, x: flow.fori_loop(0, x.shape[0], lambda i, c: c + i, x[0]),
    "operand": lambda flow, x: flow.cond(x[0, 0] > 0, lambda n: n + 1, lambda n: n, x.shape[0]),
    "index": lambda flow, x: flow.switch(x.shape[0] - 4, [jnp.sin, jnp.cos], x),
    "predicate": lambda flow, x: flow.cond(x.shape[0] % 2, jnp.sin, jnp.cos, x),
    "carry": lambda flow, x: flow.while_loop(lambda n: n > 3, lambda n: n - 2, x.shape[0]),
}


@pytest.mark.parametrize("name", SYMBOLIC_PROGRAMS)
def test_symbolic_shapes(name):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: SYMBOLIC_PROGRAMS[name](sf, x)))(spec)
    assert_same_values_and_types(exported.call(GRID), SYMBOLIC_PROGRAMS[name](lax, GRID), jnp.shape)
