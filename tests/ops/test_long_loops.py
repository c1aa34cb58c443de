"""Trip counts that do not fit in an int32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stagedflow as sf
from benchmarks.regret import force_kernels
from stagedflow._ir.scan_as_while import scan_as_while
from stagedflow._ir.views import Scan
from tests.kernels.programs import count_kernels, run_with_kernels

LENGTH = 2**32 + 5


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64(True):
        yield


def halve(x, **options):
    return sf.scan(lambda x, _: (x * 0.5 + 1, None), x, length=LENGTH, **options)[0]


PROGRAMS = {
    "reverse": lambda x: halve(x, reverse=True),
    "unroll": lambda x: halve(x, unroll=3),
    "vmap": jax.vmap(halve),
    "grad": jax.grad(lambda x: halve(x).sum()),
    "nested": lambda x: sf.while_loop(lambda x: x[0] < 1, halve, x),
    "fori_loop": lambda x: sf.fori_loop(0, LENGTH, lambda i, x: x * 0.5 + i, x),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_long_loop_becomes_a_kernel(name):
    with force_kernels():
        lowered = jax.jit(PROGRAMS[name]).lower(np.ones(4))
    assert count_kernels(lowered) and lowered.compile().out_info.shape == (4,)


@pytest.mark.cpu
def test_kernel_runs_every_iteration():
    length = 2**31 + 5
    assert run_with_kernels(lambda: sf.fori_loop(0, length, lambda i, _: i, np.int64(0))) == length - 1


def test_eager_loop_compiles():
    skipped = sf.cond(jnp.asarray(False), halve, lambda x: -x, jnp.ones(2))
    assert skipped.tolist() == [-1, -1]


def test_limits_above_int32_do_not_wrap():
    """In 32 bits the limit would be 5."""
    is_small = lambda x: x < 1000
    double = lambda x: sf.while_loop(is_small, lambda x: 2 * x, x, max_steps=LENGTH)
    assert jax.value_and_grad(double)(1.0) == (1024, 1024)
    carry, _, step_count = sf.scan_while(is_small, lambda x, _: (2 * x, None), 1.0, length=LENGTH)
    assert (carry, step_count, step_count.dtype) == (1024, 10, np.int64)


def test_scan_as_while_counts_past_int32():
    """A progress bar runs a scan in this form."""

    def get_predicates(x):
        loop = scan_as_while(Scan.trace(lambda carry, _: (carry, []), [x], [], LENGTH))
        return [loop.proceed(np.int64(step_index), x) for step_index in (2**31, LENGTH - 1, LENGTH)]

    assert jax.jit(get_predicates)(1.0) == [True, True, False]


def test_checkpoints_reject_a_long_scan():
    with pytest.raises(OverflowError, match=r"`checkpoints` needs a trip count below 2\*\*31"):
        halve(1.0, checkpoints=8)


@pytest.mark.parametrize("flow", [lax, sf])
def test_long_scan_needs_x64(flow):
    with jax.enable_x64(False), pytest.raises(OverflowError):
        jax.jit(lambda x: flow.scan(lambda x, _: (x + 1, None), x, length=LENGTH)[0]).lower(1.0)
