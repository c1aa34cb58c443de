"""Rewriting a program to run on one tile along its batch axes, and splitting its operands into such tiles."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import ShapedArray, get_array_type, typeof
from stagedflow._compat.jaxprs import Atom, Aval, Eqn, Jaxpr, Var
from stagedflow._compat.transforms import create_unnamed_axis
from stagedflow._ir import dataflow, traits, values, walk
from stagedflow._ir.batched_program import BatchAxes, BatchedProgram
from stagedflow._ir.lists import split_list
from stagedflow._ir.views import Cond, Scan, While, as_arrays, view
from stagedflow._passes.batch_axes.inference import BatchAxis, get_linear_operands

Shape = tuple[int, ...]
# The parameter that has the shape of a primitive's result.
_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "dynamic_slice": "slice_sizes"}


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`tile_sizes` has a divisor of the size of each batch axis that is split."""

    tile_sizes: dict[BatchAxis, int]

    @property
    def counts(self) -> Shape:
        return tuple(axis.size // size for axis, size in self.tile_sizes.items())

    def locate_axes(self, atom: Atom) -> list[int | None]:
        """The index of each batch axis among those of `atom`."""
        return [axis.axes.get(atom) if type(atom) is Var else None for axis in self.tile_sizes]

    def get_tile_shape(self, atom: Atom) -> Shape:
        sizes = dict(zip(self.locate_axes(atom), self.tile_sizes.values(), strict=True))
        return tuple(sizes.get(i, size) for i, size in enumerate(get_array_type(atom).shape))

    def get_tile_type(self, atom: Atom) -> Aval:
        return ShapedArray(self.get_tile_shape(atom), get_array_type(atom).dtype, get_array_type(atom).weak_type)

    def find_summed_levels(self, atom: Atom) -> list[int]:
        """The batch axes, by their order here, along which each tile has a partial sum of `atom`."""
        return [i for i, axis in enumerate(self.tile_sizes) if dataflow.contains_atom(atom, axis.partial_sums)]

    def get_layout(self, atom: Atom) -> tuple[Shape, BatchAxes]:
        """The shape of all tiles of `atom` together, and its axis for the tiles along each batch axis."""
        tiled_axes, counts = self.locate_axes(atom), self.counts
        axes: list[tuple[int | None, int]] = [(level, counts[level]) for level in self.find_summed_levels(atom)]
        for i, size in enumerate(self.get_tile_shape(atom)):
            axes += [(level, counts[level]) for level, axis in enumerate(tiled_axes) if axis == i] + [(None, size)]
        remaining, batch_axes = [level for level, _ in axes], list[int | None]()
        for level in range(len(counts)):
            batch_axes.append(remaining.index(level) if level in remaining else None)
            remaining = [other for other in remaining if other != level]
        return tuple(size for _, size in axes), tuple(batch_axes)


def _is_first_tile(tile_index: Array) -> Array:
    """Whether this tile gets the whole of a value that is converted to a partial sum."""
    return tile_index == 0


def _is_tiled_along(tiled_axis: int | None, axis: int) -> bool:
    """Whether the indices along `axis` of an array are offset by the tile's origin along `tiled_axis`."""
    return tiled_axis == axis


@dataclasses.dataclass(frozen=True)
class _Tile:
    """Evaluates jaxprs on the tile that has `indices`, one for each batch axis."""

    tiling: Tiling
    indices: Sequence[Array]

    def run(self, jaxpr: Jaxpr, *args: Array) -> list[Array]:
        return walk.evaluate(jaxpr, args, self._run_equation)

    def _convert_to_partial_sum(self, x: Array, source: Atom, targets: Iterable[Atom]) -> Array:
        """Convert `x`, the value of `source`, to a partial sum along each batch axis where one of `targets` is one."""
        find_levels = self.tiling.find_summed_levels
        for level in sorted({level for y in targets for level in find_levels(y)}.difference(find_levels(source))):
            x = values.cast_like(values.select(_is_first_tile(self.indices[level]), x, values.zeros_like(x)), typeof(x))
        return x

    def _generate_indices(self, result: Var, axis: int, dtype: np.dtype) -> Array:
        """The index that each element of a tile of `result` has along `axis` of the whole."""
        indices = lax.broadcasted_iota(dtype, self.tiling.get_tile_shape(result), axis)
        for tiled_axis, size, index in zip(
            self.tiling.locate_axes(result), self.tiling.tile_sizes.values(), self.indices, strict=True
        ):
            if _is_tiled_along(tiled_axis, axis):
                indices += index.astype(dtype) * dtype.type(size)
        return indices

    def _generate_random_bits(self, eqn: Eqn, keys: Array) -> Array:
        """Each element is the hash of its flat index in the whole draw."""
        (result,), uint32 = eqn.outvars, np.dtype("u4")
        shape, drawn = self.tiling.get_tile_shape(result), range(keys.ndim, get_array_type(result).ndim)
        get_stride = lambda axis: uint32.type(math.prod(get_array_type(result).shape[axis + 1 :]))
        counters = sum(self._generate_indices(result, axis, uint32) * get_stride(axis) for axis in drawn)
        words = (
            lax.broadcast_in_dim(x, shape, range(keys.ndim)) for x in jnp.unstack(jax.random.key_data(keys), axis=-1)
        )
        high, low = threefry2x32_p.bind(*words, jnp.zeros(shape, uint32), counters)
        if traits.get_name(eqn) == "random_split":
            return jax.random.wrap_key_data(jnp.stack([high, low], -1), dtype=keys.dtype)  # type: ignore[arg-type]
        dtype = get_array_type(result).dtype
        return (high.astype(dtype) << 32) | low.astype(dtype) if dtype.itemsize == 8 else (high ^ low).astype(dtype)

    def _run_loop(self, eqn: Eqn, loop: Scan | While) -> list[Array]:
        (_, variables, _), (next_carry, _) = loop.inputs, loop.outputs
        convert_carry = lambda xs, sources: [
            self._convert_to_partial_sum(x, source, [y]) for x, source, y in zip(xs, sources, variables, strict=True)
        ]
        carry = convert_carry(loop.carry, type(loop).of(eqn).carry)

        def step(carry: Sequence[Array], xs: Sequence[Array] = ()) -> tuple[list[Array], list[Array]]:
            carry, ys = split_list(self.run(loop.body, *as_arrays(loop.consts), *carry, *xs), len(carry))
            return convert_carry(carry, next_carry), ys

        if isinstance(loop, Scan) and not carry and eqn.outvars:
            if (length := self.tiling.get_tile_shape(eqn.outvars[0])[0]) == 1:  # a loop would copy its xs
                return [lax.expand_dims(y, [0]) for y in step([], [lax.squeeze(x, [0]) for x in as_arrays(loop.xs)])[1]]
            return Scan.trace(step, carry, loop.xs, length, loop.reverse).bind()
        if isinstance(loop, Scan):
            return Scan.trace(step, carry, loop.xs, loop.length, loop.reverse).bind()
        proceed = lambda *carry: self.run(loop.cond, *as_arrays(loop.cond_consts), *carry)[0]
        return While.trace(proceed, lambda *carry: step(carry)[0], carry).bind()

    def _run_equation(self, eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        if isinstance(operation := view(eqn, inputs), Cond):
            return Cond.trace(
                operation.index, [lambda b=b: self.run(b, *as_arrays(operation.args)) for b in operation.branches]
            ).bind()
        if operation is not None:
            return self._run_loop(eqn, operation)
        if not eqn.outvars:
            return None
        name, result, params = traits.get_name(eqn), eqn.outvars[0], dict(eqn.params)
        inputs = self._complete_partial_sums(eqn, inputs)
        shape = self.tiling.get_tile_shape(result)
        if name in _SHAPE_PARAMETERS:
            params[_SHAPE_PARAMETERS[name]] = shape
        elif name == "slice":
            sizes = zip(params["limit_indices"], typeof(inputs[0]).shape, strict=True)
            params["limit_indices"] = tuple(min(limit, size) for limit, size in sizes)
        elif name == "gather":
            params["slice_sizes"] = tuple(map(min, params["slice_sizes"], typeof(inputs[0]).shape))
        elif name == "undefined":
            params["aval"] = params["aval"].update(shape=shape)
        elif name == "iota":
            return [
                self._generate_indices(result, params["dimension"], np.dtype("i4")).astype(get_array_type(result).dtype)
            ]
        elif name in ("random_bits", "random_split") and shape[inputs[0].ndim :] != tuple(params["shape"]):
            return [self._generate_random_bits(eqn, inputs[0])]
        return jaxprs.run_eqn(eqn.replace(params=params), inputs)

    def _complete_partial_sums(self, eqn: Eqn, inputs: Sequence[Array]) -> list[Array]:
        """If one linear operand of `eqn` is a partial sum, make them all so."""
        linear = {i: eqn.invars[i] for i in get_linear_operands(eqn)}
        return [
            self._convert_to_partial_sum(x, linear[i], linear.values()) if i in linear else x
            for i, x in enumerate(inputs)
        ]


def create_tile_program(jaxpr: Jaxpr, tiling: Tiling) -> BatchedProgram:
    """The program of one tile. Its operands are the tile's indices, and then the tiles of those of `jaxpr`."""
    level_count = len(tiling.counts)
    run = lambda *args: _Tile(tiling, args[:level_count]).run(jaxpr, *args[level_count:])
    avals = [*[typeof(np.int32(0))] * level_count, *map(tiling.get_tile_type, jaxpr.invars)]
    index_axes = [tuple(0 if i == level else None for i in range(level_count)) for level in range(level_count)]
    operands, results = ([tiling.get_layout(atom)[1] for atom in atoms] for atoms in (jaxpr.invars, jaxpr.outvars))
    vmaps = tuple(map(create_unnamed_axis, tiling.counts))
    return BatchedProgram(jaxprs.trace_closed(run, avals), vmaps, [*index_axes, *operands], results)


def split_operands(jaxpr: Jaxpr, tiling: Tiling, args: Sequence[Array]) -> list[Array]:
    tiles = (lax.reshape(x, tiling.get_layout(var)[0]) for x, var in zip(args, jaxpr.invars, strict=True))
    return [*(lax.iota(np.int32, count) for count in tiling.counts), *tiles]


def get_split_result_types(jaxpr: Jaxpr, tiling: Tiling) -> list[Aval]:
    return [
        ShapedArray(tiling.get_layout(y)[0], get_array_type(y).dtype, get_array_type(y).weak_type)
        for y in jaxpr.outvars
    ]


def join_results(jaxpr: Jaxpr, tiling: Tiling, results: Sequence[Array]) -> list[Array]:
    def join_tiles(tiles: Array, result: Atom) -> Array:
        summed = range(len(tiling.find_summed_levels(result)))
        return values.cast_like(
            lax.reshape(lax.reduce_sum(tiles, summed) if summed else tiles, get_array_type(result).shape), result.aval
        )

    return list(map(join_tiles, results, jaxpr.outvars))
