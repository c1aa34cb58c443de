"""Decides which values are stored, by inserting `materialize` operations. All others are fused into their users."""

import collections
import dataclasses
import math
from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

from stagedflow._compiler.tensor.ir import Block, Op, Shape, Value, find_minor_axis, is_float, map_blocks
from stagedflow._compiler.tensor.operations import (
    ELEMENTWISE,
    FUSED_EPILOGUE,
    LAPACK_CALL,
    VIEWS,
    get_contracted_extents,
)
from stagedflow._compiler.tensor.storage import MAX_ARRAYS_PER_LOOP, fits_in_registers, has_vectorizable_rows

# In instructions for each element. Up to this cost, recomputing for each user is cheaper than a store and a load.
_MAX_DUPLICATED_COST = 3
# Each fused operation is a level of recursion in code generation.
_MAX_FUSED_COST = 80
_MATH_FUNCTION_COST = 30
_MIN_TRANSPOSED_EXTENT, _MAX_TRANSPOSED_BYTES = 8, 256 << 10
_COPIES = ("pack", "materialize", "pad", "dynamic_update_slice", "dynamic_slice", "gather")
_EPILOGUE_OPERATIONS = ("add", "subtract", "multiply")
_COSTS = {
    **dict.fromkeys(ELEMENTWISE, 1),
    **dict.fromkeys([*VIEWS, "iota"], 0),
    **dict.fromkeys(["divide", "sqrt", "reduce_precision", "gather"], 4),
    "bitcast_convert": 1,
}
# These write their results to memory or registers, or need no storage.
_FUSION_ROOTS = frozenset(
    [
        *("while", "case", "fail", "reduce", "dot_general", "concatenate", "assemble", "pad", "materialize"),
        *("dynamic_update_slice", "scatter", "constant", "undefined", "pack", LAPACK_CALL),
    ]
)


def get_element_cost(op: Op) -> int:
    """Return the instructions, besides loads, that a fusible `op` needs for each element of its result."""
    if op.name == "remainder" and is_float(op.results[0].dtype):
        return _MATH_FUNCTION_COST
    return _COSTS.get(op.name, _MATH_FUNCTION_COST)


class _Expression(NamedTuple):
    """A fused value. It `is_transposed` if consecutive elements of a row are not adjacent in memory."""

    ops: frozenset[Op] = frozenset()
    is_transposed: bool = False
    is_splat: bool = False

    @property
    def cost(self) -> int:
        return sum(map(get_element_cost, self.ops))


_STORED, _SPLAT = _Expression(), _Expression(is_splat=True)


def _reads_repeatedly(user: Op, value: Value) -> bool:
    """Whether `user` would compute a fused `value` several times over."""
    if user.name == "case":
        nested_users = (nested for block in user.blocks for nested in block.users.get(value, ()))
        return any(nested is not None and _reads_repeatedly(nested, value) for nested in nested_users)
    if user.name == "dot_general":
        return value.size < user.results[0].size * math.prod(get_contracted_extents(user))
    if user.name == "scatter":  # its loop is scalar, whereas one that stores its indices and updates is vectorized
        return value is not user.operands[0]
    is_indexed = user.name in ("broadcast_in_dim", "gather", "windows") and value is user.operands[0]
    return user.name == "while" or (is_indexed and user.results[0].size > value.size)


def _squeeze(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def _is_elementwise(op: Op) -> bool:
    """Whether `op` reads its operands at the indices of its result, apart from axes of size 1."""
    if op.name in ("reshape", "broadcast_in_dim"):
        is_ordered = list(axes := op.attributes.get("broadcast_dimensions", ())) == sorted(axes)
        return is_ordered and _squeeze(op.operands[0].shape) == _squeeze(op.results[0].shape)
    return op.name not in _FUSION_ROOTS and op.name not in (*VIEWS, "gather", "iota")


def _find_fusible_carry_shapes(body: Block) -> set[Shape]:
    """Return the shapes of which one loop stores several carries. A view of one might be overwritten too early."""
    get_names = lambda arg: (user.name for user in body.users.get(arg, ()) if user is not None)
    viewed = {arg.shape for arg in body.args if any(name in (*VIEWS, "gather") for name in get_names(arg))}
    return {arg.shape for arg in body.args} - viewed


def _group_elementwise_ops(block: Block, carry_shapes: Container[Shape]) -> tuple[set[Op], set[Op]]:
    """Return the operations whose users all end in one loop, and those at which such a group is full.

    That loop is an elementwise operation's, a concatenation's of equal parts, or that of the carries of one shape.
    """
    roots: dict[Op, Op | Shape] = {}
    budgets, split_ops = collections.defaultdict[Op | Shape, int](lambda: _MAX_FUSED_COST), set[Op]()
    for op in reversed(block.ops):
        if (
            op.name == "concatenate"
            and len(op.operands) <= MAX_ARRAYS_PER_LOOP
            and len({x.shape for x in op.operands}) == 1
        ):
            roots[op], budgets[op] = op, _MAX_FUSED_COST * len(op.operands)
        if not _is_elementwise(op):
            continue
        shape = op.results[0].shape
        result_root = shape if shape in carry_shapes else op
        users = (user for y in op.results for user in block.users.get(y, ()))
        root, *other_roots = {result_root if user is None else roots.get(user, op) for user in users} or [op]
        if not other_roots and root is not op and budgets[root] < get_element_cost(op):
            split_ops.add(op)
        roots[op] = op if other_roots or op in split_ops else root
        budgets[roots[op]] -= get_element_cost(op)
    return {op for op, root in roots.items() if root is not op}, split_ops


def _find_dots_with_epilogues(body: Block) -> set[Op]:
    """Return each dot whose result only goes to a carry, through a few cheap operations; at most one for each."""
    dots: dict[Value, Op] = {}
    for op in (op for op in body.ops if op.name == "dot_general"):
        value = op.results[0]
        for _ in range(_MAX_DUPLICATED_COST):
            user, *other_users = body.users.get(value, [None])
            if other_users or user is None or user.name not in _EPILOGUE_OPERATIONS:
                break
            value = user.results[0]
        if body.users.get(value) == [None]:
            dots[value] = op
    return set(dots.values())


class _FusionPlanner:
    def __init__(self, is_vectorized: Callable[[Value], bool]) -> None:
        self._is_vectorized = is_vectorized
        self._expressions: dict[Value, _Expression] = {}

    def _describe_result(self, op: Op) -> _Expression:
        if op.name in _FUSION_ROOTS:
            return _SPLAT if op.name == "undefined" or (op.constant is not None and op.constant.size == 1) else _STORED
        operands = op.operands[:1] if op.name in VIEWS else op.operands
        sources = [_SPLAT if x.size == 1 else self._expressions.get(x, _STORED) for x in operands]
        if sources and all(source.is_splat for source in sources) and op.name != "gather":
            return _SPLAT
        is_transposed = any(source.is_transposed for source in sources)
        if op.name == "transpose" and (minor_axis := find_minor_axis(op.results[0].shape)) is not None:
            is_transposed |= op.attributes["permutation"][minor_axis] != find_minor_axis(op.operands[0].shape)
        return _Expression(frozenset([op]).union(*(source.ops for source in sources)), is_transposed)

    def _may_transpose(self, value: Value) -> bool:
        has_squares = sum(extent >= _MIN_TRANSPOSED_EXTENT for extent in value.shape) > 1 and has_vectorizable_rows(
            value.shape
        )
        return has_squares and value.nbytes <= _MAX_TRANSPOSED_BYTES and self._is_vectorized(value)

    def _should_materialize(
        self, value: Value, expression: _Expression, users: list[Op | None], is_inner: bool
    ) -> bool:
        """An `is_inner` value is read at one index for each element of one result, however many users it has."""
        if expression.cost > (
            2 * _MAX_FUSED_COST if is_inner else _MAX_FUSED_COST if len(users) == 1 else _MAX_DUPLICATED_COST
        ):
            return True
        is_reused = any(user is not None and _reads_repeatedly(user, value) for user in users)
        # A transposed copy moves squares of elements through registers, where a fused read would gather them.
        is_gathered = expression.is_transposed and any(user is not None and user.name not in _COPIES for user in users)
        return (is_reused and (expression.cost > 0 or expression.is_transposed)) or (
            is_gathered and self._may_transpose(value)
        )

    def visit_block(self, block: Block, is_loop_body: bool = False) -> Block:
        ops, fused_dots = [], _find_dots_with_epilogues(block) if is_loop_body else set()
        carry_shapes = _find_fusible_carry_shapes(block) if is_loop_body else set()
        carry_shapes -= {dot.results[0].shape for dot in fused_dots}
        inner_ops, split_ops = _group_elementwise_ops(block, carry_shapes)
        for op in block.ops:
            is_inner, is_split = op in inner_ops, op in split_ops
            op = dataclasses.replace(op, attributes=op.attributes | {FUSED_EPILOGUE: ()}) if op in fused_dots else op
            op, stored = (
                map_blocks(op, partial(self.visit_block, is_loop_body=op.name == "while")),
                dict[Value, Value](),
            )
            in_memory = [
                value for value in op.results if not fits_in_registers(value.shape, self._is_vectorized(value))
            ]
            expression = self._describe_result(op) if in_memory else _STORED
            for value in in_memory:
                users = block.users.get(value, [])
                if (is_split and expression.cost > _MAX_DUPLICATED_COST) or self._should_materialize(
                    value, expression, users, is_inner
                ):
                    stored[value] = dataclasses.replace(value)
                else:
                    self._expressions[value] = expression
            ops.append(dataclasses.replace(op, results=[stored.get(y, y) for y in op.results]) if stored else op)
            ops += [Op("materialize", [fused], [value], location=op.location) for value, fused in stored.items()]
        return Block(block.args, ops, block.results)


def plan_fusion(program: Block, is_vectorized: Callable[[Value], bool]) -> Block:
    """SIMD vectors run along the rows of a value that `is_vectorized`."""
    return _FusionPlanner(is_vectorized).visit_block(program)
