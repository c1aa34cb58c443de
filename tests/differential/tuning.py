"""Overrides of cost thresholds, so that tiny programs trigger every pass and strategy. None may change a result."""

import contextlib
from unittest.mock import patch

from stagedflow._compiler.cpu.backend import CpuBackend
from stagedflow._compiler.loops import parallelization
from stagedflow._passes import (
    invariants,
    recompute,
    sparse_updates,
    strip_mining,
    strip_mining_analysis,
    unrolled_while,
    weight_layouts,
)
from tests.differential import tuning_rules
from tests.differential.patches import patch_result


def _patch_block_size(max_step_count):
    return [
        patch.multiple(
            strip_mining, MIN_TRIP_COUNT=2, MIN_GAIN_SECONDS_PER_EQUATION=0, MAX_DUPLICATED_EQUATIONS=1 << 20
        ),
        patch_result(strip_mining, "_select_block_size", lambda size: min(size, max_step_count)),
        patch_result(strip_mining_analysis.StepAnalysis, "estimate_net_gain", lambda _: 1),
    ]


def _patch_residual_bytes(factor):
    return [
        patch_result(recompute, "_estimate_residuals", lambda x: x._replace(original_bytes=factor * x.original_bytes))
    ]


# Each knob has the values to draw from, and a function that returns the patches for a value.
KNOBS = {
    "block_steps": ((1, 2, 2, 3, 4, 100), _patch_block_size),
    "hoisted_bytes": ((0, 1 << 20, 1 << 20), lambda n: [patch.multiple(invariants, MAX_HOISTED_BYTES=n)]),
    "recompute": ((1e6,), _patch_residual_bytes),
    "sparse_size": ((1, 10), lambda n: [patch.multiple(sparse_updates, MIN_ARRAY_ELEMENTS=n, MIN_SIZE_RATIO=1)]),
    "layout_steps": ((1,), lambda n: [patch.multiple(weight_layouts, MIN_TRIP_COUNT=n, MIN_TRANSPOSED_BYTES=1)]),
    "max_selected": ((0, 100), lambda n: [patch.multiple(unrolled_while, MAX_SELECTED_ELEMENTS=n)]),
    **tuning_rules.KNOBS,
}


@contextlib.contextmanager
def override_thresholds(tuning):
    """Apply `tuning`, which has pairs of a knob name and a value."""
    with contextlib.ExitStack() as stack:
        if tuning:  # a tiny program would get no kernel, and no threads in one
            stack.enter_context(patch.object(CpuBackend, "min_speedup", 0))
            stack.enter_context(
                patch.multiple(
                    parallelization,
                    MIN_CYCLES_PER_THREAD=20,
                    _CYCLES_PER_CHUNK=1,
                    MIN_TOTAL_CYCLES=0,
                    _MAX_TIME_RATIO=2,
                )
            )
        for name, value in tuning:
            for knob_patch in KNOBS[name][1](value):
                stack.enter_context(knob_patch)
        yield
