"""The storage class of an array: registers or memory."""

import math

from stagedflow._compiler.tensor.ir import Shape

# In registers, only a constant index is cheap.
MAX_REGISTER_ELEMENTS = 16
_MIN_VECTORIZED_ROW_LENGTH = 8
# One loop stores at most this many arrays.
MAX_ARRAYS_PER_LOOP = 16
# Independent accumulators, which hide the latency of an addition.
ACCUMULATOR_COUNT = 8
# The register tile of a matrix product has this many rows, and takes three quarters of the registers.
REGISTER_TILE_ROWS = 6


def has_vectorizable_rows(shape: Shape) -> bool:
    return shape[-1:] >= (_MIN_VECTORIZED_ROW_LENGTH,)


def count_tile_vectors(row_count: int, register_count: int) -> int:
    """Return the SIMD vectors in each row of the register tile of a dot whose result has `row_count` rows."""
    if row_count >= REGISTER_TILE_ROWS - 1:
        return register_count * 3 // 4 // REGISTER_TILE_ROWS
    return ACCUMULATOR_COUNT // min(row_count, 2)


def fits_in_registers(shape: Shape, can_vectorize_rows: bool) -> bool:
    """Whether each element gets a register. Rows that can be SIMD vectors stay in memory, however few they are."""
    return math.prod(shape) <= (0 if can_vectorize_rows and has_vectorizable_rows(shape) else MAX_REGISTER_ELEMENTS)
