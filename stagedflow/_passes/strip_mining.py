"""Strip mining: run a scan in blocks of steps, and batch the operations outside the recurrence over each block."""

import dataclasses
import functools
from collections.abc import Container, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import get_array_type, typeof
from stagedflow._compat.jaxprs import Atom, Eqn, Var
from stagedflow._compat.properties import cached_property
from stagedflow._ir import array_sizes, dataflow, traits, values, walk
from stagedflow._ir.dataflow import collect_results
from stagedflow._ir.graph import get_def_use_graph
from stagedflow._ir.lists import split_list
from stagedflow._ir.trait_table import Kind
from stagedflow._ir.views import Scan, as_arrays
from stagedflow._passes.context import Loop, PassContext, get_memory_budget
from stagedflow._passes.strip_mining_analysis import (
    HOIST_PER_STEP,
    SINK_ACCUMULATIONS,
    SINK_OUTPUTS,
    Epilogue,
    Prologue,
    StepAnalysis,
    get_max_block_bytes,
    select_epilogue,
    select_prologue,
)

_PASS_NAMES = (HOIST_PER_STEP, SINK_OUTPUTS, SINK_ACCUMULATIONS)
_NO_GAIN = "no operation is significantly faster when batched over steps"
# The least trip count of a loop that is strip-mined. A block has at least half as many steps.
MIN_TRIP_COUNT = 8
# A remainder block compiles the body again. These are the most equations, and the least gain in one run for each.
MAX_DUPLICATED_EQUATIONS, MIN_GAIN_SECONDS_PER_EQUATION = 300, 2e-7
_FUSIBLE_KINDS = {Kind.FREE, Kind.MOVE, *array_sizes.ELEMENTWISE_KINDS}
# XLA computes a hash in a loop, whose state is this many times the size of the result.
_HASH_STATE_FACTOR = 6

# For a variable of the body, its values in all the steps of a block.
StackedValues = dict[Var, Array]


@dataclasses.dataclass(frozen=True)
class _Block:
    """Consecutive steps of a scan: the batched prologue, then the recurrence, then the batched epilogue."""

    analysis: StepAnalysis
    prologue: Prologue
    epilogue: Epilogue

    @property
    def loop(self) -> Scan:
        return self.analysis.loop

    @cached_property
    def _consts(self) -> dict[Var, Array]:
        return dict(zip(self.loop.inputs[0], as_arrays(self.loop.consts), strict=True))

    @cached_property
    def _addends(self) -> list[Atom]:
        return [atom for atoms in self.epilogue.addends_by_carry.values() for atom in atoms]

    @cached_property
    def _dot_paths(self) -> dict[Var, list[Eqn]]:
        """For each addend whose sum over steps is a single dot, the equations from its dot to the addend."""
        paths = {var: self.analysis.find_accumulated_dot(var) for var in dataflow.filter_variables(self._addends)}
        return {var: path for var, path in paths.items() if path and path[0] in self.epilogue.eqns}

    def _get_dot_path(self, addend: Atom) -> list[Eqn]:
        return self._dot_paths.get(addend, []) if type(addend) is Var else []

    @cached_property
    def _epilogue_outputs(self) -> list[Atom]:
        """The ys, and then each addend or the two operands of its dot."""
        expanded = (path[0].invars if (path := self._get_dot_path(atom)) else [atom] for atom in self._addends)
        return [*self.loop.outputs[1], *(atom for atoms in expanded for atom in atoms)]

    def estimate_step_bytes(self) -> int:
        """Return an upper estimate of the memory that each step adds to a block, apart from the xs and ys."""
        graph, eqns = get_def_use_graph(self.loop.body), [*self.prologue.eqns, *self.epilogue.eqns]
        variant_vars = self.analysis.variant_vars
        computed = (collect_results(eqns) & variant_vars) - collect_results(
            eqn for path in self._dot_paths.values() for eqn in path
        )
        is_fusible = lambda eqn: eqn is not None and traits.get_kind(eqn) in _FUSIBLE_KINDS
        stored = {
            var
            for var in computed
            if not (is_fusible(graph.get_defining_eqn(var)) and is_fusible(graph.get_sole_user(var)))
        }
        loaded = variant_vars.intersection(dataflow.find_free_variables(eqns, self._addends)) - set(self.loop.inputs[2])
        hashes = collect_results(eqn for eqn in eqns if traits.get_kind(eqn) is Kind.RANDOM)
        # A dot may transpose its operands, and XLA may end a fusion at any value.
        dot_operands = [atom for path in self._dot_paths.values() for atom in path[0].invars]
        largest_bytes = max((array_sizes.count_bytes(var.aval) for var in computed), default=0)
        hash_state_bytes = _HASH_STATE_FACTOR * max((array_sizes.count_bytes(var.aval) for var in hashes), default=0)
        return max(
            1, array_sizes.count_total_bytes([*stored, *loaded, *dot_operands]) + largest_bytes + hash_state_bytes
        )

    def _find_sources(self, outputs: Sequence[Atom], available: Container[Var]) -> list[Var]:
        """Return the variables among `available` that `outputs` are computed from."""
        eqns = dataflow.slice_backward(self.loop.body, outputs, available)
        return [var for var in dataflow.find_free_variables(eqns, outputs) if var in available]

    def _compute_batched(self, outputs: Sequence[Atom], stacked: StackedValues, step_count: int) -> list[Array]:
        sources = self._find_sources(outputs, stacked)

        def run_step(*args: Array) -> list[Array]:
            return dataflow.evaluate_slice(
                self.loop.body, self._consts | dict(zip(sources, args, strict=True)), outputs
            )

        return jax.vmap(run_step, axis_size=step_count)(*(stacked[var] for var in sources))

    def _trace_scan(
        self,
        carry_indices: Sequence[int],
        carry: list[Array],
        ys: list[Var],
        stacked: StackedValues,
        step_count: int,
        has_effects: bool,
    ) -> Scan:
        """Return the scan that advances the carries at `carry_indices`, and stacks `ys`."""
        body = self.loop.body
        carry_vars = [self.loop.inputs[1][index] for index in carry_indices]
        outputs = [*(body.outvars[index] for index in carry_indices), *ys]
        eqns = dataflow.slice_backward(body, outputs, stacked, has_effects)
        sources = [
            var for var in dataflow.find_free_variables(eqns, outputs) if var in stacked and var not in carry_vars
        ]

        def run_step(carry: Sequence[Array], xs: Sequence[Array]) -> list[list[Array]]:
            environment = self._consts | dict(zip([*sources, *carry_vars], [*xs, *carry], strict=True))
            return split_list(dataflow.evaluate_slice(body, environment, outputs, has_effects), len(carry_indices))

        initial_carry, xs = [carry[index] for index in carry_indices], [stacked[var] for var in sources]
        scan = Scan.trace(run_step, initial_carry, xs, step_count, reverse=self.loop.reverse)
        return scan.replace(body=jaxprs.replace_debug_info(scan.body, body.debug_info.with_unknown_names()))

    def _sum_over_steps(self, addend: Atom, stacked_outputs: Iterator[Array]) -> Array:
        """Consumes the entries of `_epilogue_outputs` for `addend` from `stacked_outputs`."""
        if not (path := self._get_dot_path(addend)):
            return jnp.sum(next(stacked_outputs), 0, get_array_type(addend).dtype)
        dot, *users = path
        (lhs_axes, rhs_axes), batch_axes = dot.params["dimension_numbers"]
        shift_axes = lambda axes: tuple(axis + 1 for axis in axes)
        dimension_numbers = ((0, *shift_axes(lhs_axes)), (0, *shift_axes(rhs_axes))), tuple(map(shift_axes, batch_axes))
        operands = [next(stacked_outputs), next(stacked_outputs)]
        for eqn in (dot.replace(params={**dot.params, "dimension_numbers": dimension_numbers}), *users):
            with jaxprs.use_eqn_context(eqn):
                operands = jaxprs.run_eqn(eqn, operands)
        return operands[0]

    def run(self, step_count: int, carry: Sequence[Array], xs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        body, (_, carry_vars, xs_vars), variant_vars = self.loop.body, self.loop.inputs, self.analysis.variant_vars
        induction_indices, carry = self.prologue.induction_indices, list(carry)
        recurrent_indices = [
            i for i in range(len(carry)) if i not in (*induction_indices, *self.epilogue.addends_by_carry)
        ]
        induction_vars = {
            *(carry_vars[index] for index in induction_indices),
            *collect_results(self.prologue.induction_eqns),
        }
        induction_vars &= variant_vars
        prologue_vars = collect_results(self.prologue.eqns) & variant_vars
        hoisted_vars = induction_vars | prologue_vars
        recurrent_vars = (variant_vars - collect_results(self.epilogue.eqns) - hoisted_vars).difference(xs_vars)
        epilogue_inputs = self._find_sources(self._epilogue_outputs, recurrent_vars | hoisted_vars)
        recurrent_ys = [var for var in epilogue_inputs if var in recurrent_vars]
        outputs = [*(body.outvars[index] for index in recurrent_indices), *self._epilogue_outputs]
        live_vars = dataflow.find_free_variables(
            dataflow.slice_backward(body, outputs, hoisted_vars, effects=True), outputs
        )
        stacked = dict(zip(xs_vars, xs, strict=True))

        def bind_scan(scan: Scan, carry_indices: Sequence[int], ys: Sequence[Var]) -> None:
            final_carry, stacked_ys = split_list(scan.bind(), len(carry_indices))
            stacked.update(zip(ys, stacked_ys, strict=True))
            for index, value in zip(carry_indices, final_carry, strict=True):
                carry[index] = value

        if induction_indices:
            induction_ys = self._find_sources(live_vars, induction_vars)
            induction = self._trace_scan(induction_indices, carry, induction_ys, stacked, step_count, has_effects=False)
            bind_scan(induction, induction_indices, induction_ys)
        if prologue_outputs := [var for var in live_vars if var in prologue_vars]:
            batched_outputs = self._compute_batched(prologue_outputs, stacked, step_count)
            stacked.update(zip(prologue_outputs, batched_outputs, strict=True))
        recurrence = self._trace_scan(recurrent_indices, carry, recurrent_ys, stacked, step_count, has_effects=True)
        if recurrence.body.eqns or recurrence.body.outvars:
            bind_scan(recurrence, recurrent_indices, recurrent_ys)

        ys, stacked_addends = split_list(
            self._compute_batched(self._epilogue_outputs, stacked, step_count), len(self.loop.ys)
        )
        remaining_addends = iter(stacked_addends)
        for index, addends in self.epilogue.addends_by_carry.items():
            total = functools.reduce(jnp.add, [self._sum_over_steps(atom, remaining_addends) for atom in addends])
            carry[index] = values.cast_like(carry[index] + total, typeof(carry[index]))
        return carry, ys


def _select_block_size(block: _Block) -> int:
    """Prefer a large divisor of the trip count, because a remainder is compiled again. 0 if too few steps fit."""
    loop, budget = block.loop, get_memory_budget(block.loop, get_max_block_bytes())
    if (step_bytes := block.estimate_step_bytes()) * loop.length <= budget:
        return loop.length
    max_size = budget // (step_bytes + array_sizes.count_total_bytes([*loop.inputs[2], *loop.outputs[1]]))
    if max_size < (min_size := MIN_TRIP_COUNT // 2):
        return 0
    candidate_sizes = range(max_size, max(max_size // 4, min_size) - 1, -1)
    return next((size for size in candidate_sizes if loop.length % size == 0), max_size)


def _is_remainder_profitable(block: _Block) -> bool:
    eqn_count = sum(1 for _ in walk.walk(block.loop.body))
    gain_seconds = (block.prologue.gain_seconds + block.epilogue.gain_seconds) * block.loop.length
    return eqn_count <= MAX_DUPLICATED_EQUATIONS and gain_seconds >= eqn_count * MIN_GAIN_SECONDS_PER_EQUATION


def _run_blocks(block: _Block, block_size: int) -> list[Array]:
    """Each block reads its slice of the xs and writes its slice of the ys, so that neither is ever copied whole."""
    loop, carry, all_xs = block.loop, list(map(jnp.asarray, block.loop.carry)), as_arrays(block.loop.xs)
    if block_size == loop.length:
        carry, ys = block.run(block_size, carry, all_xs)
        return [*carry, *ys]
    block_count, remainder = divmod(loop.length, block_size)

    def run_block(step_count: int, start: Array | np.int32, state: list[Array]) -> list[Array]:
        carry, ys = split_list(state, len(loop.carry))
        xs = [lax.dynamic_slice_in_dim(x, start, step_count, allow_negative_indices=False) for x in all_xs]
        carry, block_ys = block.run(step_count, carry, xs)
        pairs = zip(ys, block_ys, strict=True)
        return [*carry, *(values.cast_like(values.set_row(y, start, update), typeof(y)) for y, update in pairs)]

    def run_full_block(state: list[Array], start: list[Array]) -> tuple[list[Array], list[Array]]:
        return run_block(block_size, start[0], state), []

    starts = lax.iota(np.int32, block_count) * np.int32(block_size) + np.int32(remainder if loop.reverse else 0)
    state = [*carry, *(values.zeros(y, loop.length) for y in loop.ys)]
    state = Scan.trace(run_full_block, state, [starts], block_count, reverse=loop.reverse).bind()
    remainder_start = np.int32(0 if loop.reverse else block_count * block_size)
    return run_block(remainder, remainder_start, state) if remainder else state


def _report_passes(block: _Block, context: PassContext) -> None:
    sunk_eqns = block.epilogue.eqns
    output_eqns = set(dataflow.slice_backward(block.loop.body, block.loop.outputs[1])).intersection(sunk_eqns)
    moved_eqns = [block.prologue.eqns, output_eqns, sunk_eqns if block.epilogue.addends_by_carry else ()]
    for name, eqns in zip(_PASS_NAMES, moved_eqns, strict=True):
        if eqns:
            context.report_applied(name, f"{len(eqns)} operations")
        elif context.is_pass_enabled(name):
            context.report_missed(name, _NO_GAIN)


def run_strip_mined(loop: Loop, context: PassContext) -> list[Array] | None:
    """Return the results of `loop`, or None if none of the three passes applies."""

    def report_all_missed(reason: str) -> list[Array] | None:
        for name in filter(context.is_pass_enabled, _PASS_NAMES):
            context.report_missed(name, reason)
        return None

    if not isinstance(loop, Scan):
        return None
    if not context.is_unpartitioned_cpu:
        return report_all_missed("it is tuned for one CPU only")
    if (
        not (isinstance(loop.length, int) and MIN_TRIP_COUNT <= loop.length < array_sizes.SYMBOLIC_DIMENSION_SIZE)
        or loop.unroll != 1
    ):
        return report_all_missed("the trip count may be small, or `unroll` is set")
    avals = [*map(typeof, loop.xs), *loop.body.out_avals]
    if not all(
        traits.is_plain_type(aval)
        and array_sizes.count_elements(aval) < array_sizes.SYMBOLIC_DIMENSION_SIZE * loop.length
        for aval in avals
    ):
        return report_all_missed("the carry, the xs or the ys are not all unsharded arrays of static shape")
    analysis = StepAnalysis(loop, context.cost_model)
    prologue = select_prologue(analysis) if context.is_pass_enabled(HOIST_PER_STEP) else Prologue()
    block = _Block(analysis, prologue, select_epilogue(analysis, prologue, context))
    if block.prologue == Prologue() and block.epilogue == Epilogue():
        return report_all_missed(_NO_GAIN)
    if not (block_size := _select_block_size(block)):
        return report_all_missed("the values of a few steps would exceed the cache")
    if loop.length % block_size and not _is_remainder_profitable(block):
        return report_all_missed("compiling a remainder block would cost more than it gains")
    _report_passes(block, context)
    return _run_blocks(block, block_size)
