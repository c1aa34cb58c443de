"""The uniformity analysis of loops."""

import jax
import pytest
from jax import lax

from stagedflow._compat.transforms import create_unnamed_axis
from stagedflow._ir import uniformity
from stagedflow._ir.views import While


def shift_carries(a, b, c, limit):
    """The predicate depends on `a` only after two iterations, and `limit` depends on no other carry."""
    return lax.while_loop(lambda s: s[2] < s[3], lambda s: (s[0] + 1, s[0], s[1], s[3] - 1), (a, b, c, limit))


@pytest.mark.parametrize("axis", [None, create_unnamed_axis(2)], ids=["data dependence", "batching rules"])
def test_varying_carries_reach_a_fixed_point(axis):
    loop = While.of(jax.make_jaxpr(shift_carries)(0, 0, 0, 9).eqns[-1]).with_shared_consts()
    assert uniformity.find_varying_inputs(loop, [True, False, False, False], axis) == [True, True, True, False]
    assert uniformity.has_varying_predicate(loop, [True, False, False, False], axis)
    assert not uniformity.has_varying_predicate(loop, [False] * 4, axis)
