"""Counts what one run of a function executes, for the CPU's cost model."""

import collections
import dataclasses
from collections.abc import Iterable

from stagedflow._compiler.loops.ir import (
    F64,
    Access,
    Buffer,
    For,
    Function,
    If,
    Instruction,
    LibraryCall,
    Statement,
    While,
    count_registers,
    get_children,
    get_sequential_trip_count,
    get_uses,
    walk_statements,
)
from stagedflow._compiler.loops.opcodes import ELEMENTWISE, OPCODES, WRITES
from stagedflow._compiler.tensor.ir import is_float

# About this many instructions issue in each cycle of an out-of-order core.
_INSTRUCTIONS_PER_CYCLE = 2
# From the issue of a loop's last iteration until its result is ready.
_PIPELINE_CYCLES = 20
# The code of a branch that is taken less often than this is for errors and rare arguments.
RARE_PROBABILITY = 0.001

Counts = collections.defaultdict[str, float]


@dataclasses.dataclass(frozen=True)
class Statistics:
    # The expected number of instructions for each unit, and of events such as "loop_steps" and "stall_cycles".
    counts: Counts
    # The expected number of elements that are read or written through each pointer.
    accessed_elements: Counts
    # The terms of XLA's cost model for the calls of libraries that XLA calls too.
    library_terms: Counts
    cycles: float


def find_counters(loop: For | While) -> dict[str, int]:
    """Return the increment of each of the loop's arguments to which every iteration adds a constant, by name."""
    additions = {
        (x.results[0].name, x.operands[0].name): int(step) * (1 if x.opcode == "add" else -1)
        for x in loop.body
        if isinstance(x, Instruction) and x.opcode in ("add", "subtract")
        if (step := x.operands[1].constant) is not None and not is_float(x.operands[1].dtype)
    }
    pairs = ((x.name, arg.name) for arg, x in zip(loop.args, loop.yields, strict=True))
    return {pair[1]: additions[pair] for pair in pairs if pair in additions}


def _get_buffer_name(buffer: Buffer) -> str:
    return f"{buffer.base}+{buffer.offset_bytes}"


class _Counter:
    def __init__(self, vector_bytes: int) -> None:
        self._vector_bytes = vector_bytes
        self.statistics = Statistics(Counts(float), Counts(float), Counts(float), 0)
        # For each value and buffer that depends on a loop's carry, the cycle of the iteration in which it is ready.
        self._ready: dict[str, float] = {}
        self._callees: dict[Function, tuple[Counts, float, float]] = {}
        # A broadcast from memory is part of the load.
        self._loaded: set[str] = set()
        # In a loop over an array, the divisions of consecutive vectors overlap.
        self._is_in_array_loop = False

    def _count_call(self, function: Function, runs: float) -> tuple[float, float]:
        if function not in self._callees:
            callee = _Counter(self._vector_bytes)
            callee._ready = {x.name: 0 for x in function.parameters}
            cycles = callee.count_statements(function.body, 1)
            self._callees[function] = callee.statistics.counts, cycles, max(callee._ready.values())
        counts, cycles, latency = self._callees[function]
        for unit, count in (*counts.items(), ("call", 1)):
            self.statistics.counts[unit] += runs * count
        return cycles, latency

    def _count_instruction(self, instruction: Instruction, runs: float) -> tuple[float, float]:
        """Return the cycles that it takes to issue, and its latency."""
        if isinstance(attribute := instruction.attribute, Function):
            return self._count_call(attribute, runs)
        (_, unit, slots, latency), counts = OPCODES[instruction.opcode], self.statistics.counts
        for term, count in attribute.terms if isinstance(attribute, LibraryCall) else ():
            self.statistics.library_terms[term] += runs * count
        if (sized := next(iter(instruction.results or instruction.operands), None)) is None:
            counts[unit] += runs * slots
            return 0, 0
        if isinstance(attribute, Access):
            self._loaded.add(sized.name)
            self.statistics.accessed_elements[attribute.buffer.base] += runs * sized.width
            # A vector of another width takes several accesses, whose stores are not forwarded to loads.
            counts["odd_accesses"] += runs * (sized.width.bit_count() - 1)
        elif instruction.opcode in ELEMENTWISE and not is_float((sized := instruction.operands[0]).dtype):
            is_division, slots = unit == "divide", 1
            if is_division and instruction.operands[1].constant is not None:  # LLVM multiplies by a reciprocal
                is_division, slots = False, 6
            unit = "integer_divide" if is_division else "arithmetic" if sized.width > 1 else "scalar_integer"
            latency = 16 if is_division else slots
        elif instruction.opcode == "splat" and instruction.operands[0].name in self._loaded:
            return 0, 0
        elif sized.dtype == F64:
            counts["double"] += runs * slots
        is_per_lane = unit in ("gather", "scatter", "integer_divide") or instruction.opcode == "build_vector"
        count = slots * (sized.width if is_per_lane else count_registers(sized, self._vector_bytes))
        is_pipelined = unit == "divide" and self._is_in_array_loop and sized.width > 1
        counts["pipelined_divide" if is_pipelined else unit] += runs * count
        return count / _INSTRUCTIONS_PER_CYCLE, latency

    def count_loop(self, loop: For | While, runs: float) -> float:
        counters, outer_ready, trip_count = find_counters(loop), self._ready, get_sequential_trip_count(loop)
        reads, writes = _find_accessed_buffers(loop) if isinstance(loop, While) else (set(), set())
        self._ready = dict.fromkeys([*(arg.name for arg in loop.args if arg.name not in counters), *reads & writes], 0)
        was_in_array_loop, self._is_in_array_loop = self._is_in_array_loop, isinstance(loop, For)
        cycles = self.count_statements(get_children(loop), runs * trip_count)
        self._is_in_array_loop = was_in_array_loop
        recurrence = max(
            (self._ready.get(name, 0) for name in (*(x.name for x in loop.yields), *reads & writes)), default=0
        )
        self._ready, counts = outer_ready, self.statistics.counts
        counts["loop_steps"] += runs * trip_count
        counts["stall_cycles"] += runs * trip_count * max(0, recurrence - cycles)
        if isinstance(loop, For) and loop.thread_count > 1:
            counts["forks"] += runs
            counts["parallel_cycles"] += runs * trip_count * cycles
        return trip_count * max(cycles, recurrence)

    def count_statements(self, statements: Iterable[Statement], runs: float) -> float:
        """Count `statements` as if they ran `runs` times, and return the cycles that it takes to issue them once."""
        total, ready = 0.0, self._ready
        for statement in statements:
            inputs, outputs = [x.name for x in get_uses(statement)], [y.name for y in statement.results]
            if isinstance(statement, Instruction):
                cycles, latency = self._count_instruction(statement, runs)
                if isinstance(statement.attribute, Access):
                    (outputs if statement.opcode in WRITES else inputs).append(
                        _get_buffer_name(statement.attribute.buffer)
                    )
            elif isinstance(statement, If):
                probability, is_rare = statement.probability, statement.probability <= RARE_PROBABILITY
                self.statistics.counts["branches"] += runs
                cycles, latency = probability * self.count_statements(statement.body, runs * probability), 0
                inputs = [x.name for x in (*statement.defaults, *([] if is_rare else statement.yields))]
            else:
                cycles, (reads, writes) = self.count_loop(statement, runs), _find_accessed_buffers(statement)
                inputs, outputs, latency = [*inputs, *reads], [*outputs, *writes], cycles + _PIPELINE_CYCLES
            total += cycles
            if (start := max([ready.get(name, -1) for name in inputs], default=-1)) >= 0:
                for name in outputs:
                    ready[name] = max(ready.get(name, 0), start + latency)
        return total


def _find_accessed_buffers(loop: For | While) -> tuple[set[str], set[str]]:
    """Return the names of the buffers that `loop` reads, and of those that it writes."""
    reads, writes = set[str](), set[str]()
    for statement in walk_statements([loop]):
        if isinstance(statement, Instruction) and isinstance(statement.attribute, Access):
            (writes if statement.opcode in WRITES else reads).add(_get_buffer_name(statement.attribute.buffer))
    return reads, writes


def estimate_cycles(loop: For, vector_bytes: int) -> float:
    return _Counter(vector_bytes).count_loop(loop, 1)


def collect_statistics(function: Function, vector_bytes: int) -> Statistics:
    counter = _Counter(vector_bytes)
    cycles = counter.count_statements(function.body, 1)
    return dataclasses.replace(counter.statistics, cycles=cycles)
