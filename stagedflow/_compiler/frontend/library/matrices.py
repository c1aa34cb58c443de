"""Helpers of the matrix factorizations.

They operate on whole rows under a mask, which takes up to three times the minimal arithmetic. In exchange, a short row
stays in registers with independent sums, and a long row can be vectorized when the loop is unbatched.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stagedflow._compiler.frontend.library.scalars import fma_p

# On a CPU, larger matrices go to LAPACK, because these loops are not blocked.
MAX_CPU_MATRIX_ENTRIES = 32 * 32
MAX_GPU_MATRIX_ENTRIES = 128 * 128


def should_call_lapack(a: jax.Array, is_for_gpu: bool) -> bool:
    return not is_for_gpu and a.size > MAX_CPU_MATRIX_ENTRIES


def check_matrix(a: jax.Array, is_for_gpu: bool) -> None:
    limit = MAX_GPU_MATRIX_ENTRIES if is_for_gpu else MAX_CPU_MATRIX_ENTRIES
    if math.prod(a.shape[-2:]) > limit:
        raise NotImplementedError(f"linear algebra on a matrix of shape {a.shape[-2:]}; the limit is {limit} entries")
    check_dtype(a)


def check_decomposition_options(
    name: str, algorithm: object, subset_by_index: tuple[int, int] | None, rank: int
) -> None:
    if getattr(algorithm, "name", "DEFAULT") != "DEFAULT" or subset_by_index not in (None, (0, rank)):
        raise NotImplementedError(f"{name} with algorithm={algorithm} and subset_by_index={subset_by_index}")


def check_dtype(a: jax.Array) -> None:
    if a.dtype not in (np.float32, np.float64, np.complex64, np.complex128):
        raise NotImplementedError(f"linear algebra in {a.dtype}")


def is_complex(x: jax.Array) -> bool:
    return x.dtype.kind == "c"


def get_nan(like: jax.Array) -> complex:
    """Return the value with which JAX fills the result of a failed factorization."""
    return complex(np.nan, np.nan) if is_complex(like) else np.nan


def conj(x: jax.Array) -> jax.Array:
    return lax.conj(x) if is_complex(x) else x


def split_complex(x: jax.Array) -> list[jax.Array]:
    """Return the real and imaginary parts of `x`, or `[x]` if it is real."""
    return [lax.real(x), lax.imag(x)] if is_complex(x) else [x]


def real(x: jax.Array) -> jax.Array:
    return lax.real(x) if is_complex(x) else x


def compute_abs1(x: jax.Array) -> jax.Array:
    """Return `|real| + |imag|`, like LAPACK's `cabs1`."""
    return lax.add(*map(lax.abs, split_complex(x))) if is_complex(x) else lax.abs(x)


def compute_scale(magnitude: jax.Array) -> jax.Array:
    """Round `magnitude` down to a power of two, clamped so that it and its reciprocal are normal numbers."""
    info = np.finfo(magnitude.dtype)
    bits = lax.bitcast_convert_type(lax.clamp(info.tiny, magnitude, 1 / info.tiny), np.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits & -(1 << info.nmant), magnitude.dtype)


def scale_parts(x: jax.Array, factor: jax.Array) -> jax.Array:
    """Multiply `x` by a real `factor`, without the cross terms of a complex product."""
    scaled = [lax.mul(part, factor) for part in split_complex(x)]
    return lax.complex(*scaled) if is_complex(x) else scaled[0]


def multiply_add(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """Return `a * b + c` with broadcasting. Each floating-point product is fused into its sum, as in a dot."""
    if is_complex(a):
        (a_real, a_imag), (b_real, b_imag), (c_real, c_imag) = map(split_complex, (a, b, c))
        return lax.complex(
            multiply_add(a_real, b_real, multiply_add(lax.neg(a_imag), b_imag, c_real)),
            multiply_add(a_real, b_imag, multiply_add(a_imag, b_real, c_imag)),
        )
    return fma_p.bind(*jnp.broadcast_arrays(a, b, c)) if a.dtype.kind == "f" else lax.add(lax.mul(a, b), c)


def subtract_multiple(row: jax.Array, factor: jax.Array, other: jax.Array) -> jax.Array:
    return multiply_add(lax.neg(factor), other, row)
