"""Plants faults in the kernels, the traits and the caches, one at a time, and runs random programs until one shows it.

A program counts only if it is right without the fault.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import sys
import types
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np

from stagedflow._cache import fingerprint, signature
from stagedflow._compiler.codegen import accumulation, arrays, emitter, scratch
from stagedflow._compiler.codegen.operations import control_flow, indexing
from stagedflow._compiler.frontend import stablehlo_import
from stagedflow._compiler.llvm import emission, instructions
from stagedflow._compiler.loops import arithmetic, indices, memory, nests
from stagedflow._compiler.loops.ir import I32, I64, create_constant
from stagedflow._compiler.tensor import scatter_fusion, short_axes
from stagedflow._ir import traits
from stagedflow._passes.batch_axes import inference, rules, tiling
from tests import campaign
from tests.differential import fuzzer as differential
from tests.differential.histories import History
from tests.differential.programs import Apply, estimate_executed_statements, iterate_statements
from tests.fuzz import arithmetic as rounding
from tests.fuzz import array_loops, batch_axes
from tests.fuzz import fuzzer as kernels


@dataclasses.dataclass(frozen=True)
class Fault:
    """`patch()` is a context in which the fault is present. To save time, only the relevant cases are run."""

    fuzzer: types.ModuleType
    patch: Callable
    is_relevant: Callable = lambda case: True


def _replace(owner, name, replacement):
    return functools.partial(mock.patch.object, owner, name, replacement)


def _create_kernel_fault(owner, name, replacement, group=None):
    """A program that targets a group of operations has that group first."""
    return Fault(kernels, _replace(owner, name, replacement), lambda case: group in (None, case.groups[0]))


def _create_tiling_fault(patch, operation):
    return Fault(batch_axes, patch, lambda case: operation in (case.total[0], *(name for name, *_ in case.statements)))


def _create_cache_fault(patch):
    return Fault(differential, patch, lambda case: isinstance(case, History))


def _create_trait_fault(patch, operation, layer, min_statement_count=0):
    def is_relevant(case):
        applied = {s.operation for s in iterate_statements(getattr(case, "body", ())) if isinstance(s, Apply)}
        return (
            operation in applied
            and case.has_layer(layer)
            and estimate_executed_statements(case.body) >= min_statement_count
        )

    return Fault(differential, patch, is_relevant)


def _treat_as_sine(name):
    return _replace(
        traits, "get_name", lambda eqn, get=traits.get_name: "sin" if eqn.primitive.name == name else get(eqn)
    )


def _store_without_mask(builder, access, x, mask=None):
    memory.emit_store(builder, access, x)


def _clamp_only_from_above(builder, x, maximum):
    x = arithmetic.emit_arithmetic(builder, "minimum", arithmetic.emit_convert(builder, x, I32), maximum)
    return indices.as_index(arithmetic.emit_convert(builder, x, I32 if x.width > 1 else I64))


def _check_only_lower_bound(builder, x, maximum):
    return arithmetic.emit_arithmetic(builder, "GE", x, 0)


def _allocate_too_little(self, *args, allocate=scratch.ScratchAllocator.allocate):
    previous_size, buffer = self.size_bytes, allocate(self, *args)
    self.size_bytes = max(previous_size, buffer.offset_bytes + 64)
    return buffer


def _drop_odd_lane(self, x, combine_lanes=accumulation.Accumulation.combine_lanes):
    return combine_lanes(self, self.builder.emit_shuffle(x, range(x.width - x.width % 2)))


def _combine_without_reindexing(patterns, cost, combine=arrays.ReadPattern.combine):
    return dataclasses.replace(combine(patterns, cost), reindexed_buffers=frozenset())


def _return_zero_quotient(dividend, is_remainder):
    return dividend if is_remainder else create_constant(0, dividend.dtype)


def _allow_contraction():
    rows = {name: instructions._ELEMENTWISE[name] for name in ("add", "subtract", "multiply")}
    flagged = {name: (f"{for_floats} contract", *others) for name, (for_floats, *others) in rows.items()}
    return mock.patch.dict(instructions._ELEMENTWISE, flagged)


def _ignore_barriers():
    identities = ("sdy.sharding_constraint", "optimization_barrier")
    return mock.patch.multiple(stablehlo_import, _OPAQUE=("func.call", "stablehlo.iota"), _IDENTITIES=identities)


FAULTS = {
    "kernel: finished lanes continue": _create_kernel_fault(
        control_flow, "_keep_inactive_lanes", lambda builder, mask, updated, previous: updated
    ),
    "kernel: a branch runs in finished lanes": _create_kernel_fault(
        control_flow, "_restrict_to_active_lanes", lambda emitter, mask: mask, "updates"
    ),
    "kernel: inactive lanes store": _create_kernel_fault(arrays, "emit_store", _store_without_mask, "updates"),
    "kernel: an index is not clamped": _create_kernel_fault(indexing, "emit_clamped_index", _clamp_only_from_above),
    "kernel: a scatter drops nothing": _create_kernel_fault(indexing, "_emit_is_in_range", _check_only_lower_bound),
    "kernel: scratch memory is too short": _create_kernel_fault(
        scratch.ScratchAllocator, "allocate", _allocate_too_little
    ),
    "kernel: a live buffer is overwritten": _create_kernel_fault(
        emitter.KernelEmitter, "_may_overwrite", lambda self, op, value: op.inputs.count(value) == 1, "updates"
    ),
    "kernel: a sum loses an odd term": _create_kernel_fault(
        accumulation.Accumulation, "combine_lanes", _drop_odd_lane, "reductions"
    ),
    "kernel: a division by zero gives zero": _create_kernel_fault(
        arithmetic, "_get_division_by_zero_result", _return_zero_quotient
    ),
    "threads: a loop's free variables are not captured": Fault(
        kernels, _replace(emission, "get_uses", lambda statement: []), lambda case: 0 not in case.in_axes
    ),
    "rounding: LLVM may contract": Fault(rounding, _allow_contraction, lambda case: "gpu" not in case.target),
    "rounding: a barrier's result is a literal": Fault(rounding, _ignore_barriers),
    "rounding: updates are added to the total one by one": Fault(
        rounding, _replace(scatter_fusion, "_is_order_independent", lambda scatter: True)
    ),
    "arrays: one loop stores carries that it reads at other indices": Fault(
        array_loops, _replace(arrays.ReadPattern, "combine", _combine_without_reindexing)
    ),
    "arrays: a stored dot overwrites elements that its last tile reads again": Fault(
        array_loops, _replace(nests.LoopNest, "has_overlap", False), lambda case: case.shape[1] == 15
    ),
    "arrays: any operation acts on each component of a short axis": Fault(
        array_loops,
        _replace(short_axes, "_MATH_FUNCTIONS", ("reverse",)),
        lambda case: case.shape[1] <= 4 and case.is_split,
    ),
    "axes: a reversal mixes nothing": _create_tiling_fault(
        lambda: mock.patch.dict(rules._RULES, rev=rules._group_elementwise), "flip"
    ),
    "axes: an array may have an axis twice": _create_tiling_fault(
        _replace(inference, "_has_repeated_axis", lambda members: False), "transpose"
    ),
    "axes: a square is linear": _create_tiling_fault(
        lambda: mock.patch.dict(inference._FIRST_LINEAR_OPERAND, integer_pow=0), "square"
    ),
    "axes: every tile gets an accumulator's initial value": _create_tiling_fault(
        _replace(tiling, "_is_first_tile", lambda tile_index: tile_index >= 0), "difference"
    ),
    "axes: every tile draws the same bits": _create_tiling_fault(
        _replace(tiling, "_is_tiled_along", lambda tiled_axis, axis: False), "bits"
    ),
    "traits: inactive batch elements run callbacks": _create_trait_fault(
        _treat_as_sine("pure_callback"), "pure_callback", "vmap"
    ),
    "traits: custom_vmap mixes no batch elements": _create_trait_fault(
        _treat_as_sine("custom_vmap_call"), "roll_batch_axis", "vmap"
    ),
    "traits: every key draws like Threefry's": _create_trait_fault(
        lambda: mock.patch.object(traits, "_has_portable_keys", lambda eqn: True), "rbg", "vmap"
    ),
    "traits: nothing loses precision": _create_trait_fault(
        lambda: mock.patch.object(traits, "changes_precision", lambda eqn: False), "low_precision_term", "grad", 2000
    ),
    "cache: all floats are alike": _create_cache_fault(lambda: mock.patch.object(fingerprint, "_pack_float", type)),
    "cache: NumPy arrays never change": _create_cache_fault(
        lambda: mock.patch.dict(
            fingerprint._VISITORS_BY_EXACT_TYPE, {np.ndarray: fingerprint.ClosureFingerprint._visit_by_identity}
        )
    ),
    "cache: attributes never change": _create_cache_fault(
        lambda: mock.patch.object(fingerprint, "get_attributes", lambda value: {})
    ),
    "cache: executables ignore parameters": _create_cache_fault(
        lambda: mock.patch.object(signature.Signature, "get_key", lambda self, value: None)
    ),
}


@contextlib.contextmanager
def plant_fault(name):
    """Nothing that is traced or compiled is cached across the boundaries of this context."""
    jax.clear_caches()
    try:
        with FAULTS[name].patch():
            yield
    finally:
        jax.clear_caches()


def iterate_relevant_cases(name):
    """Yield pairs of a seed and its case."""
    fault = FAULTS[name]
    return ((seed, case) for seed in itertools.count() if fault.is_relevant(case := fault.fuzzer.generate(seed)))


def _search_for_fault(name, max_count, timeout):
    with contextlib.closing(campaign.Worker(FAULTS[name].fuzzer, timeout)) as worker:
        for count, (seed, case) in enumerate(itertools.islice(iterate_relevant_cases(name), max_count), 1):
            verdict = worker.check(case, functools.partial(plant_fault, name))
            if verdict.is_fault and not worker.check(case).is_fault:
                return f"found by program {count}, of seed {seed}: {verdict.kind} {verdict.detail[:60]}"
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.planted", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="plant only the faults whose names contain this")
    parser.add_argument("--count", type=int, default=300, help="the maximum number of programs for each fault")
    parser.add_argument("--timeout", type=float, default=300, help="the seconds after which a program has hung")
    args, missed_count = parser.parse_args(), 0
    for name in (name for name in FAULTS if args.pattern in name):
        report = _search_for_fault(name, args.count, args.timeout)
        print(f"{name}: {report or 'NOT FOUND'}", flush=True)
        missed_count += not report
    return int(missed_count > 0)


if __name__ == "__main__":
    sys.exit(main())
