"""Transpose a matrix once, before a loop, where XLA's CPU library would transpose it in every step."""

from collections.abc import Container, Sequence

from jax import Array, lax

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Eqn, Var
from stagedflow._cost.model import CostModel
from stagedflow._ir import array_sizes, dataflow, traits, walk
from stagedflow._ir.views import Scan, as_arrays
from stagedflow._passes.context import Loop, PassContext, define_pass, get_memory_budget

NAME = "weight_layouts"
# The layout of a smaller matrix makes no measurable difference.
MIN_TRANSPOSED_BYTES, MAX_TRANSPOSED_BYTES = 4 << 10, 4 << 20
# In a shorter loop, the gain is within the error of the cost model.
MIN_TRIP_COUNT = 48


def _find_weight_index(eqn: Eqn, consts: Container[Var]) -> int | None:
    """Return the index of the operand of a matrix multiplication that is constant and contracted on its last axis."""
    if traits.get_name(eqn) != "dot_general" or any(eqn.params["dimension_numbers"][1]):
        return None
    for index in (0, 1):
        weight_type, other_type = get_array_type(eqn.invars[index]), get_array_type(eqn.invars[1 - index])
        contracts_last_axis = weight_type.ndim == 2 and tuple(eqn.params["dimension_numbers"][0][index]) == (1,)
        # A plain `weights @ x` has the layout that the library expects. With `x` transposed, XLA swaps the operands.
        is_swapped = tuple(eqn.params["dimension_numbers"][0][1]) == (other_type.ndim - 1,)
        is_slow = contracts_last_axis and other_type.ndim > 1 and (index == 1 or is_swapped)
        if dataflow.contains_atom(eqn.invars[index], consts) and is_slow:
            is_large = array_sizes.count_bytes(weight_type) >= MIN_TRANSPOSED_BYTES
            return index if is_large and traits.is_rewritable(eqn) else None
    return None


def _is_profitable(weights: Sequence[Var], trip_count: int, model: CostModel) -> bool:
    byte_count = array_sizes.count_total_bytes(weights)
    transpose_seconds = model.to_seconds({"xla_transpose_elements": array_sizes.count_total_elements(weights)})
    saved_seconds = model.to_seconds({"xla_library_dot_transposed_bytes": trip_count * byte_count})
    return saved_seconds >= transpose_seconds + model.estimate_load_seconds(2 * byte_count)


@define_pass(NAME)
def transpose_weights(loop: Loop, context: PassContext) -> Loop | None:
    if not context.is_cpu:
        return context.report_missed(NAME, "it is tuned for CPUs only")
    consts = dict(zip(loop.inputs[0], as_arrays(loop.consts), strict=True))
    weight_indices = {eqn: index for eqn in loop.body.eqns if (index := _find_weight_index(eqn, consts)) is not None}
    weights = list(dict.fromkeys(dataflow.filter_variables(eqn.invars[index] for eqn, index in weight_indices.items())))
    if not weights or array_sizes.count_total_bytes(weights) > get_memory_budget(loop, MAX_TRANSPOSED_BYTES):
        return context.report_missed(NAME, "no constant matrix of a suitable size is used transposed")
    trip_count = loop.length if isinstance(loop, Scan) and isinstance(loop.length, int) else 0
    if trip_count < MIN_TRIP_COUNT or not _is_profitable(weights, trip_count, context.cost_model):
        return context.report_missed(NAME, "the trip count may be too small to amortize the transpose")
    transposed = {var: lax.transpose(consts[var], (1, 0)) for var in weights}

    def run_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        if (index := weight_indices.get(eqn)) is None:
            return None
        contracting_axes, batch_axes = eqn.params["dimension_numbers"]
        contracting_axes = tuple((0,) if i == index else contracting_axes[i] for i in (0, 1))
        (weight,) = dataflow.filter_variables([eqn.invars[index]])
        inputs[index] = transposed[weight]
        return [eqn.primitive.bind(*inputs, **{**eqn.params, "dimension_numbers": (contracting_axes, batch_axes)})]

    context.report_applied(NAME, f"{len(weights)} matrices")
    return loop.map_body(lambda body, *args: walk.evaluate(body, args, run_equation))
