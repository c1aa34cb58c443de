"""The region's batching rule, which wraps the batched equations in a `batched_call_p` if they may become a kernel."""

from collections.abc import Callable, Sequence

from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compat.runtime import weak_cache
from stagedflow._compat.tables import Rule
from stagedflow._compat.transforms import AxisData, Batched, Dims
from stagedflow._compiler.frontend.supported_primitives import find_unsupported_reason
from stagedflow._ir import walk
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.definition import Call
from stagedflow._ir.options import Options
from stagedflow._ir.region import region_p
from stagedflow._ir.views import Cond, view
from stagedflow._rules.vmap import batched_call, batching

# A `cond` with fewer branches is as fast in XLA's own fused code.
MIN_KERNEL_BRANCHES = 4


@weak_cache
def _is_kernel_candidate(jaxpr: Jaxpr) -> bool:
    if find_unsupported_reason(jaxpr, True) is not None:
        return False
    eqns = list(walk.walk(jaxpr))
    # A kernel would bypass a defined primitive's own vmap rule.
    if any(isinstance(call := eqn.params.get("call"), Call) and call.definition.vmap for eqn in eqns):
        return False
    operations = filter(None, map(view, eqns))
    return any(not isinstance(op, Cond) or len(op.branches) >= MIN_KERNEL_BRANCHES for op in operations)


def record_vmap(
    program: BatchedProgram, axis: AxisData, args: Sequence[Array], dims: Dims, run_batched: Callable[..., Batched]
) -> Batched:
    """Return `run_batched(*args)`, which must equal `program` under the additional vmap `axis`.

    The equations are staged in a `batched_call_p` if `program` is a kernel candidate.
    """
    if batched_call.can_record(axis, dims) and _is_kernel_candidate(program.jaxpr):
        return batched_call.bind_recorded(program, axis, args, dims, run_batched)
    return run_batched(*args)


def batch_region(
    default: Rule, axis: AxisData, args: Sequence[Array], dims: Dims, *, call_jaxpr: Jaxpr, **params: Options
) -> Batched:
    def run_batched(*operands: Array) -> Batched:
        return batching.batch_equations(default, axis, operands, dims, call_jaxpr=call_jaxpr, **params)

    element_jaxpr = jaxprs.trace_primitive(region_p, call_jaxpr.in_avals, call_jaxpr=call_jaxpr, **params)
    return record_vmap(BatchedProgram.create_unbatched(element_jaxpr), axis, args, dims, run_batched)
