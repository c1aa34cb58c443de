"""Safe execution of a body on inactive batch elements: those that take another branch or have exited their loop.

They get the inputs of the source element, which is the last active one.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compat.transforms import Dims
from stagedflow._ir import dataflow, traits, values
from stagedflow._ir.lists import filter_list
from stagedflow._ir.trait_table import InternalPrimitive
from stagedflow._rules.vmap.batch_elements import Arrays, create_indices


def find_unsafe_inputs(body: Jaxpr) -> list[bool]:
    """Return which inputs can affect the termination of `body`, or the arguments that it passes to foreign code."""
    unsafe = [atom for eqn in body.eqns if not traits.is_speculatable(eqn) for atom in eqn.invars]
    dependencies = set(dataflow.find_free_variables(dataflow.slice_backward(body, unsafe), unsafe))
    return [var in dependencies for var in body.invars]


def _read_source(active: Array, args: Arrays) -> list[Array]:
    """Return the source element of each of `args`, with a batch axis of size 1."""
    indices = create_indices(active)
    is_source = indices == lax.reduce_max(values.select(active, indices, np.int32(-1)), [0])
    return [lax.expand_dims(values.extract_row(is_source, x), [0]) for x in args]


def fill_inactive(active: Array, args: Arrays, is_filled: Sequence[bool]) -> list[Array]:
    """Return `args`, with the source element's value in the inactive elements of those that `is_filled` marks.

    An inactive element then repeats an active one's computation, so it terminates and produces no new NaN.
    """
    if not any(is_filled):
        return list(args)
    sources = iter(_read_source(active, filter_list(args, is_filled)))

    def fill_array(x: Array) -> Array:
        return values.cast_like(values.select(active, x, values.stop_gradient_linear(next(sources))), typeof(x))

    return [fill_array(x) if flag else x for x, flag in zip(args, is_filled, strict=True)]


def mirror_input(active: Array, x: Array) -> Array:
    """Like `fill_inactive` for an input `x` of a body, but inactive elements also get the source's tangents."""
    return _mirror_p.bind(active, x, copies_source=True)


def mirror_output(active: Array, y: Array) -> Array:
    """Zero the inactive elements of a result `y` of that body. In the backward pass they get the source's cotangents.

    A loop in a custom derivative rule may not terminate on zero cotangents.
    """
    return _mirror_p.bind(active, y, copies_source=False)


def _evaluate_mirror(active: Array, x: Array, *, copies_source: bool) -> Array:
    if active.ndim > 1:
        return jax.vmap(functools.partial(_evaluate_mirror, copies_source=copies_source))(active, x)
    replacement = _read_source(active, [x])[0] if copies_source else values.zeros_like(x)
    return values.cast_like(values.select(active, x, replacement), typeof(x))


def _batch_mirror(args: Arrays, dims: Dims, *, copies_source: bool) -> tuple[Array, int]:
    size = next(x.shape[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)
    active, x = (batching.bdim_at_front(x, dim, size) for x, dim in zip(args, dims, strict=True))
    return _mirror_p.bind(active, x, copies_source=copies_source), 0


def _transpose_mirror(cotangent: Array, active: Array, _: object, *, copies_source: bool) -> list[Array | None]:
    # The two modes are not transposes of each other. But the pair around a body is the transpose of the pair around
    # the body's transpose, because the body treats batch elements independently.
    return [None, _mirror_p.bind(active, ad.instantiate_zeros(cotangent), copies_source=not copies_source)]


_mirror_p = InternalPrimitive("mirror_source")
_mirror_p.def_impl(_evaluate_mirror)
_mirror_p.def_abstract_eval(lambda active, x, copies_source: x)
ad.defjvp(_mirror_p, None, lambda tangent, active, _, **params: _mirror_p.bind(active, tangent, **params))
ad.primitive_transposes[_mirror_p] = _transpose_mirror
batching.primitive_batchers[_mirror_p] = _batch_mirror
mlir.register_lowering(_mirror_p, mlir.lower_fun(_evaluate_mirror, multiple_results=False))
