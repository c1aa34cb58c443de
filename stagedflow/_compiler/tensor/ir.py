"""The program of one batch element: StableHLO operations as Python objects, with every call inlined."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from stagedflow._compat.properties import cached_property

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclasses.dataclass(eq=False)
class Op:
    """A `while` has two blocks, the condition and the body, which share their arguments."""

    name: str
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    blocks: list[Block] = dataclasses.field(default_factory=list)
    constant: np.ndarray | None = None
    # The user's `file:line`. It is recorded only for dumps.
    location: str = ""

    @cached_property
    def inputs(self) -> list[Value]:
        """The operands, followed by each distinct value that the blocks capture."""
        return [*self.operands, *dict.fromkeys(value for block in self.blocks for value in block.captured)]


@dataclasses.dataclass(eq=False)
class Block:
    args: list[Value]
    ops: list[Op]
    results: list[Value]
    # Set on a long branch of a math function, which is emitted once as a function of this name.
    subroutine_name: str | None = None

    @cached_property
    def users(self) -> dict[Value, list[Op | None]]:
        """The users of each value in program order. None stands for the block's results."""
        users: dict[Value, list[Op | None]] = {}
        for op in self.ops:
            for value in op.inputs:
                users.setdefault(value, []).append(op)
        for value in self.results:
            users.setdefault(value, []).append(None)
        return users

    @cached_property
    def defining_ops(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.results}

    @cached_property
    def captured(self) -> list[Value]:
        args = set(self.args)
        return [value for value in self.users if value not in args and value not in self.defining_ops]

    def walk(self) -> Iterator[Op]:
        """Yield every operation at any depth, in preorder."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


def create_pruned_block(args: list[Value], ops: list[Op], results: list[Value]) -> Block:
    """Return a block of the `ops` on which `results` depend."""
    live_values, live_ops = set(results), []
    for op in reversed(ops):
        if not live_values.isdisjoint(op.results):
            live_values.update(op.inputs)
            live_ops.append(op)
    return Block(args, live_ops[::-1], results)


def map_blocks(op: Op, transform: Callable[[Block], Block]) -> Op:
    return dataclasses.replace(op, blocks=list(map(transform, op.blocks))) if op.blocks else op


def rewrite_ops(block: Block, rewrite: Callable[[Op], Iterable[Op]]) -> Block:
    """Replace each operation by `rewrite(op)`, in program order with nested blocks first, and remove dead code."""
    visit = lambda nested: rewrite_ops(nested, rewrite)
    ops = [replacement for op in block.ops for replacement in rewrite(map_blocks(op, visit))]
    return create_pruned_block(block.args, ops, block.results)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind in "fV"  # the kind of bfloat16 is V


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def get_row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def find_minor_axis(shape: Shape) -> int | None:
    """Return the last axis of a size above 1, along which a row-major array is contiguous."""
    return max((axis for axis, extent in enumerate(shape) if extent > 1), default=None)
