"""A schedule is data: how batch elements map to SIMD lanes and threads, and where each buffer lives."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar

from stagedflow._compiler.tensor.ir import Shape, find_minor_axis
from stagedflow._ir.batched_program import BatchAxes, locate_axes

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Grid:
    """The batch, with an axis for each `vmap`. A tile is `width` elements along `axis`; the other axes number rows."""

    sizes: Shape
    axis: int
    width: int

    @property
    def row_length(self) -> int:
        return self.sizes[self.axis] if self.sizes else 1

    @property
    def row_count(self) -> int:
        return math.prod(self.sizes) // self.row_length

    @property
    def tile_count(self) -> int:
        return self.row_count * math.ceil(self.row_length / self.width)

    @property
    def whole_tile_count(self) -> int:
        return self.row_count * (self.row_length // self.width)

    @property
    def has_overlap(self) -> bool:
        """Whether the last tile of a row repeats some batch elements of the tile before it."""
        return self.row_length % self.width > 0


@dataclasses.dataclass(frozen=True)
class Layout:
    """The grid axes of an operand or result that are `major` and `minor` to the axes of one batch element.

    `interleaved` has each other grid axis, with the index of the element's axis that it precedes.
    """

    major: Shape = ()
    minor: Shape = ()
    interleaved: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_array(cls, batch_axes: BatchAxes, shape: Shape) -> Layout:
        """Return the layout that the array already has in XLA."""
        batch_positions, element_positions = locate_axes(batch_axes, len(shape))
        ordered = sorted((position, axis) for axis, position in enumerate(batch_positions) if position is not None)
        preceding = [(axis, sum(i < position for i in element_positions)) for position, axis in ordered]
        return cls(
            tuple(axis for axis, i in preceding if i == 0),
            tuple(axis for axis, i in preceding if i == len(shape) > 0),
            tuple((axis, i) for axis, i in preceding if 0 < i < len(shape)),
        )

    @classmethod
    def with_contiguous_rows(cls, batch_axes: BatchAxes, shape: Shape) -> Layout:
        """For threads or vectors along an element's rows. XLA transposes the array only if those are strided."""
        layout = cls.from_array(batch_axes, shape)
        is_strided = layout.minor or any(i > (find_minor_axis(shape) or 0) for _, i in layout.interleaved)
        return cls(layout.axes) if is_strided else layout

    @property
    def axes(self) -> Shape:
        return (*self.major, *(axis for axis, _ in self.interleaved), *self.minor)

    def arrange(self, batch_items: Sequence[T], element_items: Sequence[T]) -> list[T]:
        """Return an item for each axis of the whole array, given one for each grid axis and each element axis."""
        items = [batch_items[axis] for axis in self.major]
        for i, item in enumerate(element_items):
            items += [*(batch_items[axis] for axis, following in self.interleaved if following == i), item]
        return [*items, *(batch_items[axis] for axis in self.minor)]

    def get_shape(self, grid: Grid, element_shape: Shape) -> Shape:
        return tuple(self.arrange(grid.sizes, element_shape))


@dataclasses.dataclass(frozen=True)
class Alias:
    """An operand and a result that share a buffer. A loop updates it there if `is_in_place`, and else in a copy."""

    operand: int
    result: int
    is_in_place: bool = True


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`layouts` are those of the program's arguments, followed by those of its results."""

    grid: Grid
    layouts: tuple[Layout, ...]
    aliases: tuple[Alias, ...] = ()
    # On a GPU, either the threads of a block run one tile together, or each runs a tile of its own.
    threads_per_tile: int = 1
    tiles_per_block: int = 1
    # Bounds on the number of thread groups, and on the global scratch memory of them all. Each loops over its tiles.
    max_group_count: int = 1
    max_scratch_bytes: int = 0
    # On a CPU, up to this many threads share the parallel loops of a grid's only tile.
    max_cpu_threads: int = 1
    # A thread group has this many blocks of `threads_per_tile`. Several are a cluster, or else the whole launch.
    blocks_per_tile: int = 1
    is_cluster: bool = False
    uses_tensor_cores: bool = False

    @property
    def block_size(self) -> int:
        return self.threads_per_tile * self.tiles_per_block
