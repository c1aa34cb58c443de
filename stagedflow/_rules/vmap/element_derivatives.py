"""Derivatives of a `BatchedProgram`: the element's jaxpr is differentiated first, and the result is batched."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.ad import Zero

from stagedflow._compat import jaxprs, transforms
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.tables import Rule
from stagedflow._compat.transforms import Dims
from stagedflow._compat.zeros import is_zero
from stagedflow._ir import array_sizes, divergence, traits, walk
from stagedflow._ir.batched_program import BatchAxes, BatchedProgram
from stagedflow._ir.lists import filter_list, merge_lists, split_list
from stagedflow._ir.options import DEFAULTS
from stagedflow._ir.region import region_p
from stagedflow._ir.views import While, view
from stagedflow._rules.grad import fused_passes
from stagedflow._rules.vmap.batch_elements import Arrays

# Each batch element has its own cotangent of the unbatched operands until they are summed. One of these must hold:
# the limit on the bytes for the whole batch, or that on the array elements for one batch element.
MAX_COTANGENT_BYTES = 4 << 20
SMALL_COTANGENT_SIZE = 16
# From this batch size on, one dot over the batch sums the gradient of shared weights faster than the elements can.
_MIN_BATCH_SIZE_FOR_ONE_DOT = 8
MAX_CACHED_COTANGENT_BYTES = 16 << 10


def _run_batched(
    program: BatchedProgram, jaxpr: Jaxpr, args: Arrays, in_axes: Sequence[BatchAxes]
) -> tuple[list[Array], list[BatchAxes]]:
    """Evaluate `jaxpr` under the vmaps of `program`. Return its results and their batch axes."""
    dims_by_level: list[Dims] = []
    for level in reversed(range(len(program.vmaps))):
        jaxpr, dims = transforms.compute_batched_jaxpr(jaxpr, program.vmaps[level], [axes[level] for axes in in_axes])
        dims_by_level.insert(0, dims)
    return jaxprs.run(jaxpr, *args), list(zip(*dims_by_level, strict=True))


def _move_axes(x: Array, sizes: Sequence[int], source: BatchAxes, destination: BatchAxes, is_cotangent: bool) -> Array:
    """Move the batch axes of `x`. One that `destination` lacks is summed if `is_cotangent`, and else is uniform."""
    if not sizes or (source == destination and not (is_cotangent and None in destination)):
        return x

    def move_inner_axes(element: Array) -> Array:
        return _move_axes(element, sizes[1:], source[1:], destination[1:], is_cotangent)

    if source[0] is None and destination[0] is None and not is_cotangent:
        return move_inner_axes(x)
    batched = jax.vmap(move_inner_axes, source[0], destination[0] or 0, axis_size=sizes[0])(x)
    if destination[0] is not None:
        return batched
    return jnp.sum(batched, 0, batched.dtype) if is_cotangent else batched[0]


def _move_all_axes(
    program: BatchedProgram,
    arrays: Arrays,
    sources: Sequence[BatchAxes],
    destinations: Sequence[BatchAxes],
    is_cotangent: bool = False,
) -> list[Array]:
    triples = zip(arrays, sources, destinations, strict=True)
    return [_move_axes(x, program.sizes, source, destination, is_cotangent) for x, source, destination in triples]


def run_jvp(
    program: BatchedProgram,
    jvp_jaxpr: Jaxpr,
    primals: Arrays,
    tangents: Arrays,
    is_perturbed: Sequence[bool],
    has_tangent: Sequence[bool],
) -> tuple[list[Array], list[Array | Zero]]:
    """Batch `jvp_jaxpr`, the JVP of `program.jaxpr` from the inputs `is_perturbed` to the results `has_tangent`."""
    in_axes = [*program.operands, *filter_list(program.operands, is_perturbed)]
    outputs, out_axes = _run_batched(program, jvp_jaxpr, [*primals, *filter_list(tangents, is_perturbed)], in_axes)
    expected_axes = [*program.results, *filter_list(program.results, has_tangent)]
    outputs, out_tangents = split_list(_move_all_axes(program, outputs, out_axes, expected_axes), len(has_tangent))
    zeros = [Zero(typeof(y).to_tangent_aval()) for y in filter_list(outputs, has_tangent, False)]
    return outputs, merge_lists(has_tangent, out_tangents, zeros)


def _is_sum_of_dots_faster(program: BatchedProgram, cotangent_bytes: int) -> bool:
    """Whether a batch that runs in lockstep has weights whose gradient for one element would leave the L1 cache."""
    if program.batch_size < _MIN_BATCH_SIZE_FOR_ONE_DOT or cotangent_bytes <= MAX_CACHED_COTANGENT_BYTES:
        return False
    names = {traits.get_name(eqn) for eqn in walk.walk(program.jaxpr)}
    return "dot_general" in names and names.isdisjoint(("while", "cond"))


def _has_small_cotangents(program: BatchedProgram, is_perturbed: Sequence[bool]) -> bool:
    operands = list(zip(program.jaxpr.in_avals, program.operands, strict=True))
    unbatched = [aval for aval, axes in filter_list(operands, is_perturbed) if None in axes]
    if _is_sum_of_dots_faster(program, sum(map(array_sizes.count_bytes, unbatched))):
        return False
    is_small = sum(map(array_sizes.count_elements, unbatched)) <= SMALL_COTANGENT_SIZE
    if fused_passes.is_large_batch(program.jaxpr, program.batch_size):  # they replace the residuals
        is_small |= sum(map(array_sizes.count_bytes, unbatched)) <= fused_passes.count_carry_bytes(program.jaxpr)
    return is_small or program.batch_size * sum(map(array_sizes.count_bytes, unbatched)) <= MAX_COTANGENT_BYTES


def _has_device_varying_trip_count(eqn: Eqn) -> bool:
    """The trip count that such a loop saves is typed as replicated, but no longer once it is batched."""
    return isinstance(loop := view(eqn), While) and bool(divergence.get_predicate_axes(loop))


def _run_vjp(
    program: BatchedProgram, has_tangent: Sequence[bool], is_perturbed: Sequence[bool], args: Arrays, params: object
) -> object:
    def add_batch_size(eqn: Eqn) -> Eqn:
        options = eqn.params.get("options", DEFAULTS)._replace(batch_size=program.batch_size)
        is_large = eqn.primitive is region_p and fused_passes.is_large_batch(
            eqn.params["call_jaxpr"], program.batch_size
        )
        return eqn.replace(params={**eqn.params, "options": options}) if is_large else eqn

    element_jaxpr, output_count = walk.map_equations(program.jaxpr, add_batch_size), len(has_tangent)
    unflatten_pullback: list[Callable[[Arrays], Callable[..., Arrays]]] = []

    def run_forward(*inputs: Array) -> list[Array]:
        def run_element(*primals: Array) -> list[Array]:
            return jaxprs.run(
                element_jaxpr, *merge_lists(is_perturbed, primals, filter_list(inputs, is_perturbed, False))
            )

        outputs, pullback = jax.vjp(run_element, *filter_list(inputs, is_perturbed))
        residuals, treedef = jax.tree.flatten(pullback)
        unflatten_pullback.append(functools.partial(jax.tree.unflatten, treedef))
        return [*outputs, *residuals]

    forward_jaxpr = jaxprs.trace_closed(run_forward, element_jaxpr.in_avals)
    results, result_axes = _run_batched(program, forward_jaxpr, args, program.operands)
    (outputs, residuals), (out_axes, residual_axes) = (
        split_list(results, output_count),
        split_list(result_axes, output_count),
    )

    def run_backward(residuals: Arrays, cotangents: Arrays) -> list[Array]:
        is_nonzero = [not is_zero(cotangent) for cotangent in cotangents]
        is_used = merge_lists(has_tangent, is_nonzero, [False] * output_count)
        cotangent_avals = [aval.to_ct_aval() for aval in element_jaxpr.out_avals]

        def run_element(*inputs: Array) -> list[Array]:
            element_residuals, element_cotangents = split_list(inputs, len(residuals))
            zeros = list(map(Zero, filter_list(cotangent_avals, is_used, False)))
            return list(unflatten_pullback[0](element_residuals)(merge_lists(is_used, element_cotangents, zeros)))

        in_avals = [*forward_jaxpr.out_avals[output_count:], *filter_list(cotangent_avals, is_used)]
        backward_jaxpr = jaxprs.trace_closed(run_element, in_avals)
        inputs, in_axes = (
            [*residuals, *filter_list(cotangents, is_nonzero)],
            [*residual_axes, *filter_list(program.results, is_used)],
        )
        gradients, axes = _run_batched(program, backward_jaxpr, inputs, in_axes)
        return _move_all_axes(program, gradients, axes, filter_list(program.operands, is_perturbed), is_cotangent=True)

    return _move_all_axes(program, outputs, out_axes, program.results), has_tangent, residuals, run_backward


def create_vjp_rule(program: BatchedProgram, is_perturbed: Sequence[bool]) -> Rule | None:
    """Return a per-element VJP rule for `program`, or None if its batched equations must be differentiated."""
    if not _has_small_cotangents(program, is_perturbed):
        return None
    has_tangent = transforms.find_perturbed_outputs(program.jaxpr, is_perturbed)
    # The cotangent of an unbatched result cannot be attributed to one batch element.
    has_unbatched_result = any(None in axes for axes in filter_list(program.results, has_tangent))
    if has_unbatched_result or any(map(_has_device_varying_trip_count, walk.walk(program.jaxpr))):
        return None
    return functools.partial(_run_vjp, program, has_tangent)
