"""Strategies for a while loop whose trip count differs between batch elements."""

from jax import Array, lax

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._ir import dataflow, traits, uniformity, values, walk
from stagedflow._ir.batch import Batch
from stagedflow._ir.lists import filter_list, merge_lists, split_list
from stagedflow._ir.region import run_in_region
from stagedflow._ir.trait_table import Kind
from stagedflow._ir.views import While
from stagedflow._rules.vmap import batch_elements, body_costs, inactive_elements, masked_writes
from stagedflow._rules.vmap.batch_elements import Arrays
from stagedflow._rules.vmap.compaction import Compaction
from stagedflow._rules.vmap.divergent_flow import DivergentFlow

PASS_NAME = "drop_lanes"


def _select_carry(mask: Array, new: Array, old: Array) -> Array:
    return values.cast_like(values.select(mask, new, old), typeof(old))


def _has_conditional_write(body: Jaxpr) -> bool:
    branches = (
        inner for eqn in walk.walk(body) if traits.get_name(eqn) == "cond" for inner in traits.get_subjaxprs(eqn)
    )
    return any(traits.get_kind(eqn) is Kind.WRITE for branch in branches for eqn in walk.walk(branch))


class DivergentWhile(DivergentFlow):
    """`bodies` are the body and the condition, which both take all operands."""

    # The expansion stores the carry twice, which only reverse mode needs.
    prefers_elementwise_jvp = True

    @property
    def body(self) -> Jaxpr:
        return self.bodies[0]

    @property
    def cond(self) -> Jaxpr:
        return self.bodies[1]

    @property
    def const_count(self) -> int:
        return len(self.body.invars) - len(self.body.outvars)

    def run_element(self, *args: Array) -> Arrays:
        return While.from_shared_consts(self.cond, self.body, args).bind()

    def _find_buffers(self, allow_reads: bool) -> set[int]:
        """Return the indices of the carries that are updated by masked writes."""
        is_guarded = inactive_elements.find_unsafe_inputs(self.body)
        if not allow_reads:
            is_guarded = [a or b for a, b in zip(is_guarded, dataflow.find_used_inputs(self.cond), strict=True)]
        buffers = masked_writes.find_buffers([self.body], is_guarded, allow_reads)
        return {index for index, input_index in buffers.items() if input_index == self.const_count + index}

    def _initialize_loop(self, batch: Batch, args: Arrays) -> tuple[Array, list[Array], list[Array], Batch]:
        """Return the initial mask, the constants, the carry broadcast to the batch, and the `Batch` of the last two."""
        count = self.const_count
        active, *carry = batch.map(lambda *inputs: [*jaxprs.run(self.cond, *inputs), *inputs[count:]], *args)
        return (
            active,
            list(args[:count]),
            carry,
            batch.with_batched_flags([*batch.is_batched[:count], *[True] * len(carry)]),
        )

    def expand(self, batch: Batch, *args: Array) -> Arrays:
        """An element that has exited repeats its last iteration, so the body receives no input that it would not."""
        entered, consts, initial, batch = self._initialize_loop(batch, args)
        buffers = self._find_buffers(allow_reads=False)
        is_buffer = [i in buffers for i in range(len(initial))]
        is_filled = [*batch.is_batched[: len(consts)], *(not flag for flag in is_buffer)]
        consts, carry = split_list(
            inactive_elements.fill_inactive(entered, [*consts, *initial], is_filled), len(consts)
        )

        def step_element(is_active: Array, *operands: Array) -> list[Array]:
            element_consts, last_inputs, last_outputs = split_list(operands, len(consts), len(carry))
            pairs = zip(
                filter_list(last_outputs, is_buffer, False), filter_list(last_inputs, is_buffer, False), strict=True
            )
            inputs = [_select_carry(is_active, *pair) for pair in pairs]
            full_carry = merge_lists(is_buffer, filter_list(last_outputs, is_buffer), inputs)
            outputs = masked_writes.run_masked(buffers, is_active, self.body, *element_consts, *full_carry)
            return [is_active & jaxprs.run(self.cond, *element_consts, *outputs)[0], *inputs, *outputs]

        def step_batch(active: Array, *state: Array) -> list[Array]:
            inputs, last_outputs = split_list(state, len(carry) - len(buffers))
            last_inputs = merge_lists(is_buffer, filter_list(last_outputs, is_buffer), inputs)
            step_operands = batch.with_batched_flags([True, *batch.is_batched, *[True] * len(carry)])
            return step_operands.map(step_element, active, *consts, *last_inputs, *last_outputs)

        state = [entered, *filter_list(carry, is_buffer, False), *carry]
        loop = While.trace(lambda active, *_: lax.reduce_or(active, [0]), step_batch, state, like=self.body)
        final = run_in_region(loop.bind, options=self.options._replace(progress=None, unroll=1))[
            len(state) - len(carry) :
        ]
        triples = zip(final, initial, is_buffer, strict=True)
        return [new if flag else _select_carry(entered, new, old) for new, old, flag in triples]

    def _plan_compaction(self, target: Target, batch: Batch) -> Compaction | None:
        if self.context is None or not self.context.is_pass_enabled(PASS_NAME):
            return None
        if reason := batch_elements.find_reordering_blocker(batch, self.bodies, target):
            return self.context.report_missed(PASS_NAME, reason)
        if self.options.progress is not None or body_costs.get_nesting_depth(self.body) > 2:
            return self.context.report_missed(
                PASS_NAME, "the loop has a progress bar, or nests too deep to be compiled twice"
            )
        cost = body_costs.BodyCost.estimate(target, self.body, batch.is_batched)
        if (compaction := Compaction.create_plan(cost, batch.size)) is None:
            return self.context.report_missed(
                PASS_NAME, "the batch is too small for the cost of a step, or too large to index"
            )
        self.context.report_applied(
            PASS_NAME, f"{compaction.window_size} batch elements at a time, once most have finished"
        )
        return compaction

    def _step_masked(
        self, batch: Batch, active: Array, inputs: Arrays, carry: Arrays, entered: Array | None = None
    ) -> list[list[Array]]:
        """Run one iteration. Return the next mask, the next `carry`, and the next unbatched carries of `inputs`."""
        count, buffers = self.const_count, self._find_buffers(allow_reads=True)
        is_unsafe = inactive_elements.find_unsafe_inputs(self.body)
        is_filled = [a and b for a, b in zip(is_unsafe, batch.is_batched, strict=True)]
        # The constants of an element that `entered` the loop are safe. With that invariant mask, XLA can hoist them.
        has_safe_inputs = active if entered is None or any(is_unsafe[count:]) else entered

        def step_element(is_active: Array, *operands: Array) -> list[Array]:
            body_inputs, consts, old_carry = split_list(operands, len(inputs), count)
            outputs = masked_writes.run_masked(buffers, is_active, self.body, *body_inputs)
            pairs = enumerate(zip(outputs, old_carry, strict=True))
            new_carry = [new if i in buffers else _select_carry(is_active, new, old) for i, (new, old) in pairs]
            stays_active = is_active & jaxprs.run(self.cond, *consts, *new_carry)[0]
            return [stays_active, *new_carry, *filter_list(outputs, batch.is_batched[count:], False)]

        step_operands = batch.with_batched_flags(
            [True, *batch.is_batched, *batch.is_batched[:count], *[True] * len(carry)]
        )
        safe_inputs = inactive_elements.fill_inactive(has_safe_inputs, inputs, is_filled)
        results = step_operands.map_keeping_uniform(step_element, active, *safe_inputs, *inputs[:count], *carry)
        return split_list(results, 1, len(carry))

    def _find_batched_carries(self, target: Target, batch: Batch, args: Arrays) -> list[bool]:
        """A uniform counter stays unbatched, so that indexing with it is a slice instead of a gather.

        A `cond` on that counter would stay a conditional, though. XLA then copies a buffer that a branch writes, where
        predication only masks the write, and an accelerator synchronizes with the host.
        """
        if not target.is_cpu or _has_conditional_write(self.body):
            return [True] * len(self.body.outvars)
        buffers = self._find_buffers(allow_reads=True)
        is_varying = [flag or i - self.const_count in buffers for i, flag in enumerate(batch.is_batched)]
        loop = While.from_shared_consts(self.cond, self.body, args)
        return uniformity.find_varying_inputs(loop, is_varying, batch.axis)[self.const_count :]

    def lower(self, target: Target, batch: Batch, *args: Array) -> Arrays:
        """The batch runs in lockstep until every element has exited or compaction starts."""
        entered, consts, carry, broadcast_batch = self._initialize_loop(batch, args)
        compaction = self._plan_compaction(target, broadcast_batch)
        is_const_batched = batch.is_batched[: len(consts)]
        is_carry_batched = self._find_batched_carries(target, batch, args)
        body_batch = batch.with_batched_flags([*is_const_batched, *is_carry_batched])
        # Compaction needs two counters: the number of sparse iterations, and the number of active elements.
        counters = [lax.full_like(count := batch_elements.count_true(entered), 0), count] if compaction else []

        def step_batch(active: Array, *state: Array) -> list[Array]:
            counters, carry, unbatched = split_list(state, 2 if compaction else 0, len(is_carry_batched))
            inputs = [*consts, *merge_lists(is_carry_batched, filter_list(carry, is_carry_batched), unbatched)]
            (active,), carry, unbatched = self._step_masked(body_batch, active, inputs, carry, entered)
            if compaction:
                active_count = batch_elements.count_true(active)
                counters = [compaction.count_sparse_steps(counters[0], active_count, batch.size), active_count]
            return [active, *counters, *carry, *unbatched]

        def should_continue(active: Array, *state: Array) -> Array:
            return (state[1] > 0) & (state[0] < compaction.delay_steps) if compaction else lax.reduce_or(active, [0])

        state = [entered, *counters, *carry, *filter_list(args[len(consts) :], is_carry_batched, False)]
        loop = While.trace(should_continue, step_batch, state, like=self.body)
        (active,), counters, carry, _ = split_list(loop.bind(), 1, len(counters), len(carry))
        if compaction is None:
            return carry
        window_batch = broadcast_batch.with_size(compaction.window_size)

        def step_window(active: Array, consts: Arrays, carry: Arrays) -> tuple[Array, Arrays]:
            (active,), carry, _ = self._step_masked(window_batch, active, [*consts, *carry], carry)
            return active, carry

        return compaction.finish_loop(step_window, active, counters[1], consts, is_const_batched, carry)
