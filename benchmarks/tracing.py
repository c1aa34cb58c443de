"""The time to trace large programs, against lax's, and memory over many eager calls.

Run with `python -m benchmarks.tracing`.
"""

import functools
import gc
import sys
import time
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import stagedflow as sf
from stagedflow._cache import cache as trace_cache

ROUNDS = 3
SECONDS_PER_ROUND = 0.1
EAGER_CALLS = 10_000

X = np.ones(3, np.float32)

# Each program takes `sf` or `lax`, and creates new functions on every call.
Program = Callable[[ModuleType, jax.Array], object]


def run_wide_switch(count: int, flow: ModuleType, x: jax.Array) -> object:
    return flow.switch(x[0].astype(int), [lambda x, w=X + i: x * w for i in range(count)], x)


def _make_state(leaves: int, x: jax.Array) -> dict[str, dict[str, jax.Array]]:
    return {f"layer_{i}": {f"w{j}": x for j in range(10)} for i in range(leaves // 10)}


def _negate(state: object) -> object:
    return jax.tree.map(lax.neg, state)


def run_wide_cond(leaves: int, flow: ModuleType, x: jax.Array) -> object:
    return flow.cond(x[0] > 0, lambda s: _negate(s), lambda s: s, _make_state(leaves, x))


def run_wide_scan(leaves: int, flow: ModuleType, x: jax.Array) -> object:
    return flow.scan(lambda s, _: (_negate(s), None), _make_state(leaves, x), length=4)


def run_wide_while(leaves: int, flow: ModuleType, x: jax.Array) -> object:
    return flow.while_loop(lambda s: s["layer_0"]["w0"][0] > 0, lambda s: _negate(s), _make_state(leaves, x))


def run_long_body(equations: int, flow: ModuleType, x: jax.Array) -> object:
    step = lambda s, _: ({**s, "x": functools.reduce(lambda x, _: lax.sin(x), range(equations), s["x"])}, None)
    return flow.scan(step, {"x": x, "n": 0}, length=4)


def run_nested(depth: int, flow: ModuleType, x: jax.Array) -> jax.Array:
    if depth == 0:
        return jnp.sin(x)
    if depth % 2:
        return flow.cond(x[0] > 0, lambda x: run_nested(depth - 1, flow, x), lambda x: -x, x)
    return flow.scan(lambda c, _: (run_nested(depth - 1, flow, c), None), x, length=4)[0]


CASES = [
    *((f"switch, {count} branches", run_wide_switch, count) for count in (256, 1_000)),
    *(
        (f"{name}, {leaves} leaves", program, leaves)
        for name, program in (("cond", run_wide_cond), ("scan", run_wide_scan), ("while_loop", run_wide_while))
        for leaves in (10, 1_000, 10_000)
    ),
    ("scan, 5000 equations", run_long_body, 5_000),
    ("8 levels of nesting", run_nested, 8),
]


def measure_trace_seconds(program: Program, flow: ModuleType) -> float:
    """Return CPU time, which other processes affect less than wall time."""

    def run_timed(x: jax.Array) -> None:
        nonlocal elapsed
        start = time.process_time()
        program(flow, x)
        elapsed += time.process_time() - start

    gc.collect()
    elapsed, calls = 0.0, 0
    while elapsed < SECONDS_PER_ROUND:
        trace_cache._trace_cache.cache_clear()  # unlike lax's cache, it would hit for new functions with the same code
        jax.eval_shape(lambda x: run_timed(x), X)
        calls += 1
    return elapsed / calls


def measure_block_growth() -> int:
    """Return the growth in allocated Python blocks over `EAGER_CALLS` calls, after the caches are full."""

    def count_blocks_after(calls: range) -> int:
        for k in calls:
            sf.fori_loop(0, 2, lambda _, x, k=k: x * (k / 7), X)
        gc.collect()
        return sys.getallocatedblocks()

    warmup_count = 3_000
    before = count_blocks_after(range(warmup_count))
    return count_blocks_after(range(warmup_count, warmup_count + EAGER_CALLS)) - before


def main() -> None:
    print(f"{'traced program':<28}{'ours ms':>10}{'lax ms':>10}{'ours/lax':>10}")
    for name, program, size in CASES:
        sized_program = functools.partial(program, size)
        # Alternate, so that noise affects both equally.
        rounds = [[measure_trace_seconds(sized_program, flow) for flow in (sf, lax)] for _ in range(ROUNDS)]
        stagedflow_seconds, lax_seconds = map(min, zip(*rounds, strict=True))
        ratio = stagedflow_seconds / lax_seconds
        print(f"{name:<28}{1e3 * stagedflow_seconds:>10.2f}{1e3 * lax_seconds:>10.2f}{ratio:>9.2f}x")
    print(f"{EAGER_CALLS} eager calls with new lambdas: {measure_block_growth():+} Python memory blocks")


if __name__ == "__main__":
    main()
