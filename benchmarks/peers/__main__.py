"""Three ensembles against Dr.Jit and Numba: `python -m benchmarks.peers`.

Dr.Jit needs DRJIT_LIBLLVM_PATH to name a recent libLLVM: version 20 works, and 15 does not.
"""

import argparse
import statistics
import sys

import jax
import numpy as np

import stagedflow
from benchmarks.groups import ENSEMBLE_MIN_FRACTION
from benchmarks.peers import with_drjit, with_numba
from benchmarks.programs import ensembles
from benchmarks.timing import are_results_close, measure_seconds_per_call

PEERS = {"Dr.Jit": with_drjit, "Numba": with_numba}


def build_runners(name):
    """Return a function and its arguments for each compiler."""
    (lax_function, args), (stagedflow_function, _) = (ensembles.PROGRAMS[name](flow) for flow in (jax.lax, stagedflow))
    # The peers have no nested vmap, so they get one value for each pixel.
    flat_args = [np.array(x).ravel() for x in (np.meshgrid(*args) if name == "ray marching" else args)]
    peers = {compiler: peer.build_runner(name, flat_args) for compiler, peer in PEERS.items()}
    return {"lax": (jax.jit(lax_function), args), "stagedflow": (jax.jit(stagedflow_function), args), **peers}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="the number of timing rounds (default: %(default)s)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    speedups, incorrect_names = {}, []
    for name in with_numba.PROGRAMS:
        runners = build_runners(name)
        outputs = {compiler: np.array(f(*args)).ravel() for compiler, (f, args) in runners.items()}
        incorrect_names += [
            f"{name} on {compiler}"
            for compiler, x in outputs.items()
            if not are_results_close(outputs["lax"], x, ENSEMBLE_MIN_FRACTION)
        ]
        times = [
            [measure_seconds_per_call(*runner, min_seconds=0.1) for runner in runners.values()] for _ in range(rounds)
        ]
        best = dict(zip(runners, np.min(times, 0), strict=True))
        speedups[name] = min(best[compiler] for compiler in PEERS) / best["stagedflow"]
        print(f"{name:16}", *(f"{compiler} {best['lax'] / time:6.2f}x " for compiler, time in best.items()), flush=True)
    mean, worst = statistics.geometric_mean(speedups.values()), min(speedups, key=speedups.get)
    print(f"against the faster peer: geometric mean {mean:.2f}x, worst {speedups[worst]:.2f}x ({worst})")
    return f"WRONG RESULTS: {', '.join(incorrect_names)}" if incorrect_names else 0


if __name__ == "__main__":
    sys.exit(main())
