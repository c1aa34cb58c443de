"""Moves the reads of an array before the operation that updates it, so that the update needs no copy."""

from stagedflow._compiler.tensor.ir import Block, Op, Value, map_blocks
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS

_UPDATES = ("dynamic_update_slice", "scatter")


def _get_updated_operands(op: Op) -> list[Value]:
    return op.operands[:1] if op.name in _UPDATES else op.operands if op.name == "while" else []


def _find_unscheduled_dependencies(user: Op, block: Block, scheduled: dict[Op, None]) -> set[Op]:
    """Return `user`, and its transitive dependencies that are not in `scheduled`."""
    dependencies, worklist = {user}, [user]
    while worklist:
        producers = {block.defining_ops[value] for value in worklist.pop().inputs if value in block.defining_ops}
        unvisited = {op for op in producers if op not in scheduled and op not in dependencies}
        dependencies |= unvisited
        worklist += unvisited
    return dependencies


def schedule_reads_first(block: Block) -> Block:
    scheduled: dict[Op, None] = {}
    original_index = {op: i for i, op in enumerate(block.ops)}
    for op in block.ops:
        # A backward pass initializes hundreds of carries from one array of zeros, so duplicates are skipped.
        buffers = dict.fromkeys(
            value for value in _get_updated_operands(op) if value.size > MAX_REGISTER_ELEMENTS and op not in scheduled
        )
        for user in dict.fromkeys(user for value in buffers for user in block.users[value]):
            if user is None or user in scheduled:
                continue
            if op not in (dependencies := _find_unscheduled_dependencies(user, block, scheduled)):
                scheduled |= dict.fromkeys(sorted(dependencies, key=original_index.__getitem__))
        scheduled[op] = None
    return Block(block.args, [map_blocks(op, schedule_reads_first) for op in scheduled], block.results)
