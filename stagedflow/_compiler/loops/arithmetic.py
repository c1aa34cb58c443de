"""StableHLO's arithmetic in terms of opcodes, with XLA's results where those define none."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from stagedflow._compiler.loops import opcodes
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.conversions import emit_cast, emit_convert, emit_select, get_bits_dtype, round_to_half
from stagedflow._compiler.loops.ir import BOOL, F32, F64, Operand, create_constant
from stagedflow._compiler.tensor.ir import is_float, is_half
from stagedflow._compiler.tensor.operations import ASSOCIATIVE

# Constant indices must stay constant, or an array could not stay in registers.
_INTEGER_FOLDS: dict[str, Callable[[int, int], int]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "maximum": max, "minimum": min},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{name: getattr(operator, name.lower()) for name in opcodes.COMPARISONS},
}


def emit_arithmetic(builder: IRBuilder, name: str, first: Operand, *others: Operand | int | float) -> Operand:
    """Emit the StableHLO operation `name`. A Python number gets the type of `first`."""
    operands = [first, *[x if isinstance(x, Operand) else create_constant(x, first.dtype) for x in others]]
    if name == "select":
        return emit_select(builder, *operands)
    if len(operands) == 2 and (folded := _fold_constants(builder, name, *operands)) is not None:
        return folded
    if is_half(first.dtype):
        wide = emit_arithmetic(builder, name, *(x._replace(dtype=F32) for x in operands))
        return wide if wide.dtype == BOOL else round_to_half(builder, wide, first.dtype)
    width = max([x.width for x in operands])
    operands = [builder.emit_splat(x, width) for x in operands]
    if name in opcodes.ELEMENTWISE and first.dtype.kind in opcodes.ELEMENTWISE[name].kinds:
        return builder.emit_elementwise(name, *operands)
    return _EXPANSIONS[name](builder, *operands)


def _fold_constants(builder: IRBuilder, name: str, a: Operand, b: Operand) -> Operand | None:
    if a.constant is None and b.constant is None:
        return None
    if not is_float(a.dtype) and a.constant is not None and b.constant is not None and name in _INTEGER_FOLDS:
        folded = _INTEGER_FOLDS[name](int(a.constant), int(b.constant))
        return create_constant(folded, BOOL if name in opcodes.COMPARISONS else a.dtype)
    for constant, other in ((a, b), (b, a)):
        if name in ASSOCIATIVE and constant.constant is not None and constant.name == get_identity(name, a.dtype).name:
            return builder.emit_splat(other, max(a.width, b.width))
    return None


_FLOAT_IDENTITIES = {"add": -0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}


def get_identity(name: str, dtype: np.dtype, width: int = 1) -> Operand:
    """Return the identity element of an `ASSOCIATIVE` operation."""
    if is_float(dtype):
        return create_constant(_FLOAT_IDENTITIES[name], dtype, width)
    if name in ("maximum", "minimum"):
        low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return create_constant(low if name == "maximum" else high, dtype, width)
    return create_constant({"multiply": 1, "and": -1}.get(name, 0), dtype, width)


def _get_division_by_zero_result(dividend: Operand, is_remainder: bool) -> Operand:
    return dividend if is_remainder else create_constant(-1, dividend.dtype)


def _emit_integer_division(builder: IRBuilder, a: Operand, b: Operand, is_remainder: bool) -> Operand:
    """Dividing the minimum by -1 overflows, and there a divisor of 1 gives XLA's quotient and remainder."""
    emit = partial(emit_arithmetic, builder)
    traps = is_zero = emit("EQ", b, 0)
    if a.dtype.kind == "i" and b.constant in (None, -1):
        traps = emit("or", is_zero, emit("and", emit("EQ", a, np.iinfo(a.dtype).min), emit("EQ", b, -1)))
    divisor = builder.emit_splat(emit_select(builder, traps, create_constant(1, a.dtype), b), a.width)
    if a.width > 1 and b.constant is None and a.dtype.itemsize <= 4:
        # No processor divides vectors of integers. A quotient of such doubles never rounds up to an integer.
        quotient = emit("divide", emit_convert(builder, a, F64), emit_convert(builder, divisor, F64))
        result = emit_cast(builder, "convert", quotient, a.dtype)
        result = emit("subtract", a, emit("multiply", result, divisor)) if is_remainder else result
    else:
        result = builder.emit_elementwise("integer_remainder" if is_remainder else "integer_divide", a, divisor)
    return emit_select(builder, is_zero, _get_division_by_zero_result(a, is_remainder), result)


def _emit_shift(opcode: str, builder: IRBuilder, a: Operand, b: Operand) -> Operand:
    bit_count, amount = 8 * a.dtype.itemsize, emit_cast(builder, "bitcast", b, get_bits_dtype(a.dtype))
    # LLVM would fold the select below into a GPU's own shift, which reads only 32 bits of the amount.
    needs_clamp = opcode == "ashr" or bit_count > 32
    clamped = emit_arithmetic(builder, "minimum", amount, bit_count - 1) if needs_clamp else amount
    shifted = builder.emit_elementwise(opcode, a, builder.emit_splat(clamped, a.width))
    if opcode == "ashr":
        return shifted
    is_in_range = emit_arithmetic(builder, "LT", amount, bit_count)
    return emit_select(builder, is_in_range, shifted, create_constant(0, a.dtype))


def _emit_sign(builder: IRBuilder, x: Operand) -> Operand:
    emit = partial(emit_arithmetic, builder)
    if is_float(x.dtype):
        unit = builder.emit_elementwise("copysign", create_constant(1, x.dtype, x.width), x)
        return emit_select(builder, emit("GT", emit("abs", x), 0), unit, x)
    return emit("minimum", emit("maximum", x, -1) if x.dtype.kind == "i" else x, 1)


def _emit_total_order_comparison(name: str, builder: IRBuilder, a: Operand, b: Operand) -> Operand:
    emit = partial(emit_arithmetic, builder)

    def emit_key(x: Operand) -> Operand:
        bits = emit_cast(builder, "bitcast", x, np.dtype(f"i{x.dtype.itemsize}"))
        return emit_select(builder, emit("LT", bits, 0), emit("xor", bits, np.iinfo(bits.dtype).max), bits)

    return emit(name, emit_key(a), emit_key(b))


def _emit_integer_negate(builder: IRBuilder, x: Operand) -> Operand:
    return emit_arithmetic(builder, "subtract", create_constant(0, x.dtype), x)


def _emit_integer_abs(builder: IRBuilder, x: Operand) -> Operand:
    return emit_arithmetic(builder, "maximum", x, _emit_integer_negate(builder, x)) if x.dtype.kind == "i" else x


def _emit_clamp(builder: IRBuilder, low: Operand, x: Operand, high: Operand) -> Operand:
    return emit_arithmetic(builder, "minimum", emit_arithmetic(builder, "maximum", x, low), high)


_EXPANSIONS: dict[str, Callable[..., Operand]] = {
    "divide": partial(_emit_integer_division, is_remainder=False),
    "remainder": partial(_emit_integer_division, is_remainder=True),
    "negate": _emit_integer_negate,
    "abs": _emit_integer_abs,
    "not": lambda builder, x: emit_arithmetic(builder, "xor", x, -1),
    "sign": _emit_sign,
    "clamp": _emit_clamp,
    "is_finite": lambda builder, x: emit_arithmetic(builder, "LT", emit_arithmetic(builder, "abs", x), math.inf),
    "shift_left": partial(_emit_shift, "shl"),
    "shift_right_logical": partial(_emit_shift, "lshr"),
    "shift_right_arithmetic": partial(_emit_shift, "ashr"),
    **{f"total_{name}": partial(_emit_total_order_comparison, name) for name in opcodes.COMPARISONS},
}
