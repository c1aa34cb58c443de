"""The candidate tilings for a target."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Var
from stagedflow._compiler.target import TargetDescription
from stagedflow._cost.cpu import CpuCostModel
from stagedflow._cost.cuda import CudaCostModel
from stagedflow._cost.model import CostModel
from stagedflow._cost.trip_counts import estimate_trip_count
from stagedflow._ir import array_sizes, dataflow, traits
from stagedflow._ir.graph import get_def_use_graph
from stagedflow._ir.lists import filter_list
from stagedflow._ir.trait_table import Kind
from stagedflow._ir.views import Scan, While, view
from stagedflow._passes.batch_axes.inference import BatchAxis
from stagedflow._passes.batch_axes.tiling import Tiling

# The search is over the divisors of the largest axes.
_MAX_SPLIT_AXES, _MAX_TILE_SIZE = 3, 4096
# The partial sums of all tiles may take this many bytes, or this fraction of the loop's operands and results.
_MAX_PARTIAL_SUM_BYTES, _MAX_PARTIAL_SUM_FRACTION = 8 << 20, 1 / 32
# A few arrays of this many elements fit in a core's first-level cache.
_MAX_CACHED_ELEMENTS = 2048
# It is independent of the core count, which would otherwise determine the order of the partial sums.
_MIN_TILE_COUNT = 8
# More tiles than this do not justify more partial sums.
_SUFFICIENT_TILE_COUNT = 1024
_MIN_WORK_FRACTION = 0.75
_MIN_BLOCK_UTILIZATION, _MIN_TILES_PER_BLOCK = 0.75, 3
# SIMD lanes compute uniform values only once, and a GPU has idle threads.
_MAX_REDUNDANCY, _MAX_SIMD_REDUNDANCY = 1.25, 4


def _find_divisors(size: int) -> list[int]:
    return [*(n for n in range(1, min(size, _MAX_TILE_SIZE + 1)) if size % n == 0), size]


@dataclasses.dataclass(frozen=True)
class _Candidate:
    tiling: Tiling
    tile_count: int
    # The largest array that a step of one tile computes.
    tile_shape: tuple[int, ...]
    partial_sum_bytes: int
    # The work of all tiles over that of the whole. Each tile repeats the operations that lack one of its axes.
    redundancy: float


def iterate_operations(eqns: Sequence[Eqn], trip_count: float = 1) -> Iterator[tuple[Eqn, float]]:
    for eqn in eqns:
        if (operation := view(eqn)) is None:
            yield eqn, trip_count
        for body in operation.bodies if operation else ():
            yield from iterate_operations(body.eqns, trip_count * estimate_trip_count(eqn))


def _iterate_divisible_operations(
    eqns: Sequence[Eqn], axes: Sequence[BatchAxis], trip_count: float = 1, is_mapped: tuple[bool, ...] | None = None
) -> Iterator[tuple[Eqn, float, tuple[bool, ...]]]:
    """Also yield whether each of `axes` divides the operation, as that of an enclosing map does."""
    is_mapped = is_mapped or (False,) * len(axes)
    for eqn in eqns:
        if (operation := view(eqn)) is None:
            yield (
                eqn,
                trip_count,
                tuple(flag or _has_axis(eqn, axis) for flag, axis in zip(is_mapped, axes, strict=True)),
            )
            continue
        mapped = eqn.outvars[0] if isinstance(operation, Scan) and not operation.carry and eqn.outvars else None
        flags = tuple(
            flag or (mapped is not None and axis.axes.get(mapped) == 0)
            for flag, axis in zip(is_mapped, axes, strict=True)
        )
        for body in operation.bodies:
            yield from _iterate_divisible_operations(body.eqns, axes, trip_count * estimate_trip_count(eqn), flags)


def _has_axis(eqn: Eqn, axis: BatchAxis) -> bool:
    return not axis.axes.keys().isdisjoint(dataflow.filter_variables([*eqn.invars, *eqn.outvars]))


def _divides_most_work(eqns: Sequence[Eqn], axis: BatchAxis, model: CostModel) -> bool:
    seconds_by_has_axis = {False: 0.0, True: 0.0}
    for eqn, trip_count, (has_axis,) in _iterate_divisible_operations(eqns, [axis]):
        seconds_by_has_axis[has_axis] += trip_count * model.estimate_equation_seconds(eqn)
    return seconds_by_has_axis[True] > _MIN_WORK_FRACTION * sum(seconds_by_has_axis.values())


def _is_profitable_to_split(jaxpr: Jaxpr, axis: BatchAxis, model: CostModel) -> bool:
    """An axis that only an accumulator of dots has, such as a weight's gradient, is faster as one large dot."""
    loop = view(jaxpr.eqns[0])
    assert isinstance(loop, Scan | While)
    graph, (_, carry, _), (next_carry, _) = get_def_use_graph(loop.body), loop.inputs, loop.outputs
    is_accumulator = [bool(graph.find_additions(var, i)) for i, var in enumerate(carry)]
    addend_eqns = dataflow.slice_backward(
        loop.body, [y for y in filter_list(next_carry, is_accumulator) if dataflow.contains_atom(y, axis.axes)]
    )
    recurrence = dataflow.slice_backward(loop.body, filter_list(next_carry, is_accumulator, False))
    accumulates_dots = any(traits.get_kind(eqn) is Kind.DOT for eqn in addend_eqns)
    return _divides_most_work(jaxpr.eqns, axis, model) and (
        not accumulates_dots or _divides_most_work(recurrence, axis, model)
    )


def _iterate_candidates(jaxpr: Jaxpr, axes: Sequence[BatchAxis], model: CostModel) -> Iterator[_Candidate]:
    seconds_by_axes = collections.defaultdict[tuple[bool, ...], float](float)
    arrays: dict[Hashable, Var] = {}
    for eqn, trip_count, has_axes in _iterate_divisible_operations(jaxpr.eqns, axes):
        seconds_by_axes[has_axes] += trip_count * model.estimate_equation_seconds(eqn)
        result_axes = ((y, tuple(axis.axes.get(y) for axis in axes)) for y in eqn.outvars)
        arrays |= {(get_array_type(y).shape, indices): y for y, indices in result_axes if set(indices) != {None}}
    sums = [y for y in dataflow.filter_variables(jaxpr.outvars) if any(y in axis.partial_sums for axis in axes)]
    for sizes in itertools.product(*(_find_divisors(axis.size) for axis in axes)):
        tiling = Tiling({axis: size for axis, size in zip(axes, sizes, strict=True) if size < axis.size})
        counts = [axis.size // size for axis, size in zip(axes, sizes, strict=True)]
        count_copies = lambda y: math.prod(tiling.counts[level] for level in tiling.find_summed_levels(y))
        tiled_seconds = sum(
            seconds * math.prod(filter_list(counts, has_axes, False)) for has_axes, seconds in seconds_by_axes.items()
        )
        yield _Candidate(
            tiling,
            math.prod(counts),
            max(map(tiling.get_tile_shape, arrays.values()), key=math.prod, default=()),
            sum((count_copies(y) - 1) * array_sizes.count_bytes(y.aval) for y in sums),
            tiled_seconds / (sum(seconds_by_axes.values()) or 1),
        )


def _rank_for_simd(candidate: _Candidate) -> tuple[int, ...]:
    summed_axis_count = sum(bool(axis.partial_sums) for axis in candidate.tiling.tile_sizes)
    return min(candidate.tile_count, _SUFFICIENT_TILE_COUNT), -summed_axis_count, candidate.tile_count


def _rank_for_cache(candidate: _Candidate) -> tuple[int, ...]:
    """The largest tile that fits and leaves enough tiles, with the longest rows."""
    size = math.prod(candidate.tile_shape)
    is_feasible = size <= _MAX_CACHED_ELEMENTS and candidate.tile_count >= _MIN_TILE_COUNT
    return is_feasible, size if is_feasible else candidate.tile_count, *candidate.tile_shape[::-1]


def _rank_for_blocks(core_count: int, candidate: _Candidate) -> tuple[int, ...]:
    """The largest tile that leaves nearly every multiprocessor one. Its rows share the loads of a dot's weights."""
    return _MIN_BLOCK_UTILIZATION * core_count <= candidate.tile_count, -candidate.tile_count


def propose_tilings(jaxpr: Jaxpr, batch_axes: Sequence[BatchAxis], target: TargetDescription) -> list[Tiling]:
    """A fine tiling, whose tiles suit SIMD lanes or GPU threads, and one whose tiles fill a cache or a thread block."""
    is_cpu = not target.has_thread_blocks
    model = CpuCostModel() if is_cpu else CudaCostModel()
    axes = [axis for axis in batch_axes if _is_profitable_to_split(jaxpr, axis, model)]
    axes = sorted(axes, key=lambda axis: -axis.size)[:_MAX_SPLIT_AXES]
    # Neighbors along the grid's last axis should be neighbors in memory.
    largest_first = sorted(
        dataflow.filter_variables([*jaxpr.invars, *jaxpr.outvars]), key=lambda x: -array_sizes.count_elements(x.aval)
    )
    axes.sort(
        key=lambda axis: next((axis.axes[x] - get_array_type(x).ndim for x in largest_first if x in axis.axes), 0)
    )
    budget = max(_MAX_PARTIAL_SUM_BYTES, _MAX_PARTIAL_SUM_FRACTION * array_sizes.count_total_bytes(largest_first))
    candidates = [
        candidate
        for candidate in _iterate_candidates(jaxpr, axes, model)
        if candidate.tile_count > 1 and candidate.partial_sum_bytes <= budget
    ]
    searches: list[tuple[Callable[[_Candidate], tuple[int, ...]], float]] = [(_rank_for_simd, _MAX_SIMD_REDUNDANCY)]
    if is_cpu:
        searches.append((_rank_for_cache, _MAX_REDUNDANCY))
    elif any(traits.get_kind(eqn) is Kind.DOT for eqn, _ in iterate_operations(jaxpr.eqns)) and any(
        candidate.tile_count >= _MIN_TILES_PER_BLOCK * target.core_count for candidate in candidates
    ):
        searches.append((functools.partial(_rank_for_blocks, target.core_count), _MAX_REDUNDANCY))
    best = (
        max((candidate for candidate in candidates if candidate.redundancy <= limit), key=rank, default=None)
        for rank, limit in searches
    )
    tilings = [candidate.tiling for candidate in best if candidate is not None]
    return tilings[:1] if len(tilings) == 2 and tilings[0] == tilings[1] else tilings
