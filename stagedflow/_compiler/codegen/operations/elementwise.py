"""Operations whose result at an index depends only on the operands at that index."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from stagedflow._compiler.codegen import math_functions
from stagedflow._compiler.codegen.arrays import Array, LazyArray, ReadPattern, RegisterArray, SplatArray
from stagedflow._compiler.codegen.emitter import KernelEmitter, Rule
from stagedflow._compiler.codegen.math_functions import emit_math_function
from stagedflow._compiler.loops.arithmetic import emit_arithmetic
from stagedflow._compiler.loops.conversions import (
    decode_bits,
    emit_convert,
    emit_reduce_precision,
    encode_bits,
    get_bits_dtype,
)
from stagedflow._compiler.loops.indices import Indices, emit_index_value
from stagedflow._compiler.loops.ir import Operand, Operands, create_constant
from stagedflow._compiler.tensor.fusion import get_element_cost
from stagedflow._compiler.tensor.ir import Op
from stagedflow._compiler.tensor.operations import ARITHMETIC


def _map_elements(emitter: KernelEmitter, op: Op, emit_results: Callable[[Operands], Operands]) -> Sequence[Array]:
    """Any operand of `op` may be a scalar."""
    builder, arrays, shape = emitter.builder, [emitter[value] for value in op.operands], op.results[0].shape
    is_varying = any(array.is_varying for array in arrays)
    if emitter.fits_in_registers(shape, is_varying):
        columns = [array.read_all(builder) * (1 if array.shape else op.results[0].size) for array in arrays]
        rows = [emit_results(list(elements)) for elements in zip(*columns, strict=True)]
        return [RegisterArray.create(result, [row[i] for row in rows]) for i, result in enumerate(op.results)]
    arrays = [emitter.make_indexable(array) for array in arrays]
    emit_at = lambda indices: emit_results([array.read(builder, indices) for array in arrays])
    if all(isinstance(array, SplatArray) for array in arrays):
        return [SplatArray.create(shape, element) for element in emit_at(())]
    reads = ReadPattern.combine([array.reads for array in arrays], get_element_cost(op))
    create_result = lambda i: LazyArray.create(op.results[i], is_varying, reads, lambda indices: emit_at(indices)[i])
    return list(map(create_result, range(len(op.results))))


def _emit_arithmetic(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    return _map_elements(emitter, op, lambda args: [emit_arithmetic(emitter.builder, op.name, *args)])


def _emit_math_function(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    builder, first, arrays = emitter.builder, op.results[0], [emitter[value] for value in op.operands]
    if op.name == "remainder" and first.dtype.kind in "iu":
        return _emit_arithmetic(emitter, op)
    is_uniform_and_small = not any(x.is_varying for x in arrays) and emitter.fits_in_registers(first.shape, False)
    if not (is_uniform_and_small and first.size > 1 and emitter.get_vector_width(first.dtype) > 1):
        return _map_elements(emitter, op, lambda args: emit_math_function(emitter, op.name, args))
    # One evaluation on a vector serves all the elements.
    vectors = emit_math_function(emitter, op.name, [builder.emit_build_vector(x.read_all(builder)) for x in arrays])
    extract_lanes = lambda vector: [builder.emit_shuffle(vector, [lane]) for lane in range(first.size)]
    return list(map(RegisterArray.create, op.results, map(extract_lanes, vectors)))


def _emit_convert(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    dtype = op.results[0].dtype
    if dtype == op.operands[0].dtype:
        return [emitter[op.operands[0]]]
    return _map_elements(emitter, op, lambda args: [emit_convert(emitter.builder, args[0], dtype)])


def _emit_reduce_precision(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    (exponent_bits,), (mantissa_bits,) = op.attributes["exponent_bits"], op.attributes["mantissa_bits"]
    formats = exponent_bits, mantissa_bits, jnp.finfo(op.results[0].dtype)
    return _map_elements(emitter, op, lambda args: [emit_reduce_precision(emitter.builder, args[0], *formats)])


def _emit_bitcast(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    """Between types of two sizes, the narrower has an extra last axis, with the least significant bits first."""
    builder, source, result = emitter.builder, op.operands[0], op.results[0]
    if source.shape == result.shape:
        return _map_elements(
            emitter, op, lambda args: [decode_bits(builder, encode_bits(builder, *args), result.dtype)]
        )
    array, bits_dtype = emitter.make_indexable(emitter[source]), get_bits_dtype(result.dtype)
    read_bits = lambda indices: encode_bits(builder, array.read(builder, indices))

    def extract_bits(indices: Indices) -> Operand:
        wide = read_bits(indices[:-1])
        shift = emit_index_value(builder, indices[-1] * (8 * bits_dtype.itemsize), wide.dtype)
        return emit_convert(builder, emit_arithmetic(builder, "shift_right_logical", wide, shift), bits_dtype)

    def concatenate_bits(indices: Indices) -> Operand:
        wide = create_constant(0, bits_dtype)
        for i in range(source.shape[-1]):
            narrow = emit_convert(builder, read_bits((*indices, i)), bits_dtype)
            shifted = emit_arithmetic(builder, "shift_left", narrow, 8 * i * source.dtype.itemsize)
            wide = emit_arithmetic(builder, "or", wide, shifted)
        return wide

    emit_bits = extract_bits if len(result.shape) > len(source.shape) else concatenate_bits
    buffers, cost = array.reads.buffers, array.reads.cost + get_element_cost(op)
    reads = ReadPattern(buffers, buffers, is_flattenable=False, cost=cost)
    emit_element = lambda indices: decode_bits(builder, emit_bits(indices), result.dtype)
    return [LazyArray.create(result, array.is_varying, reads, emit_element)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(ARITHMETIC, _emit_arithmetic),
    **dict.fromkeys(math_functions.NAMES, _emit_math_function),
    "convert": _emit_convert,
    "reduce_precision": _emit_reduce_precision,
    "bitcast_convert": _emit_bitcast,
}
