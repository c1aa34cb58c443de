"""Compaction of a sparse while loop: the active elements run in a small window, which is refilled when half empty."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array, lax

from stagedflow._ir import values
from stagedflow._ir.views import Cond, While
from stagedflow._rules.vmap import batch_elements
from stagedflow._rules.vmap.batch_elements import Arrays
from stagedflow._rules.vmap.body_costs import MAX_EXTRA_BYTES, BodyCost, round_to_power_of_two

# An iteration is sparse if at most one in this many batch elements is active.
MIN_SPARSITY = 3
# The ratio of the per-element cost of one iteration of a window to its fixed cost.
WINDOW_EFFICIENCY = 2
# The minimum time of one iteration of the whole batch for which a second loop is compiled.
MIN_STEP_SECONDS = 2.5e-5
# The bytes for each batch element that counting and sorting the indices need.
INDEX_BYTES = 13

# (active, consts, carry) -> (active, carry)
WindowStep = Callable[[Array, Arrays, Arrays], tuple[Array, Arrays]]


def _sort_indices(indices: Array) -> Array:
    return lax.sort(indices, is_stable=False)


@dataclasses.dataclass(frozen=True)
class Compaction:
    """It starts after `delay_steps` sparse iterations, whose wasted time about equals its startup cost."""

    window_size: int
    delay_steps: int

    @classmethod
    def create_plan(cls, cost: BodyCost, batch_size: int) -> "Compaction | None":
        element_cost = cost.element_seconds + cost.reordering_seconds / 16  # the second term is for the selects
        if batch_size < 2 * MIN_SPARSITY or batch_size * element_cost < max(
            2 * MIN_SPARSITY * cost.fixed_seconds, MIN_STEP_SECONDS
        ):
            return None
        if batch_size * (INDEX_BYTES - cost.output_bytes / 4) > MAX_EXTRA_BYTES:
            return None
        window_size = round_to_power_of_two(
            WINDOW_EFFICIENCY * cost.fixed_seconds / element_cost, batch_size // (2 * MIN_SPARSITY)
        )
        return cls(window_size, math.ceil(cost.reordering_seconds / element_cost))

    def count_sparse_steps(self, previous_count: Array, active_count: Array, batch_size: int) -> Array:
        return previous_count + (active_count <= batch_size // MIN_SPARSITY).astype(np.int32)

    def finish_loop(
        self,
        step_window: WindowStep,
        active: Array,
        active_count: Array,
        consts: Arrays,
        is_const_batched: Sequence[bool],
        carry: Arrays,
    ) -> list[Array]:
        """Return the final carry of the batch, in which `active_count` elements are still `active`.

        The window slides along a queue of their indices. After each run, the elements that are still active move to
        the end of the window, and it advances past the others.
        """
        size, all_indices = np.int32(len(active)), batch_elements.create_indices(active)

        def create_empty_queue() -> list[Array]:
            return [lax.full_like(all_indices, size)]

        def create_queue() -> list[Array]:
            return [_sort_indices(values.select(active, all_indices, size))]

        def has_pending(start: Array, queue: Array, *_: Array) -> Array:
            return values.get_row(queue, start) < size

        def run_window(start: Array, queue: Array, *carry: Array) -> list[Array]:
            indices = lax.dynamic_slice_in_dim(queue, start, self.window_size, allow_negative_indices=False)
            pairs = zip(consts, is_const_batched, strict=True)
            window_consts = [batch_elements.gather_rows(x, indices) if is_batched else x for x, is_batched in pairs]
            can_refill = has_pending(start + self.window_size, queue)
            refill_count = can_refill.astype(np.int32) * np.int32(self.window_size // 2)

            def run_step(_: Array, mask: Array, *window_carry: Array) -> list[Array]:
                mask, next_carry = step_window(mask, window_consts, list(window_carry))
                return [batch_elements.count_true(mask), mask, *next_carry]

            state = [lax.full_like(refill_count, self.window_size), indices < size]
            state += [batch_elements.gather_rows(x, indices) for x in carry]
            count, mask, *window_carry = While.trace(lambda count, *_: count > refill_count, run_step, state).bind()
            unfinished = _sort_indices(values.select(mask, indices, np.int32(-1)))
            queue = lax.dynamic_update_slice_in_dim(queue, unfinished, start, 0, allow_negative_indices=False)
            updated = [
                batch_elements.scatter_rows(x, indices, rows) for x, rows in zip(carry, window_carry, strict=True)
            ]
            return [start + (self.window_size - count), queue, *updated]

        start = lax.full_like(all_indices, 0, shape=())
        (queue,) = Cond.trace(active_count > 0, [create_empty_queue, create_queue]).bind()
        return While.trace(has_pending, run_window, [start, queue, *carry]).bind()[2:]
