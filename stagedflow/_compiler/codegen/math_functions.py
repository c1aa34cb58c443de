"""The elementwise functions that are written in JAX, and compiled like any other block."""

import functools

import jax
import numpy as np

from stagedflow._compat import jaxprs
from stagedflow._compiler.codegen.emitter import KernelEmitter, LaneState
from stagedflow._compiler.codegen.subroutines import emit_subroutine_call
from stagedflow._compiler.frontend.library import subnormals
from stagedflow._compiler.frontend.library.complex_math import COMPLEX_FUNCTIONS
from stagedflow._compiler.frontend.library.elementary import FUNCTIONS
from stagedflow._compiler.frontend.library.threefry import compute_threefry
from stagedflow._compiler.frontend.lowering import lower_to_tensor_ir
from stagedflow._compiler.loops.conversions import emit_convert
from stagedflow._compiler.loops.ir import F32, Operands
from stagedflow._compiler.tensor.ir import Block, Value, is_half
from stagedflow._compiler.tensor.uniformity_analysis import find_varying_values

_DEFINITIONS = {
    **FUNCTIONS,
    "threefry": compute_threefry,
    **{f"complex_{name}": f for name, f in COMPLEX_FUNCTIONS.items()},
}
_SINE_AND_COSINE = ("sine", "cosine")
NAMES = frozenset([*_DEFINITIONS, *_SINE_AND_COSINE])
# Once a kernel has this many instructions, functions are called instead of inlined, to bound the compile time.
# A thread group has few threads to hide the latency of a call.
_MAX_CODE_SIZE_FOR_INLINING, _MAX_GROUP_CODE_SIZE_FOR_INLINING = 1200, 4000
# LLVM's strength reduction takes seconds on a scalar loop with many hashes of its counter.
_MAX_CODE_SIZE_FOR_UNROLLED_HASHES = 400
# A function of at most this many operations is shorter than a call.
_MAX_ALWAYS_INLINED_OPS = 12


@functools.cache
def _lower_function(name: str, dtype: np.dtype, arity: int, has_subnormals: bool) -> tuple[Block, set[Value]]:
    """Return the function's block, and the values in it that depend on an argument."""
    definition = (_DEFINITIONS | subnormals.FUNCTIONS if has_subnormals else _DEFINITIONS)[name]
    with jax.enable_x64(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        avals = [jax.core.ShapedArray((), dtype)] * arity
        block = lower_to_tensor_ir(jaxprs.trace_closed(lambda *xs: jax.tree.leaves(definition(*xs)), avals))
    # The block is cached, so it must not keep the source line of its first caller.
    for op in block.walk():
        op.location = ""
    for i, branch in enumerate(branch for op in block.ops if op.name == "case" for branch in op.blocks):
        if sum(1 for _ in branch.walk()) > _MAX_ALWAYS_INLINED_OPS:
            branch.subroutine_name = f"{name}.{dtype}.rare{i}"
    return block, find_varying_values(block, block.args)


def _emit_inline(block: Block, varying: set[Value], emitter: KernelEmitter, args: Operands) -> Operands:
    width, was_in_math_function = max(x.width for x in args), emitter.in_math_function
    emitter.in_math_function = True
    with emitter.use_lanes(LaneState(width, varying if width > 1 else set())):
        results = emitter.emit_scalar_block(block, args)
    emitter.in_math_function = was_in_math_function
    return results


def emit_math_function(emitter: KernelEmitter, name: str, args: Operands) -> Operands:
    builder, dtype = emitter.builder, args[0].dtype
    if is_half(dtype):
        results = emit_math_function(emitter, name, [emit_convert(builder, x, F32) for x in args])
        return [emit_convert(builder, y, dtype) for y in results]
    if name in _SINE_AND_COSINE:
        return [emit_math_function(emitter, "sine_and_cosine", args)[_SINE_AND_COSINE.index(name)]]
    if name == "power" and dtype.kind in "iu":
        name = "integer_power"
    block, varying = _lower_function(name, dtype, len(args), emitter.target.has_subnormals)
    emit_inline = functools.partial(_emit_inline, block, varying)

    def emit_uncached() -> Operands:
        max_size = _MAX_GROUP_CODE_SIZE_FOR_INLINING if builder.module.block_size > 1 else _MAX_CODE_SIZE_FOR_INLINING
        max_size = _MAX_CODE_SIZE_FOR_UNROLLED_HASHES if builder.is_divergent and name == "threefry" else max_size
        if builder.code_size < max_size or len(block.ops) <= _MAX_ALWAYS_INLINED_OPS:
            return emit_inline(emitter, args)
        width = max(x.width for x in args)
        return emit_subroutine_call(
            emitter, f"{name}.{dtype}", [builder.emit_splat(x, width) for x in args], emit_inline
        )

    return builder.emit_cached((name, *args), emit_uncached)
