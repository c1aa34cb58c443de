"""A `cond` or `while` with a batched predicate, and its expansions under nested vmaps.

The default expansion is correct under any transformation. Lowering, autodiff and `checkify` each substitute their own.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._ir import array_sizes, traits
from stagedflow._ir.batch import Batch
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.options import Options
from stagedflow._ir.region import run_in_region
from stagedflow._passes.context import PassContext
from stagedflow._rules.vmap import batch_elements, body_costs, custom_derivatives
from stagedflow._rules.vmap.batch_elements import Arrays
from stagedflow._rules.vmap.custom_derivatives import Hazard

Expansion = Callable[..., Arrays]  # (batch, *args) -> results that are batched on axis 0
# Nested vmaps are not flattened if that broadcasts an operand larger than this and than every fully batched one.
MAX_BROADCAST_SIZE = 64


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DivergentFlow(abc.ABC):
    """A `cond` or a `while`, without its operands. If `context` is None, batch elements are never reordered."""

    bodies: Sequence[Jaxpr]
    options: Options
    context: PassContext | None

    # Whether it is better to batch one element's JVP than to take the JVP of an expansion.
    prefers_elementwise_jvp: ClassVar[bool]

    def __repr__(self) -> str:
        return type(self).__name__

    @property
    def has_elementwise_jvp(self) -> bool:
        return self.prefers_elementwise_jvp and not any(map(traits.has_custom_derivatives, self.bodies))

    @abc.abstractmethod
    def run_element(self, *args: Array) -> Arrays:
        """Bind the lax primitive for one batch element."""

    @abc.abstractmethod
    def expand(self, batch: Batch, *args: Array) -> Arrays:
        """Stage an expansion that is correct on any target and under any transformation."""

    @abc.abstractmethod
    def lower(self, target: Target, batch: Batch, *args: Array) -> Arrays:
        """Stage an expansion for `target` that will not be differentiated."""

    def expand_for_autodiff(self, hazard: Hazard, batch: Batch, *args: Array) -> Arrays:
        """Stage an expansion to be differentiated. `hazard` is the maximum over the custom derivative rules."""
        return self.expand(batch, *args)

    def estimate_element_seconds(self, target: Target, is_batched: Sequence[bool]) -> float:
        """Return the time for each batch element, or 0 if `is_batched` does not affect the strategy's cost."""
        return 0

    def run_sequentially(self, batch: Batch, *args: Array) -> Arrays:
        return batch_elements.map_sequentially(
            batch, self.run_element, *args, options=self.options._replace(progress=None)
        )

    def disable_reordering(self) -> "DivergentFlow":
        return dataclasses.replace(self, context=None)


def _get_batches(program: BatchedProgram) -> list[Batch]:
    """Return a `Batch` for each vmap of `program`, the outermost first."""
    return [
        Batch(axis.size, tuple(axes[level] is not None for axes in program.operands), axis)
        for level, axis in enumerate(program.vmaps)
    ]


def _expand_innermost(batches: Sequence[Batch], expansion: Expansion, *args: Array) -> Arrays:
    """Apply `expansion` to the innermost of `batches`, under the other vmaps."""
    if len(batches) == 1:
        return expansion(batches[0], *args)

    def run_element(*inputs: Array) -> Arrays:
        return run_in_region(lambda: _expand_innermost(batches[1:], expansion, *inputs))

    return batches[0].map(run_element, *args)


def _map_nested(batches: Sequence[Batch], function: Callable[..., Arrays], *args: Array) -> Arrays:
    return batches[0].map(partial(_map_nested, batches[1:], function), *args) if batches else function(*args)


def _can_flatten(target: Target, flow: DivergentFlow, outer: Batch, inner: Batch, args: Arrays) -> bool:
    if target.partitioned:  # flattening could move batch elements between devices
        return False
    if not (batch_elements.can_reorder(outer, flow.bodies) and batch_elements.can_reorder(inner, flow.bodies)):
        return False
    avals = inner.remove_batch_axes(outer.get_element_avals(args))
    axis_counts = [a + b for a, b in zip(outer.is_batched, inner.is_batched, strict=True)]
    # Work that is uniform along one of the axes would be repeated for each of its elements.
    nested_cost = min(flow.estimate_element_seconds(target, batch.is_batched) for batch in (outer, inner))
    if flow.estimate_element_seconds(target, list(map(bool, axis_counts))) > 2 * nested_cost:
        return False
    operands = list(zip(avals, axis_counts, strict=True))
    max_size = max([MAX_BROADCAST_SIZE, *(array_sizes.count_elements(aval) for aval, count in operands if count == 2)])
    broadcast = [aval for aval, count in operands if count == 1]
    broadcast_bytes = outer.size * inner.size * sum(map(array_sizes.count_bytes, broadcast))
    return broadcast_bytes <= body_costs.MAX_EXTRA_BYTES // 2 and all(
        array_sizes.count_elements(x) <= max_size for x in broadcast
    )


def _lower_nested(target: Target, flow: DivergentFlow, batches: Sequence[Batch], args: Arrays) -> Arrays:
    """Lower `flow`, flattening its batch axes into one if that is legal and profitable."""
    if len(batches) == 1:
        return flow.lower(target, batches[0], *args)
    outer, inner, *remaining = batches
    if not _can_flatten(target, flow, outer, inner, args):
        return _expand_innermost(batches, partial(flow.disable_reordering().lower, target), *args)
    sizes, has_axes = (outer.size, inner.size), list(zip(outer.is_batched, inner.is_batched, strict=True))

    def flatten_axes(x: Array, has_axis: tuple[bool, bool]) -> Array:
        x = jnp.expand_dims(x, [axis for axis, is_present in enumerate(has_axis) if not is_present])
        return jnp.broadcast_to(x, (*sizes, *x.shape[2:])).reshape(outer.size * inner.size, *x.shape[2:])

    flat_batch = inner.with_size(outer.size * inner.size).with_batched_flags(list(map(any, has_axes)))
    flat_args = [flatten_axes(x, flags) if any(flags) else x for x, flags in zip(args, has_axes, strict=True)]
    return [y.reshape(*sizes, *y.shape[1:]) for y in _lower_nested(target, flow, [flat_batch, *remaining], flat_args)]


def lower_flow(target: Target, *args: Array, program: BatchedProgram, flow: DivergentFlow) -> Arrays:
    return _lower_nested(target, flow, _get_batches(program), args)


def expand_flow(*args: Array, program: BatchedProgram, flow: DivergentFlow) -> Arrays:
    return _expand_innermost(_get_batches(program), flow.expand, *args)


def expand_sequentially(*args: Array, program: BatchedProgram, flow: DivergentFlow) -> Arrays:
    return _expand_innermost(_get_batches(program), flow.run_sequentially, *args)


def expand_for_autodiff(*args: Array, program: BatchedProgram, flow: DivergentFlow) -> Arrays:
    batches, hazard = _get_batches(program), custom_derivatives.find_max_hazard(flow.bodies)
    if hazard is Hazard.CROSS_ELEMENT:  # outside a region, lax's rule batches it
        return _map_nested(batches, flow.run_element, *args)
    flow = flow if len(batches) == 1 else flow.disable_reordering()
    expansion = flow.run_sequentially if hazard is Hazard.EFFECTS else partial(flow.expand_for_autodiff, hazard)
    return _expand_innermost(batches, expansion, *args)
