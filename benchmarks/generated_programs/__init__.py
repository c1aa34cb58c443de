"""Random loop programs, on which the choice between a kernel and XLA is fitted and evaluated."""

import itertools
import random
from functools import partial

from benchmarks.generated_programs.loops import build_program
from benchmarks.generated_programs.operations import draw_body
from benchmarks.generated_programs.specification import draw_specification

MIN_NANOSECONDS, MAX_NANOSECONDS = 1e6, 8e6
MIN_STEP_COUNT, MAX_STEP_COUNT = 4, 100_000
MAX_BYTES = 60 * 2**20
MAX_OPERATION_COUNT = 25


def generate_program(seed):
    """Return `(name, build)`, where `build(flow)` returns a function and its arguments."""
    for attempt in itertools.count():
        # The loop structure is the same in each attempt, so that rejections do not change its distribution.
        generator = random.Random(f"{seed} {attempt}")
        spec = draw_specification(random.Random(seed), generator)
        body = draw_body(spec)
        step_nanoseconds = spec.estimate_step_nanoseconds()
        target_nanoseconds = MIN_NANOSECONDS * (MAX_NANOSECONDS / MIN_NANOSECONDS) ** generator.random()
        spec.step_count = max(MIN_STEP_COUNT, min(MAX_STEP_COUNT, round(target_nanoseconds / step_nanoseconds)))
        if (
            MIN_NANOSECONDS <= spec.step_count * step_nanoseconds <= MAX_NANOSECONDS
            and spec.estimate_bytes() <= MAX_BYTES
            and spec.operation_count <= MAX_OPERATION_COUNT
        ):
            return f"{seed} {spec.format_name()}", partial(build_program, spec, body, seed)
