"""The region: a call primitive around ordinary lax equations.

JAX transforms its body, and the package's rules and passes run before and after that. `stagedflow._region` has the
rule table.
"""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array

from stagedflow._compat import calls, jaxprs
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Jaxpr, Value
from stagedflow._compat.runtime import is_in_pallas_kernel
from stagedflow._ir.lists import fill_missing
from stagedflow._ir.options import DEFAULTS, Options

Tree = TypeVar("Tree")

region_p = calls.create_call_primitive("region")

_plain_mode = jax.make_user_context(False)


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Stage bare lax primitives, without this package's rules or passes, for other interpreters and debugging."""
    with _plain_mode(True):
        yield


def is_plain_mode() -> bool:
    return _plain_mode.value or is_in_pallas_kernel()


def bind_region(jaxpr: Jaxpr, *args: Value, options: Options = DEFAULTS) -> list[Array]:
    if is_plain_mode():
        return [
            jax.numpy.asarray(out) if isinstance(out, np.ndarray | np.generic | numbers.Number) else out
            for out in jaxprs.run(jaxpr, *args)
        ]
    return list(region_p.bind(*args, call_jaxpr=jaxpr, **({} if options == DEFAULTS else {"options": options})))


def run_in_region(f: Callable[..., Sequence[Array]], *args: Value, options: Options = DEFAULTS) -> list[Array]:
    """Call `f`, from arrays to a list of arrays, inside a region."""
    jaxpr, consts = jaxprs.trace_flat(f, list(map(typeof, args)))
    return bind_region(jaxpr, *consts, *args, options=options)


def call_in_region(f: Callable[[], Tree], options: Options) -> Tree:
    """Call `f`, which returns a pytree, inside a region. An input or literal that it returns bypasses the region."""
    trees = []

    def flatten_results() -> list[Array]:
        leaves, tree = jax.tree.flatten(f())
        trees.append(tree)
        return leaves

    jaxpr, inputs = jaxprs.trace_flat(flatten_results, [])
    input_values = dict(zip(jaxpr.invars, inputs, strict=True))
    forwarded = [input_values.get(y) if isinstance(y, jaxprs.Var) else y.val for y in jaxpr.outvars]
    computed = jaxprs.replace_fields(
        jaxpr, outvars=[y for y, x in zip(jaxpr.outvars, forwarded, strict=True) if x is None]
    )
    return jax.tree.unflatten(trees[0], fill_missing(forwarded, bind_region(computed, *inputs, options=options)))
