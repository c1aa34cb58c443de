"""`batched_call_p`: a call of batched equations that also carries the `BatchedProgram` they were derived from.

Nested vmaps extend that program, and derivatives are taken of it, so that they yield batched calls too. Any other
transformation acts on the equations and invalidates the program. The parameter `flow` selects the lowering: if it is
None the program is offered to the kernel compiler, and otherwise it is one divergent `cond` or `while` with strategies
of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import jax
from jax import Array
from jax.experimental import checkify

from stagedflow._compat import jaxprs, proxies, tables, transforms
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.tables import Rule
from stagedflow._compat.transforms import AxisData, Batched, Dims
from stagedflow._compat.zeros import is_zero
from stagedflow._ir import uniformity
from stagedflow._ir.batch import Batch
from stagedflow._ir.batched_program import BatchedProgram, get_batched_program
from stagedflow._ir.define import define, transform_expansion
from stagedflow._ir.definition import Call
from stagedflow._ir.lists import filter_list
from stagedflow._ir.region import bind_region, is_plain_mode
from stagedflow._passes.batched_kernels import run_batched as lower_to_kernel
from stagedflow._rules.vmap import batch_elements, divergent_flow, element_derivatives
from stagedflow._rules.vmap.batch_elements import Arrays
from stagedflow._rules.vmap.divergent_flow import DivergentFlow

_definition = define("batched_call", divergent_flow.expand_flow, lowering=divergent_flow.lower_flow)
batched_call_p = _definition.primitive


def _create_params(program: BatchedProgram, batched_jaxpr: Jaxpr) -> dict[str, Jaxpr | Call]:
    lowering = partial(lower_to_kernel, program, batched_jaxpr.out_avals)
    call = Call(_definition, {"program": program, "flow": None}, batched_jaxpr, batched_jaxpr, 0, lowering)
    return {"call_jaxpr": batched_jaxpr, "call": call}


def _get_program(call_jaxpr: Jaxpr, call: Call) -> BatchedProgram | None:
    """Return the program, or None if a transformation has invalidated it."""
    return cast(BatchedProgram, call.params["program"]) if call.jaxpr is call_jaxpr else None


def _get_flow(call: Call) -> DivergentFlow | None:
    return cast(DivergentFlow | None, call.params["flow"])


def can_record(axis: AxisData, dims: Dims) -> bool:
    has_static_size = isinstance(axis.size, int) and axis.size > 0
    return has_static_size and any(dim is not None for dim in dims) and not is_plain_mode()


def bind_recorded(
    program: BatchedProgram, axis: AxisData, args: Arrays, dims: Dims, run_batched: Callable[..., Batched]
) -> Batched:
    """Stage `run_batched(*args)` as a kernel candidate. It must equal `program` under the additional vmap `axis`."""
    out_dims: list[int | None] = []

    def run_flat(*operands: Array) -> Arrays:
        outputs, out_dims[:] = run_batched(*operands)
        return outputs

    batched_jaxpr = jaxprs.trace_closed(run_flat, list(map(typeof, args)))
    return batched_call_p.bind(*args, **_create_params(program.add_vmap(axis, dims, out_dims), batched_jaxpr)), out_dims


def bind_divergent(flow: DivergentFlow, batch: Batch, args: Arrays) -> list[Array]:
    """Stage `flow` for each element of `batch`. Every result is batched on axis 0."""
    element_jaxpr = jaxprs.trace_closed(flow.run_element, batch.get_element_avals(args))
    return _bind_flow(BatchedProgram.create_unbatched(element_jaxpr), flow, batch, args)


def _bind_flow(program: BatchedProgram, flow: DivergentFlow, batch: Batch, args: Arrays) -> list[Array]:
    extended = program.add_vmap(batch.axis, batch.dims, [0] * len(program.results))
    return _definition.bind(*args, program=extended, flow=flow)


def _batch_flow(
    program: BatchedProgram, flow: DivergentFlow, axis: AxisData, args: Arrays, dims: Dims
) -> Batched | None:
    """Return None if `axis` is empty or a result is uniform along it, which JAX's own rule leaves unbatched."""
    if (normalized := Batch.from_dims(axis, args, dims)) is None:
        return None
    batch, args = normalized
    if batch_elements.is_empty(batch) or not any(batch.is_batched):
        return None
    if not all(uniformity.find_varying_outputs(program.jaxpr, batch.is_batched, axis)):
        return None
    return _bind_flow(program, flow, batch, args), [0] * len(program.results)


def _batch_call(default: Rule, axis: AxisData, args: Arrays, dims: Dims, *, call_jaxpr: Jaxpr, call: Call) -> Batched:
    """Merge nested vmaps into one call."""
    program, flow, start = _get_program(call_jaxpr, call), _get_flow(call), call.num_consts

    def run_batched(*operands: Array) -> Batched:
        batched_jaxpr, out_dims = transforms.compute_batched_jaxpr(call_jaxpr, axis, dims)
        return jaxprs.run(batched_jaxpr, *operands), out_dims

    merged = None
    if program is not None and all(dim is None for dim in dims[:start]):
        if flow is not None:
            merged = _batch_flow(program, flow, axis, args[start:], dims[start:])
        elif can_record(axis, dims):
            merged = bind_recorded(program, axis, args, dims, run_batched)
    return merged or default(axis, args, dims, call_jaxpr=call_jaxpr, call=call)


def _prune_call(default: Rule, is_used: Sequence[bool], *rule_args: Eqn) -> tuple[list[bool], Eqn | None]:
    eqn = rule_args[-1]
    if (program := get_batched_program(eqn)) is None or not any(is_used):
        return default(is_used, *rule_args)
    batched_jaxpr = eqn.params["call_jaxpr"]
    is_read = jaxprs.prune(batched_jaxpr, is_used, keep_inputs=False)[1]
    element_jaxpr, is_read = jaxprs.prune(program.jaxpr, is_used, is_read)
    program = BatchedProgram(
        element_jaxpr, program.vmaps, filter_list(program.operands, is_read), filter_list(program.results, is_used)
    )
    params = _create_params(program, jaxprs.prune(batched_jaxpr, is_used, is_read)[0])
    return is_read, eqn.replace(
        invars=filter_list(eqn.invars, is_read), outvars=filter_list(eqn.outvars, is_used), params=params
    )


def _get_differentiable_program(call_jaxpr: Jaxpr, call: Call) -> BatchedProgram | None:
    """New code can be batched along an explicitly sharded axis only while the mesh is set."""
    program = _get_program(call_jaxpr, call)
    if program is None or not jax.sharding.get_abstract_mesh().empty:
        return program
    return None if any(axis.explicit_mesh_axis for axis in program.vmaps) else program


def _differentiate_equations(default: Rule, *rule_args: object, call_jaxpr: Jaxpr, call: Call) -> object:
    if _get_flow(call) is None:
        return default(*rule_args, call_jaxpr=call_jaxpr, call=call)
    return transform_expansion(
        divergent_flow.expand_for_autodiff, default, *rule_args, call_jaxpr=call_jaxpr, call=call
    )


def _compute_jvp(default: Rule, primals: Arrays, tangents: Arrays, *, call_jaxpr: Jaxpr, call: Call) -> object:
    program, flow = _get_differentiable_program(call_jaxpr, call), _get_flow(call)
    if program is None or (flow is not None and not flow.has_elementwise_jvp):
        return _differentiate_equations(default, primals, tangents, call_jaxpr=call_jaxpr, call=call)
    primals, tangents = primals[call.num_consts :], tangents[call.num_consts :]
    is_perturbed = [not is_zero(tangent) for tangent in tangents]
    jvp_jaxpr, has_tangent = transforms.compute_jvp_jaxpr(program.jaxpr, is_perturbed)
    if flow is not None:  # outside a region, lax's rule would batch it
        jvp_jaxpr = jaxprs.trace_closed(partial(bind_region, jvp_jaxpr, options=flow.options), jvp_jaxpr.in_avals)
    return element_derivatives.run_jvp(program, jvp_jaxpr, primals, tangents, is_perturbed, has_tangent)


def _linearize_call(
    default: Rule, is_vjp: bool, is_perturbed: Sequence[bool], *args: Array, call_jaxpr: Jaxpr, call: Call
) -> object:
    program = _get_differentiable_program(call_jaxpr, call) if is_vjp and _get_flow(call) is None else None
    if program is not None and (vjp_rule := element_derivatives.create_vjp_rule(program, is_perturbed)):
        return proxies.create_linearize_rule(vjp_rule)(is_vjp, is_perturbed, *args)
    return _differentiate_equations(default, is_vjp, is_perturbed, *args, call_jaxpr=call_jaxpr, call=call)


def _checkify_call(default: Rule, *rule_args: object, call_jaxpr: Jaxpr, call: Call) -> object:
    """NaN and index checks would also report what inactive elements compute, so `flow` then runs sequentially."""
    # The arguments before the enabled checks depend on the JAX version.
    enabled_checks = cast(frozenset[type], rule_args[-len(call_jaxpr.invars) - 1])
    if _get_flow(call) is not None and enabled_checks - checkify.user_checks:
        return transform_expansion(
            divergent_flow.expand_sequentially, default, *rule_args, call_jaxpr=call_jaxpr, call=call
        )
    return default(*rule_args, call_jaxpr=call_jaxpr, call=call)


tables.override_rule(batched_call_p, "vmap", _batch_call)
tables.override_rule(batched_call_p, "dce", _prune_call)
tables.override_rule(batched_call_p, "jvp", _compute_jvp)
tables.override_rule(batched_call_p, "linearize", _linearize_call)
tables.override_rule(batched_call_p, "checkify", _checkify_call)
