"""Preserving an inactive element's buffer by dropping its writes, which avoids a select over the whole buffer."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import get_array_type, typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._ir import array_sizes, dataflow, traits, values, walk
from stagedflow._ir.graph import get_def_use_graph
from stagedflow._ir.options import DEFAULTS
from stagedflow._ir.region import region_p, run_in_region
from stagedflow._ir.trait_table import Kind
from stagedflow._ir.views import Cond

# The minimum ratio of a buffer's size to that of its updates, and the minimum number of its elements.
MIN_BUFFER_RATIO, MIN_BUFFER_SIZE = 4, 32


class UpdateChain(NamedTuple):
    """An output equals input `input_index` after a sequence of writes of `update_size` elements in total."""

    input_index: int
    update_size: int
    is_read: bool


def _can_mask(write: Eqn) -> bool:
    """Inactive elements get the index -1, so the indices must be signed."""
    buffer = get_array_type(write.invars[0])
    indices = write.invars[2:] if traits.get_name(write) == "dynamic_update_slice" else write.invars[1:2]
    are_signed = all(
        aval.dtype in (np.int32, np.int64) and array_sizes.count_elements(aval) for aval in map(get_array_type, indices)
    )
    return are_signed and buffer.ndim > 0 and 0 < array_sizes.count_elements(buffer) < 1 << 30


def _find_equation_chain(eqn: Eqn, output_index: int) -> UpdateChain | None:
    name = traits.get_name(eqn)
    if not traits.is_plain(eqn):
        return None
    if name == "jit" or eqn.primitive is region_p or (name == "cond" and Cond.of(eqn).platforms is None):
        chain = _find_common_chain(traits.get_subjaxprs(eqn), output_index)
        return chain and chain._replace(input_index=chain.input_index + (name == "cond"))
    if traits.get_kind(eqn) is not Kind.WRITE or not _can_mask(eqn):
        return None
    return UpdateChain(
        0, array_sizes.count_elements(eqn.invars[1 if name == "dynamic_update_slice" else 2].aval), False
    )


def _walk_updates(body: Jaxpr, output_index: int) -> Iterator[tuple[Eqn, int, UpdateChain]]:
    """Follow the updates back from an output of `body`. Yield each equation, its result's index and its chain."""
    graph, atom = get_def_use_graph(body), body.outvars[output_index]
    while (eqn := graph.get_defining_eqn(atom)) and (
        chain := _find_equation_chain(eqn, index := [*eqn.outvars].index(atom))
    ):
        yield eqn, index, chain
        atom = eqn.invars[chain.input_index]


def _find_body_chain(body: Jaxpr, output_index: int) -> UpdateChain | None:
    updates = list(_walk_updates(body, output_index))
    atoms = [body.outvars[output_index], *(eqn.invars[chain.input_index] for eqn, _, chain in updates)]
    if not dataflow.contains_atom(origin := atoms[-1], body.invars):
        return None
    is_read = any(chain.is_read for *_, chain in updates) or not all(map(get_def_use_graph(body).is_used_once, atoms))
    return UpdateChain(body.invars.index(origin), sum(chain.update_size for *_, chain in updates), is_read)


def _find_common_chain(bodies: Sequence[Jaxpr], output_index: int) -> UpdateChain | None:
    """Return the chain to an output, if it starts from the same input in all of `bodies`."""
    chains = [chain for body in bodies if (chain := _find_body_chain(body, output_index))]
    if len(chains) < len(bodies) or len({chain.input_index for chain in chains}) > 1:
        return None
    update_size = max(chain.update_size for chain in chains)
    return UpdateChain(chains[0].input_index, update_size, any(chain.is_read for chain in chains))


def find_buffers(bodies: Sequence[Jaxpr], is_guarded: Sequence[bool], allow_reads: bool) -> dict[int, int]:
    """Map the index of each output that is a buffer to that of its input, which `is_guarded` must not mark."""
    buffers: dict[int, int] = {}
    for output_index, aval in enumerate(bodies[0].out_avals):
        chain = (
            _find_common_chain(bodies, output_index) if array_sizes.count_elements(aval) >= MIN_BUFFER_SIZE else None
        )
        if chain is None or is_guarded[chain.input_index] or chain.input_index in buffers.values():
            continue
        if chain.update_size * MIN_BUFFER_RATIO <= array_sizes.count_elements(aval) and (
            allow_reads or not chain.is_read
        ):
            buffers[output_index] = chain.input_index
    return buffers


def _mask_write(is_active: Array, eqn: Eqn, buffer: Array, *operands: Array) -> list[Array]:
    """Evaluate `eqn` as a scatter whose indices are out of bounds, and so are dropped, unless `is_active`."""
    shape, drop = typeof(buffer).shape, lax.GatherScatterMode.FILL_OR_DROP
    if traits.get_name(eqn) == "dynamic_update_slice":
        update, *start = operands
        max_start = [n - m for n, m in zip(shape, typeof(update).shape, strict=True)]
        axes = tuple(axis for axis, limit in enumerate(max_start) if limit)
        index = jnp.where(is_active, jnp.stack([jnp.clip(start[axis], 0, max_start[axis]) for axis in axes]), -1)
        dimensions = lax.ScatterDimensionNumbers(tuple(range(len(shape))), (), axes)
        updated = lax.scatter(buffer, index, update, dimensions, unique_indices=True, mode=drop)
        return [values.cast_like(updated, eqn.outvars[0].aval)]
    indices, updates = operands
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        dimensions = eqn.params["dimension_numbers"]
        window_sizes = iter(typeof(updates).shape[i] for i in dimensions.update_window_dims)
        unit_axes = (*dimensions.inserted_window_dims, *dimensions.operand_batching_dims)
        max_start = [n - (1 if axis in unit_axes else next(window_sizes)) for axis, n in enumerate(shape)]
        limits = np.array([max_start[axis] for axis in dimensions.scatter_dims_to_operand_dims], typeof(indices).dtype)
        indices = jnp.clip(indices, 0, np.broadcast_to(limits, typeof(indices).shape))
    scatter = eqn.replace(params={**eqn.params, "mode": drop, "indices_are_sorted": False})
    return jaxprs.run_eqn(scatter, [buffer, jnp.where(is_active, indices, -1), updates])


def run_masked(output_indices: Collection[int], is_active: Array, body: Jaxpr, *args: Array) -> list[Array]:
    """Evaluate one batch element of `body`. The buffers at `output_indices` are written only if `is_active`."""
    masked_results: dict[Eqn, list[int]] = {}
    for output_index in output_indices:
        for eqn, result_index, _ in _walk_updates(body, output_index):
            masked_results.setdefault(eqn, []).append(result_index)

    def mask_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        def run_inner(inner: Jaxpr, *operands: Array) -> list[Array]:
            return run_masked(masked_results[eqn], is_active, inner, *operands)

        if eqn not in masked_results:
            return None
        if traits.get_name(eqn) == "cond":
            return Cond.of(eqn, inputs).map_bodies(run_inner).bind()
        if (callee := traits.get_callee(eqn)) is not None:
            return run_in_region(lambda: run_inner(callee, *inputs), options=eqn.params.get("options", DEFAULTS))
        return _mask_write(is_active, eqn, *inputs)

    return walk.evaluate(body, args, mask_equation)
