"""Every primitive of JAX's in a scan, a while loop and a vmapped branch, against lax, in each family of types."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

import stagedflow as sf
from stagedflow._compat.parameters import find_unknown_parameters
from stagedflow._ir import walk
from stagedflow._ir.trait_table import TABLE
from tests.differential.tuning import override_thresholds
from tests.ir import primitive_cases as table

STEPS = 8
TAKEN = np.arange(STEPS) % 3 == 1
TYPED = table.SIMPLE | table.OTHERS
KEY_CASE_NAMES = (
    "eq ne rev select_n data_movement split_and_stack name indexed_reads "
    "dynamic_update_slice set calls scan while cond device_put"
)
# A type, and the cases that share a program. Those that reject the type are omitted.
GROUPS = {
    "float32": ("float32", table.SIMPLE),
    "float32, library calls": ("float32", table.OTHERS | table.FLOATS_ONLY | table.FLOAT32),
    "float32, cross-element": ("float32", table.CROSS_ELEMENT),
    "float32, unbatched": ("float32", table.UNBATCHED),
    "bfloat16": ("bfloat16", TYPED | table.FLOATS_ONLY),
    "complex64": ("complex64", TYPED),
    "int32": ("int32", TYPED),
    "uint8": ("uint8", table.SIMPLE),
    "bool": ("bool", TYPED),
    "key": ("key", {name: TYPED[name] for name in KEY_CASE_NAMES.split()} | table.KEYS),
}


def create_matrices(dtype):
    if dtype == "key":
        return jax.random.split(jax.random.key(0), (STEPS, 4, 4))
    real, imaginary = np.random.default_rng(0).uniform(0.1, 0.9, (2, STEPS, 4, 4))
    values = {"complex64": real + 1j * imaginary, "int32": 12 * real - 6, "uint8": 7 * real + 1, "bool": real > 0.5}
    return jnp.asarray(values.get(dtype, real), dtype)


def flatten_to_floats(results):
    leaves = [jax.random.key_data(y) % 1000 if "key" in str(y.dtype) else y for y in jax.tree.leaves(results)]
    parts = [part for y in leaves for part in ((y.real, y.imag) if y.dtype.kind == "c" else (y,))]
    return jnp.concatenate([part.astype(np.float32).ravel() for part in parts])


@functools.cache
def trace_cases(group):
    """Return the jaxpr of each case that accepts the type of `group`."""
    (dtype, cases), jaxprs = GROUPS[group], {}
    x = create_matrices(dtype)[0]
    for name, function in cases.items():
        try:
            jaxprs[name] = jax.make_jaxpr(lambda x: flatten_to_floats(function(x)))(x)
        except (TypeError, ValueError, NotImplementedError, AttributeError, AssertionError):
            assert dtype != "float32" or name in table.SIMPLE, name
    return jaxprs


def call_in_scan(module, function, xs):
    """`function` could move to the prologue or the epilogue."""
    return module.scan(lambda count, x: (count + 1, function(x)), 0, xs)[1]


def call_in_while_loop(module, function, xs):
    """`function` could be hoisted."""
    x = xs[0]

    def step(state):
        return state[0] + 1, state[1] + function(x)

    return module.while_loop(lambda state: state[0] < 2, step, (0, jnp.zeros(jax.eval_shape(function, x).shape)))[1]


def call_in_vmapped_branch(module, function, xs):
    """The inactive batch elements could be dropped."""

    def create_zeros(x):
        return jnp.zeros(jax.eval_shape(function, x).shape)

    return jax.vmap(lambda predicate, x: module.cond(predicate, function, create_zeros, x))(TAKEN, xs)


@pytest.mark.parametrize(
    "group", [pytest.param(name, marks=[pytest.mark.any_jax] * (name != "float32")) for name in GROUPS]
)
def test_against_lax(group):
    jaxprs, xs = trace_cases(group), create_matrices(GROUPS[group][0])

    @jax.jit
    def run_cases(x):
        return jnp.concatenate([jax.extend.core.jaxpr_as_fun(jaxpr)(x)[0] for jaxpr in jaxprs.values()])

    def run_programs(module, programs):
        return jax.jit(lambda xs: [program(module, run_cases, xs) for program in programs])(xs)

    programs = [call_in_scan, call_in_while_loop, call_in_vmapped_branch][: 2 if "unbatched" in group else 3]
    with override_thresholds(
        [("block_steps", 100), ("element_cost", 0.1)]
    ):  # so that passes and rules apply wherever they are legal
        actual = run_programs(sf, programs)
    if "cross-element" in group:
        expected = run_programs(lax, programs)
    else:  # lax's other results follow from this one, and take as long to compile
        (rows,) = run_programs(lax, [call_in_scan])
        expected = (rows, 2 * rows[0], np.where(TAKEN[:, None], rows, 0))[: len(programs)]
    names = np.repeat(list(jaxprs), [jaxpr.out_avals[0].size for jaxpr in jaxprs.values()])
    tolerance = 2e-2 if group == "bfloat16" else 1e-4
    for program, actual_result, expected_result in zip(programs, actual, expected, strict=True):
        is_close = (
            np.isclose(actual_result, expected_result, tolerance, tolerance, equal_nan=True)
            .reshape(-1, len(names))
            .all(0)
        )
        assert not set(names[~is_close]), program.__name__


def test_every_primitive_is_swept_or_has_a_reason():
    """Pallas and the experimental packages have compilers and interpreters of their own."""

    def is_core(name):
        return name.startswith("jax._src.") and not any(word in name for word in ("pallas", "tpu", "test"))

    modules = [module for name, module in list(sys.modules.items()) if is_core(name)]
    registered = {value.name for module in modules for value in vars(module).values() if isinstance(value, Primitive)}
    jaxprs = [jaxpr for group in GROUPS for jaxpr in trace_cases(group).values()]
    swept = {eqn.primitive.name for jaxpr in jaxprs for eqn in walk.walk(jaxpr)}
    assert len(registered) > 250
    assert registered - swept - set(table.NOT_SWEPT) == set()


def test_every_parameter_is_known():
    """Otherwise the primitive would silently keep its loops out of kernels."""
    eqns = [eqn for group in GROUPS for jaxpr in trace_cases(group).values() for eqn in walk.walk(jaxpr)]
    listed = [eqn for eqn in eqns if eqn.primitive.name in TABLE]
    unknown = {
        (str(eqn.primitive), key) for eqn in listed for key in find_unknown_parameters(eqn.primitive, eqn.params)
    }
    assert listed and not unknown
