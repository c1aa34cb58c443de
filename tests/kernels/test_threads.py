"""CPU threads that share the parallel loops inside a step."""

import concurrent.futures
import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stagedflow._compiler.cpu.backend import CpuBackend
from stagedflow._compiler.loops.ir import For, walk_statements
from stagedflow._compiler.schedule.selection import select_kernel
from stagedflow._cost import host
from tests.kernels import guard_pages, helpers
from tests.kernels.comparison import draw_array

pytestmark = pytest.mark.cpu


def relax(grid, weights):
    """Each step has a stencil, a dot, a reduction of rows, and reductions of the whole grid."""

    def step(_, x):
        x = x + 0.1 * (jnp.roll(x, 1, 0) + jnp.roll(x, -1, 1) - 2 * x)
        x = jnp.tanh(x @ weights) - x.mean(1, keepdims=True)
        return x / jnp.sqrt(jnp.sum(x * x)) + jnp.max(x)

    return lax.fori_loop(0, 4, step, grid)


ARGS = draw_array((401, 50), "f4"), draw_array((50, 50), "f4", 1) / 7


@pytest.mark.parametrize("thread_count", [2, 5, 64])
def test_results_do_not_depend_on_the_thread_count(thread_count):
    """With guard pages no helper arrives, and with 64 threads few do."""
    expected = helpers.in_kernel(relax, None)(*ARGS)
    helpers.assert_same(expected, jax.jit(relax)(*ARGS), rtol=1e-4)
    with helpers.use_cpu_threads(thread_count):
        assert helpers.create_kernel(relax, ARGS, None)[0].code.thread_count == thread_count
        helpers.assert_same(helpers.in_kernel(relax, None)(*ARGS), expected)
        with guard_pages.use_guard_pages():
            helpers.assert_same(helpers.in_kernel(relax, None)(*ARGS), expected)


def test_threads_do_not_share_the_temporaries_of_a_reduction_body():
    def combine(total, x):
        return total + jnp.cumsum(x * jnp.arange(100, dtype=x.dtype))[-1]

    def reduce_rows(x):
        return lax.reduce(x, np.int32(0), combine, (1,))

    with helpers.use_cpu_threads(2):
        body = helpers.create_kernel(reduce_rows, [draw_array((50, 50), "i4")], None)[0].code.function.body
    row_loop = next(loop for loop in body if isinstance(loop, For))
    assert row_loop.is_parallel and row_loop.thread_count == 1


def test_concurrent_calls_share_a_busy_pool():
    with helpers.use_cpu_threads(4):
        function = helpers.in_kernel(relax, None)
        expected = np.asarray(function(*ARGS))
    with concurrent.futures.ThreadPoolExecutor(8) as executor:
        for actual in executor.map(lambda _: np.asarray(function(*ARGS)), range(64)):
            np.testing.assert_array_equal(actual, expected)


def test_no_thread_spins_after_a_call():
    with helpers.use_cpu_threads(4):
        helpers.in_kernel(relax, None)(*ARGS).block_until_ready()
    start = time.process_time()
    time.sleep(0.4)
    assert time.process_time() - start < 0.2


ONE_CORE_SCRIPT = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from tests.kernels import helpers, test_threads
with helpers.use_cpu_threads(8):
    helpers.in_kernel(test_threads.relax, None)(*test_threads.ARGS).block_until_ready()
"""


@pytest.mark.any_jax
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it sets the CPU affinity")
def test_a_pool_of_one_thread_does_not_deadlock():
    subprocess.run([sys.executable, "-c", ONE_CORE_SCRIPT], cwd=Path(__file__).parents[2], check=True, timeout=120)


@pytest.mark.parametrize(("side", "min_count", "max_count"), [(16, 1, 1), (256, 2, 16), (1024, 32, 64)])
def test_thread_count_follows_the_work_on_64_cores(monkeypatch, side, min_count, max_count):
    many_cores = dataclasses.replace(host.get_host(), core_count=64)
    monkeypatch.setattr(host, "get_host", lambda: many_cores)

    def diffuse(grid):
        return lax.fori_loop(0, 100, lambda _, x: x + 0.1 * jnp.roll(x, 1, 0) - 0.1 * jnp.roll(x, 1, 1), grid)

    source = helpers.create_kernel(diffuse, [np.zeros((side, side), "f4")], None)[0].source
    code = select_kernel(source, CpuBackend()).code
    assert min_count <= code.thread_count <= max_count
    loops = (loop for loop in walk_statements(code.function.body) if isinstance(loop, For))
    assert all(loop.thread_count <= loop.trip_count for loop in loops)
