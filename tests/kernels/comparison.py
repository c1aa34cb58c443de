"""Compare kernels with XLA, with many functions in one compilation."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.kernels.helpers import in_kernel


def draw_array(shape, dtype, seed=0):
    """Draw normally distributed floats, small integers or uniform booleans."""
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "biu":
        return generator.integers(-9 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 10, shape).astype(dtype)
    real = generator.normal(size=shape)
    return (real + 1j * generator.normal(size=shape) if dtype.kind == "c" else real).astype(dtype)


@np.errstate(all="ignore")
def find_mismatches(actual, expected, ulps=0, scale=0):
    """Return the mask of errors above `ulps * eps * (|expected| + scale)`. If `ulps` is 0, signs of zero count."""
    if actual.dtype.kind in "biu":
        return actual != expected
    eps = float(jnp.finfo(actual.dtype).eps)
    if actual.dtype.kind == "c":
        magnitude = np.nan_to_num(abs(expected.astype(complex)), nan=0, posinf=0)
        return np.any(
            [find_mismatches(f(actual), f(expected), ulps, scale + magnitude) for f in (np.real, np.imag)], axis=0
        )
    actual, expected = actual.astype(float), expected.astype(float)
    if ulps:
        is_equal = np.isclose(actual, expected, rtol=ulps * eps, atol=ulps * eps * scale)
    else:
        is_equal = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    return ~(is_equal | (np.isnan(actual) & np.isnan(expected)))


def assert_matches_xla(functions, *arrays, ulps=0, scale=0, unbatched_indices=(), **options):
    """Assert that each named function gives equal results in a kernel and under `vmap` over the first axis.

    Each array whose index is in `unbatched_indices` is replaced by its first row. `options` go to `in_kernel`.
    """
    axes = tuple(None if i in unbatched_indices else 0 for i in range(len(arrays)))
    arrays = [x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True)]
    run_all = lambda *xs: {name: jax.tree.leaves(f(*xs)) for name, f in functions.items()}
    actual = in_kernel(run_all, axes, **options)(*arrays)
    reference = jax.jit(jax.vmap(run_all, axes) if 0 in axes else run_all)
    expected = reference(*arrays)
    # On a GPU, XLA's division and roots are inexact and it uses other factorizations, so the CPU's result passes too.
    on_cpu = reference(*jax.device_put(arrays, jax.devices("cpu")[0])) if jax.default_backend() == "gpu" else expected
    failures = []
    for name in functions:
        for results in zip(actual[name], expected[name], on_cpu[name], strict=True):
            kernel_result, xla_result, cpu_result = map(np.asarray, results)
            assert (kernel_result.shape, kernel_result.dtype) == (xla_result.shape, xla_result.dtype), name
            differs = find_mismatches(kernel_result, xla_result, ulps, scale) & find_mismatches(
                kernel_result, cpu_result, ulps, scale
            )
            if len(indices := np.argwhere(differs)):
                index = tuple(indices[0].tolist())
                operands = [x[index[0]] for x in arrays if not unbatched_indices and x[0].size <= 4]
                values = f"{kernel_result[index]} != {xla_result[index]}"
                failures.append(f"{name} on {operands}: {values} at {index}, {len(indices)} mismatches")
    assert not failures, "\n".join(failures)
