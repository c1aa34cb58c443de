"""The conversion of a scan to a while loop."""

import jax
import numpy as np
import pytest

from stagedflow._ir.scan_as_while import lower_scan
from stagedflow._ir.views import Scan


@pytest.mark.parametrize(("length", "reverse"), [(0, False), (3, False), (3, True)])
def test_lower_scan_matches_scan(length, reverse):
    def step(carry, x):
        return [2 * carry[0] + x[0]], carry

    @jax.jit
    def run_both(initial, xs):
        loop = Scan.trace(step, [initial], [xs], length, reverse)
        return lower_scan(loop), loop.bind()

    actual, expected = run_both(np.float32(1), np.arange(length, dtype=np.float32))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
