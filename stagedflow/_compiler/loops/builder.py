"""Builds one function of the loop IR, with value numbering and loop-invariant code motion."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from stagedflow._compiler.loops.ir import (
    BLOCK_INDEX,
    BOOL,
    I64,
    THREAD_INDEX,
    Access,
    For,
    Function,
    If,
    Index,
    Instruction,
    LibraryCall,
    MemorySpace,
    Module,
    Operand,
    Operands,
    Owner,
    Statement,
    While,
    count_registers,
    create_constant,
)
from stagedflow._compiler.loops.opcodes import COMPARISONS, ENTER_REGION, EXIT_REGION, WRITES

# The body of a `While` calls this once with its condition. What it has emitted until then is the header.
ContinueIf = Callable[[Operand], None]


@dataclasses.dataclass
class _Scope:
    # Pure instructions are hoisted no further than this depth. They stay in a branch, which may be rarely taken.
    min_depth: int
    statements: list[Statement] = dataclasses.field(default_factory=list)
    cache_keys: list[Hashable] = dataclasses.field(default_factory=list)


class IRBuilder:
    def __init__(self, module: Module, is_pure_function: bool = False) -> None:
        self.module = module
        # The threads that run the current statement together. It is 1 in a divergent region.
        self.thread_count = 1 if is_pure_function else module.block_size * module.block_count
        self.is_divergent = False
        # The indices that are known to be in the block's chunk of an array. `chunks.py` defines the entries.
        self.chunk_indices: dict[Hashable, tuple[int, Index]] = {}
        # The user's source line, for the instructions that are emitted next.
        self.location = ""
        # In machine instructions, approximately.
        self.code_size = 0
        self._scopes = [_Scope(0)]
        self._cache: dict[Hashable, Operands] = {}
        self._names = (f"%v{number}" for number in itertools.count())

    def finish_function(
        self, name: str, pointers: dict[str, MemorySpace], parameters: Operands, results: Sequence[Operand] = ()
    ) -> Function:
        function = Function(name, pointers, parameters, self._scopes[0].statements, list(results))
        self.module.functions[name] = function
        return function

    def emit_pure(
        self, opcode: str, dtype: np.dtype, width: int, *operands: Operand, attribute: tuple[int, ...] | None = None
    ) -> Operand:
        """Emit an instruction that cannot trap and touches no memory, unless a dominating one is equal to it."""
        key = opcode, dtype, width, operands, attribute
        return (self._cache.get(key) or self._emit_hoisted(key, opcode, [dtype], width, operands, attribute))[0]

    def emit_elementwise(self, opcode: str, first: Operand, *others: Operand | int | float) -> Operand:
        """A Python number gets the type of `first`."""
        operands = [x if isinstance(x, Operand) else create_constant(x, first.dtype, first.width) for x in others]
        return self.emit_pure(opcode, BOOL if opcode in COMPARISONS else first.dtype, first.width, first, *operands)

    def emit_call(self, function: Function, args: Operands) -> Operands:
        key, dtypes, width = (function, *args), [y.dtype for y in function.results], function.results[0].width
        return self._cache.get(key) or self._emit_hoisted(key, "call", dtypes, width, tuple(args), function)

    def emit_read(self, opcode: str, dtype: np.dtype, access: Access, *offsets: Operand) -> Operand:
        result = Operand(next(self._names), dtype, access.index.width, len(self._scopes) - 1)
        self._append(Instruction(opcode, [result], offsets, access, self.location), result)
        return result

    def emit_write(self, opcode: str, access: Access, stored: Operand, *offsets: Operand) -> None:
        """All threads of a group have the same values outside a divergent region, so there only one of them writes."""
        if self.thread_count == 1:
            return self._append(Instruction(opcode, [], (stored, *offsets), access, self.location), stored)

        def emit_on_leader() -> Operands:
            self.emit_write(opcode, dataclasses.replace(access, owner=Owner.LEADER), stored, *offsets)
            return []

        has_one_leader = self.module.block_count > 1 and not access.block_stride
        rank = self.emit_elementwise("or", THREAD_INDEX, BLOCK_INDEX) if has_one_leader else THREAD_INDEX
        with self.enter_divergent_region():
            self.emit_if(self.emit_elementwise("EQ", rank, 0), emit_on_leader, [], 1 / self.module.block_size)

    def emit_collective(self, opcode: str, prototypes: Operands, *operands: Operand) -> Operands:
        """Emit an instruction that the lanes of a warp run together, and that therefore stays where it is."""
        results = self._create_values(prototypes)
        self._append(Instruction(opcode, results, operands, None, self.location), results[0])
        return list(results)

    def emit_hint(self, opcode: str, access: Access, offset: Operand) -> None:
        self._append(Instruction(opcode, [], (offset,), access, self.location), offset)

    def emit_library_call(self, call: LibraryCall) -> None:
        self._scopes[-1].statements.append(Instruction("library_call", [], (), call, self.location))

    def emit_return(self) -> None:
        self._scopes[-1].statements.append(Instruction("return", [], (), None, self.location))

    @contextlib.contextmanager
    def enter_divergent_region(self) -> Iterator[None]:
        """Inside it each thread of a group runs on its own, and must not write what another accesses there."""
        scope, thread_count = self._scopes[-1], self.thread_count
        key_count, self.thread_count, self.is_divergent = len(scope.cache_keys), 1, True
        scope.statements.append(Instruction(ENTER_REGION, [], ()))
        yield
        scope.statements.append(Instruction(EXIT_REGION, [], ()))
        self.thread_count, self.is_divergent = thread_count, False
        # A later use of a loaded value would keep its register for too long.
        while len(scope.cache_keys) > key_count:
            del self._cache[scope.cache_keys.pop()]

    @contextlib.contextmanager
    def defer_writes(self) -> Iterator[None]:
        """Move the writes that are emitted inside it to its end, so that its reads are in flight together."""
        statements = self._scopes[-1].statements
        start = len(statements)
        yield
        statements[start:] = sorted(statements[start:], key=lambda x: isinstance(x, Instruction) and x.opcode in WRITES)

    def emit_cached(self, key: Hashable, emit: Callable[[], Operands]) -> Operands:
        """Return `emit()`, or the result of a dominating call with an equal `key`."""
        if (results := self._cache.get(key)) is None:
            results = self._cache[key] = emit()
            self._scopes[-1].cache_keys.append(key)
        return results

    def emit_splat(self, x: Operand, width: int) -> Operand:
        """Return `x` if it has `width` lanes, and otherwise a vector with the scalar `x` in each."""
        if x.width == width:
            return x
        assert x.width == 1, f"a vector of {x.width} lanes is used where {width} are expected"
        return self.emit_pure("splat", x.dtype, width, x) if x.constant is None else x._replace(width=width)

    def emit_shuffle(self, x: Operand, lanes: Sequence[int]) -> Operand:
        return x if x.width == 1 else self.emit_pure("shuffle", x.dtype, len(lanes), x, attribute=tuple(lanes))

    def emit_build_vector(self, scalars: Sequence[Operand]) -> Operand:
        """If all `scalars` are equal, the result is that scalar."""
        if len(set(scalars)) == 1:
            return scalars[0]
        return self.emit_pure("build_vector", scalars[0].dtype, len(scalars), *scalars)

    def emit_any_lane(self, mask: Operand) -> Operand:
        return mask if mask.width == 1 else self.emit_pure("any_lane", BOOL, 1, mask)

    def emit_if(
        self, condition: Operand, emit_body: Callable[[], Operands], defaults: Operands, probability: float = 1.0
    ) -> Operands:
        """Return the results of `emit_body()` if `condition` holds, and otherwise `defaults`, whose widths they get."""
        if condition.constant is not None:
            return self._match_widths(emit_body(), defaults) if condition.constant else defaults
        with self._enter_scope(min_depth=len(self._scopes)) as scope:
            yields = self._match_widths(emit_body(), defaults)
        results = self._create_values(defaults)
        self._scopes[-1].statements.append(If(probability, condition, scope.statements, yields, defaults, results))
        return list(results)

    def emit_while(
        self, initial: Operands, emit_body: Callable[[Operands, ContinueIf], Operands], trip_count: float
    ) -> Operands:
        """Repeat `state = emit_body(state, continue_if)`, and return the state at which the condition fails."""
        conditions: Operands = []
        with self._enter_scope(self._scopes[-1].min_depth) as scope:
            header, args = scope.statements, self._create_values(initial)

            def continue_if(condition: Operand) -> None:
                conditions.append(condition)
                scope.statements = []

            yields = self._match_widths(emit_body(args, continue_if), initial)
        (condition,), results = conditions, self._create_values(initial)
        loop = While(trip_count, initial, args, header, condition, scope.statements, yields, results)
        self._scopes[-1].statements.append(loop)
        return list(results)

    def emit_for(
        self,
        trip_count: int,
        initial: Operands,
        emit_body: Callable[[Operand, Operands], Operands],
        is_parallel: bool = False,
    ) -> Operands:
        """Repeat `state = emit_body(i, state)` for each `i` below `trip_count`, which is at least 1."""
        with self._enter_scope(self._scopes[-1].min_depth) as scope:
            induction_variable, *args = self._create_values([create_constant(0, I64), *initial])
            yields = self._match_widths(emit_body(induction_variable, args), initial)
        results = self._create_values(initial)
        loop = For(trip_count, induction_variable, initial, args, scope.statements, yields, results, is_parallel)
        self._scopes[-1].statements.append(loop)
        return list(results)

    def _match_widths(self, operands: Operands, prototypes: Operands) -> Operands:
        return [self.emit_splat(x, prototype.width) for x, prototype in zip(operands, prototypes, strict=True)]

    def _create_values(self, prototypes: Operands) -> Operands:
        return [Operand(next(self._names), x.dtype, x.width, len(self._scopes) - 1) for x in prototypes]

    @contextlib.contextmanager
    def _enter_scope(self, min_depth: int) -> Iterator[_Scope]:
        self._scopes.append(scope := _Scope(min_depth))
        yield scope
        for key in self._scopes.pop().cache_keys:
            del self._cache[key]

    def _append(self, instruction: Instruction, sized: Operand, depth: int = -1) -> None:
        self._scopes[depth].statements.append(instruction)
        self.code_size += count_registers(sized, self.module.vector_bytes)

    def _emit_hoisted(
        self,
        key: Hashable,
        opcode: str,
        dtypes: Sequence[np.dtype],
        width: int,
        operands: tuple[Operand, ...],
        attribute: Function | tuple[int, ...] | None,
    ) -> Operands:
        depth = max([self._scopes[-1].min_depth, *[x.depth for x in operands]])
        results = self._cache[key] = [Operand(next(self._names), dtype, width, depth) for dtype in dtypes]
        self._scopes[depth].cache_keys.append(key)
        self._append(Instruction(opcode, results, operands, attribute, self.location), results[0], depth)
        return results
