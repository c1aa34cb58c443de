"""The batch axis of one `vmap`, as a batching rule sees it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from stagedflow._compat import jaxprs, transforms
from stagedflow._compat.avals import attach_current_mesh, get_slice_aval, typeof
from stagedflow._compat.jaxprs import Aval, Value
from stagedflow._compat.transforms import AxisData, Dims

T = TypeVar("T")


def _to_dims(is_batched: Sequence[bool]) -> list[int | None]:
    return [0 if flag else None for flag in is_batched]


def _attach_mesh(x: Array) -> Array:
    """JAX does not shard the batch axis that it adds to a value without a mesh, such as a Python number."""
    return jax.reshard(x, jax.P()) if typeof(x).sharding.mesh.empty else x


@dataclasses.dataclass(frozen=True)
class Batch:
    """`size` batch elements. An argument that `is_batched` marks has them on axis 0, and the others are unbatched."""

    size: int  # or a symbolic dimension
    is_batched: tuple[bool, ...]
    axis: AxisData = dataclasses.field(repr=False)

    @classmethod
    def from_dims(cls, axis: AxisData, args: Sequence[Array], dims: Dims) -> tuple[Batch, list[Array]] | None:
        """Return the batch, and `args` with each of `dims` moved to axis 0. None if a Ref's axis would have to move."""
        if any(dim and jaxprs.is_ref(typeof(x)) for x, dim in zip(args, dims, strict=True)):
            return None
        moved = [jnp.moveaxis(x, dim, 0) if dim else x for x, dim in zip(args, dims, strict=True)]
        return cls(axis.size, tuple(dim is not None for dim in dims), axis), moved

    @property
    def is_sharded(self) -> bool:
        """Whether the batch axis is known to be sharded across devices."""
        return bool(self.axis.spmd_name or self.axis.explicit_mesh_axis)

    @property
    def dims(self) -> list[int | None]:
        return _to_dims(self.is_batched)

    def with_batched_flags(self, is_batched: Sequence[bool]) -> Batch:
        """Return the same batch axis for another argument list."""
        return dataclasses.replace(self, is_batched=tuple(is_batched))

    def with_size(self, size: int) -> Batch:
        return Batch(size, self.is_batched, dataclasses.replace(self.axis, size=size))

    def map(self, f: Callable[..., T], *args: Value) -> T:
        """Apply `f` to each batch element of `args`. Every result is batched on axis 0."""
        return self._vectorize(f, 0)(*args)

    def map_to(self, is_output_batched: Sequence[bool], f: Callable[..., Sequence[Array]], *args: Value) -> list[Array]:
        """Like `map` for an `f` that returns a list. Only the results that `is_output_batched` marks are batched."""
        return self._vectorize(lambda *inputs: list(f(*inputs)), _to_dims(is_output_batched))(*args)

    def _vectorize(self, f: Callable[..., T], out_axes: int | Dims) -> Callable[..., T]:
        def run_on_mesh(*inputs: Value) -> T:
            return jax.tree.map(_attach_mesh, f(*inputs))

        size = None if any(self.is_batched) else self.size
        has_mesh = self.axis.explicit_mesh_axis and not jax.sharding.get_abstract_mesh().empty
        function = run_on_mesh if has_mesh else f
        return jax.vmap(function, tuple(self.dims), out_axes, self.axis.name, size, self.axis.spmd_name)

    def map_keeping_uniform(self, f: Callable[..., Sequence[Array]], *args: Value) -> list[Array]:
        """Like `map` for an `f` that returns a list, but a result that is uniform stays unbatched."""
        jaxpr = jaxprs.trace_closed(f, list(map(attach_current_mesh, self.get_element_avals(args))))
        jaxpr, dims = transforms.compute_batched_jaxpr(jaxpr, self.axis, self.dims)
        return [jnp.moveaxis(y, dim, 0) if dim else y for y, dim in zip(jaxprs.run(jaxpr, *args), dims, strict=True)]

    def get_element_avals(self, args: Sequence[Value]) -> list[Aval]:
        """Return the abstract values of one batch element of `args`."""
        return self.remove_batch_axes(list(map(typeof, args)))

    def remove_batch_axes(self, avals: Sequence[Aval]) -> list[Aval]:
        pairs = zip(avals, self.is_batched, strict=True)
        return [get_slice_aval(self.size, aval) if is_batched else aval for aval, is_batched in pairs]
