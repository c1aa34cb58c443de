"""A kernel that rematerializes steps gives the same bits in every schedule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stagedflow._compiler.kernel import create_program
from tests.kernels import helpers
from tests.kernels.comparison import draw_array

BATCH_SIZE = 9


def reduce_in_many_ways(matrix, vector):
    return {
        "matrix_vector": matrix @ vector,
        "vector_matrix": vector @ matrix.T.copy(),
        "columns": matrix.sum(0),
        "everything": (matrix * vector).sum(),
        "product": (1 + vector / 64).prod(),
        "half_precision": vector.astype(jnp.bfloat16).sum(),
        "quotient": vector / 3,
    }


@pytest.mark.cpu
@pytest.mark.parametrize("shape", [(3, 12), (2, 40), (35, 45), (2, 4200)])
def test_sums_do_not_depend_on_the_schedule(shape, monkeypatch, use_gpu_form):
    monkeypatch.setattr(helpers, "create_program", lambda jaxpr: create_program(jaxpr, is_reproducible=True))
    matrices, vectors = draw_array((BATCH_SIZE, *shape), "f4"), draw_array((BATCH_SIZE, shape[1]), "f4", 1)
    expected = helpers.in_kernel(reduce_in_many_ways, width=8)(matrices, vectors)
    np.testing.assert_allclose(expected["matrix_vector"], np.einsum("bij,bj->bi", matrices, vectors), atol=1e-3)
    np.testing.assert_array_equal(expected["quotient"], vectors / np.float32(3))
    helpers.assert_same(helpers.in_kernel(reduce_in_many_ways, width=1)(matrices, vectors), expected)
    for form in ("threads", "blocks"):
        use_gpu_form(form)
        helpers.assert_same(helpers.in_kernel(reduce_in_many_ways)(matrices, vectors), expected)


def test_both_products_with_a_tall_matrix_share_one_transposed_copy():
    def iterate(matrix, x):
        return jax.lax.fori_loop(0, 3, lambda _, y: (matrix @ y % 7) @ matrix % 5, x)

    args = np.random.default_rng(0).integers(0, 9, (2001, 11), np.int32), np.arange(11, dtype=np.int32)
    helpers.assert_same(helpers.in_kernel(iterate, None)(*args), iterate(*args))
    assert args[0].nbytes < helpers.create_kernel(iterate, args, None)[0].code.scratch_bytes < 2 * args[0].nbytes
