"""Finds the values that may differ between batch elements. Uniform values are computed once for each tile."""

import collections
from collections.abc import Iterable, Iterator

from stagedflow._compiler.tensor.ir import Block, Op, Value
from stagedflow._compiler.tensor.storage import fits_in_registers

_Node = Value | Op


def _iterate_dependencies(op: Op) -> Iterator[tuple[_Node, _Node]]:
    if op.name == "while":
        condition, body = op.blocks
        (predicate,) = condition.results
        for initial, arg, updated, result in zip(op.operands, body.args, body.results, op.results, strict=True):
            yield from ((initial, arg), (updated, arg), (arg, result), (predicate, result))
            # A counter is uniform among the active lanes. In memory, there is no second copy for the inactive ones.
            if not fits_in_registers(arg.shape, can_vectorize_rows=True):
                yield predicate, arg
    elif op.name == "case":
        for i, result in enumerate(op.results):
            yield from ((source, result) for source in (op.operands[0], *(block.results[i] for block in op.blocks)))
    else:
        yield from ((value, op) for value in op.inputs)
        yield from ((op, value) for value in op.results)


def find_varying_values(program: Block, varying_args: Iterable[Value]) -> set[Value]:
    worklist: list[_Node] = list(varying_args)
    dependents = collections.defaultdict(list)
    for op in program.walk() if worklist else ():
        for source, dependent in _iterate_dependencies(op):
            dependents[source].append(dependent)
    reached = set(worklist)
    while worklist:
        unvisited = set(dependents[worklist.pop()]) - reached
        reached |= unvisited
        worklist += unvisited
    return {value for value in reached if isinstance(value, Value)}
