"""The table from each opcode of the loop IR to LLVM IR. A rule returns the right-hand side of the last instruction."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from stagedflow._compiler.llvm.syntax import format_intrinsic_suffix, format_type, format_vector
from stagedflow._compiler.loops.ir import (
    BOOL,
    I32,
    LIBRARY_SYMBOL_PREFIX,
    SCRATCH_POINTER,
    Access,
    AffineIndex,
    Function,
    Instruction,
    LibraryCall,
    Operand,
    create_constant,
)
from stagedflow._compiler.loops.opcodes import BLOCK_BARRIER, ENTER_REGION, EXIT_REGION, GROUP_BARRIER
from stagedflow._compiler.tensor.ir import is_float

if TYPE_CHECKING:
    from stagedflow._compiler.llvm.emission import FunctionEmitter

Rule = Callable[["FunctionEmitter", Instruction], str]
MATMUL_RESULT_TYPE = "{float, float, float, float}"

# For floats, signed integers, unsigned integers and booleans. An intrinsic begins with @.
_ELEMENTWISE = {
    "add": ("fadd", "add", "add", "or"),
    "subtract": ("fsub", "sub", "sub", "xor"),
    "multiply": ("fmul", "mul", "mul", "and"),
    "maximum": ("@maximum", "@smax", "@umax", "or"),
    "minimum": ("@minimum", "@smin", "@umin", "and"),
    **{name: ("", name, name, name) for name in ("and", "or", "xor", "shl", "lshr", "ashr")},
    **{name: (f"@{name}",) for name in ("sqrt", "floor", "ceil", "fma", "copysign")},
    "divide": ("fdiv",),
    "negate": ("fneg",),
    "abs": ("@fabs",),
    "round_nearest_even": ("@roundeven",),
    "round_nearest_afz": ("@round",),
    "integer_divide": ("", "sdiv", "udiv"),
    "integer_remainder": ("", "srem", "urem"),
    "popcnt": ("", "@ctpop", "@ctpop"),
    "count_leading_zeros": ("", "@ctlz", "@ctlz"),
    "EQ": ("fcmp oeq", *["icmp eq"] * 3),
    "NE": ("fcmp une", *["icmp ne"] * 3),
    **{name.upper(): (f"fcmp o{name}", f"icmp s{name}", *[f"icmp u{name}"] * 2) for name in ("lt", "le", "gt", "ge")},
}
_COLUMNS = {"f": 0, "V": 0, "i": 1, "u": 2, "b": 3}


def _emit_elementwise(emitter: FunctionEmitter, instruction: Instruction) -> str:
    first, *others = instruction.operands
    name = _ELEMENTWISE[instruction.opcode][_COLUMNS[first.dtype.kind]]
    if not name.startswith("@"):
        return ", ".join([f"{name} {emitter.format_typed(first)}", *map(emitter.format_value, others)])
    args = [(format_type(x.dtype, x.width), emitter.format_value(x)) for x in instruction.operands]
    args += [("i1", "false")] * (name == "@ctlz")  # the result for zero is defined
    return emitter.format_intrinsic(args[0][0], f"{name[1:]}.{format_intrinsic_suffix(first.dtype, first.width)}", args)


def _get_conversion(source: np.dtype, target: np.dtype) -> str:
    if is_float(source) and is_float(target):
        return "fpext" if target.itemsize == 8 else "fptrunc"
    if is_float(source):
        return "fptosi" if target.kind == "i" else "fptoui"
    if is_float(target):
        return "sitofp" if source.kind == "i" else "uitofp"
    return "trunc" if target.itemsize < source.itemsize else "sext" if source.kind == "i" else "zext"


def _emit_cast(emitter: FunctionEmitter, instruction: Instruction) -> str:
    (x,), (y,) = instruction.operands, instruction.results
    name = "bitcast" if instruction.opcode == "bitcast" else _get_conversion(x.dtype, y.dtype)
    return f"{name} {emitter.format_typed(x)} to {format_type(y.dtype, y.width)}"


def _emit_through_float16(first: str, second: str, emitter: FunctionEmitter, instruction: Instruction) -> str:
    (x,), (y,) = instruction.operands, instruction.results
    half = "half" if x.width == 1 else f"<{x.width} x half>"
    converted = emitter.emit_temporary(f"{first} {emitter.format_typed(x)} to {half}")
    return f"{second} {half} {converted} to {format_type(y.dtype, y.width)}"


def _format_shuffle(vector_type: str, vector: str, lanes: list[int], second: str = "poison") -> str:
    if len(lanes) == 1:
        return f"extractelement {vector_type} {vector}, i32 {lanes[0]}"
    return f"shufflevector {vector_type} {vector}, {vector_type} {second}, {format_vector(lanes, I32)}"


def _emit_splat(emitter: FunctionEmitter, instruction: Instruction) -> str:
    (x,), (y,) = instruction.operands, instruction.results
    vector_type = format_type(y.dtype, y.width)
    first = emitter.emit_temporary(f"insertelement {vector_type} poison, {emitter.format_typed(x)}, i32 0")
    return f"shufflevector {vector_type} {first}, {vector_type} poison, {format_type(I32, y.width)} zeroinitializer"


def _emit_shuffle(emitter: FunctionEmitter, instruction: Instruction) -> str:
    (x, *others), lanes = instruction.operands, instruction.attribute
    assert isinstance(lanes, tuple)
    second = emitter.format_value(others[0]) if others else "poison"
    return _format_shuffle(format_type(x.dtype, x.width), emitter.format_value(x), list(lanes), second)


def _emit_build_vector(emitter: FunctionEmitter, instruction: Instruction) -> str:
    (y,), text = instruction.results, ""
    for lane, x in enumerate(instruction.operands):
        vector = emitter.emit_temporary(text) if lane else "poison"
        text = f"insertelement {format_type(y.dtype, y.width)} {vector}, {emitter.format_typed(x)}, i32 {lane}"
    return text


def _emit_lane_indices(emitter: FunctionEmitter, instruction: Instruction) -> str:
    (y,) = instruction.results
    return f"bitcast {format_vector(range(y.width), y.dtype)} to {format_type(y.dtype, y.width)}"


def _emit_select(emitter: FunctionEmitter, instruction: Instruction) -> str:
    emitter.selects.add(instruction.results[0].name)
    return f"select {', '.join(map(emitter.format_typed, instruction.operands))}"


def _emit_any_lane(emitter: FunctionEmitter, instruction: Instruction) -> str:
    (mask,) = instruction.operands
    bits = emitter.emit_temporary(f"bitcast {emitter.format_typed(mask)} to i{mask.width}")
    return f"icmp ne i{mask.width} {bits}, 0"


def _emit_by_lane(
    emitter: FunctionEmitter, access: Access, pointer: str, data: Operand, offsets: Operand, is_read: bool
) -> str:
    """LLVM would compute a vector of 64-bit addresses, only to take it apart."""
    element_type, vector_type, text = format_type(data.dtype), format_type(data.dtype, data.width), ""
    for lane in range(data.width):
        previous = emitter.emit_temporary(text) if is_read and text else "poison"
        if text and not is_read:
            emitter.emit_line(text)
        index = str(lane * access.index.lane_stride)
        if any(x.width > 1 for x, _ in access.index.terms):
            index = emitter.emit_temporary(f"extractelement {emitter.format_typed(offsets)}, i32 {lane}")
        address = emitter.emit_temporary(
            f"getelementptr {element_type}, ptr {pointer}, {format_type(offsets.dtype)} {index}"
        )
        if is_read:
            element = emitter.emit_temporary(f"load {element_type}, ptr {address}")
            text = f"insertelement {vector_type} {previous}, {element_type} {element}, i32 {lane}"
        else:
            element = emitter.emit_temporary(f"extractelement {emitter.format_typed(data)}, i32 {lane}")
            text = f"store {element_type} {element}, ptr {address}"
    return text


def _emit_access(is_read: bool, emitter: FunctionEmitter, instruction: Instruction) -> str:
    """Masked accesses have the form that every supported version of LLVM reads."""
    data, offset, *lane_offsets = (*instruction.results, *instruction.operands)
    access, dtype, width = instruction.attribute, data.dtype, data.width
    assert isinstance(access, Access)
    pointer, data_type = emitter.emit_address(access, dtype, offset), format_type(dtype, width)
    if instruction.opcode in ("load", "store"):
        operation = f"load {data_type}" if is_read else f"store {emitter.format_typed(data)}"
        # LLVM turns the store of a select into a masked store, which is microcode wherever a scatter is.
        if not is_read and width > 1 and data.name in emitter.selects and "scatter" not in emitter.indexed_opcodes:
            operation = operation.replace("store", "store volatile", 1)
        return f"{operation}, ptr {pointer}, align {dtype.itemsize}"
    has_instruction = ("gather" if is_read else "scatter") in emitter.indexed_opcodes
    if not (has_instruction or instruction.opcode == "strided_load"):
        return _emit_by_lane(emitter, access, pointer, data, (lane_offsets or [offset])[0], is_read)
    stride, stored = 1 if lane_offsets else access.index.lane_stride, "" if is_read else emitter.format_value(data)
    span = stride * width
    span_type, suffix = format_type(dtype, span), format_intrinsic_suffix(dtype, span)
    if lane_offsets:
        text = f"getelementptr {format_type(dtype)}, ptr {pointer}, {emitter.format_typed(lane_offsets[0])}"
        name, address = f"{instruction.opcode}.{suffix}.v{width}p0", (f"<{width} x ptr>", emitter.emit_temporary(text))
    else:
        name, address = f"{'load' if is_read else 'store'}.{suffix}.p0", ("ptr", pointer)
    mask = format_vector((int(lane % stride == 0) for lane in range(span)), BOOL).partition("> ")[2]
    args = [address, ("i32", str(dtype.itemsize)), (format_type(BOOL, span), mask)]
    if is_read:
        text = emitter.format_intrinsic(span_type, f"masked.{name}", [*args, (span_type, "poison")])
        lanes = list(range(0, span, stride))
        return text if lane_offsets else _format_shuffle(span_type, emitter.emit_temporary(text), lanes)
    if not lane_offsets:
        stored = emitter.emit_temporary(_format_shuffle(data_type, stored, [lane // stride for lane in range(span)]))
    return emitter.format_intrinsic("void", f"masked.{name}", [(span_type, stored), *args])


def _emit_prefetch(emitter: FunctionEmitter, instruction: Instruction) -> str:
    (offset,), access = instruction.operands, instruction.attribute
    assert isinstance(access, Access)
    pointer = emitter.emit_address(access, np.dtype(f"u{access.buffer.dtype.itemsize}"), offset)
    if emitter.is_gpu:
        return f"call void @prefetch_global(ptr {pointer})"
    # For a read, into every level of the data cache.
    return emitter.format_intrinsic("void", "prefetch.p0", [("ptr", pointer), ("i32", "0"), ("i32", "3"), ("i32", "1")])


def format_result_type(function: Function) -> str:
    fields = ", ".join(format_type(y.dtype, y.width) for y in function.results)
    return f"{{{fields}}}" if fields else "void"


def _emit_call(emitter: FunctionEmitter, instruction: Instruction) -> str:
    function, args = instruction.attribute, ", ".join(map(emitter.format_typed, instruction.operands))
    assert isinstance(function, Function)
    result_type = format_result_type(function)
    return _unpack_results(emitter, instruction, result_type, f"call fastcc {result_type} @{function.name}({args})")


def _emit_warp_operation(emitter: FunctionEmitter, instruction: Instruction) -> str:
    signature = f"@{instruction.opcode}({', '.join(map(emitter.format_typed, instruction.operands))})"
    if len(instruction.results) == 1:
        return f"call i32 {signature}"
    return _unpack_results(emitter, instruction, MATMUL_RESULT_TYPE, f"call {MATMUL_RESULT_TYPE} {signature}")


def _unpack_results(emitter: FunctionEmitter, instruction: Instruction, result_type: str, call: str) -> str:
    returned = emitter.emit_temporary(call)
    for i, result in enumerate(instruction.results[1:], 1):
        emitter.emit_line(f"{result.name} = extractvalue {result_type} {returned}, {i}")
    return f"extractvalue {result_type} {returned}, 0"


def _emit_library_call(emitter: FunctionEmitter, instruction: Instruction) -> str:
    call, zero = instruction.attribute, create_constant(0, I32)
    assert isinstance(call, LibraryCall)
    pointers = [emitter.emit_address(Access(buffer, AffineIndex()), buffer.dtype, zero) for buffer in call.buffers]
    return emitter.format_external_call("void", LIBRARY_SYMBOL_PREFIX + call.routine, [("ptr", x) for x in pointers])


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _emit_elementwise),
    **dict.fromkeys(["load", "strided_load", "gather"], partial(_emit_access, True)),
    **dict.fromkeys(["store", "strided_store", "scatter"], partial(_emit_access, False)),
    **dict.fromkeys(["convert", "bitcast"], _emit_cast),
    "select": _emit_select,
    "encode_float16": partial(_emit_through_float16, "fptrunc", "bitcast"),
    "decode_float16": partial(_emit_through_float16, "bitcast", "fpext"),
    "lane_indices": _emit_lane_indices,
    "splat": _emit_splat,
    "shuffle": _emit_shuffle,
    "build_vector": _emit_build_vector,
    "any_lane": _emit_any_lane,
    "prefetch": _emit_prefetch,
    "call": _emit_call,
    "library_call": _emit_library_call,
    # The runtime defines these functions.
    **dict.fromkeys(["warp_shuffle", "warp_matmul"], _emit_warp_operation),
    BLOCK_BARRIER: lambda emitter, instruction: "call void @block_barrier()",
    GROUP_BARRIER: lambda emitter, instruction: f"call void @group_barrier(ptr {SCRATCH_POINTER})",
    **dict.fromkeys([ENTER_REGION, EXIT_REGION], lambda emitter, instruction: ""),
    "return": lambda emitter, instruction: "ret void",
}
