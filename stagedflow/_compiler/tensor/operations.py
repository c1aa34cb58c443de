"""Properties of tensor operations that several passes need."""

from stagedflow._compiler.tensor.ir import Op, Shape

_COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
# Elementwise operations of a few instructions.
ARITHMETIC = frozenset(
    [
        *("add", "subtract", "multiply", "divide", "remainder", "fma", "negate", "abs", "sign", "sqrt"),
        *("maximum", "minimum", "clamp", "select", "is_finite", "floor", "ceil", "round_nearest_even"),
        *("round_nearest_afz", "and", "or", "xor", "not", "popcnt", "count_leading_zeros"),
        *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
        *_COMPARISONS,
        *(f"total_{name}" for name in _COMPARISONS),
    ]
)
ASSOCIATIVE = frozenset(["add", "multiply", "maximum", "minimum", "and", "or", "xor"])
ELEMENTWISE = ARITHMETIC | {"convert", "reduce_precision"}
# Each result element is an element of the first operand.
VIEWS = frozenset(["broadcast_in_dim", "reshape", "transpose", "slice", "dynamic_slice", "reverse", "windows"])
# The attribute of a `divide` whose divisor is computed from literals alone, and whose dividend is not.
LITERAL_DIVISOR = "literal_divisor"
# The attribute of a sum whose order must depend on its shape alone, and not on the schedule.
FIXED_ORDER = "fixed_order"
# The attribute of a dot that has the default precision, with which XLA uses a GPU's tensor cores.
ALLOWS_TF32 = "allows_tf32"
# The attribute of a `pack`, and of the dot that reads its result, with the number of columns in each panel.
PANEL_WIDTH = "panel_width"
# The attribute of a dot that is computed in the loop nest that stores its user's result.
FUSED_EPILOGUE = "fused_epilogue"
# It calls the `routine` on its operands, and returns those that are `written`.
LAPACK_CALL = "lapack_call"
DOT_SIDES = ("lhs", "rhs")
# The attribute of a gather that corresponds to each of a scatter.
GATHER_ATTRIBUTES = {
    "update_window_dims": "offset_dims",
    "inserted_window_dims": "collapsed_slice_dims",
    "input_batching_dims": "operand_batching_dims",
    "scatter_indices_batching_dims": "start_indices_batching_dims",
    "scatter_dims_to_operand_dims": "start_index_map",
    "index_vector_dim": "index_vector_dim",
}


def get_dot_dimensions(dot: Op, operand_index: int) -> tuple[Shape, Shape, Shape]:
    """Return the batch, contracting and free axes of one operand."""
    side = DOT_SIDES[operand_index]
    batch, contracting = (dot.attributes.get(f"{side}_{kind}_dimensions", ()) for kind in ("batching", "contracting"))
    rank = len(dot.operands[operand_index].shape)
    return batch, contracting, tuple(axis for axis in range(rank) if axis not in (*batch, *contracting))


def get_dot_axes(dot: Op) -> list[Shape]:
    """Return the iteration axis of each axis of each operand. The result's axes come first, then the contracted."""
    mappings, first_free = [], len(get_dot_dimensions(dot, 0)[0])
    for index, operand in enumerate(dot.operands):
        batch, contracting, free = get_dot_dimensions(dot, index)
        groups = (batch, 0), (free, first_free), (contracting, len(dot.results[0].shape))
        mapping = {axis: first + i for axes, first in groups for i, axis in enumerate(axes)}
        mappings.append(tuple(mapping[axis] for axis in range(len(operand.shape))))
        first_free += len(free)
    return mappings


def get_contracted_extents(dot: Op) -> Shape:
    return tuple(dot.operands[0].shape[axis] for axis in get_dot_dimensions(dot, 0)[1])
