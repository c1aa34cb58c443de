"""An associative scan that runs in blocks, as kernels, on a CPU.

Its expansion is the parallel form, which is all that other platforms and other interpreters see.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stagedflow._compat import jaxprs, tables
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compiler.schedule.size_limits import suits_a_kernel
from stagedflow._cost.model import get_cost_model
from stagedflow._ir import array_sizes, inlining, traits, values
from stagedflow._ir.define import define, transform_expansion
from stagedflow._ir.lists import split_list
from stagedflow._ir.region import run_in_region
from stagedflow._ir.views import Cond
from stagedflow._passes.flatten import KERNEL_BRANCH_PLATFORMS
from stagedflow._rules.prefix_tree import BlockedScan, Leaves
from stagedflow._rules.prefix_tree import Operator as Operator
from stagedflow._rules.prefix_tree import scan_in_parallel as scan_in_parallel

# Below this length, the parallel form has only a few operations.
MIN_LENGTH = 16
# For a scan that takes less time than this many XLA dispatches, one sequential kernel is faster than several vectorized
# ones with XLA's operations between them.
MIN_VECTORIZED_DISPATCHES = 32
# An operator on a few scalars costs less than the copies that put blocks in SIMD lanes, and its code is short.
MAX_CHEAP_SECONDS = 1.65e-9
# The cost model estimates a dot as XLA runs it, but a kernel unrolls one of this size into a few vector instructions.
MAX_CHEAP_MULTIPLIES = 64


def _is_cheap(step: Jaxpr) -> bool:
    dots = [eqn for eqn in step.eqns if traits.get_name(eqn) == "dot_general"]
    unrolled = set(dots) if sum(map(array_sizes.count_multiplies, dots)) <= MAX_CHEAP_MULTIPLIES else set()
    seconds = get_cost_model(None).estimate_equations_seconds(eqn for eqn in step.eqns if eqn not in unrolled)
    return seconds < MAX_CHEAP_SECONDS


def _stage_both_forms(*args: Array, parallel: Jaxpr, step: Jaxpr, axis: int, reverse: bool) -> list[Array]:
    parallel_args, consts = split_list(args, len(parallel.invars))

    def combine_elements(first: Leaves, second: Leaves) -> Leaves:
        batches = [lax.expand_dims(x, [axis]) for x in (*first, *second)]
        return [lax.squeeze(y, [axis]) for y in jaxprs.run(step, *consts, *batches)]

    def run_in_blocks() -> list[Array]:
        rows = [jnp.moveaxis(x, axis, 0) for x in parallel_args[-len(step.outvars) :]]
        model, is_cheap = get_cost_model(None), _is_cheap(step)
        scan_seconds = len(rows[0]) * model.estimate_jaxpr_seconds(step)
        is_sequential = is_cheap or scan_seconds < MIN_VECTORIZED_DISPATCHES * model.dispatch_seconds
        block_length = 8 if is_cheap else 4
        prefixes = run_in_region(lambda: BlockedScan(combine_elements, reverse, is_sequential, block_length).run(rows))
        return [
            values.cast_like(jnp.moveaxis(y, 0, axis), aval)
            for y, aval in zip(prefixes, parallel.out_avals, strict=True)
        ]

    forms = [run_in_blocks, lambda: jaxprs.run(parallel, *parallel_args)]
    return Cond.trace(lax.full((), 1, np.int32), forms).replace(platforms=KERNEL_BRANCH_PLATFORMS).bind()


def _expand_parallel(*args: Array, parallel: Jaxpr, **_: object) -> list[Array]:
    return jaxprs.run(parallel, *args[: len(parallel.invars)])


_associative_scan = define(
    "associative_scan", _expand_parallel, lowering=lambda _, *args, **params: _stage_both_forms(*args, **params)
)
# The platform is not yet known, so both forms are transformed.
for _transformation in ("jvp", "linearize", "vmap"):
    tables.override_rule(
        _associative_scan.primitive, _transformation, functools.partial(transform_expansion, _stage_both_forms)
    )


def run_associative_scan(combine: Operator, arrays: list[Array], axis: int, reverse: bool) -> list[Array]:
    """The same as `scan_in_parallel`, but lowered to kernels if they support `combine`."""

    def run_parallel(*inputs: Array) -> list[Array]:
        return scan_in_parallel(combine, list(inputs), axis, reverse)

    avals = list(map(typeof, arrays))
    if avals[0].shape[axis] < MIN_LENGTH or not all(map(traits.is_plain_type, avals)):
        return run_parallel(*arrays)
    element_avals = [aval.update(shape=(*aval.shape[:axis], 1, *aval.shape[axis + 1 :])) for aval in avals]
    step, step_consts = jaxprs.trace_flat(
        lambda *operands: combine(*split_list(operands, len(avals))), element_avals * 2
    )
    step = inlining.inline_jits(step)
    preserves_types = [(a.shape, a.dtype) for a in step.out_avals] == [(a.shape, a.dtype) for a in element_avals]
    if not (preserves_types and traits.is_hoistable(step) and all(map(suits_a_kernel, step.eqns))):
        return run_parallel(*arrays)
    parallel, consts = jaxprs.trace_flat(run_parallel, avals)
    return _associative_scan.bind(
        *consts, *arrays, *step_consts, parallel=parallel, step=step, axis=axis, reverse=reverse
    )
