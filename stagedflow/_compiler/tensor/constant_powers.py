"""Rewrites a power whose exponent is a small constant multiple of one half as products and a square root.

The error is at most 3 ulp, and zeros, infinities and negative bases give what `pow` gives.
"""

import dataclasses
import math

import numpy as np

from stagedflow._compiler.tensor.ir import Block, Op, Value, rewrite_ops
from stagedflow._compiler.tensor.reciprocals import find_constant_scalar

_EXPONENTS = (-2.5, -2, -1.5, -1, -0.5, 0.5, 1.5, 2, 2.5, 3)


def _expand_power(op: Op, exponent: float) -> list[Op]:
    (x, _), result, ops = op.operands, op.results[0], list[Op]()

    def append(name: str, *operands: Value | float) -> Value:
        values = [y if isinstance(y, Value) else Value((), x.dtype) for y in operands]
        pairs = zip(values, operands, strict=True)
        ops.extend(Op("constant", [], [v], constant=np.array(y, x.dtype)) for v, y in pairs if v is not y)
        dtype = np.dtype(bool) if name in ("LT", "GT", "and") else x.dtype
        ops.append(Op(name, values, [Value(x.shape, dtype)], location=op.location))
        return ops[-1].results[0]

    base, has_root = x, exponent % 1 != 0
    if has_root:
        is_undefined = append("and", append("LT", x, 0), append("GT", x, -math.inf))
        base = append("select", is_undefined, math.nan, append("abs", x))
    if exponent == -0.5:  # the reciprocal of a large base would be subnormal
        append("divide", 1, append("sqrt", base))
    else:
        # Every partial product is between the result and 1, so none overflows unless the result does.
        base = append("divide", 1, base) if exponent < 0 else base
        product = append("sqrt", base) if has_root else base
        for _ in range(math.ceil(abs(exponent)) - 1):
            product = append("multiply", product, base)
    return [*ops[:-1], dataclasses.replace(ops[-1], results=[result])]


def expand_constant_powers(program: Block) -> Block:
    defining_ops = {value: op for op in program.walk() for value in op.results}

    def rewrite(op: Op) -> list[Op]:
        exponent = find_constant_scalar(op.operands[1], defining_ops) if op.name == "power" else None
        return [op] if exponent is None or float(exponent) not in _EXPONENTS else _expand_power(op, float(exponent))

    return rewrite_ops(program, rewrite)
