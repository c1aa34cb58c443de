"""Divides the long parallel loops of a function among CPU threads.

Each iteration computes the same elements whichever thread runs it, so the thread count cannot change a result.
"""

import math
from collections.abc import Iterable

from stagedflow._compiler.loops.ir import (
    Access,
    For,
    Function,
    If,
    Instruction,
    Statement,
    get_children,
    walk_statements,
)
from stagedflow._compiler.loops.opcodes import WRITES
from stagedflow._compiler.loops.statistics import collect_statistics, estimate_cycles

# A fork and a join take about a thousand cycles, and the data then moves between the caches of the cores.
MIN_CYCLES_PER_THREAD = 4000
# A helper spins between parallel loops, which slows a hardware thread beside it. The loops must make up for that.
_MAX_TIME_RATIO = 0.8
# A gather of what the previous loop wrote moves all of that array to each core.
_GATHER_FACTOR = 8
# The main thread hands out the chunks one by one.
_CYCLES_PER_CHUNK = 300
# Waking the helpers, once for each call, takes about a third of this. It is compared with all runs of a loop.
MIN_TOTAL_CYCLES = 500_000


def _has_temporaries(loop: For) -> bool:
    """Whether all iterations write to the same addresses, as the body of a `reduce` does with an array of its own."""
    writes = (x.attribute for x in walk_statements(loop.body) if isinstance(x, Instruction) and x.opcode in WRITES)
    return not all(
        isinstance(access, Access) and loop.induction_variable in dict(access.index.terms) for access in writes
    )


def _gathers_written_data(loop: For) -> bool:
    gathers = (x.attribute for x in walk_statements(loop.body) if isinstance(x, Instruction) and x.opcode == "gather")
    return any(isinstance(access, Access) and access.buffer.is_writable for access in gathers)


def _count_affordable_threads(loop: For, vector_bytes: int, run_count: float) -> int:
    cycles = estimate_cycles(loop, vector_bytes) / (_GATHER_FACTOR if _gathers_written_data(loop) else 1)
    is_long = cycles * run_count >= MIN_TOTAL_CYCLES
    return int(min(cycles / MIN_CYCLES_PER_THREAD, math.sqrt(cycles / _CYCLES_PER_CHUNK))) if is_long else 1


def _assign_threads(
    statements: Iterable[Statement], max_thread_count: int, vector_bytes: int, run_count: float = 1
) -> int:
    """Set the thread count of the outermost parallel loops that are long enough, and return the greatest."""
    thread_counts = [1]
    for statement in (statement for statement in statements if not isinstance(statement, Instruction)):
        if isinstance(statement, For) and statement.is_parallel and not _has_temporaries(statement):
            affordable_count = _count_affordable_threads(statement, vector_bytes, run_count)
            thread_count = min(max_thread_count, affordable_count)
            # With few iterations for each thread, an inner loop divides more evenly.
            has_parallel_child = any(isinstance(child, For) and child.is_parallel for child in statement.body)
            is_uneven = statement.trip_count < 2 * thread_count and statement.trip_count % max(1, thread_count)
            if not (is_uneven and has_parallel_child):
                statement.thread_count = max(1, min(thread_count, statement.trip_count))
                thread_counts.append(statement.thread_count)
                continue
        inner_run_count = run_count * (1 if isinstance(statement, If) else statement.trip_count)
        thread_counts.append(_assign_threads(get_children(statement), max_thread_count, vector_bytes, inner_run_count))
    return max(thread_counts)


def parallelize_loops(function: Function, max_thread_count: int, vector_bytes: int) -> int:
    """Divide loops among threads if that shortens `function` enough, and return the greatest thread count."""
    if (thread_count := _assign_threads(function.body, max_thread_count, vector_bytes)) == 1:
        return 1
    loops = {x: x.thread_count for x in walk_statements(function.body) if isinstance(x, For) and x.thread_count > 1}
    parallel_cycles = collect_statistics(function, vector_bytes).cycles
    for loop in loops:
        loop.thread_count = 1
    if parallel_cycles > _MAX_TIME_RATIO * collect_statistics(function, vector_bytes).cycles:
        return 1
    for loop, count in loops.items():
        loop.thread_count = count
    return thread_count
