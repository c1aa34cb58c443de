"""Strategy selection for a `cond` whose batch elements take different branches."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from jax import Array, lax

from stagedflow._compat.lowering import Target
from stagedflow._cost.model import get_cost_model
from stagedflow._ir.batch import Batch
from stagedflow._ir.define import define
from stagedflow._ir.views import Cond
from stagedflow._passes.context import PassContext
from stagedflow._rules.vmap import batch_elements, body_costs, custom_derivatives
from stagedflow._rules.vmap.batch_elements import Arrays
from stagedflow._rules.vmap.body_costs import BodyCost
from stagedflow._rules.vmap.custom_derivatives import Hazard
from stagedflow._rules.vmap.divergent_flow import DivergentFlow
from stagedflow._rules.vmap.grouping import Grouping
from stagedflow._rules.vmap.masked_branches import BatchedBranches, Isolation

PASS_NAME = "group_lanes"
# A branch is skipped if no element takes it, provided that it takes this many times as long as a conditional. On an
# accelerator, a conditional makes the host wait for the device.
MIN_SKIP_RATIO = 50
# The only target on which grouping runs. Autodiff plans for it, because the actual target is not yet known.
_SINGLE_CPU = Target(("cpu",), partitioned=False, exported=False)


class DivergentCond(DivergentFlow):
    # Under `jax.checkpoint` a gradient starts as a JVP, and grouping is possible only if it precedes that JVP.
    prefers_elementwise_jvp = False

    def run_element(self, *args: Array) -> Arrays:
        return Cond(args[0], self.bodies, args[1:]).bind()

    def _estimate_costs(self, target: Target, is_batched: Sequence[bool]) -> list[BodyCost]:
        return [BodyCost.estimate(target, branch, is_batched[1:]) for branch in self.bodies]

    def estimate_element_seconds(self, target: Target, is_batched: Sequence[bool]) -> float:
        branch_seconds = sum(cost.element_seconds for cost in self._estimate_costs(target, is_batched))
        return body_costs.estimate_reordering_seconds(target) + branch_seconds

    def _create_branches(self, batch: Batch, args: Arrays, isolation: Isolation) -> BatchedBranches:
        return BatchedBranches(
            batch.with_batched_flags(batch.is_batched[1:]), self.bodies, args[0], args[1:], isolation
        )

    def expand(self, batch: Batch, *args: Array) -> Arrays:
        return self._create_branches(batch, args, Isolation.UNSAFE_DERIVATIVES).run_masked()

    def expand_for_autodiff(self, hazard: Hazard, batch: Batch, *args: Array) -> Arrays:
        isolation = Isolation.UNSAFE_DERIVATIVES if hazard is Hazard.UNSAFE else Isolation.DERIVATIVES
        branches = self._create_branches(batch, args, isolation)
        unsafe_bodies = (body for body in self.bodies if custom_derivatives.find_max_hazard([body]) is Hazard.UNSAFE)
        if any(map(branches.has_large_unbatched_floats, unsafe_bodies)):
            return self.run_sequentially(batch, *args)
        # The elements that pad a chunk are inactive too.
        has_custom_vjp = any(custom_derivatives.has_custom_vjp(eqn) for body in self.bodies for eqn in body.eqns)
        if hazard or has_custom_vjp or not batch_elements.can_reorder(batch, self.bodies):
            return branches.run_masked()
        if (grouping := self._plan_grouping(branches, self._estimate_costs(_SINGLE_CPU, batch.is_batched))) is None:
            return branches.run_masked()
        (is_grouped,) = _is_grouped.bind(branches.index, grouping=grouping, context=self.context)
        return Cond.trace(is_grouped, [branches.run_masked, partial(grouping.run_branches, branches)]).bind()

    def lower(self, target: Target, batch: Batch, *args: Array) -> Arrays:
        branches = self._create_branches(batch, args, Isolation.VALUES)
        costs = self._estimate_costs(target, batch.is_batched)
        skippable = _find_skippable_branches(costs, batch, target)
        if (reason := batch_elements.find_reordering_blocker(batch, self.bodies, target)) and self.context:
            self.context.report_missed(PASS_NAME, reason)
        if reason or self.context is None or (grouping := self._plan_grouping(branches, costs)) is None:
            return branches.run_masked(skippable)
        self.context.report_applied(PASS_NAME, str(grouping))
        run_grouped = partial(grouping.run_branches, branches, skippable)
        if grouping.is_always_profitable:
            return run_grouped()
        # Grouping is profitable if no element takes its only branch, so in the masked case some element does.
        taken = grouping.branch_indices if len(grouping.branch_indices) == 1 else ()
        run_masked = partial(branches.run_masked, skippable, taken)
        return Cond.trace(grouping.is_profitable(branches.index), [run_masked, run_grouped]).bind()

    def _plan_grouping(self, branches: BatchedBranches, costs: Sequence[BodyCost]) -> Grouping | None:
        if self.context is None or not self.context.is_pass_enabled(PASS_NAME):
            return None
        batch_size, is_differentiated = branches.batch.size, branches.is_differentiated
        if (grouping := Grouping.create_plan(costs, batch_size)) is None or branches.buffers:
            return self.context.report_missed(
                PASS_NAME, "the branches are too cheap to amortize reordering and compilation"
            )
        if not all(cost.fits_memory_budget(batch_size, is_differentiated) for cost in grouping.costs):
            return self.context.report_missed(PASS_NAME, "it would take too much memory")
        is_compiled_twice = is_differentiated or not grouping.is_always_profitable
        if is_compiled_twice and max(map(body_costs.get_nesting_depth, self.bodies)) > 1:
            return self.context.report_missed(PASS_NAME, "the branches nest too deep to be compiled twice")
        return grouping


def _find_skippable_branches(costs: Sequence[BodyCost], batch: Batch, target: Target) -> list[int]:
    """Return the branches to skip if no element takes them. That may never occur, so the test must be negligible."""
    if target.partitioned or not isinstance(batch.size, int):
        return []
    min_batch_seconds = MIN_SKIP_RATIO * get_cost_model(target).conditional_seconds
    min_element_seconds = max(sum(cost.element_seconds for cost in costs) / 8, min_batch_seconds / batch.size)

    def is_skippable(cost: BodyCost) -> bool:
        if cost.element_seconds < max(cost.reordering_seconds, min_element_seconds):
            return False
        return (not target.is_cpu or cost.is_outlining_profitable(batch.size)) and cost.fits_memory_budget(
            batch.size, False
        )

    return [i for i, cost in enumerate(costs) if is_skippable(cost)]


def _lower_is_grouped(target: Target, index: Array, grouping: Grouping, context: PassContext) -> Arrays | None:
    if not target.is_unpartitioned_cpu:
        return context.report_missed(PASS_NAME, batch_elements.NEEDS_SINGLE_CPU)
    context.report_applied(PASS_NAME, str(grouping))
    if grouping.is_always_profitable:
        return [lax.full_like(index, 1, shape=())]
    return [grouping.is_profitable(index).astype(np.int32)]


# Autodiff precedes the choice of target, so it differentiates both strategies. The selection is a value that is saved
# for the backward pass, which may be compiled separately and for another target.
_is_grouped = define("is_grouped", lambda index, **_: [lax.full_like(index, 0, shape=())], lowering=_lower_is_grouped)
