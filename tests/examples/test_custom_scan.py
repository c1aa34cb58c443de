import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import custom_scan
from examples.custom_scan import linear_recurrence
from stagedflow import testing

pytestmark = pytest.mark.any_jax

A, B = np.cos(np.arange(12, dtype=np.float32)).reshape(2, 3, 2)
START = np.array([0.5, -1], np.float32)


class LinearRecurrenceTest(testing.ConformanceTest):
    operation = staticmethod(linear_recurrence)

    def reference(self, a, b, h):
        return jnp.stack([h := scale * h + shift for scale, shift in zip(a, b, strict=True)])

    def samples(self):
        return [(A, B, START)]


def test_parallel_matches_sequential():
    np.testing.assert_allclose(
        custom_scan.scan_in_parallel(A, B, START), custom_scan.scan_sequentially(A, B, START), atol=1e-6
    )


@pytest.mark.parametrize("f", [jax.vmap(linear_recurrence, -1), lambda *xs: jax.jvp(linear_recurrence, xs, xs)])
def test_accelerator_lowering_has_no_loop_under_vmap_or_jvp(f):
    assert "stablehlo.while" not in jax.export.export(jax.jit(f), platforms=["tpu"])(A, B, START).mlir_module()


def test_main(capsys):
    custom_scan.main()
    assert capsys.readouterr().out == "[1.    1.5   1.75  1.875]\ncpu: a loop\ncuda: no loop\n"
