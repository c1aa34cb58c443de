"""Selects the fastest legal kernel for a program, or XLA's loop. A tie goes to XLA."""

import enum
import math
from collections.abc import Sequence

from stagedflow._compiler.errors import SlowKernelError, UnprofitableError, UnsupportedError
from stagedflow._compiler.frontend.runtime_errors import add_status_result
from stagedflow._compiler.kernel import Backend, Kernel, create_program, get_buffer_values
from stagedflow._compiler.schedule import candidates, cost, legality
from stagedflow._compiler.schedule.gpu_candidates import propose_gpu_kernels
from stagedflow._compiler.schedule.gpu_cost import get_spilled_fraction
from stagedflow._compiler.schedule.schedule import Schedule
from stagedflow._compiler.schedule.size_limits import check_size_limits
from stagedflow._compiler.tensor.operations import ARITHMETIC, get_contracted_extents
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS
from stagedflow._ir import array_sizes, traits, walk
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.trait_table import Kind

# With this many threads, XLA's launches are no longer what takes its time.
_MIN_SATURATING_THREADS = 8192
# The multiplications of a dot, for each batch element, up to which XLA's libraries gain nothing.
_MAX_SMALL_DOT_MULTIPLICATIONS = 1024
# The same for the operands of a factorization, a sort or an FFT.
_MAX_SMALL_ROUTINE_ELEMENTS = 256
# Threads that meet in every step lose more than XLA's do when another process takes a core.
_FORK_JOIN_MARGIN = 1.15
# Between operations on large arrays, XLA dispatches, copies and wakes threads for longer than estimated. So a kernel
# that spends little of its time in dots gains more than its estimate, and needs no margin.
_MIN_LARGE_ARRAY_ELEMENTS, _MAX_DOT_FRACTION, _LARGE_ARRAY_MARGIN = 2048, 0.3, 0.75
_SUFFICIENT_SPEEDUP = 4
# Weights that do not stay in a core's cache, and the batch size from which a matrix product is then far faster.
_MIN_LARGE_WEIGHT_BYTES, _MIN_WEIGHT_REUSE = 1 << 20, 32
# A trial on the device includes this many kernels, whose estimates are within this factor of the best and of XLA's.
_MAX_TRIAL_KERNELS, _TRIAL_MARGIN = 3, 1.3

# A legal kernel, after its estimated seconds.
Candidate = tuple[float, Kernel]


class Policy(enum.Enum):
    OPTIONAL = "a kernel if that is faster"
    REPRODUCIBLE = "the same, but each operation rounds alike in every schedule, as rematerialized steps must"
    REQUIRED = "a reproducible kernel whatever it costs, because the other pass of its gradient is one"


def ends_search(candidate: Candidate) -> bool:
    """Whether `candidate` gains so much, and took so long to generate, that no other is generated."""
    seconds, kernel = candidate
    xla_seconds = kernel.backend.cost_model.estimate_xla_seconds(kernel.source)
    return _SUFFICIENT_SPEEDUP * seconds < xla_seconds and candidates.is_long(kernel.program)


def _search_candidates(source: BatchedProgram, backend: Backend, policy: Policy) -> list[Candidate]:
    """An illegal candidate only loses. Raises the last one's `UnsupportedError` if all are illegal."""
    program = create_program(source.jaxpr, policy is not Policy.OPTIONAL, backend.target.has_thread_blocks)
    legality.check_buffer_count(len(get_buffer_values(program)), backend.target)
    legal: list[Candidate] = []
    oversized: list[Kernel] = []
    reasons: list[str] = []

    def evaluate(kernel: Kernel) -> None:
        try:
            legality.check_resources(kernel, holds_checkpoints=policy is not Policy.OPTIONAL)
            legal.append((cost.estimate_kernel_seconds(kernel), kernel))
        except UnsupportedError as error:
            reasons.append(str(error))
            oversized.append(kernel)

    propose_kernels = propose_gpu_kernels if backend.target.has_thread_blocks else candidates.propose_simd_kernels
    for kernel in propose_kernels(source, program, backend):
        # The copies are known before any code is generated.
        if any(seconds < cost.estimate_copy_seconds(kernel) for seconds, _ in legal):
            continue
        try:
            legality.check_generable(kernel)
        except UnsupportedError as error:
            reasons.append(str(error))
            continue
        for candidate in filter(None, (kernel, candidates.refine_kernel(kernel))):
            evaluate(candidate)
        if any(map(ends_search, legal)):
            break
    if not legal and oversized and policy is Policy.REQUIRED:
        return [(math.inf, legality.lift_scratch_limit(min(oversized, key=legality.count_scratch_bytes)))]
    if not legal:
        raise UnsupportedError(reasons[-1])
    return legal


def _dominates_xla(kernel: Kernel) -> bool:
    """Whether a kernel fills a GPU with the arithmetic that XLA does too. It then wins on a device of any size."""
    schedule, ops = kernel.schedule, candidates.get_loop_body_ops(kernel.program)
    if not (kernel.backend.target.has_thread_blocks and ops):
        return False
    if min(schedule.grid.tile_count, kernel.group_count * schedule.block_size) < _MIN_SATURATING_THREADS:
        return False
    varying = candidates.find_per_element_values(kernel.program, schedule.layouts, schedule.grid)
    repeats_work = any(
        y.size > MAX_REGISTER_ELEMENTS and y not in varying for op in ops if op.operands for y in op.results
    )
    dots = (op for op in kernel.program.walk() if op.name == "dot_general")
    has_large_dot = any(
        op.results[0].size * math.prod(get_contracted_extents(op)) > _MAX_SMALL_DOT_MULTIPLICATIONS for op in dots
    )
    routines = (eqn for eqn in walk.walk(kernel.source.jaxpr) if traits.get_kind(eqn) is Kind.LIBRARY)
    has_large_routine = any(
        array_sizes.count_total_elements(eqn.invars) > _MAX_SMALL_ROUTINE_ELEMENTS for eqn in routines
    )
    return not (repeats_work or has_large_dot or has_large_routine or get_spilled_fraction(kernel))


def find_candidates(source: BatchedProgram, backend: Backend, policy: Policy = Policy.OPTIONAL) -> list[Candidate]:
    """Raises `NoKernelError` if there is none."""
    legality.check_primitives(source)
    if policy is not Policy.REQUIRED:
        check_size_limits(source.jaxpr, has_all_cores=True)
        legality.check_complex_copies(source)
    return _search_candidates(add_status_result(source), backend, policy)


def find_fastest_kernel(source: BatchedProgram, backend: Backend, policy: Policy = Policy.OPTIONAL) -> Candidate:
    return min(find_candidates(source, backend, policy), key=lambda candidate: candidate[0])


def _get_margin_factor(kernel: Kernel, seconds: float) -> float:
    if kernel.backend.target.has_thread_blocks:
        return 1
    ops = (op for op in candidates.get_loop_body_ops(kernel.program) or kernel.program.walk() if op.name in ARITHMETIC)
    size = candidates.get_largest_array_size(ops) * kernel.source.batch_size
    if size >= _MIN_LARGE_ARRAY_ELEMENTS and cost.estimate_dot_seconds(kernel) < _MAX_DOT_FRACTION * seconds:
        return _LARGE_ARRAY_MARGIN
    return _FORK_JOIN_MARGIN if kernel.code.thread_count > 1 else 1


def check_profitable(kernel: Kernel, seconds: float, baseline: BatchedProgram) -> None:
    """`baseline` is what XLA would run instead of `kernel`, which is estimated to take `seconds`."""
    xla_seconds = kernel.backend.cost_model.estimate_xla_seconds(baseline)
    min_speedup = kernel.backend.min_speedup * _get_margin_factor(kernel, seconds)
    # The margin is for the model's errors, which cancel in what both sides do alike.
    shared_seconds = cost.estimate_shared_seconds(kernel, baseline) if min_speedup else 0
    if min_speedup * (seconds - shared_seconds) >= xla_seconds - shared_seconds and not _dominates_xla(kernel):
        ratio, margin = seconds / xla_seconds, ", which is within the estimate's error" * (seconds < xla_seconds)
        raise SlowKernelError(f"it would take an estimated {ratio:.2g} times as long as XLA's loop{margin}")


def _has_branch_with_large_weights(program: BatchedProgram) -> bool:
    """The model prices lax's `vmap` rule, which copies them for each batch element. Our own rule shares them."""
    is_large = lambda atom: array_sizes.count_bytes(atom.aval) >= _MIN_LARGE_WEIGHT_BYTES
    operands = zip(program.jaxpr.invars, program.operands, strict=True)
    if program.batch_size < _MIN_WEIGHT_REUSE or any(is_large(x) and set(axes) != {None} for x, axes in operands):
        return False
    branches = (eqn for eqn in walk.walk(program.jaxpr) if traits.get_name(eqn) == "cond")
    dots = (eqn for cond in branches for eqn in walk.collect_nested_eqns(cond) if traits.get_kind(eqn) is Kind.DOT)
    return any(is_large(x) for dot in dots for x in dot.invars)


def check_dots_are_small(baseline: BatchedProgram, backend: Backend) -> None:
    """Spare generating code for a loop whose time goes to dots that XLA already runs on all cores."""
    legality.check_primitives(baseline)
    if backend.min_speedup and backend.cost_model.is_bound_by_large_dots(baseline):
        raise UnprofitableError("most of its time is in large dots, which XLA's library runs on all cores")
    if backend.min_speedup and _has_branch_with_large_weights(baseline):
        raise UnprofitableError("a branch multiplies large weights, which XLA does for many batch elements at once")


def select_candidate(legal: Sequence[Candidate], baseline: BatchedProgram, policy: Policy = Policy.OPTIONAL) -> Kernel:
    """Raises `NoKernelError` if XLA should run `baseline`."""
    ranked = sorted(legal, key=lambda candidate: candidate[0])
    (seconds, kernel), backend = ranked[0], ranked[0][1].backend
    # The passes of a gradient have one verdict, and a thread for each element of a `vmap` has only the self-check.
    needs_trial = kernel.schedule.threads_per_tile > 1 or kernel.source.is_tiling
    if needs_trial and policy is Policy.OPTIONAL and backend.min_speedup:
        max_seconds = _TRIAL_MARGIN * min(seconds, backend.cost_model.estimate_xla_seconds(baseline))
        if contenders := [other for estimate, other in ranked[:_MAX_TRIAL_KERNELS] if estimate <= max_seconds]:
            _check_available(backend)
            if (winner := backend.select_on_device(contenders, baseline)) is not None:
                return winner
    if policy is not Policy.REQUIRED:
        check_profitable(kernel, seconds, baseline)
    _check_available(backend, kernel.schedule)
    return kernel


def _check_available(backend: Backend, schedule: Schedule | None = None) -> None:
    if (reason := backend.find_unavailable_reason(schedule)) is not None:
        raise UnsupportedError(reason)


def select_kernel(
    source: BatchedProgram, backend: Backend, policy: Policy = Policy.OPTIONAL, baseline: BatchedProgram | None = None
) -> Kernel:
    """Raises `NoKernelError` if XLA should run `baseline`, which is `source` by default."""
    if policy is not Policy.REQUIRED:
        check_dots_are_small(baseline or source, backend)
    return select_candidate(find_candidates(source, backend, policy), baseline or source, policy)
