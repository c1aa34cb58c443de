"""Type conversions and selection, with XLA's results where the opcodes define none."""

import numpy as np

from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.ir import BOOL, F32, U32, Operand, create_constant
from stagedflow._compiler.tensor.ir import is_float, is_half

_U16 = np.dtype("u2")


def get_bits_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _get_register_format(dtype: np.dtype) -> tuple[bool, bool, int]:
    return is_float(dtype), dtype == BOOL, 4 if is_half(dtype) else dtype.itemsize


def emit_cast(builder: IRBuilder, opcode: str, x: Operand, dtype: np.dtype) -> Operand:
    """Emit a `convert` or a `bitcast`, unless a register holds both types in the same format."""
    if _get_register_format(x.dtype) != _get_register_format(dtype):
        return builder.emit_pure(opcode, dtype, x.width, x)
    return x._replace(dtype=dtype) if x.constant is None else create_constant(x.constant, dtype, x.width)


def emit_select(builder: IRBuilder, condition: Operand, on_true: Operand, on_false: Operand) -> Operand:
    if condition.constant is not None or on_true == on_false:
        return on_false if condition.constant == 0 else on_true
    width = max(condition.width, on_true.width, on_false.width)
    choices = builder.emit_splat(on_true, width), builder.emit_splat(on_false, width)
    return builder.emit_pure("select", on_true.dtype, width, condition, *choices)


def _round_to_nearest_even(builder: IRBuilder, bits: Operand, dropped_bits: int) -> Operand:
    """Return `bits` with the carry from rounding off its `dropped_bits` lowest bits, which are left undefined."""
    emit = builder.emit_elementwise
    is_odd = emit("and", emit("lshr", bits, dropped_bits), 1)
    return emit("add", emit("add", bits, (1 << dropped_bits - 1) - 1), is_odd)


def encode_bits(builder: IRBuilder, x: Operand) -> Operand:
    """Return the unsigned integer that represents `x` in memory. A 16-bit float is rounded."""
    if not is_half(x.dtype):
        return emit_cast(builder, "convert" if x.dtype == BOOL else "bitcast", x, get_bits_dtype(x.dtype))
    if x.dtype == np.float16:
        return builder.emit_pure("encode_float16", _U16, x.width, x)
    emit, bits = builder.emit_elementwise, emit_cast(builder, "bitcast", x, U32)
    quiet_nan = emit("or", bits, 0x400000)
    rounded = emit_select(builder, emit("NE", x, x), quiet_nan, _round_to_nearest_even(builder, bits, 16))
    return emit_cast(builder, "convert", emit("lshr", rounded, 16), _U16)


def decode_bits(builder: IRBuilder, bits: Operand, dtype: np.dtype) -> Operand:
    if dtype == BOOL:
        return builder.emit_elementwise("NE", bits, 0)
    if dtype == np.float16:
        return builder.emit_pure("decode_float16", dtype, bits.width, bits)
    if is_half(dtype):
        bits = builder.emit_elementwise("shl", emit_cast(builder, "convert", bits, U32), 16)
    return emit_cast(builder, "bitcast", bits, dtype)


def round_to_half(builder: IRBuilder, x: Operand, dtype: np.dtype) -> Operand:
    """Round a 32-bit float to the nearest value of a 16-bit `dtype`."""
    return decode_bits(builder, encode_bits(builder, x._replace(dtype=dtype)), dtype)


def _convert_saturating(builder: IRBuilder, x: Operand, dtype: np.dtype) -> Operand:
    limits, emit = np.iinfo(dtype), builder.emit_elementwise
    x = x._replace(dtype=F32) if is_half(x.dtype) else x
    result = emit_cast(builder, "convert", x, dtype)
    result = emit_select(builder, emit("GE", x, limits.max + 1), create_constant(limits.max, dtype), result)
    result = emit_select(builder, emit("LE", x, limits.min), create_constant(limits.min, dtype), result)
    return emit_select(builder, emit("NE", x, x), create_constant(0, dtype), result)


def emit_convert(builder: IRBuilder, x: Operand, dtype: np.dtype) -> Operand:
    if x.dtype == dtype:
        return x
    if x.constant is not None and not is_float(x.dtype) and not is_float(dtype):
        return create_constant(x.constant, dtype, x.width)
    if dtype == BOOL:
        return builder.emit_elementwise("NE", x, 0)
    if is_half(dtype):
        return round_to_half(builder, emit_convert(builder, x, F32), dtype)
    if is_float(x.dtype) and not is_float(dtype):
        return _convert_saturating(builder, x, dtype)
    return emit_cast(builder, "convert", x, dtype)


def emit_reduce_precision(
    builder: IRBuilder, x: Operand, exponent_bits: int, mantissa_bits: int, source: np.finfo
) -> Operand:
    """Round `x`, whose format is `source`, to a format that has no subnormals."""
    emit, bits = builder.emit_elementwise, encode_bits(builder, x)
    if (dropped_bits := source.nmant - mantissa_bits) > 0:
        bits = emit("and", _round_to_nearest_even(builder, bits, dropped_bits), -1 << dropped_bits)
    if exponent_bits < source.nexp:
        bias, max_exponent = (1 << source.nexp - 1) - 1, (1 << exponent_bits - 1) - 1
        infinity = (1 << source.nexp) - 1 << source.nmant
        exponent, signed_zero = emit("and", bits, infinity), emit("and", bits, 1 << source.bits - 1)
        overflows = emit("GT", exponent, bias + max_exponent << source.nmant)
        bits = emit_select(builder, overflows, emit("or", signed_zero, infinity), bits)
        bits = emit_select(builder, emit("LE", exponent, bias - max_exponent << source.nmant), signed_zero, bits)
    return emit_select(builder, emit("NE", x, x), x, decode_bits(builder, bits, x.dtype))
