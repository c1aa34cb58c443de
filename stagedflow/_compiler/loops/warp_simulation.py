"""Estimates what one warp of a GPU kernel takes to run a tile. Its constants are in cycles, for compute capability 9.0.

The assembler reorders instructions only between branches and barriers, so each such run takes the longer of its issue
time and its critical path. Integer arithmetic is evaluated for each lane, to count the transactions of an access.
"""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from stagedflow._compiler.loops.ir import (
    F64,
    SHARED_POINTER,
    THREAD_INDEX,
    Access,
    For,
    Function,
    If,
    Instruction,
    Module,
    Operand,
    Statement,
    While,
    get_children,
)
from stagedflow._compiler.loops.opcodes import BLOCK_BARRIER, ENTER_REGION, EXIT_REGION, GROUP_BARRIER, WRITES
from stagedflow._compiler.loops.statistics import RARE_PROBABILITY
from stagedflow._compiler.tensor.ir import is_float

# A multiprocessor issues four instructions and one memory transaction in each cycle, and one warp issues more slowly.
_ISSUE_CYCLES, _WARP_ISSUE_CYCLES, _ARITHMETIC_LATENCY = 0.25, 1.5, 5
# The number of instructions and the latency of each operation that is not one short instruction.
_COSTS = {
    **{"divide": (10, 60), "sqrt": (10, 60), "integer_divide": (24, 120), "integer_remainder": (24, 120)},
    **{"warp_shuffle": (4, 25), "warp_matmul": (4, 33), "convert": (2, 10), "bitcast": (0, 0), "prefetch": (4, 0)},
    **{ENTER_REGION: (0, 0), EXIT_REGION: (0, 0)},
}
_CONSTANT_DIVISION_COST, _DOUBLE_FACTOR = (3, 12), 3
_BRANCH_CYCLES, _BLOCK_BARRIER_CYCLES, _CALL_CYCLES = 10, 30, 40
_L1_LATENCY, _L2_LATENCY, _MEMORY_LATENCY = 33, 260, 550
# The time that a multiprocessor takes to get one sector from the second-level cache.
_L2_SECTOR_CYCLES = 0.7
_SECTOR_BYTES, _LINE_BYTES, _BANK_COUNT = 32, 128, 32
_L1_BYTES, _L2_BYTES = 128 << 10, 24 << 20
# Consecutive loads of one address by all lanes are merged into wider ones.
_BROADCAST_FRACTION = 0.4
_LANE_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "and": np.bitwise_and,
    "maximum": np.maximum,
    "minimum": np.minimum,
    **dict.fromkeys(["convert", "bitcast"], np.asarray),
    "integer_divide": lambda a, b: a // np.maximum(b, 1),
    "integer_remainder": lambda a, b: a % np.maximum(b, 1),
}


@dataclasses.dataclass
class WarpStatistics:
    # If it had the multiprocessor to itself. Barriers between blocks are not included.
    latency_cycles: float = 0
    # The time for which it occupies the multiprocessor.
    issue_cycles: float = 0
    # The traffic of arrays that are too large for the caches.
    streamed_bytes: float = 0
    group_barrier_count: float = 0


class _Simulator:
    def __init__(self, module: Module, lanes: dict[str, np.ndarray], warp_size: int, runs_all_branches: bool) -> None:
        self._module, self._runs_all_branches = module, runs_all_branches
        self.statistics = WarpStatistics()
        # The value in each lane, for the values that differ between lanes. All others count as 0.
        self._lanes, self._unknown = lanes, np.arange(warp_size) * 4099
        self._ready: dict[str, float] = {}
        # When the current run began, when it has issued its instructions, and when its stores have their operands.
        self._start = self._issued = self._finished = 0.0
        self._prefetched: set[str] = set()

    def _end_run(self, operands: Iterable[Operand] = (), delay: float = 0) -> float:
        end = max(self._issued, self._finished, *(self._ready.get(x.name, 0) for x in operands)) + delay
        self._start = self._issued = self._finished = end
        return end

    def _evaluate_lanes(self, instruction: Instruction) -> None:
        if not any(x.name in self._lanes for x in instruction.operands):
            return
        function = None if is_float(instruction.operands[0].dtype) else _LANE_FUNCTIONS.get(instruction.opcode)
        operands = (self._lanes.get(x.name, int(x.constant or 0) % 2**32) for x in instruction.operands)
        self._lanes |= {y.name: function(*operands) if function else self._unknown for y in instruction.results}

    def _count_access(self, instruction: Instruction, access: Access, runs: float) -> tuple[float, float]:
        """Return its transactions and its latency."""
        buffer, is_write, offsets = (
            access.buffer,
            instruction.opcode in WRITES,
            self._lanes.get(instruction.operands[-1].name),
        )
        if buffer.base.startswith("%private"):
            return 0, 0
        addresses, fraction = (
            (np.zeros(1, int), _BROADCAST_FRACTION) if offsets is None else (offsets * buffer.dtype.itemsize, 1)
        )
        if buffer.base == SHARED_POINTER:
            return fraction * int(np.bincount(np.unique(addresses // 4) % _BANK_COUNT).max()), _L1_LATENCY
        line_count, sector_count = (len(np.unique(addresses // size)) for size in (_LINE_BYTES, _SECTOR_BYTES))
        byte_count = buffer.size * buffer.dtype.itemsize
        is_streamed = byte_count > _L2_BYTES
        self.statistics.streamed_bytes += runs * is_streamed * min(sector_count * _SECTOR_BYTES, len(addresses) * 8)
        # A barrier between blocks invalidates the first-level cache.
        if not is_write and byte_count <= _L1_BYTES and self._module.block_count == 1:
            return fraction * line_count, _L1_LATENCY
        latency = _MEMORY_LATENCY if is_streamed and buffer.base not in self._prefetched else _L2_LATENCY
        return fraction * max(line_count, sector_count * _L2_SECTOR_CYCLES), latency

    def _visit_instruction(self, instruction: Instruction, runs: float) -> None:
        opcode, attribute, operands = instruction.opcode, instruction.attribute, instruction.operands
        self._evaluate_lanes(instruction)
        if opcode in (BLOCK_BARRIER, GROUP_BARRIER):
            self.statistics.group_barrier_count += runs * (opcode == GROUP_BARRIER)
            self._end_run(delay=_BLOCK_BARRIER_CYCLES)
            return
        if isinstance(attribute, Function):
            self._end_run(operands, _CALL_CYCLES)
            self.visit_statements(attribute.body, runs)
            self._end_run(attribute.results)
            return
        count: float
        latency: float
        count, latency = _COSTS.get(opcode, (1, _ARITHMETIC_LATENCY))
        if opcode.startswith("integer_") and operands[1].constant is not None:
            count, latency = _CONSTANT_DIVISION_COST
        cycles = count * _ISSUE_CYCLES
        if isinstance(attribute, Access) and opcode == "prefetch":
            self._prefetched.add(attribute.buffer.base)
        elif isinstance(attribute, Access):
            cycles, latency = self._count_access(instruction, attribute, runs)
            count = cycles
        elif operands and operands[0].dtype == F64:
            count, cycles, latency = (_DOUBLE_FACTOR * x for x in (count, cycles, latency))
        self.statistics.issue_cycles += runs * cycles
        self._issued += count * _WARP_ISSUE_CYCLES
        start = max([self._start, *(self._ready.get(x.name, 0) for x in operands)])
        self._ready |= {y.name: start + latency for y in instruction.results}
        self._finished = self._finished if instruction.results else max(self._finished, start)

    def _visit_loop(self, loop: For | While, runs: float) -> None:
        start = self._end_run(loop.initial)
        pairs = zip(loop.args, loop.initial, strict=True)
        self._lanes |= {arg.name: self._lanes[x.name] for arg, x in pairs if x.name in self._lanes}
        self.visit_statements(get_children(loop), runs * loop.trip_count)
        end = self._end_run(loop.yields, _BRANCH_CYCLES)
        self._end_run(delay=(end - start) * (loop.trip_count - 1))

    def _visit_branch(self, branch: If, runs: float, is_divergent: bool) -> None:
        probability = branch.probability
        if probability <= RARE_PROBABILITY and not isinstance(getattr(branch.body[0], "attribute", None), Access):
            self._issued += _BRANCH_CYCLES
            self._ready |= {
                y.name: self._ready.get(x.name, 0) for y, x in zip(branch.results, branch.defaults, strict=True)
            }
            return
        # In a divergent region, the probability is the fraction of the threads that take the branch.
        start = self._end_run([branch.condition], _BRANCH_CYCLES)
        self.visit_statements(branch.body, runs * (1 if self._runs_all_branches else probability), is_divergent)
        duration = self._end_run(branch.yields) - start
        if not (is_divergent or self._runs_all_branches):
            self._start = self._issued = self._finished = start + probability * duration

    def visit_statements(self, statements: Iterable[Statement], runs: float, is_divergent: bool = False) -> None:
        for statement in statements:
            if isinstance(statement, Instruction):
                is_divergent = statement.opcode == ENTER_REGION or (is_divergent and statement.opcode != EXIT_REGION)
                self._visit_instruction(statement, runs)
                continue
            if isinstance(statement, If):
                self._visit_branch(statement, runs, is_divergent)
            else:
                self._visit_loop(statement, runs)
            pairs = zip(statement.results, statement.yields, strict=True)
            self._lanes |= {y.name: self._unknown for y, x in pairs if x.name in self._lanes}

    def finish(self) -> WarpStatistics:
        return dataclasses.replace(self.statistics, latency_cycles=self._end_run())


def simulate_warp(module: Module, function: Function, warp_size: int, has_tile_per_lane: bool) -> WarpStatistics:
    """If it `has_tile_per_lane`, the lanes differ in their tile's column too, and some lane takes each branch."""
    varying = [THREAD_INDEX, function.parameters[1]] if has_tile_per_lane else [THREAD_INDEX]
    simulator = _Simulator(module, {x.name: np.arange(warp_size) for x in varying}, warp_size, has_tile_per_lane)
    simulator.visit_statements(function.body, 1)
    return simulator.finish()
