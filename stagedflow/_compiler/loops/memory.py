"""Selects the instruction that reads or writes a buffer at an affine index."""

import dataclasses

import numpy as np

from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.conversions import decode_bits, emit_select, encode_bits, get_bits_dtype
from stagedflow._compiler.loops.indices import emit_index_value, emit_weighted_sum
from stagedflow._compiler.loops.ir import BOOL, I32, I64, Access, AffineIndex, Buffer, Operand
from stagedflow._compiler.tensor.ir import is_half

# Up to this stride, a masked access to the whole span is cheaper than a gather.
_MAX_MASKED_STRIDE = 4
_READ_OPCODES = {"contiguous": "load", "strided": "strided_load", "indexed": "gather"}
_WRITE_OPCODES = {"contiguous": "store", "strided": "strided_store", "indexed": "scatter"}


def get_storage_dtype(dtype: np.dtype) -> np.dtype:
    return get_bits_dtype(dtype) if dtype == BOOL or is_half(dtype) else dtype


def _emit_offsets(builder: IRBuilder, buffer: Buffer, index: AffineIndex) -> tuple[str, list[Operand]]:
    """Return the access pattern, and the offsets that its instruction takes."""
    offset = emit_weighted_sum(builder, [term for term in index.terms if term[0].width == 1], I64)
    lane_terms = tuple(term for term in index.terms if term[0].width > 1)
    if not lane_terms and 0 <= index.lane_stride <= _MAX_MASKED_STRIDE:
        return "strided" if index.lane_stride > 1 else "contiguous", [offset]
    lane_index = AffineIndex(0, lane_terms, index.lane_stride, index.width)
    return "indexed", [offset, emit_index_value(builder, lane_index, I32 if buffer.size < 2**31 else I64)]


def emit_load(builder: IRBuilder, access: Access) -> Operand:
    buffer, index, dtype = access.buffer, access.index, get_storage_dtype(access.buffer.dtype)
    if index.lane_stride == -1 and all(x.width == 1 for x, _ in index.terms):
        ascending = dataclasses.replace(index, constant=index.constant - index.width + 1, lane_stride=1)
        return builder.emit_shuffle(emit_load(builder, Access(buffer, ascending)), range(index.width)[::-1])
    pattern, offsets = _emit_offsets(builder, buffer, index)
    loaded = builder.emit_read(_READ_OPCODES[pattern], dtype, access, *offsets)
    return loaded if dtype == buffer.dtype else decode_bits(builder, loaded, buffer.dtype)


def emit_store(builder: IRBuilder, access: Access, x: Operand, mask: Operand | None = None) -> None:
    """Where `mask` is false the old value is written again, so each index must be in bounds and the tile's own."""
    if mask is not None and mask.constant != 1:
        x = emit_select(builder, mask, x, emit_load(builder, access))
    buffer, index = access.buffer, access.index
    encoded = x if get_storage_dtype(buffer.dtype) == buffer.dtype else encode_bits(builder, x)
    pattern, offsets = _emit_offsets(builder, buffer, index)
    builder.emit_write(_WRITE_OPCODES[pattern], access, builder.emit_splat(encoded, index.width), *offsets)


def emit_prefetch(builder: IRBuilder, buffer: Buffer, index: AffineIndex) -> None:
    """A prefetch cannot fault, so the scalar `index` may be out of bounds."""
    builder.emit_hint("prefetch", Access(buffer, index), emit_weighted_sum(builder, index.terms, I64))
