"""Run CPU kernels with subnormal numbers, through the same library functions as GPU kernels."""

import contextlib

import jax
import numpy as np
import pytest

from tests.kernels.helpers import in_kernel


@contextlib.contextmanager
def keep_subnormals():
    if not hasattr(jax.config, "jax_cpu_flush_subnormals"):
        pytest.skip("this JAX always flushes subnormals on the CPU")
    was_flushing = jax.config.jax_cpu_flush_subnormals
    jax.config.update("jax_cpu_flush_subnormals", False)
    try:
        yield
    finally:
        jax.config.update("jax_cpu_flush_subnormals", was_flushing)


def run_with_subnormals(function, *operands):
    with keep_subnormals():
        return jax.tree.map(np.asarray, in_kernel(function)(*operands))
