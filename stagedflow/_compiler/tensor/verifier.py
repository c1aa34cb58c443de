"""The invariants of the tensor IR. A violation is a bug in a pass."""

from collections.abc import Iterable

import numpy as np

from stagedflow._compiler.tensor.ir import Block, Op, Shape, Value
from stagedflow._compiler.tensor.operations import ELEMENTWISE, get_dot_axes


def _require(condition: bool, op: Op, message: str) -> None:
    if not condition:
        raise AssertionError(f"invalid tensor IR: {op.name} {message}")


def _get_types(values: Iterable[Value]) -> list[tuple[Shape, np.dtype]]:
    return [(value.shape, value.dtype) for value in values]


def _verify_dot(op: Op) -> None:
    extents = dict(enumerate(op.results[0].shape))
    for operand, axes in zip(op.operands, get_dot_axes(op), strict=True):
        for axis, extent in zip(axes, operand.shape, strict=True):
            _require(extents.setdefault(axis, extent) == extent, op, f"has two extents for iteration axis {axis}")


def _verify_types(op: Op) -> None:
    result_types = _get_types(op.results)
    if op.name == "while":
        condition, body = op.blocks
        _require(condition.args == body.args, op, "has blocks with different arguments")
        _require(_get_types(condition.results) == [((), np.dtype(bool))], op, "has no scalar predicate")
        carries = (op.operands, body.args, body.results)
        _require(all(_get_types(carry) == result_types for carry in carries), op, "changes the type of its carry")
    elif op.name == "case":
        _require(all(_get_types(block.results) == result_types for block in op.blocks), op, "has unequal branch types")
    elif op.name in ELEMENTWISE:
        _require(all(x.shape in ((), op.results[0].shape) for x in op.operands), op, "has operands of unequal shapes")
    elif op.name in ("materialize", "pack", "dynamic_update_slice", "scatter"):
        _require(_get_types(op.operands[:1]) == result_types[:1], op, "changes the type of its operand")
    elif op.name == "transpose":
        shape = tuple(op.operands[0].shape[axis] for axis in op.attributes["permutation"])
        _require(shape == op.results[0].shape, op, "has a result shape that does not match its permutation")
    elif op.name == "reshape":
        _require(op.operands[0].size == op.results[0].size, op, "changes the element count")
    elif op.name == "dot_general":
        _verify_dot(op)


def _verify_block(block: Block, outer_values: set[Value]) -> None:
    visible = outer_values | set(block.args)
    for op in block.ops:
        _require(visible.issuperset(op.operands), op, "uses a value before its definition")
        _require(visible.isdisjoint(op.results), op, "redefines a value")
        _verify_types(op)
        for nested in op.blocks:
            _verify_block(nested, visible.intersection(nested.captured))
        visible.update(op.results)
    if not visible.issuperset(block.results):
        raise AssertionError("invalid tensor IR: a block yields an undefined value")


def verify_program(program: Block) -> None:
    _verify_block(program, set())
