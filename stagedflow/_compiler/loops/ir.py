"""The loop IR: structured SSA on scalars and SIMD vectors, with explicit buffers, affine indices and barriers."""

from __future__ import annotations

import dataclasses
import enum
import math
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stagedflow._compiler.tensor.ir import is_float

BOOL, I32, I64, U32, F32, F64 = map(np.dtype, ("?", "i4", "i8", "u4", "f4", "f8"))


class Operand(NamedTuple):
    """An SSA value or a constant: a scalar, or a vector of `width` lanes.

    A 16-bit float is held in 32 bits, already rounded. A use may reinterpret the signedness of an integer.
    """

    name: str
    dtype: np.dtype
    width: int = 1
    # The number of loops and branches around its definition.
    depth: int = 0
    constant: int | float | None = None


Operands = list[Operand]


def create_constant(number: int | float, dtype: np.dtype, width: int = 1) -> Operand:
    """Integers wrap around."""
    if is_float(dtype):
        number = float(dtype.type(number))
        name = "nan:" + struct.pack(">d", number).hex() if math.isnan(number) else repr(number)
        return Operand(name, dtype, width, 0, number)
    modulus = 1 << 8 * dtype.itemsize
    minimum = -modulus // 2 if dtype.kind == "i" else 0
    number = int(bool(number)) if dtype.kind == "b" else (int(number) - minimum) % modulus + minimum
    return Operand(str(number), dtype, width, 0, number)


# The index of a thread in its block, and of that block in its thread group.
THREAD_INDEX, BLOCK_INDEX = Operand("%thread", I64), Operand("%block", I64)
# The pointers to a tile's scratch memory, and to the part of it that is in a block's shared memory.
SCRATCH_POINTER, SHARED_POINTER = "%scratch", "%shared"
# The pointer to the state of the CPU threads that share a tile's parallel loops.
FORK_JOIN_POINTER = "%slots"


@dataclasses.dataclass(frozen=True, slots=True)
class AffineIndex:
    """`constant`, plus each term's operand times its coefficient, plus `lane_stride` times the lane index."""

    constant: int = 0
    terms: tuple[tuple[Operand, int], ...] = ()
    lane_stride: int = 0
    width: int = 1

    def __add__(self, other: Index) -> AffineIndex:
        if isinstance(other, int):
            return AffineIndex(self.constant + other, self.terms, self.lane_stride, self.width) if other else self
        constant, lane_stride = self.constant + other.constant, self.lane_stride + other.lane_stride
        return AffineIndex(constant, self.terms + other.terms, lane_stride, max(self.width, other.width))

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        if factor in (0, 1):
            return self if factor else 0
        terms = tuple((operand, coefficient * factor) for operand, coefficient in self.terms)
        return AffineIndex(self.constant * factor, terms, self.lane_stride * factor, self.width)


Index = int | AffineIndex


class MemorySpace(enum.Enum):
    GLOBAL = "global"
    # On-chip memory that belongs to one thread block.
    SHARED = "shared"


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """`size` elements that begin `offset_bytes` after the parameter or constant table named `base`."""

    base: str
    dtype: np.dtype
    size: int
    offset_bytes: int = 0
    is_writable: bool = True
    # The elements that belong to one tile, if other tiles have the rest.
    tile_size: int | None = None

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + self.size * self.dtype.itemsize


class Owner(enum.Enum):
    """The thread of a block that accesses an element."""

    ANY = "any"
    # The one whose index is that of the element, modulo the block size.
    THREAD = "thread"
    # The first. Unless the access has a block stride, only that of the first block.
    LEADER = "leader"


@dataclasses.dataclass(frozen=True, slots=True)
class Access:
    """The attribute of a memory instruction. Its operands hold the evaluated terms of `index`."""

    buffer: Buffer
    index: AffineIndex
    # If not 0, each block of a group has a chunk of this many elements, and `index` is within the block's own.
    block_stride: int = 0
    owner: Owner = Owner.ANY


LIBRARY_SYMBOL_PREFIX = "stagedflow_library_"


@dataclasses.dataclass(frozen=True)
class LibraryCall:
    """The attribute of a call of a routine that takes the addresses of `buffers`, and may read and write them all."""

    routine: str
    buffers: tuple[Buffer, ...]
    # The count of each term of the cost model.
    terms: tuple[tuple[str, int], ...]


@dataclasses.dataclass(eq=False, slots=True)
class Instruction:
    """`opcodes.py` defines each opcode."""

    opcode: str
    results: Operands
    operands: tuple[Operand, ...]
    attribute: Access | Function | LibraryCall | tuple[int, ...] | None = None
    location: str = ""


@dataclasses.dataclass(eq=False, slots=True)
class For:
    """Runs `body` `trip_count` times, at least once. `args` are `initial` at first, and then `yields`."""

    trip_count: int
    induction_variable: Operand
    initial: Operands
    args: Operands
    body: list[Statement]
    yields: Operands
    results: Operands
    # Its iterations are independent, and may be divided among `thread_count` CPU threads.
    is_parallel: bool = False
    thread_count: int = 1


@dataclasses.dataclass(eq=False, slots=True)
class While:
    """Runs `header`, and then `body` if `condition` holds. The results are the last `args`."""

    # An estimate, for cost models.
    trip_count: float
    initial: Operands
    args: Operands
    header: list[Statement]
    condition: Operand
    body: list[Statement]
    yields: Operands
    results: Operands


@dataclasses.dataclass(eq=False, slots=True)
class If:
    """The results are `yields` if the scalar `condition` holds, and otherwise `defaults`."""

    probability: float
    condition: Operand
    body: list[Statement]
    yields: Operands
    defaults: Operands
    results: Operands


Statement = Instruction | For | While | If


@dataclasses.dataclass(eq=False, repr=False)
class Function:
    """It takes `pointers`, and then `parameters`. One with no pointers is pure."""

    name: str
    pointers: dict[str, MemorySpace]
    parameters: Operands
    body: list[Statement]
    results: Operands
    # Each thread has its own. Their indices are constants, so they end up in registers.
    private_buffers: list[Buffer] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, repr=False)
class Module:
    """A thread group, of `block_count` blocks of `block_size` threads, runs its functions together."""

    vector_bytes: int
    block_size: int = 1
    # Those of "gather" and "scatter" for which the processor has a fast instruction.
    indexed_opcodes: tuple[str, ...] = ()
    block_count: int = 1
    functions: dict[str, Function] = dataclasses.field(default_factory=dict)
    # The contents of the constant buffers, by name.
    tables: dict[str, bytes] = dataclasses.field(default_factory=dict)


def get_children(statement: For | While | If) -> list[Statement]:
    return [*statement.header, *statement.body] if isinstance(statement, While) else statement.body


def get_sequential_trip_count(loop: For | While) -> float:
    """Return the iterations that one thread runs."""
    return math.ceil(loop.trip_count / loop.thread_count) if isinstance(loop, For) else loop.trip_count


def get_definitions(statement: Statement) -> Operands:
    args = statement.args if isinstance(statement, For | While) else []
    return [*statement.results, *args, *([statement.induction_variable] if isinstance(statement, For) else [])]


def get_uses(statement: Statement) -> Operands:
    """Return the operands of `statement`, without those of the statements inside it."""
    if isinstance(statement, Instruction):
        return list(statement.operands)
    if isinstance(statement, If):
        return [statement.condition, *statement.defaults, *statement.yields]
    return [*statement.initial, *statement.yields, *([statement.condition] if isinstance(statement, While) else [])]


def walk_statements(statements: Iterable[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if not isinstance(statement, Instruction):
            yield from walk_statements(get_children(statement))


def count_registers(operand: Operand, vector_bytes: int) -> int:
    """Return the SIMD registers that hold `operand`. Narrow types are taken to have 32-bit lanes."""
    return 1 if operand.width == 1 else -(-operand.width * max(operand.dtype.itemsize, 4) // vector_bytes)
