"""Time two functions alternately in one process, so that noise affects both equally."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np


class Measurement(NamedTuple):
    """A compiled function, its arguments, and the results of its first call."""

    function: Callable[..., object]
    args: tuple[object, ...]
    output: object
    first_call_seconds: float  # to trace, compile and run once
    temporary_bytes: int


class Result(NamedTuple):
    baseline_seconds: float  # for one call
    speedup: float
    first_call_ratio: float  # stagedflow's time over the baseline's
    extra_bytes: int  # stagedflow's temporary memory minus the baseline's
    is_correct: bool

    def __str__(self):
        return (
            f"baseline {self.baseline_seconds * 1e3:9.3f} ms  speed-up {self.speedup:7.2f}x  "
            f"first call {self.first_call_ratio:5.2f}x  "
            f"memory {self.extra_bytes / 1e6:+8.1f} MB{'' if self.is_correct else '  WRONG RESULT'}"
        )


def measure_seconds_per_call(f, args, min_seconds=0.03):
    call_count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < min_seconds:
        jax.block_until_ready(f(*args))
        call_count += 1
    return elapsed / call_count


def are_results_close(expected, actual, min_fraction=1.0):
    """Return whether the types are equal, and `min_fraction` of each array differs only by rounding."""

    def is_close(a, b):
        has_same_type = (a.shape, a.dtype) == (b.shape, b.dtype)
        return has_same_type and np.isclose(a, b, 5e-3, 5e-3 * np.abs(a).max()).mean() >= min_fraction

    return all(jax.tree.leaves(jax.tree.map(is_close, expected, actual)))


def measure_first_call(f, args, jit=True):
    jax.clear_caches()  # so that no traces are reused from the baseline
    start = time.perf_counter()
    f = jax.jit(f).lower(*args).compile() if jit else f
    output = jax.block_until_ready(f(*args))
    seconds = time.perf_counter() - start
    return Measurement(f, args, output, seconds, f.memory_analysis().temp_size_in_bytes if jit else 0)


def compare_run_times(baseline, candidate, rounds, min_fraction=1.0):
    """The speed-up of `candidate` over `baseline` is the median ratio over `rounds`."""
    times = [
        [measure_seconds_per_call(measurement.function, measurement.args) for measurement in (baseline, candidate)]
        for _ in range(rounds)
    ]
    return Result(
        baseline_seconds=min(a for a, _ in times),
        speedup=statistics.median(a / b for a, b in times),
        first_call_ratio=candidate.first_call_seconds / baseline.first_call_seconds,
        extra_bytes=candidate.temporary_bytes - baseline.temporary_bytes,
        is_correct=are_results_close(baseline.output, candidate.output, min_fraction),
    )


def format_summary(results):
    """`results` maps the names of programs to their results."""
    speedups = {name: result.speedup for name, result in results.items()}
    first_call_ratios = {name: result.first_call_ratio for name, result in results.items()}
    slowest, slowest_first_call = min(speedups, key=speedups.get), max(first_call_ratios, key=first_call_ratios.get)
    incorrect_names = ", ".join(name for name, result in results.items() if not result.is_correct)
    compute_mean = lambda ratios: statistics.geometric_mean(ratios.values())
    return (
        f"speed-up {compute_mean(speedups):.2f}x, worst {speedups[slowest]:.2f}x ({slowest}); "
        f"first call {compute_mean(first_call_ratios):.2f}x, "
        f"worst {first_call_ratios[slowest_first_call]:.2f}x ({slowest_first_call})"
        f"{incorrect_names and f'; WRONG RESULTS: {incorrect_names}'}"
    )
