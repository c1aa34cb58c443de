"""Rewrites `x / c` as `x * (1 / c)` for a scalar literal `c`, as XLA's algebraic simplifier does.

The rewrite is inexact. Without it, `x / 3` in a loop would differ from `x / 3` outside the loop in the same `jit`.
"""

import numpy as np

from stagedflow._compiler.tensor.ir import Block, Op, Value, rewrite_ops
from stagedflow._compiler.tensor.operations import LITERAL_DIVISOR

_REWRITTEN_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


def find_constant_scalar(value: Value, defining_ops: dict[Value, Op]) -> np.ndarray | None:
    """Return the number in every element of `value`, if it is a float32 or float64 broadcast of one constant."""

    def find_scalar(value: Value) -> np.ndarray | None:
        if (op := defining_ops.get(value)) is None:
            return None
        if op.constant is not None:
            return op.constant if op.constant.ndim == 0 else None
        is_conversion = op.name == "convert" and value.dtype in _REWRITTEN_DTYPES
        scalar = find_scalar(op.operands[0]) if is_conversion or op.name in ("broadcast_in_dim", "reshape") else None
        return None if scalar is None else scalar.astype(value.dtype)

    return find_scalar(value) if value.dtype in _REWRITTEN_DTYPES else None


@np.errstate(all="ignore")
def _rewrite_division(op: Op, defining_ops: dict[Value, Op]) -> list[Op]:
    dividend, divisor = op.operands
    if (scalar := find_constant_scalar(divisor, defining_ops)) is None:
        return [op]
    # Outside this range the divisor or its reciprocal is subnormal, zero or infinite.
    smallest_normal = np.finfo(divisor.dtype).smallest_normal
    if not smallest_normal <= abs(scalar) <= 1 / smallest_normal:
        return [op]
    reciprocal = Value(divisor.shape, divisor.dtype)
    return [
        Op("constant", [], [reciprocal], constant=np.array(1 / scalar, divisor.dtype)),
        Op("multiply", [dividend, reciprocal], op.results, location=op.location),
    ]


def rewrite_literal_divisions(program: Block) -> Block:
    defining_ops = {value: op for op in program.walk() for value in op.results}
    rewrite = lambda op: _rewrite_division(op, defining_ops) if LITERAL_DIVISOR in op.attributes else [op]
    return rewrite_ops(program, rewrite)
