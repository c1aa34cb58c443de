"""Operations on affine indices, which keep contiguous accesses distinguishable from gathers."""

from collections.abc import Sequence

import numpy as np

from stagedflow._compiler.loops.arithmetic import emit_arithmetic
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.conversions import emit_convert
from stagedflow._compiler.loops.ir import I32, I64, AffineIndex, Index, Operand, create_constant
from stagedflow._compiler.tensor.ir import Shape

# One index for each axis of an array.
Indices = tuple[Index, ...]


def as_index(x: Operand) -> Index:
    return AffineIndex(terms=((x, 1),), width=x.width) if x.constant is None else int(x.constant)


def get_width(*indices: Index) -> int:
    return max([index.width for index in indices if isinstance(index, AffineIndex)], default=1)


def create_lane_index(width: int) -> Index:
    """Return the index that is 0 in the first lane, 1 in the second, and so on."""
    return AffineIndex(lane_stride=1, width=width) if width > 1 else 0


def emit_clamped_index(builder: IRBuilder, x: Operand, maximum: int) -> Index:
    """Clamp an integer of any type to the range from 0 to `maximum`."""
    if maximum == 0:
        return 0
    if x.dtype.itemsize < 4:
        x = emit_convert(builder, x, I32)
    x = emit_arithmetic(builder, "minimum", emit_arithmetic(builder, "maximum", x, 0), maximum)
    return as_index(emit_convert(builder, x, I32 if x.width > 1 else I64))


def emit_weighted_sum(builder: IRBuilder, terms: Sequence[tuple[Operand, int]], dtype: np.dtype) -> Operand:
    """The outermost terms are added first, so that their sum is hoisted out of the inner loops."""
    total = create_constant(0, dtype)
    for x, coefficient in sorted(terms, key=lambda term: term[0].depth):
        product = emit_arithmetic(builder, "multiply", emit_convert(builder, x, dtype), coefficient)
        total = emit_arithmetic(builder, "add", total, product)
    return total


def emit_index_value(builder: IRBuilder, index: Index, dtype: np.dtype = I32) -> Operand:
    if isinstance(index, int):
        return create_constant(index, dtype)
    terms = list(index.terms)
    if index.lane_stride:
        terms.append((builder.emit_pure("lane_indices", dtype, index.width), index.lane_stride))
    return emit_arithmetic(builder, "add", emit_weighted_sum(builder, terms, dtype), index.constant)


def linearize_indices(indices: Indices, strides: Shape) -> Index:
    """A scalar has no strides, and accepts any `indices`."""
    offset: Index = 0
    for index, stride in zip(indices, strides, strict=False):
        offset = offset + index * stride
    return offset
