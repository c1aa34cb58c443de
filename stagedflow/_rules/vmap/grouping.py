"""Running each branch only on the batch elements that take it. They are sorted into chunks of one branch each."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stagedflow._ir import dataflow, values
from stagedflow._ir.lists import filter_list, merge_lists
from stagedflow._ir.views import Cond, Scan, While
from stagedflow._rules.vmap import batch_elements
from stagedflow._rules.vmap.batch_elements import Arrays
from stagedflow._rules.vmap.body_costs import BodyCost, round_to_power_of_two
from stagedflow._rules.vmap.masked_branches import BatchedBranches

# The minimum time of the whole batch for which it is sorted.
MIN_BATCH_SECONDS = 1e-4
# A chunk runs on one thread, whereas the whole batch may use several.
CHUNK_SLOWDOWN = 2

Case = Callable[[], list[Array]]


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The expensive branches, which are at `branch_indices`, run on chunks of `chunk_size` batch elements."""

    branch_indices: tuple[int, ...]
    costs: tuple[BodyCost, ...]
    chunk_size: int

    @classmethod
    def create_plan(cls, costs: Sequence[BodyCost], batch_size: int) -> "Grouping | None":
        max_cost = max(cost.element_seconds for cost in costs)
        branch_indices = tuple(i for i, cost in enumerate(costs) if 8 * cost.element_seconds >= max_cost)
        grouped = tuple(costs[i] for i in branch_indices)
        element_cost, fixed_cost = (
            sum(cost.element_seconds for cost in grouped),
            max(cost.fixed_seconds for cost in grouped),
        )
        if element_cost < 4 * max(cost.reordering_seconds for cost in grouped):
            return None
        if element_cost * batch_size < max(MIN_BATCH_SECONDS, 4 * fixed_cost * len(grouped)):
            return None
        if not all(cost.is_outlining_profitable(batch_size) for cost in grouped):
            return None
        if batch_size * (len(grouped) + 1) >= 1 << 31:  # the sort keys would overflow
            return None
        # Larger chunks have less overhead and more padding.
        chunk_size = round_to_power_of_two(math.sqrt(2 * batch_size * fixed_cost / element_cost), batch_size // 4)
        return cls(branch_indices, grouped, chunk_size)

    def __str__(self) -> str:
        return f"branches {list(self.branch_indices)}, {self.chunk_size} batch elements at a time"

    @property
    def is_always_profitable(self) -> bool:
        element_costs = [cost.element_seconds for cost in self.costs]
        return sum(element_costs) >= (CHUNK_SLOWDOWN + 1) * max(element_costs)

    def is_profitable(self, index: Array) -> Array:
        """Compute whether, for this `index`, grouping beats running each taken branch on the whole batch."""
        gain = lax.full((), -len(index) * max(cost.reordering_seconds for cost in self.costs), np.float32)
        is_none_taken = lax.full((), True)
        for branch_index, cost in zip(self.branch_indices, self.costs, strict=True):
            count = batch_elements.count_true(lax.eq(index, np.int32(branch_index))).astype(np.float32)
            element_cost = np.float32(CHUNK_SLOWDOWN * cost.element_seconds + cost.fixed_seconds / self.chunk_size)
            grouped_cost = (count + np.float32(self.chunk_size / 2)) * element_cost
            gain += lax.sign(count) * (np.float32(len(index) * cost.element_seconds) - grouped_cost)
            is_none_taken &= count == 0
        return (gain > 0) | is_none_taken

    def _sort_keys(self, index: Array, branch_count: int) -> Array:
        """Return `group * batch_size + element_index`, sorted. The ungrouped branches form a last group."""
        group_count = len(self.branch_indices)
        groups = np.full(branch_count, group_count, np.int32)
        groups[list(self.branch_indices)] = range(group_count)
        group = index if group_count == branch_count else batch_elements.gather_rows(jnp.asarray(groups), index)
        return lax.sort(group * np.int32(len(index)) + batch_elements.create_indices(index), is_stable=False)

    def _locate_chunk(self, keys: Array, start: Array) -> tuple[Array, Array, Array, Array]:
        """Return the group of the chunk at `start`, its gather indices, its scatter indices, and the next `start`.

        A chunk is padded with its first element, so that a branch receives only inputs that take it.
        """
        size, first_key = np.int32(len(keys)), values.get_row(keys, start)
        group = lax.select(start < size, lax.div(first_key, size), lax.full_like(first_key, len(self.branch_indices)))
        window = lax.dynamic_slice_in_dim(keys, start, self.chunk_size, allow_negative_indices=False)
        indices = window - group * size
        is_in_chunk = (window >= first_key) & (indices < size) & (indices >= 0)
        gather_indices = values.select(is_in_chunk, indices, lax.rem(first_key, size))
        scatter_indices = values.select(is_in_chunk, indices, size)
        return group, gather_indices, scatter_indices, start + batch_elements.count_true(is_in_chunk)

    def run_branches(self, branches: BatchedBranches, skippable: Sequence[int] = ()) -> list[Array]:
        """Return the results of all batch elements. The ungrouped branches, with `skippable`, go to `run_masked`."""
        outputs = branches.run_masked(skippable, excluded=self.branch_indices)
        batch, args, bodies = branches.batch, branches.args, [branches.bodies[i] for i in self.branch_indices]
        keys, chunk_batch = self._sort_keys(branches.index, len(branches.bodies)), batch.with_size(self.chunk_size)
        is_used = map(any, zip(*map(dataflow.find_used_inputs, bodies), strict=True))
        is_gathered = [a and b for a, b in zip(batch.is_batched, is_used, strict=True)]
        ungathered = filter_list(list(zip(args, batch.is_batched, strict=True)), is_gathered, False)
        invariant_inputs = [x[: self.chunk_size] if is_batched else x for x, is_batched in ungathered]
        start = lax.full_like(keys, 0, shape=())

        def gather_inputs(indices: Array) -> list[Array]:
            return [batch_elements.gather_rows(x, indices) for x in filter_list(args, is_gathered)]

        def run_chunk(group: Array, gathered: Arrays, *default_cases: Case) -> list[Array]:
            inputs = merge_lists(is_gathered, gathered, invariant_inputs)
            cases: list[Case] = [partial(batch_elements.map_jaxpr, chunk_batch, body, *inputs) for body in bodies]
            cases += default_cases
            return cases[0]() if len(cases) == 1 else Cond.trace(group, cases).bind()

        def has_chunk(start: Array, *_: Array) -> Array:
            return (start < len(keys)) & (values.get_row(keys, start) < len(bodies) * len(keys))

        def process_chunk(start: Array, *outputs: Array) -> list[Array]:
            group, gather_indices, scatter_indices, next_start = self._locate_chunk(keys, start)
            pairs = zip(outputs, run_chunk(group, gather_inputs(gather_indices)), strict=True)
            return [next_start, *(batch_elements.scatter_rows(output, scatter_indices, rows) for output, rows in pairs)]

        if not branches.is_differentiated:
            return While.trace(has_chunk, process_chunk, [start, *outputs]).bind()[1:]

        # For a gradient, the gathers and scatters are outside a loop that has a static length and saves no residuals.
        def locate_chunk(carry: list[Array], _: object) -> tuple[list[Array], list[Array]]:
            *location, next_start = self._locate_chunk(keys, *carry)
            return [next_start], location

        def create_zeros() -> list[Array]:
            return [values.zeros(aval, self.chunk_size) for aval in bodies[0].out_avals]

        @partial(jax.checkpoint, prevent_cse=False)
        def run_rematerialized(group: Array, *gathered: Array) -> list[Array]:
            return run_chunk(group, gathered, create_zeros)

        chunk_count = (len(keys) + len(bodies) * (self.chunk_size - 1)) // self.chunk_size
        _, groups, gather_indices, scatter_indices = Scan.trace(locate_chunk, [start], [], chunk_count).bind()
        scatter_indices = values.select(groups < len(bodies), scatter_indices, np.int32(len(keys))).reshape(-1)
        gathered = gather_inputs(gather_indices.reshape(-1))
        xs = [groups, *(x.reshape(chunk_count, self.chunk_size, *x.shape[1:]) for x in gathered)]
        ys = Scan.trace(lambda _, x: ([], run_rematerialized(*x)), [], xs, chunk_count).bind()
        results = [y.reshape(len(scatter_indices), *y.shape[2:]) for y in ys]
        return [
            batch_elements.scatter_rows(output, scatter_indices, y) for output, y in zip(outputs, results, strict=True)
        ]
