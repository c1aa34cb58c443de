"""Estimates the bytes that miss each cache, from the footprints of loop nests.

If one iteration of a loop fits in a cache, then the whole loop fetches each byte of its footprint once. Otherwise each
iteration fetches its bytes again.
"""

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from stagedflow._compiler.loops.ir import (
    Access,
    Buffer,
    For,
    Function,
    If,
    Instruction,
    Statement,
    While,
    get_children,
    get_sequential_trip_count,
)
from stagedflow._compiler.loops.statistics import RARE_PROBABILITY, find_counters

CACHE_LINE_BYTES = 64
# A set of loops is a bit mask, with a bit for each depth of nesting. A data-dependent index may change in any loop.
_DATA_DEPENDENT = -1


class _Region(NamedTuple):
    """The part of a buffer that one access touches. `terms` has the loops and the stride in bytes of each term."""

    buffer: Buffer
    size_bytes: float
    terms: tuple[tuple[int, int], ...]

    def repeat(self, loop_mask: int, trip_count: float) -> "_Region":
        strides = [CACHE_LINE_BYTES if mask == _DATA_DEPENDENT else n for mask, n in self.terms if mask & loop_mask]
        growth = min(1, sum(strides) / CACHE_LINE_BYTES) * max(0, trip_count - 1)
        return self._replace(size_bytes=self.size_bytes * (1 + growth))


_Regions = dict[Hashable, _Region]


def _count_footprint_bytes(regions: Iterable[_Region], tile_count: float = 1) -> float:
    """Buffers at one offset of the scratch memory count once."""
    touched = collections.defaultdict[Buffer, float](float)
    for region in regions:
        touched[region.buffer] += region.size_bytes
    footprints = collections.defaultdict[tuple[str, int], float](float)
    for buffer, size_bytes in touched.items():
        in_tile = min(size_bytes, (buffer.tile_size or buffer.size) * buffer.dtype.itemsize)
        in_all_tiles = min(in_tile * tile_count, buffer.size * buffer.dtype.itemsize) if buffer.tile_size else in_tile
        footprints[buffer.base, buffer.offset_bytes] = max(footprints[buffer.base, buffer.offset_bytes], in_all_tiles)
    return sum(footprints.values())


class _Analysis:
    def __init__(self, capacities: Sequence[int], parameters: Iterable[str]) -> None:
        self._capacities = capacities
        # The loops in which each affine integer changes.
        self._loop_masks = dict.fromkeys(parameters, 0)

    def _add_region(self, access: Access, regions: _Regions) -> None:
        buffer, index, itemsize = access.buffer, access.index, access.buffer.dtype.itemsize
        terms = tuple((self._loop_masks.get(x.name, _DATA_DEPENDENT), abs(n) * itemsize) for x, n in index.terms)
        is_gather = any(x.width > 1 for x, _ in index.terms)
        lane_bytes = CACHE_LINE_BYTES if is_gather else min(CACHE_LINE_BYTES, abs(index.lane_stride) * itemsize)
        key = buffer, index.terms, index.constant * itemsize // CACHE_LINE_BYTES
        regions[key] = _Region(buffer, max(CACHE_LINE_BYTES, lane_bytes * index.width), terms)

    def _propagate_loop_masks(self, instruction: Instruction) -> None:
        if len(instruction.results) == 1 and instruction.results[0].dtype.kind in "iub":
            mask = 0
            for x in instruction.operands:
                mask |= self._loop_masks.get(x.name, _DATA_DEPENDENT) if x.constant is None else 0
            self._loop_masks[instruction.results[0].name] = mask

    def _analyze_loop(self, loop: For | While, depth: int) -> tuple[_Regions, list[float]]:
        counters = [*find_counters(loop), *([loop.induction_variable.name] if isinstance(loop, For) else [])]
        self._loop_masks |= dict.fromkeys(counters, 1 << depth)
        trip_count = get_sequential_trip_count(loop)
        regions, misses = self.analyze_statements(get_children(loop), depth + 1)
        repeated = {key: region.repeat(1 << depth, trip_count) for key, region in regions.items()}
        step_bytes, total_bytes = _count_footprint_bytes(regions.values()), _count_footprint_bytes(repeated.values())
        levels = zip(self._capacities, misses, strict=True)
        return repeated, [total_bytes if step_bytes <= capacity else trip_count * n for capacity, n in levels]

    def analyze_statements(self, statements: Iterable[Statement], depth: int) -> tuple[_Regions, list[float]]:
        """Return what `statements` touch, and the bytes that miss each cache from a cold start."""
        direct: _Regions = {}
        nested: list[tuple[_Regions, list[float]]] = []
        for statement in statements:
            if isinstance(statement, For | While):
                nested.append(self._analyze_loop(statement, depth))
            elif isinstance(statement, If):
                if statement.probability > RARE_PROBABILITY:
                    regions, misses = self.analyze_statements(statement.body, depth)
                    nested.append((regions, [statement.probability * n for n in misses]))
            elif isinstance(statement.attribute, Access):
                if statement.opcode != "prefetch":
                    self._add_region(statement.attribute, direct)
            else:
                self._propagate_loop_masks(statement)
        direct_bytes = _count_footprint_bytes(direct.values())
        misses = [direct_bytes + sum(counts[level] for _, counts in nested) for level in range(len(self._capacities))]
        return {key: region for regions, _ in nested for key, region in regions.items()} | direct, misses


def estimate_missed_bytes(function: Function, tile_count: float, capacities: Sequence[int]) -> list[float]:
    """Return the bytes that miss a cache of each capacity when `function` runs on `tile_count` tiles in turn.

    Data that fits in a cache altogether is taken to be there already.
    """
    regions, misses = _Analysis(capacities, (x.name for x in function.parameters)).analyze_statements(function.body, 0)
    tile_bytes, total_bytes = (_count_footprint_bytes(regions.values(), count) for count in (1, tile_count))
    return [
        0 if total_bytes <= capacity else total_bytes if tile_bytes <= capacity else tile_count * missed
        for capacity, missed in zip(capacities, misses, strict=True)
    ]
