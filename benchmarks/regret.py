"""Selection regret: how much slower the selected code is than the best of a kernel and XLA's loop, and than lax.

python -m benchmarks.regret            # the held-out programs, which have odd seeds
python -m benchmarks.regret --fitted   # those to which tools/fit_cost_model.py fits the cost model
"""

import argparse
import contextlib
import statistics
from unittest import mock

import jax

import stagedflow as sf
from benchmarks.generated_programs import generate_program
from benchmarks.timing import are_results_close, measure_seconds_per_call
from stagedflow._compiler.cpu.backend import CpuBackend
from stagedflow._compiler.kernel import Kernel

PROGRAM_COUNT = 500
FITTED_SEEDS, HELD_OUT_SEEDS = range(0, PROGRAM_COUNT, 2), range(PROGRAM_COUNT + 1, 2 * PROGRAM_COUNT, 2)
# A program that looks slower than lax is timed this many times as often, to tell a loss from noise.
ROUND_COUNT, RETRY_FACTOR = 3, 3


def force_kernels():
    return mock.patch.object(CpuBackend, "min_speedup", 0)


def compile_program(function, args, context=None):
    """Return the executable and its kernels."""
    jax.clear_caches()
    with (
        context or contextlib.nullcontext(),
        mock.patch.object(Kernel, "bind", autospec=True, side_effect=Kernel.bind) as bind,
    ):
        return jax.jit(function).lower(*args).compile(), [call.args[0] for call in bind.call_args_list]


def measure_interleaved(executables, args, round_count=ROUND_COUNT):
    """Return the least seconds for a call of each executable."""
    rounds = [[measure_seconds_per_call(f, args, 0.015) for f in executables] for _ in range(round_count)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def measure_program(seed):
    """Return the speed-up over lax, the regret, and whether the results agree."""
    name, build = generate_program(seed)
    (reference, args), (function, _) = build(jax.lax), build(sf)
    selected, kernels = compile_program(function, args)
    rejected, _ = compile_program(function, args, sf.disable_passes("kernels") if kernels else force_kernels())
    executables = [compile_program(reference, args)[0], selected, rejected]
    expected, actual, _ = (jax.device_get(f(*args)) for f in executables)
    seconds = measure_interleaved(executables, args)
    if seconds[0] < 0.95 * seconds[1]:
        seconds = measure_interleaved(executables, args, RETRY_FACTOR * ROUND_COUNT)
    lax_seconds, selected_seconds, rejected_seconds = seconds
    speedup, is_correct = lax_seconds / selected_seconds, are_results_close(expected, actual, 0.95)
    kernel_speedup, xla_speedup = (speedup, lax_seconds / rejected_seconds)[:: 1 if kernels else -1]
    print(
        f"lax {lax_seconds * 1e3:7.2f} ms  kernel {kernel_speedup:6.2f}x  XLA {xla_speedup:6.2f}x  "
        f"selected {'kernel' if kernels else 'XLA   '} {speedup:6.2f}x  {name}{'' if is_correct else '  WRONG RESULT'}",
        flush=True,
    )
    return speedup, max(1, selected_seconds / rejected_seconds), is_correct


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, help="only these programs")
    parser.add_argument("--fitted", action="store_true", help="the programs with even seeds")
    options = parser.parse_args()
    seeds = options.seeds or (FITTED_SEEDS if options.fitted else HELD_OUT_SEEDS)
    speedups, regrets, are_correct = zip(*map(measure_program, seeds), strict=True)
    count_below = lambda limit: sum(speedup < limit for speedup in speedups)
    print(
        f"{len(speedups)} programs: speed-up {statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x, "
        f"{count_below(0.9)} under 0.9x, {count_below(0.8)} under 0.8x; "
        f"regret {statistics.geometric_mean(regrets):.3f}x, "
        f"worst {max(regrets):.2f}x; {are_correct.count(False)} wrong results"
    )
    return not all(are_correct)


if __name__ == "__main__":
    raise SystemExit(main())
