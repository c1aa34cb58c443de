"""Moves each scratch buffer of a GPU kernel to the fastest memory that all threads which access it can reach."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stagedflow._compiler.loops.ir import (
    I64,
    SCRATCH_POINTER,
    SHARED_POINTER,
    Access,
    AffineIndex,
    Buffer,
    Function,
    Instruction,
    Module,
    Owner,
    create_constant,
    walk_statements,
)

# The widest load that the assembler merges consecutive ones into.
_ALIGNMENT = 16
# Global scratch memory begins with a cache line for the counter of the group's barrier.
BARRIER_BYTES = 128


class ScratchSizes(NamedTuple):
    # For each block, and for the whole group.
    shared_bytes: int
    global_bytes: int


def _align(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _get_access(instruction: Instruction) -> Access:
    assert isinstance(instruction.attribute, Access)
    return instruction.attribute


def _find_chunk_size(buffer: Buffer, accesses: Iterable[Access], block_count: int) -> int | None:
    """Return the number of elements that each block accesses, if no two blocks access the same."""
    stride, *others = {access.block_stride for access in accesses}
    return buffer.size if block_count == 1 else stride if stride and not others else None


def _pack_buffers(sizes: Mapping[Buffer, int], start: int, shares_bytes: bool) -> tuple[dict[Buffer, int], int]:
    """Return an offset for each buffer of `sizes` bytes, and their end.

    If `shares_bytes`, buffers that overlapped may overlap again: they are never live together, but need more barriers.
    """
    offsets, end = dict[Buffer, int](), start
    for buffer in sorted(sizes, key=lambda buffer: buffer.offset_bytes):
        preceding = (other for other in offsets if not shares_bytes or other.end_bytes <= buffer.offset_bytes)
        offsets[buffer] = max((_align(offsets[other] + sizes[other]) for other in preceding), default=start)
        end = max(end, _align(offsets[buffer] + sizes[buffer]))
    return offsets, end


def _pack_within(sizes: Mapping[Buffer, int], start: int, capacity: int) -> tuple[dict[Buffer, int], int]:
    offsets, end = _pack_buffers(sizes, start, shares_bytes=False)
    return (offsets, end) if end <= capacity else _pack_buffers(sizes, start, shares_bytes=True)


def _move_to_registers(
    function: Function, buffer: Buffer, users: list[Instruction], slot_count: int, block_size: int
) -> None:
    private = Buffer(f"%private{len(function.private_buffers)}", buffer.dtype, slot_count)
    function.private_buffers.append(private)
    for user in users:
        user.attribute = Access(private, AffineIndex(_get_access(user).index.constant // block_size))
        user.operands = (*user.operands[:-1], create_constant(0, I64))


def _find_scratch_users(function: Function) -> dict[Buffer, list[Instruction]]:
    users = collections.defaultdict[Buffer, list[Instruction]](list)
    for x in walk_statements(function.body):
        if (
            isinstance(x, Instruction)
            and isinstance(x.attribute, Access)
            and x.attribute.buffer.base == SCRATCH_POINTER
        ):
            users[x.attribute.buffer].append(x)
    return users


def move_scratch_to_shared_memory(function: Function, scratch_bytes: int) -> ScratchSizes:
    """For a block whose threads each run a tile. Every store to global memory would reach the second-level cache."""
    for buffer, instructions in _find_scratch_users(function).items():
        moved = dataclasses.replace(buffer, base=SHARED_POINTER)
        for instruction in instructions:
            instruction.attribute = dataclasses.replace(_get_access(instruction), buffer=moved)
    return ScratchSizes(scratch_bytes, 0)


def place_buffers(
    function: Function, module: Module, max_registers: int, max_shared_bytes: int, max_global_bytes: int
) -> ScratchSizes:
    """The buffers in registers take at most `max_registers` of them. Only global memory may exceed its limit."""
    users = _find_scratch_users(function)
    chunk_bytes: dict[Buffer, int] = {}
    for buffer in sorted(users, key=lambda buffer: buffer.size):
        accesses = list(map(_get_access, users[buffer]))
        if (chunk_size := _find_chunk_size(buffer, accesses, module.block_count)) is None:
            continue
        slot_count = math.ceil(chunk_size / module.block_size)
        register_count = slot_count * max(1, buffer.dtype.itemsize // 4)
        # A register has no address, so the thread index must be the only variable.
        if register_count <= max_registers and all(
            x.owner is Owner.THREAD and len(x.index.terms) == 1 for x in accesses
        ):
            _move_to_registers(function, buffer, users.pop(buffer), slot_count, module.block_size)
            max_registers -= register_count
        else:
            chunk_bytes[buffer] = chunk_size * buffer.dtype.itemsize
    while (shared := _pack_within(chunk_bytes, 0, max_shared_bytes))[1] > max_shared_bytes:
        largest = max(chunk_bytes.values())
        chunk_bytes = {buffer: size for buffer, size in chunk_bytes.items() if size < largest}
    global_bytes = {buffer: buffer.size * buffer.dtype.itemsize for buffer in users if buffer not in chunk_bytes}
    offsets, end = _pack_within(global_bytes, BARRIER_BYTES * (module.block_count > 1), max_global_bytes)
    for buffer, instructions in users.items():
        if is_shared := buffer in chunk_bytes:
            moved = Buffer(
                SHARED_POINTER, buffer.dtype, chunk_bytes[buffer] // buffer.dtype.itemsize, shared[0][buffer]
            )
        else:
            moved = dataclasses.replace(buffer, offset_bytes=offsets[buffer])
        for instruction in instructions:
            access = _get_access(instruction)
            instruction.attribute = Access(moved, access.index, 0 if is_shared else access.block_stride, access.owner)
    return ScratchSizes(shared[1], end)
