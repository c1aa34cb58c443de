"""Compare the run time of a program on `jax.lax` and on stagedflow."""

from functools import partial

import jax

import stagedflow
from benchmarks.timing import compare_run_times, measure_first_call


def measure_installed(program):
    f, args = program(jax.lax)
    stagedflow.install()
    try:
        return measure_first_call(f, args)
    finally:
        stagedflow.uninstall()


def compare_compiled(program, options, min_fraction=1.0):
    with jax.enable_x64(options.x64):
        f, args = program(jax.lax)
        jax.eval_shape(f, *args)  # so that lazy imports do not count towards the baseline's first call
        baseline = measure_first_call(f, args)
        candidate = measure_installed(program) if options.install else measure_first_call(*program(stagedflow))
        return compare_run_times(baseline, candidate, options.rounds, min_fraction)


def compare_eager(program, options):
    baseline, candidate = (measure_first_call(*program(flow), jit=False) for flow in (jax.lax, stagedflow))
    baseline.function(*baseline.args)  # `measure_first_call` cleared JAX's caches
    return compare_run_times(baseline, candidate, options.rounds)


def create_benchmarks(programs, compare=compare_compiled, **settings):
    """Return, for each program, a function from the command-line options to a `Result`."""
    return {name: partial(compare, program, **settings) for name, program in programs.items()}
