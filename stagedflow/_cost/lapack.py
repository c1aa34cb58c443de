"""The work of a call of LAPACK, which is the same in a kernel and in XLA."""

import math
from collections.abc import Sequence

import numpy as np

FACTORIZATIONS = ("cholesky", "lu", "qr", "geqrf", "geqp3", "householder_product", "ormqr", "triangular_solve")
ITERATIVE_FACTORIZATIONS = ("svd", "eig", "eigh", "schur", "hessenberg", "tridiagonal")
_ITERATION_FACTOR, _COMPLEX_FACTOR = 10, 4
TERMS = ("xla_lapack_matrices", "xla_lapack_multiplies")


def count_lapack_work(primitive: str, shape: Sequence[int], dtype: np.dtype) -> tuple[int, int]:
    """Return the counts of `TERMS` for matrices of `shape`, which may have leading batch axes."""
    factor = _ITERATION_FACTOR if primitive in ITERATIVE_FACTORIZATIONS else 1
    multiply_count = math.prod(shape) * min(shape[-2:]) * (_COMPLEX_FACTOR if dtype.kind == "c" else 1)
    return factor * math.prod(shape[:-2]), factor * multiply_count
