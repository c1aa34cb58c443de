"""`reduce`: in any order if its body is one associative operation, and otherwise in row-major order."""

import math
from collections.abc import Sequence

from stagedflow._compiler.codegen.accumulation import Accumulation, Reduction
from stagedflow._compiler.codegen.arrays import Array, RegisterArray, SplatArray, iterate_indices
from stagedflow._compiler.codegen.emitter import KernelEmitter, Rule
from stagedflow._compiler.codegen.reduction_tiling import emit_reduction, get_strided_axes, should_unroll
from stagedflow._compiler.loops.arithmetic import emit_arithmetic, get_identity
from stagedflow._compiler.loops.conversions import emit_convert
from stagedflow._compiler.loops.indices import Indices, get_width
from stagedflow._compiler.loops.ir import F32, Operand, Operands
from stagedflow._compiler.loops.nests import LoopNest, emit_parallel_for
from stagedflow._compiler.tensor.ir import Block, Op, find_minor_axis, is_half
from stagedflow._compiler.tensor.operations import ASSOCIATIVE, ELEMENTWISE

# The rows of up to this many terms stay in the cache while a vector gathers one term from each.
_MAX_GATHERED_TERMS = 32


def _find_associative_operation(body: Block) -> str | None:
    if len(body.ops) != 1 or len(body.args) != 2 or set(body.ops[0].operands) != set(body.args):
        return None
    return body.ops[0].name if body.ops[0].name in ASSOCIATIVE else None


def _emit_reduce(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    builder, result_count, reduced_axes = emitter.builder, len(op.results), op.attributes["dimensions"]
    shape, result, body = op.operands[0].shape, op.results[0], op.blocks[0]
    iteration_axes = [*(axis for axis in range(len(shape)) if axis not in reduced_axes), *reduced_axes]
    extents, name = tuple(shape[axis] for axis in reduced_axes), _find_associative_operation(body)
    arrays = [emitter[value] for value in op.operands[:result_count]]
    initial = [emitter.read_scalar(value) for value in op.operands[result_count:]]
    is_varying = any(emitter[value].is_varying for value in op.inputs)

    def read_terms(result_indices: Indices, term_indices: Indices) -> Operands:
        indices = dict(zip(iteration_axes, (*result_indices, *term_indices), strict=True))
        return [array.read(builder, tuple(indices[axis] for axis in range(len(shape)))) for array in arrays]

    def emit_unrolled(result_indices: Indices, state: Operands) -> Operands:
        for term_indices in iterate_indices(extents):
            state = emitter.emit_scalar_block(body, [*state, *read_terms(result_indices, term_indices)])
        return state

    if not all(extents):
        return [SplatArray.create(result.shape, element) for element in initial]
    if should_unroll(emitter, op, extents, is_varying):
        # JAX starts a sum at 0.0, which XLA drops.
        if name and initial[0].constant == (identity := get_identity(name, result.dtype)).constant:
            initial = [identity]
        rows = [emit_unrolled(indices, initial) for indices in iterate_indices(result.shape)]
        return [RegisterArray.create(value, [row[i] for row in rows]) for i, value in enumerate(op.results)]

    arrays = [emitter.make_indexable(array) for array in arrays]
    if name is not None:
        dtype = F32 if is_half(result.dtype) else result.dtype

        def emit_step(accumulator: Operand, result_indices: Indices, term_indices: Indices) -> Operand:
            term = emit_convert(builder, read_terms(result_indices, term_indices)[0], dtype)
            return emit_arithmetic(builder, name, accumulator, term)

        def emit_epilogue(total: Operand) -> Operand:
            total = emit_arithmetic(builder, name, emit_convert(builder, initial[0], dtype), total)
            return emit_convert(builder, total, result.dtype)

        accumulation = Accumulation(builder, name, dtype, emit_step, extents).with_order_of(op)
        strided_axes = set(map(iteration_axes.index, get_strided_axes(arrays[0], name, dtype)))
        reduction = Reduction(result, accumulation, is_varying, strided_axes, arrays[0].reads.cost, emit_epilogue)
        return [emit_reduction(emitter, reduction)]

    destinations = [emitter.allocate(value.shape, value.dtype, is_varying) for value in op.results]

    def emit_in_order(indices: Indices) -> None:
        start = [builder.emit_splat(x, emitter.lanes.width if is_varying else get_width(*indices)) for x in initial]
        emit_body = lambda terms, state: emitter.emit_scalar_block(body, [*state, *read_terms(indices, terms[0])])
        totals = LoopNest(extents).emit_fold(builder, emit_body, start)
        for destination, total in zip(destinations, totals, strict=True):
            destination.write(builder, indices, total)

    # Each lane computes a result of its own, so the terms keep their order.
    axis = find_minor_axis(result.shape)
    is_contiguous = axis is not None and not any(iteration_axes[axis] in x.reads.strided_axes for x in arrays)
    is_elementwise = all(x.name in (*ELEMENTWISE, "constant") for x in body.ops)
    is_vectorizable = (is_contiguous or math.prod(extents) <= _MAX_GATHERED_TERMS) and is_elementwise and not is_varying
    nest = LoopNest(
        result.shape, axis if is_vectorizable else None, emitter.get_vector_width(result.dtype), is_idempotent=True
    )
    emit_parallel_for(builder, nest, emit_in_order)
    return destinations


RULES: dict[str, Rule] = {"reduce": _emit_reduce}
