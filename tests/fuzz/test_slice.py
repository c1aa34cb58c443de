"""A few seeds of each fuzzer. `python -m tests.fuzz` runs longer campaigns."""

import pytest

from tests.fuzz import arithmetic, array_loops, batch_axes, fuzzer

pytestmark = pytest.mark.any_jax


@pytest.mark.parametrize("seed", range(8))
def test_a_random_kernel_agrees_with_xla(seed):
    assert not (verdict := fuzzer.check(fuzzer.generate(seed))).is_fault, verdict


@pytest.mark.parametrize("seed", range(12))
def test_random_arithmetic_has_numpys_bits(seed):
    assert not (verdict := arithmetic.check(arithmetic.generate(seed))).is_fault, verdict


@pytest.mark.parametrize("seed", range(16))
def test_a_random_loop_in_tiles_agrees_with_lax(seed):
    assert not (verdict := batch_axes.check(batch_axes.generate(seed))).is_fault, verdict


@pytest.mark.parametrize("seed", range(16))
def test_a_random_loop_over_matrices_agrees_with_xla(seed):
    assert not (verdict := array_loops.check(array_loops.generate(seed))).is_fault, verdict
