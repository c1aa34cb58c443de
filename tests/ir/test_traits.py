"""The trait queries on equations."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive

import stagedflow as sf
from stagedflow._ir import traits

foreign_add_p = Primitive("add")
foreign_add_p.def_abstract_eval(lambda x: x)
compute_batch_max = jax.custom_batching.custom_vmap(lambda x: x + 0)
compute_batch_max.def_vmap(lambda size, batched, x: (x.max(), False))
vjp_sqrt = jax.custom_vjp(jnp.sqrt)
vjp_sqrt.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, g: (g,))
looping_relu = jax.custom_jvp(jax.nn.relu)


def scale_tangent_in_loop(tangent, _, x):
    return tangent * lax.while_loop(lambda value: value > 1, lambda value: value / 2, x)


looping_relu.defjvps(scale_tangent_in_loop)


def add_with_metadata(x):
    with set_xla_metadata(mark="yes"):
        return x + 1


def add_in_float64(x):
    with jax.enable_x64(True):
        return (x.astype(jnp.float64) + 1).astype(jnp.float32)


def sample_normal(impl, x):
    return jax.random.normal(jax.random.key(x.astype(int), impl=impl))


def call_in_fori_loop(x):
    return sf.fori_loop(0, 3, lambda _, carry: jax.checkpoint(jnp.sin)(carry), x)


def count_to_three(x):
    return lax.while_loop(lambda value: value < 3, lambda value: value + 1, x)


# Each function, and its traits: (s)peculatable, (h)oistable, (r)eorderable batch, (c)ustom derivatives.
CASES = {
    "arithmetic": (lambda x: jnp.sin(x) + jnp.asarray([1.0, 2.0]).sum(), "shr"),
    "functions of JAX with rules": (lambda x: jax.nn.softmax(jax.nn.relu(x)[None]) + jnp.logaddexp(x, x), "shr"),
    "functions of NumPy": (lambda x: jnp.einsum("i,i", x[None], x[None]) + jnp.ldexp(x, 2), "shr"),
    "a region": (call_in_fori_loop, "shr"),
    "a foreign primitive with a name of lax's": (foreign_add_p.bind, "c"),
    "a stateful draw": (lambda x: lax.rng_uniform(x, x + 1, ()), "c"),
    "threefry": (partial(sample_normal, "threefry2x32"), "shr"),
    "rbg": (partial(sample_normal, "rbg"), "sh"),
    "custom_vmap": (compute_batch_max, "c"),
    "custom_vjp": (vjp_sqrt, "shrc"),
    "a rule for a function of JAX": (looping_relu, "shrc"),
    "a while loop": (count_to_three, "r"),
    "a print": (lambda x: jax.debug.print("{}", x), "r"),
    "a callback for the whole batch": (lambda x: jax.pure_callback(abs, x, x, vmap_method="expand_dims"), ""),
    "a placement": (lambda x: jax.device_put(x, jax.devices()[0]), "s"),
    "metadata": (add_with_metadata, "s"),
    "a 64-bit scope": (add_in_float64, "s"),
}


@pytest.mark.parametrize("name", CASES)
def test_traits_at_any_depth(name):
    function, expected = CASES[name]
    jaxpr = jax.make_jaxpr(jax.jit(lambda x: lax.cond(x > 0, function, function, x)))(jnp.float32(1))
    queries = traits.is_speculatable, traits.is_hoistable, traits.can_reorder_batch, traits.has_custom_derivatives
    for node in (jaxpr, *jaxpr.eqns):
        assert "".join(letter for letter, query in zip("shrc", queries, strict=True) if query(node)) == expected
    assert traits.is_call(*jaxpr.eqns)


@pytest.mark.skipif(not hasattr(jax.config, "jax_custom_vjp3"), reason="there is one form of custom_vjp")
def test_a_high_level_custom_gradient_has_custom_derivatives():
    jax.config.update("jax_custom_vjp3", True)
    try:
        function = jax.custom_vjp(count_to_three)
        function.defvjp(lambda x: (x, None), lambda _, g: (g,))
        jaxpr = jax.jit(function).trace(1.0).jaxpr
    finally:
        jax.config.update("jax_custom_vjp3", False)
    assert (
        traits.has_custom_derivatives(jaxpr) and traits.can_reorder_batch(jaxpr) and not traits.is_speculatable(jaxpr)
    )
