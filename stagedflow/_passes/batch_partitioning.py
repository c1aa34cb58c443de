"""Partitioning a batch across devices. Each device runs its batch elements to completion, with no collective."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from stagedflow._compat import jaxprs, shardy
from stagedflow._compat.avals import ShapedArray, get_array_type, typeof
from stagedflow._compat.jaxprs import Aval
from stagedflow._compat.transforms import compute_batched_jaxpr, create_unnamed_axis
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._ir import array_sizes, values
from stagedflow._ir.batched_program import BatchAxes, BatchedProgram, locate_axes
from stagedflow._ir.lists import filter_list
from stagedflow._ir.region import plain

# Unbatched operands are replicated on every device, which must not undo a sharding that saves memory.
_MAX_REPLICATED_BYTES = 4 << 20
AxisNames = tuple[str, ...]
BindKernel = Callable[[Sequence[Array], Sequence[Aval]], list[Array]]


@dataclasses.dataclass(frozen=True)
class BatchPartitioning:
    """For each `vmap`, the axes of `mesh` over which its batch is sharded."""

    mesh: jax.sharding.AbstractMesh
    mesh_axes: Sequence[AxisNames]

    @classmethod
    def create(cls, program: BatchedProgram, args: Sequence[Array]) -> BatchPartitioning:
        """An explicit mesh axis keeps its `vmap`. An automatic one gets the outermost `vmap` that it divides."""
        meshes = (jax.sharding.get_abstract_mesh(), *(typeof(x).sharding.mesh for x in args))
        mesh = next((mesh for mesh in meshes if mesh.size > 1), None)
        if mesh is None or mesh.manual_axes:
            raise UnsupportedError("its arrays may be sharded across devices in an unknown way. Put it in a shard_map")
        if mesh.auto_axes and not shardy.is_shardy_enabled():
            raise UnsupportedError(
                "it would change the sharding of its results, because jax_use_shardy_partitioner is off"
            )
        mesh_axes: list[AxisNames] = [tuple(vmap.explicit_mesh_axis or ()) for vmap in program.vmaps]
        for name in mesh.auto_axes:
            is_divisible = lambda i: (
                program.sizes[i] % math.prod(mesh.shape[axis] for axis in (*mesh_axes[i], name)) == 0
            )
            if (level := next(filter(is_divisible, range(len(mesh_axes))), None)) is None:
                raise UnsupportedError(f"its batch size is not divisible by the size of mesh axis {name!r}")
            mesh_axes[level] += (name,)
        is_sharded = lambda axes: all(axis is not None for axis, names in zip(axes, mesh_axes, strict=True) if names)
        replicated = [typeof(x) for x, axes in zip(args, program.operands, strict=True) if not is_sharded(axes)]
        if mesh.auto_axes and sum(map(array_sizes.count_bytes, replicated)) > _MAX_REPLICATED_BYTES:
            raise UnsupportedError("it has large unbatched operands, which may be sharded across devices")
        return cls(mesh, mesh_axes)

    def get_local_program(self, program: BatchedProgram) -> BatchedProgram:
        """Return the program of one device."""
        sizes = (
            n // math.prod(self.mesh.shape[name] for name in names)
            for n, names in zip(program.sizes, self.mesh_axes, strict=True)
        )
        return dataclasses.replace(program, vmaps=tuple(map(create_unnamed_axis, sizes)))

    def _get_partition_spec(self, axes: BatchAxes, aval: Aval) -> jax.P:
        rank = get_array_type(aval).ndim
        indices, _ = locate_axes(axes, rank - sum(axis is not None for axis in axes))
        mesh_axes_by_index = dict(zip(indices, self.mesh_axes, strict=True))
        return jax.P(*(mesh_axes_by_index.get(i) or None for i in range(rank)))

    def run(
        self, program: BatchedProgram, bind: BindKernel, args: Sequence[Array], out_avals: Sequence[Aval]
    ) -> list[Array]:
        """`bind` takes one device's operands and the types of its results."""
        in_specs = tuple(map(self._get_partition_spec, program.operands, map(typeof, args)))
        out_specs = list(map(self._get_partition_spec, program.results, out_avals))
        get_shard_type = lambda spec, y: ShapedArray(
            jax.NamedSharding(self.mesh, spec).shard_shape(y.shape), y.dtype, y.weak_type
        )
        run_shard = lambda *xs: bind(xs, list(map(get_shard_type, out_specs, out_avals)))
        partitioned = jax.shard_map(run_shard, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        if not self.mesh.auto_axes:
            return partitioned(*args)
        # Shardings must propagate as through lax's loop, and not from our specs. So the kernel is behind barriers, and
        # a select links its results to that loop's. The predicate becomes a constant only after partitioning, and XLA
        # then removes the loop. It would not remove a conditional's branch that has collectives.
        results = list(map(shardy.block_propagation, partitioned(*map(shardy.block_propagation, args))))
        with plain(), jax.sharding.use_abstract_mesh(self.mesh):
            predicate = jax.shard_map(lambda: np.True_, in_specs=(), out_specs=jax.P())()
            for index, reference in _run_with_lax_rules(program, args).items():
                results[index] = values.select(predicate, results[index], reference)
        return results


def _run_with_lax_rules(program: BatchedProgram, args: Sequence[Array]) -> dict[int, Array]:
    """Return the results of `program` by index, without the unbatched ones that lax's vmap rules would batch."""
    jaxpr, is_kept = program.jaxpr, [True] * len(program.results)
    levels = list(reversed(range(len(program.sizes))))
    for level in levels:
        jaxpr, dims = compute_batched_jaxpr(
            jaxpr, create_unnamed_axis(program.sizes[level]), [axes[level] for axes in program.operands]
        )
        for index, (dim, axes) in enumerate(zip(dims, program.results, strict=True)):
            is_kept[index] &= dim is None or axes[level] is not None
    function = lambda *xs: filter_list(jaxprs.run(program.jaxpr, *xs), is_kept)
    for level in levels:
        in_axes, out_axes = (
            [axes[level] for axes in group] for group in (program.operands, filter_list(program.results, is_kept))
        )
        function = jax.vmap(function, tuple(in_axes), out_axes, axis_size=program.sizes[level])
    return dict(zip(filter_list(range(len(is_kept)), is_kept), function(*args), strict=True))
