"""The cost model of XLA on an NVIDIA GPU: kernel launches, host synchronizations, memory traffic and flops."""

from stagedflow._cost import cuda_constants
from stagedflow._cost.fusion import find_fusions
from stagedflow._cost.model import CostModel, TermCounts, is_conditional, is_loop
from stagedflow._cost.operations import Computation, DotShape, Operation
from stagedflow._cost.trip_counts import estimate_trip_count, find_static_trip_count
from stagedflow._ir.trait_table import Kind
from stagedflow._ir.views import Scan

# One each for the elementwise work of the body, the counter and the predicate.
_LAUNCHES_PER_STEP = 3
# These end a fusion, or are kernels of a library. XLA's multi-output fusion merges the others.
_SEPARATE_KERNELS = {Kind.DOT: 1, Kind.REDUCTION: 1, Kind.CUMULATIVE: 3, Kind.LIBRARY: 4, Kind.WRITE: 1, Kind.RANDOM: 1}
_FLOPS_PER_ELEMENT = {Kind.FREE: 0, Kind.MOVE: 1, Kind.CHEAP: 1, Kind.READ: 4, Kind.MODERATE: 8, Kind.EXPENSIVE: 30}
_RANDOM_FLOPS, _SCATTER_FLOPS, _LIBRARY_FLOPS = 60, 16, 40


def _count_flops(operation: Operation) -> int:
    if operation.kind in _FLOPS_PER_ELEMENT:
        return _FLOPS_PER_ELEMENT[operation.kind] * operation.result_element_count
    if operation.kind is Kind.RANDOM:
        return _RANDOM_FLOPS * operation.result_element_count
    if operation.kind is Kind.WRITE:
        return _SCATTER_FLOPS * operation.update.element_count
    if operation.kind is Kind.REDUCTION:
        return operation.operand_element_count
    return _LIBRARY_FLOPS * (operation.operand_element_count + operation.result_element_count)


class CudaCostModel(CostModel):
    platform = "cuda"
    seconds = cuda_constants.SECONDS
    dispatch_terms = TermCounts(xla_launch=1)
    loop_step_terms = TermCounts(xla_launch=_LAUNCHES_PER_STEP)
    conditional_terms = TermCounts(xla_host_synchronization=1)
    overhead_terms = frozenset({"xla_launch", "xla_host_synchronization"})

    def estimate_load_seconds(self, byte_count: float, working_set_bytes: float | None = None) -> float:
        return byte_count * self.seconds["xla_memory_bytes"]

    def _count_operation_terms(self, operation: Operation) -> TermCounts:
        if operation.kind is Kind.DOT:
            return TermCounts(xla_dot_flops=2 * DotShape.from_operation(operation).multiply_count)
        return TermCounts(xla_flops=_count_flops(operation))

    def _count_program_terms(self, computation: Computation) -> TermCounts:
        counts = self._count_computation_terms(computation)
        counts["xla_launch"] += 1
        return counts

    def _count_computation_terms(self, computation: Computation) -> TermCounts:
        counts = TermCounts()
        for operation in computation.operations:
            if operation.bodies:
                counts.add(self._count_control_flow_terms(operation))
            else:
                counts.add(self._count_operation_terms(operation))
                counts["xla_launch"] += _SEPARATE_KERNELS.get(operation.kind, 0)
        fusions = (fusion for fusion in find_fusions(computation) if not fusion.root.bodies)
        counts["xla_memory_bytes"] += sum(fusion.accessed_bytes for fusion in fusions)
        return counts

    def _count_control_flow_terms(self, operation: Operation) -> TermCounts:
        step = self._combine_bodies(operation, [self._count_computation_terms(body) for body in operation.bodies])
        # The host reads the index of a conditional, and the predicate of a loop with no static trip count.
        is_dynamic_loop = operation.name == "while" and find_static_trip_count(operation.eqn) is None
        step["xla_host_synchronization"] += is_dynamic_loop or is_conditional(operation)
        step.add(self.loop_step_terms, is_loop(operation))
        if operation.predicate_batch_size > 1:  # the fused select loads the previous value of each result
            step["xla_memory_bytes"] += sum(result.byte_count for result in operation.results)
        # A kernel also runs as long as its slowest batch element, so the trip count is not scaled for the batch.
        counts = TermCounts()
        counts.add(step, estimate_trip_count(operation.eqn))
        if operation.name == "scan":
            scan = Scan.of(operation.eqn)
            xs, ys = operation.operands[len(scan.consts) + len(scan.carry) :], operation.results[len(scan.carry) :]
            # The ys are initialized, and lax's vmap rule transposes each batched array.
            counts["xla_memory_bytes"] += sum(tensor.byte_count for tensor in ys)
            counts["xla_memory_bytes"] += sum(2 * tensor.byte_count for tensor in (*xs, *ys) if tensor.batch_size > 1)
        return counts
