"""Import each package that is named, and compile and run a loop with it. Numba and stagedflow share one LLVM."""

import sys
import sysconfig
from pathlib import Path

import numpy as np

STARTS = np.arange(1, 257, dtype=np.int32)


def double_up_to(x, limit):
    while x < limit:
        x *= 2
    return x


def run_with_stagedflow(limit):
    import jax

    import stagedflow

    assert Path(stagedflow.__file__).is_relative_to(sysconfig.get_path("purelib")), stagedflow.__file__

    def run_loop(start):
        return stagedflow.while_loop(lambda x: x < limit, lambda x: 2 * x, start)

    compiled = jax.jit(jax.vmap(run_loop)).lower(STARTS).compile()
    assert 'custom_call_target="stagedflow_kernel' in compiled.as_text()
    return compiled(STARTS)


def run_with_numba(limit):
    import numba

    compiled = numba.njit(double_up_to)
    return [compiled(start, limit) for start in STARTS]


for run_number, name in enumerate(sys.argv[1:], 1):
    limit = 1000 * run_number  # so that no run finds its code in a cache
    results = {"stagedflow": run_with_stagedflow, "numba": run_with_numba}[name](limit)
    np.testing.assert_array_equal(results, [double_up_to(start, limit) for start in STARTS])
    print(name, sys.modules[name].__version__, "ran a loop")
