"""The knobs of the transformation rules, in the format of `tuning.KNOBS`."""

import dataclasses
from unittest.mock import patch

from stagedflow._rules.grad import checkpoints
from stagedflow._rules.vmap import body_costs, compaction, cond_strategies, grouping, masked_branches, masked_writes
from tests.differential.patches import patch_result


def _patch_element_cost(fixed_cost_ratio):
    """Make batch elements expensive. The ratio of the fixed cost to an element's determines the chunk size."""

    def inflate_cost(cost):
        element_cost = 1e6 * (cost.element_seconds + 8e-10)
        return dataclasses.replace(
            cost, element_seconds=element_cost, fixed_seconds=element_cost * fixed_cost_ratio, is_fused=False
        )

    return [patch_result(body_costs.BodyCost, "estimate", inflate_cost)]


def _patch_chunk_size(factor):
    def get_chunk_size(_, max_size):
        return max(1, factor * max_size)

    return [
        patch.object(grouping, "round_to_power_of_two", get_chunk_size),
        patch.object(compaction, "round_to_power_of_two", get_chunk_size),
    ]


KNOBS = {
    "element_cost": ((0.01, 0.1, 0.5, 1), _patch_element_cost),
    "slowdown": ((0, 0.5, 2), lambda n: [patch.multiple(grouping, CHUNK_SLOWDOWN=n)]),
    "chunk_size": ((1, 2), _patch_chunk_size),
    "sparsity": ((2,), lambda n: [patch.multiple(compaction, MIN_SPARSITY=n)]),
    "max_copied": ((0, 1000), lambda n: [patch.multiple(masked_branches, MAX_BROADCAST_FLOATS=n)]),
    "buffer_ratio": ((2, 2, 4), lambda n: [patch.multiple(masked_writes, MIN_BUFFER_RATIO=n, MIN_BUFFER_SIZE=n)]),
    "skip_threshold": ((50, 50, 1e30), lambda n: [patch.multiple(cond_strategies, MIN_SKIP_RATIO=n)]),
    "checkpoint_slots": ((1, 2, 3), lambda n: [patch.multiple(checkpoints, MAX_SLOTS=n)]),
    "outlining_threshold": ((0,), lambda n: [patch.multiple(body_costs, MIN_OUTLINED_SECONDS=n)]),
}
