"""Which operations of a scan's body are batched over a block of steps, and what that gains."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Atom, Eqn, Var
from stagedflow._compat.properties import cached_property
from stagedflow._compiler.schedule.size_limits import suits_a_kernel
from stagedflow._cost import host
from stagedflow._cost.model import CostModel
from stagedflow._ir import array_sizes, dataflow, traits, values
from stagedflow._ir.dataflow import collect_results, filter_variables
from stagedflow._ir.graph import get_def_use_graph
from stagedflow._ir.trait_table import Kind
from stagedflow._ir.views import Scan
from stagedflow._passes.context import PassContext

HOIST_PER_STEP, SINK_OUTPUTS, SINK_ACCUMULATIONS = "hoist_per_step", "sink_outputs", "sink_accumulations"
# With the budgets of the other passes, this adds less than 16 MB to a loop's memory.
MAX_BLOCK_BYTES = 6 << 20
# The least gain in one run of the loop that justifies compiling it in several parts, and the least relative gain.
_MIN_GAIN_SECONDS, _MIN_GAIN_FRACTION = 2e-5, 1 / 16
# The most elements of a counter or key that is an induction variable.
_MAX_INDUCTION_ELEMENTS = 4
# The block size at which batched operations are estimated.
_TYPICAL_BLOCK_STEPS = 64
# The fixed cost of a dot counts if it is at least this fraction of its arithmetic.
_MIN_DOT_OVERHEAD_FRACTION = 1 / 8
# XLA's dot with batch dimensions is about this many times slower than separate dots.
_BATCHED_DOT_SLOWDOWN = 8
# XLA takes this many times as long as a kernel for a dot of few terms.
_THIN_DOT_SLOWDOWN = 16
# A draw of more vectors than this amortizes the fixed cost of the hash by itself.
_MAX_DRAW_VECTORS = 64
_BATCHABLE_KINDS = array_sizes.ELEMENTWISE_KINDS.union(
    {Kind.FREE, Kind.MOVE, Kind.REDUCTION, Kind.RANDOM, Kind.DOT, Kind.READ, Kind.WRITE}
)
# These commute with a sum over steps.
_LINEAR_UNARY = ("transpose", "reshape", "squeeze", "neg", "convert_element_type")


def get_max_block_bytes() -> int:
    """Return the memory budget for the values of one block of steps, which should stay in a cache."""
    caches = host.get_host()
    return min(MAX_BLOCK_BYTES, max(caches.l3_bytes // 2, caches.l2_bytes))


def _can_batch(eqn: Eqn) -> bool:
    """Library calls are excluded: when batched, they run in a loop of their own or expand their operands."""
    if traits.get_kind(eqn) not in _BATCHABLE_KINDS and traits.get_name(eqn) != "cumsum":
        return False
    return traits.is_rewritable(eqn) and traits.is_speculatable(eqn) and traits.can_reorder_batch(eqn)


def _has_batch_dimensions(dot: Eqn) -> bool:
    return any(dot.params["dimension_numbers"][1])


@dataclasses.dataclass(frozen=True)
class StepAnalysis:
    """The analysis of a scan's body. Every gain is in seconds per step."""

    loop: Scan
    model: CostModel

    @cached_property
    def batchable_eqns(self) -> set[Eqn]:
        return set(filter(_can_batch, self.loop.body.eqns))

    @cached_property
    def variant_vars(self) -> set[Var]:
        """The loop-variant variables. They include the results of every operation that must stay in the loop."""
        _, carry, xs = self.loop.inputs
        pinned_vars = collect_results(eqn for eqn in self.loop.body.eqns if eqn not in self.batchable_eqns)
        return dataflow.find_dependents(self.loop.body, [*carry, *xs, *pinned_vars])

    def _filter_variant(self, atoms: Iterable[Atom]) -> list[Var]:
        return [var for var in filter_variables(atoms) if var in self.variant_vars]

    def find_accumulated_dot(self, addend: Atom) -> list[Eqn]:
        """If `addend` is a linear function of a float dot of two loop-variant operands, return those equations."""
        graph, path, dtype = get_def_use_graph(self.loop.body), [], get_array_type(addend).dtype
        while (
            (eqn := graph.get_defining_eqn(addend)) is not None
            and eqn in self.batchable_eqns
            and graph.is_used_once(addend)
        ):
            path.append(eqn)
            if dtype.kind not in "fc" or any(get_array_type(atom).dtype != dtype for atom in eqn.invars):
                break
            if traits.get_kind(eqn) is Kind.DOT:
                return path[::-1] if len(self._filter_variant(eqn.invars)) == 2 else []
            if traits.get_name(eqn) not in _LINEAR_UNARY:
                break
            addend = eqn.invars[0]
        return []

    def _estimate_transfer_seconds(self, atoms: Iterable[Atom]) -> float:
        """Estimate the time to pass `atoms` through the memory of a block."""
        return self.model.estimate_load_seconds(array_sizes.count_total_bytes(atoms), get_max_block_bytes())

    def _estimate_dot_overhead_seconds(self, dot: Eqn, weight_bytes: int) -> float:
        """Estimate the library call and the load of the weights, which matter only if a step has few rows."""
        seconds = self.model.estimate_load_seconds(weight_bytes, host.get_host().l2_bytes)
        seconds += self.model.to_seconds({"xla_library_dot_call": not suits_a_kernel(dot)})
        return seconds if seconds > _MIN_DOT_OVERHEAD_FRACTION * self.model.estimate_equation_seconds(dot) else 0

    def estimate_accumulation_gain(self, dot: Eqn) -> float:
        """Estimate the gain from one dot over all steps, instead of one per step that is added to an accumulator."""
        # The product passes through memory, and so does the accumulator.
        accumulation_seconds = 2 * self._estimate_transfer_seconds(dot.outvars)
        if _has_batch_dimensions(dot):  # the operands would have to be transposed
            has_small_operands = array_sizes.count_total_elements(dot.outvars) >= 4 * array_sizes.count_total_elements(
                dot.invars
            )
            return accumulation_seconds if has_small_operands else -self.model.estimate_equation_seconds(dot)
        # A dot of few terms is far slower for each multiplication than one over all steps.
        batched_seconds = self.model.to_seconds({"xla_library_dot_multiplies": array_sizes.count_multiplies(dot)})
        inline_seconds = max(0, self.model.estimate_equation_seconds(dot) / _THIN_DOT_SLOWDOWN - batched_seconds)
        return self._estimate_dot_overhead_seconds(dot, 0) + accumulation_seconds + inline_seconds

    def estimate_gain(self, eqn: Eqn) -> float:
        """Estimate the gain from batching `eqn` over steps. It is negative if XLA's batched form is slower."""
        if not (variant_operands := self._filter_variant(eqn.invars)):
            return 0
        kind, element_count = traits.get_kind(eqn), array_sizes.count_total_elements(eqn.outvars)
        seconds, lane_count = self.model.estimate_equation_seconds(eqn), host.get_host().processor.vector_bytes // 4
        if kind is Kind.DOT:
            # The steps become the rows of a single matrix multiplication only if one operand is loop-invariant.
            if len(variant_operands) == 2 or _has_batch_dimensions(eqn):
                return -_BATCHED_DOT_SLOWDOWN * seconds
            weight_bytes = array_sizes.count_total_bytes(eqn.invars) - array_sizes.count_total_bytes(variant_operands)
            overhead_seconds = self._estimate_dot_overhead_seconds(eqn, weight_bytes)
            return overhead_seconds - self._estimate_transfer_seconds(variant_operands)
        if kind is Kind.RANDOM:
            return self.model.to_seconds({"xla_random_latency": element_count < _MAX_DRAW_VECTORS * lane_count})
        if kind in (Kind.MODERATE, Kind.EXPENSIVE):  # batching fills the inactive SIMD lanes
            return seconds / max(element_count, 1) * max(lane_count - element_count, 0) / 4
        if kind not in (Kind.READ, Kind.WRITE):
            return 0
        is_batched = [dataflow.contains_atom(atom, self.variant_vars) for atom in eqn.invars]
        batched_seconds = self.model.estimate_equation_seconds(eqn, _TYPICAL_BLOCK_STEPS, is_batched)
        # Each step of a batched write gets its own copy of the destination.
        copy_seconds = self.model.to_seconds({"xla_move_elements": element_count * (kind is Kind.WRITE)})
        return min(seconds - batched_seconds / _TYPICAL_BLOCK_STEPS, 0) - copy_seconds

    def estimate_net_gain(self, gain: float, moved_eqns: Collection[Eqn], stored_vars: Collection[Var]) -> float:
        """Subtract from `gain` the cost of passing `stored_vars` through memory. Returns 0 unless it is significant."""
        body, model = self.loop.body, self.model
        non_kernel_eqns = {eqn for eqn in body.eqns if not suits_a_kernel(eqn)}
        is_kernel = non_kernel_eqns.issubset(moved_eqns)
        if non_kernel_eqns and is_kernel:
            gain += model.estimate_overhead_seconds(body) / 2
        store_seconds = model.to_seconds({"xla_compiled_fusion": 1}) + (0 if is_kernel else model.dispatch_seconds / 2)
        gain -= len(stored_vars) * store_seconds + self._estimate_transfer_seconds(stored_vars)
        is_significant = gain >= _MIN_GAIN_FRACTION * model.estimate_jaxpr_seconds(body)
        return gain if is_significant and gain * self.loop.length >= _MIN_GAIN_SECONDS else 0


@dataclasses.dataclass(frozen=True)
class Prologue:
    """`eqns` are batched before the steps of a block.

    `induction_indices` are the carries, counters and keys, that they use. `induction_eqns` advance those in a scan of
    their own.
    """

    induction_indices: list[int] = dataclasses.field(default_factory=list)
    induction_eqns: list[Eqn] = dataclasses.field(default_factory=list)
    eqns: list[Eqn] = dataclasses.field(default_factory=list)
    gain_seconds: float = 0


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """`eqns` are batched after the steps of a block. `addends_by_carry` has an entry for each accumulator."""

    addends_by_carry: dict[int, list[Atom]] = dataclasses.field(default_factory=dict)
    eqns: list[Eqn] = dataclasses.field(default_factory=list)
    gain_seconds: float = 0


def _find_induction_candidates(analysis: StepAnalysis) -> list[int]:
    """Return the indices of the small integer or key carries that depend on no other carry."""
    loop, is_batchable = analysis.loop, analysis.batchable_eqns.__contains__
    (consts, carry, xs), (next_carry, _) = loop.inputs, loop.outputs
    is_small_integer = lambda aval: (
        not values.is_inexact(aval) and array_sizes.count_elements(aval) <= _MAX_INDUCTION_ELEMENTS
    )
    indices = [index for index, var in enumerate(carry) if is_small_integer(var.aval)]
    while True:
        sources = [*consts, *xs, *(carry[index] for index in indices)]
        available = {*sources, *collect_results(dataflow.find_computable_eqns(loop.body, sources, is_batchable))}
        remaining = [index for index in indices if available.issuperset(filter_variables([next_carry[index]]))]
        if remaining == indices:
            return indices
        indices = remaining


def _find_required_carries(loop: Scan, outputs: Collection[Var]) -> list[int]:
    """Return the indices of the carries that `outputs` depend on, in the same step or through earlier steps."""
    (_, carry, _), (next_carry, _) = loop.inputs, loop.outputs

    def propagate(is_required: Sequence[bool]) -> list[bool]:
        roots = [*outputs, *(atom for atom, flag in zip(next_carry, is_required, strict=True) if flag)]
        inputs = set(dataflow.find_free_variables(dataflow.slice_backward(loop.body, roots), roots))
        return [var in inputs for var in carry]

    return [index for index, flag in enumerate(dataflow.solve_fixed_point(propagate, [False] * len(carry))) if flag]


def select_prologue(analysis: StepAnalysis) -> Prologue:
    loop, variant_vars = analysis.loop, analysis.variant_vars
    body, (consts, carry, xs), (next_carry, _) = loop.body, loop.inputs, loop.outputs
    candidate_indices = _find_induction_candidates(analysis)
    sequential_eqns = set(dataflow.slice_backward(body, [next_carry[index] for index in candidate_indices]))
    sources = [*consts, *xs, *(carry[index] for index in candidate_indices)]
    candidates = dataflow.find_computable_eqns(body, sources, analysis.batchable_eqns.__contains__)
    gains = {eqn: analysis.estimate_gain(eqn) for eqn in candidates}
    if not (seeds := [eqn for eqn in candidates if eqn not in sequential_eqns and gains[eqn] > 0]):
        return Prologue()
    induction_indices = _find_required_carries(loop, collect_results(seeds))
    induction_eqns = dataflow.slice_backward(body, [next_carry[index] for index in induction_indices])

    # Also hoist each user of a hoisted value, if its result is no larger and it is no slower when batched.
    required_eqns, moved_eqns, eqns = (
        set(dataflow.slice_backward(body, collect_results(seeds))),
        set(induction_eqns),
        [],
    )
    available = {*consts, *xs, *(carry[index] for index in induction_indices), *collect_results(induction_eqns)}
    xs_vars, min_gain = set(xs), -analysis.model.dispatch_seconds
    for eqn in candidates:
        operands = [var for var in filter_variables(eqn.invars) if var in variant_vars]
        uses_hoisted_value = available.issuperset(filter_variables(eqn.invars)) and not xs_vars.issuperset(operands)
        is_neutral = (
            array_sizes.count_total_elements(eqn.outvars) <= array_sizes.count_total_elements(operands)
            and gains[eqn] >= min_gain
        )
        if eqn not in moved_eqns and (eqn in required_eqns or (uses_hoisted_value and is_neutral)):
            eqns.append(eqn)
            available.update(eqn.outvars)
    moved_eqns.update(eqns)
    loop_inputs = dataflow.find_free_variables([eqn for eqn in body.eqns if eqn not in moved_eqns], body.outvars)
    stored_vars = (collect_results(moved_eqns) & variant_vars).intersection(loop_inputs)
    gain = analysis.estimate_net_gain(sum(gains[eqn] for eqn in eqns), moved_eqns, stored_vars)
    return Prologue(induction_indices, induction_eqns, eqns, gain) if gain else Prologue()


def select_epilogue(analysis: StepAnalysis, prologue: Prologue, context: PassContext) -> Epilogue:
    loop, variant_vars, hoisted_eqns = analysis.loop, analysis.variant_vars, {*prologue.induction_eqns, *prologue.eqns}
    body, graph, (_, carry, xs), (next_carry, ys) = loop.body, get_def_use_graph(loop.body), loop.inputs, loop.outputs
    addends = {
        index: atoms
        for index, var in enumerate(carry)
        if (atoms := graph.find_addends(var, index))
        and graph.get_defining_eqn(next_carry[index]) not in hoisted_eqns
        and context.is_pass_enabled(SINK_ACCUMULATIONS)
    }
    accumulator_indices = {eqn: index for index in addends for eqn in graph.find_additions(carry[index], index)}
    recurrent_outputs = [atom for index, atom in enumerate(next_carry) if index not in addends]
    pinned_operands = [atom for eqn in body.eqns if eqn not in analysis.batchable_eqns for atom in eqn.invars]
    sequential_eqns = dataflow.slice_backward(body, [*recurrent_outputs, *pinned_operands], effects=True)
    excluded_eqns = {*sequential_eqns, *hoisted_eqns, *accumulator_indices}
    candidates = [eqn for eqn in body.eqns if eqn not in excluded_eqns and eqn in analysis.batchable_eqns]

    paths = (analysis.find_accumulated_dot(atom) for atoms in addends.values() for atom in atoms)
    dot_gains = {path[0]: analysis.estimate_accumulation_gain(path[0]) for path in paths if path}
    gains = {eqn: dot_gains[eqn] if eqn in dot_gains else analysis.estimate_gain(eqn) for eqn in candidates}
    sinks_outputs = context.is_pass_enabled(SINK_OUTPUTS)
    if not (seeds := [eqn for eqn in candidates if gains[eqn] > 0 and (sinks_outputs or eqn in dot_gains)]):
        return Epilogue()
    dependent_vars = dataflow.find_dependents(body, collect_results(seeds))
    sunk_eqns = {eqn for eqn in candidates if not dependent_vars.isdisjoint(eqn.outvars)}
    addends = {
        index: atoms for index, atoms in addends.items() if not dependent_vars.isdisjoint(filter_variables(atoms))
    }

    # Also sink each operation that only sunk ones use, if its operands are no larger and it is no slower when batched.
    is_outside_loop = lambda user: user is None or user in sunk_eqns or accumulator_indices.get(user) in addends
    for eqn in reversed(candidates):
        users = [user for var in eqn.outvars for user in graph.get_users(var)]
        is_no_larger = array_sizes.count_total_elements(
            variant_vars & {*filter_variables(eqn.invars)}
        ) <= array_sizes.count_total_elements(eqn.outvars)
        is_neutral = is_no_larger and gains[eqn] >= -analysis.model.dispatch_seconds
        if all(map(is_outside_loop, users)) and any(users) and is_neutral:
            sunk_eqns.add(eqn)
    eqns = [eqn for eqn in candidates if eqn in sunk_eqns]
    inputs = dataflow.find_free_variables(eqns, (atom for atoms in addends.values() for atom in atoms))
    stored_vars = (variant_vars - {*xs, *filter_variables(ys)}).intersection(inputs)
    gain = analysis.estimate_net_gain(sum(gains[eqn] for eqn in eqns), sunk_eqns, stored_vars)
    return Epilogue(addends, eqns, gain) if gain else Epilogue()
