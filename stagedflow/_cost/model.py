"""The interface of a cost model. A model is linear: it counts named terms, and each term has a fitted time.

Terms of XLA's execution have the prefix `xla_`, and terms of generated kernels have the prefix `kernel_`.
"""

import abc
import weakref
from collections.abc import Iterable, Mapping, Sequence

from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._cost.operations import Computation, Operation, build_computation, build_operations
from stagedflow._cost.trip_counts import estimate_trip_count
from stagedflow._ir import array_sizes
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.trait_table import Kind

_DOT_BOUND_FRACTION = 0.75


class TermCounts(dict[str, float]):
    """How often each term occurs. It is a `Counter` with fractional counts."""

    def __missing__(self, term: str) -> float:
        return 0

    def add(self, counts: Mapping[str, float], factor: float = 1) -> None:
        for term, count in counts.items():
            self[term] += factor * count


_program_terms = weakref.WeakKeyDictionary[BatchedProgram, dict[str, TermCounts]]()


class CostModel(abc.ABC):
    """`estimate_xla_seconds` models a whole program, with fusion, memory traffic and threads.

    The estimates for an equation or a jaxpr are sums over single operations. They are cheaper and additive, so that a
    pass can compare the parts of a loop body, and they include neither memory traffic nor threads.
    """

    # The name of the platform, as `lax.platform_dependent` takes it.
    platform: str
    # The fitted seconds for one occurrence of each term.
    seconds: Mapping[str, float]
    # The terms that do not grow with the size of an array.
    overhead_terms: frozenset[str]
    # The fixed costs of starting an operation, an iteration and a branch, in a loop that XLA's runtime drives.
    dispatch_terms: Mapping[str, float]
    loop_step_terms: Mapping[str, float]
    conditional_terms: Mapping[str, float]

    @abc.abstractmethod
    def _count_program_terms(self, computation: Computation) -> TermCounts:
        """Count the terms of a whole program."""

    @abc.abstractmethod
    def _count_operation_terms(self, operation: Operation) -> TermCounts:
        """Count the terms of an operation without bodies, apart from its memory traffic and its dispatch."""

    @abc.abstractmethod
    def estimate_load_seconds(self, byte_count: float, working_set_bytes: float | None = None) -> float:
        """Estimate the time to load or store `byte_count` bytes in a loop that accesses `working_set_bytes`."""

    def to_seconds(self, counts: Mapping[str, float]) -> float:
        return sum(self.seconds[term] * count for term, count in counts.items())

    @property
    def dispatch_seconds(self) -> float:
        return self.to_seconds(self.dispatch_terms)

    @property
    def loop_step_seconds(self) -> float:
        return self.to_seconds(self.loop_step_terms)

    @property
    def conditional_seconds(self) -> float:
        return self.to_seconds(self.conditional_terms)

    def count_xla_terms(self, program: BatchedProgram) -> TermCounts:
        """Count the terms of `program` as lax's vmap rules would batch it and XLA would run it."""
        by_platform = _program_terms.setdefault(program, {})
        if self.platform not in by_platform:
            by_platform[self.platform] = self._count_batched_terms(program)
        return TermCounts(by_platform[self.platform])

    def _count_batched_terms(self, program: BatchedProgram) -> TermCounts:
        masks = (sum(1 << level for level, axis in enumerate(axes) if axis is not None) for axes in program.operands)
        axis_sizes = tuple(
            size if isinstance(size, int) else array_sizes.SYMBOLIC_DIMENSION_SIZE for size in program.sizes
        )
        return self._count_program_terms(build_computation(program.jaxpr, tuple(masks), axis_sizes))

    def estimate_xla_seconds(self, program: BatchedProgram) -> float:
        return self.to_seconds(self.count_xla_terms(program)) + program.kernel_seconds

    def is_bound_by_large_dots(self, program: BatchedProgram) -> bool:
        """Whether dots that XLA divides among CPU threads take most of `program`'s time, besides waking threads."""
        counts = self.count_xla_terms(program)
        is_parallel = counts.pop("xla_parallel_thunk", 0) > 0
        dot_seconds = self.to_seconds({term: n for term, n in counts.items() if term.startswith("xla_library_dot")})
        return is_parallel and dot_seconds > _DOT_BOUND_FRACTION * self.to_seconds(counts)

    def estimate_equation_seconds(
        self, eqn: Eqn, batch_size: int = 1, is_batched: Sequence[bool] | None = None, *, with_overhead: bool = False
    ) -> float:
        """Estimate the time of `eqn` for the whole batch. `is_batched` has a flag for each operand; None is all.

        `with_overhead` adds the fixed costs, with one dispatch for each operation as if none were fused.
        """
        masks = _create_masks(len(eqn.invars), batch_size, is_batched)
        return self._sum_seconds(self._count_unfused_terms(build_operations(eqn, masks, (batch_size,))), with_overhead)

    def estimate_equations_seconds(self, eqns: Iterable[Eqn], *, with_overhead: bool = False) -> float:
        return sum(self.estimate_equation_seconds(eqn, with_overhead=with_overhead) for eqn in eqns)

    def estimate_jaxpr_seconds(
        self,
        jaxpr: Jaxpr,
        batch_size: int = 1,
        is_batched: Sequence[bool] | None = None,
        *,
        with_overhead: bool = False,
    ) -> float:
        """Like `estimate_equation_seconds`. A value that depends on no batched input is computed once."""
        computation = build_computation(jaxpr, _create_masks(len(jaxpr.invars), batch_size, is_batched), (batch_size,))
        return self._sum_seconds(self._count_unfused_terms(computation.operations), with_overhead)

    def estimate_overhead_seconds(self, jaxpr: Jaxpr) -> float:
        """Estimate the part of the time of `jaxpr` that `with_overhead` adds."""
        counts = self._count_unfused_terms(build_computation(jaxpr, (0,) * len(jaxpr.invars), (1,)).operations)
        return self._sum_seconds(counts, with_overhead=True) - self._sum_seconds(counts, with_overhead=False)

    def _sum_seconds(self, counts: TermCounts, with_overhead: bool) -> float:
        terms = counts.keys() if with_overhead else [term for term in counts if term not in self.overhead_terms]
        return sum(self.seconds[term] * counts[term] for term in terms)

    def _count_unfused_terms(self, operations: Iterable[Operation]) -> TermCounts:
        counts = TermCounts()
        for operation in operations:
            if not operation.bodies:
                counts.add(self._count_operation_terms(operation))
                counts.add(self.dispatch_terms, operation.kind is not Kind.FREE)
                continue
            body_counts = [self._count_unfused_terms(body.operations) for body in operation.bodies]
            trip_count = estimate_trip_count(operation.eqn)
            counts.add(self._combine_bodies(operation, body_counts), trip_count)
            counts.add(self.loop_step_terms, trip_count * is_loop(operation))
            counts.add(self.conditional_terms, is_conditional(operation))
        return counts

    def _combine_bodies(self, operation: Operation, body_counts: Sequence[TermCounts]) -> TermCounts:
        """Return the terms of one iteration of a loop, or of a cond. A conditional counts as its slowest branch."""
        if is_conditional(operation):
            return max(body_counts, key=self.to_seconds)
        if operation.name == "cond" and (platforms := operation.eqn.params.get("branches_platforms")):
            matches = (index for index, names in enumerate(platforms) if names is None or self.platform in names)
            return body_counts[next(matches, -1)]
        total = TermCounts()
        for counts in body_counts:
            total.add(counts)
        return total


def is_loop(operation: Operation) -> bool:
    return operation.name in ("scan", "while")


def is_conditional(operation: Operation) -> bool:
    """Whether `operation` selects one branch at run time. With a batched index it runs all of them."""
    is_unbatched_cond = operation.name == "cond" and operation.predicate_batch_size == 1
    return is_unbatched_cond and not operation.eqn.params.get("branches_platforms")


def _create_masks(count: int, batch_size: int, is_batched: Sequence[bool] | None) -> tuple[int, ...]:
    return (int(batch_size != 1),) * count if is_batched is None else tuple(map(int, is_batched))


def get_cost_model(target: Target | None) -> CostModel:
    """Return the CPU's model for the CPU and before autodiff (`target` is None), and CUDA's for any accelerator."""
    from stagedflow._cost import cpu, cuda  # both import this module

    return cpu.CpuCostModel() if target is None or target.is_cpu else cuda.CudaCostModel()
