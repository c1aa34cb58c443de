"""Computes `x + zeros.at[i].add(u)` in the buffer of `x`, so that a few updates need no pass over the whole array.

The result is the same, except that a -0.0 that no update touches keeps its sign.
"""

import dataclasses

import numpy as np

from stagedflow._compiler.tensor.ir import Block, Op, Value, is_float, rewrite_ops
from stagedflow._compiler.tensor.operations import GATHER_ATTRIBUTES
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS

# The least ratio of the operand's size to the updates' at which one pass over the updates, or five, is profitable.
_MIN_RATIO_FOR_ONE_PASS, _MIN_RATIO_FOR_FIVE_PASSES = 4, 256


def _is_order_independent(scatter: Op) -> bool:
    """Whether adding each update directly to the total is exact: it has integers, or no two windows to overlap."""
    updates, window_axes = scatter.operands[2], scatter.attributes.get("update_window_dims", ())
    return not is_float(updates.dtype) or all(n == 1 for axis, n in enumerate(updates.shape) if axis not in window_axes)


def _is_sparse_sum(op: Op, zeros: set[Value]) -> bool:
    if op.name != "scatter" or len(op.results) != 1:
        return False
    (operand, _, updates), (block,) = op.operands, op.blocks
    is_addition = [(inner.name, set(inner.operands)) for inner in block.ops] == [("add", set(block.args))]
    min_ratio = _MIN_RATIO_FOR_ONE_PASS if _is_order_independent(op) else _MIN_RATIO_FOR_FIVE_PASSES
    return is_addition and operand in zeros and operand.size > max(MAX_REGISTER_ELEMENTS, min_ratio * updates.size)


def _add_grouped_updates(scatter: Op, total: Value, result: Value) -> list[Op]:
    """Return operations that sum the updates of each element from zero, and only then add the element of `total`."""
    operand, indices, updates = scatter.operands
    attributes = {GATHER_ATTRIBUTES[name]: axes for name, axes in scatter.attributes.items()}
    unit_axes = (*attributes.get("collapsed_slice_dims", ()), *attributes.get("operand_batching_dims", ()))
    extents = (updates.shape[axis] for axis in attributes.get("offset_dims", ()))
    attributes["slice_sizes"] = tuple(1 if axis in unit_axes else next(extents) for axis in range(len(operand.shape)))

    def build_overwrite(target: Value, source: Value, output: Value) -> Op:
        old, new = Value((), operand.dtype), Value((), operand.dtype)
        return Op("scatter", [target, indices, source], [output], scatter.attributes, [Block([old, new], [], [new])])

    originals, zeros, sums, totals = (dataclasses.replace(updates) for _ in range(4))
    cleared, summed = (dataclasses.replace(operand) for _ in range(2))
    return [
        Op("gather", [total, indices], [originals], attributes),
        Op("constant", [], [zeros], constant=np.zeros((), operand.dtype)),
        build_overwrite(total, zeros, cleared),
        dataclasses.replace(scatter, operands=[cleared, indices, updates], results=[summed]),
        Op("gather", [summed, indices], [sums], attributes),
        Op("add", [originals, sums], [totals]),
        build_overwrite(summed, totals, result),
    ]


def fuse_scatter_additions(program: Block) -> Block:
    zeros: set[Value] = set()
    scatters: dict[Value, Op] = {}

    def rewrite(op: Op) -> list[Op]:
        is_broadcast_zero = op.name == "broadcast_in_dim" and op.operands[0] in zeros
        if is_broadcast_zero or (op.constant is not None and not op.constant.any()):
            zeros.update(op.results)
        elif _is_sparse_sum(op, zeros):
            scatters[op.results[0]] = op
        elif op.name == "add":
            for total, term in (op.operands, op.operands[::-1]):
                if (scatter := scatters.get(term)) is None:
                    continue
                if _is_order_independent(scatter):
                    return [dataclasses.replace(scatter, operands=[total, *scatter.operands[1:]], results=op.results)]
                return _add_grouped_updates(scatter, total, op.results[0])
        return [op]

    return rewrite_ops(program, rewrite)
