"""Python literals are promoted to the dtype that they are combined with, and never overflow."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagedflow as sf

BYTES = np.arange(3, dtype=np.uint8)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return lambda f, *args: (jax.jit(f) if request.param == "jit" else f)(*args)


@pytest.mark.parametrize(
    ("literal", "dtype"), [(1, "uint8"), (1, "float32"), (0.5, "bfloat16"), (1, "complex64"), (-np.inf, "float16")]
)
def test_literal_takes_the_type_of_the_other_branch(literal, dtype):
    typed = lambda: jnp.zeros((), dtype)
    for result in (sf.cond(True, lambda: literal, typed), sf.switch(1, [typed, lambda: literal, lambda: 0])):
        assert (result, result.dtype, result.weak_type) == (literal, jnp.dtype(dtype), False)


def test_literals_of_two_kinds_stay_weak():
    result = sf.cond(True, lambda: 1, lambda: 2.5)
    assert (result, result.dtype, result.weak_type) == (1, np.float32, True)


@pytest.mark.parametrize("context", [contextlib.nullcontext, jax.disable_jit])
def test_carry_types_reach_a_fixed_point(context):
    shift = lambda c, x: ((x, *c[:-1]), None)
    with context():
        carry, _ = sf.scan(shift, (0, 0, 0, 0), np.arange(5, dtype=np.float16))
    assert [(c, c.dtype) for c in carry] == [(value, np.float16) for value in (4, 3, 2, 1)]


@pytest.mark.parametrize("context", [contextlib.nullcontext, jax.disable_jit])
def test_literal_that_a_body_returns_takes_the_type_of_the_carry(context):
    with context():
        result = sf.while_loop(lambda x: x > 0, lambda _: 0, np.float16(3))
    assert (result, result.dtype) == (0, np.float16)


def test_predicate_sees_the_promoted_carry():
    assert sf.while_loop(lambda x: x < 1, lambda x: x + 0.25, 0) == 1


def test_literals_are_promoted_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        assert sf.scan(lambda c, x: (c + x, None), 0, BYTES)[0].dtype == np.uint8


OUT_OF_RANGE_CALLS = {
    "branch": lambda: sf.cond(True, lambda: 256, lambda: BYTES[0]),
    "operand": lambda: sf.cond(True, lambda x: x, lambda _: BYTES[0], -1),
    "init": lambda: sf.scan(lambda c, x: (x, c), 300, BYTES),
    "returned": lambda: sf.fori_loop(0, 1, lambda *_: -1, BYTES[0]),
    "float": lambda: sf.cond(True, lambda: 1e6, lambda: np.float16(0)),
}


@pytest.mark.parametrize("case", OUT_OF_RANGE_CALLS)
def test_out_of_range_literal_is_rejected(case, run):
    with pytest.raises(TypeError, match=r"does not fit.*(uint8|float16)"):
        run(OUT_OF_RANGE_CALLS[case])


def test_literal_is_checked_again_when_the_trace_is_cached():
    swap = lambda c, x: (x, c)
    assert sf.scan(swap, 255, BYTES)[1][0] == 255
    with pytest.raises(TypeError, match="256"):
        sf.scan(swap, 256, BYTES)


@pytest.mark.parametrize(("literal", "other"), [(0.5, np.int32(1)), (1j, np.float32(1)), (1, np.True_), (True, 1.0)])
def test_literal_does_not_take_a_type_of_a_lower_kind(literal, other):
    with pytest.raises(TypeError, match="equal"):
        sf.cond(True, lambda: literal, lambda: other)


@pytest.mark.parametrize(
    ("lower", "upper"),
    [
        *((np.int8(0), 300), (-200, np.int8(100)), (np.int8(-100), np.int8(100)), (np.uint8(5), -1)),
        *((-2, np.uint8(3)), (np.uint32(2**31 - 1), np.uint32(2**31 + 2)), (np.int32(2**31 - 3), 2**31 - 1)),
    ],
    ids=str,
)
def test_bounds_do_not_overflow(lower, upper):
    def count_steps(lower, upper):
        return sf.fori_loop(lower, upper, lambda _, n: n + 1, 0)

    static_indices = [i for i, bound in enumerate((lower, upper)) if type(bound) is int]
    expected = max(int(upper) - int(lower), 0)
    assert count_steps(lower, upper) == jax.jit(count_steps, static_argnums=static_indices)(lower, upper) == expected


def test_widened_counter_does_not_widen_the_carry():
    total = jax.jit(lambda lower, upper: sf.fori_loop(lower, upper, jnp.add, np.int8(0)))(np.int8(1), 4)
    assert (total, total.dtype) == (6, np.int8)


def test_unrepresentable_bounds_are_rejected():
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        sf.fori_loop(2**40, 2**40 + 2, lambda _, n: n, 0)


@pytest.mark.parametrize(("index", "expected"), [(np.uint32(2**31), 199), (np.int8(127), 127), (np.int8(-128), 0)])
def test_switch_index_is_clamped_in_its_own_type(index, expected):
    branches = [lambda: 0] * 127 + [lambda: 127] * 72 + [lambda: 199]
    assert jax.eval_shape(lambda i: sf.switch(i, branches), index).shape == ()
    assert sf.switch(jnp.asarray(index), branches) == expected


def test_python_and_numpy_selectors_are_not_narrowed(run):
    one, two = (lambda: 1), (lambda: 2)
    choices = lambda: (
        *(sf.switch(index, [one, two]) for index in (2**40, np.int64(2**32), -(2**40) + 1)),
        *(sf.cond(pred, one, two) for pred in (2**32, 1e-60, np.int64(2**32))),
    )
    assert run(choices) == (2, 2, 1, 1, 1, 1)


@pytest.mark.devices
def test_zeros_carry_and_branch_work_in_shard_map():
    def total(x):
        summed = sf.scan(lambda c, v: ((c[0] + v, c[0]), None), (jnp.zeros(1), jnp.zeros(1)), x)[0][0]
        summed = sf.while_loop(lambda c: c[0] < 1, lambda c: c + summed, jnp.zeros(1))
        return sf.cond(summed[0] > 2, lambda: summed, lambda: jnp.zeros(1))

    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.jit(jax.shard_map(total, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")))
    assert sharded(np.arange(4.0)).tolist() == [0, 5]


def test_linear_solve_accepts_an_integer_right_hand_side():
    def solve(a):
        return sf.custom_linear_solve(lambda x: a * x, np.array([1, 2]), lambda _, b: b / a, symmetric=True)

    assert jax.jit(solve)(2.0).tolist() == [0.5, 1]
    assert jax.grad(lambda a: solve(a).sum())(2.0) == -0.75
