"""Values and their abstract values."""

import functools
from collections.abc import Hashable
from typing import TypeAlias, cast

import jax
from jax._src.core import typematch
from jax._src.lax.lax import _convert_element_type
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import Literal, Var, mapped_aval, unmapped_aval
from jax.interpreters import ad

Ref: TypeAlias = jax.Ref
Tracer: TypeAlias = jax.core.Tracer

typeof = jax.typeof
is_same_type = typematch
is_symbolic = jax.export.is_symbolic_dim
create_zeros = ad.zeros_like_aval
cast_to_varying = functools.partial(jax.lax.pcast, to="varying")


def is_concrete(value: object) -> bool:
    return (value.to_concrete_value() if isinstance(value, Tracer) else value) is not None


def get_referent(value: object) -> object:
    """Return `value` without the tracers that only wrap it."""
    return value.get_referent() if isinstance(value, Tracer) else value


def get_slice_aval(length: int, aval: AbstractValue) -> AbstractValue:
    return mapped_aval(length, aval.leading_axis_spec(), aval)


def get_stacked_aval(length: int, aval: AbstractValue) -> AbstractValue:
    return unmapped_aval(length, aval.leading_axis_spec(), aval)


def get_varying_axes(aval: AbstractValue) -> frozenset[Hashable]:
    """The `shard_map` axes over which a value differs between devices."""
    return aval.mat.varying if isinstance(aval, ShapedArray) else frozenset()


def attach_current_mesh(aval: AbstractValue) -> AbstractValue:
    """The type of a Python scalar has no mesh, and so cannot be given a sharded or varying axis."""
    if isinstance(aval, ShapedArray) and aval.sharding.mesh.empty:
        return aval.update(sharding=aval.sharding.update(mesh=jax.sharding.get_abstract_mesh()))
    return aval


def convert_dtype(value: jax.typing.ArrayLike, dtype: jax.typing.DTypeLike, weak: bool = False) -> jax.Array:
    return _convert_element_type(value, dtype, weak_type=weak)  # type: ignore[arg-type]  # it accepts any dtype-like


def get_array_type(source: jax.core.AbstractValue | Var | Literal) -> ShapedArray:
    """Return the abstract value of an atom, or `source` itself, where the caller knows that it is an array's."""
    return cast(ShapedArray, source.aval if isinstance(source, Var | Literal) else source)
