"""The invariants of the loop IR: dominance, types, static bounds, barriers that all threads reach, and no races."""

from collections.abc import Iterable

from stagedflow._compiler.loops import opcodes
from stagedflow._compiler.loops.barriers import insert_barriers
from stagedflow._compiler.loops.ir import (
    BLOCK_INDEX,
    THREAD_INDEX,
    Access,
    For,
    Function,
    If,
    Instruction,
    Module,
    Operand,
    Operands,
    Statement,
    While,
)
from stagedflow._compiler.tensor.ir import is_float, is_half


def _require(condition: bool, message: str, subject: object) -> None:
    if not condition:
        raise AssertionError(f"invalid loop IR: {message}: {subject}")


def _get_register_types(operands: Iterable[Operand]) -> list[tuple[str, int, int]]:
    """Signedness is not part of a register's type, and a 16-bit float has 32 bits."""
    get_kind = lambda dtype: "f" if is_float(dtype) else "b" if dtype.kind == "b" else "i"
    return [(get_kind(x.dtype), 4 if is_half(x.dtype) else x.dtype.itemsize, x.width) for x in operands]


def _require_same_types(*groups: Operands) -> None:
    _require(all(_get_register_types(group) == _get_register_types(groups[0]) for group in groups), "types", groups)


class _Verifier:
    def __init__(self, module: Module, function: Function) -> None:
        self._module, self._function = module, function
        self._definitions: dict[str, Operand] = {}
        self._trip_counts: dict[str, int] = {}
        # Values that may differ between the threads of a group.
        self._divergent = {THREAD_INDEX.name, BLOCK_INDEX.name}

    def define(self, values: Operands, is_divergent: bool = False) -> None:
        for value in values:
            _require(value.name not in self._definitions, "a value is redefined", value)
            self._definitions[value.name] = value
            self._divergent.update([value.name] * is_divergent)

    def check_uses(self, operands: Iterable[Operand]) -> bool:
        """Return whether any of `operands` is divergent."""
        variables = [x for x in operands if x.constant is None]
        for x in variables:
            _require(x.name in self._definitions, "a definition does not dominate its use", x)
            _require_same_types([x], [self._definitions[x.name]])
        return any(x.name in self._divergent for x in variables)

    def check_access(self, access: Access, is_write: bool) -> None:
        buffer, index = access.buffer, access.index
        is_declared = buffer.base in (*self._function.pointers, *self._module.tables)
        _require(is_declared or buffer in self._function.private_buffers, "no such base", buffer)
        _require(buffer.is_writable or not is_write, "a read-only buffer is written", buffer)
        if all(x.name in self._trip_counts for x, _ in index.terms):
            spans = [coefficient * (self._trip_counts[x.name] - 1) for x, coefficient in index.terms]
            spans.append(index.lane_stride * (index.width - 1))
            low, high = (index.constant + sum(bound(span, 0) for span in spans) for bound in (min, max))
            _require(low >= 0 and high < buffer.size, "an access is out of bounds", access)

    def check_instruction(self, instruction: Instruction, in_divergent_control: bool) -> None:
        opcode, operands, attribute = instruction.opcode, instruction.operands, instruction.attribute
        _require(opcode in opcodes.OPCODES, "no such opcode", instruction)
        is_barrier = opcode in (opcodes.BLOCK_BARRIER, opcodes.GROUP_BARRIER)
        _require(not (is_barrier and in_divergent_control), "some threads may miss a barrier", instruction)
        if opcode in opcodes.ELEMENTWISE:
            kind = "f" if is_float(operands[0].dtype) else operands[0].dtype.kind
            _require(kind in opcodes.ELEMENTWISE[opcode].kinds, "the opcode has no form for this type", instruction)
            _require_same_types(*([x] for x in operands))
        elif isinstance(attribute, Access) and opcode != "prefetch":
            self.check_access(attribute, opcode in opcodes.WRITES)
        elif isinstance(attribute, Function):
            _require_same_types(list(operands), attribute.parameters)
        # The last step of a reduction that every warp repeats.
        is_broadcast = opcode == "warp_shuffle" and operands[1].constant is not None
        self.define(instruction.results, self.check_uses(operands) and not is_broadcast)

    def check_region(self, statement: For | While | If, in_divergent_control: bool) -> None:
        outer_count, is_divergent = len(self._definitions), False
        if isinstance(statement, If):
            is_divergent = self.check_uses([statement.condition])
            self.check_uses(statement.defaults)
            _require_same_types(statement.defaults, statement.yields, statement.results)
        else:
            _require_same_types(statement.initial, statement.args, statement.yields, statement.results)
            for initial, arg in zip(statement.initial, statement.args, strict=True):
                self.define([arg], self.check_uses([initial]))
        if isinstance(statement, For):
            _require(statement.trip_count >= 1, "a counted loop has no iterations", statement.trip_count)
            _require(not (statement.is_parallel and statement.args), "a parallel loop has a carry", statement.args)
            _require(statement.is_parallel or statement.thread_count == 1, "threads share a sequential loop", statement)
            self.define([statement.induction_variable])
            self._trip_counts[statement.induction_variable.name] = statement.trip_count
        elif isinstance(statement, While):
            self.check_statements(statement.header, in_divergent_control)
            is_divergent = self.check_uses([statement.condition])
        self.check_statements(statement.body, in_divergent_control or is_divergent)
        are_divergent = [self.check_uses([x]) or is_divergent for x in statement.yields]
        while len(self._definitions) > outer_count:
            self._definitions.popitem()
        for result, is_result_divergent in zip(statement.results, are_divergent, strict=True):
            self.define([result], is_result_divergent)

    def check_statements(self, statements: Iterable[Statement], in_divergent_control: bool) -> None:
        for statement in statements:
            if isinstance(statement, Instruction):
                self.check_instruction(statement, in_divergent_control)
            else:
                self.check_region(statement, in_divergent_control)


def verify_module(module: Module) -> None:
    for function in module.functions.values():
        verifier = _Verifier(module, function)
        verifier.define(function.parameters)
        verifier.check_statements(function.body, in_divergent_control=False)
        verifier.check_uses(function.results)
        if module.block_size > 1:
            _require(
                not insert_barriers(function, module.block_count), "accesses race for lack of a barrier", function.name
            )
