"""Splits an array whose last axis is short into one array for each index of that axis.

Positions of shape `(n, 3)` become three arrays of `n`, so that SIMD vectors run along the long axis. A sum over the
short axis is then elementwise, and a slice, a concatenation or a broadcast along it moves no data.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from stagedflow._compiler.tensor.ir import Block, Op, Shape, Value, create_pruned_block, is_half
from stagedflow._compiler.tensor.operations import ASSOCIATIVE, ELEMENTWISE, get_dot_dimensions
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS

_MAX_SHORT_LENGTH = 6
# Each split operation is repeated for each component.
_MAX_SPLIT_OPERATIONS = 200
_MATH_FUNCTIONS = ("exponential", "log", "tanh", "sine", "cosine", "rsqrt", "power", "logistic")


def _is_splittable(value: Value) -> bool:
    *leading, length = value.shape or (0,)
    return 2 <= length <= _MAX_SHORT_LENGTH and max(leading, default=0) > MAX_REGISTER_ELEMENTS


def _crosses_short_axis(op: Op) -> bool:
    """Whether `op` has a short last axis on one side only, so that its SIMD vectors would be partial or gathered."""
    if op.name not in ("reduce", "broadcast_in_dim", "slice", "concatenate"):
        return False
    source, result = op.operands[0], op.results[0]
    return source.size > 1 and source.shape != result.shape and (_is_splittable(source) or _is_splittable(result))


class _Splitter:
    """A split value is also defined whole, as a concatenation, which is dead code unless an operation needs it."""

    def __init__(self) -> None:
        self._components: dict[Value, list[Value]] = {}
        self._ops: list[Op] = []
        self._location = ""

    def _append(self, name: str, operands: Iterable[Value], prototype: Value, **attributes: Shape) -> Value:
        result = dataclasses.replace(prototype)
        self._ops.append(Op(name, list(operands), [result], attributes, location=self._location))
        return result

    def _reshape(self, value: Value, shape: Shape) -> Value:
        return self._append("reshape", [value], Value(shape, value.dtype))

    def _get_components(self, value: Value) -> list[Value]:
        if value not in self._components:
            *leading, length = value.shape
            column, steps = Value((*leading, 1), value.dtype), (1,) * len(value.shape)
            starts = ((*[0] * len(leading), i) for i in range(length))
            columns = [self._append("slice", [value], column, start_indices=start, strides=steps) for start in starts]
            self._components[value] = [self._reshape(x, tuple(leading)) for x in columns]
        return self._components[value]

    def _define(self, value: Value, components: Sequence[Value]) -> None:
        self._components[value] = list(components)
        columns = [self._reshape(x, (*x.shape, 1)) for x in components]
        self._ops.append(Op("concatenate", columns, [value], {"dimension": (len(value.shape) - 1,)}))

    def _map_components(self, op: Op, **attributes: Shape) -> list[Value]:
        """Apply `op` to each component of its operands that have the last axis of its result."""
        *leading, length = (result := op.results[0]).shape
        operands = [self._get_components(x) if x.shape else [x] * length for x in op.operands]
        component = Value(tuple(leading), result.dtype)
        return [
            self._append(op.name, xs, component, **op.attributes | attributes) for xs in zip(*operands, strict=True)
        ]

    def _split_broadcast(self, op: Op) -> list[Value] | None:
        (source,), result, axes = op.operands, op.results[0], op.attributes["broadcast_dimensions"]
        *leading, length = result.shape
        if len(leading) in axes[:-1]:
            return None
        has_last_axis = axes[-1:] == (len(leading),)
        sources, axes = (self._get_components(source), axes[:-1]) if has_last_axis else ([source], axes)
        component = Value(tuple(leading), result.dtype)
        components = [self._append(op.name, [x], component, broadcast_dimensions=axes) for x in sources]
        return components * (length // len(components))

    def _split_result(self, op: Op) -> list[Value] | None:
        """Return the components of the only result of `op`, or None if there is no rule for it."""
        result, attributes, last = op.results[0], op.attributes, len(op.results[0].shape) - 1
        if op.name in ELEMENTWISE or op.name in _MATH_FUNCTIONS:
            return self._map_components(op)
        if op.name == "broadcast_in_dim":
            return self._split_broadcast(op)
        if op.name == "concatenate":
            is_stack = attributes["dimension"] == (last,)
            return [y for x in op.operands for y in self._get_components(x)] if is_stack else self._map_components(op)
        if op.name == "slice":
            starts, steps = attributes["start_indices"], attributes["strides"]
            sources = self._get_components(op.operands[0])[starts[-1] :: steps[-1]][: result.shape[-1]]
            component = Value(result.shape[:-1], result.dtype)
            return [
                self._append("slice", [x], component, start_indices=starts[:-1], strides=steps[:-1]) for x in sources
            ]
        if op.name == "reshape" and op.operands[0].shape[-1:] == result.shape[-1:]:
            return self._map_components(op)
        if op.name == "transpose" and attributes["permutation"][-1] == last:
            return self._map_components(op, permutation=attributes["permutation"][:-1])
        return None

    def _try_split_reduction(self, op: Op) -> bool:
        (source, initial), result, body = op.operands, op.results[0], op.blocks[0]
        axes, last = op.attributes["dimensions"], len(source.shape) - 1
        if len(body.ops) != 1 or body.ops[0].name not in ASSOCIATIVE or is_half(result.dtype):
            return False
        components = self._get_components(source)
        if last in axes:
            combine = lambda a, b: self._append(body.ops[0].name, [a, b], a)
            total, axes = functools.reduce(combine, components), tuple(axis for axis in axes if axis != last)
            if axes:
                self._ops.append(dataclasses.replace(op, operands=[total, initial], attributes={"dimensions": axes}))
            else:
                self._ops.append(Op(body.ops[0].name, [total, initial], [result], location=op.location))
            return True
        totals = [Value(result.shape[:-1], result.dtype) for _ in components]
        pairs = zip(components, totals, strict=True)
        self._ops += [dataclasses.replace(op, operands=[x, initial], results=[y]) for x, y in pairs]
        self._define(result, totals)
        return True

    def _try_split_dot(self, op: Op) -> bool:
        """`weights @ positions` becomes a matrix-vector product for each component of `positions`."""
        (lhs, rhs), result = op.operands, op.results[0]
        if get_dot_dimensions(op, 1)[2][-1:] != (len(rhs.shape) - 1,):
            return False
        component = Value(result.shape[:-1], result.dtype)
        self._define(
            result, [self._append(op.name, [lhs, x], component, **op.attributes) for x in self._get_components(rhs)]
        )
        return True

    def _split_carries(self, carries: Iterable[Value]) -> list[Value]:
        return [y for x in carries for y in (self._get_components(x) if _is_splittable(x) else [x])]

    def _split_while(self, op: Op) -> None:
        create = lambda x: [Value(x.shape[:-1], x.dtype) for _ in range(x.shape[-1])] if _is_splittable(x) else [x]
        condition, body = op.blocks
        operands, args, results = (
            self._split_carries(op.operands),
            list(map(create, body.args)),
            list(map(create, op.results)),
        )
        carries = dict(zip(body.args, args, strict=True))
        blocks = [self.visit_block(condition, carries), self.visit_block(body, carries, splits_results=True)]
        flat_results = [y for components in results for y in components]
        self._ops.append(dataclasses.replace(op, operands=operands, results=flat_results, blocks=blocks))
        for result, components in zip(op.results, results, strict=True):
            if _is_splittable(result):
                self._define(result, components)

    def _try_split(self, op: Op) -> bool:
        if op.name == "while":
            for value in op.inputs[len(op.operands) :]:
                if _is_splittable(value):  # its strided components are copied once, outside the loop
                    self._components[value] = [self._append("materialize", [x], x) for x in self._get_components(value)]
            self._split_while(op)
            return True
        if len(op.results) != 1:
            return False
        result, is_source_split = op.results[0], bool(op.operands) and op.operands[0] in self._components
        if op.name == "reduce":
            return _is_splittable(op.operands[0]) and self._try_split_reduction(op)
        if op.name == "dot_general":
            return _is_splittable(op.operands[1]) and self._try_split_dot(op)
        is_column = op.name == "slice" and is_source_split and result.shape[-1] == 1
        components = self._split_result(op) if is_column or _is_splittable(result) else None
        if components is None:
            return False
        if is_column:
            self._ops.append(Op("reshape", components, [result], location=op.location))
        else:
            self._define(result, components)
        return True

    def visit_block(
        self, block: Block, carries: dict[Value, list[Value]] | None = None, splits_results: bool = False
    ) -> Block:
        outer = self._ops, self._components
        self._ops, self._components = [], dict(self._components)
        for carry, components in (carries or {}).items():
            if _is_splittable(carry):
                self._define(carry, components)
        for op in block.ops:
            self._location = op.location
            if not self._try_split(op):
                blocks = list(map(self.visit_block, op.blocks)) if op.name == "case" else op.blocks
                self._ops.append(dataclasses.replace(op, blocks=blocks))
        args = block.args if carries is None else [x for components in carries.values() for x in components]
        results = self._split_carries(block.results) if splits_results else block.results
        ops, (self._ops, self._components) = self._ops, outer
        return create_pruned_block(args, ops, results)


def should_split_short_axes(program: Block) -> bool:
    """Whether a loop of `program` has an operation that the split would vectorize."""
    ops = [op for loop in program.ops if loop.name == "while" for op in loop.blocks[1].walk()]
    split_count = sum(_is_splittable(y) for op in ops for y in op.results)
    return split_count <= _MAX_SPLIT_OPERATIONS and any(map(_crosses_short_axis, ops))


def split_short_axes(program: Block) -> Block:
    return _Splitter().visit_block(program)
