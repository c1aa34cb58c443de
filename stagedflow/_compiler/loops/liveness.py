"""The register pressure of a function whose statements run in the order written."""

import itertools
from collections.abc import Iterable

from stagedflow._compiler.loops.ir import BOOL, For, Function, If, Instruction, Operand, Statement, get_children


class _LiveRanges:
    def __init__(self) -> None:
        self.position = 0
        self.definitions: dict[str, tuple[int, Operand]] = {}
        self.last_uses: dict[str, int] = {}

    def define(self, values: Iterable[Operand]) -> None:
        self.position += 1
        self.definitions |= {x.name: (self.position, x) for x in values}

    def visit_statements(self, statements: Iterable[Statement]) -> set[str]:
        """Record the live ranges in `statements`, and return the names that they use."""
        used: set[str] = set()
        for statement in statements:
            if isinstance(statement, Instruction):
                names = {x.name for x in statement.operands}
            elif isinstance(statement, If):
                used |= self.visit_statements(statement.body)
                names = {x.name for x in (*statement.yields, *statement.defaults)}
            else:
                self.last_uses |= {x.name: self.position for x in statement.initial}
                self.define([*statement.args, *([statement.induction_variable] if isinstance(statement, For) else [])])
                start, nested = self.position, self.visit_statements(get_children(statement))
                # A value from outside the loop is live until its end, as is one for the next iteration.
                names = {name for name in nested if name in self.definitions and self.definitions[name][0] < start}
                names |= {x.name for x in statement.yields}
                used |= {x.name for x in statement.initial}
            self.define(statement.results)
            self.last_uses |= dict.fromkeys(names, self.position)
            used |= names
        return used


def count_max_live_registers(function: Function) -> int:
    """Return the most 32-bit registers that are live at once. A predicate has a register of another class."""
    ranges = _LiveRanges()
    ranges.visit_statements(function.body)
    changes = [0] * (ranges.position + 1)
    for name, (position, value) in ranges.definitions.items():
        count = 0 if value.dtype == BOOL else value.width * max(1, value.dtype.itemsize // 4)
        changes[position] += count
        changes[max(position, ranges.last_uses.get(name, position))] -= count
    private_count = sum(buffer.size * max(1, buffer.dtype.itemsize // 4) for buffer in function.private_buffers)
    return max(itertools.accumulate(changes)) + private_count
