"""Array operations compared with XLA, on batched and unbatched operands in registers and in memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.kernels.comparison import assert_matches_xla, draw_array
from tests.kernels.helpers import create_kernel

pytestmark = pytest.mark.any_jax

BATCH_SIZE = 21
# The first fits in registers.
SHAPES = [(3, 4), (5, 19)]
parametrize_shape = pytest.mark.parametrize("shape", SHAPES, ids=["small", "large"])


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64():
        yield


REARRANGEMENTS = {
    "transpose": lambda a, b: a.T.reshape(a.shape) + b,
    "reverse": lambda a, b: (a[::-1] + b[:, ::-1], a.ravel()[::-1]),
    "slice": lambda a, b: (a[1:, ::2], a[-1], b[:, 1], a[:0]),
    "broadcast": lambda a, b: (a[:, :1] * b[:1], jnp.broadcast_to(a[:, None], (len(a), 2, a.shape[1]))),
    "concatenate": lambda a, b: (jnp.concatenate([a, b[:1], a[:0]]), jnp.concatenate([a[:, :1], b[:, 2:]], 1)),
    "pad": lambda a, b: [lax.pad(a, b[0, 0], x) for x in ([(1, -1, 0), (-1, 1, 0)], [(-2, 1, 1), (2, -3, 2)])],
    "iota": lambda a, b: (jnp.tril(a), a + lax.broadcasted_iota(a.dtype, a.shape, 1)),
}


@parametrize_shape
@pytest.mark.parametrize(("unbatched_indices", "dtype"), [((), "c8"), ((0,), "f2"), ((0, 1), "i1")])
def test_rearrangements(shape, unbatched_indices, dtype):
    a, b = (draw_array((BATCH_SIZE, *shape), "i4", seed).astype(jnp.dtype(dtype)) for seed in (0, 1))
    assert_matches_xla(REARRANGEMENTS, a, b, unbatched_indices=unbatched_indices)


def draw_extreme_indices(dtype, count):
    """Draw indices that are in bounds, just out of bounds, or in bounds only after truncation to 32 bits."""
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 4, 5, 18, 19, -1, -4, -20, info.min, info.max, 2**32 + 1, 1 - 2**32, 2**31 + 1]
    values = np.array([x for x in values if info.min <= x <= info.max], dtype)
    return np.random.default_rng(0).choice(np.concatenate([values, values[:3], values[:3]]), (BATCH_SIZE, count))


def create_indexing_functions(mode):
    gather_dimensions = lax.GatherDimensionNumbers((1, 2), (), (0, 1))
    scatter_dimensions = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
    return {
        "dynamic_slice": lambda a, i: lax.dynamic_slice(a, (i[0], i[1]), (2, a.shape[1] - 1)),
        "dynamic_update_slice": lambda a, i: lax.dynamic_update_slice(a, -a[:2, 1:], (i[0], i[1])),
        "gather windows": lambda a, i: lax.gather(a, i.reshape(3, 2), gather_dimensions, (2, 2), mode=mode),
        "scatter windows": lambda a, i: lax.scatter_add(
            a, i.reshape(3, 2), jnp.stack([a[:2, :2]] * 3), scatter_dimensions
        ),
        "rows": lambda a, i: a.at[i].get(mode=mode),
        "take_along_axis": lambda a, i: jnp.take_along_axis(a, i[: len(a), None], 1, mode=mode),
        "set": lambda a, i: a.at[i[0], i[1]].set(a[0, 0] + 1, mode=mode),
        "max of columns": lambda a, i: a.at[:, i].max(a[:, :1], mode=mode),
    }


@parametrize_shape
@pytest.mark.parametrize(
    ("unbatched_indices", "index_dtype", "mode"),
    [((), "i4", "fill"), ((0,), "i8", "clip"), ((1,), "u4", "clip"), ((0, 1), "i1", "fill")],
)
def test_indices_out_of_range(shape, unbatched_indices, index_dtype, mode):
    a = draw_array((BATCH_SIZE, *shape), "i4").astype("f4")
    assert_matches_xla(
        create_indexing_functions(mode), a, draw_extreme_indices(index_dtype, 6), unbatched_indices=unbatched_indices
    )


REDUCTIONS = {
    "sum": lambda a, b: (a.sum(0), (a * b).sum(1), b.sum(), a[:0].sum(0)),
    "sum of a broadcast": lambda a, b: (jnp.full(40, a[0, 0]).sum(), jnp.broadcast_to(b[:, :1], (len(b), 20)).sum(1)),
    "min and max": lambda a, b: (a.max(1), b.min(0), (a + b).max()),
    "prod": lambda a, b: a[:3].prod(0, dtype=a.dtype),
    "any and all": lambda a, b: ((a < b).any(0), (a != b).all(1)),
    "variadic": lambda a, b: lax.reduce(
        (a, b), (a.dtype.type(0),) * 2, lambda x, y: (x[0] + y[0], lax.max(x[1], y[1])), (1,)
    ),
    "dots": lambda a, b: (a @ b.T, a.T @ b[:, 0], a[0] @ b[1], jnp.einsum("ij,ij->j", a, b), a[:0].T @ b[:0]),
}


@parametrize_shape
@pytest.mark.parametrize(("unbatched_indices", "dtype"), [((), "f4"), ((0,), "i4"), ((1,), "u8"), ((0, 1), "f8")])
def test_reductions_and_dots(shape, unbatched_indices, dtype):
    # Small integers, so that the summation order does not matter.
    a, b = (draw_array((BATCH_SIZE, *shape), "u4", seed).astype(dtype) + 1 for seed in (0, 1))
    if a.dtype.kind == "f":
        a[0, 1, 1], a[1, 0, 2], b[2, 2, 3] = np.nan, np.inf, -np.inf
    assert_matches_xla(REDUCTIONS, a, b, unbatched_indices=unbatched_indices)


@pytest.mark.parametrize("unbatched_indices", [(), (0,), (1,)])
def test_a_sparse_scatter_into_zeros_is_fused_with_its_addition(unbatched_indices):
    scatter_counts = lambda i: jnp.zeros(200, "f4").at[i].add(2)
    functions = {
        "either operand": lambda x, i: (
            x + scatter_counts(i),
            scatter_counts(i) + x * 2,
            scatter_counts(i) + scatter_counts(i[::-1] + 1),
        ),
        "several users": lambda x, i: (counts := scatter_counts(i), counts + x, counts + counts, x),
        "in a loop": lambda x, i: (counts := scatter_counts(i), lax.fori_loop(0, 3, lambda _, y: y + counts, x)),
        "not fusible": lambda x, i: (x + x.at[i].add(2), x + jnp.zeros(200, "f4").at[i].max(2)),
    }
    x, i = draw_array((BATCH_SIZE, 200), "u4").astype("f4"), draw_array((BATCH_SIZE, 6), "i4") * 5
    assert_matches_xla(functions, x, i, unbatched_indices=unbatched_indices)
    ops = create_kernel(lambda x, i: x + scatter_counts(i), (x, i))[0].program.ops
    assert ("add", (200,)) not in [(op.name, op.results[0].shape) for op in ops]
