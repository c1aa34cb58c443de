"""The trial of kernels on the user's device. The CPU stands in for that device, and the times are given."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.compilation_cache import compilation_cache

from stagedflow._compiler.cuda import devices, ptx, trial_programs, trials
from stagedflow._compiler.cuda.backend import CudaBackend
from stagedflow._compiler.errors import SlowKernelError
from stagedflow._compiler.schedule.selection import select_kernel
from tests.kernels import gpu_form
from tests.kernels.test_cuda_groups import trace_program

pytestmark = pytest.mark.cpu


def filter_signal(x, rows):
    return lax.scan(lambda y, row: (y / y.sum() + row, y.max()), x, rows)


SOURCE = trace_program(filter_signal, np.ones(32, "f4"), np.ones((1000, 32), "f4"))


@pytest.fixture
def select(monkeypatch, tmp_path):
    """Return a function that selects a kernel for `SOURCE`, given the seconds of XLA's loop and of each kernel."""
    monkeypatch.setattr(devices, "list_devices", lambda: jax.devices("cpu")[:1])
    monkeypatch.setattr(CudaBackend, "find_unavailable_reason", lambda self, schedule: None)

    def select(*seconds):
        times = itertools.chain([1e-5], seconds)
        monkeypatch.setattr(trials, "measure_seconds", lambda function, args: next(times))
        return select_kernel(SOURCE, CudaBackend(gpu_form.H100._replace(is_present=True)))

    jax.clear_caches()
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(str(tmp_path))
    with gpu_form.emulate():
        yield select
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    jax.clear_caches()


def test_a_kernel_that_agrees_and_is_faster_is_kept_and_remembered(select):
    assert select(1, 0.01).schedule.threads_per_tile == 32
    jax.clear_caches()
    assert select().schedule.threads_per_tile == 32


def test_a_slower_kernel_is_refused(select):
    with pytest.raises(SlowKernelError, match="in a trial its kernel took"):
        select(1, 3)


def refuse_launch(*_):
    raise RuntimeError("too many resources")


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        (refuse_launch, "too many resources"),
        (lambda *a: [jnp.ones(y.shape, y.dtype) for y in a[-1]], "differs from XLA's"),
    ],
)
def test_a_kernel_that_fails_is_refused(select, monkeypatch, launch, reason):
    with monkeypatch.context() as patch, pytest.raises(SlowKernelError, match=reason):
        patch.setattr(ptx, "launch", launch)
        select(1, 0.01)


def test_deterministic_runs_use_the_estimate_alone(select, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert select(1, 3).schedule.threads_per_tile == 32


def test_a_shortened_program_ends_and_has_short_arrays():
    def run(x, rows):
        spin = lambda y: lax.while_loop(lambda z: z > 0, lambda z: z + 1, y)
        y, ys = lax.scan(lambda y, row: (spin(y), row), x, rows)
        return lax.while_loop(lambda z: z < 0, lambda z: z + 1, y), ys

    program = trial_programs.shorten_program(trace_program(run, np.float32(1), np.ones((10**5, 3), "f4")))
    total, ys = trial_programs.create_batched_function(program)(np.float32(1), np.ones((32, 3), "f4"))
    assert total == 1 + 32 * 32 + 16 and ys.shape == (32, 3)
