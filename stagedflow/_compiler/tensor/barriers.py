"""Removes `optimization_barrier` operations, once the rewrites that they block have run.

Code generation and LLVM preserve every value, so a barrier would only prevent in-place updates there.
"""

import dataclasses
from collections.abc import Iterable

from stagedflow._compiler.tensor.ir import Block, Value


def remove_barriers(program: Block) -> Block:
    """Return `program` with each barrier's result replaced by its operand."""
    sources: dict[Value, Value] = {}
    for op in program.walk():
        if op.name == "optimization_barrier":
            sources[op.results[0]] = sources.get(op.operands[0], op.operands[0])

    def substitute(values: Iterable[Value]) -> list[Value]:
        return [sources.get(value, value) for value in values]

    def visit(block: Block) -> Block:
        ops = [
            dataclasses.replace(op, operands=substitute(op.operands), blocks=list(map(visit, op.blocks)))
            for op in block.ops
            if op.name != "optimization_barrier"
        ]
        return Block(block.args, ops, substitute(block.results))

    return visit(program) if sources else program
