"""Accumulate a sparse cotangent only at its nonzero indices.

The transpose of an indexed read is an array of zeros with one slice set, which is then added to an accumulator. In a
loop, that costs the whole array in each step. Additions in a low-precision dtype must keep their order.
"""

import functools
from collections.abc import Callable, Sequence

from jax import Array, lax

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import get_array_type, is_symbolic, typeof
from stagedflow._compat.jaxprs import Atom, Eqn, Jaxpr, Var
from stagedflow._ir import array_sizes, dataflow, traits, values, walk
from stagedflow._ir.graph import get_def_use_graph
from stagedflow._ir.views import Cond, View, While, as_arrays, view
from stagedflow._passes.context import Loop, PassContext, define_pass

NAME = "sparse_updates"
# An update is sparse if the array has this many elements, and this many times more than the update.
MIN_ARRAY_ELEMENTS, MIN_SIZE_RATIO = 128, 8
_UPDATE_OPERAND_INDICES = {"pad": 0, "dynamic_update_slice": 1, "scatter": 2, "scatter-add": 2}

# It adds a few elements to an accumulator, and returns the new accumulator.
SparseUpdate = Callable[[Array], Array]


def _add_slice(update: Array, start_indices: Sequence[Array], accumulator: Array) -> Array:
    previous = lax.dynamic_slice(accumulator, start_indices, typeof(update).shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(accumulator, previous + update, start_indices, allow_negative_indices=False)


def _decompose_result(
    eqn: Eqn, inputs: list[Array], updates_by_var: dict[Var, list[SparseUpdate]]
) -> list[SparseUpdate] | None:
    """Return the result of `eqn` as a sum of sparse updates, if it is one. An empty sum is an array of zeros."""

    def get_updates(atom: Atom) -> list[SparseUpdate] | None:
        if type(atom) is Var:
            return updates_by_var.get(atom)
        return [] if dataflow.is_zero_literal(atom) else None

    name, result_type = traits.get_name(eqn), get_array_type(eqn.outvars[0])
    first = get_updates(eqn.invars[0])
    if name == "add_any":
        second = get_updates(eqn.invars[1])
        if first is None or second is None or (first and second and traits.is_low_precision(result_type)):
            return None
        return first + second
    if name in ("broadcast_in_dim", "convert_element_type", "pvary", "reshape", "transpose"):
        operand_type = get_array_type(eqn.invars[0])
        is_same_type = (result_type.shape, result_type.dtype) == (operand_type.shape, operand_type.dtype)
        return first if first == [] or (is_same_type and name == "convert_element_type") else None
    if (update_index := _UPDATE_OPERAND_INDICES.get(name)) is None:
        return None
    if array_sizes.count_elements(result_type) < max(
        MIN_ARRAY_ELEMENTS, MIN_SIZE_RATIO * array_sizes.count_elements(eqn.invars[update_index].aval)
    ):
        return None
    if name == "pad":
        low, high, interior = zip(*eqn.params["padding_config"], strict=True)
        pads_edges_only = all(not is_symbolic(width) and width >= 0 for width in low + high) and not any(interior)
        pads_with_zeros = get_updates(eqn.invars[1]) == []
        return [functools.partial(_add_slice, inputs[0], low)] if pads_with_zeros and pads_edges_only else None
    if name == "dynamic_update_slice":
        return [functools.partial(_add_slice, inputs[1], inputs[2:])] if first == [] else None
    is_unique_store = name == "scatter" and eqn.params["unique_indices"] and eqn.params["update_jaxpr"] is None
    if first is None or (name == "scatter" and (first or not is_unique_store)) or traits.is_low_precision(result_type):
        return None
    options = {key: eqn.params[key] for key in ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")}
    return [*first, lambda accumulator: lax.scatter_add(accumulator, inputs[1], inputs[2], **options)]


def _sink_accumulators(operation: View, accumulators: dict[int, Array]) -> tuple[View, set[int]]:
    """Have `operation` add its results to `accumulators` itself, where it can. Also returns those results' indices."""
    if isinstance(operation, Cond):

        def run_branch(branch: Jaxpr, *args: Array) -> list[Array]:
            results = enumerate(jaxprs.run(branch, *args))
            return [jaxprs.add_cotangents(accumulators[i], y) if i in accumulators else y for i, y in results]

        return operation.map_bodies(run_branch), set(accumulators)
    carry_vars, graph = operation.inputs[1], get_def_use_graph(operation.body)
    indices = {
        index for index in accumulators if index < len(carry_vars) and graph.find_addends(carry_vars[index], index)
    }
    if isinstance(operation, While):
        is_used_by_condition = dataflow.find_used_inputs(operation.cond)[len(operation.cond_consts) :]
        indices = {index for index in indices if not is_used_by_condition[index]}
    carry = [
        values.cast_like(jaxprs.add_cotangents(accumulators[index], x), typeof(x)) if index in indices else x
        for index, x in enumerate(as_arrays(operation.carry))
    ]
    return operation.replace(carry=carry), indices


def _is_large_sum(eqn: Eqn) -> bool:
    is_large = (
        traits.get_name(eqn) == "add_any" and array_sizes.count_elements(eqn.outvars[0].aval) >= MIN_ARRAY_ELEMENTS
    )
    return is_large and traits.is_rewritable(eqn, exactly=True)


def _has_large_sum(jaxpr: Jaxpr) -> bool:
    return any(map(_is_large_sum, walk.walk(jaxpr)))


def _run_with_sparse_updates(context: PassContext, jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """Evaluate a loop body, or a branch in it. The pipeline applies the pass to inner loops later."""
    updates_by_var: dict[Var, list[SparseUpdate]] = {}
    already_accumulated: set[Var] = set()
    graph, arguments = get_def_use_graph(jaxpr), dict(zip(jaxpr.invars, args, strict=True))

    def find_accumulator(var: Var) -> Array | None:
        """Return the input that `var` is added to, if that is the only use of both."""
        if (user := graph.get_sole_user(var)) is None or not _is_large_sum(user) or traits.is_low_precision(var.aval):
            return None
        (other,) = (atom for atom in user.invars if atom is not var)
        return arguments.get(other) if type(other) is Var and graph.is_used_once(other) else None

    def run_control_flow(eqn: Eqn, operation: View) -> list[Array]:
        accumulators = {i: x for i, var in enumerate(eqn.outvars) if (x := find_accumulator(var)) is not None}
        if accumulators and traits.is_plain(eqn):
            operation, indices = _sink_accumulators(operation, accumulators)
            already_accumulated.update(eqn.outvars[index] for index in indices)
        if isinstance(operation, Cond) and any(map(_has_large_sum, operation.bodies)):
            operation = operation.map_bodies(functools.partial(_run_with_sparse_updates, context))
        return operation.bind()

    def run_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        if (operation := view(eqn, inputs)) is not None:
            return run_control_flow(eqn, operation)
        if len(eqn.outvars) != 1 or not eqn.invars or not traits.is_rewritable(eqn, exactly=True):
            return None
        if (updates := _decompose_result(eqn, inputs, updates_by_var)) is not None:
            updates_by_var[eqn.outvars[0]] = updates
        elif traits.get_name(eqn) == "add_any":
            for atom, value in zip(eqn.invars, inputs, strict=True):
                if dataflow.contains_atom(atom, already_accumulated):
                    return [value]
            for atom, accumulator in zip(eqn.invars, inputs[::-1], strict=True):
                if type(atom) is Var and atom in updates_by_var:
                    context.report_applied(NAME)
                    for apply_update in updates_by_var[atom]:
                        accumulator = apply_update(accumulator)
                    return [values.cast_like(accumulator, eqn.outvars[0].aval)]
        return None

    return walk.evaluate(jaxpr, args, run_equation)


@define_pass(NAME)
def sparsify_updates(loop: Loop, context: PassContext) -> Loop | None:
    if not _has_large_sum(loop.body):
        return context.report_missed(NAME, "the body accumulates no large cotangent")
    loop = loop.map_body(functools.partial(_run_with_sparse_updates, context))
    return loop.replace(body=jaxprs.prune(loop.body)[0])
