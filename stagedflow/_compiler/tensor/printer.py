"""The text form of the tensor IR."""

import collections
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from stagedflow._compiler.tensor.ir import Block, Op, Value

_MAX_PRINTED_ELEMENTS = 8


class _Printer:
    def __init__(self) -> None:
        self._numbers = collections.defaultdict[Value, int](itertools.count().__next__)

    def format_uses(self, values: Iterable[Value]) -> str:
        return ", ".join(f"%{self._numbers[value]}" for value in values)

    def format_definitions(self, values: Iterable[Value]) -> str:
        return ", ".join(f"%{self._numbers[x]}: {x.dtype}[{','.join(map(str, x.shape))}]" for x in values)

    def format_op(self, op: Op) -> str:
        fields = [self.format_uses(op.operands), *(f"{name}={list(value)}" for name, value in op.attributes.items())]
        if op.constant is not None:
            fields.append(np.array2string(op.constant.ravel(), threshold=_MAX_PRINTED_ELEMENTS).replace("\n", ""))
        text = " ".join(filter(None, [self.format_definitions(op.results), "=", op.name, *fields]))
        return f"{text}  # {op.location}" if op.location else text

    def format_lines(self, block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}({self.format_definitions(block.args)}) {{"
        for op in block.ops:
            yield f"{indent}  {self.format_op(op)}"
            for nested in op.blocks:
                yield from self.format_lines(nested, indent + "    ")
        yield f"{indent}  yield {self.format_uses(block.results)}"
        yield f"{indent}}}"


def format_program(program: Block) -> str:
    return "\n".join(_Printer().format_lines(program, "")) + "\n"
