"""Replaces each complex array by its real and imaginary components."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.tensor.ir import Block, Op, Value, create_pruned_block
from stagedflow._compiler.tensor.operations import VIEWS

_COMPONENTWISE = VIEWS | {
    *("add", "subtract", "negate", "select", "concatenate", "pad", "dynamic_update_slice", "gather"),
    *("undefined", "optimization_barrier"),
}


def _is_complex(value: Value) -> bool:
    return value.dtype.kind == "c"


def _create_component(value: Value) -> Value:
    return Value(value.shape, np.finfo(value.dtype).dtype if _is_complex(value) else value.dtype)


class _Legalizer:
    def __init__(self) -> None:
        self._components: dict[Value, list[Value]] = {}
        self._ops: list[Op] = []
        self._location = ""

    def get_components(self, *values: Value) -> list[Value]:
        """Return two components for each complex value, and each real value as it is."""
        for value in filter(_is_complex, values):
            if value not in self._components:
                self._components[value] = [_create_component(value), _create_component(value)]
        return [component for value in values for component in self._components.get(value, [value])]

    def get_pair(self, value: Value) -> list[Value]:
        """Return two components, also for a real `value`."""
        components = self.get_components(value)
        return components if _is_complex(value) else [*components, self.append_constant(value, np.zeros(()))]

    def append_op(self, prototype: Value, name: str, operands: Iterable[Value], original: Op | None = None) -> Value:
        """The result has the component type of `prototype`, and the operation has the attributes of `original`."""
        result = _create_component(prototype)
        attributes = original.attributes if original else {}
        self._ops.append(Op(name, list(operands), [result], attributes, location=self._location))
        return result

    def append_constant(self, prototype: Value, data: np.ndarray) -> Value:
        result = self.append_op(prototype, "constant", [])
        self._ops[-1].constant = np.array(data, result.dtype)
        return result

    def legalize_block(self, block: Block) -> Block:
        outer_ops, self._ops = self._ops, []
        for op in block.ops:
            self._location = op.location
            if op.name in ("while", "case", "reduce") or not any(map(_is_complex, (*op.operands, *op.results))):
                blocks = list(map(self.legalize_block, op.blocks))
                operands, results = self.get_components(*op.operands), self.get_components(*op.results)
                self._ops.append(dataclasses.replace(op, operands=operands, results=results, blocks=blocks))
            else:
                self._components[op.results[0]] = self.legalize_op(op, op.results[0])
        ops, self._ops = self._ops, outer_ops
        return create_pruned_block(self.get_components(*block.args), ops, self.get_components(*block.results))

    def legalize_dot(self, op: Op, result: Value) -> list[Value]:
        """The four real dots cancel each other, so they are converted to the result's type only after that."""
        (a, b), (c, d) = map(self.get_pair, op.operands)
        is_double = any(value.dtype in (np.float64, np.complex128) for value in (*op.operands, result))
        accumulator = Value(result.shape, np.dtype(np.float64 if is_double else np.float32))
        dot = lambda left, right: self.append_op(accumulator, op.name, [left, right], op)
        real = self.append_op(accumulator, "subtract", [dot(a, c), dot(b, d)])
        imaginary = self.append_op(accumulator, "add", [dot(a, d), dot(b, c)])
        return [self.append_op(result, "convert", [x]) for x in [real, imaginary][: 1 + _is_complex(result)]]

    def legalize_op(self, op: Op, result: Value) -> list[Value]:
        name, operands = op.name, op.operands

        def apply_componentwise() -> list[Value]:
            select = lambda i: [self.get_components(x)[i if _is_complex(x) else 0] for x in operands]
            return [self.append_op(result, name, select(i), op) for i in range(2)]

        if name in _COMPONENTWISE:
            return apply_componentwise()
        if name == "complex":
            return self.get_components(*operands)
        if name in ("real", "imag"):
            return [self.get_components(operands[0])[name == "imag"]]
        if op.constant is not None:
            return [self.append_constant(result, op.constant.real), self.append_constant(result, op.constant.imag)]
        if name == "iota":
            return [self.append_op(result, name, [], op), self.append_constant(result, np.zeros(()))]
        if name == "convert" and result.dtype != bool:
            return [self.append_op(result, name, [x]) for x in self.get_pair(operands[0])[: 1 + _is_complex(result)]]
        if name in ("EQ", "NE"):
            return [self.append_op(result, "and" if name == "EQ" else "or", apply_componentwise())]
        if name == "dot_general":
            return self.legalize_dot(op, result)
        if name == "scatter" and len(op.results) == 1 and all(nested.name == "add" for nested in op.blocks[0].ops):
            combiner, results = self.legalize_block(op.blocks[0]), apply_componentwise()
            for i, scatter in enumerate(self._ops[-2:]):
                scatter.blocks = [create_pruned_block(combiner.args[i::2], combiner.ops, [combiner.results[i]])]
            return results
        if op.blocks:
            raise UnsupportedError(f"it has a {name} of complex numbers")
        results = self.get_components(result)
        self._ops.append(Op(f"complex_{name}", self.get_components(*operands), results, location=op.location))
        return results


def legalize_complex(program: Block) -> Block:
    has_complex = any(_is_complex(value) for op in program.walk() for value in op.results)
    return _Legalizer().legalize_block(program) if has_complex else program
