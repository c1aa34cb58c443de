"""The gradient of a while loop, against Equinox's."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp

import stagedflow as sf
from benchmarks.programs import draw_normal
from benchmarks.timing import compare_run_times, measure_first_call, measure_seconds_per_call

# Pairs of a state size and a step count.
STENCIL_CASES = [*itertools.product((3, 32, 256), (40, 300, 3000)), (10**6, 10)]
DOT_WIDTHS = (3, 8, 16, 32, 64, 128, 256, 512)
DOT_STEP_COUNT = 100
# `max_steps` is this many times the step count.
MAX_STEPS_FACTOR = 4


def compute_stencil_slope(rate, v):
    return rate * jnp.tanh(jnp.roll(v, 1) - v * v)


DOT_SLOPES = {"v @ W": lambda W, v: jnp.tanh(v @ W), "W @ v": lambda W, v: jnp.tanh(W @ v)}


def compile_gradient(while_loop, compute_slope, size, step_count, **options):
    """Compile the gradient of Euler's method with respect to the parameter of `compute_slope` and the initial state."""

    def compute_loss(parameter, start, dynamic_step_count):
        def step(carry):
            index, v = carry
            return index + 1, v + compute_slope(parameter, v) / step_count

        return jnp.sum(while_loop(lambda carry: carry[0] < dynamic_step_count, step, (0, start), **options)[1] ** 2)

    parameter = (
        jnp.float32(1) if compute_slope is compute_stencil_slope else draw_normal(1, size, size, scale=size**-0.5)
    )
    return measure_first_call(jax.grad(compute_loss, (0, 1)), (parameter, draw_normal(0, size, scale=0.3), step_count))


def compile_equinox_gradient(*case, **options):
    from equinox.internal import while_loop

    return compile_gradient(while_loop, *case, **options)


def compare_with_faster_kind(compute_slope, size, step_count, options):
    case, max_steps = (compute_slope, size, step_count), MAX_STEPS_FACTOR * step_count
    baselines = [
        compile_equinox_gradient(*case, kind=kind, max_steps=max_steps) for kind in ("checkpointed", "bounded")
    ]
    faster = min(
        baselines,
        key=lambda baseline: min(measure_seconds_per_call(baseline.function, baseline.args) for _ in range(2)),
    )
    return compare_run_times(faster, compile_gradient(sf.while_loop, *case, max_steps=max_steps), options.rounds)


def compare_at_equal_checkpoints(compute_slope, size, step_count, options, checkpoints=10):
    case = compute_slope, size, step_count
    baseline = compile_equinox_gradient(*case, kind="checkpointed", checkpoints=checkpoints)
    return compare_run_times(baseline, compile_gradient(sf.while_loop, *case, checkpoints=checkpoints), options.rounds)


def _create_stencil_benchmarks(compare):
    return {
        f"{size} numbers, {step_count} steps": partial(compare, compute_stencil_slope, size, step_count)
        for size, step_count in STENCIL_CASES
    }


FASTER_KIND_BENCHMARKS = _create_stencil_benchmarks(compare_with_faster_kind) | {
    f"{name}, width {width}": partial(compare_with_faster_kind, compute_slope, width, DOT_STEP_COUNT)
    for name, compute_slope in DOT_SLOPES.items()
    for width in DOT_WIDTHS
}
EQUAL_CHECKPOINT_BENCHMARKS = _create_stencil_benchmarks(compare_at_equal_checkpoints)
