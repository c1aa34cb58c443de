"""Limits on the operations of a gradient, whose two passes are selected before either is generated."""

from collections.abc import Sequence

from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compiler.codegen.tile import emit_tile
from stagedflow._compiler.errors import UnprofitableError, UnsupportedError
from stagedflow._compiler.frontend.runtime_errors import add_status_result
from stagedflow._compiler.kernel import create_program, get_buffer_values
from stagedflow._compiler.schedule import legality
from stagedflow._compiler.schedule.candidates import calls_lapack, get_largest_array_size
from stagedflow._compiler.schedule.schedule import Grid, Layout, Schedule
from stagedflow._compiler.schedule.size_limits import MAX_ELEMENTS, check_size_limits
from stagedflow._compiler.target import TargetDescription
from stagedflow._compiler.tensor.ir import Block
from stagedflow._ir import array_sizes, traits, walk
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.trait_table import Kind

# The check holds for every back end, so it must not depend on the host.
_REFERENCE_TARGET = TargetDescription(vector_bytes=32, register_count=16, core_count=1, has_subnormals=False)
# The operations that take a gradient's time, and their greatest size at which one thread block beats XLA's launches.
_EXPENSIVE_OPERATIONS = ("multiply", "fma", "divide", "dot_general", "reduce")
_MAX_GPU_ELEMENTS = 8192


def check_compilable(jaxpr: Jaxpr) -> Block:
    """Return the program of `jaxpr`. Raises `NoKernelError` if an operation has no code, or is too large."""
    source = BatchedProgram.create_unbatched(jaxpr)
    legality.check_primitives(source)
    check_size_limits(jaxpr)
    # The backward pass adds the gradient of each operand of a dot to a total, which is one more operation of that size.
    dots = (eqn for eqn in walk.walk(jaxpr) if traits.get_kind(eqn) is Kind.DOT)
    if (size := max((array_sizes.count_total_elements(eqn.outvars) for eqn in dots), default=0)) > MAX_ELEMENTS:
        raise UnprofitableError(f"its gradient has a dot_general with {size:,} results; the limit is {MAX_ELEMENTS:,}")
    program = create_program(add_status_result(source).jaxpr, is_reproducible=True)
    # Some operations are refused only when their code is generated.
    emit_tile(program, Schedule(Grid((), 0, 1), (Layout(),) * len(get_buffer_values(program))), _REFERENCE_TARGET)
    return program


def check_gpu_limits(programs: Sequence[Block], array_count: int, target: TargetDescription) -> None:
    """The gradient has the operations of `programs`, and its loop takes or returns `array_count` arrays."""
    # `programs` are in the CPU's form, so they do not show whether the GPU's form of these operations is supported.
    if any(map(calls_lapack, programs)):
        raise UnsupportedError("its gradient has an eigh, an svd or a large factorization, which needs a CPU kernel")
    size = get_largest_array_size(op for x in programs for op in x.walk() if op.name in _EXPENSIVE_OPERATIONS)
    if size > _MAX_GPU_ELEMENTS:
        limit = f"the limit on a GPU is {_MAX_GPU_ELEMENTS:,}"
        raise UnprofitableError(f"its gradient computes arrays of {size:,} elements; {limit}")
    # A pass also takes the checkpoints or the cotangents of what the loop carries.
    legality.check_buffer_count(3 * array_count, target)
