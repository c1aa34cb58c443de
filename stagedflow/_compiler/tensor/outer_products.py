"""Rewrites a dot with one term in each result as a multiplication of broadcasts, so that it fuses into its users.

The gradient of a matrix-vector product with respect to the matrix has this form.
"""

import math

from stagedflow._compiler.tensor.ir import Block, Op, Value, rewrite_ops
from stagedflow._compiler.tensor.operations import get_contracted_extents, get_dot_axes


def _rewrite_dot(dot: Op) -> list[Op]:
    result, ops, factors = dot.results[0], [], []
    if math.prod(get_contracted_extents(dot)) != 1 or any(x.dtype != result.dtype for x in dot.operands):
        return [dot]
    for operand, axes in zip(dot.operands, get_dot_axes(dot), strict=True):
        result_axes = tuple(axis for axis in axes if axis < len(result.shape))
        squeezed = Value(tuple(result.shape[axis] for axis in result_axes), result.dtype)
        factors.append(Value(result.shape, result.dtype))
        ops.append(Op("reshape", [operand], [squeezed], location=dot.location))
        ops.append(Op("broadcast_in_dim", [squeezed], factors[-1:], {"broadcast_dimensions": result_axes}))
    return [*ops, Op("multiply", factors, [result], location=dot.location)]


def expand_outer_products(program: Block) -> Block:
    return rewrite_ops(program, lambda op: _rewrite_dot(op) if op.name == "dot_general" else [op])
