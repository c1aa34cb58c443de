"""Issues the loads of read-only arrays early, since a GPU thread waits in order for each value that it uses.

A loop-invariant load, such as that of a weight, moves out of its loop and stays in a register. A load whose address
depends only on the loop's counters is issued one iteration ahead, and is prefetched several iterations ahead.
"""

import itertools
from collections.abc import Iterator

from stagedflow._compiler.loops.ir import (
    I64,
    Access,
    AffineIndex,
    Function,
    If,
    Instruction,
    Operand,
    Statement,
    While,
    create_constant,
    get_definitions,
    walk_statements,
)
from stagedflow._compiler.loops.opcodes import ELEMENTWISE, ENTER_REGION, EXIT_REGION
from stagedflow._compiler.loops.statistics import RARE_PROBABILITY, find_counters

_PURE_OPCODES = frozenset([*ELEMENTWISE, "select", "convert", "bitcast"])
_MIN_TRIP_COUNT = 4
# Far enough ahead to cover the latency of device memory in the shortest of steps.
_PREFETCH_DISTANCE = 8
_CACHE_LINE_BYTES = 128
# A smaller array stays in the second-level cache.
_MIN_PREFETCHED_BYTES = 1 << 20
# A longer computation of an address would cost more than the latency that it hides.
_MAX_ADDRESS_INSTRUCTIONS = 40


def _find_loads(statements: list[Statement]) -> Iterator[Instruction]:
    """Yield the loads of read-only arrays that are in no nested loop and no rare branch."""
    for x in statements:
        if isinstance(x, If) and x.probability > RARE_PROBABILITY:
            yield from _find_loads(x.body)
        elif isinstance(x, Instruction) and isinstance(x.attribute, Access) and x.opcode == "load":
            yield from [x] * (not x.attribute.buffer.is_writable)


class _Copier:
    """Appends copies of a loop's pure instructions to `statements`, with other values for its counters."""

    def __init__(self, definitions: dict[str, Instruction], names: Iterator[str], statements: list[Statement]) -> None:
        self._definitions, self._names, self._statements = definitions, names, statements
        self.copies: dict[str, Operand] = {}

    def emit(self, opcode: str, prototype: Operand, *operands: Operand, access: Access | None = None) -> Operand:
        result = Operand(next(self._names), prototype.dtype)
        self._statements.append(Instruction(opcode, [result], operands, access))
        return result

    def copy_value(self, x: Operand) -> Operand:
        if x.name not in self.copies and (source := self._definitions.get(x.name)):
            self.copies[x.name] = self.emit(source.opcode, source.results[0], *map(self.copy_value, source.operands))
        return self.copies[x.name]._replace(dtype=x.dtype) if x.name in self.copies else x

    def copy_load(self, load: Instruction, access: Access, is_guarded: bool) -> Operand:
        """The branches around a load that `is_guarded` are not copied, so its offset is clamped instead."""
        offset, constant = self.copy_value(load.operands[0]), access.index.constant
        for opcode, bound in (("maximum", 0), ("minimum", access.buffer.size - 1)) if is_guarded else ():
            offset = self.emit(opcode, offset, offset, create_constant(bound - constant, I64))
        index = AffineIndex(constant, ((offset, 1),))
        return self.emit("load", load.results[0], offset, access=Access(access.buffer, index))

    def emit_prefetch(self, load: Instruction, access: Access) -> None:
        self._statements.append(Instruction("prefetch", [], (self.copy_value(load.operands[0]),), access))


class _Hoister:
    def __init__(self, spare_registers: int) -> None:
        self._spare_registers = spare_registers
        self._names = (f"%h{number}" for number in itertools.count())
        # A load that has its register may move out of further loops at no cost.
        self._hoisted: set[str] = set()

    def _try_reserve(self, value: Operand, copy_count: int) -> bool:
        count = 0 if value.name in self._hoisted else copy_count * max(1, value.dtype.itemsize // 4)
        if fits := count <= self._spare_registers:
            self._spare_registers -= count
        return fits

    def _hoist_from_loop(self, loop: While) -> list[Statement]:
        """Rewrite `loop`, and return the statements that must precede it."""
        statements, increments = list(walk_statements([loop])), find_counters(loop)
        defined = {y.name for statement in statements for y in get_definitions(statement)}
        pure = {x.results[0].name: x for x in statements if isinstance(x, Instruction) and x.opcode in _PURE_OPCODES}
        preheader, lookahead = list[Statement](), list[Statement]()
        first, following, later = (_Copier(pure, self._names, x) for x in (preheader, lookahead, lookahead))
        for arg, initial in zip(loop.args, loop.initial, strict=True):
            first.copies[arg.name] = initial
            for copier, distance in ((following, 1), (later, _PREFETCH_DISTANCE)) if arg.name in increments else ():
                step = create_constant(distance * increments[arg.name], arg.dtype)
                copier.copies[arg.name] = copier.emit("add", arg, arg, step)

        def find_inputs(x: Operand) -> set[str] | None:
            """Return the values of the loop that `x` is computed from by a few pure instructions."""
            pending, visited = [x.name], set[str]()
            while pending and len(visited) <= _MAX_ADDRESS_INSTRUCTIONS:
                if (name := pending.pop()) in defined and name not in visited:
                    visited.add(name)
                    pending += [operand.name for operand in pure[name].operands] if name in pure else []
            return None if pending else visited - pure.keys()

        loads = [
            (load, inputs) for load in _find_loads(loop.body) if (inputs := find_inputs(load.operands[0])) is not None
        ]
        unguarded, prefetched = set(loop.body), set[object]()
        # A miss costs more than a hit in the first-level cache, so the loads that run ahead get registers first.
        for load, inputs in sorted(loads, key=lambda pair: not pair[1]):
            (result,), access, is_guarded = load.results, load.attribute, load not in unguarded
            assert isinstance(access, Access)
            if not inputs <= increments.keys():
                continue
            line = access.buffer, load.operands[0], access.index.constant * result.dtype.itemsize // _CACHE_LINE_BYTES
            if inputs and access.buffer.end_bytes >= _MIN_PREFETCHED_BYTES and line not in prefetched:
                prefetched.add(line)
                later.emit_prefetch(load, access)
            if not self._try_reserve(result, 2 if inputs else 1):
                continue
            value = first.copy_load(load, access, is_guarded)
            self._hoisted.update([] if inputs else [value.name])
            if inputs:
                loop.initial, loop.yields = (
                    [*loop.initial, value],
                    [*loop.yields, following.copy_load(load, access, is_guarded)],
                )
                value, unused = (Operand(next(self._names), result.dtype) for _ in range(2))
                loop.args, loop.results = [*loop.args, value], [*loop.results, unused]
            load.opcode, load.operands, load.attribute = "bitcast", (value,), None
        loop.body[:0] = lookahead
        return preheader

    def visit_statements(self, statements: list[Statement]) -> None:
        rewritten, is_divergent = list[Statement](), False
        for statement in statements:
            if isinstance(statement, Instruction):
                is_divergent = statement.opcode == ENTER_REGION or (is_divergent and statement.opcode != EXIT_REGION)
            elif not is_divergent:
                self.visit_statements(statement.body)
                if isinstance(statement, While) and statement.trip_count >= _MIN_TRIP_COUNT:
                    rewritten += self._hoist_from_loop(statement)
            rewritten.append(statement)
        statements[:] = rewritten


def hoist_loads(function: Function, spare_registers: int) -> None:
    _Hoister(spare_registers).visit_statements(function.body)
