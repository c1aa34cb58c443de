"""The samplers of `jax.random` whose loops appear only when they are lowered."""

from collections.abc import Callable

import jax

from stagedflow._compat.jaxprs import Primitive
from stagedflow._compat.version import JAX

# The implementation of each, as a function of its operands and parameters. Gamma is then a `lax.map` over its elements.
EXPANSIONS: dict[Primitive, Callable[..., jax.Array]]
if JAX < (0, 12):
    from jax._src.random.core import _gamma_impl  # type: ignore[attr-defined]  # removed in 0.12

    EXPANSIONS = {jax.random.random_gamma_p: _gamma_impl}
else:
    from jax._src.random.core import _gamma_impl_local, _poisson_impl_local, _random_poisson_p

    EXPANSIONS = {
        jax.random.random_gamma_p: lambda key, a, *, log_space, **_: _gamma_impl_local(key, a, log_space=log_space),
        _random_poisson_p: lambda key, rate, *, dtype, **_: _poisson_impl_local(key, rate, dtype=dtype),
    }
