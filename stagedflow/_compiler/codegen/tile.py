"""The function that runs a program on one tile of batch elements."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from stagedflow._compiler.codegen.arrays import MemRef
from stagedflow._compiler.codegen.emitter import KernelEmitter, LaneState
from stagedflow._compiler.codegen.operations import RULES
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.loops.arithmetic import emit_arithmetic
from stagedflow._compiler.loops.barriers import insert_barriers
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.indices import as_index, create_lane_index, linearize_indices
from stagedflow._compiler.loops.ir import (
    BLOCK_INDEX,
    BOOL,
    FORK_JOIN_POINTER,
    I64,
    SCRATCH_POINTER,
    SHARED_POINTER,
    THREAD_INDEX,
    Buffer,
    Function,
    MemorySpace,
    Module,
    Operand,
    Operands,
    create_constant,
)
from stagedflow._compiler.loops.liveness import count_max_live_registers
from stagedflow._compiler.loops.load_hoisting import hoist_loads
from stagedflow._compiler.loops.locality import CACHE_LINE_BYTES
from stagedflow._compiler.loops.parallelization import parallelize_loops
from stagedflow._compiler.loops.placement import ScratchSizes, move_scratch_to_shared_memory, place_buffers
from stagedflow._compiler.schedule.schedule import Grid, Layout, Schedule
from stagedflow._compiler.target import TargetDescription
from stagedflow._compiler.tensor.ir import Block, Shape, Value, get_row_major_strides
from stagedflow._compiler.tensor.pipeline import specialize_program
from stagedflow._compiler.tensor.uniformity_analysis import find_varying_values

# The index of a tile's row in the grid, and of its first batch element in that row.
_ROW, _COLUMN = Operand("%row", I64), Operand("%column", I64)
# The registers of a GPU thread that are left to the assembler, for addresses and for reordering.
_RESERVED_REGISTERS = 40


@dataclasses.dataclass(frozen=True, eq=False)
class TileCode:
    """`module` defines `@tile(operands..., results..., scratch, row, column)`.

    On a GPU it also takes `shared` after `scratch`, `thread` if a block has several, and a thread group's `block`.

    If `backup_bytes` is not 0, it also defines `@save` and `@restore`, with the same parameters. They copy a tile's
    aliased operands to and from that much scratch memory, since the last tile of a row overlaps the one before it.
    """

    module: Module
    scratch_bytes: int
    backup_bytes: int
    # In machine instructions, approximately.
    code_size: int
    # The CPU threads that share its parallel loops. If there are several, `@tile` takes `slots` after `scratch`.
    thread_count: int
    # For each GPU block. It is not part of `scratch_bytes`.
    shared_memory_bytes: int

    @property
    def function(self) -> Function:
        return self.module.functions["tile"]

    @property
    def global_scratch_bytes(self) -> int:
        return self.scratch_bytes + self.backup_bytes


def get_pointer_name(buffer_index: int) -> str:
    return f"%p{buffer_index}"


def find_varying_along(program: Block, layouts: Sequence[Layout], grid_axis: int) -> set[Value]:
    has_axis = [grid_axis in layout.axes for layout in layouts]
    varying = find_varying_values(program, [x for i, x in enumerate(program.args) if has_axis[i]])
    if any(y in varying and not has_axis[i] for i, y in enumerate(program.results, len(program.args))):
        raise UnsupportedError("an unbatched result is computed from batched values")
    return varying


def _emit_tile_origin(builder: IRBuilder, grid: Grid) -> Operands:
    """Return the coordinates in `grid` of the tile's first batch element."""
    row_shape = tuple(1 if axis == grid.axis else size for axis, size in enumerate(grid.sizes))

    def emit_coordinate(axis: int, stride: int) -> Operand:
        if row_shape[axis] == 1:
            return _COLUMN if axis == grid.axis else create_constant(0, I64)
        return emit_arithmetic(builder, "remainder", emit_arithmetic(builder, "divide", _ROW, stride), row_shape[axis])

    return [emit_coordinate(axis, stride) for axis, stride in enumerate(get_row_major_strides(row_shape))]


def _view_buffer(buffer_index: int, value: Value, schedule: Schedule, origin: Operands, is_writable: bool) -> MemRef:
    """Return the part of an operand or result that belongs to the tile at `origin`."""
    grid, layout = schedule.grid, schedule.layouts[buffer_index]
    shape, element_axes = (
        layout.get_shape(grid, value.shape),
        range(len(grid.sizes), len(grid.sizes) + len(value.shape)),
    )
    strides = dict(zip(layout.arrange(range(len(grid.sizes)), element_axes), get_row_major_strides(shape), strict=True))
    indices = tuple(as_index(origin[i]) + create_lane_index(grid.width if i == grid.axis else 1) for i in layout.axes)
    offset = linearize_indices(indices, tuple(strides[axis] for axis in layout.axes))
    is_varying = grid.width > 1 and grid.axis in layout.axes
    # With the batch in the minor axis, each element of the tile occupies a cache line of its own.
    copies = max(grid.width if is_varying else 1, CACHE_LINE_BYTES // value.dtype.itemsize * bool(layout.minor))
    size = math.prod(shape)
    buffer = Buffer(get_pointer_name(buffer_index), value.dtype, size, 0, is_writable, min(size, value.size * copies))
    return MemRef.with_strides(value.shape, is_varying, buffer, offset, tuple(strides[axis] for axis in element_axes))


def _finish_function(emitter: KernelEmitter, name: str, schedule: Schedule) -> Function:
    pointers = dict.fromkeys(
        [*map(get_pointer_name, range(len(schedule.layouts))), SCRATCH_POINTER], MemorySpace.GLOBAL
    )
    parameters = [_ROW, _COLUMN, *[THREAD_INDEX] * (schedule.block_size > 1)]
    pointers |= {SHARED_POINTER: MemorySpace.SHARED} if emitter.target.has_thread_blocks else {}
    parameters += [BLOCK_INDEX] * (schedule.threads_per_tile > 1)
    return emitter.builder.finish_function(name, pointers, parameters)


def _assign_gpu_memory(emitter: KernelEmitter, function: Function, schedule: Schedule) -> ScratchSizes:
    """Divide a multiprocessor's registers and shared memory among the blocks that should run on it together."""
    target, module, sizes = emitter.target, emitter.builder.module, ScratchSizes(0, emitter.scratch.size_bytes)
    block_count = math.ceil(schedule.grid.tile_count / schedule.tiles_per_block) * schedule.blocks_per_tile
    demand = math.ceil(block_count / target.core_count)
    blocks_per_core = min(demand, max(1, target.threads_per_core // schedule.block_size))
    register_count = target.count_thread_registers(blocks_per_core * schedule.block_size) - _RESERVED_REGISTERS
    count_spare_registers = lambda: register_count - count_max_live_registers(function)
    if module.block_size > 1:
        limits = (
            count_spare_registers(),
            target.shared_memory_bytes // blocks_per_core,
            schedule.max_scratch_bytes // schedule.grid.tile_count,
        )
        sizes = place_buffers(function, module, *limits)
        insert_barriers(function, module.block_count)
    elif sizes.global_bytes <= target.shared_memory_bytes // blocks_per_core:
        sizes = move_scratch_to_shared_memory(function, sizes.global_bytes)
    # With more threads than fit, other warps hide the latency of a load, and need the registers.
    if demand == blocks_per_core or module.block_size > 1:
        hoist_loads(function, count_spare_registers())
    return sizes


def _emit_backup(module: Module, name: str, program: Block, schedule: Schedule, target: TargetDescription) -> int:
    """Emit `@save` or `@restore`, and return the size of the copies."""
    emitter = KernelEmitter(IRBuilder(module), target, RULES, LaneState(schedule.grid.width, set()))
    origin = _emit_tile_origin(emitter.builder, schedule.grid)
    for alias in schedule.aliases:
        value = program.args[alias.operand]
        original = _view_buffer(len(program.args) + alias.result, value, schedule, origin, True)
        copy = emitter.allocate(value.shape, value.dtype, True)
        emitter.emit_copy(*((copy, original) if name == "save" else (original, copy)))
    _finish_function(emitter, name, schedule)
    return emitter.scratch.size_bytes


def _emit_body(emitter: KernelEmitter, program: Block, schedule: Schedule) -> None:
    builder, grid, arity = emitter.builder, schedule.grid, len(program.args)
    origin = _emit_tile_origin(builder, grid)
    views = [_view_buffer(i, x, schedule, origin, i >= arity) for i, x in enumerate((*program.args, *program.results))]
    sources, destinations = views[:arity], views[arity:]
    # A result that is unbatched along some grid axes is written only by the first tile along them.
    missing_axes = [
        tuple(axis for axis, size in enumerate(grid.sizes) if size > 1 and axis not in layout.axes)
        for layout in schedule.layouts[arity:]
    ]
    emitter.destinations = {y: destinations[i] for i, y in enumerate(program.results) if not missing_axes[i]}
    emitter.status = views[-1] if views else None
    # The pointers are `noalias`, so an aliased operand is read through its result's.
    for alias in schedule.aliases:
        read_only = _view_buffer(arity + alias.result, program.args[alias.operand], schedule, origin, False)
        sources[alias.operand] = destinations[alias.result] if alias.is_in_place else read_only
    for value, source in zip(program.args, sources, strict=True):
        emitter[value] = emitter.promote_to_registers(source)
    results = emitter.emit_block(program, program.args)

    def store_results(axes: Shape) -> Operands:
        for i in (i for i, missing in enumerate(missing_axes) if missing == axes):
            emitter.emit_parallel_copy([destinations[i]], [results[i]])
        return []

    for axes in sorted(set(missing_axes)):
        is_first = create_constant(1, BOOL)
        for axis in axes:
            is_first = emit_arithmetic(builder, "and", is_first, emit_arithmetic(builder, "EQ", origin[axis], 0))
        builder.emit_if(is_first, functools.partial(store_results, axes), [], probability=0)


def emit_tile(program: Block, schedule: Schedule, target: TargetDescription) -> TileCode:
    grid, module = schedule.grid, Module(target.vector_bytes, schedule.threads_per_tile, target.indexed_opcodes)
    module.block_count = schedule.blocks_per_tile
    varying_by_axis = [find_varying_along(program, schedule.layouts, axis) for axis in range(len(grid.sizes))]
    lanes = LaneState(grid.width, varying_by_axis[grid.axis] if grid.width > 1 else set())
    emitter = KernelEmitter(IRBuilder(module), target, RULES, lanes, schedule.tiles_per_block)
    emitter.has_cpu_threads, emitter.uses_tensor_cores = schedule.max_cpu_threads > 1, schedule.uses_tensor_cores
    _emit_body(
        emitter, specialize_program(program, lanes.varying, target.vector_bytes, target.register_count), schedule
    )
    function, thread_count = _finish_function(emitter, "tile", schedule), 1
    if emitter.has_cpu_threads:
        thread_count = parallelize_loops(function, schedule.max_cpu_threads, target.vector_bytes)
        function.pointers |= {FORK_JOIN_POINTER: MemorySpace.GLOBAL} if thread_count > 1 else {}
    backup_bytes = 0
    for name in ("save", "restore") if schedule.aliases and grid.has_overlap else ():
        backup_bytes = _emit_backup(module, name, program, schedule, target)
    sizes = ScratchSizes(0, emitter.scratch.size_bytes)
    sizes = _assign_gpu_memory(emitter, function, schedule) if target.has_thread_blocks else sizes
    return TileCode(
        module, sizes.global_bytes, backup_bytes, emitter.builder.code_size, thread_count, sizes.shared_bytes
    )
