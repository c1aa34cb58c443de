"""Proposes CPU schedules. These heuristics only limit the search: legality and cost are checked elsewhere."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from stagedflow._compat.jaxprs import Jaxpr, Var
from stagedflow._compiler.codegen.tile import find_varying_along, get_pointer_name
from stagedflow._compiler.frontend import type_legalization
from stagedflow._compiler.kernel import Backend, Kernel, get_buffer_batch_axes, get_buffer_values
from stagedflow._compiler.schedule.schedule import Alias, Grid, Layout, Schedule
from stagedflow._compiler.tensor.ir import Block, Op, Value
from stagedflow._compiler.tensor.operations import ELEMENTWISE, LAPACK_CALL
from stagedflow._compiler.tensor.pipeline import create_split_variant
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS, has_vectorizable_rows
from stagedflow._ir import dataflow
from stagedflow._ir.batched_program import BatchAxes, BatchedProgram
from stagedflow._ir.views import Scan, view

# Several vectors of lanes hide each other's latency, until the registers run out: the code size up to which each fits.
_MAX_CODE_SIZE_BY_VECTOR_COUNT = {4: 500, 2: 1000}
# A larger array is gathered, not copied into another layout. The xs of a scan are read only once.
_MAX_TRANSPOSED_BYTES, _MAX_TRANSPOSED_STACK_BYTES = 4 << 20, 1 << 20
# If a tile accesses each element of an array less often than this, gathers are cheaper than a transposed copy.
_MIN_ACCESSES_FOR_COPY = 0.5
# A smaller operand is not aliased, because XLA copies an aliased one unless it is donated or has no other user.
_MIN_ALIASED_ELEMENTS, _MIN_ALIASED_BATCH_BYTES = 1024, 1 << 20
_MAX_LANE_TILE_ELEMENTS = 128
_MIN_LONG_PROGRAM_OPS = 1000


def find_stacked_buffers(jaxpr: Jaxpr) -> list[bool]:
    """Return whether each input and then each output is the xs or ys of a scan. Under `vmap`, XLA transposes those."""
    stacked: set[Var] = set()
    for eqn in jaxpr.eqns:
        if isinstance(scan := view(eqn), Scan):
            xs = eqn.invars[len(scan.consts) + len(scan.carry) :]
            stacked.update(dataflow.filter_variables([*xs, *eqn.outvars[len(scan.carry) :]]))
    return [dataflow.contains_atom(atom, stacked) for atom in (*jaxpr.invars, *jaxpr.outvars)]


def find_aliases(program: Block, grid: Grid, layouts: Sequence[Layout]) -> Iterator[Alias]:
    """Yield each large operand that only initializes a loop's carry, with the result that is the final carry."""
    for i, arg in enumerate(program.args):
        loop, *other_users = program.users.get(arg, [None])
        if other_users or loop is None or loop.name != "while" or arg not in loop.operands:
            continue
        if (final := loop.results[loop.operands.index(arg)]) not in program.results:
            continue
        result = program.results.index(final)
        # No other batch element may read the part that one overwrites.
        is_private = layouts[i] == layouts[len(program.args) + result] and len(layouts[i].axes) == len(grid.sizes)
        batch_bytes = arg.nbytes * math.prod(grid.sizes)
        if is_private and (
            batch_bytes >= _MIN_ALIASED_BATCH_BYTES if grid.sizes else arg.size >= _MIN_ALIASED_ELEMENTS
        ):
            yield Alias(i, result, is_in_place=grid.width == 1)


def _select_simd_layout(value: Value, batch_axes: BatchAxes, is_stacked: bool, grid: Grid) -> Layout:
    original = Layout.from_array(batch_axes, value.shape)
    if grid.width == 1 or grid.axis not in original.axes:
        return Layout.with_contiguous_rows(batch_axes, value.shape)
    batch_bytes = value.nbytes * math.prod(grid.sizes[axis] for axis in original.axes)
    other_axes = tuple(axis for axis in original.axes if axis != grid.axis)
    # The lanes of a tile are best adjacent, but a few elements may as well be gathered once.
    avoids_copy = value.size <= MAX_REGISTER_ELEMENTS or batch_bytes > (
        _MAX_TRANSPOSED_STACK_BYTES if is_stacked else _MAX_TRANSPOSED_BYTES
    )
    if grid.axis in original.major and avoids_copy:
        is_small_scalar = value.size <= 1 and batch_bytes <= _MAX_TRANSPOSED_BYTES
        return Layout((*other_axes, grid.axis) if is_small_scalar else original.axes)
    return Layout(other_axes, (grid.axis,))


def _create_simd_kernel(source: BatchedProgram, program: Block, backend: Backend, grid: Grid) -> Kernel:
    are_stacked = type_legalization.repeat_for_components(source.jaxpr, find_stacked_buffers(source.jaxpr))
    buffers = zip(get_buffer_values(program), get_buffer_batch_axes(source), are_stacked, strict=True)
    layouts = tuple(_select_simd_layout(*buffer, grid) for buffer in buffers)
    aliases, is_only_tile = tuple(find_aliases(program, grid, layouts)), math.prod(grid.sizes) == 1
    return Kernel(
        source,
        program,
        Schedule(grid, layouts, aliases, max_cpu_threads=backend.target.core_count if is_only_tile else 1),
        backend,
    )


def _remove_copies(kernel: Kernel) -> Kernel | None:
    """Return `kernel` without the copies of large arrays of which it accesses little, if it has any."""
    program, schedule, accessed = kernel.program, kernel.schedule, kernel.statistics.accessed_elements
    grid, layouts, values = schedule.grid, list(schedule.layouts), get_buffer_values(program)
    batch_axes, aliased = get_buffer_batch_axes(kernel.source), set[int]()
    # A backup of overlapping tiles is a copy too.
    carries = [] if grid.has_overlap else list(find_aliases(program, grid, layouts))
    for i, value in enumerate(values):
        is_sparse = accessed[get_pointer_name(i)] < _MIN_ACCESSES_FOR_COPY * value.size * grid.width
        if value.size > MAX_REGISTER_ELEMENTS and layouts[i].minor and is_sparse:
            layouts[i] = Layout.from_array(batch_axes[i], value.shape)
    for alias in carries:
        aliased |= {alias.operand, len(program.args) + alias.result}
    for i in aliased:
        layouts[i] = Layout.from_array(batch_axes[i], values[i].shape)
    aliases = (dataclasses.replace(x, is_in_place=x.operand in aliased) for x in find_aliases(program, grid, layouts))
    uncopied = dataclasses.replace(schedule, layouts=tuple(layouts), aliases=tuple(aliases))
    return None if uncopied == schedule else dataclasses.replace(kernel, schedule=uncopied)


def is_long(program: Block) -> bool:
    """Whether generating one more candidate would add noticeably to the compile time."""
    return sum(1 for _ in program.walk()) >= _MIN_LONG_PROGRAM_OPS


def calls_lapack(program: Block) -> bool:
    return any(op.name == LAPACK_CALL for op in program.walk())


def propose_simd_kernels(source: BatchedProgram, program: Block, backend: Backend) -> Iterator[Kernel]:
    sizes, lane_count = source.sizes, backend.target.vector_bytes // 4
    # A large batch is not transposed, so lanes along any axis but the last are gathered.
    sufficient_length = lane_count * (2 if 4 * math.prod(sizes) > _MAX_TRANSPOSED_BYTES else 16)
    axis = max(range(len(sizes)), key=lambda axis: (min(sizes[axis], sufficient_length), axis), default=0)
    row_length = sizes[axis] if sizes else 1
    create_kernel = lambda width: _create_simd_kernel(source, program, backend, Grid(sizes, axis, width))
    has_rows = any(has_vectorizable_rows(y.shape) for op in program.walk() for y in op.results)
    # The search over a long program ends at its first clear gain, which lanes of batch elements most often have.
    needs_scalar_tiles = row_length == 1 or calls_lapack(program)
    defers_scalar_tiles = has_rows and not needs_scalar_tiles and row_length >= lane_count and is_long(program)
    if needs_scalar_tiles or (has_rows and not defers_scalar_tiles):
        yield create_kernel(1)
    if row_length == 1 and (split := create_split_variant(program)) is not None:
        yield _create_simd_kernel(source, split, backend, Grid(sizes, axis, 1))
    # A tile with large arrays was sized for the cache, and a tile of them in each lane would not fit.
    has_large_tiles = (
        source.is_tiling
        and has_rows
        and get_largest_array_size(op for op in get_loop_body_ops(program) if op.name in ELEMENTWISE)
        > _MAX_LANE_TILE_ELEMENTS
    )
    if row_length == 1 or has_large_tiles:
        yield from map(create_kernel, [1] * defers_scalar_tiles)
        return
    kernel = create_kernel(min(lane_count, row_length))
    # 64-bit numbers would fill one register and part of another, which LLVM handles as scalars.
    if lane_count // 2 < row_length < lane_count:
        has_64_bits = any(x.dtype.itemsize == 8 for x in find_varying_along(program, kernel.schedule.layouts, axis))
        kernel = create_kernel(lane_count // 2) if has_64_bits else kernel
    yield kernel
    yield from map(create_kernel, [1] * defers_scalar_tiles)


def refine_kernel(kernel: Kernel) -> Kernel | None:
    """Return a variant of a proposed `kernel` that its generated code suggests: one with fewer copies, or wider."""
    grid, target = kernel.schedule.grid, kernel.backend.target
    if grid.width == 1:
        return None
    if (uncopied := _remove_copies(kernel)) is not None:
        return uncopied
    # Work on arrays has independent instructions of its own, and more vectors would only take more of the cache.
    max_sizes = {} if kernel.code.scratch_bytes else _MAX_CODE_SIZE_BY_VECTOR_COUNT
    widths = [n * target.vector_bytes // 4 for n, max_size in max_sizes.items() if kernel.code.code_size <= max_size]
    grids = [dataclasses.replace(grid, width=width) for width in widths if width <= grid.row_length]
    # The time of a tile grows about as the square root of its width.
    rank_grid = lambda grid: math.ceil(grid.tile_count / target.core_count) * math.sqrt(grid.width)
    return (
        _create_simd_kernel(kernel.source, kernel.program, kernel.backend, min(grids, key=rank_grid)) if grids else None
    )


def get_loop_body_ops(program: Block) -> list[Op]:
    return [op for loop in program.walk() if loop.name == "while" for op in loop.blocks[1].walk()]


def find_per_element_values(program: Block, layouts: Sequence[Layout], grid: Grid) -> set[Value]:
    """Return the values that vary along every axis of `grid`."""
    varying = [find_varying_along(program, layouts, axis) for axis, size in enumerate(grid.sizes) if size > 1]
    return set.intersection(*varying) if varying else set()


def get_largest_array_size(ops: Iterable[Op]) -> int:
    return max((x.size for op in ops for x in (*op.operands, *op.results)), default=0)
