"""A program that runs only a few steps of another, and arguments for it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Aval, Eqn, Jaxpr
from stagedflow._cost.trip_counts import estimate_trip_count
from stagedflow._ir import dataflow, walk
from stagedflow._ir.batched_program import BatchAxes, BatchedProgram, locate_axes
from stagedflow._ir.graph import get_def_use_graph
from stagedflow._ir.lists import split_list
from stagedflow._ir.views import Scan, While, as_arrays, view

MAX_STEPS = 32


def _run_capped_while(loop: While, step_count: int, ignores_predicate: bool) -> list[Array]:
    def should_continue(count: Array, *carry: Array) -> Array:
        predicate = jaxprs.run(loop.cond, *as_arrays(loop.cond_consts), *carry)[0]
        # Every square passes this test, but no compiler knows that, so the predicate is still computed.
        return (count < step_count) & (predicate | (count * count % 4 < 2) if ignores_predicate else predicate)

    step = lambda count, *carry: [count + 1, *_run_capped(loop.body, *as_arrays(loop.consts), *carry)]
    return While.trace(should_continue, step, [jnp.int32(0), *as_arrays(loop.carry)]).bind()[1:]


def _cap_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
    if isinstance(operation := view(eqn, inputs), While):
        return _run_capped_while(operation, MAX_STEPS, ignores_predicate=False)
    return None if operation is None else operation.map_bodies(_run_capped).bind()


def _run_capped(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """Generated arguments may never end a while loop."""
    return walk.evaluate(jaxpr, args, _cap_equation)


def shorten_program(program: BatchedProgram) -> BatchedProgram:
    """Each outermost loop runs at most `MAX_STEPS` steps, and the xs and ys that only it uses are that long."""
    jaxpr, graph = program.jaxpr, get_def_use_graph(program.jaxpr)
    scans = {eqn: scan for eqn in jaxpr.eqns if isinstance(scan := view(eqn), Scan) and scan.length > MAX_STEPS}
    short_inputs = {
        x
        for eqn, scan in scans.items()
        for x in dataflow.filter_variables(eqn.invars[len(scan.consts) + len(scan.carry) :])
        if graph.get_sole_user(x) is eqn
    }
    read_vars = set(dataflow.filter_variables([x for eqn in jaxpr.eqns for x in eqn.invars]))

    def shorten_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        if isinstance(loop := view(eqn, inputs), While):
            return _run_capped_while(loop, min(MAX_STEPS, int(estimate_trip_count(eqn))), ignores_predicate=True)
        if eqn not in scans:
            return _cap_equation(eqn, inputs)
        assert isinstance(loop, Scan)
        step = lambda carry, xs: split_list(_run_capped(loop.body, *as_arrays(loop.consts), *carry, *xs), len(carry))
        results = Scan.trace(
            step, loop.carry, [x[:MAX_STEPS] for x in as_arrays(loop.xs)], MAX_STEPS, loop.reverse
        ).bind()
        is_read = [i >= len(loop.carry) and y in read_vars for i, y in enumerate(eqn.outvars)]
        return [y[jnp.arange(loop.length) % MAX_STEPS] if flag else y for y, flag in zip(results, is_read, strict=True)]

    shorten_type = lambda x: get_array_type(x).update(shape=(MAX_STEPS, *get_array_type(x).shape[1:]))
    avals = [shorten_type(x) if x in short_inputs else x.aval for x in jaxpr.invars]
    shortened = jaxprs.trace_closed(lambda *args: walk.evaluate(jaxpr, args, shorten_equation), avals)
    fraction = MAX_STEPS / max([MAX_STEPS, *(scan.length for scan in scans.values())])
    return dataclasses.replace(program, jaxpr=shortened, kernel_seconds=fraction * program.kernel_seconds)


def get_batched_types(
    avals: Sequence[Aval], batch_axes: Sequence[BatchAxes], sizes: Sequence[int]
) -> list[ShapedArray]:
    types = []
    for aval, axes in zip(avals, batch_axes, strict=True):
        assert isinstance(aval, ShapedArray)
        batch_positions, element_positions = locate_axes(axes, aval.ndim)
        extents = dict(zip((*batch_positions, *element_positions), (*sizes, *aval.shape), strict=True))
        types.append(ShapedArray(tuple(extents[i] for i in range(len(extents) - (None in extents))), aval.dtype))
    return types


def create_batched_function(program: BatchedProgram) -> Callable[..., Sequence[Array]]:
    function: Callable[..., Sequence[Array]] = functools.partial(jaxprs.run, program.jaxpr)
    for level in reversed(range(len(program.sizes))):
        in_axes, out_axes = ([axes[level] for axes in side] for side in (program.operands, program.results))
        function = jax.vmap(function, tuple(in_axes), out_axes, axis_size=program.sizes[level])
    return function


def generate_argument(aval: ShapedArray, seed: int, noise: float = 0) -> Array | np.ndarray:
    """Vectors are positive, and matrices contract, so that few programs give NaNs. `noise` is a relative error."""
    generator = np.random.default_rng(seed)
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(seed, dtype=aval.dtype), aval.shape)
    if not jnp.issubdtype(aval.dtype, np.inexact):
        return generator.integers(0, 2 if aval.dtype == bool else 8, aval.shape).astype(aval.dtype)
    numbers = 0.1 + 0.9 * generator.random(aval.shape, np.float32)
    numbers = numbers / math.sqrt(math.prod(aval.shape[-2:]) or 1) if aval.ndim > 1 else numbers
    return np.asarray(
        numbers * (1 + noise * generator.random(aval.shape, np.float32)) if noise else numbers, aval.dtype
    )
