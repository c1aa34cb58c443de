"""Each verifier rejects the programs that a faulty pass would produce."""

import pytest

from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.indices import as_index
from stagedflow._compiler.loops.ir import (
    F32,
    F64,
    THREAD_INDEX,
    Access,
    AffineIndex,
    Buffer,
    Instruction,
    MemorySpace,
    Module,
    create_constant,
)
from stagedflow._compiler.loops.memory import emit_load, emit_store
from stagedflow._compiler.loops.opcodes import BLOCK_BARRIER
from stagedflow._compiler.loops.verifier import verify_module
from stagedflow._compiler.tensor.ir import Block, Op, Value
from stagedflow._compiler.tensor.verifier import verify_program

X, Y, Z, MATRIX = Value((3,), F32), Value((3,), F32), Value((4,), F32), Value((4, 4), F32)
CONTRACTION = {"lhs_contracting_dimensions": (1,), "rhs_contracting_dimensions": (0,)}
INVALID_PROGRAMS = {
    "before its definition": Block([], [Op("negate", [X], [Y])], [Y]),
    "redefines a value": Block([X], [Op("negate", [X], [X])], [X]),
    "unequal shapes": Block([X, Z], [Op("add", [X, Z], [Y])], [Y]),
    "yields an undefined value": Block([X], [], [Y]),
    "two extents": Block([MATRIX, X], [Op("dot_general", [MATRIX, X], [Z], CONTRACTION)], [Z]),
    "unequal branch types": Block([X, Z], [Op("case", [X], [Y], blocks=[Block([], [], [X]), Block([], [], [Z])])], [Y]),
}


@pytest.mark.parametrize("message", INVALID_PROGRAMS)
def test_invalid_tensor_ir(message):
    with pytest.raises(AssertionError, match=message):
        verify_program(INVALID_PROGRAMS[message])


BUFFER, ONE = Buffer("%p0", F32, 10), create_constant(1, F32)


def store_past_the_end(builder):
    builder.emit_for(10, [], lambda i, _: emit_store(builder, Access(BUFFER, as_index(i) + 1), ONE) or [])


def store_to_read_only_buffer(builder):
    emit_store(builder, Access(Buffer("%p0", F32, 10, is_writable=False), AffineIndex()), ONE)


def use_value_outside_its_loop(builder):
    loaded = []
    builder.emit_for(10, [], lambda i, _: loaded.append(emit_load(builder, Access(BUFFER, as_index(i)))) or [])
    emit_store(builder, Access(BUFFER, AffineIndex()), loaded[0])


def add_unequal_types(builder):
    builder.emit_elementwise("add", ONE, create_constant(1, F64))


def emit_barrier_in_some_threads(builder):
    barrier, is_low = Instruction(BLOCK_BARRIER, [], ()), builder.emit_elementwise("LT", THREAD_INDEX, 3)
    builder.emit_if(is_low, lambda: builder._scopes[-1].statements.append(barrier) or [], [])


@pytest.mark.parametrize(
    ("emit_body", "message"),
    [
        (store_past_the_end, "out of bounds"),
        (store_to_read_only_buffer, "read-only"),
        (use_value_outside_its_loop, "does not dominate"),
        (add_unequal_types, "types"),
        (emit_barrier_in_some_threads, "miss a barrier"),
    ],
)
def test_invalid_loop_ir(emit_body, message):
    emit_body(builder := IRBuilder(Module(vector_bytes=4, block_size=32)))
    builder.finish_function("tile", {"%p0": MemorySpace.GLOBAL}, [THREAD_INDEX])
    with pytest.raises(AssertionError, match=message):
        verify_module(builder.module)
