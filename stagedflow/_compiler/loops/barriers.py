"""Finds the accesses of a thread group that could race, and inserts the weakest barrier that orders them.

Within a divergent region no thread writes what another accesses, so only accesses of different regions are compared.
"""

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stagedflow._compiler.loops.ir import (
    Access,
    Buffer,
    Function,
    If,
    Instruction,
    MemorySpace,
    Owner,
    Statement,
    While,
    walk_statements,
)
from stagedflow._compiler.loops.opcodes import BLOCK_BARRIER, ENTER_REGION, EXIT_REGION, GROUP_BARRIER, WRITES


class _Scope(enum.IntEnum):
    NONE = 0
    BLOCK = 1
    GROUP = 2


_OPCODES = {_Scope.BLOCK: BLOCK_BARRIER, _Scope.GROUP: GROUP_BARRIER}
_SCOPES = {opcode: scope for scope, opcode in _OPCODES.items()}


class _Effect(NamedTuple):
    buffer: Buffer
    block_stride: int
    owner: Owner
    is_write: bool


# Each earlier effect, with the widest barrier that has followed it on every path.
_History = dict[_Effect, _Scope]


def _merge_histories(a: _History, b: _History) -> _History:
    return a | b | {effect: min(a[effect], b[effect]) for effect in a.keys() & b.keys()}


def _group_regions(statements: Iterable[Statement]) -> Iterator[list[Statement]]:
    """Yield the statements of each divergent region together, and each other statement alone."""
    region: list[Statement] = []
    for statement in statements:
        opcode = statement.opcode if isinstance(statement, Instruction) else None
        if region or opcode == ENTER_REGION:
            region.append(statement)
        else:
            yield [statement]
        if opcode == EXIT_REGION:
            yield region
            region = []


class _Analysis:
    def __init__(self, function: Function, block_count: int) -> None:
        self._spaces, self._widest = function.pointers, _Scope.GROUP if block_count > 1 else _Scope.BLOCK
        self.inserted_count = 0

    def _find_effects(self, statements: Iterable[Statement]) -> set[_Effect]:
        return {
            _Effect(access.buffer, access.block_stride, access.owner, x.opcode in WRITES)
            for x in walk_statements(statements)
            if isinstance(x, Instruction) and isinstance(access := x.attribute, Access)
            if access.buffer.is_writable and access.buffer.base in self._spaces
        }

    def _find_conflict(self, a: _Effect, b: _Effect) -> _Scope:
        """Return the scope of the threads between which `a` and `b` may conflict."""
        x, y = a.buffer, b.buffer
        overlaps = x.base == y.base and x.offset_bytes < y.end_bytes and y.offset_bytes < x.end_bytes
        if not (overlaps and (a.is_write or b.is_write)):
            return _Scope.NONE
        has_same_chunks = x is y and a.block_stride == b.block_stride
        if has_same_chunks and a.owner == b.owner != Owner.ANY:
            return _Scope.NONE
        is_block_local = self._spaces[x.base] is MemorySpace.SHARED or (has_same_chunks and a.block_stride)
        return _Scope.BLOCK if is_block_local else self._widest

    def _find_missing_scope(self, history: _History, effects: set[_Effect]) -> _Scope:
        conflicts = ((self._find_conflict(a, b), scope) for a, scope in history.items() for b in effects)
        return max((needed for needed, scope in conflicts if needed > scope), default=_Scope.NONE)

    def _apply_barrier(self, history: _History, scope: _Scope) -> _History:
        return {} if scope >= self._widest else dict.fromkeys(history, scope)

    def _visit_control_flow(self, statement: Statement, history: _History) -> _History:
        assert not isinstance(statement, Instruction)
        if isinstance(statement, If):
            return _merge_histories(history, self.visit_statements(statement.body, history))
        # What precedes the loop is already ordered, so only consecutive iterations can conflict.
        carried = final = _History()
        for _ in range(2):
            final = self.visit_statements(statement.header, carried) if isinstance(statement, While) else carried
            carried = self.visit_statements(statement.body, final)
        return _merge_histories(history, final if isinstance(statement, While) else carried)

    def visit_statements(self, statements: list[Statement], history: _History) -> _History:
        """Insert the missing barriers, and return the history after `statements`."""
        ordered: list[Statement] = []
        for group in _group_regions(statements):
            first, effects = group[0], self._find_effects(group)
            if not isinstance(first, If) and (scope := self._find_missing_scope(history, effects)):
                ordered.append(Instruction(_OPCODES[scope], [], ()))
                history, self.inserted_count = self._apply_barrier(history, scope), self.inserted_count + 1
            if not isinstance(first, Instruction):
                history = self._visit_control_flow(first, history)
            elif first.opcode in _SCOPES:
                history = self._apply_barrier(history, _SCOPES[first.opcode])
            elif effects:
                history = history | dict.fromkeys(effects, _Scope.NONE)
            ordered += group
        statements[:] = ordered
        return history


def insert_barriers(function: Function, block_count: int) -> int:
    """Insert each barrier that `function` lacks, and return their number. Its buffers must have their final offsets."""
    analysis = _Analysis(function, block_count)
    analysis.visit_statements(function.body, {})
    return analysis.inserted_count
