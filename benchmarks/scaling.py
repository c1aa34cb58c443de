"""How time and memory scale when the batch size, or the step, branch, equation or leaf count, grows tenfold.

Run with `python -m benchmarks scaling`, or choose with `python -m benchmarks.scaling --only 'branches' --lax`.
Each measurement is printed for the large program, followed by its ratio to the base program's. Linear growth is 10.
"""

import argparse
import cProfile
import functools
import gc
import re
import time
import tracemalloc

import jax
import numpy as np
from jax import lax

import stagedflow as sf

BASE_SIZES = {"batch_size": 1000, "steps": 100, "branches": 4, "equations": 50, "leaves": 4}
FACTOR = 10
RUN_COUNT = 5  # the minimum time is reported


def make_step(flow, rate, branches, equations):
    """Return a step of about `equations` equations, some of them loop-invariant, followed by a switch."""

    def step(state):
        y = first = state[0]
        for i in range(equations // 5):
            y = lax.max(y * (rate * np.float32(1 / (i + 2))) + first, -y) * np.float32(0.5)
        branch_functions = [lambda y, i=i: y * rate + np.float32(1 / (i + 1)) for i in range(branches)]
        y = flow.switch(lax.convert_element_type(y * 1e3, np.int32) % branches, branch_functions, y)
        return [y, *(leaf * rate + earlier for leaf, earlier in zip(state[1:], state[:-1], strict=True))]

    return step


def run_scan(flow, step, state, steps):
    return flow.scan(lambda state, _: (step(state), None), state, length=steps)[0]


def run_while_loop(flow, step, state, steps):
    """The trip count differs between batch elements."""
    last = steps * (0.5 + state[0] / 2)
    return flow.while_loop(lambda pair: pair[0] < last, lambda pair: (pair[0] + 1, step(pair[1])), (0, state))[1]


def run_element(flow, loop, sizes, rate, x):
    step = make_step(flow, rate, sizes["branches"], sizes["equations"])
    return sum(loop(flow, step, [x] * sizes["leaves"], sizes["steps"]))


def sum_over_batch(f):
    return lambda rate, xs: jax.vmap(f, (None, 0))(rate, xs).sum()


TRANSFORMATIONS = {
    "jit": lambda f: lambda rate, xs: f(rate, xs[0]),
    "grad": lambda f: lambda rate, xs: jax.grad(f)(rate, xs[0]),
    "vmap": sum_over_batch,
    "grad of vmap": lambda f: jax.grad(sum_over_batch(f)),
}
LOOPS = {"scan": run_scan, "while": run_while_loop}
DEFAULT_PATTERN = "scan, grad of vmap|while, vmap"


def measure_stages(f, batch_size, counts_calls):
    """Return CPU seconds per stage and XLA's temporary bytes, or with `counts_calls`, Python's calls and peak bytes."""
    measurements = {}

    def measure_stage(name, action):
        gc.collect()
        profile, start = cProfile.Profile(), time.process_time()
        result = profile.runcall(action) if counts_calls else action()
        cost = sum(x.callcount for x in profile.getstats()) if counts_calls else time.process_time() - start
        measurements[name] = min(cost, measurements.get(name, cost))
        return result

    args = np.float32(0.5), np.linspace(0, 1, batch_size, dtype=np.float32)
    if counts_calls:
        tracemalloc.start()
    traced = measure_stage("trace", lambda: jax.jit(f).trace(*args))
    lowered = measure_stage("lower", traced.lower)
    if counts_calls:
        measurements["bytes"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    else:
        compiled = measure_stage("compile", lowered.compile)
        for _ in range(RUN_COUNT):
            measure_stage("run", lambda: jax.block_until_ready(compiled(*args)))
        measurements["bytes"] = compiled.memory_analysis().temp_size_in_bytes
    return measurements


def print_report(flow, loop, transformation, dimensions, counts_calls):
    def measure_sizes(sizes):
        f = TRANSFORMATIONS[transformation](functools.partial(run_element, flow, LOOPS[loop], sizes))
        return measure_stages(f, sizes["batch_size"], counts_calls)

    measure_sizes(dict.fromkeys(BASE_SIZES, 2))  # warm-up
    base = measure_sizes(BASE_SIZES)
    print(f"{flow.__name__}: {loop}, {transformation}")
    for dimension in dimensions:
        large = measure_sizes(BASE_SIZES | {dimension: FACTOR * BASE_SIZES[dimension]})
        cells = (f"{name} {large[name]:<8.3g}{large[name] / (base[name] or 1):5.1f}x" for name in large)
        print(f"{FACTOR * BASE_SIZES[dimension]:7} {dimension:<10}", *cells, sep="  ", flush=True)


def main(pattern=DEFAULT_PATTERN, flows=(sf,), counts_calls=False):
    for loop in LOOPS:
        for transformation in TRANSFORMATIONS:
            dimensions = [name for name in BASE_SIZES if re.search(pattern, f"{loop}, {transformation}, {name}")]
            dimensions = [name for name in dimensions if name != "batch_size" or "vmap" in transformation]
            for flow in flows if dimensions else ():
                if not (flow is lax and loop == "while" and "grad" in transformation):
                    print_report(flow, loop, transformation, dimensions, counts_calls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument(
        "--only", default=DEFAULT_PATTERN, help="a regular expression for 'loop, transformation, dimension'"
    )
    parser.add_argument("--lax", action="store_true", help="measure lax too")
    parser.add_argument("--calls", action="store_true", help="count Python's calls and bytes, instead of times")
    parser.add_argument("--no-kernels", action="store_true", help="leave the loops to the other passes and XLA")
    options = parser.parse_args()
    with sf.disable_passes(*["kernels"] * options.no_kernels):
        main(options.only, (sf, lax) if options.lax else (sf,), options.calls)
