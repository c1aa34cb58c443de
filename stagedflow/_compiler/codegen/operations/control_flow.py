"""Loops and branches. A varying predicate becomes a mask, and the code runs while any lane is active."""

import itertools
from collections.abc import Iterable, Sequence

from stagedflow._compiler.codegen.arrays import Array, MemRef, RegisterArray
from stagedflow._compiler.codegen.emitter import KernelEmitter, Rule
from stagedflow._compiler.codegen.subroutines import emit_subroutine_call
from stagedflow._compiler.loops.arithmetic import emit_arithmetic
from stagedflow._compiler.loops.builder import ContinueIf, IRBuilder
from stagedflow._compiler.loops.conversions import emit_convert, emit_select, get_bits_dtype
from stagedflow._compiler.loops.ir import BOOL, Operand, Operands, create_constant
from stagedflow._compiler.loops.statistics import RARE_PROBABILITY
from stagedflow._compiler.tensor.ir import Block, Op, Value
from stagedflow._compiler.tensor.operations import ARITHMETIC
from stagedflow._cost.trip_counts import estimate_dynamic_trip_count

# A branch of at most this many elementwise instructions costs less than the jump around it.
_MAX_SPECULATED_INSTRUCTIONS = 12


def _get_width(emitter: KernelEmitter, value: Value) -> int:
    return emitter.lanes.width if value in emitter.lanes.varying else 1


def _is_in_registers(emitter: KernelEmitter, value: Value) -> bool:
    return emitter.fits_in_registers(value.shape, value in emitter.lanes.varying)


def _partition_by_storage(emitter: KernelEmitter, values: Sequence[Value]) -> tuple[list[int], list[int]]:
    """Return the indices of the `values` that are passed in registers, and of those that are passed in memory."""
    flags = [_is_in_registers(emitter, value) for value in values]
    return [i for i, flag in enumerate(flags) if flag], [i for i, flag in enumerate(flags) if not flag]


def _flatten_arrays(emitter: KernelEmitter, arrays: Iterable[Array]) -> Operands:
    return [x for array in arrays for x in array.read_all(emitter.builder)]


def _get_element_widths(emitter: KernelEmitter, values: Iterable[Value]) -> list[int]:
    return [width for value in values for width in [_get_width(emitter, value)] * value.size]


def _unflatten_arrays(
    emitter: KernelEmitter, values: Sequence[Value], elements: Operands, buffers: Iterable[MemRef]
) -> list[Array]:
    """Return an array for each of `values`, from the next `elements` or the next of `buffers`."""
    remaining_elements, remaining_buffers = iter(elements), iter(buffers)
    return [
        RegisterArray.create(value, list(itertools.islice(remaining_elements, value.size)))
        if _is_in_registers(emitter, value)
        else next(remaining_buffers).create_next_version()
        for value in values
    ]


def _find_constant_trip_count(emitter: KernelEmitter, loop: Op) -> int | None:
    """Return the trip count of a loop that compares a counter, which starts at a constant, with a constant."""
    condition = loop.blocks[0]
    comparison = condition.defining_ops.get(condition.results[0])
    if comparison is None or comparison.name != "LT" or comparison.operands[0] not in condition.args:
        return None
    (counter, limit), limit_op = comparison.operands, condition.defining_ops.get(comparison.operands[1])
    start = emitter.read_scalar(loop.operands[condition.args.index(counter)]).constant
    literal_limit = limit_op.constant if limit_op else None
    stop = emitter.read_scalar(limit).constant if limit in condition.captured else literal_limit
    return None if start is None or stop is None or counter.dtype.kind not in "iu" else max(0, int(stop) - int(start))


def _keep_inactive_lanes(builder: IRBuilder, mask: Operand, updated: Operand, previous: Operand) -> Operand:
    return emit_select(builder, mask, updated, previous) if previous.width > 1 else updated


def _emit_while(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    builder, lanes, (condition, body) = emitter.builder, emitter.lanes, op.blocks
    trip_count: float | None = _find_constant_trip_count(emitter, op)
    if trip_count is None:
        trip_count = estimate_dynamic_trip_count(_get_width(emitter, condition.results[0]))
    in_registers, in_memory = _partition_by_storage(emitter, body.args)
    elements = _flatten_arrays(emitter, (emitter[op.operands[i]] for i in in_registers))
    buffers = [
        emitter.get_writable_buffer(op, op.operands[i], op.results[i], body.args[i] in lanes.varying) for i in in_memory
    ]
    arg_widths = _get_element_widths(emitter, (body.args[i] for i in in_registers))
    result_widths = _get_element_widths(emitter, (op.results[i] for i in in_registers))
    # A carry that is uniform among the active lanes has a second, varying copy with each lane's exit value.
    duplicated = [i for i, width in enumerate(arg_widths) if width != result_widths[i]]
    initial = list(map(builder.emit_splat, elements, arg_widths))
    initial += [builder.emit_splat(elements[i], result_widths[i]) for i in duplicated]
    if is_masked := _get_width(emitter, condition.results[0]) > 1:
        initial.append(lanes.mask or create_constant(1, BOOL, lanes.width))

    def emit_iteration(state: Operands, continue_if: ContinueIf) -> Operands:
        for value, array in zip(body.args, _unflatten_arrays(emitter, body.args, state, buffers), strict=True):
            emitter[value] = array
        with emitter.use_mask(state[-1] if is_masked else lanes.mask):
            predicate = emitter.emit_block(condition, ())[0].read(builder, ())
        if is_masked:
            predicate = builder.emit_splat(emit_arithmetic(builder, "and", state[-1], predicate), lanes.width)
        continue_if(builder.emit_any_lane(predicate))
        with emitter.use_mask(predicate if is_masked else lanes.mask):
            results = emitter.emit_block(body, body.args)
            updated = _flatten_arrays(emitter, (results[i] for i in in_registers))
            emitter.emit_parallel_copy(buffers, [results[i] for i in in_memory])
        if not is_masked:
            return updated
        pairs = zip([*updated, *(updated[i] for i in duplicated)], state[:-1], strict=True)
        return [*(_keep_inactive_lanes(builder, predicate, x, previous) for x, previous in pairs), predicate]

    final = builder.emit_while(initial, emit_iteration, trip_count)
    for copy_index, i in enumerate(duplicated, len(elements)):
        final[i] = final[copy_index]
    return _unflatten_arrays(emitter, body.args, final, buffers)


def _trace_updates(block: Block, value: Value) -> Value:
    """Return the value of which `value` is an in-place update, following the chain to the start of `block`."""
    while (op := block.defining_ops.get(value)) is not None:
        if op.name in ("dynamic_update_slice", "scatter", "while"):
            value = op.operands[op.results.index(value)]
        elif op.name == "case" and (sources := _find_updated_values(op, op.results.index(value))):
            value = sources[0]
        else:
            break
    return value


def _find_updated_values(case: Op, result_index: int) -> list[Value]:
    """Return the captured values that some branch yields, or updates in place, as one result."""
    sources = ((block, _trace_updates(block, block.results[result_index])) for block in case.blocks)
    return [source for block, source in sources if source not in block.defining_ops]


def _is_cheap_to_speculate(block: Block) -> bool:
    ops = [op for op in block.ops if op.name not in ("constant", "broadcast_in_dim", "reshape", "convert")]
    are_cheap = all(op.name in ARITHMETIC and op.name not in ("divide", "remainder", "sqrt") for op in ops)
    return are_cheap and sum(op.results[0].size for op in ops) <= _MAX_SPECULATED_INSTRUCTIONS


def _emit_outlined_branch(emitter: KernelEmitter, block: Block, name: str) -> list[Array]:
    scalars = [value for value in block.captured if not value.shape]

    def emit_body(callee: KernelEmitter, parameters: Operands) -> Operands:
        captured = {value: emitter[value] for value in block.captured}
        captured |= zip(scalars, map(RegisterArray.from_scalar, parameters), strict=True)
        with callee.use_mask(None):
            return callee.emit_scalar_block(block, [], captured)

    args = [emitter.builder.emit_splat(emitter.read_scalar(value), _get_width(emitter, value)) for value in scalars]
    return list(map(RegisterArray.from_scalar, emit_subroutine_call(emitter, name, args, emit_body)))


def _restrict_to_active_lanes(emitter: KernelEmitter, mask: Operand) -> Operand:
    return mask if emitter.lanes.mask is None else emit_arithmetic(emitter.builder, "and", mask, emitter.lanes.mask)


def _allocate_case_results(emitter: KernelEmitter, op: Op, result_indices: Sequence[int]) -> list[MemRef]:
    buffers: list[MemRef] = []
    for i in result_indices:
        result, is_varying = op.results[i], op.results[i] in emitter.lanes.varying
        reusable = (emitter.try_reuse_buffer(op, value, is_varying) for value in _find_updated_values(op, i))
        unclaimed = (x for x in reusable if x is not None and all(x.buffer is not other.buffer for other in buffers))
        buffers.append(next(unclaimed, None) or emitter.allocate(result.shape, result.dtype, is_varying))
    return buffers


def _emit_case(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    builder, index = emitter.builder, emitter.read_scalar(op.operands[0])
    index, is_masked = emit_convert(builder, index, get_bits_dtype(index.dtype)), index.width > 1
    in_registers, in_memory = _partition_by_storage(emitter, op.results)
    buffers = _allocate_case_results(emitter, op, in_memory)
    # A lane runs one branch, so each branch may overwrite its own lanes of what is dead afterwards.
    owned = {
        x: emitter[x] for x in op.inputs if emitter.is_last_use(op, x) and (emitter[x].is_varying or not is_masked)
    }
    emitter.scratch.pin(buffer for array in owned.values() for buffer in array.reads.buffers)
    widths = _get_element_widths(emitter, (op.results[i] for i in in_registers))
    dtypes = [op.results[i].dtype for i in in_registers for _ in range(op.results[i].size)]
    merged = [create_constant(0, dtype, width) for dtype, width in zip(dtypes, widths, strict=True)]

    for branch_index, block in enumerate(op.blocks):
        is_taken = emit_arithmetic(builder, "GE" if block is op.blocks[-1] else "EQ", index, branch_index)
        is_taken = _restrict_to_active_lanes(emitter, is_taken) if is_masked else is_taken

        def emit_branch() -> Operands:
            for value, array in owned.items():
                emitter[value] = array
            with emitter.scratch.enter_pin_scope(), emitter.use_mask(is_taken if is_masked else emitter.lanes.mask):
                name = block.subroutine_name
                results = _emit_outlined_branch(emitter, block, name) if name else emitter.emit_block(block, owned)
                elements = _flatten_arrays(emitter, (results[i] for i in in_registers))
                emitter.emit_parallel_copy(buffers, [results[i] for i in in_memory])
            if branch_index == 0:
                return elements
            return [emit_select(builder, is_taken, x, other) for x, other in zip(elements, merged, strict=True)]

        if not in_memory and _is_cheap_to_speculate(block):
            merged = list(map(builder.emit_splat, emit_branch(), widths))
        else:
            is_rare = emitter.in_math_function or any(nested.name == "fail" for nested in block.ops)
            probability = RARE_PROBABILITY if is_rare else 1 if is_masked else 1 / len(op.blocks)
            merged = builder.emit_if(builder.emit_any_lane(is_taken), emit_branch, merged, probability)
    return _unflatten_arrays(emitter, op.results, merged, buffers)


def _emit_fail(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    builder, status = emitter.builder, emitter.read_scalar(op.operands[0])
    mask, success = emitter.lanes.mask or create_constant(1, BOOL), create_constant(0, status.dtype)
    assert emitter.status is not None
    emitter.status.write(builder, (), emit_select(builder, mask, status, success))
    builder.emit_return()
    return [RegisterArray.from_scalar(success)]


RULES: dict[str, Rule] = {"while": _emit_while, "case": _emit_case, "fail": _emit_fail}
