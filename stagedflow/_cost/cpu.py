"""The cost model of XLA:CPU.

XLA compiles a loop that calls no library as one function, which runs on one thread. Its runtime drives any other
loop: it dispatches a thunk for each fusion, and splits large fusions between threads.
"""

import math
from collections.abc import Sequence

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.version import COMPILES_LARGE_LOOPS
from stagedflow._cost import cpu_constants, cpu_operations, host
from stagedflow._cost.fusion import Fusion, find_fusions
from stagedflow._cost.model import CostModel, TermCounts, is_conditional, is_loop
from stagedflow._cost.operations import Computation, Operation, Tensor
from stagedflow._cost.trip_counts import estimate_trip_count
from stagedflow._ir import array_sizes, dataflow, traits
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.trait_table import Kind
from stagedflow._ir.views import Scan

# XLA gives each thread at least this many bytes of a fusion, or this many multiplications of a library's dot.
_MIN_BYTES_PER_THREAD, _MIN_MULTIPLIES_PER_THREAD = 256 << 10, 1 << 19
# The allocator may return a buffer of this size to the system after each call, and then each page faults again.
_MIN_FRESH_BYTES = 1 << 20
# Before JAX 0.12, only a loop whose step accesses fewer bytes is compiled as one function.
_MAX_SMALL_LOOP_BYTES = 1024
# The memory traffic of a library's dot.
_PACKING_TERMS = ("xla_library_dot_packed_bytes", "xla_library_dot_transposed_bytes")


def get_memory_term(working_set_bytes: float) -> str:
    """Return the term for a byte that is accessed in the smallest cache that holds `working_set_bytes`."""
    caches = host.get_host()
    for level, capacity in (("l1", caches.l1_bytes), ("l2", caches.l2_bytes), ("l3", caches.l3_bytes)):
        if working_set_bytes <= capacity:
            return f"xla_{level}_bytes"
    return "xla_dram_bytes"


def count_fresh_bytes(buffer_bytes: int) -> int:
    return buffer_bytes if buffer_bytes >= _MIN_FRESH_BYTES else 0


def _count_working_set_bytes(fusions: Sequence[Fusion]) -> int:
    """Temporaries share buffers, so only the largest fusion's count, with all that is loaded from outside."""
    temporaries = {result for fusion in fusions for result in fusion.root.results}
    loads = {tensor: count for fusion in fusions for tensor, count in fusion.loads.items() if tensor not in temporaries}
    return sum(loads.values()) + max((fusion.stored_bytes for fusion in fusions), default=0)


def _is_folded_transpose(fusion: Fusion, computation: Computation, fusions: Sequence[Fusion]) -> bool:
    """XLA folds a transpose into the dimension numbers of the dots that use it."""
    if fusion.root.name != "transpose" or len(fusion.operations) > 1 or fusion.root.results[0] in computation.outputs:
        return False
    users = (other.root for other in fusions if fusion.root.results[0] in other.loads)
    return all(user.kind is Kind.DOT for user in users)


def _get_initial_carry(loop: Operation) -> Sequence[Tensor]:
    if loop.name == "while":
        return loop.operands[len(loop.operands) - len(loop.results) :]
    scan = Scan.of(loop.eqn)
    return loop.operands[len(scan.consts) :][: len(scan.carry)]


def _count_copied_carry_bytes(loop: Operation, fusions: Sequence[Fusion]) -> int:
    """A carry is updated in place unless its fusion reads the previous value at other indices."""
    body = loop.bodies[0]
    if loop.name == "scan":
        scan = Scan.of(loop.eqn)
        start, count = len(scan.consts), len(scan.carry)
    else:
        start, count = len(body.inputs) - len(body.outputs), len(body.outputs)
    producers = {result: fusion for fusion in fusions for result in fusion.root.results}

    def is_copied(previous: Tensor, updated: Tensor) -> bool:
        if (fusion := producers.get(updated)) is None:
            return updated is not previous and updated in body.inputs
        if previous not in fusion.loads or fusion.root.kind is Kind.WRITE or fusion.root.bodies:
            return False
        return any(operation.kind in (Kind.MOVE, Kind.READ, Kind.DOT) for operation in fusion.operations)

    pairs = zip(body.inputs[start : start + count], body.outputs[:count], strict=True)
    return sum(updated.byte_count for previous, updated in pairs if is_copied(previous, updated))


def _is_compiled_as_one_function(loop: Operation) -> bool:
    if any(cpu_operations.calls_library(operation) for body in loop.bodies for operation in body.walk()):
        return False
    fusions = (fusion for body in loop.bodies for fusion in find_fusions(body))
    return COMPILES_LARGE_LOOPS or sum(fusion.accessed_bytes for fusion in fusions) < _MAX_SMALL_LOOP_BYTES


class CpuCostModel(CostModel):
    platform = "cpu"
    seconds = cpu_constants.SECONDS
    dispatch_terms = TermCounts(xla_thunk=1)
    loop_step_terms = TermCounts(xla_loop_step=1)
    conditional_terms = TermCounts(xla_conditional=1)
    overhead_terms = frozenset(
        {"xla_thunk", "xla_loop_step", "xla_conditional", "xla_callback"}
        | {term for term in cpu_constants.SECONDS if term.startswith("xla_") and term.endswith(("_latency", "_call"))}
    )

    def estimate_load_seconds(self, byte_count: float, working_set_bytes: float | None = None) -> float:
        return byte_count * self.seconds[get_memory_term(working_set_bytes or byte_count)]

    def _count_operation_terms(self, operation: Operation) -> TermCounts:
        counts = cpu_operations.count_operation_terms(operation)
        # Whether a transpose reads memory with a stride, or is folded into a dot, depends on fusion.
        counts["xla_move_elements"] += counts.pop("xla_transpose_elements", 0)
        return TermCounts({term: count for term, count in counts.items() if term not in _PACKING_TERMS})

    def _count_program_terms(self, computation: Computation) -> TermCounts:
        counts = self._count_computation_terms(computation, find_fusions(computation), is_compiled=False)
        counts["xla_program"] += 1
        loops = (operation for operation in computation.operations if is_loop(operation))
        carries = {x for loop in loops for x in _get_initial_carry(loop) if x in computation.inputs}
        counts["xla_copied_elements"] += sum(x.byte_count for x in carries) / 4
        return counts

    def _count_computation_terms(
        self, computation: Computation, fusions: Sequence[Fusion], is_compiled: bool
    ) -> TermCounts:
        """`is_compiled` says that `computation` is inside a loop that is compiled as one function."""
        counts = TermCounts()
        memory_term = get_memory_term(_count_working_set_bytes([f for f in fusions if not f.root.bodies]))
        for fusion in fusions:
            if fusion.root.bodies:
                counts.add(self._count_control_flow_terms(fusion.root, is_compiled))
            elif not _is_folded_transpose(fusion, computation, fusions):
                counts.add(self._count_fusion_terms(fusion, memory_term, is_compiled))
        return counts

    def _count_fusion_terms(self, fusion: Fusion, memory_term: str, is_compiled: bool) -> TermCounts:
        counts, l2_bytes = TermCounts({memory_term: fusion.accessed_bytes}), host.get_host().l2_bytes
        for operation in fusion.operations:
            operation_counts = cpu_operations.count_operation_terms(operation)
            counts.add(operation_counts)
            if operation.kind in (Kind.READ, Kind.WRITE) and operation.operands[0].byte_count > l2_bytes:
                index_count = operation_counts["xla_gather_indices"] + operation_counts["xla_scatter_indices"]
                counts["xla_cache_misses"] += max(index_count, 1)
        if is_compiled:
            counts["xla_compiled_fusion"] += 1
            return counts
        task_count = max(
            fusion.stored_bytes / _MIN_BYTES_PER_THREAD if fusion.root.kind is not Kind.WRITE else 0,
            counts.get("xla_library_dot_multiplies", 0) / _MIN_MULTIPLIES_PER_THREAD,
            counts.get("xla_library_reduction_bytes", 0) / _MIN_BYTES_PER_THREAD,
        )
        if (thread_count := min(math.floor(task_count), host.get_host().core_count)) > 1:
            for term in counts.keys() - self.overhead_terms:
                counts[term] /= thread_count
            counts["xla_parallel_thunk"] += 1
        counts.add(self.dispatch_terms)
        return counts

    def _count_control_flow_terms(self, operation: Operation, is_compiled: bool) -> TermCounts:
        counts = TermCounts(xla_thunk=not is_compiled)
        if is_loop(operation) and not is_compiled:
            is_compiled = _is_compiled_as_one_function(operation)
        fusions = [find_fusions(body) for body in operation.bodies]
        body_counts = [
            self._count_computation_terms(body, body_fusions, is_compiled)
            for body, body_fusions in zip(operation.bodies, fusions, strict=True)
        ]
        step = TermCounts() if is_conditional(operation) else self._combine_bodies(operation, body_counts)
        for branch_counts in body_counts if is_conditional(operation) else ():  # equally likely, as in a kernel
            step.add(branch_counts, 1 / len(body_counts))
        result_bytes = sum(result.byte_count for result in operation.results)
        if operation.predicate_batch_size > 1:  # each result is selected, which loads two values and stores one
            step[get_memory_term(2 * result_bytes)] += 3 * result_bytes
            step["xla_cheap_elements"] += operation.result_element_count
            step["xla_compiled_fusion" if is_compiled else "xla_thunk"] += len(operation.results)
            if operation.name == "while":  # the body evaluates the predicate again
                step.add(body_counts[1])
        if is_conditional(operation):
            step["xla_compiled_branch" if is_compiled else "xla_conditional"] += 1
        if is_loop(operation):
            step["xla_compiled_loop_step" if is_compiled else "xla_loop_step"] += 1
            copied_bytes = _count_copied_carry_bytes(operation, fusions[0])
            step[get_memory_term(2 * copied_bytes)] += 2 * copied_bytes
        counts.add(step, estimate_trip_count(operation.eqn, operation.predicate_batch_size))
        if operation.name == "scan":
            counts.add(self._count_stacked_terms(operation, is_compiled))
        return counts

    def _count_stacked_terms(self, loop: Operation, is_compiled: bool) -> TermCounts:
        """Count reading the xs of a scan, and initializing and writing its ys."""
        scan, counts = Scan.of(loop.eqn), TermCounts()
        xs, ys = loop.operands[len(scan.consts) + len(scan.carry) :], loop.results[len(scan.carry) :]
        xs_bytes, ys_bytes = (sum(tensor.byte_count for tensor in tensors) for tensors in (xs, ys))
        counts[get_memory_term(xs_bytes + ys_bytes)] += xs_bytes + 2 * ys_bytes
        counts["xla_compiled_fusion" if is_compiled else "xla_thunk"] += len(ys) * estimate_trip_count(loop.eqn)
        return counts

    def _count_batched_terms(self, program: BatchedProgram) -> TermCounts:
        """lax's vmap rule also moves the batch axis of each of the xs of a scan after the axis of the steps."""
        counts, batch_axes = (
            super()._count_batched_terms(program),
            dict(zip(program.jaxpr.invars, program.operands, strict=True)),
        )
        scans = [(eqn, Scan.of(eqn)) for eqn in program.jaxpr.eqns if traits.get_name(eqn) == "scan"]
        for xs in dict.fromkeys(
            x
            for eqn, scan in scans
            for x in dataflow.filter_variables(eqn.invars[len(scan.consts) + len(scan.carry) :])
        ):
            if 0 in (axes := batch_axes.get(xs, ())):
                batch_size = math.prod(size for size, axis in zip(program.sizes, axes, strict=True) if axis is not None)
                byte_count, is_scalar = batch_size * array_sizes.count_bytes(xs.aval), get_array_type(xs).ndim == 1
                counts["xla_transpose_elements" if is_scalar else "xla_move_elements"] += (
                    batch_size * array_sizes.count_elements(xs.aval)
                )
                counts.add(
                    {get_memory_term(2 * byte_count): 2 * byte_count, "xla_fresh_bytes": count_fresh_bytes(byte_count)}
                )
        return counts
