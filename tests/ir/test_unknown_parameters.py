"""An equation with a parameter from a future JAX reaches JAX's lowering rule with that parameter."""

import dataclasses

import jax
import numpy as np
import pytest
from jax import lax

import stagedflow as sf
from stagedflow._compat import jaxprs
from stagedflow._compat.tables import TABLES
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.frontend.lowering import lower_to_tensor_ir
from stagedflow._ir.region import run_in_region
from tests.kernels.programs import count_kernels

X = np.float32([3, 1, 2])


def run_scan(x):
    return lax.scan(lambda x, _: (x + 1, None), x, length=2)[0]


def run_while(x):
    return lax.while_loop(lambda x: x[0] % 4 != 0, lambda x: x + 1, x)


def run_cond(x):
    return lax.cond(x[0] > 0, lambda: x + 1, lambda: x - 1)


FUNCTIONS = {
    lax.cumsum_p: lax.cumsum,
    lax.sort_p: lax.sort,
    lax.neg_p: lax.neg,
    lax.scan_p: run_scan,
    lax.while_p: run_while,
    lax.cond_p: run_cond,
}


def remove_parameter(function):
    return lambda *args, future=None, **params: function(*args, **params)


def add_parameter(monkeypatch, primitive):
    """Return a function that binds `primitive` with `future=True`, and a list of what its lowering rule receives."""
    jaxpr, entry, received = jax.make_jaxpr(FUNCTIONS[primitive])(X), TABLES["lowering"][primitive], []

    def extend_params(eqn):
        return eqn.replace(params={**eqn.params, "future": True}) if eqn.primitive is primitive else eqn

    jaxpr = jaxprs.replace_fields(jaxpr, eqns=list(map(extend_params, jaxpr.eqns)))

    def record_lowering(*args, future=None, **params):
        received.append(future)
        return entry.rule(*args, **params)

    monkeypatch.setattr(primitive, "abstract_eval", remove_parameter(primitive.abstract_eval))
    monkeypatch.setitem(TABLES["lowering"], primitive, dataclasses.replace(entry, rule=record_lowering))
    if primitive in TABLES["dce"]:  # the current rule would drop the parameter
        monkeypatch.setitem(TABLES["dce"], primitive, lambda *args: ([True] * len(args[-1].invars), args[-1]))
    return lambda x: jaxprs.run(jaxpr, x)[0], received


@pytest.mark.parametrize("primitive", FUNCTIONS, ids=str)
def test_equation_stays_with_xla(monkeypatch, primitive):
    expected = FUNCTIONS[primitive](FUNCTIONS[primitive](X))
    function, received = add_parameter(monkeypatch, primitive)

    def apply_twice(x):
        return sf.fori_loop(0, 2, lambda _, x: function(x), x)

    np.testing.assert_array_equal(apply_twice(X), expected)
    assert True in received
    received.clear()
    assert not count_kernels(jax.jit(apply_twice).lower(X)) and True in received
    assert f"{primitive} has an unknown parameter, future" in " ".join(sf.explain(apply_twice, X).split())


@pytest.mark.parametrize("primitive", [lax.scan_p, lax.while_p, lax.cond_p], ids=str)
def test_vmap_passes_the_parameter_to_lax_rule(monkeypatch, primitive):
    xs = np.stack([X, -X])
    expected = jax.vmap(FUNCTIONS[primitive])(xs)
    function, _ = add_parameter(monkeypatch, primitive)
    rule, received = TABLES["vmap"][primitive], []

    def record_batching(*args, future=None, **params):
        received.append(future)
        return rule(*args, **params)

    def call_in_region(x):
        return run_in_region(lambda: [function(x)])[0]

    monkeypatch.setitem(TABLES["vmap"], primitive, record_batching)
    for batched in (sf.optimize(jax.vmap(function)), jax.vmap(call_in_region)):
        received.clear()
        np.testing.assert_array_equal(jax.jit(batched)(xs), expected)
        assert True in received


def test_kernel_rejects_a_parameter_that_appears_during_lowering(monkeypatch):
    function, _ = add_parameter(monkeypatch, lax.cumsum_p)
    with pytest.raises(UnsupportedError, match="cumsum has an unknown parameter, future"):
        lower_to_tensor_ir(jax.make_jaxpr(function)(X))
