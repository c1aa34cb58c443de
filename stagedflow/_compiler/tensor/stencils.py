"""Computes arithmetic on shifted copies of an array without making the copies.

A roll is a concatenation of slices, and the gradient of a slice is a padding. Between its boundaries each is a view.
So the index space is split into boxes, the arithmetic runs on views in each, and one `assemble` joins the results.
"""

import dataclasses
import itertools
import math
import operator

from stagedflow._compiler.tensor.ir import Block, Op, Shape, Value, create_pruned_block, map_blocks

_CHEAP_OPERATIONS = frozenset(
    [
        *("add", "subtract", "multiply", "divide", "fma", "negate", "abs", "maximum", "minimum", "convert", "select"),
        *("and", "or", "xor", "not", "EQ", "NE", "LT", "LE", "GT", "GE"),
    ]
)
# Smaller boxes are mostly edges, and each operation is emitted once for each box.
_MIN_BOX_ELEMENTS, _MAX_OPERATIONS = 100, 500


def _is_shift(op: Op) -> bool:
    """Whether `op` copies contiguous ranges of its operands to constant offsets."""
    if op.name == "pad":
        return not any(op.attributes["interior_padding"])
    return op.name == "concatenate" or (op.name == "slice" and set(op.attributes["strides"]) <= {1})


def _get_operand_origins(shift: Op) -> list[tuple[Value, Shape]]:
    """Return each array operand of `shift`, with the index in the result of its first element."""
    if shift.name == "concatenate":
        (axis,), rank = shift.attributes["dimension"], len(shift.results[0].shape)
        starts = itertools.accumulate((x.shape[axis] for x in shift.operands[:-1]), initial=0)
        origins = (tuple(start * (i == axis) for i in range(rank)) for start in starts)
        return list(zip(shift.operands, origins, strict=True))
    if shift.name == "pad":
        return [(shift.operands[0], shift.attributes["edge_padding_low"])]
    return [(shift.operands[0], tuple(-i for i in shift.attributes["start_indices"]))]


class _StencilSplitter:
    def __init__(self, block: Block) -> None:
        self._block = block
        # The defining operation of each value that is only ever needed box by box.
        self.intermediates: dict[Value, Op] = {}
        # For each axis of an intermediate, the indices at which a box begins or ends.
        self.boundaries: dict[Value, list[set[int]]] = {}
        for op in reversed(block.ops):
            if not op.results or not op.results[0].shape:
                continue
            if self._is_intermediate(op, set(block.users.get(op.results[0], [None]))):
                self.intermediates[op.results[0]] = op

    def _is_intermediate(self, op: Op, users: set[Op | None]) -> bool:
        other_users = [user for user in users if user is None or user.name not in _CHEAP_OPERATIONS]
        if op.name in _CHEAP_OPERATIONS:  # with two users it would be computed twice
            return len(users) == 1 and not other_users
        is_intermediate_shift = lambda user: user and _is_shift(user) and user.results[0] in self.intermediates
        return _is_shift(op) and all(map(is_intermediate_shift, other_users))

    def _is_stored_anyway(self, value: Value) -> bool:
        return len(users := self._block.users.get(value, [])) > 1 and None not in users

    def _collect_expression(self, root: Op) -> list[Op] | None:
        """Return `root` and the intermediate operations on which it depends, or None if they are too many."""
        ops, worklist = {root: None}, [root]
        while worklist and len(ops) <= _MAX_OPERATIONS // 4:
            producers = dict.fromkeys(self.intermediates[x] for x in worklist.pop().operands if x in self.intermediates)
            worklist += [op for op in producers if op not in ops]
            ops |= producers
        return None if worklist else list(ops)

    def _compute_boundaries(self, op: Op) -> list[set[int]]:
        shape = op.results[0].shape
        sources = (
            _get_operand_origins(op) if _is_shift(op) else [(x, (0,) * len(shape)) for x in op.operands if x.shape]
        )
        boundaries = [{0, extent} for extent in shape]
        for source, origin in sources:
            source_boundaries = self.boundaries.get(source) or [{0, extent} for extent in source.shape]
            for axis, indices in enumerate(source_boundaries):
                boundaries[axis].update(origin[axis] + i for i in indices if 0 < origin[axis] + i < shape[axis])
        return boundaries

    def rewrite_op(self, op: Op) -> list[Op]:
        """Return the replacement of `op`. It must be called in program order."""
        if op.results and op.results[0] in self.intermediates:
            self.boundaries[op.results[0]] = self._compute_boundaries(op)
            return [op]
        if op.name not in _CHEAP_OPERATIONS or (expression := self._collect_expression(op)) is None:
            return [op]
        intervals = [list(itertools.pairwise(sorted(indices))) for indices in self._compute_boundaries(op)]
        box_count, result = math.prod(map(len, intervals)), op.results[0]
        # The `assemble` is itself a copy, where the result could have been written in place.
        copy_count = sum(member.name in ("concatenate", "pad") for member in expression)
        saves_copies = copy_count > 1 or (copy_count == 1 and self._is_stored_anyway(result))
        max_box_count = min(result.size // _MIN_BOX_ELEMENTS, _MAX_OPERATIONS // len(expression))
        if not (saves_copies and 1 < box_count <= max_box_count):
            return [op]
        ops: list[Op] = []
        boxes = [(tuple(a for a, _ in box), tuple(b - a for a, b in box)) for box in itertools.product(*intervals)]
        operands = [self._build_box(result, op, origin, shape, ops) for origin, shape in boxes]
        origins = tuple(i for origin, _ in boxes for i in origin)
        return [*ops, Op("assemble", operands, [result], {"origins": origins}, location=op.location)]

    def _build_box(self, value: Value, defining_op: Op | None, origin: Shape, shape: Shape, ops: list[Op]) -> Value:
        """Append to `ops` the computation of a box of `value` that crosses no boundary, and return the box."""
        box = Value(shape, value.dtype)
        build_operand = lambda x, start: self._build_box(x, self.intermediates.get(x), start, shape, ops)
        if defining_op is None:
            ops.append(Op("slice", [value], [box], {"start_indices": origin, "strides": (1,) * len(shape)}))
        elif defining_op.name in _CHEAP_OPERATIONS:
            boxes = {x: build_operand(x, origin) if x.shape else x for x in dict.fromkeys(defining_op.operands)}
            operands = [boxes[x] for x in defining_op.operands]
            ops.append(dataclasses.replace(defining_op, operands=operands, results=[box]))
        else:
            for source, source_origin in _get_operand_origins(defining_op):
                start = tuple(map(operator.sub, origin, source_origin))
                if all(0 <= i < extent for i, extent in zip(start, source.shape, strict=True)):
                    return build_operand(source, start)
            ops.append(Op("broadcast_in_dim", defining_op.operands[1:], [box], {"broadcast_dimensions": ()}))
        return box


def split_stencils(block: Block) -> Block:
    ops = [map_blocks(op, split_stencils) for op in block.ops]
    splitter = _StencilSplitter(Block(block.args, ops, block.results))
    return create_pruned_block(block.args, [new_op for op in ops for new_op in splitter.rewrite_op(op)], block.results)
