"""Copies the operands of dots into the layouts that their register tiles read contiguously.

An operand is copied in the block that defines it, so a loop-invariant one is copied once.
"""

import dataclasses
import itertools
import math
from collections.abc import Container, Hashable

from stagedflow._compiler.tensor.ir import Block, Op, Shape, Value, find_minor_axis
from stagedflow._compiler.tensor.operations import (
    DOT_SIDES,
    FIXED_ORDER,
    PANEL_WIDTH,
    get_contracted_extents,
    get_dot_axes,
    get_dot_dimensions,
)
from stagedflow._compiler.tensor.storage import count_tile_vectors

# The copy is profitable if each element of the operand is read this many times.
_MIN_REUSE = 16
# With more terms, the horizontal sum that ends each result of a matrix-vector product costs little.
_MAX_TRANSPOSED_TERMS = 64
# A smaller operand stays in the first-level cache in any layout, and a larger one would take too much scratch memory.
_MIN_PANELED_BYTES, _MAX_COPIED_BYTES = 32 << 10, 4 << 20
_MAX_CACHED_BYTES = 64 << 10
_MAX_TALL_COLUMNS, _MIN_TALL_RATIO = 56, 16

# The operations that copy an operand, by the operand and a description of the copy.
_Copies = dict[tuple[Value, Hashable], list[Op]]


class _LayoutAssigner:
    def __init__(self, varying: Container[Value], vector_bytes: int, register_count: int) -> None:
        self._varying, self._vector_bytes, self._register_count = varying, vector_bytes, register_count

    def _find_vector_operand(self, dot: Op) -> tuple[int, int] | None:
        """Return the operand that has the result's minor axis as a free axis, and the index of that axis in it."""
        result = dot.results[0]
        if (axis := find_minor_axis(result.shape)) is None or result in self._varying:
            return None
        if result.shape[axis] * max(4, result.dtype.itemsize) < self._vector_bytes:
            return None
        owners = [(index, axes.index(axis)) for index, axes in enumerate(get_dot_axes(dot)) if axis in axes]
        return owners[0] if len(owners) == 1 else None

    def _find_tall_operand(self, dot: Op, invariants: Container[Value]) -> int | None:
        """Return the matrix of a matrix-vector product whose rows are too short to vectorize, as a design matrix's are.

        The products with either of its sides then share one transposed copy.
        """
        for index, (matrix, other) in enumerate(itertools.permutations(dot.operands)):
            if len(matrix.shape) == 2 and len(other.shape) == 1 and len(get_contracted_extents(dot)) == 1:
                row_count, column_count = matrix.shape
                is_tall = 1 < column_count <= _MAX_TALL_COLUMNS and row_count >= _MIN_TALL_RATIO * column_count
                is_amortized = matrix in invariants and _MAX_CACHED_BYTES < matrix.nbytes <= _MAX_COPIED_BYTES
                return index if is_tall and is_amortized and dot.results[0] not in self._varying else None
        return None

    def _select_panel_width(self, dot: Op, index: int, axis: int) -> int | None:
        operand, other = dot.operands[index], dot.operands[1 - index]
        row_count = math.prod(other.shape[i] for i in get_dot_dimensions(dot, 1 - index)[2])
        vector_count = 1 if FIXED_ORDER in dot.attributes else count_tile_vectors(row_count, self._register_count)
        width = vector_count * self._vector_bytes // max(4, dot.results[0].dtype.itemsize)
        is_divisible = operand.shape[axis] > width and operand.shape[axis] % width == 0
        return width if is_divisible and operand.nbytes >= _MIN_PANELED_BYTES else None

    def _rewrite_dot(self, dot: Op, block: Block, invariants: Container[Value], copies: _Copies) -> Op:
        if (index := self._find_tall_operand(dot, invariants)) is not None:
            return _use_copy(dot, index, (1, 0), None, copies)
        if (found := self._find_vector_operand(dot)) is None:
            return dot
        index, axis = found
        operand, term_count = dot.operands[index], math.prod(get_contracted_extents(dot))
        is_strided = axis != find_minor_axis(operand.shape)
        is_amortized = operand in invariants and operand.nbytes <= _MAX_COPIED_BYTES
        is_reused = dot.results[0].size * term_count >= _MIN_REUSE * operand.size
        has_rows = dot.results[0].size * term_count > operand.size
        if has_rows:
            is_profitable = is_reused or is_amortized
        elif is_strided:  # a transposed copy changes the order of the sum, so the operand's other users must not matter
            is_profitable = is_amortized and term_count <= _MAX_TRANSPOSED_TERMS and operand.nbytes <= _MAX_CACHED_BYTES
        else:  # beside the original, the copy would double the traffic from the outer caches
            is_profitable = is_amortized and len(block.users[operand]) == 1
        if not is_profitable:
            return dot
        batch, contracting, free = get_dot_dimensions(dot, index)
        permutation = (*batch, *contracting, *free) if is_strided else tuple(range(len(operand.shape)))
        width = self._select_panel_width(dot, index, axis) if operand.nbytes <= _MAX_COPIED_BYTES else None
        width = width if permutation[-1] == axis else None
        if not (is_strided or width):
            return dot
        return _use_copy(dot, index, permutation, width, copies)

    def visit_block(self, block: Block, invariants: set[Value], hoisted: _Copies) -> Block:
        """Copies of the values that `block` captures are added to `hoisted`, for an outer block to compute."""
        ops: list[Op] = []
        for op in block.ops:
            copies = dict(hoisted)
            if op.blocks:
                captured = set(op.inputs[len(op.operands) :]) if op.name == "while" else invariants
                op = dataclasses.replace(op, blocks=[self.visit_block(x, captured, copies) for x in op.blocks])
            op = self._rewrite_dot(op, block, invariants, copies) if op.name == "dot_general" else op
            for key, copy in copies.items():
                if key[0] in block.defining_ops or key[0] in block.args:
                    ops += copy
                else:
                    hoisted[key] = copy
            ops.append(op)
        return Block(block.args, ops, block.results)


def _use_copy(dot: Op, index: int, permutation: Shape, panel_width: int | None, copies: _Copies) -> Op:
    """Return `dot` with a copy of operand `index`, which is added to `copies`."""
    operands, (batch, contracting, _) = list(dot.operands), get_dot_dimensions(dot, index)
    key = operands[index], (permutation, panel_width)
    operands[index] = copies.setdefault(key, _create_copy(dot, operands[index], permutation, panel_width))[-1].results[
        0
    ]
    attributes = {
        f"{DOT_SIDES[index]}_{kind}_dimensions": tuple(map(permutation.index, axes))
        for kind, axes in (("batching", batch), ("contracting", contracting))
    }
    attributes |= {PANEL_WIDTH: (panel_width,)} if panel_width else {}
    return dataclasses.replace(dot, operands=operands, attributes=dot.attributes | attributes)


def _create_copy(dot: Op, operand: Value, permutation: Shape, panel_width: int | None) -> list[Op]:
    transposed = Value(tuple(operand.shape[axis] for axis in permutation), operand.dtype)
    transpose = Op("transpose", [operand], [transposed], {"permutation": permutation}, location=dot.location)
    if panel_width is None:
        return [transpose, Op("materialize", [transposed], [dataclasses.replace(transposed)], location=dot.location)]
    attributes: dict[str, Shape] = {PANEL_WIDTH: (panel_width,)}
    return [transpose, Op("pack", [transposed], [dataclasses.replace(transposed)], attributes, location=dot.location)]


def assign_layouts(program: Block, varying: Container[Value], vector_bytes: int, register_count: int) -> Block:
    """The SIMD lanes of a `varying` value hold batch elements, so its dots need no copies."""
    if vector_bytes <= 4 or not any(op.name == "dot_general" for op in program.walk()):
        return program
    return _LayoutAssigner(varying, vector_bytes, register_count).visit_block(program, set(), {})
