"""The time, memory and code size of a body under `vmap`. A strategy must be profitable in all three."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from stagedflow._compat.jaxprs import Atom, Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._cost.model import get_cost_model
from stagedflow._ir import array_sizes, dataflow, traits, walk
from stagedflow._ir.lists import filter_list
from stagedflow._ir.trait_table import Kind

# The bytes that a strategy may use in addition to those of lax's rule.
MAX_EXTRA_BYTES = 15 << 20
# XLA:CPU fuses all elementwise branches into one function. A branch must take this many seconds to get its own.
MIN_OUTLINED_SECONDS = 2e-3
# The cost model is evaluated at this batch size and at twice it, to separate the fixed and the per-element cost.
_REFERENCE_BATCH_SIZE = 64
# The effective number of comparisons for each index that is sorted.
_COMPARISONS_PER_INDEX = 4
_FUSIBLE = {Kind.FREE, Kind.MOVE, Kind.CHEAP, Kind.MODERATE, Kind.EXPENSIVE, Kind.REDUCTION, Kind.READ, Kind.CALL}
# The model's overhead assumes no fusion. A body without these kinds of operation has only a fraction of it.
_SEPARATELY_DISPATCHED = {Kind.DOT, Kind.WRITE, Kind.LIBRARY, Kind.OTHER}
_FUSED_OVERHEAD_FRACTION = 1 / 8


def estimate_reordering_seconds(target: Target, inputs: Sequence[Atom] = (), outputs: Sequence[Atom] = ()) -> float:
    """Estimate the time to sort one batch element's index, gather its `inputs` and scatter its `outputs`."""
    model, atoms = get_cost_model(target), [*inputs, *outputs]
    if not target.is_cpu:  # an accelerator never sorts, so only storing and loading the values counts
        return model.estimate_load_seconds(2 * array_sizes.count_total_bytes(atoms))
    term_counts = {
        "xla_sort_comparisons": _COMPARISONS_PER_INDEX,
        "xla_gather_indices": len(inputs),
        "xla_scatter_indices": len(outputs),
        "xla_gather_elements": array_sizes.count_total_elements(atoms),  # whole rows are copied in both directions
    }
    return model.to_seconds(term_counts)


def _estimate_seconds(target: Target, body: Jaxpr, is_batched: Sequence[bool]) -> tuple[float, float]:
    """Return the time of `body` for each batch element, and the fixed time of one loop iteration that runs it."""
    model, size = get_cost_model(target), _REFERENCE_BATCH_SIZE
    batch_seconds = model.estimate_jaxpr_seconds(body, size, is_batched)
    batched_seconds = max(model.estimate_jaxpr_seconds(body, 2 * size, is_batched) - batch_seconds, 0)
    overhead_seconds = model.estimate_jaxpr_seconds(body, size, is_batched, with_overhead=True) - batch_seconds
    overhead_seconds += model.loop_step_seconds
    if not any(traits.get_kind(eqn) in _SEPARATELY_DISPATCHED for eqn in walk.walk(body)):
        overhead_seconds *= _FUSED_OVERHEAD_FRACTION
    return batched_seconds / size, max(batch_seconds - batched_seconds, 0) + overhead_seconds


@dataclasses.dataclass(frozen=True)
class BodyCost:
    """The cost of one body under `vmap`, according to the target's cost model."""

    element_seconds: float  # seconds for each batch element
    fixed_seconds: float  # seconds for each execution, independent of the batch size
    reordering_seconds: float  # for each batch element
    is_fused: bool  # XLA can fuse the body with the surrounding code, and store no intermediate result
    input_bytes: int  # of one element's batched inputs
    output_bytes: int  # of one element's results
    broadcast_bytes: int  # of the unbatched dot operands, which lax's rule for `cond` copies for each element

    @classmethod
    def estimate(cls, target: Target, body: Jaxpr, is_batched: Sequence[bool]) -> "BodyCost":
        used = set(dataflow.find_free_variables(body.eqns))
        batched, unbatched = (
            [x for x in filter_list(body.invars, is_batched, flag) if x in used] for flag in (True, False)
        )
        varying = dataflow.find_dependents(body, batched)
        dots = (eqn for eqn in body.eqns if traits.get_kind(eqn) is Kind.DOT and eqn.outvars[0] in varying)
        dot_operands = {var for eqn in dots for var in dataflow.filter_variables(eqn.invars)}
        broadcast_bytes = array_sizes.count_total_bytes(var for var in unbatched if var in dot_operands)
        element_seconds, fixed_seconds = _estimate_seconds(target, body, is_batched)
        return cls(
            element_seconds,
            # Each execution loads the unbatched weights, however few batch elements it has.
            fixed_seconds + get_cost_model(target).estimate_load_seconds(broadcast_bytes),
            reordering_seconds=estimate_reordering_seconds(target, batched, body.outvars),
            is_fused=all(traits.get_kind(eqn) in _FUSIBLE or traits.get_name(eqn) == "cond" for eqn in walk.walk(body)),
            input_bytes=array_sizes.count_total_bytes(batched),
            output_bytes=array_sizes.count_total_bytes(body.outvars),
            broadcast_bytes=broadcast_bytes,
        )

    def is_outlining_profitable(self, batch_size: int) -> bool:
        """Return whether a branch is worth compiling separately from the others on a CPU."""
        return not self.is_fused or batch_size * self.element_seconds >= MIN_OUTLINED_SECONDS

    def fits_memory_budget(self, batch_size: int, is_differentiated: bool) -> bool:
        """Return whether there is memory to store the inputs and results of a branch that runs separately."""
        stored_bytes = self.output_bytes + (self.input_bytes if self.is_fused or is_differentiated else 0) + 12
        return batch_size * (stored_bytes * (5 if is_differentiated else 1) - self.broadcast_bytes) <= MAX_EXTRA_BYTES


def get_nesting_depth(body: Jaxpr) -> int:
    """Each level of `cond` or `while` can double the code size, so deeply nested bodies get only one expansion."""
    return walk.get_nesting_depth(body, "cond", "while")


def round_to_power_of_two(value: float, maximum: int) -> int:
    return min(1 << round(np.log2(max(value, 1))), max(maximum, 1))
