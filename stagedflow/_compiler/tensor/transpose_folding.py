"""Folds a `transpose` into the dot or reduction that uses it, or of the dot that it follows.

A floating-point sum is vectorized as if its operands were row-major, so that its order depends only on their shapes.
Without this pass, `matrix.T @ vector` would gather its elements.
"""

import dataclasses

from stagedflow._compiler.tensor.ir import Block, Op, Value, create_pruned_block

# For each operand that may be folded, the attributes that name its axes. Its other axes keep their order.
_AXIS_ATTRIBUTES: dict[str, list[tuple[str, ...]]] = {
    "dot_general": [(f"{side}_batching_dimensions", f"{side}_contracting_dimensions") for side in ("lhs", "rhs")],
    "reduce": [("dimensions",)],
}


def _fold_operand(op: Op, index: int, defining_ops: dict[Value, Op]) -> Op:
    transpose, names = defining_ops.get(op.operands[index]), _AXIS_ATTRIBUTES[op.name][index]
    if transpose is None or transpose.name != "transpose":
        return op
    permutation = transpose.attributes["permutation"]
    attributes = {name: tuple(permutation[axis] for axis in op.attributes.get(name, ())) for name in names}
    free_axes = [axis for axis in permutation if all(axis not in axes for axes in attributes.values())]
    if free_axes != sorted(free_axes):
        return op
    operands = [*op.operands[:index], transpose.operands[0], *op.operands[index + 1 :]]
    folded = dataclasses.replace(op, operands=operands, attributes=op.attributes | attributes)
    return _fold_operand(folded, index, defining_ops)


def _fold_into_dot(transpose: Op, defining_ops: dict[Value, Op]) -> Op:
    """`(a @ b).T` is `b.T @ a.T`. The gradient of `x @ weights` with respect to the weights has this form."""
    dot = defining_ops.get(transpose.operands[0])
    if dot is None or dot.name != "dot_general":
        return transpose
    batch_count = len(dot.attributes.get("lhs_batching_dimensions", ()))
    lhs_end = len(dot.operands[0].shape) - len(dot.attributes.get("lhs_contracting_dimensions", ()))
    swapped = (*range(batch_count), *range(lhs_end, len(dot.results[0].shape)), *range(batch_count, lhs_end))
    if transpose.attributes["permutation"] != swapped:
        return transpose
    sides = {"lhs": "rhs", "rhs": "lhs"}
    attributes = {sides.get(name[:3], name[:3]) + name[3:]: axes for name, axes in dot.attributes.items()}
    return Op("dot_general", dot.operands[::-1], transpose.results, attributes, location=dot.location)


def fold_transposes(block: Block) -> Block:
    ops = []
    for op in block.ops:
        op = _fold_into_dot(op, block.defining_ops) if op.name == "transpose" else op
        if op.name in _AXIS_ATTRIBUTES and len(op.results) == 1:
            for index in range(len(_AXIS_ATTRIBUTES[op.name])):
                op = _fold_operand(op, index, block.defining_ops)
        elif op.blocks:
            op = dataclasses.replace(op, blocks=list(map(fold_transposes, op.blocks)))
        ops.append(op)
    return create_pruned_block(block.args, ops, block.results)
